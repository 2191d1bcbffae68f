"""External feature vectors for a subset of the entities, stored as `features.arrow` in a prepared graph."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wikikg_scale.storage.arrow import map_columns, write_columns

FEATURES_FILE = "features.arrow"
ROW_CHUNK_SIZE = 1 << 15


class EntityFeatures(NamedTuple):
    """A feature table, or one chunk of it. Each entity occurs at most once."""

    entity_ids: np.ndarray  # int32 [rows]
    vectors: np.ndarray  # float32 [rows, feature_dim]

    def iterate_remapped(self, id_map: np.ndarray) -> Iterator["EntityFeatures"]:
        """Yield bounded chunks in which entity e has the id `id_map[e]`. Entities that map to -1 are dropped."""
        for start in range(0, len(self.entity_ids), ROW_CHUNK_SIZE):
            new_ids = id_map[self.entity_ids[start : start + ROW_CHUNK_SIZE]]
            vectors = self.vectors[start : start + ROW_CHUNK_SIZE]
            yield EntityFeatures(new_ids[new_ids >= 0].astype(np.int32), vectors[new_ids >= 0])


def map_features(path: Path) -> EntityFeatures:
    """Memory-map a features file, read-only."""
    columns = map_columns(path)
    return EntityFeatures(columns["entity"], columns["vector"])


def write_features(directory: Path, chunks: Iterable[EntityFeatures]) -> int:
    """Write `chunks` to the features file, and return the feature dimension, or 0 if there are no features.

    The vectors are spilled to a temporary file, so they are never all in memory.
    """
    entity_ids = []
    feature_dim = 0
    spill_path = directory / "features.partial"
    with open(spill_path, "wb") as file:
        for chunk in chunks:
            if len(chunk.entity_ids):
                entity_ids.append(chunk.entity_ids)
                feature_dim = chunk.vectors.shape[1]
                file.write(np.ascontiguousarray(chunk.vectors).data)
    if feature_dim:
        vectors = np.memmap(spill_path, np.float32, "r").reshape(-1, feature_dim)
        write_columns(directory / FEATURES_FILE, {"entity": np.concatenate(entity_ids), "vector": vectors})
        del vectors
    spill_path.unlink()
    return feature_dim
