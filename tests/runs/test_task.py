"""A run with a restricted evaluation task: its held-out splits, its validation and its stored candidates."""

import json

import numpy as np
import pytest

import wikikg_scale
from tests.using import get_labelled_triples, run_command, train_briefly
from wikikg_scale import UserError
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare

SHORT_RUN_FLAGS = ["--model.width", 8, "--train.steps", 2, "--train.validations", 1]


def build_clinic_triples():
    """Return 300 triples of `treats`, each with its inverse, and triples of two other relations."""
    rng = np.random.default_rng(0)
    pairs = [divmod(int(i), 20) for i in rng.choice(40 * 20, 300, replace=False)]
    triples = [(f"drug{i}", "treats", f"ill{j}") for i, j in pairs]
    triples += [(tail, "treated_by", head) for head, _, tail in triples]
    triples += [(f"drug{i}", "007", f"gene{j}") for i, j in pairs[:100]]
    return triples + [(f"gene{j}", "causes", f"ill{i % 20}") for i, j in pairs[:100]]


@pytest.fixture
def source(isolated_cache, tmp_path):
    (tmp_path / "clinic.tsv").write_text("".join("\t".join(triple) + "\n" for triple in build_clinic_triples()))
    return tmp_path / "clinic.tsv"


def test_hold_out_samples_only_that_relation_with_its_inverse_triples(source):
    graph = prepare(source, PrepareConfig(hold_out="treats"))
    for split in ("valid", "test"):
        sampled = [triple for triple in get_labelled_triples(graph, split) if triple[1] == "treats"]
        assert len(sampled) == 30
        assert set(get_labelled_triples(graph, split)) == {
            *sampled,
            *((tail, "treated_by", head) for head, _, tail in sampled),
        }


def test_prepared_graph_stores_held_out_relations_verbatim_and_runs_evaluate_on_them(source, tmp_path):
    hold_out_flags = ["--prepare.hold_out", "treats", "--prepare.hold_out=007"]
    assert run_command("prepare", source, *hold_out_flags, "--out", tmp_path / "graph").status == 0
    result = run_command("train", "--data", tmp_path / "graph", "--out", tmp_path / "run", *SHORT_RUN_FLAGS)
    assert "Limited to heads and tails of '007', 'treats'." in result.out
    assert wikikg_scale.load(tmp_path / "run").results["test"]["triples"] == 40


def test_task_applies_to_validation_and_results_after_candidate_file_is_deleted(source, tmp_path):
    candidate_file = tmp_path / "ills.txt"
    candidate_file.write_text("".join(f"ill{j}\n" for j in range(12)))
    task = {"prepare.hold_out": "treats", "evaluation.side": "tail", "evaluation.among_file": candidate_file}
    records = []
    model = train_briefly(source, tmp_path / "run", **task, on_validation=records.append)
    expected = model.evaluate(relation="treats", side="tail", among=candidate_file.read_text().split())
    assert records[-1]["mrr"] == pytest.approx(expected["valid"]["mrr"]) and records[-1]["mr"] <= 12
    assert {key: model.results[key] for key in expected} == expected
    breakdown = json.loads((model.path / "breakdown.json").read_text())["splits"]["test"]
    assert [bucket["predicted"] for bucket in breakdown["direction"]] == ["tail"]
    assert "among 12 listed entities" in wikikg_scale.report(model.path).read_text()

    candidate_file.write_text("ill1\nill2\n")
    with pytest.raises(UserError, match="listed other candidates"):
        train_briefly(source, tmp_path / "run", **task)
    candidate_file.unlink()
    assert wikikg_scale.train(out=model.path, train={"steps": 3}).evaluate()["task"] == expected["task"]
    updated = model.update([("drug0", "007", "gene99")], tmp_path / "next", train={"steps": 2})
    assert updated.results["task"] == expected["task"]


def test_warm_start_inherits_or_overrides_held_out_relation(source, tmp_path):
    first = train_briefly(source, tmp_path / "first", **{"prepare.hold_out": "treats"})
    extended_triples = build_clinic_triples() + [(f"gene{i}", "causes", f"ill{j}") for i in range(20) for j in range(8)]
    same = train_briefly(extended_triples, tmp_path / "same", init_from=first.path)
    assert same.results["task"] == first.results["task"]
    other = train_briefly(extended_triples, tmp_path / "other", init_from=first.path, **{"prepare.hold_out": "causes"})
    held_out = get_labelled_triples(other.graph, "valid") + get_labelled_triples(other.graph, "test")
    assert {relation for _, relation, _ in held_out} == {"causes"} and not set(held_out) & set(build_clinic_triples())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--prepare.hold_out treat", "prepare.hold_out: There is no relation 'treat'. Close matches: 'treats'"),
        ("--prepare.hold_out treats --prepare.train_on_all true", "creates no validation or test split"),
        ("--prepare.hold_out treats --prepare.time 4", "triples that are newer"),
        ("--prepare.hold_out treats --data demo", "--evaluation.relations"),
        ("--prepare.hold_out treats --evaluation.relations causes", "no valid triple to rank"),
        ("--prepare.train_on_all true --evaluation.side tail", "to rank for the task"),
        ("--evaluation.among_answers true --evaluation.protocol ogb", "its own 500 candidates"),
    ],
)
def test_invalid_task_is_rejected_before_training(source, tmp_path, options, message):
    result = run_command("train", "--data", source, "--out", tmp_path / "run", *options.split())
    assert result.status and message in result.err and not (tmp_path / "run").exists()
