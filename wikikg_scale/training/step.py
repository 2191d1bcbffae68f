"""One training step. Its batch and its indices are precomputed for a block of consecutive steps at a time."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from wikikg_scale.encoders.encoder import Request
from wikikg_scale.model import Model
from wikikg_scale.sampling.sampler import Batch, Sampler
from wikikg_scale.tables.replicated import ReplicatedPlan
from wikikg_scale.training.cuda_graph import CudaGraphRunner
from wikikg_scale.training.dense import DenseOptimiser
from wikikg_scale.training.objective import Objective
from wikikg_scale.training.step_counter import StepCounter

MAX_SLOTS_PER_BLOCK = {"cpu": 1 << 19, "cuda": 1 << 24}
"""The number of slots (embedding lookups) in a block of steps, by device type.

Blocks amortise call overhead and the ranks' exchange of indices.
"""
MAX_STEPS_PER_BLOCK = 1024


class StepPlan(NamedTuple):
    """The inputs of a step that do not depend on the weights."""

    batch: Batch
    encoder_plan: Any
    relation_plan: ReplicatedPlan


class TrainStep:
    """Runs training steps, and accumulates their loss and triple count on the device.

    Its methods are collective: every rank must make each call. `step_counter` must be the one that the optimisers of
    `model` and `dense_optimiser` read. Without a `graph_runner`, steps run eagerly.
    """

    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        objective: Objective,
        dense_optimiser: DenseOptimiser,
        step_counter: StepCounter,
        total_steps: int,
        graph_runner: CudaGraphRunner | None = None,
    ) -> None:
        self.model = model
        self.sampler = sampler
        self.objective = objective
        self.dense_optimiser = dense_optimiser
        self.graph_runner = graph_runner
        self.world = sampler.world
        self.step_counter = step_counter
        device = self.world.device
        ids_per_step = sampler.config.slot_count + len(model.relations.state.weights)
        self.steps_per_block = min(
            max(MAX_SLOTS_PER_BLOCK[device.type] // ids_per_step, 1), MAX_STEPS_PER_BLOCK, total_steps
        )
        self._planned_steps = range(0)
        self._loss_sums = torch.zeros(
            sampler.local_group_count, sampler.config.group, dtype=torch.float64, device=device
        )
        self._triple_count = torch.zeros((), dtype=torch.int64, device=device)

    def step(self, step: int) -> None:
        """Run the forward pass, the backward pass and the optimisers for step number `step`, counted from 1."""
        if step not in self._planned_steps:
            self._plan_block(range(step, step + self.steps_per_block))
        index = self._planned_steps.index(step)
        if self.graph_runner:
            self.graph_runner.run_step(index, partial(self._execute_plan, step))
        else:
            self._execute_plan(step, [tensor[index] for tensor in self._plan_tensors])

    def pop_totals(self) -> tuple[float, int]:
        """Return the loss sum and the triple count since the last call. This waits for the device and all ranks."""
        totals = float(self.world.all_reduce_sum(self._loss_sums.sum())), int(self._triple_count)
        self._loss_sums.zero_()
        self._triple_count.zero_()
        return totals

    def _plan_block(self, steps: range) -> None:
        batches = self.sampler.sample_batches(steps)
        encoder_plan = self.model.encoder.plan(batches.ids)
        relation_plan = self.model.relations.plan_steps(batches.relation, batches.global_relations)
        self._plan_tensors, self._plan_spec = tree_flatten(StepPlan(batches, encoder_plan, relation_plan))
        self._planned_steps = steps
        if self.graph_runner:
            self.graph_runner.load_block(self._plan_tensors)
            self._plan_tensors = []

    @torch.enable_grad()
    def _execute_plan(self, step: int, plan_tensors: list[Tensor]) -> None:
        plan: StepPlan = tree_unflatten(plan_tensors, self._plan_spec)
        model = self.model
        batch = plan.batch
        lookup = self.dense_optimiser.wrapped_encoder(Request(batch.ids, step, batch.triple_indices, plan.encoder_plan))
        result = self.objective(batch, self.sampler.get_filtered_ids(batch), lookup, model.relations.weights)
        model.encoder.update(lookup, result.grad_entities)
        model.relations.update(plan.relation_plan, result.grad_relations)
        self.dense_optimiser.update_parameters()
        self.step_counter.increment()
        self._loss_sums.add_(result.losses)
        self._triple_count.add_(batch.triple_count)
