"""The numba backend. Its kernels are multithreaded and vectorised, and are cached on disk after compilation."""

from wikikg_scale.kernels.cpu.composition import compose_embeddings, compose_embeddings_backward
from wikikg_scale.kernels.cpu.fused_step import compute_loss_and_gradients
from wikikg_scale.kernels.cpu.messages import aggregate_messages, aggregate_messages_backward
from wikikg_scale.kernels.cpu.neighbourhoods import find_unique_ids, gather_composition_inputs, sample_edges
from wikikg_scale.kernels.cpu.operands import make_operands, make_operands_backward
from wikikg_scale.kernels.cpu.ranking import count_higher_scores, mask_known_targets
from wikikg_scale.kernels.cpu.regularisation import add_regularisation
from wikikg_scale.kernels.cpu.rng import fill_uniform, hash_counters, permute_indices
from wikikg_scale.kernels.cpu.score_backward import compute_scores_backward
from wikikg_scale.kernels.cpu.score_forward import compute_scores
from wikikg_scale.kernels.cpu.segment_sum import sum_rows
from wikikg_scale.kernels.cpu.token_attention import attend_tokens, attend_tokens_backward
from wikikg_scale.kernels.cpu.updates import apply_adam_catch_up, apply_adam_update, apply_row_wise_update, sort_indices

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
