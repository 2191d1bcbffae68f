"""Compute scores, loss and gradients one group at a time, so that its embeddings and scores stay in cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from wikikg_scale import losses as reference_losses
from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.group_loader import (
    KernelArgs,
    build_kernel_args,
    claim_task,
    get_thread_scratch,
    load_group,
    prepare_arguments,
)
from wikikg_scale.kernels.cpu.losses import compute_adversarial_loss, compute_softmax_loss
from wikikg_scale.kernels.cpu.ranking import allocate_hash_tables, mask_group
from wikikg_scale.kernels.cpu.score_backward import allocate_gradients, backpropagate_group
from wikikg_scale.kernels.cpu.score_forward import score_candidates, score_targets
from wikikg_scale.kernels.cpu.simd import LANES, Pointer, advance, fill_zeros, get_pointer, kernel, subroutine
from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.interface import Gradients, LossInputs, QueryGroups


class _LossArgs(NamedTuple):
    """The loss settings and the loss arrays of the whole batch."""

    margin: float
    temperature: float
    is_softmax: bool
    weight: Any  # [G, Q]
    log_prior: Any  # [G, C]
    out: Any  # [G, Q]


@subroutine
def _compute_query_losses(
    args: KernelArgs,
    group: int,
    loss: _LossArgs,
    query_slots: Pointer,
    query_count: int,
    positive: Pointer,
    scores: Any,
) -> None:
    """Write the losses of `group`. The targets' gradients overwrite `positive`; the negatives' go to `scores[Q:]`."""
    log_prior = get_pointer(loss.log_prior[group])
    for i in range(query_count):
        slot = query_slots[i]
        query = slot - group * args.query_count
        negative, gradient = get_pointer(scores[query]), get_pointer(scores[args.query_count + query])
        weight = loss.weight[group, query]
        if loss.is_softmax:
            result = compute_softmax_loss(
                positive[slot], negative, log_prior, args.candidate_count, loss.temperature, weight, gradient
            )
        else:
            result = compute_adversarial_loss(
                positive[slot], negative, log_prior, args.candidate_count, loss.margin, loss.temperature,
                weight, gradient,
            )  # fmt: skip
        loss.out[group, query], positive[slot] = result


@subroutine
def _run_tasks(
    args: KernelArgs,
    counters: Any,
    thread: int,
    loss: _LossArgs,
    known_targets: Any,
    scratch_arrays: Any,
    buffers: Any,
    out: Any,
) -> None:
    scratch = get_thread_scratch(args, scratch_arrays, thread)
    target_scores, candidate_scores, buckets, hash_buffers = buffers
    scores = candidate_scores[thread]
    candidate_ids, values, begin, end = known_targets
    group = claim_task(counters, thread, args.group_count)
    while group >= 0:
        # Offset the pointers, so that a query's slot in the batch indexes this thread's score buffers.
        positive = advance(get_pointer(target_scores[thread]), -group * args.query_count)
        negative = advance(get_pointer(scores), -group * args.query_count * args.candidate_count)
        query_count, candidate_count = load_group(args, group, 0, args.candidate_count, scratch)
        if candidate_count < args.candidate_count:
            fill_zeros(get_pointer(scores), args.query_count * args.candidate_count)
        score_targets(args, group, scratch, query_count, positive)
        score_candidates(args, group, scratch, query_count, candidate_count, negative)
        mask_group(
            scores, candidate_ids[group], values, begin[group], end[group], buckets[thread], hash_buffers[thread]
        )
        _compute_query_losses(args, group, loss, scratch.query_slots, query_count, positive, scores)
        backpropagate_group(
            args, group, scratch, query_count, candidate_count, positive,
            advance(negative, args.query_count * args.candidate_count), out,
        )  # fmt: skip
        group = claim_task(counters, thread, args.group_count)


@kernel
def _compute_loss_and_gradients(
    sizes: Any,
    arrays: Any,
    counters: Any,
    scratch_arrays: Any,
    settings: Any,
    loss: Any,
    known_targets: Any,
    buffers: Any,
    out: Any,
) -> None:
    for thread in prange(len(counters)):
        args = build_kernel_args(sizes, arrays)
        _run_tasks(
            args, counters, np.int64(thread), _LossArgs(*(settings + loss)), known_targets, scratch_arrays, buffers, out
        )


def compute_loss_and_gradients(
    form: Form, groups: QueryGroups, inputs: LossInputs, extra_row_count: int = 0
) -> tuple[Tensor, Gradients]:
    query_count, candidate_count = groups.query_entity.shape[1], groups.candidate_ids.shape[1]
    sizes, arrays, counters, scratch_arrays = prepare_arguments(form, groups, candidate_count)
    thread_count = len(counters)
    buffers = (
        view_as_array(groups.candidate_embeddings.new_empty(thread_count, query_count + 2 * LANES)),
        view_as_array(groups.candidate_embeddings.new_empty(thread_count, 2 * query_count, candidate_count)),
        *allocate_hash_tables(thread_count, candidate_count),
    )
    losses = torch.zeros_like(inputs.weight)
    gradients, out = allocate_gradients(groups, extra_row_count)
    settings = (
        float(inputs.settings.margin),
        float(inputs.settings.temperature),
        inputs.loss is reference_losses.compute_softmax_loss,
    )
    loss = view_as_array(inputs.weight), view_as_array(inputs.log_prior), view_as_array(losses)
    known_targets = view_as_array(inputs.candidate_ids), *map(view_as_array, inputs.known_targets)
    _compute_loss_and_gradients(sizes, arrays, counters, scratch_arrays, settings, loss, known_targets, buffers, out)
    return losses, gradients
