"""Compute the loss and gradients of a batch that shares one set of negatives, as matrix products.

A dot-product score that transforms only the query compares the queries of every relation with the same candidate
embeddings, so a batch's scores are `queries @ candidates.T`.

Shapes: a batch has G queries, one per group, and a chunk has q. K candidate columns: the negatives, followed by
padding. Embedding dimension d.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wikikg_scale.encoders.encoder import Lookup
from wikikg_scale.kernels.interface import Gradients, LossInputs, Operands, QueryGroups, Scores, Spans
from wikikg_scale.kernels.unfused import compute_loss_by_autograd
from wikikg_scale.losses import compute_softmax_loss
from wikikg_scale.sampling.sampler import Batch
from wikikg_scale.scores.fused import FusedScoreBackend
from wikikg_scale.scores.query_transform import transform_queries, transform_queries_backward
from wikikg_scale.training.objective import LossAndGradients, Objective

MAX_CHUNK_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}
"""The size limit of a chunk's [q, K] and [q, d] tensors, by device type. On a CPU they stay in the cache."""
MIN_CHUNK_QUERIES = 128
"""With fewer queries, reading the candidates takes longer than multiplying by them."""
ALIGNMENT = 16
"""K and q are multiples of this, which tensor cores need for their full throughput."""


def count_candidate_columns(negative_count: int) -> int:
    """Return K. There is always a padding column, in which the softmax loss stores the target's logit."""
    return (negative_count // ALIGNMENT + 1) * ALIGNMENT


def get_chunk_size(negative_count: int, embedding_dim: int, device_type: str) -> int:
    """Return q, the maximum number of queries that are scored at a time."""
    query_count = MAX_CHUNK_ELEMENTS[device_type] // max(count_candidate_columns(negative_count), embedding_dim)
    return max(query_count - query_count % ALIGNMENT, MIN_CHUNK_QUERIES)


class _Queries(NamedTuple):
    """The inputs of some queries' scores, or their gradients. Each has shape [q, d]."""

    entities: Tensor
    targets: Tensor
    operand: Tensor  # `Operands.query`
    offset: Tensor


class _Candidates(NamedTuple):
    embeddings: Tensor  # [K, d] in the dtype of the matrix products; 0 at padding
    gradient: Tensor  # [K, d] in the dtype of the weights: the sum over the chunks so far


@dataclass(frozen=True)
class MatmulObjective(Objective):
    """The objective for `sampling.shared_by=batch`. Only the matrix products are computed in `matmul_dtype`."""

    score_backend: FusedScoreBackend
    matmul_dtype: torch.dtype

    def __call__(self, batch: Batch, filtered_ids: Spans, lookup: Lookup, relation_weights: Tensor) -> LossAndGradients:
        backend, embeddings = self.score_backend, lookup.values.detach()
        query_rows, target_rows, negative_rows = batch.split_slots(lookup.slot_rows)
        operands = backend.compute_operands(relation_weights, batch.relation, batch.side)
        grad_operands = Operands(
            torch.empty_like(operands.query), torch.empty_like(operands.offset), torch.zeros_like(operands.candidate)
        )
        grad_slots = embeddings.new_empty(len(lookup.slot_rows) + lookup.spare_rows, embeddings.shape[1])
        grad_query_entities, grad_targets, grad_negatives = batch.split_slots(grad_slots[: len(lookup.slot_rows)])
        grad_queries = _Queries(grad_query_entities[:, 0], grad_targets[:, 0], *grad_operands[:2])

        negative_count = negative_rows.shape[1]
        padding = 0, count_candidate_columns(negative_count) - negative_count
        negatives = pad(embeddings.index_select(0, negative_rows[0]), (0, 0, *padding))
        candidates = _Candidates(negatives.to(self.matmul_dtype), torch.zeros_like(negatives))
        candidate_ids = pad(batch.split_slots(batch.ids)[2], padding, value=-1)
        log_prior = pad(batch.negative_log_weight, padding, value=-torch.inf)

        losses = torch.empty_like(batch.weight)
        chunk_size = get_chunk_size(negative_count, embeddings.shape[1], embeddings.device.type)
        for start in range(0, len(losses), chunk_size):
            chunk = slice(start, start + chunk_size)
            spans = Spans(filtered_ids.values, filtered_ids.begin[chunk], filtered_ids.end[chunk])
            inputs = LossInputs(self.loss, self.loss_settings, candidate_ids, spans, batch.weight[chunk].T, log_prior)
            entities, targets = (
                embeddings.index_select(0, x[chunk, 0].clamp(min=0)) for x in (query_rows, target_rows)
            )
            queries = _Queries(entities, targets, operands.query[chunk], operands.offset[chunk])
            out = _Queries(*(x[chunk] for x in grad_queries))
            losses[chunk].copy_(self._differentiate_chunk(queries, candidates, inputs, out).T)
        grad_negatives[0].copy_(candidates.gradient[:negative_count])

        if self.regulariser.l2 or self.regulariser.n3:
            groups = QueryGroups(operands, embeddings, query_rows, target_rows, embeddings, negative_rows)
            gradients = Gradients(grad_operands, grad_slots)
            self.kernels.add_regularisation(self.regulariser, groups, batch.weight, losses, gradients)
        grad_relations = backend.compute_relation_gradients(relation_weights, batch.relation, batch.side, grad_operands)
        return LossAndGradients(losses, grad_slots, grad_relations)

    def _differentiate_chunk(
        self, queries: _Queries, candidates: _Candidates, inputs: LossInputs, out: _Queries
    ) -> Tensor:
        """Return a chunk's losses [1, q], write the gradients of `queries` to `out`, and add to `candidates.gradient`.

        `inputs` describes the chunk as a single group of q queries.
        """
        operator = self.score_backend.form.query_operator
        transformed = transform_queries(operator, queries.entities, queries.operand, queries.offset)
        positive = (transformed * queries.targets).sum(-1)
        matmul_queries = transformed.to(self.matmul_dtype)
        negative = (matmul_queries @ candidates.embeddings.T).to(positive.dtype)
        self._mask_known_targets(negative, inputs)
        compute_loss = _compute_softmax_loss if self.loss is compute_softmax_loss else compute_loss_by_autograd
        losses, grad_scores = compute_loss(inputs, Scores(positive[None], negative[None]))

        grad_positive, grad_negative = grad_scores.positive.T, grad_scores.negative[0].to(self.matmul_dtype)
        if self.matmul_dtype == positive.dtype:
            candidates.gradient.addmm_(grad_negative.T, matmul_queries)
        else:
            candidates.gradient.add_(grad_negative.T @ matmul_queries)
        torch.mul(transformed, grad_positive, out=out.targets)
        torch.addcmul(grad_negative @ candidates.embeddings, queries.targets, grad_positive, out=out.offset)
        transform_queries_backward(operator, queries.entities, queries.operand, out.offset, out.entities, out.operand)
        return losses

    def _mask_known_targets(self, negative: Tensor, inputs: LossInputs) -> None:
        """Set `negative` [q, K] to -inf at known targets. The numba kernel gives each thread whole groups."""
        group_count = math.gcd(len(negative), torch.get_num_threads()) if negative.device.type == "cpu" else 1
        values, begin, end = inputs.known_targets
        self.kernels.mask_known_targets(
            negative.unflatten(0, (group_count, -1)),
            inputs.candidate_ids.expand(group_count, -1).contiguous(),
            Spans(values, begin.view(group_count, -1), end.view(group_count, -1)),
        )


def _compute_softmax_loss(inputs: LossInputs, scores: Scores) -> tuple[Tensor, Scores]:
    """Compute what `compute_loss_by_autograd` does for the softmax loss, with a single pass of exponentials.

    It overwrites `scores.negative` [1, q, K]. The gradient in its last column, which is padding, is arbitrary.
    """
    temperature = inputs.settings.temperature
    logits = torch.add(inputs.log_prior[:, None], scores.negative, alpha=temperature, out=scores.negative)
    logits[..., -1].copy_(temperature * scores.positive)
    probabilities = logits.softmax(-1)
    target_probability = probabilities[..., -1]
    losses = -inputs.weight * target_probability.clamp(min=torch.finfo(logits.dtype).tiny).log()
    scale = temperature * inputs.weight
    return losses, Scores(scale * (target_probability - 1), probabilities.mul_(scale[..., None]))
