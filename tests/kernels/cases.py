"""Seeded kernel inputs that include padding, repeated ids and out-of-range candidates."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from wikikg_scale import losses
from wikikg_scale.kernels import cpu, gpu
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.kernels.interface import Kernels, LossInputs, Operands, OptimiserParams, QueryGroups, RowState, Spans
from wikikg_scale.kernels.schedule_table import build_schedule_table
from wikikg_scale.losses import LossSettings

FORMS = [
    Form(Operator.QUATERNION, Operator.QUATERNION, Metric.L1),
    Form(Operator.QUATERNION, Operator.IDENTITY, Metric.DOT),
    Form(Operator.COMPLEX, Operator.COMPLEX, Metric.L1),
    Form(Operator.COMPLEX, Operator.IDENTITY, Metric.MODULUS),
    Form(Operator.COMPLEX, Operator.IDENTITY, Metric.DOT),
    Form(Operator.DIAGONAL, Operator.DIAGONAL, Metric.L1, unit_rows=True),
    Form(Operator.DIAGONAL, Operator.IDENTITY, Metric.DOT),
    Form(Operator.IDENTITY, Operator.IDENTITY, Metric.L1),
]


def make_groups(group_count, query_count, candidate_count, embedding_dim, dtype, seed=0) -> QueryGroups:
    torch.manual_seed(seed)
    pair_embeddings = torch.randn(13, embedding_dim, dtype=dtype)
    candidate_embeddings = torch.randn(29, embedding_dim, dtype=dtype)
    query_entity, target = torch.randint(13, (2, group_count, query_count))
    is_padding = torch.rand(group_count, query_count) < 0.2
    operands = Operands(*torch.randn(3, group_count, embedding_dim, dtype=dtype))
    ids = torch.randint(3, 36, (group_count, candidate_count))
    ids[0] = ids[0].clamp(5, 33)
    return QueryGroups(
        operands,
        pair_embeddings,
        query_entity.masked_fill(is_padding, -1),
        target.masked_fill(is_padding, -1),
        candidate_embeddings,
        ids,
        5,
    )


def get_valid_slot_mask(groups: QueryGroups):
    row_indices = groups.candidate_ids.flatten() - groups.first_row
    is_valid = groups.query_entity.flatten() >= 0
    return torch.cat([is_valid, is_valid, (row_indices >= 0) & (row_indices < len(groups.candidate_embeddings))])


def make_spans(group_count, query_count, max_length, id_count, seed=0):
    rng = np.random.default_rng(seed)
    lists = [
        np.sort(rng.choice(id_count, rng.integers(max_length + 1), replace=False))
        for _ in range(group_count * query_count)
    ]
    starts = torch.tensor(np.cumsum([0, *map(len, lists)]))
    values = torch.from_numpy(np.concatenate(lists).astype(np.int32))
    return Spans(values, starts[:-1].view(group_count, query_count), starts[1:].view(group_count, query_count)), lists


def make_loss_inputs(groups: QueryGroups, softmax=True) -> LossInputs:
    """Make loss inputs with a temperature low enough for every score to contribute to the gradient.

    The weights have both signs, and are scaled so that each contribution is close to 1.
    """
    (group_count, query_count), candidate_count, dtype = (
        groups.query_entity.shape,
        groups.candidate_ids.shape[1],
        groups.candidate_embeddings.dtype,
    )
    weight = (
        torch.randn(group_count, query_count, dtype=dtype) * (groups.query_entity.cpu() >= 0) * (200 if softmax else 4)
    )
    known_targets = make_spans(group_count, query_count, 4, 36)[0]
    log_prior = torch.randn(group_count, candidate_count, dtype=dtype)
    candidate_ids = torch.randint(36, (group_count, candidate_count))
    loss = losses.compute_softmax_loss if softmax else losses.compute_adversarial_loss
    return to_device(
        LossInputs(loss, LossSettings(3, 0.02), candidate_ids, known_targets, weight, log_prior),
        groups.candidate_embeddings.device,
    )


def compute_defined_outputs(kernels: Kernels, form, groups, loss_inputs):
    """Return the outputs of `compute_loss_and_gradients`, without the slots where they are undefined."""
    query_losses, gradients = kernels.compute_loss_and_gradients(form, groups, loss_inputs)
    return query_losses, *gradients.operands, gradients.slots[get_valid_slot_mask(groups)]


def make_row_state(weights, adam) -> RowState:
    row_count, embedding_dim = weights.shape
    exp_avg = weights.new_zeros(row_count, embedding_dim * adam)
    exp_avg_sq = weights.new_zeros(row_count, embedding_dim if adam else 1)
    return RowState(
        weights.clone(), exp_avg, exp_avg_sq, torch.zeros(row_count, dtype=torch.int32, device=weights.device)
    )


def make_optimiser_params(learning_rates, resets=(), **options) -> OptimiserParams:
    table = build_schedule_table(np.asarray(learning_rates, float), list(resets), 0.9, 0.999)
    return OptimiserParams(table, torch.zeros(1, dtype=torch.int64), **{"epsilon": 1e-8, **options})


def to_device(values, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), values)


class CudaBackendProxy:
    """Runs a backend on the GPU for CPU tensors, and copies back the results and any in-place changes."""

    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        function = getattr(self.backend, name)

        def call(*args):
            device_args = to_device(args, "cuda")
            result = function(*device_args)
            for host_value, device_value in zip(tree_leaves(args), tree_leaves(device_args), strict=True):
                if isinstance(host_value, torch.Tensor):
                    host_value.copy_(device_value)
            return to_device(result, "cpu")

        return call


BACKENDS = [pytest.param(cpu, id="numba"), pytest.param(CudaBackendProxy(gpu), id="triton-cuda", marks=pytest.mark.gpu)]
if not torch.cuda.is_available():
    BACKENDS.append(pytest.param(gpu, id="triton-interpreted"))
