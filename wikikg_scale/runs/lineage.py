"""The triples that a set of weights was trained on and evaluated on, as recorded by a run or by an export.

A run records in `inherited.arrow` the triples that its ancestors were trained on and it is not. An export may be
published, so it contains no triple: exporting writes them to the cache. Neither needs its ancestors to exist.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from wikikg_scale.config.schema import Config
from wikikg_scale.data.embedding_files import EmbeddingFile
from wikikg_scale.data.files import EXPORT_MANIFEST
from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.graph.labels import encode_triple_table, extend_labels, find_label_indices
from wikikg_scale.graph.manifest import Manifest
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples, isin_triples
from wikikg_scale.runs.ancestry import Ancestry, load_ancestry, write_inherited_ancestry
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.storage.arrow import map_batch, write_columns
from wikikg_scale.storage.cache import build_once, is_built
from wikikg_scale.storage.checksums import (
    compute_checksums,
    compute_json_checksum,
    read_checksums,
    read_json,
    verify_file,
    write_checksums,
)
from wikikg_scale.storage.disk import fsync_path, wrap_write_errors
from wikikg_scale.storage.versions import read_format_version

EXPORT_FORMAT_VERSION = 2
"""Version 1 has no key `lineage` in its manifest."""
EXPORT_TRIPLES_FILE = "triples.arrow"
LINEAGE_SPLITS = ("trained", "holdout", "valid", "test")


@dataclass(frozen=True)
class Lineage:
    """The training history of the weights in the run or export at `path`.

    Attributes:
        splits: Ids into the labels. `trained` includes the triples of all ancestors. `holdout` is the reranker's.
        holdout_relations: As in `Manifest`.
    """

    path: Path
    entity_labels: pa.Array
    relation_labels: pa.Array
    splits: dict[str, Triples]
    holdout_relations: list[str] | None = None
    ancestry: Ancestry = field(default_factory=Ancestry)

    @staticmethod
    def from_graph(path: Path, graph: Graph, holdout_rows: np.ndarray) -> "Lineage":
        """Return the lineage of weights that were trained on the training split of `graph`, except `holdout_rows`."""
        train = graph.triples("train")
        splits = {
            "trained": Triples(*(np.delete(column, holdout_rows) for column in train)) if len(holdout_rows) else train,
            "holdout": train.take(holdout_rows),
            "valid": graph.triples("valid"),
            "test": graph.triples("test"),
        }
        return Lineage(path, graph.entity_labels, graph.relation_labels, splits, graph.manifest.holdout_relations)

    def remap_split(self, split: str, entity_labels: pa.Array, relation_labels: pa.Array) -> Triples:
        """Return a split as indices into other label arrays. A missing label gets the index `len(labels)`."""
        entity_ids, relation_ids = (
            (find_label_indices(old_labels, new_labels) % (len(new_labels) + 1)).astype(np.int32)
            for old_labels, new_labels in ((self.entity_labels, entity_labels), (self.relation_labels, relation_labels))
        )
        head, relation, tail = self.splits[split]
        return Triples(entity_ids[head], relation_ids[relation], entity_ids[tail])

    def add_trained_triples(self, table: pa.Table) -> "Lineage":
        """Return this lineage with the labelled triples of `table` added to `trained`."""
        if len(table) == 0:
            return self
        entity_labels = extend_labels(self.entity_labels, [table["head"], table["tail"]])
        relation_labels = extend_labels(self.relation_labels, [table["relation"]])
        trained = Triples.concatenate(
            self.splits["trained"], encode_triple_table(table, entity_labels, relation_labels)
        )
        splits = self.splits | {"trained": trained}
        return replace(self, entity_labels=entity_labels, relation_labels=relation_labels, splits=splits)

    def list_trained_outside(self, other: "Lineage") -> pa.Table:
        """Return the labels of the trained triples that `other` was not trained on."""
        trained = self.remap_split("trained", other.entity_labels, other.relation_labels)
        head, relation, tail = self.splits["trained"].take(~isin_triples(trained, other.splits["trained"]))
        return pa.table(
            {
                "head": self.entity_labels.take(head),
                "relation": self.relation_labels.take(relation),
                "tail": self.entity_labels.take(tail),
            }
        )

    def merge_trained(self, other: "Lineage") -> "Lineage":
        """Return this lineage with the trained triples and the ancestry of `other` added."""
        merged = self.add_trained_triples(other.list_trained_outside(self))
        return replace(merged, ancestry=self.ancestry | other.ancestry)


def load_source_lineage(config: Config, graph: Graph) -> Lineage | None:
    """Return the lineage of a run's initial weights, or None if they are random or from a plain file of vectors."""
    if config.init_from:
        return load_run_lineage(RunDirectory.from_path(config.init_from), graph.cache_directory)
    return _load_export_lineage(config.init_vectors, graph) if config.init_vectors else None


def load_run_lineage(run: RunDirectory, cache: Path | None = None) -> Lineage:
    graph = Graph.open(run.graph_directory, cache)
    lineage = replace(Lineage.from_graph(run.path, graph, run.read_holdout_rows()), ancestry=load_ancestry(run))
    if checksum := (read_checksums(run.path) or {}).get(run.inherited_triples_path.name):
        verify_file(run.inherited_triples_path, checksum)
    if run.inherited_triples_path.exists():
        return lineage.add_trained_triples(pa.table(map_batch(run.inherited_triples_path)))
    # Up to release 0.3, a run recorded nothing about the export that it started from.
    export_path = run.read_config().init_vectors
    export_lineage = _load_export_lineage(export_path, graph) if export_path else None
    return lineage.merge_trained(export_lineage) if export_lineage else lineage


def record_inherited_lineage(source: Lineage, graph: Graph, run: RunDirectory) -> None:
    """Write the ancestry of `source` to `run`, and the triples that `source` was trained on and `run` is not."""
    table = source.list_trained_outside(Lineage.from_graph(run.path, graph, run.read_holdout_rows()))
    write_inherited_ancestry(source.ancestry, run)
    with wrap_write_errors(run.inherited_triples_path):
        write_columns(run.inherited_triples_path, {name: table[name].combine_chunks() for name in table.column_names})
        fsync_path(run.inherited_triples_path)
        write_checksums(run.path, compute_checksums([run.inherited_triples_path]))


def _get_record_directory(manifest: dict[str, Any], cache: Path) -> Path:
    """Return the cache entry that holds the triples of the export that `manifest` describes."""
    return cache / "exported-triples" / compute_json_checksum({key: manifest[key] for key in ("graph", "weights")})


def record_export_lineage(lineage: Lineage, manifest: dict[str, Any], cache: Path) -> dict[str, Any]:
    """Write the triples of `lineage` to `cache`, and return the value of `lineage` for the export's `manifest`."""
    with suppress(OSError, UserError):  # a read-only cache must not prevent exporting
        build_once(_get_record_directory(manifest, cache), partial(_write_triples, lineage))
    return {"held_out": lineage.holdout_relations, **lineage.ancestry.to_json()}


def _write_triples(lineage: Lineage, directory: Path) -> None:
    parts = [lineage.splits[split] for split in LINEAGE_SPLITS]
    head, relation, tail = Triples.concatenate(*parts)
    split_ids = np.repeat(np.arange(len(parts), dtype=np.int8), [part.size for part in parts])
    columns = {
        "head": pa.DictionaryArray.from_arrays(head, lineage.entity_labels),
        "relation": pa.DictionaryArray.from_arrays(relation, lineage.relation_labels),
        "tail": pa.DictionaryArray.from_arrays(tail, lineage.entity_labels),
        "split": pa.DictionaryArray.from_arrays(split_ids, LINEAGE_SPLITS),
    }
    write_columns(directory / EXPORT_TRIPLES_FILE, columns)


def _load_export_lineage(source: str, graph: Graph) -> Lineage | None:
    """Return the lineage of an export, given its directory or its `entities.parquet`. Return None for other paths."""
    path = Path(source).expanduser()
    directory = path.parent if path.name == "entities.parquet" else path
    manifest_path = directory / EXPORT_MANIFEST
    if not manifest_path.is_file():
        return None
    manifest = read_json(manifest_path)
    try:
        if read_format_version(manifest, manifest_path, EXPORT_FORMAT_VERSION) == 1:
            return _recover_export_lineage(directory, manifest, graph, Ancestry(frozenset([manifest["weights"]])))
        holdout_relations, ancestry = manifest["lineage"]["held_out"], Ancestry.from_json(manifest["lineage"])
        record_directory = _get_record_directory(manifest, graph.cache_directory)
    except (KeyError, TypeError) as error:
        raise CorruptFileError(f"{manifest_path} is corrupt ({error!r}). Export its run again.") from None
    if not is_built(record_directory):
        return _recover_export_lineage(directory, manifest, graph, ancestry)
    batch = map_batch(record_directory / EXPORT_TRIPLES_FILE)
    head, relation, tail, split_ids = (batch[name].indices.to_numpy() for name in (*Triples._fields, "split"))
    triples = Triples(head, relation, tail)
    splits = {split: triples.take(split_ids == index) for index, split in enumerate(LINEAGE_SPLITS)}
    labels = batch["head"].dictionary, batch["relation"].dictionary
    return Lineage(directory, *labels, splits, holdout_relations, ancestry)


def _recover_export_lineage(directory: Path, manifest: dict[str, Any], graph: Graph, ancestry: Ancestry) -> Lineage:
    """Return the lineage of an export with no record in the cache, from its graph if that is available.

    That graph lacks the triples of any earlier run, so it is used only if `ancestry` has none.
    """
    graph_directories = [graph.directory, *sorted((graph.cache_directory / "graphs").glob("*"))]
    for graph_directory in graph_directories if len(ancestry.ids) == 1 else ():
        with suppress(UserError):  # not a graph, or a corrupt one
            if Manifest.read(graph_directory).checksum == manifest["graph"]:
                exported_graph = Graph.open(graph_directory, graph.cache_directory)
                return replace(Lineage.from_graph(directory, exported_graph, np.arange(0)), ancestry=ancestry)
    entity_labels = EmbeddingFile.read(str(directory)).labels.combine_chunks()
    splits = dict.fromkeys(LINEAGE_SPLITS, graph.triples("train").take(slice(0)))
    ancestry = replace(ancestry, unrecorded_exports=frozenset([str(directory)]))
    return Lineage(directory, entity_labels, graph.relation_labels, splits, None, ancestry)
