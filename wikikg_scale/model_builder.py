"""Build the model and its training step from a resolved config."""

from dataclasses import replace

import torch
import torch.distributed as dist

from wikikg_scale.config.model import build_relation_layout, count_table_rows, get_encoder_config
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.distributed.world import World
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels.interface import NormRegulariser
from wikikg_scale.losses import LossSettings, find_loss
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.precision import select_matmul_dtype
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.model import Model
from wikikg_scale.sampling.sampler import Sampler
from wikikg_scale.scores.backends import create_score_backend
from wikikg_scale.tables.context import BuildContext
from wikikg_scale.tables.optimiser import RowOptimiser
from wikikg_scale.tables.replicated import ReplicatedTable
from wikikg_scale.training.cuda_graph import CudaGraphRunner
from wikikg_scale.training.dense import DenseOptimiser
from wikikg_scale.training.matmul_objective import MatmulObjective
from wikikg_scale.training.objective import Objective
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.step import TrainStep
from wikikg_scale.training.step_counter import StepCounter


def build_context(config: ResolvedConfig, runtime: Runtime) -> BuildContext:
    dtype = getattr(torch, config.runtime.dtype)
    local_slot_count = config.sampling.count_local_slots(runtime.world.size)
    return BuildContext(
        runtime.world, runtime.kernels, dtype, config.seed, config.model.width, config.model.initial, local_slot_count
    )


def build_table_optimiser(
    config: ResolvedConfig, graph: Graph, schedule: LearningRateSchedule, runtime: Runtime, step_counter: StepCounter
) -> RowOptimiser:
    """Build the optimiser of the entity table."""
    # `loss.penalty` multiplies the mean squared norm of all rows, so its gradient for a row is this times the row.
    weight_decay = 2 * config.loss.penalty / (count_table_rows(config, graph) + graph.num_relations)
    params = schedule.build_optimiser_params(step_counter)
    optimiser = RowOptimiser(runtime.kernels, params, use_momentum=config.optimiser.rule == "adam")
    return optimiser.replace_weight_decay(weight_decay)


def build_train_step(
    config: ResolvedConfig, graph: Graph, schedule: LearningRateSchedule, runtime: Runtime
) -> TrainStep:
    """Build a newly initialised model, with its sampler, objective and optimisers."""
    world, kernels = runtime
    context = build_context(config, runtime)
    step_counter = StepCounter(world.device)
    optimiser = build_table_optimiser(config, graph, schedule, runtime, step_counter)
    dense_adam = replace(optimiser, use_momentum=True).scale_learning_rate(config.optimiser.dense_gain)
    encoder = find_encoder(config.model.encoder)(graph, get_encoder_config(config), context, optimiser)
    layout = build_relation_layout(config)
    noise = context.create_uniform("relations", graph.num_relations, layout.parameter_count, context.init_bound)
    weights = layout.compute_initial_weights(
        noise.view(len(noise), layout.row_count, layout.column_count), config.model.identity
    )
    relations = ReplicatedTable(weights, config.sampling.group_count, world, dense_adam)
    model = Model(encoder, relations, create_score_backend(layout, kernels, world.device, _count_scores(config)))

    loss = config.loss
    loss_settings = LossSettings(loss.margin, loss.temperature)
    regulariser = NormRegulariser(loss.l2, loss.n3, layout.score.component_count)
    objective = Objective(model.score_backend, kernels, find_loss(loss.kind), loss_settings, regulariser)
    if config.sampling.shared_by == "batch":
        matmul_dtype = select_matmul_dtype(config.model.precision, context.dtype, world.device)
        objective = MatmulObjective(**vars(objective), matmul_dtype=matmul_dtype)
    sampler = Sampler(graph, config.sampling, config.seed, kernels, world, context.dtype)
    dense_optimiser = DenseOptimiser(encoder, dense_adam, world)
    use_cuda_graph = encoder.fixed_shapes and objective.is_fused and _can_use_cuda_graph(config.runtime, world)
    graph_runner = CudaGraphRunner() if use_cuda_graph else None
    return TrainStep(model, sampler, objective, dense_optimiser, step_counter, schedule.total_steps, graph_runner)


def _count_scores(config: ResolvedConfig) -> int:
    """Count the scores that the whole run computes, over all ranks. A backward pass costs as much as two of them."""
    sampling = config.sampling
    return 3 * config.train.steps * sampling.batch * sampling.side_count * sampling.candidate_count


def _can_use_cuda_graph(config: RuntimeConfig, world: World) -> bool:
    """Graph capture forbids host synchronisation, which only the Triton kernels and NCCL avoid."""
    uses_triton = world.device.type == "cuda" and config.kernels in ("auto", "triton")
    return (
        config.cuda_graph and uses_triton and not (world.has_process_group and dist.get_backend(world.group) == "gloo")
    )
