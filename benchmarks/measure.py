"""Shared benchmark helpers: load a recipe, and time training and evaluation."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.baseline import BaselineTrainer, BaselineTransERR
from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.evaluation.metrics import compute_split_ranks
from wikikg_scale.evaluation.ranking import load_ogb_evaluator
from wikikg_scale.graph.negatives import load_evaluation_negatives
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Side
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.model_builder import build_train_step
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.step import TrainStep

CONFIGS_DIRECTORY = Path(__file__).parent.parent / "configs"


def load_recipe(name: str | None, graph: Graph, settings: dict[str, Any] | None = None) -> ResolvedConfig:
    """Load `configs/<name>.yaml` (the defaults if `name` is None), apply `settings` and resolve it for `graph`."""
    return resolve_defaults(load_settings(name and CONFIGS_DIRECTORY / f"{name}.yaml", settings), graph)


def create_train_step(config: ResolvedConfig, graph: Graph, runtime: Runtime) -> TrainStep:
    return build_train_step(
        config, graph, LearningRateSchedule(config.optimiser, [(0, config.train.steps or 0)]), runtime
    )


def time_call(function: Callable[[], object]) -> float:
    """Return the wall time of `function()` in seconds, synchronising the GPU before and after."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def _run_steps(trainer: TrainStep | BaselineTrainer, steps: range) -> None:
    for step in steps:
        trainer.step(step)


def measure_training_throughput(train_step: TrainStep, warmup_steps: int, step_count: int) -> float:
    """Measure triples per second, including sampling time and excluding padding. `train_step` must be unused."""
    _run_steps(train_step, range(1, warmup_steps + 1))
    train_step.pop_totals()
    seconds = time_call(lambda: _run_steps(train_step, range(warmup_steps + 1, warmup_steps + step_count + 1)))
    return train_step.pop_totals()[1] / seconds


def measure_baseline_throughput(trainer: BaselineTrainer, warmup_steps: int, step_count: int) -> float:
    _run_steps(trainer, range(warmup_steps))
    return step_count * trainer.batch_size / time_call(lambda: _run_steps(trainer, range(step_count)))


def build_scorer(train_step: TrainStep) -> EmbeddingScorer:
    model = train_step.model
    kernels = train_step.objective.kernels
    return EmbeddingScorer(
        model.score_backend, model.relations.weights, model.encoder.vectors(), kernels, train_step.world
    )


def measure_ogb_throughput(scorer: EmbeddingScorer, graph: Graph, triple_count: int) -> float:
    """Measure test triples ranked per second on both sides, including reading negatives and OGB's evaluator."""
    compute_split_ranks(scorer, graph, "ogb", "test", np.arange(16))
    return triple_count / time_call(lambda: compute_split_ranks(scorer, graph, "ogb", "test", np.arange(triple_count)))


@torch.no_grad()
def measure_baseline_ogb_throughput(model: BaselineTransERR, graph: Graph, triple_count: int, batch_size: int) -> float:
    def rank_triples() -> None:
        for rows in np.array_split(np.arange(triple_count), triple_count // batch_size):
            triples = graph.triples("test").take(rows)
            for side in Side:
                query_entity, target = triples.get_query_and_target(side)
                candidate_ids = np.column_stack([target, load_evaluation_negatives(graph, "test", side, rows)])
                columns = query_entity, triples.relation, candidate_ids
                scores = model(*(torch.tensor(x, device=model.entities.device).long() for x in columns), side)
                load_ogb_evaluator().eval({"y_pred_pos": scores[:, 0], "y_pred_neg": scores[:, 1:]})

    load_ogb_evaluator()  # keeps the import of ogb out of the timing
    return triple_count / time_call(rank_triples)


def format_markdown_table(rows: list[list[str]]) -> str:
    """Format `rows` as a Markdown table whose header is the first row."""
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])
