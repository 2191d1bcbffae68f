"""Checksums that verify the files of a prepared graph."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.graph.entity_features import FEATURES_FILE
from wikikg_scale.graph.manifest import MANIFEST_FILE, SPLITS, Manifest, get_negatives_filename
from wikikg_scale.graph.triples import Side, Triples, compute_degrees
from wikikg_scale.storage.arrow import as_numpy, map_batch, map_columns, read_rows
from wikikg_scale.storage.cache import DIGEST_CACHE_MIN_BYTES
from wikikg_scale.storage.checksums import compute_checksums, read_checksums, write_checksums

ROW_CHUNK_SIZE = 1 << 12


def compute_graph_checksum(directory: Path, manifest: Manifest) -> str:
    """Return the SHA-256 of everything that affects results: labels, triples, negatives, the seed and features."""
    digest = hashlib.sha256(
        repr((manifest.seed, manifest.num_entities, manifest.num_relations, manifest.triple_counts)).encode()
    )
    for buffer in _iterate_content_buffers(directory, manifest):
        digest.update(buffer)
    return digest.hexdigest()


def _iterate_content_buffers(directory: Path, manifest: Manifest) -> Iterator[memoryview]:
    for table_name in ("entities", "relations"):
        labels = map_batch(directory / f"{table_name}.arrow")["label"]
        _, offset_buffer, text = labels.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[: len(labels) + 1]
        yield np.diff(offsets).data
        yield memoryview(text)[offsets[0] : offsets[-1]]
    for split in SPLITS:
        for column in Triples(**map_columns(directory / f"{split}.arrow")):
            yield column.data
        for filename in _list_negatives_files(manifest, split):
            rows = np.arange(manifest.triple_counts[split])
            # Read in chunks, because memory-mapped pages would count towards the resident set size.
            for start in range(0, len(rows), ROW_CHUNK_SIZE):
                chunk = read_rows(directory / filename, "negatives", rows[start : start + ROW_CHUNK_SIZE])
                yield chunk.reshape(-1).data
    if manifest.feature_dim:
        yield from (column.reshape(-1).data for column in map_columns(directory / FEATURES_FILE).values())


def _list_negatives_files(manifest: Manifest, split: str) -> list[str]:
    return (
        [get_negatives_filename(split, side) for side in Side] if manifest.negatives_origin and split != "train" else []
    )


def load_file_checksums(directory: Path, manifest: Manifest, cache_directory: Path) -> dict[str, str]:
    """Return the expected checksum of each file, by name.

    If `directory` has no checksum list, its content is verified against `manifest.checksum` and the list is computed.
    That takes seconds for a large graph, so the list is cached under the files' inodes, sizes and modification times.
    """
    if (stored_checksums := read_checksums(directory)) and MANIFEST_FILE in stored_checksums:
        return stored_checksums
    filenames = ["entities.arrow", "relations.arrow", *([FEATURES_FILE] if manifest.feature_dim else [])]
    for split in SPLITS:
        filenames += [f"{split}.arrow", *_list_negatives_files(manifest, split)]
    arrow_paths = [directory / filename for filename in filenames]
    try:
        stats = [os.stat(path) for path in (directory / MANIFEST_FILE, *arrow_paths)]
    except OSError as error:
        raise CorruptFileError(f"{error.filename} is missing.") from None
    cache_key = (manifest.checksum, [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats])
    cache_entry = cache_directory / "checked" / hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]
    if cached_checksums := read_checksums(cache_entry):
        return cached_checksums
    _verify_content(directory, manifest, arrow_paths)
    checksums = compute_checksums([directory / MANIFEST_FILE, *arrow_paths])
    if sum(stat.st_size for stat in stats) >= DIGEST_CACHE_MIN_BYTES:
        with suppress(OSError, UserError):  # with a read-only cache, the verification is simply repeated
            cache_entry.mkdir(parents=True, exist_ok=True)
            write_checksums(cache_entry, checksums)
    return checksums


def _verify_content(directory: Path, manifest: Manifest, arrow_paths: list[Path]) -> None:
    """Verify everything except the display names and the manifest's diagnostics, which the checksum does not cover."""
    try:
        for path in arrow_paths:
            map_batch(path).validate(full=True)  # a corrupt length or offset would cause an out-of-bounds read
        if compute_graph_checksum(directory, manifest) != manifest.checksum:
            raise ValueError(f"its labels, triples or negatives do not match the checksum in {MANIFEST_FILE}")
        train = Triples(**map_columns(directory / "train.arrow"))
        degree = as_numpy(map_batch(directory / "entities.arrow")["degree"])
        if not np.array_equal(degree, compute_degrees(train, manifest.num_entities)):
            raise ValueError("the degrees in entities.arrow do not match train.arrow")
    except (pa.ArrowException, ValueError, LookupError, TypeError) as error:
        raise CorruptFileError(f"The graph in {directory} is corrupt: {error}.") from None
