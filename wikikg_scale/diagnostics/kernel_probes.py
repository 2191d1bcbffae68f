"""Launch the kernel variants that depend on data sizes which the self-test's small graph does not reach.

Evaluation and prediction score groups of any size against any number of candidates, and a large batch sums more
gradient rows than a small one. Each function calls the kernels on fixed random inputs, one for each class of size.
"""

import torch
from torch import Tensor

from wikikg_scale.kernels.interface import Kernels, QueryGroups, Scores, Spans
from wikikg_scale.model import Model

QUERY_COUNTS = (1, 2, 4, 8, 16, 32, 64)
"""The scoring kernel is compiled for the number of queries in a group, rounded up to one of these."""
CANDIDATE_COUNTS = (1, 21, 32, 261, 272, 2053, 2064)
"""For each tile size of the ranking kernels, a multiple of 16 and another count. Triton also specialises on 1."""
ROW_COUNT = 11
SLOT_COUNT = 100
"""Enough gradient rows that the segment-sum kernel splits them into several partial sums."""


def probe_scoring(model: Model) -> dict[str, Tensor]:
    """Score one group for each of QUERY_COUNTS. Return the scores by description."""
    generator = torch.Generator().manual_seed(0)
    backend, weights = model.score_backend, model.relations.weights
    rows = torch.randn(ROW_COUNT, backend.layout.embedding_dim, generator=generator).to(weights)
    zero = torch.zeros(1, dtype=torch.int64, device=weights.device)
    operands = backend.compute_operands(weights, zero, zero)
    results = {}
    for query_count in QUERY_COUNTS:
        query_rows, target_rows, candidate_rows = (
            torch.randint(ROW_COUNT, (1, count), generator=generator).to(weights.device)
            for count in (query_count, query_count, 5)
        )
        scores = backend.compute_scores(QueryGroups(operands, rows, query_rows, target_rows, rows, candidate_rows))
        results[f"scores of {query_count} queries"] = torch.cat([scores.positive[..., None], scores.negative], 2)
    return results


def probe_segment_sums(model: Model, kernels: Kernels) -> dict[str, Tensor]:
    """Sum gradients by row, with the column count of each table. Return the sums by description."""
    generator = torch.Generator().manual_seed(0)
    layout, weights = model.score_backend.layout, model.relations.weights
    order = kernels.sort_indices(torch.randint(ROW_COUNT, (SLOT_COUNT,), generator=generator).to(weights.device))
    results = {}
    for column_count in sorted({layout.embedding_dim, layout.column_count}):
        gradient = torch.randn(SLOT_COUNT, column_count, generator=generator).to(weights)
        results[f"gradient sums of {column_count} columns"] = kernels.sum_rows(ROW_COUNT, order, gradient)
    return results


def probe_ranking(kernels: Kernels, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Filter and rank two queries for each of CANDIDATE_COUNTS. Return the integer results by description."""
    generator = torch.Generator().manual_seed(0)
    filtered_ids = torch.tensor([0, 3, 4, 1, 9], dtype=torch.int32, device=device)
    spans = Spans(filtered_ids, torch.tensor([[0, 3]], device=device), torch.tensor([[3, 5]], device=device))
    positive = torch.tensor([[1, 2]], dtype=dtype, device=device)
    results = {}
    for candidate_count in CANDIDATE_COUNTS:
        candidate_ids = torch.randint(ROW_COUNT, (1, candidate_count), generator=generator).to(device)
        negative = torch.randint(4, (1, 2, candidate_count), generator=generator).to(positive)  # with many ties
        kernels.mask_known_targets(negative, candidate_ids, spans)
        results[f"filter mask of {candidate_count} candidates"] = negative.isinf().long()
        results[f"ranks among {candidate_count} candidates"] = kernels.count_higher_scores(Scores(positive, negative))
    return results
