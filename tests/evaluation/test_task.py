"""Evaluation restricted to relations, a side or candidates, and evaluation of given triples, against brute force."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.building import build_small_train_step, build_test_scorer, get_all_embeddings
from tests.using import get_labelled_triples, run_command, train_briefly
from wikikg_scale import UserError
from wikikg_scale.evaluation.metrics import compute_split_ranks
from wikikg_scale.evaluation.task import Task
from wikikg_scale.tables.vectors import RowBlock, StoredVectors

CANDIDATE_LABELS = [f"e{i}" for i in range(0, 101, 2)]


@pytest.fixture(scope="module", params=[{}, {"model.score": "interht"}, {"model.encoder": "attention"}], ids=str)
def model_variant(small_graph, tmp_path_factory, request):
    return train_briefly(small_graph, tmp_path_factory.mktemp("run"), **request.param, **{"runtime.dtype": "float64"})


@pytest.fixture(scope="module")
def model(small_graph, tmp_path_factory):
    return train_briefly(small_graph, tmp_path_factory.mktemp("run"))


def compute_reference_rank(model, triple, side, known, candidates):
    """Compute the filtered rank by scoring each corrupted triple with `model.score`."""
    head, relation, tail = triple
    negatives = [(x, relation, tail) if side == "head" else (head, relation, x) for x in candidates]
    scores = model.score(*zip(triple, *(x for x in negatives if x not in known), strict=True))["score"].to_numpy()
    return 1 + (scores[1:] > scores[0] + 1e-9).sum() + (abs(scores[1:] - scores[0]) <= 1e-9).sum() / 2


def get_all_triples(model):
    return {labels for split in ("train", "valid", "test") for labels in get_labelled_triples(model.graph, split)}


@pytest.mark.parametrize("side", ["head", "tail"])
@pytest.mark.parametrize("among_answers", [False, True])
def test_restricted_rank_counts_only_unfiltered_candidates(model_variant, side, among_answers):
    candidate_labels = CANDIDATE_LABELS[:-1]
    table = model_variant.ranks(relation=["r1", "r3"], side=side, among=candidate_labels, among_answers=among_answers)
    target_column = 0 if side == "head" else 2
    known, ranked_count = get_all_triples(model_variant), 0
    for row in table.to_pylist():
        triple = row["head"], row["relation"], row["tail"]
        relation_targets = {
            labels[target_column]
            for labels in get_labelled_triples(model_variant.graph, "train")
            if labels[1] == row["relation"]
        }
        candidates = [x for x in candidate_labels if x in relation_targets or not among_answers]
        if row["relation"] not in ("r1", "r3") or triple[target_column] not in candidates:
            assert (row[f"{side}_rank"], row["left_out"]) == (None, "outside the task")
        elif "e100" not in triple:
            assert row[f"{side}_rank"] == compute_reference_rank(model_variant, triple, side, known, candidates)
            ranked_count += 1
    assert ranked_count >= 3 and len(table) == 60


def test_strided_shards_give_the_same_ranks_as_one_block(small_graph):
    train_step = build_small_train_step(small_graph)
    scorer, rows = build_test_scorer(train_step), get_all_embeddings(train_step.model.encoder)
    strided_scorer = replace(
        scorer, entity_embeddings=StoredVectors([RowBlock(i, rows[i::3].contiguous(), 3) for i in range(3)])
    )
    task = Task(small_graph, candidate_ids=np.arange(0, 101, 2))
    task_rows = np.flatnonzero(task.mark_included(small_graph.triples("test")))
    expected, actual = (
        compute_split_ranks(x, small_graph, "filtered", "test", task_rows, task) for x in (scorer, strided_scorer)
    )
    assert len(task_rows) and expected.tolist() == actual.tolist()


@pytest.mark.parametrize("protocol", ["filtered", "ogb"])
def test_split_passed_as_triples_keeps_its_ranks_except_training_triples(model_variant, protocol):
    test, train = (get_labelled_triples(model_variant.graph, split) for split in ("test", "train"))
    is_new = np.array([labels not in train for labels in test])
    given = model_variant.ranks(test, protocol=protocol).filter(is_new)
    assert given == model_variant.ranks(protocol=protocol)[30:].filter(is_new).drop_columns("split")
    metrics = model_variant.evaluate(protocol, triples=test)["given"]
    assert metrics["left_out"] == {"trained on": 3}
    assert metrics["mr"] == pytest.approx(np.mean([given["head_rank"], given["tail_rank"]]))


def test_given_triples_filter_each_other(model):
    known = get_all_triples(model)
    given = [x for i in range(1, 30) if (x := ("e5", "r0", f"e{i}")) not in known]
    ranks = model.ranks(given, side="tail", among=[f"e{i}" for i in range(100)])["tail_rank"].to_pylist()
    candidates = [f"e{i}" for i in range(100)]
    assert ranks == [compute_reference_rank(model, x, "tail", known | set(given), candidates) for x in given]


def test_each_given_triple_is_ranked_or_has_a_left_out_reason(model, tmp_path):
    training_triples, (test_triple, *_) = (
        get_labelled_triples(model.graph, "train")[:2],
        get_labelled_triples(model.graph, "test"),
    )
    rows = [(*x, "true") for x in (*training_triples, test_triple, ("e1", "r0", "absent"), ("absent", "r9", "e1"))]
    rows = [("head", "relation", "tail", "label"), *rows, ("e1", "r0", "e2", "false")]
    (tmp_path / "t.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    failure = run_command("evaluate", model.path, "--triples", tmp_path / "t.csv")
    assert failure.status == 1 and "line 6: There is no entity 'absent'" in failure.err
    result = run_command("evaluate", model.path, "--triples", tmp_path / "t.csv", "--skip-unknown", "--json")
    given = json.loads(result.out)["given"]
    assert (given["triples"], given["left_out"]) == (1, {"trained on": 2, "unknown label": 2})
    assert "'absent'" in result.err and "'r9'" in result.err and "marked as false: 1" in result.err
    reasons = model.ranks(tmp_path / "t.csv", skip_unknown=True)["left_out"].to_pylist()
    assert reasons == ["trained on", "trained on", None, "unknown label", "unknown label"]


def test_training_triples_of_the_warm_start_source_are_not_ranked(model, tmp_path):
    train = get_labelled_triples(model.graph, "train")
    warm_started = train_briefly(
        {"train": train[1:], "test": get_labelled_triples(model.graph, "test")}, tmp_path, init_from=model.path
    )
    assert warm_started.ranks([train[0]])["left_out"].to_pylist() == ["trained on"]


def test_results_describe_only_a_restricted_task(model):
    result = run_command(
        "evaluate", model.path, "--relation", "r1", "--relation", "r0", "--side", "tail", "--among-answers"
    )
    assert "Limited to tails of 'r0', 'r1', among the relation's answers in training." in result.out
    assert model.evaluate(side="head")["task"]["sides"] == ["head"]
    assert "task" not in model.evaluate(side="both")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relation": "r11"}, "no relation 'r11'. Close matches"),
        ({"side": "left"}, "not 'left'"),
        ({"among": ["e1", "x"]}, "Candidate 2"),
        ({"among": "e100"}, "Set the side option"),
        ({"among_answers": True, "protocol": "ogb"}, "its own 500 candidates"),
        ({"skip_unknown": True}, "no effect"),
        ({"triples": [("e1", "r0", None)], "skip_unknown": True}, "entity is missing"),
        ({"triples": [("x", "r0", "e1")], "skip_unknown": True}, r"None of the triples .*unknown label: 1"),
    ],
)
def test_invalid_evaluation_options_raise_user_error(model, options, message):
    with pytest.raises(UserError, match=message):
        model.evaluate(**options)
