from pathlib import Path

import numpy as np
import pytest

from tests.data.samples import get_labelled_triples, prepare_graph
from wikikg_scale.data.synthetic import SyntheticSpec
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Side, Triples, mark_first_occurrences

SMALL_SPEC = SyntheticSpec("small", entities=20_000, relations=50, train=120_000, valid=100, test=20_000)


@pytest.fixture(scope="module")
def small_synthetic(tmp_path_factory):
    return prepare_graph(SMALL_SPEC, cache=str(tmp_path_factory.mktemp("small")))


def test_demo_test_triples_are_predictable_from_head_cluster(demo):
    def get_cluster_triples(split):
        return {(head.split("_")[1], relation, tail) for head, relation, tail in get_labelled_triples(demo, split)}

    assert len(get_cluster_triples("train")) == 40 * 8
    assert get_cluster_triples("test") <= get_cluster_triples("train")


def test_synthetic_graph_is_determined_by_seed(demo):
    assert prepare_graph("DEMO").checksum == demo.checksum
    assert get_labelled_triples(prepare_graph("demo", seed=1), "test") != get_labelled_triples(demo, "test")


def test_synthetic_graph_has_requested_sizes_hubs_and_no_duplicates(small_synthetic):
    assert (small_synthetic.num_entities, small_synthetic.num_relations) == (20_000, 50)
    assert small_synthetic.manifest.triple_counts == {"train": 120_000, "valid": 100, "test": 20_000}
    assert mark_first_occurrences(Triples.concatenate(*map(small_synthetic.triples, SPLITS))).all()
    assert np.median(small_synthetic.degree) < 8
    assert small_synthetic.degree.max() > 1_000


def test_fixed_negatives_exclude_target(small_synthetic):
    for side in Side:
        negatives = small_synthetic.read_fixed_negatives("valid", side, np.arange(100))
        assert negatives.shape == (100, 500)
        assert (negatives != small_synthetic.triples("valid").get_query_and_target(side)[1][:, None]).all()


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_reading_fixed_negatives_does_not_grow_resident_memory(small_synthetic):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = get_resident_bytes()
    for rows in np.array_split(np.arange(SMALL_SPEC.test), 100):
        small_synthetic.read_fixed_negatives("test", Side.TAIL, rows)
    assert get_resident_bytes() - before < 10e6  # 40 MB were read.


def test_infeasible_triple_count_is_rejected():
    with pytest.raises(UserError, match="unique triples"):
        prepare_graph(SyntheticSpec("dense", 3, 1, 100, 0, 0))
