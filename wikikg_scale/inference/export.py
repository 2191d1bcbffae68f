"""Export a model's embeddings for other programs, streaming the entity table in blocks."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import xxhash

from wikikg_scale.checkpoint.mapped import stream_blocks
from wikikg_scale.data.files import EXPORT_MANIFEST
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.inference.loaded_run import InductiveRun, LoadedRun
from wikikg_scale.kernels.algebra import unit
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.runs.lineage import EXPORT_FORMAT_VERSION, Lineage, load_run_lineage, record_export_lineage
from wikikg_scale.scores.tracing import trace_operands
from wikikg_scale.storage.arrow import as_arrow
from wikikg_scale.storage.disk import write_directory_atomically

MAX_PROJECTOR_POINTS = 100_000
"""The limit of TensorBoard's embedding projector."""
PROJECTOR_CONFIG = 'embeddings { tensor_name: "entities" tensor_path: "vectors.tsv" metadata_path: "metadata.tsv" }\n'


@dataclass(frozen=True)
class _ExportSource:
    graph: Graph
    scorer: EmbeddingScorer

    @property
    def embedding_dim(self) -> int:
        return self.scorer.score_backend.layout.embedding_dim

    def iterate_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the first entity id and the float32 rows of each block."""
        return (
            (block.first_row, block.rows.float().cpu().numpy())
            for block in stream_blocks(self.scorer.entity_embeddings)
        )

    def get_relation_parts(self) -> dict[str, np.ndarray]:
        """Return float32 [relations, parameters] for each part, normalised if the fused kernels normalise it."""
        layout = self.scorer.score_backend.layout
        parts = layout.split_parts(self.scorer.relation_embeddings.cpu())
        if layout.score.form and (trace := trace_operands(layout.score, layout.inverse)):
            for part in {term.part for term in (*trace.tail_terms, *trace.head_terms) if term.unit}:
                parts[part] = unit(parts[part], trace.algebra)
        return {
            name: rows.flatten(1).float().contiguous().numpy()
            for name, rows in zip(layout.part_names, parts, strict=True)
        }


def export_embeddings(run: LoadedRun, output_directory: Path, format_name: str) -> None:
    """Write an export to `output_directory` atomically. If the same export is already there, do nothing."""
    require(format_name in WRITERS, f"There is no export format {format_name!r}. Choose from {', '.join(WRITERS)}.")
    graph = run.graph
    source = _ExportSource(graph, run.build_scorer(mapped=True))
    parts = source.get_relation_parts()
    manifest = {
        "version": EXPORT_FORMAT_VERSION,
        "format": format_name,
        "score": run.config.model.score.lower(),
        "encoder": run.config.model.encoder,
        "entities": graph.num_entities,
        "relations": graph.num_relations,
        "width": source.embedding_dim,
        "parts": list(parts),
        "graph": graph.checksum,
        # Every training step changes the relation parameters, so their hash identifies the weights.
        "weights": xxhash.xxh3_64_hexdigest(b"".join(rows.tobytes() for rows in parts.values())),
    }
    if format_name != "projector":  # which `init_vectors` cannot read
        manifest["lineage"] = record_export_lineage(_load_lineage(run), manifest, graph.cache_directory)
    try:
        if output_directory.exists() and not (output_directory.is_dir() and not any(output_directory.iterdir())):
            require(
                _contains_export(output_directory, manifest),
                f"{output_directory} exists and is not this export. Choose a new or empty directory.",
            )
            return
        with write_directory_atomically(output_directory.resolve(), EXPORT_MANIFEST) as staging_directory:
            WRITERS[format_name](source, staging_directory)
            sizes = {path.name: path.stat().st_size for path in sorted(staging_directory.iterdir())}
            (staging_directory / EXPORT_MANIFEST).write_text(json.dumps({**manifest, "files": sizes}, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {output_directory}: {error}") from None


def _load_lineage(run: LoadedRun) -> Lineage:
    """Return the run's lineage. New entities are embedded from their edges, so those count as trained on."""
    lineage = load_run_lineage(run.directory, run.graph.cache_directory)
    if isinstance(run, InductiveRun):
        return Lineage.from_graph(lineage.path, run.graph, np.arange(0)).merge_trained(lineage)
    return lineage


def _contains_export(directory: Path, manifest: dict[str, Any]) -> bool:
    """Return whether `directory` has all the files of the export that `manifest` describes, in any format version."""
    try:
        stored = json.loads((directory / EXPORT_MANIFEST).read_bytes())
        return all(stored[key] == manifest[key] for key in manifest.keys() - {"version", "lineage"}) and all(
            (directory / name).stat().st_size == size for name, size in stored["files"].items()
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _build_label_columns(labels: pa.Array, names: pa.Array | None, first_id: int, count: int) -> dict[str, Any]:
    columns = {"id": np.arange(first_id, first_id + count), "label": labels.slice(first_id, count)}
    return columns if names is None else {**columns, "name": names.slice(first_id, count)}


def _write_parquet(source: _ExportSource, directory: Path) -> None:
    graph = source.graph

    def build_entity_table(first_id: int, rows: np.ndarray) -> pa.Table:
        columns = _build_label_columns(graph.entity_labels, graph.entity_names, first_id, len(rows))
        return pa.table(
            {**columns, "degree": graph.degree[first_id : first_id + len(rows)], "embedding": as_arrow(rows)}
        )

    # Learnt floats do not compress, and attempting it would make the write several times slower.
    writer_options: dict[str, Any] = {
        "use_dictionary": False,
        "compression": "none",
        "write_statistics": ["id", "degree"],
    }
    schema = build_entity_table(0, np.empty((0, source.embedding_dim), np.float32)).schema
    with pa.parquet.ParquetWriter(directory / "entities.parquet", schema, **writer_options) as writer:
        for first_id, rows in source.iterate_blocks():
            writer.write_table(build_entity_table(first_id, rows))
    relations = _build_label_columns(graph.relation_labels, graph.relation_names, 0, graph.num_relations)
    relations |= {name: as_arrow(rows) for name, rows in source.get_relation_parts().items()}
    pa.parquet.write_table(pa.table(relations), directory / "relations.parquet", **writer_options)


def _write_npy(source: _ExportSource, directory: Path) -> None:
    graph = source.graph
    with open(directory / "entities.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (graph.num_entities, source.embedding_dim)}
        np.lib.format.write_array_header_1_0(file, header)
        for _, rows in source.iterate_blocks():
            file.write(rows.data)
    np.save(directory / "entity_degrees.npy", graph.degree)
    parts = list(source.get_relation_parts().values())
    have_same_shape = len({part.shape for part in parts}) == 1
    np.save(directory / "relations.npy", np.stack(parts, 1) if have_same_shape else np.concatenate(parts, 1))
    for prefix, labels in (("entity", graph.entity_labels), ("relation", graph.relation_labels)):
        (directory / f"{prefix}_labels.json").write_text(json.dumps(labels.to_pylist()))


def _write_projector(source: _ExportSource, directory: Path) -> None:
    """Write the trained entities of highest degree, up to MAX_PROJECTOR_POINTS."""
    graph = source.graph
    point_count = min(MAX_PROJECTOR_POINTS, np.count_nonzero(graph.degree))
    ids = np.sort(np.argsort(-graph.degree, kind="stable")[:point_count])
    with open(directory / "vectors.tsv", "wb") as file:
        for first_id, rows in source.iterate_blocks():
            columns = rows[ids[(ids >= first_id) & (ids < first_id + len(rows))] - first_id].T
            table = pa.table(list(np.ascontiguousarray(columns)), [str(index) for index in range(len(columns))])
            pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=False, delimiter="\t"))
    metadata = {"label": graph.entity_labels, "name": graph.entity_names, "degree": pa.array(graph.degree)}
    # The projector splits on tabs and newlines without quoting. Other control characters are unsafe in terminals.
    cells = {
        column_name: pc.replace_substring_regex(
            column.take(ids).cast(pa.string()).fill_null(""), r"[\x00-\x1f\x7f-\x9f]", " "
        )
        for column_name, column in metadata.items()
        if column is not None
    }
    lines = ["\t".join(cells), *pc.binary_join_element_wise(*cells.values(), "\t").to_pylist()]
    (directory / "metadata.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (directory / "projector_config.pbtxt").write_text(PROJECTOR_CONFIG)


WRITERS: dict[str, Callable[[_ExportSource, Path], None]] = {
    "parquet": _write_parquet,
    "npy": _write_npy,
    "projector": _write_projector,
}
