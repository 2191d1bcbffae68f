"""Prevent test leakage in a warm start: no triple that the initial weights were trained on may be held out.

A random split also holds out no inverse of such a triple. `source` is the lineage of `init_from` or `init_vectors`.
"""

import logging

import numpy as np
import pyarrow as pa

from wikikg_scale.data.inverse_triples import InverseGroups, find_inverse_groups
from wikikg_scale.data.splitting import mask_relations, split_at_random
from wikikg_scale.errors import require
from wikikg_scale.graph.labels import extend_labels, find_label_indices
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Triples, isin_large_triples, isin_triples, mark_first_occurrences
from wikikg_scale.graph.writing import InMemoryGraph, store_graph_variant
from wikikg_scale.runs.ancestry import ADDED_TRIPLES_DIAGNOSTIC
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.lineage import Lineage, load_run_lineage

log = logging.getLogger("wikikg_scale")

HELD_OUT_SPLITS = ("valid", "test")
MAX_NEW_HELD_OUT_FRACTION = 0.2
"""A random split holds out at most this fraction of the triples that the source run was not trained on."""
MAX_LOST_ENTITY_FRACTION = 0.1


def load_trained_triples(run: RunDirectory, entity_labels: pa.Array, relation_labels: pa.Array) -> Triples:
    """Return all triples that the weights of `run` were trained on, as indices into the given labels."""
    return load_run_lineage(run).remap_split("trained", entity_labels, relation_labels)


def _count_leaked_triples(graph: Graph, trained: Triples) -> int:
    """Count the held-out triples of `graph` that are in `trained`, except those also in its own training split."""
    held_out = Triples.concatenate(*map(graph.triples, HELD_OUT_SPLITS))
    leaked = trained.take(isin_triples(trained, held_out))
    train = graph.triples("train")
    return int(
        np.count_nonzero(
            isin_triples(held_out, leaked) & ~isin_triples(held_out, train.take(isin_triples(train, leaked)))
        )
    )


def reject_leakage(source: Lineage, graph: Graph) -> None:
    """Raise a UserError if `graph` holds out a triple that `source` was, or may have been, trained on."""
    leak_count = _count_leaked_triples(graph, source.remap_split("trained", graph.entity_labels, graph.relation_labels))
    require(
        not leak_count,
        f"Cannot start from {source.path}: it was trained on {leak_count:,} of the validation and test triples of "
        f"{graph.name}, which would inflate the metrics. Move them to the training split, give all the triples as "
        "one file to be split at random, or hold out none with --prepare.train_on_all true.",
    )
    _reject_unrecorded_overlap(source, graph)


def _reject_unrecorded_overlap(source: Lineage, graph: Graph) -> None:
    """If an ancestor's triples are unknown, any triple between two entities of `source` may be one of them.

    The triples that `source` itself holds out are allowed, so that an existing run can be updated.
    """
    if not source.ancestry.unrecorded_exports:
        return
    held_out = Triples.concatenate(*map(graph.triples, HELD_OUT_SPLITS))
    for split in HELD_OUT_SPLITS:
        held_out = held_out.take(
            ~isin_triples(held_out, source.remap_split(split, graph.entity_labels, graph.relation_labels))
        )
    is_inherited = find_label_indices(graph.entity_labels, source.entity_labels) >= 0
    overlap_count = np.count_nonzero(is_inherited[held_out.head] & is_inherited[held_out.tail])
    require(
        not overlap_count,
        f"Cannot start from {source.path}: it may have been trained on {overlap_count:,} of the validation and test "
        f"triples of {graph.name}. The cache has no record of the training triples of the export "
        f"{min(source.ancestry.unrecorded_exports)}. Export its run again on this machine to a new directory and start "
        "from that, or hold out no triples with --prepare.train_on_all true. If you know that it was trained on none "
        "of them, start from a copy of the export without its export.json.",
    )


def resplit_without_leakage(source: Lineage, graph: Graph) -> Graph:
    """Return `graph` with splits that hold out no triple that `source` was trained on.

    A randomly split graph is re-split to hold out what `source` did. Other splits are rejected if they leak.
    """
    if graph.manifest.split_method != "random":
        reject_leakage(source, graph)
        return graph
    graph = _resplit_random_graph(source, graph)
    _reject_unrecorded_overlap(source, graph)
    return graph


def _resplit_random_graph(source: Lineage, graph: Graph) -> Graph:
    all_triples = Triples.concatenate(*map(graph.triples, SPLITS))
    inverses, is_leaked = _group_with_trained_triples(source, graph, all_triples)
    if not is_leaked.any():
        return graph
    held_out_relations = graph.manifest.holdout_relations or _inherit_held_out_relations(source, graph)
    is_eligible = mask_relations(all_triples, graph.relation_labels, held_out_relations)
    valid, test = (source.remap_split(split, graph.entity_labels, graph.relation_labels) for split in HELD_OUT_SPLITS)
    valid, test = (
        triples.take(isin_large_triples(triples, all_triples.take(is_eligible))) for triples in (valid, test)
    )
    splits = assign_splits(all_triples, valid, test, ~is_leaked, inverses)
    requested_sizes = [graph.triples(split).size for split in HELD_OUT_SPLITS]
    if 2 * (splits["valid"].size + splits["test"].size) < sum(requested_sizes):
        is_eligible = mask_relations(splits["train"], graph.relation_labels, held_out_relations)
        valid, test = _hold_out_new_triples(
            splits, all_triples.take(is_leaked), requested_sizes, graph.seed, is_eligible
        )
        splits = assign_splits(all_triples, valid, test, ~is_leaked, inverses)
    if all(np.array_equal(splits[split], graph.triples(split)) for split in HELD_OUT_SPLITS):
        return graph
    log.info(
        "Holding out %s valid and %s test triples that %s was not trained on.",
        *(f"{splits[split].size:,}" for split in HELD_OUT_SPLITS),
        source.path,
    )
    return store_resplit_graph(graph, splits, held_out_relations)


def _group_with_trained_triples(source: Lineage, graph: Graph, triples: Triples) -> tuple[InverseGroups, np.ndarray]:
    """Return the inverse groups of the `triples` of `graph`, and a mask of those whose group `source` trained on.

    Two relations count as inverses if they are so in `graph` alone, or together with the trained triples.
    """
    trained = source.remap_split(
        "trained",
        extend_labels(graph.entity_labels, [pa.chunked_array([source.entity_labels])]),
        extend_labels(graph.relation_labels, [pa.chunked_array([source.relation_labels])]),
    )
    is_trained = isin_triples(triples, trained)
    inverses = find_inverse_groups(triples)
    if np.count_nonzero(is_trained) < trained.size:
        union = Triples.concatenate(triples, trained)
        union = union.take(mark_first_occurrences(union))
        is_trained = np.concatenate([is_trained, np.ones(union.size - triples.size, bool)])
        inverses = find_inverse_groups(union, inverses.relation_pairs)
    # A group's representative is its lowest row, so that of a row of `triples` is one of them too.
    rows = slice(triples.size)
    return inverses._replace(representative=inverses.representative[rows]), inverses.expand_mask(is_trained)[rows]


def _inherit_held_out_relations(source: Lineage, graph: Graph) -> list[str] | None:
    """Return the relations in the `prepare.hold_out` of `source` that `graph` also has, or None."""
    relation_labels = set(graph.relation_labels.to_pylist())
    return [label for label in source.holdout_relations or [] if label in relation_labels] or None


def assign_splits(
    triples: Triples, valid: Triples, test: Triples, can_hold_out: np.ndarray, inverses: InverseGroups | None = None
) -> dict[str, Triples]:
    """Split distinct `triples`: one goes to `valid` or `test` if that split contains it or its inverse triple.

    A triple for which the mask `can_hold_out` is false always goes to the training split.
    """
    inverses = inverses or find_inverse_groups(triples)
    is_valid, is_test = isin_triples(triples, valid), isin_triples(triples, test)
    goes_to_test = can_hold_out & (is_test | (inverses.expand_mask(is_test) & ~is_valid))
    goes_to_valid = can_hold_out & inverses.expand_mask(is_valid) & ~goes_to_test
    return {
        "train": triples.take(~(goes_to_valid | goes_to_test)),
        "valid": triples.take(goes_to_valid),
        "test": triples.take(goes_to_test),
    }


def _hold_out_new_triples(
    splits: dict[str, Triples], leaked: Triples, requested_sizes: list[int], seed: int, is_eligible: np.ndarray
) -> list[Triples]:
    """Return the held-out splits with a sample of untrained triples added, for a graph with few of the source's."""
    is_new = ~isin_triples(splits["train"], leaked)
    fraction = min(MAX_NEW_HELD_OUT_FRACTION * np.count_nonzero(is_new & is_eligible) / sum(requested_sizes), 1)
    valid_count, test_count = (
        max(int(fraction * size) - splits[split].size, 0)
        for split, size in zip(HELD_OUT_SPLITS, requested_sizes, strict=True)
    )
    sampled = split_at_random(splits["train"], valid_count, test_count, seed, is_new, sampling_mask=is_eligible)
    return [Triples.concatenate(splits[split], sampled[split]) for split in HELD_OUT_SPLITS]


def reject_mostly_new_graph(source: Lineage, old_graph: Graph, graph: Graph) -> None:
    """Reject a small graph of mostly new triples. It would drop entities, and MRR would rise with fewer candidates."""
    lost_fraction = np.mean(find_label_indices(old_graph.entity_labels, graph.entity_labels) < 0)
    if graph.manifest.split_method != "random" or lost_fraction < MAX_LOST_ENTITY_FRACTION:
        return
    trained = source.remap_split("trained", graph.entity_labels, graph.relation_labels)
    is_trained = isin_triples(Triples.concatenate(*map(graph.triples, SPLITS)), trained)
    require(
        is_trained.mean() >= 0.5 or is_trained.size >= old_graph.triples("train").size,
        f"{graph.name} consists mostly of triples that are not in {source.path}, and lacks {lost_fraction:.0%} of "
        "that run's entities, whose embeddings would be lost. To add triples, use "
        f"`wikikg-scale update {source.path} --add FILE --out NEW`. "
        "To initialise another graph from its embeddings, export them and give --init-vectors.",
    )


def store_resplit_graph(graph: Graph, splits: dict[str, Triples], held_out_relations: list[str] | None) -> Graph:
    """Store a variant of `graph` with these `splits` in the cache, and return it."""
    diagnostic = f"split at random with seed {graph.seed}, among the triples that an earlier run did not train on"
    resplit_graph = InMemoryGraph(
        graph.entity_labels,
        graph.relation_labels,
        splits,
        [*(line for line in graph.manifest.diagnostics if line.startswith(ADDED_TRIPLES_DIAGNOSTIC)), diagnostic],
        split_method="random",
        holdout_relations=held_out_relations,
    )
    return store_graph_variant(graph, resplit_graph, graph.name)
