"""Explain a triple with reasons whose counts and cited triples can be verified in the training graph."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wikikg_scale.graph.filter_index import load_filter_index
from wikikg_scale.graph.labels import Vocabulary, get_triple_columns
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation, get_relation_id, get_side
from wikikg_scale.graph_features.reasons import PEER_VOTE, SHARED_EDGE
from wikikg_scale.reranking.attribution import Attribution, Edge, compute_attributions
from wikikg_scale.reranking.pipeline import RerankingPipeline

# A path type is counted from every head that has the relation, or from a uniform sample within these bounds.
MAX_HEADS = 1000
MAX_WALKS = 1 << 20


class Reason(NamedTuple):
    """A rule that supports a triple. It is true for `support_count` of `total_count` other cases."""

    type: str  # path, similar heads, or similar tails
    weight: float
    support_count: int
    total_count: int
    text: str
    cited_edges: list[Edge]  # all in the training split


class Explainer:
    """Finds and formats reasons. A training triple is never cited or counted in its own explanation.

    In this class, `relation` is a directed relation unless it comes with a head and a tail.
    """

    def __init__(self, graph: Graph, pipeline: RerankingPipeline) -> None:
        self.pipeline = pipeline
        self.train_index = load_filter_index(graph, ("train",))
        self.entities = Vocabulary.for_entities(graph)
        self.relations = Vocabulary.for_relations(graph)

    def find_reasons(self, head: int, relation: int, tail: int, score: float, k: int) -> list[Reason]:
        """Return the `k` supporting reasons of highest weight for a triple whose embedding score is `score`."""
        tail_relation = get_directed_relation(relation, Side.TAIL)
        attributions = compute_attributions(self.pipeline, tail_relation, head, tail, score)
        supporting = [item for item in attributions if item.confidence > 0 and item.weight >= 0]
        return [self._describe(attribution, Edge(head, tail_relation, tail)) for attribution in supporting[:k]]

    def build_table(self, reasons: list[Reason]) -> pa.Table:
        """Return a row for each cited triple: the reason's number (from 1) and fields, and the triple's labels."""
        citation_counts = [len(reason.cited_edges) for reason in reasons]
        row_reasons = [reason for reason in reasons for _ in reason.cited_edges]
        edges = [edge for reason in reasons for edge in reason.cited_edges]
        starts, relations, ends = np.array(edges, np.int64).reshape(-1, 3).T
        heads, tails = np.where(get_side(relations) == Side.TAIL, (starts, ends), (ends, starts))
        return pa.table(
            {
                "reason": np.arange(1, len(reasons) + 1).repeat(citation_counts),
                "type": pa.array([reason.type for reason in row_reasons], pa.string()),
                "weight": pa.array([reason.weight for reason in row_reasons], pa.float64()),
                "holds": pa.array([reason.support_count for reason in row_reasons], pa.int64()),
                "out_of": pa.array([reason.total_count for reason in row_reasons], pa.int64()),
                "text": pa.array([reason.text for reason in row_reasons], pa.string()),
                **get_triple_columns(self.entities, self.relations, Triples(heads, get_relation_id(relations), tails)),
            }
        )

    def _describe(self, attribution: Attribution, explained: Edge) -> Reason:
        head, relation, tail = explained
        if attribution.source == PEER_VOTE:
            return self._describe_similarity("similar heads", attribution, relation, tail)
        if attribution.source == SHARED_EDGE:
            return self._describe_similarity("similar tails", attribution, relation ^ 1, head)
        path_type = [edge.directed_relation for edge in attribution.edges]
        starts, ends, is_sample = self._find_path_endpoints(relation, path_type)
        is_other = (starts != head) | (ends != tail)
        has_relation = self.train_index.contains(np.full(len(starts), relation), starts, ends[:, None])
        support_count, total_count = int(has_relation[is_other].sum()), int(is_other.sum())
        pattern = "X " + " * ".join(map(self._format_arrow, path_type)) + " Y"
        text = (
            f"X {self._format_arrow(relation)} Y holds for {support_count:,} of {total_count:,} other pairs with "
            f"{pattern}, among {'a sample of ' * is_sample}the X that have the relation"
        )
        return Reason("path", attribution.weight, support_count, total_count, text, attribution.edges)

    def _describe_similarity(self, reason_type: str, attribution: Attribution, relation: int, target: int) -> Reason:
        """Count the other entities with the attribution's edge, and those of them that link to `target`."""
        [(entity, shared_relation, neighbour)] = attribution.edges
        _, similar = self._expand_edges(np.array([neighbour]), shared_relation ^ 1)
        similar = similar[similar != entity]
        relations = np.full(len(similar), relation)
        total_count = int(np.count_nonzero(np.subtract(*self.train_index.get_spans(relations, similar))))
        has_target = self.train_index.contains(relations, similar, np.full((len(similar), 1), target))[:, 0]
        supporting = similar[has_target].tolist()
        text = (
            f"X {self._format_arrow(relation)} {self.entities.format_label(target)} holds for {len(supporting):,} of "
            f"{total_count:,} other X with X {self._format_arrow(shared_relation)} "
            f"{self.entities.format_label(neighbour)}, among those that have the relation"
        )
        edges = list(attribution.edges)
        if supporting:
            edges += [Edge(supporting[0], shared_relation, neighbour), Edge(supporting[0], relation, target)]
        return Reason(reason_type, attribution.weight, len(supporting), total_count, text, edges)

    def _find_path_endpoints(self, relation: int, path_type: list[int]) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the distinct starts and ends of the simple paths along `path_type`, and whether they are a sample.

        The paths start from the entities that have `relation`.
        """
        entity_count, keys = self.train_index.num_entities, self.train_index.keys
        head_keys = keys[slice(*np.searchsorted(keys, [relation * entity_count, (relation + 1) * entity_count]))]
        walks = head_keys[:: len(head_keys) // MAX_HEADS + 1, None] % entity_count
        is_sample = len(walks) < len(head_keys)
        for step_relation in path_type:
            begin, end = self.train_index.get_spans(np.full(len(walks), step_relation), walks[:, -1])
            if (walk_count := int((end - begin).sum())) > MAX_WALKS:
                walks = walks[:: walk_count // MAX_WALKS + 1]
                is_sample = True
            rows, neighbours = self._expand_edges(walks[:, -1], step_relation)
            walks = np.column_stack([walks[rows], neighbours])[(walks[rows] != neighbours[:, None]).all(1)]
        starts, ends = np.divmod(np.unique(walks[:, 0] * entity_count + walks[:, -1]), entity_count)
        return starts, ends, is_sample

    def _expand_edges(self, entities: np.ndarray, relation: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each `relation` edge of `entities`, the index of its entity and its neighbour."""
        begin, end = self.train_index.get_spans(np.full(len(entities), relation), entities)
        rows = np.repeat(np.arange(len(entities)), end - begin)
        return rows, self.train_index.targets[np.arange(len(rows)) + (end - np.cumsum(end - begin))[rows]]

    def _format_arrow(self, relation: int) -> str:
        name = self.relations.format_label(get_relation_id(relation))
        return f"-[{name}]->" if get_side(relation) == Side.TAIL else f"<-[{name}]-"
