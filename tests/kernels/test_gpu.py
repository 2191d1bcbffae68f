"""Tests specific to the Triton backend: compilation, tile boundaries, CUDA graph replay and load errors."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.cases import (
    FORMS,
    compute_defined_outputs,
    make_groups,
    make_loss_inputs,
    make_optimiser_params,
    make_row_state,
    to_device,
)
from wikikg_scale.kernels import gpu, reference
from wikikg_scale.kernels.backends import load_kernels
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.losses import LossSettings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


def run_without_interpreter(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_kernels_compile_for_ampere_and_hopper_without_spilling():
    result = run_without_interpreter("-m", "tests.kernels.compilation", "80", "90")
    assert result.returncode == 0, result.stderr
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert {(x["name"], x["arch"]) for x in compiled} == {(name, arch) for name in launched for arch in (80, 90)}
    assert [x for x in compiled if x["spilled"] > 64 or x["shared"] > 48 * 1024] == []


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (FORMS[0], (2, 1, 5, 1028)),
        (FORMS[3], (1, 2, 3, 4000 if DEVICE == "cuda" else 260)),
        (FORMS[5], (2, 1, 3, 4000)),
        (Form(Operator.COMPLEX, Operator.QUATERNION, Metric.MODULUS, unit_rows=True), (2, 3, 5, 12)),
        (Form(Operator.QUATERNION, Operator.DIAGONAL, Metric.DOT, unit_rows=True), (1, 70, 5, 12)),
    ],
    ids=["wide", "wide-shared", "wide-unit", "mixed", "many-queries"],
)
def test_large_dimensions_and_mixed_forms_match_reference(form, shape):
    groups = to_device(make_groups(*shape, torch.float32), DEVICE)
    assert_close(gpu.compute_scores(form, groups), reference.compute_scores(form, groups), rtol=2e-5, atol=2e-4)
    loss_inputs = make_loss_inputs(groups)
    actual, expected = (compute_defined_outputs(kernels, form, groups, loss_inputs) for kernels in (gpu, reference))
    assert_close(actual[0], expected[0], rtol=1e-4, atol=2e-4)  # each loss is a difference of scores in the thousands
    assert_close(actual[1:], expected[1:], rtol=2e-5, atol=2e-4)


def test_segment_sum_matches_reference_across_chunk_boundaries():
    torch.manual_seed(0)
    lengths = torch.tensor([31, 1, 32, 33, 31, 1, 64, 0, 30, 2, 1200, 15, 1, 32])  # the chunk size is 32
    indices = torch.repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))].to(DEVICE)
    slot_gradients = torch.randn(len(indices), 200).double().to(DEVICE)
    assert_close(*(kernels.sum_rows(15, kernels.sort_indices(indices), slot_gradients) for kernels in (gpu, reference)))
    states, params = (
        [make_row_state(slot_gradients[:15], adam=True) for _ in range(2)],
        to_device(make_optimiser_params([0.1]), DEVICE),
    )
    for kernels, state in zip((gpu, reference), states, strict=True):
        kernels.apply_adam_update(state, kernels.sort_indices(indices), slot_gradients, params)
    assert_close(*states)


def make_training_step(kernels, adam, query_count, dtype):
    """Return a step function for a production-size batch with one heavily repeated row, and the state it updates."""
    group_count = 512 if query_count == 1 else 64
    groups = make_groups(group_count, query_count, 128, 200, dtype)
    state = make_row_state(torch.randn(50_000, 200, dtype=dtype).cuda(), adam)
    candidate_ids = torch.randint(50_000, (group_count, 128)).index_fill_(1, torch.arange(8), 7)
    groups = to_device(groups._replace(candidate_ids=candidate_ids, first_row=0), "cuda")
    groups = groups._replace(pair_embeddings=state.weights, candidate_embeddings=state.weights)
    loss_inputs = make_loss_inputs(groups, softmax=False)._replace(settings=LossSettings(400, 0.05))
    params = to_device(make_optimiser_params([0.01] * 9), "cuda")

    def step():
        order = kernels.sort_indices(
            torch.cat([x.flatten() for x in (groups.query_entity, groups.target, groups.candidate_ids)])
        )
        if adam:
            kernels.apply_adam_catch_up(state, order, params)
        slot_gradients = kernels.compute_loss_and_gradients(FORMS[0], groups, loss_inputs)[1].slots
        (kernels.apply_adam_update if adam else kernels.apply_row_wise_update)(state, order, slot_gradients, params)
        params.completed_steps.add_(1)
        groups.candidate_ids.copy_(groups.candidate_ids * 31 % 50_000)

    return step, state


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("adam", "query_count"), [(True, 1), (False, 64)], ids=["per-query-negatives", "shared-negatives"]
)
def test_production_size_steps_match_reference(adam, query_count):
    steps, states = zip(
        *(make_training_step(k, adam, query_count, torch.float64) for k in (gpu, reference)), strict=True
    )
    for step in steps * 4:
        step()
    assert_close(*states, rtol=1e-7, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("adam", "query_count"), [(True, 1), (False, 64)], ids=["per-query-negatives", "shared-negatives"]
)
def test_cuda_graph_replay_matches_eager_launch_bitwise(adam, query_count):
    (launch, launched), (step, replayed) = (make_training_step(gpu, adam, query_count, torch.float32) for _ in range(2))
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    launch()
    for _ in range(5):
        launch()
        graph.replay()
    assert replayed.last_step.max() == 6
    assert_close(replayed, launched, rtol=0, atol=0)


def test_load_kernels_returns_triton_backend_when_supported():
    assert load_kernels("triton", torch.device(DEVICE)) is gpu


@pytest.mark.parametrize(
    ("setup", "arguments", "expected_hint"),
    [
        ("", "'triton', torch.device('cpu')", "TRITON_INTERPRET=1"),
        ("sys.modules['triton'] = None", "'auto', torch.device('cuda')", "--runtime.kernels reference"),
        ("", "'auto', torch.device('cuda')", "--runtime.kernels reference"),
    ],
    ids=["cpu", "not-installed", "no-launch"],
)
def test_load_kernels_raises_with_hint_when_triton_cannot_run(setup, arguments, expected_hint):
    lines = ["import sys, torch", setup, "from wikikg_scale.kernels.backends import *", f"load_kernels({arguments})"]
    message = run_without_interpreter("-c", "\n".join(lines), CUDA_VISIBLE_DEVICES="").stderr.partition(
        "errors.UserError:"
    )
    assert expected_hint in message[2]
