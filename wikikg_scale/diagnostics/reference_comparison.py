"""Compare a kernel backend with the PyTorch reference, over a few small training steps on the same device."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings
from wikikg_scale.diagnostics.kernel_probes import probe_ranking, probe_scoring, probe_segment_sums
from wikikg_scale.diagnostics.self_test_config import STEP_COUNT, get_entity_count
from wikikg_scale.distributed.world import World
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.errors import DivergedError
from wikikg_scale.evaluation.metrics import compute_split_ranks
from wikikg_scale.graph.entity_features import EntityFeatures
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples
from wikikg_scale.graph.writing import InMemoryGraph, write_graph
from wikikg_scale.kernels import reference
from wikikg_scale.machine.runtime import Runtime, force_float32_accumulation
from wikikg_scale.model_builder import build_train_step
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.state import get_state_arrays
from wikikg_scale.training.step import TrainStep

RELATION_COUNT = 3
TRIPLES_PER_ENTITY = 4
TEST_TRIPLE_COUNT = 32
FEATURE_DIM = 8
TOLERANCE = 0.01
ABSOLUTE_TOLERANCE = 1e-7
"""For an array that the reference leaves unchanged.

A softmax over one reserved entity has a gradient of exactly 0 in the reference, and of rounding error in Triton.
"""
COLUMN_BLOCK_SIZE = 32
SEED_COUNT = 3


class Output(NamedTuple):
    """An array to compare. Its error is measured relative to its change from `initial_value`."""

    value: Tensor
    initial_value: Tensor | int = 0
    is_exact: bool = False  # whether any difference is an error


def find_mismatch(settings: Settings, runtime: Runtime) -> str | None:
    """Describe the output on which `runtime.kernels` differ most from the reference, or return None if all agree.

    `settings` come from `derive_self_test_settings`. A mismatch counts only if it occurs for every seed, as that of a
    wrong kernel does. For a single seed, rounding can flip the sign of an L1 distance's term, and so its gradient.
    """
    device = runtime.world.device
    local_runtime = runtime._replace(world=World(device))
    with (
        tempfile.TemporaryDirectory() as directory,
        torch.inference_mode(False),  # these three override modes that a caller of `load` may have set
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        force_float32_accumulation(),
    ):
        graph = generate_random_graph(settings, Path(directory))
        config = resolve_defaults(settings, graph)
        for seed in range(SEED_COUNT):
            name, error = find_largest_error(replace(config, seed=seed), graph, local_runtime)
            if error <= TOLERANCE:
                return None
    amount = f" by {error:.1%}" if math.isfinite(error) else ""
    return f"`{name}` differs from the reference{amount}"


def generate_random_graph(settings: Settings, cache_directory: Path) -> Graph:
    """Generate the self-test's graph. If the encoder reads entity features, every second entity has them."""
    rng = np.random.default_rng(0)
    entity_count = get_entity_count(settings)
    splits = {}
    for split, size in {"train": TRIPLES_PER_ENTITY * entity_count, "valid": 0, "test": TEST_TRIPLE_COUNT}.items():
        head, relation, tail = (
            rng.integers(count, size=size, dtype=np.int32) for count in (entity_count, RELATION_COUNT, entity_count)
        )
        tail[::4] = 0  # a hub, whose gradient is reduced from several partial sums
        splits[split] = Triples(head, relation, tail)
    entities, relations = (pa.array(map(str, range(count))) for count in (entity_count, RELATION_COUNT))
    in_memory_graph = InMemoryGraph(entities, relations, splits)
    if find_encoder(settings["model.encoder"]).reads_features:
        entity_ids = np.arange(0, entity_count, 2, dtype=np.int32)
        features = EntityFeatures(entity_ids, rng.standard_normal((len(entity_ids), FEATURE_DIM), np.float32))
        in_memory_graph = replace(in_memory_graph, features=lambda: [features])
    directory = cache_directory / "graph"
    directory.mkdir()
    write_graph(directory, in_memory_graph, "self-test", seed=0, names=None)
    return Graph.open(directory, cache_directory)


def find_largest_error(config: ResolvedConfig, graph: Graph, runtime: Runtime) -> tuple[str, float]:
    """Return the name of the output that differs most from the reference, and its relative error."""
    reference_config = replace(config, runtime=replace(config.runtime, kernels="reference"))
    expected = compute_outputs(reference_config, graph, runtime._replace(kernels=reference))
    actual = compute_outputs(config, graph, runtime)
    errors = {name: _compute_relative_error(actual[name].value, output) for name, output in expected.items()}
    return max(errors.items(), key=lambda item: item[1])


def compute_outputs(config: ResolvedConfig, graph: Graph, runtime: Runtime) -> dict[str, Output]:
    """Train for STEP_COUNT steps. Return the weights, the optimiser state, the loss, test ranks and probe results."""
    train_step = build_train_step(config, graph, LearningRateSchedule(config.optimiser, [(0, STEP_COUNT)]), runtime)
    initial_state = _copy_state(train_step)
    for step in range(1, STEP_COUNT + 1):
        train_step.step(step)
    outputs = {name: Output(value, initial_state[name]) for name, value in _copy_state(train_step).items()}
    outputs["loss"] = Output(torch.tensor(train_step.pop_totals()[0]))
    outputs["ranks"] = Output(_compute_test_ranks(train_step, graph, runtime))
    model = train_step.model
    for name, value in (probe_scoring(model) | probe_segment_sums(model, runtime.kernels)).items():
        outputs[name] = Output(value.cpu())
    for name, value in probe_ranking(runtime.kernels, model.relations.weights.dtype, runtime.world.device).items():
        outputs[name] = Output(value.cpu(), is_exact=True)
    return outputs


def _copy_state(train_step: TrainStep) -> dict[str, Tensor]:
    return {name: block.rows.to("cpu", copy=True) for name, block in get_state_arrays(train_step).items()}


def _compute_test_ranks(train_step: TrainStep, graph: Graph, runtime: Runtime) -> Tensor:
    model = train_step.model
    scorer = EmbeddingScorer(
        model.score_backend, model.relations.weights, model.encoder.vectors(), runtime.kernels, runtime.world
    )
    try:
        return compute_split_ranks(scorer, graph, "filtered", "test", np.arange(TEST_TRIPLE_COUNT))
    except DivergedError:
        return torch.tensor(torch.nan)


def _compute_relative_error(actual: Tensor, expected: Output) -> float:
    """Return the summed absolute error of the worst block of columns, relative to a block's mean expected change.

    Summing tolerates a few outliers. Blocks keep a high dimension from hiding one wrong column.
    """
    value = expected.value.double()
    difference = (actual - value).abs()
    if actual.is_floating_point():  # an update can be smaller than the resolution of the weight's dtype
        difference = (difference - STEP_COUNT * torch.finfo(actual.dtype).eps * value.abs()).clamp(min=0)
    change = (value - expected.initial_value).abs().sum()
    if difference.le(0 if change else ABSOLUTE_TOLERANCE).all():
        return 0.0
    column_errors = torch.atleast_2d(difference).flatten(0, -2).sum(0)
    max_block_error = torch.stack([block.sum() for block in column_errors.split(COLUMN_BLOCK_SIZE)]).max()
    block_change = change * min(COLUMN_BLOCK_SIZE / len(column_errors), 1)
    return math.inf if expected.is_exact or max_block_error.isnan() else float(max_block_error / block_change)
