"""Train, stop, resume, evaluate and predict on simulated GPUs, compared with a single CPU process."""

import json
import signal
from unittest.mock import patch

import pytest
import torch.distributed as dist

import wikikg_scale
from tests.building import SMALL_SETTINGS
from tests.gpu.cases import CASES, assert_close_float64, run_with_short_blocks
from tests.simulated_gpu import count_operations, run_on_simulated_gpus
from tests.training.ranks_worker import train_until
from tests.using import get_labelled_triples, run_command
from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.distributed.stop import Stopped
from wikikg_scale.training.step import TrainStep

pytestmark = pytest.mark.slow
STEP_COUNT = 6
STOP_STEP = 4
"""Later than the few steps of the GPU self-test, so that only the real run receives the signal."""


def make_settings(graph, case, run_directory, device):
    schedule = {"train.steps": STEP_COUNT, "train.validations": 2, "train.patience": 0}
    paths = {"data": str(graph.directory), "prepare.cache": str(graph.cache_directory), "out": str(run_directory)}
    return SMALL_SETTINGS | CASES[case] | schedule | paths | {"runtime.device": device, "runtime.threads": 1}


def train_until_sigterm(settings):
    original_step = TrainStep.step

    def step(self, step_number):
        original_step(self, step_number)
        if step_number == STOP_STEP:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(TrainStep, "step", step), pytest.raises(Stopped):
        train_until(settings)


def evaluate_run(run_directory, device):
    """Return the MRR per split that `wikikg-scale evaluate` prints. Ranks other than 0 print nothing."""
    result = run_command("evaluate", run_directory, "--json", "--runtime.device", device)
    assert result.status == 0, result.err
    return result.out and {split: json.loads(result.out)[split]["mrr"] for split in ("valid", "test")}


def predict_with_run(run_directory, device):
    """Return the labels and the numeric values from `predict`, `nearest`, `score` and `embed`."""
    model = wikikg_scale.load(run_directory, {"device": device})
    tails = model.predict(head=["e1", "e2"], relation="r1", k=5).to_pydict()
    neighbours = model.nearest("e3", k=4).to_pydict()
    scores = model.score(["e1", "e4"], "r2", "e0").to_pydict()
    labels = tails["tail"] + neighbours["neighbour"]
    return labels, tails["score"] + neighbours["similarity"] + scores["score"] + model.embed("e5").tolist()


def run_on_gpu(settings):
    dist.init_process_group("nccl")
    train_until_sigterm(settings)
    with count_operations() as resume_counts:
        train_until(settings)
    return resume_counts, evaluate_run(settings["out"], "cuda"), predict_with_run(settings["out"], "cuda")


def warm_start_on_gpu(settings):
    dist.init_process_group("nccl")
    train_until(settings)


def load_last_checkpoint(run_directory):
    checkpoint = Checkpoint.open(run_directory / "checkpoints" / f"step-{STEP_COUNT}")
    return {name: checkpoint.read_array(name) for name in checkpoint.arrays}


@pytest.mark.parametrize(
    ("case", "world_size"),
    [
        ("per-triple-negatives", 1),
        ("shared-negatives", 2),
        ("matrix-product", 1),
        ("matrix-product", 2),
        ("attention", 1),
        ("attention", 2),
    ],
)
def test_resumed_gpu_run_matches_cpu_weights_metrics_and_predictions(small_graph, tmp_path, case, world_size):
    cpu_run, gpu_run = tmp_path / "cpu", tmp_path / "gpu"
    train_until(make_settings(small_graph, case, cpu_run, "cpu"))
    rank_results = run_on_simulated_gpus(
        world_size, run_with_short_blocks, run_on_gpu, make_settings(small_graph, case, gpu_run, "auto")
    )
    resume_counts, metrics, (labels, values) = rank_results[0]

    assert json.loads((gpu_run / "results.json").read_text())["resumed_from_step"] == STOP_STEP
    assert "_update_rows" in {x.name for x in resume_counts.launches}
    assert bool(resume_counts.collectives) == (world_size > 1)
    assert_close_float64(load_last_checkpoint(gpu_run), load_last_checkpoint(cpu_run))
    assert_close_float64(metrics, evaluate_run(cpu_run, "cpu"))
    expected_labels, expected_values = predict_with_run(cpu_run, "cpu")
    assert labels == expected_labels
    assert_close_float64(values, expected_values)


def test_warm_start_with_new_triples_on_gpus_matches_cpu_weights(small_graph, tmp_path):
    case = "per-triple-negatives"
    splits = {split: get_labelled_triples(small_graph, split) for split in ("train", "valid", "test")}
    splits["train"] = [triple for triple in splits["train"][10:] if triple[1] != "r2"]
    source_settings = SMALL_SETTINGS | CASES[case] | {"evaluation.protocol": "filtered", "evidence.enabled": False}
    source = wikikg_scale.train(splits, out=tmp_path / "source", train={"validations": 1}, **source_settings)
    warm_start = {"init_from": str(source.path), "optimiser.rate": 0.1}
    train_until(make_settings(small_graph, case, tmp_path / "cpu", "cpu") | warm_start)
    gpu_settings = make_settings(small_graph, case, tmp_path / "gpu", "auto") | warm_start
    run_on_simulated_gpus(2, run_with_short_blocks, warm_start_on_gpu, gpu_settings)

    plan = json.loads((tmp_path / "gpu" / "fine_tuning.json").read_text())
    assert plan["oversampled_fraction"] > 0 and plan["learning_rate_gain"] > 1
    assert_close_float64(load_last_checkpoint(tmp_path / "gpu"), load_last_checkpoint(tmp_path / "cpu"))
