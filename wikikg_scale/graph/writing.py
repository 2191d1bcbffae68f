"""Write an in-memory graph in the prepared format."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.graph.entity_features import EntityFeatures, write_features
from wikikg_scale.graph.integrity import compute_graph_checksum
from wikikg_scale.graph.labels import find_label_indices
from wikikg_scale.graph.leakage import diagnose_holdout_splits
from wikikg_scale.graph.manifest import Manifest, NegativesOrigin, SourceLayout, SplitMethod, get_negatives_filename
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, compute_degrees, sort_by_relation
from wikikg_scale.storage.arrow import write_columns
from wikikg_scale.storage.cache import build_once

DisplayNames = dict[str, pa.Table]
"""Maps `entities` and `relations` to their display names, in the columns `id` and `name`."""


@dataclass(frozen=True)
class FixedNegatives:
    """Evaluation negatives supplied with a graph. They are large, so `load(split, side)` reads one array at a time."""

    origin: NegativesOrigin
    load: Callable[[str, Side], np.ndarray]


@dataclass(frozen=True)
class InMemoryGraph:
    """A graph as every importer returns it, before it is written.

    Attributes:
        entities: The entity labels, by id.
        relations: The relation labels, by id.
        splits: The triples of train, valid and test.
        diagnostics: Messages from the import.
        names: The display names that the source itself provides, in the columns `id` and `name`.
        holdout_relations: As in `Manifest`.
        features: Returns the entity features in chunks.
        source_layout: As in `Manifest`.
    """

    entities: pa.Array
    relations: pa.Array
    splits: dict[str, Triples]
    diagnostics: list[str] = field(default_factory=list)
    negatives: FixedNegatives | None = None
    split_method: SplitMethod = "given"
    names: pa.Table | None = None
    holdout_relations: list[str] | None = None
    features: Callable[[], Iterable[EntityFeatures]] | None = None
    source_layout: SourceLayout | None = None


def assign_names(names: pa.Table | None, graph: InMemoryGraph) -> DisplayNames | None:
    """Divide one table of display names between the entities and the relations of `graph`.

    If both are numbered, entity 1 is not relation 1. The numeric ids then name the entities, unless they are exactly
    the relations' ids.
    """
    if names is None:
        return None
    is_numeric = pc.ascii_is_decimal(names["id"])
    relations = graph.relations.filter(pc.ascii_is_decimal(graph.relations))
    if len(relations) == 0 or not pc.any(pc.is_in(graph.entities, relations)).as_py():
        return {"entities": names, "relations": names}
    numeric_ids = names["id"].filter(is_numeric).unique()
    are_relation_ids = len(numeric_ids) < len(graph.entities) and numeric_ids.sort().equals(relations.sort())
    other_names = names.filter(pc.invert(is_numeric))
    return (
        {"entities": other_names, "relations": names}
        if are_relation_ids
        else {"entities": names, "relations": other_names}
    )


def write_graph(directory: Path, graph: InMemoryGraph, name: str, seed: int, names: DisplayNames | None) -> None:
    """Write the files of `graph` into `directory`."""
    splits = {**graph.splits, "train": sort_by_relation(graph.splits["train"])}
    counts = {split: splits[split].size for split in SPLITS}
    degree = compute_degrees(splits["train"], len(graph.entities))
    diagnostics = graph.diagnostics + diagnose_holdout_splits(splits, degree)

    for table_name, labels in (("entities", graph.entities), ("relations", graph.relations)):
        labels = labels.cast(pa.large_string())
        columns = {"label": labels, "degree": degree} if table_name == "entities" else {"label": labels}
        if names:
            table = names[table_name]
            display_names = table["name"].cast(pa.large_string()).take(pc.index_in(labels, table["id"]))
            named_count = len(labels) - display_names.null_count
            diagnostics.append(f"{named_count:,} of {len(labels):,} {table_name} have a display name")
            if named_count:
                columns["name"] = display_names.combine_chunks()
        write_columns(directory / f"{table_name}.arrow", columns)

    def write_ids(filename: str, columns: dict[str, np.ndarray]) -> None:
        columns = {key: np.ascontiguousarray(column, np.int32) for key, column in columns.items()}
        write_columns(directory / filename, columns)

    for split in SPLITS:
        write_ids(f"{split}.arrow", splits[split]._asdict())
        if graph.negatives and split != "train":
            for side in Side:
                write_ids(get_negatives_filename(split, side), {"negatives": graph.negatives.load(split, side)})

    origin = graph.negatives.origin if graph.negatives else None
    sizes = len(graph.entities), len(graph.relations)
    feature_dim = write_features(directory, graph.features()) if graph.features else 0
    manifest = Manifest(
        name, "", seed, *sizes, counts, origin, diagnostics, graph.split_method, graph.holdout_relations, feature_dim
    )
    checksum = compute_graph_checksum(directory, manifest)
    replace(manifest, checksum=checksum, source_layout=graph.source_layout).write(directory)


def store_graph_variant(base: Graph, variant: InMemoryGraph, name: str) -> Graph:
    """Write `variant` to the cache and open it.

    It inherits the seed of `base`, and its display names, holdout relations, features and source layout unless it has
    its own.
    """
    variant = replace(variant, holdout_relations=variant.holdout_relations or base.manifest.holdout_relations)
    variant = replace(variant, source_layout=variant.source_layout or base.manifest.source_layout)
    if base.features is not None and variant.features is None:
        id_map = find_label_indices(base.entity_labels, variant.entities)
        variant = replace(variant, features=partial(base.features.iterate_remapped, id_map))
    split_sizes = [triples.size for triples in variant.splits.values()]
    key = base.checksum, name, variant.diagnostics, split_sizes, variant.source_layout
    digest = hashlib.sha256(repr(key).encode())
    names = _collect_display_names(base, assign_names(variant.names, variant))
    for table in (pa.table({"label": variant.entities}), *(names or {}).values()):
        for batch in table.combine_chunks().to_batches():
            digest.update(batch.serialize())
    for triples in variant.splits.values():
        for column in triples:
            digest.update(np.ascontiguousarray(column).data)
    for chunk in variant.features() if variant.features else ():
        for column in chunk:
            digest.update(column.tobytes())
    directory = base.cache_directory / "graphs" / f"variant-{digest.hexdigest()[:32]}"
    build_once(directory, lambda destination: write_graph(destination, variant, name, base.seed, names))
    return Graph.open(directory, base.cache_directory)


def _collect_display_names(graph: Graph, overrides: DisplayNames | None) -> DisplayNames | None:
    """Return the display names of `graph` after `overrides`, because an id's first name takes precedence."""
    columns = {
        "entities": (graph.entity_labels, graph.entity_names),
        "relations": (graph.relation_labels, graph.relation_names),
    }
    tables = {
        key: pa.table({"id": labels, "name": names or pa.nulls(len(labels), labels.type)}).drop_null()
        for key, (labels, names) in columns.items()
    }
    if overrides:
        tables = {key: pa.concat_tables([overrides[key], table]) for key, table in tables.items()}
    return tables if any(map(len, tables.values())) else None
