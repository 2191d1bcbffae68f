"""The Triton backend. Shapes are static and no function synchronises, so a CUDA graph can replay a step.

Only the attention encoder's gradients are accumulated with atomics. All other results are bitwise reproducible.
"""

from wikikg_scale.kernels.gpu.composition import compose_embeddings, compose_embeddings_backward
from wikikg_scale.kernels.gpu.losses import compute_loss
from wikikg_scale.kernels.gpu.messages import aggregate_messages, aggregate_messages_backward
from wikikg_scale.kernels.gpu.neighbourhoods import gather_composition_inputs, sample_edges
from wikikg_scale.kernels.gpu.operands import make_operands, make_operands_backward
from wikikg_scale.kernels.gpu.operator_backward import compute_scores_backward
from wikikg_scale.kernels.gpu.ranking import count_higher_scores, mask_known_targets
from wikikg_scale.kernels.gpu.regularisation import add_regularisation
from wikikg_scale.kernels.gpu.rng import fill_uniform, hash_counters, permute_indices
from wikikg_scale.kernels.gpu.score_forward import compute_scores
from wikikg_scale.kernels.gpu.segment_sum import sort_indices, sum_rows
from wikikg_scale.kernels.gpu.token_attention import attend_tokens, attend_tokens_backward
from wikikg_scale.kernels.gpu.updates import apply_adam_catch_up, apply_adam_update, apply_row_wise_update
from wikikg_scale.kernels.reference_encoder import find_unique_ids
from wikikg_scale.kernels.unfused import UnfusedPipeline

compute_loss_and_gradients = UnfusedPipeline(
    compute_scores, mask_known_targets, compute_loss, compute_scores_backward
).compute_loss_and_gradients

__all__ = [
    "add_regularisation",
    "aggregate_messages",
    "aggregate_messages_backward",
    "apply_adam_catch_up",
    "apply_adam_update",
    "apply_row_wise_update",
    "attend_tokens",
    "attend_tokens_backward",
    "compose_embeddings",
    "compose_embeddings_backward",
    "compute_loss_and_gradients",
    "compute_scores",
    "compute_scores_backward",
    "count_higher_scores",
    "fill_uniform",
    "find_unique_ids",
    "gather_composition_inputs",
    "hash_counters",
    "make_operands",
    "make_operands_backward",
    "mask_known_targets",
    "permute_indices",
    "sample_edges",
    "sort_indices",
    "sum_rows",
]  # fmt: skip
