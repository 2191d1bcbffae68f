"""Select the backend that computes a score: the fused kernels, or its PyTorch formula."""

import torch

from wikikg_scale.kernels.interface import Kernels
from wikikg_scale.scores.formula import FormulaScoreBackend
from wikikg_scale.scores.fused import FusedScoreBackend
from wikikg_scale.scores.layout import RelationLayout

ScoreBackend = FusedScoreBackend | FormulaScoreBackend


def create_score_backend(
    layout: RelationLayout, kernels: Kernels, device: torch.device, score_count: int | None = None
) -> ScoreBackend:
    """Create the fused backend if the score has a `form`, and the formula backend otherwise.

    `score_count` is the total work in forward passes over one triple, if it is known. It decides whether to compile.
    """
    return (
        FusedScoreBackend(layout, kernels, device)
        if layout.score.form
        else FormulaScoreBackend(layout, device, score_count)
    )
