import numpy as np
import pytest

import wikikg_scale
from wikikg_scale.curation import audit
from wikikg_scale.curation.ranking import select_top_k


@pytest.fixture(autouse=True)
def copy_limit(monkeypatch):
    monkeypatch.setattr(audit, "MAX_COPIES", 3)


def get_triples(table):
    return [(x["head"], x["relation"], x["tail"]) for x in table.to_pylist()]


def test_audit_ranks_errors_of_every_relation_first_with_reasons(model, genes):
    actual = model.audit(20, reasons=True)
    reasons = dict(zip(get_triples(actual), actual["reason"].to_pylist(), strict=True))
    assert len(genes.errors & set(reasons)) >= len(genes.errors) - 2
    assert "the graph has gene30 -[on_chromosome]-> chr0" in reasons["gene30", "on_chromosome", "chr5"]
    assert "suggests gene12 -[on_chromosome]-> chr2" in reasons["gene12", "on_chromosome", "chr5"]


def test_audit_lists_each_triple_once_across_chunks(model, genes, monkeypatch):
    monkeypatch.setattr(audit, "QUERY_CHUNK_SIZE", 100)
    actual = model.audit(10**6, "linked_to")
    assert sorted(get_triples(actual)) == sorted(triple for triple in genes.stored if triple[1] == "linked_to")
    assert set(actual["known"].to_pylist()) == {"train", "valid", "test"}


def test_suspicion_of_symmetric_triple_does_not_depend_on_split(isolated_cache, tmp_path):
    """The random split holds out a triple together with its inverse."""
    rng = np.random.default_rng(0)
    pairs = [(f"p{a}", f"p{b}") for a, b in rng.integers(300, size=(1500, 2)) if a != b]
    triples = [(head, "knows", tail) for pair in pairs for head, tail in (pair, pair[::-1])]
    settings = {"model.width": 8, "train.steps": 10, "train.validations": 1, "evidence.paths": 64}
    model = wikikg_scale.train(triples, out=tmp_path / "run", **settings)
    actual = model.audit(10**6)
    suspicion, is_training = actual["suspicion"].to_numpy(), np.array(actual["known"]) == "train"
    assert suspicion[~is_training].mean() == pytest.approx(suspicion[is_training].mean(), rel=0.25)


def test_select_top_k_matches_stable_sort():
    values = np.random.default_rng(0).integers(50, size=1000).astype(float)
    top_ids, _ = select_top_k(((ids, values[ids]) for ids in np.array_split(np.arange(1000), 77)), 30)
    assert top_ids.tolist() == np.argsort(-values, kind="stable")[:30].tolist()
