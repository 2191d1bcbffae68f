"""The world size, and stopping and resuming, affect the results only through rounding."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.building import SMALL_SETTINGS
from tests.gpu.cases import BATCH_SHARING
from tests.training.ranks_worker import train_until
from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.scores.catalogue import SCORES

pytestmark = pytest.mark.slow

# Adam is invariant to gradient scale, which would hide a wrong reduction. With a large epsilon it acts like SGD.
SGD_LIKE = {"optimiser.epsilon": 1.0, "optimiser.rate": 0.5}
ATTENTION = {"model.encoder": "attention", "attention.reserved": 0.13, "attention.neighbours": 3}
CASES = {
    "table-sgd": {**SGD_LIKE, "optimiser.rule": "adam", "loss.penalty": 0.4, "optimiser.schedule": "drops"},
    "table-row-wise": {"sampling.sides": "both", "sampling.head_share": 0.3, "evaluation.protocol": "ogb"},
    "table-local-negatives": {"sampling.negative_classes": 6, "sampling.sides": "both"},
    "table-own-negatives": {"sampling.group": 1, "optimiser.rule": "adam", "sampling.filter_known": False},
    "fewer-groups-than-ranks": {**SGD_LIKE, **ATTENTION, "sampling.batch": 8, "attention.reserved": 0.02},
    "attention-sgd": {
        **SGD_LIKE,
        **ATTENTION,
        "optimiser.rule": "adam",
        "attention.dropout": 0.2,
        "attention.hide": 0.5,
        "attention.fingerprint": 0.1,
    },
    "table-matrix-product": {**SGD_LIKE, **BATCH_SHARING, "sampling.typed": 0.5, "optimiser.rule": "adam"},
    "table-one-vs-all": {**BATCH_SHARING, "sampling.negatives": 1000, "sampling.sides": "both", "model.inverse": True},
    "attention-matrix-product": {**SGD_LIKE, **ATTENTION, **BATCH_SHARING, "attention.hide": 0.5},
    "attention-row-wise": {**ATTENTION, "attention.similar_by": "features", "model.score": "rotate"},
}
# Each score with each encoder, and with every loss term that must be summed over the ranks.
ALL_LOSS_TERMS = {"loss.n3": 0.1, "loss.l2": 0.05, "sampling.typed": 0.5, "sampling.in_batch": True, "train.steps": 3}
SOFTMAX = {"loss.kind": "softmax", "model.inverse": True}
SCORE_CASES = {
    f"{score}-{name}": {
        **SGD_LIKE,
        **ALL_LOSS_TERMS,
        **encoder,
        **(SOFTMAX if (i + j) % 2 else {}),
        "model.score": score,
    }
    for i, score in enumerate(SCORES)
    for j, (name, encoder) in enumerate({"table": {}, "attention": ATTENTION}.items())
}


def launch_torchrun(world_size, jobs, directory):
    (directory / "jobs.json").write_text(json.dumps(jobs))
    worker = Path(__file__).with_name("ranks_worker.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world_size}", worker]
    process = subprocess.run([*command, directory / "jobs.json"], capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr


@pytest.fixture(scope="module")
def runs(small_graph, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    common = {
        "data": str(small_graph.directory),
        "prepare.cache": str(small_graph.cache_directory),
        "runtime.device": "cpu",
    }
    common |= {"train.validations": 3, "train.patience": 0, "checkpoint.every_steps": 9}

    def make_jobs(name, last_step=None, cases=CASES, **overrides):
        return [
            ({**SMALL_SETTINGS, **common, **x, **overrides, "out": f"{directory}/{k}/{name}"}, last_step)
            for k, x in cases.items()
        ]

    one_validation = {"train.validations": 1, "checkpoint.every_steps": None}
    score_jobs = {world_size: make_jobs(world_size, cases=SCORE_CASES, **one_validation) for world_size in "12"}
    for job in (
        score_jobs["1"]
        + make_jobs("1")
        + make_jobs("1-resumed", 9)
        + make_jobs("1-resumed")
        + make_jobs("1-one-validation", **one_validation)
    ):
        train_until(*job)
    for job in make_jobs("1-halfway", 9):
        train_until(*job)
    launch_torchrun(
        2,
        score_jobs["2"]
        + make_jobs("2")
        + make_jobs("2-then-3", 9)
        + make_jobs("2-resumed", 9)
        + make_jobs("2-resumed"),
        directory,
    )
    launch_torchrun(3, make_jobs("3") + make_jobs("2-then-3"), directory)
    yield directory
    shutil.rmtree(directory)


def read_checkpoint_arrays(run, step=20):
    checkpoint = Checkpoint.open(run / "checkpoints" / f"step-{step}")
    return {name: checkpoint.read_array(name) for name in checkpoint.arrays}


def read_results(run):
    return json.loads((run / "results.json").read_text())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", ["2", "3", "2-then-3"])
def test_world_size_does_not_change_weights_or_metrics(runs, case, variant):
    assert_close(
        read_checkpoint_arrays(runs / case / variant), read_checkpoint_arrays(runs / case / "1"), rtol=0, atol=1e-9
    )
    actual, expected = read_results(runs / case / variant), read_results(runs / case / "1")
    assert (actual["valid"], actual["test"]) == (expected["valid"], expected["test"])
    assert actual["resumed_from_step"] == (9 if variant == "2-then-3" else None)


@pytest.mark.parametrize("case", SCORE_CASES)
def test_every_score_trains_identically_on_one_and_two_ranks(runs, case):
    actual, expected = (read_checkpoint_arrays(runs / case / world_size, 3) for world_size in "21")
    assert_close(actual, expected, rtol=0, atol=1e-9)
    assert expected["relations.first"].abs().amax(1).median() > 1e-5 and expected["table.second"].max() > 0
    assert read_results(runs / case / "2")["test"] == read_results(runs / case / "1")["test"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("world_size", ["1", "2"])
def test_resumed_run_is_bit_identical_to_uninterrupted_run(runs, case, world_size):
    assert read_results(runs / case / f"{world_size}-resumed")["resumed_from_step"] == 9
    assert_close(
        read_checkpoint_arrays(runs / case / f"{world_size}-resumed"),
        read_checkpoint_arrays(runs / case / world_size),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("case", CASES)
def test_validation_and_checkpointing_do_not_change_weights(runs, case):
    assert_close(
        read_checkpoint_arrays(runs / case / "1-one-validation"),
        read_checkpoint_arrays(runs / case / "1"),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("case", CASES)
def test_weight_change_is_far_above_comparison_tolerance(runs, case):
    earlier = Checkpoint.open(runs / case / "1-halfway" / "checkpoints" / "step-9")
    for name in ("table.weights", "relations.weights"):
        assert torch.dist(earlier.read_array(name), read_checkpoint_arrays(runs / case / "1")[name], torch.inf) > 1e-5
