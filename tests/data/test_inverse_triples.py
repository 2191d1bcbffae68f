import numpy as np
import pytest

from tests.data.samples import RANDOM_TRIPLES, get_labelled_triples, make_random_triples, prepare_graph
from wikikg_scale.data.inverse_triples import find_inverse_groups
from wikikg_scale.data.splitting import split_at_random
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Triples

FORWARD_TRIPLES = [(h, r, t) for h, r, t in make_random_triples(2000, 100, 4) if h < t]
INVERSE_RELATION = {"r0": "r0", "r1": "inverse of r1"}


def make_triples_with_inverses(fraction):
    """Return FORWARD_TRIPLES plus inverses for `fraction` of those with r0, which is symmetric, and r1."""
    inverses = [(t, INVERSE_RELATION[r], h) for h, r, t in FORWARD_TRIPLES if r in INVERSE_RELATION]
    return FORWARD_TRIPLES + inverses[: int(fraction * len(inverses))]


def count_separated_inverses(graph, relation):
    """Count the triples of `relation` that are in a different split from their inverse."""
    split_by_triple = {row: split for split in SPLITS for row in get_labelled_triples(graph, split)}
    relation_triples = {row: split for row, split in split_by_triple.items() if row[1] == relation}
    return sum(
        split_by_triple.get((t, INVERSE_RELATION[r], h), split) != split
        for (h, r, t), split in relation_triples.items()
    )


@pytest.mark.parametrize("fraction", [1, 0.9])
def test_inverse_triples_stay_in_one_split_of_requested_size(fraction):
    graph = prepare_graph(make_triples_with_inverses(fraction), valid_size=101, test_size=77)
    assert count_separated_inverses(graph, "r0") == count_separated_inverses(graph, "r1") == 0
    assert (graph.triples("valid").size, graph.triples("test").size) == (101, 77)
    assert {relation for _, relation, _ in get_labelled_triples(graph, "test")} == {
        "r0",
        "r1",
        "r2",
        "r3",
        "inverse of r1",
    }


def test_partially_symmetric_relation_is_split_per_triple():
    assert count_separated_inverses(prepare_graph(make_triples_with_inverses(0.5)), "r0") > 0


def test_checksum_without_inverses_matches_release_0_2():
    assert prepare_graph(RANDOM_TRIPLES).checksum[:16] == "e0d408b301a8b6d1"


def test_predefined_splits_keep_separated_inverses():
    rows = make_triples_with_inverses(1)
    assert get_labelled_triples(prepare_graph({"train": rows[:-50], "test": rows[-50:]}), "test") == rows[-50:]


def test_inverse_groups_are_transitive():
    rows = [row for a in (0, 2) for row in [(a, 0, a + 1), (a + 1, 1, a), (a, 2, a + 1), (a, 3, a), (a, 4, 9)]]
    inverses = find_inverse_groups(Triples(*np.array(rows, np.int32).T))
    assert inverses.representative.tolist() == [0, 0, 0, 3, 4, 5, 5, 5, 8, 9]
    assert inverses.relation_pairs.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]


def test_triple_with_disallowed_inverse_stays_in_training_unless_mask_is_expanded():
    graph = prepare_graph(make_triples_with_inverses(1), train_on_all=True)
    triples, relations = graph.triples("train"), graph.relation_labels.to_pylist()
    mask = np.isin(triples.relation, [relations.index("r1"), relations.index("r2")])

    def get_test_relations(allowed):
        return {relations[relation_id] for relation_id in split_at_random(triples, 0, 50, 0, allowed)["test"].relation}

    assert get_test_relations(mask) == {"r2"}
    assert get_test_relations(find_inverse_groups(triples).expand_mask(mask)) == {"r1", "r2", "inverse of r1"}
