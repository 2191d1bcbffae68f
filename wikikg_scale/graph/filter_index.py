"""The filter index of each query's known targets, and per-relation statistics of the training split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wikikg_scale.graph.adjacency import build_neighbour_lists, iterate_relation_blocks
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation, mark_run_starts

WEIGHT_SMOOTHING = 8


class FilterIndex(NamedTuple):
    """The known targets of each query (query entity, directed relation), in compressed sparse row form.

    Attributes:
        keys: int64 [queries], sorted: `directed_relation * num_entities + query_entity`. The query entity is the
            head when the tail is predicted.
        offsets: int64 [queries + 1], the index of each query's first target.
        targets: int32, sorted and unique within each query.
    """

    keys: np.ndarray
    offsets: np.ndarray
    targets: np.ndarray
    num_entities: int

    def get_spans(self, directed_relations: np.ndarray, query_entities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `begin` and `end` such that `targets[begin:end]` are each query's targets, which may be none."""
        query_keys = np.asarray(directed_relations, np.int64) * self.num_entities + query_entities
        index = np.searchsorted(self.keys, query_keys)
        if len(self.keys) == 0:
            return self.offsets[index], self.offsets[index]
        is_present = self.keys.take(index, mode="clip") == query_keys
        return self.offsets[index], self.offsets[index + is_present]

    def contains(
        self, directed_relations: np.ndarray, query_entities: np.ndarray, candidate_ids: np.ndarray
    ) -> np.ndarray:
        """Return bool [queries, C]: which of `candidate_ids` are known targets, by a vectorised binary search."""
        if len(self.targets) == 0:
            return np.zeros(candidate_ids.shape, bool)
        spans = self.get_spans(directed_relations, query_entities)
        low, end = (np.broadcast_to(bound[:, None], candidate_ids.shape) for bound in spans)
        high = end
        while (is_active := low < high).any():
            middle = (low + high) // 2
            is_less = self.targets.take(middle, mode="clip") < candidate_ids
            low = np.where(is_active & is_less, middle + 1, low)
            high = np.where(is_active & ~is_less, middle, high)
        return (low < end) & (self.targets.take(low, mode="clip") == candidate_ids)


def load_filter_index(graph: Graph, splits: tuple[str, ...]) -> FilterIndex:
    """Return the filter index of `splits`, which is built once per graph and then memory-mapped from the cache."""
    split_names = sorted(set(splits))

    def build_arrays() -> dict[str, np.ndarray]:
        parts = [graph.triples(split) for split in split_names]
        index = build_filter_index(parts, graph.num_entities, graph.num_relations)
        return {"keys": index.keys, "starts": index.offsets, "answers": index.targets}

    arrays = graph.load_derived_arrays("-".join(["answers", *split_names]), build_arrays)
    return FilterIndex(arrays["keys"], arrays["starts"], arrays["answers"], graph.num_entities)


def build_partial_filter_index(graph: Graph, triples: Triples) -> FilterIndex:
    """Index `triples` together with all of the graph's splits. The index is complete only for `triples`' queries."""
    is_head, is_tail = np.zeros((2, graph.num_entities), bool)
    is_head[triples.head] = True
    is_tail[triples.tail] = True
    is_queried = np.bincount(triples.relation, minlength=graph.num_relations) > 0
    parts = [
        split.take(is_queried[split.relation] & (is_head[split.head] | is_tail[split.tail]))
        for split in map(graph.triples, SPLITS)
    ]
    return build_filter_index([*parts, triples], graph.num_entities, graph.num_relations)


def build_filter_index(parts: Sequence[Triples], num_entities: int, num_relations: int) -> FilterIndex:
    """Index the union of `parts` for both head and tail queries."""
    return FilterIndex(*build_neighbour_lists(parts, num_entities, num_relations))


def load_relation_targets(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Return each directed relation's distinct training targets, as int64 offsets [2R + 1] into int32 entity ids."""

    def build_arrays() -> dict[str, np.ndarray]:
        target_lists = [np.empty(0, np.int32)] * (2 * graph.num_relations)
        for relation, triples in iterate_relation_blocks([graph.triples("train")], graph.num_relations):
            for side in Side:
                targets = np.sort(triples.get_query_and_target(side)[1])
                target_lists[get_directed_relation(relation, side)] = targets[mark_run_starts(targets)]
        return {"starts": np.cumsum([0, *map(len, target_lists)]), "entities": np.concatenate(target_lists)}

    arrays = graph.load_derived_arrays("relation-answers", build_arrays)
    return arrays["starts"], arrays["entities"]


def load_frequency_weights(graph: Graph) -> np.ndarray:
    """Return float32 [training triples] loss weights `1 / sqrt(count(h, r) + count(r, t) + 8)`.

    They down-weight the triples of high-degree entities.
    """

    def build_arrays() -> dict[str, np.ndarray]:
        train = graph.triples("train")
        weights = np.empty(train.size, np.float32)
        counts = np.zeros(graph.num_entities, np.int64)
        offset = 0
        for _, triples in iterate_relation_blocks([train], graph.num_relations):
            total = np.full(triples.size, WEIGHT_SMOOTHING, np.float32)
            for entities in (triples.head, triples.tail):
                np.add.at(counts, entities, 1)
                total += counts[entities]
                counts[entities] = 0
            weights[offset : offset + triples.size] = 1 / np.sqrt(total)
            offset += triples.size
        return {"weights": weights}

    return graph.load_derived_arrays("frequency-weights", build_arrays)["weights"]
