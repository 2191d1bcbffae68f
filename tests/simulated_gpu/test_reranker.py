"""Evaluate a run's reranker on simulated GPUs, compared with the CPU."""

from unittest.mock import patch

import pytest

import wikikg_scale
from tests.reranking.graphs import make_citizenship_graph, train_short_run
from tests.simulated_gpu import run_on_simulated_gpus
from wikikg_scale.reranking.mlp import FeatureMlp

pytestmark = pytest.mark.slow


def evaluate_on_gpu(run_directory):
    """Return the reranked test metrics, and whether each call of the MLP had its inputs on the GPU."""
    original_forward, is_on_gpu = FeatureMlp.forward, []

    def forward(self, inputs, relations):
        is_on_gpu.append(inputs.is_cuda)
        return original_forward(self, inputs, relations)

    with patch.object(FeatureMlp, "forward", forward), patch("wikikg_scale.reranking.pipeline.DEVICE_BLOCK_SIZE", 200):
        results = wikikg_scale.load(run_directory, {"device": "cuda"}).evaluate("ogb")
    return results["with_evidence"]["test"], is_on_gpu


def test_gpu_computes_logits_and_gives_same_metrics(isolated_cache, tmp_path):
    model = train_short_run(make_citizenship_graph(), tmp_path / "run")
    [(actual, is_on_gpu)] = run_on_simulated_gpus(1, evaluate_on_gpu, model.path)
    assert is_on_gpu and all(is_on_gpu)
    assert actual == pytest.approx(model.evaluate("ogb")["with_evidence"]["test"], rel=1e-3)
