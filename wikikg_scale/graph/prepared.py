"""A prepared graph: a directory of Arrow files. All processes on a node memory-map them, and so share one copy."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from wikikg_scale.errors import CorruptFileError, UserError, escape_control_characters, require
from wikikg_scale.graph.entity_features import FEATURES_FILE, EntityFeatures, map_features
from wikikg_scale.graph.integrity import load_file_checksums
from wikikg_scale.graph.manifest import FORMAT_VERSION, MANIFEST_FILE, SPLITS, Manifest, get_negatives_filename
from wikikg_scale.graph.triples import Side, Triples
from wikikg_scale.storage.arrow import as_numpy, map_batch, map_columns, read_rows, write_columns
from wikikg_scale.storage.cache import build_once, get_cache_directory, is_built
from wikikg_scale.storage.checksums import CHECKSUMS_FILE, is_file_intact, read_checksums, verify_file, write_checksums
from wikikg_scale.storage.disk import wrap_write_errors, write_directory_atomically, write_file_atomically
from wikikg_scale.storage.home import can_write

log = logging.getLogger("wikikg_scale")

NEGATIVES_PER_SIDE = 500
REPAIR_HINT = "For a run, its `train` command repairs this from the source. Otherwise prepare the graph again."


@contextmanager
def _append_repair_hint() -> Iterator[None]:
    try:
        yield
    except CorruptFileError as error:
        raise CorruptFileError(f"{error} {REPAIR_HINT}") from None


class Graph:
    """A prepared graph. Opening it reads only the manifest. Each file is verified and mapped on first access."""

    def __init__(self, directory: Path, manifest: Manifest, checksums: dict[str, str], cache_directory: Path) -> None:
        self.directory = directory
        self.manifest = manifest
        self.cache_directory = cache_directory
        self.name = manifest.name
        self.checksum = manifest.checksum
        self.seed = manifest.seed
        self.num_entities = manifest.num_entities
        self.num_relations = manifest.num_relations
        self.negatives_origin = manifest.negatives_origin
        self._checksums = checksums
        self._verified_files: set[str] = set()
        self._triples: dict[str, Triples] = {}
        self._derived_arrays: dict[str, dict[str, np.ndarray]] = {}

    @classmethod
    def open(cls, directory: str | Path, cache: str | Path | None = None) -> "Graph":
        """Open the prepared graph in `directory`, read-only. Derived arrays are stored in the directory `cache`."""
        directory = Path(directory).absolute()
        cache = get_cache_directory(cache)
        with _append_repair_hint():
            manifest = Manifest.read(directory)
            graph = cls(directory, manifest, load_file_checksums(directory, manifest, cache), cache)
            verify_file(directory / MANIFEST_FILE, graph._checksums[MANIFEST_FILE])
        return graph

    def verify(self) -> "Graph":
        """Verify every file against its checksum, and return this graph. Raise an error if a file is corrupt."""
        for filename in self._checksums:
            self._verify_file(filename)
        return self

    def _verify_file(self, filename: str) -> Path:
        """Verify a file against its checksum on first access, and return its path."""
        path = self.directory / filename
        if filename not in self._verified_files and not is_file_intact(path, self._checksums[filename]):
            reopened = Graph.open(
                self.directory, self.cache_directory
            )  # the display names may have been replaced since `open`
            with _append_repair_hint():
                verify_file(path, (reopened if reopened.checksum == self.checksum else self)._checksums[filename])
        self._verified_files.add(filename)
        return path

    def triples(self, split: str) -> Triples:
        """Return a split, read-only. `train` is stably sorted by relation. `valid` and `test` may be empty."""
        require(split in SPLITS, f"There is no split {split!r}: choose train, valid or test.")
        if split not in self._triples:
            self._triples[split] = Triples(**map_columns(self._verify_file(f"{split}.arrow")))
        return self._triples[split]

    @property
    def entity_labels(self) -> pa.Array:
        return self._entity_table["label"]

    @property
    def relation_labels(self) -> pa.Array:
        return self._relation_table["label"]

    @property
    def entity_names(self) -> pa.Array | None:
        """The display names, with a null for an entity that has none. None if no entity has one."""
        return self._entity_table["name"] if "name" in self._entity_table.schema.names else None

    @property
    def relation_names(self) -> pa.Array | None:
        return self._relation_table["name"] if "name" in self._relation_table.schema.names else None

    @property
    def degree(self) -> np.ndarray:
        """int32 [entities]: how many times each entity occurs as a head or a tail in the training split."""
        return as_numpy(self._entity_table["degree"])

    @cached_property
    def features(self) -> EntityFeatures | None:
        """The entity features, memory-mapped and read-only, or None if the graph has none."""
        return map_features(self._verify_file(FEATURES_FILE)) if self.manifest.feature_dim else None

    @property
    def is_embeddable(self) -> np.ndarray:
        """bool [entities]: whether each entity has a training triple or features, and so a meaningful embedding."""
        is_embeddable = self.degree > 0
        if self.features is not None:
            is_embeddable[self.features.entity_ids] = True
        return is_embeddable

    @cached_property
    def _entity_table(self) -> pa.RecordBatch:
        return map_batch(self._verify_file("entities.arrow"))

    @cached_property
    def _relation_table(self) -> pa.RecordBatch:
        return map_batch(self._verify_file("relations.arrow"))

    def read_fixed_negatives(self, split: str, side: Side, rows: np.ndarray) -> np.ndarray:
        """Return int32 [rows, 500]: a copy of the stored negatives for `rows` of the valid or test split."""
        require(
            self.negatives_origin and split != "train", f"{self.name} has no fixed negatives for the {split} split."
        )
        return read_rows(self._verify_file(get_negatives_filename(split, side)), "negatives", rows)

    def load_derived_arrays(self, name: str, build: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Return cached arrays computed from the graph. One process calls `build`, and all memory-map the result.

        If the cache is read-only and lacks the arrays, each process builds its own copy.

        Args:
            name: The cache key. It must encode every input of `build` other than the graph.
            build: Returns the arrays by name. They may have different lengths.
        """

        def write_arrays(directory: Path) -> None:
            for key, array in build().items():
                write_columns(directory / f"{key}.arrow", {key: array})

        if name not in self._derived_arrays:
            entry = self.cache_directory / "derived" / f"{self.checksum[:32]}-v{FORMAT_VERSION}" / name
            if can_write(entry.parent) or is_built(entry):
                build_once(entry, write_arrays)
                self._derived_arrays[name] = {path.stem: map_columns(path)[path.stem] for path in entry.glob("*.arrow")}
            else:
                self._derived_arrays[name] = dict(build())
        return dict(self._derived_arrays[name])

    def link_to(self, directory: str | Path) -> "Graph":
        """Copy this graph's files into `directory`, by hard links where possible, and open the copy.

        If `directory` already holds this graph, any corrupt files are repaired. Any other content raises UserError.
        """
        directory = Path(directory).resolve()
        if not (directory / MANIFEST_FILE).exists():
            require_empty_or_prepared(directory)
            try:
                with write_directory_atomically(directory, MANIFEST_FILE) as staging_directory:
                    for filename in self._checksums:
                        _link_or_copy(self.directory / filename, staging_directory / filename)
                    write_checksums(staging_directory, self._checksums)
            except OSError as error:  # another process may have created the copy concurrently
                require((directory / MANIFEST_FILE).exists(), f"Cannot write {directory}: {error}")
        with _append_repair_hint():
            existing = Manifest.read(directory)
        require(
            existing.checksum == self.checksum,
            f"{directory} contains a different graph ({existing.name}, checksum {existing.checksum[:12]}) from this "
            f"one ({self.name}, checksum {self.checksum[:12]}). Choose another directory, or delete that one.",
        )
        return self.repair(directory)

    def repair(self, directory: Path) -> "Graph":
        """Open the copy of this graph in `directory`, after restoring any missing or corrupt files from this graph."""
        try:
            copy = Graph.open(directory, self.cache_directory)
            for filename in copy._checksums:
                # A hard link cannot be repaired from its own source, so it is not verified here.
                if not _is_same_file(directory / filename, self.directory / filename):
                    copy._verify_file(filename)
            if read_checksums(directory) is None:
                with suppress(UserError):  # a read-only directory falls back to verifying the full content
                    write_checksums(directory, copy._checksums)
            return copy
        except UserError:  # any UserError, because a flipped bit can look like an unsupported format version
            log.warning("The graph in %s is corrupt. Repairing it from %s.", directory, self.directory)
        self._sync_files_to(directory)
        return Graph.open(directory, self.cache_directory)

    def copy_names_from(self, source: "Graph") -> None:
        """Replace this directory's display names with those of `source`, if it has any. The checksums must be equal."""
        names = source.entity_names, source.relation_names
        if names not in ((None, None), (self.entity_names, self.relation_names)):
            source._sync_files_to(self.directory)

    def _sync_files_to(self, directory: Path) -> None:
        """Replace each file that differs. Writing in place would alter its hard links in the cache and other runs."""
        with wrap_write_errors(directory):
            # While the list is absent, readers verify the content against the manifest's checksum.
            (directory / CHECKSUMS_FILE).unlink(missing_ok=True)
            for filename, checksum in self._checksums.items():
                if not is_file_intact(directory / filename, checksum):
                    with write_file_atomically(directory / filename) as staging_path:
                        _link_or_copy(self._verify_file(filename), staging_path)
            write_checksums(directory, self._checksums)

    def summary(self) -> str:
        """Return a line with the graph's sizes, followed by one line for each diagnostic from the import."""
        counts = " / ".join(f"{self.manifest.triple_counts[split]:,}" for split in SPLITS)
        title = (
            f"{self.name}: {self.num_entities:,} entities, {self.num_relations:,} relations, "
            f"{counts} triples (train / valid / test)"
        )
        return escape_control_characters("\n  ".join([title, *self.manifest.diagnostics]))


def is_prepared(directory: Path) -> bool:
    """Return whether `directory` is a prepared graph.

    A graph whose manifest is missing also counts, so that its id files are never imported as labelled triples.
    """
    if os.path.isfile(directory / MANIFEST_FILE):
        return any(directory.glob("*.arrow"))
    return all(os.path.isfile(directory / filename) for filename in (CHECKSUMS_FILE, "entities.arrow", "train.arrow"))


def require_empty_or_prepared(directory: Path) -> None:
    """Raise UserError unless `directory` is absent, empty or a prepared graph."""
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    require(
        is_empty or is_prepared(directory),
        f"{directory} exists and is not a prepared graph. Choose a new or empty directory.",
    )


def _is_same_file(path: Path, other_path: Path) -> bool:
    return path.exists() and other_path.exists() and path.samefile(other_path)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # the paths are on different file systems, or on one without hard links
        shutil.copyfile(source, destination)
