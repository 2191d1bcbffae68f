"""Compute a batch's loss and gradients with autograd, for a score that has only a formula."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wikikg_scale.encoders.encoder import Lookup
from wikikg_scale.kernels.interface import Kernels, LossInputs, NormRegulariser, Scores
from wikikg_scale.sampling.sampler import Batch
from wikikg_scale.scores.formula import FormulaScoreBackend, QueryChunk


@dataclass(frozen=True)
class FormulaObjective:
    """The part of `Objective` that differentiates `Score.formula`."""

    backend: FormulaScoreBackend
    kernels: Kernels
    regulariser: NormRegulariser

    def compute_gradients(
        self, batch: Batch, inputs: LossInputs, lookup: Lookup, relation_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run forward and backward on one chunk of queries at a time, which bounds the memory that autograd holds."""
        embeddings = lookup.values.detach()
        group_count, query_count = batch.weight.shape
        filter_mask = embeddings.new_zeros(group_count, query_count, inputs.candidate_ids.shape[1])
        self.kernels.mask_known_targets(filter_mask, inputs.candidate_ids, inputs.known_targets)
        is_negative = filter_mask == 0
        losses = torch.zeros_like(batch.weight)
        grad_slots = embeddings.new_zeros(len(lookup.slot_rows) + lookup.spare_rows, embeddings.shape[1])
        grad_relations = relation_weights.new_zeros(group_count, *relation_weights.shape[1:])
        query_rows, target_rows, negative_rows = batch.split_slots(lookup.slot_rows.clamp(min=0))
        grad_queries, grad_targets, grad_negatives = batch.split_slots(grad_slots[: len(lookup.slot_rows)])
        for chunk in self.backend.iter_chunks(batch.side, query_count, negative_rows.shape[1]):
            groups = chunk.group_indices
            index = groups, chunk.query_slice
            leaves = [embeddings[query_rows[index]], embeddings[target_rows[index]], embeddings[negative_rows[groups]]]
            leaves.append(relation_weights[batch.relation[groups]])
            chunk_inputs = inputs._replace(weight=batch.weight[index], log_prior=batch.negative_log_weight[groups])
            losses[index], grads = self._differentiate_chunk(chunk, chunk_inputs, is_negative[index], leaves)
            grad_queries[index], grad_targets[index] = grads[:2]
            grad_negatives.index_add_(0, groups, grads[2])
            grad_relations.index_add_(0, groups, grads[3])
        return losses, grad_slots, grad_relations

    @torch.enable_grad()
    def _differentiate_chunk(
        self,
        chunk: QueryChunk,
        inputs: LossInputs,
        is_negative: Tensor,
        leaves: list[Tensor],
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return a chunk's losses, and the gradients of `leaves`: query entities, targets, negatives and relations."""
        query_entities, targets, negatives, relations = (x.requires_grad_() for x in leaves)
        positive = self.backend.apply_formula(relations, chunk.side, query_entities, targets[:, :, None])[..., 0]
        negative = self.backend.score_shared_candidates(relations, chunk.side, query_entities, negatives)
        losses = inputs.compute_losses(Scores(positive, negative), is_negative)
        regulariser, layout = self.regulariser, self.backend.layout
        if regulariser.l2 or regulariser.n3:
            used_parts = relations.chunk(layout.part_set_count, 1)[chunk.side if layout.inverse else 0]
            relation_penalty = regulariser.compute_penalty(used_parts.flatten(1))[:, None]
            penalty = (
                regulariser.compute_penalty(query_entities) + regulariser.compute_penalty(targets) + relation_penalty
            )
            losses = losses + inputs.weight * penalty
        return losses.detach(), torch.autograd.grad(losses.sum(), leaves, materialize_grads=True)
