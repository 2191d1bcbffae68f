import numpy as np
import pytest

from wikikg_scale.graph.adjacency import build_entity_edges
from wikikg_scale.graph.triples import Triples


@pytest.mark.parametrize("triple_count", [0, 1, 500])
def test_entity_edges_are_sorted_by_entity_relation_and_triple_index(triple_count):
    # 500 random triples include duplicates and self-loops. Entities 9 to 11 and relation 3 have no edges.
    head, relation, tail = np.random.default_rng(0).integers([[9], [3], [9]], size=(3, triple_count), dtype=np.int32)
    expected = sorted(
        edge
        for index, (h, r, t) in enumerate(zip(head, relation, tail, strict=True))
        for edge in ((h, 2 * r, index, t), (t, 2 * r + 1, index, h))
    )
    edges = build_entity_edges(Triples(head, relation, tail), 12, 4)
    entities = np.repeat(np.arange(12), np.diff(edges.offsets))
    actual = zip(entities, edges.directed_relations, edges.triple_indices, edges.neighbours, strict=True)
    assert list(actual) == expected
    assert [array.dtype for array in edges] == [np.int64, np.int32, np.int32, np.int32]
