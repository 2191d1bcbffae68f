"""Scores that are a dot product. The fused kernels predict heads with the adjoint of the relation's operator."""

import torch
from torch import Tensor

from wikikg_scale.kernels.algebra import conjugate, multiply, unit
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.scores.score import Part, Score, SideOperands, make_query_operands

PRODUCT_DEFAULTS = {
    "model.initial": 0.1,
    "loss.kind": "softmax",
    "loss.penalty": 0.0,
    "loss.n3": 0.02,
    "optimiser.rate": 0.02,
}
"""A dot product's gradient is proportional to its embeddings, so the defaults for distances would shrink them to 0."""


def is_matrix_product(score: Score) -> bool:
    """Return whether `score` is the dot product of a transformed query entity with an untransformed candidate."""
    form = score.form
    return form is not None and form == _make_dot_form(form.query_operator)


def _make_dot_form(query_operator: Operator) -> Form:
    return Form(query_operator, Operator.IDENTITY, Metric.DOT)


def score_distmult(head: Tensor, scale: Tensor, tail: Tensor) -> Tensor:
    """DistMult (Yang et al. 2014)."""
    return (head * scale * tail).sum(-1)


def _make_distmult_operands(scale: Tensor) -> SideOperands:
    return make_query_operands(scale, scale)


DISTMULT = Score(["scale"], _make_dot_form(Operator.DIAGONAL), _make_distmult_operands, score_distmult)


def score_complex(head: Tensor, scale: Tensor, tail: Tensor) -> Tensor:
    """ComplEx (Trouillon et al. 2016): the real part of the sum of `head * scale * conjugate(tail)`."""
    return (multiply(head, scale, Operator.COMPLEX) * tail).sum(-1)


def _make_complex_operands(scale: Tensor) -> SideOperands:
    return make_query_operands(scale, conjugate(scale, Operator.COMPLEX))


COMPLEX = Score(["scale"], _make_dot_form(Operator.COMPLEX), _make_complex_operands, score_complex)


def score_quate(head: Tensor, rotation: Tensor, tail: Tensor) -> Tensor:
    """QuatE (Zhang et al. 2019)."""
    return (multiply(head, unit(rotation, Operator.QUATERNION), Operator.QUATERNION) * tail).sum(-1)


def _make_quate_operands(rotation: Tensor) -> SideOperands:
    rotation = unit(rotation, Operator.QUATERNION)
    return make_query_operands(rotation, conjugate(rotation, Operator.QUATERNION))


QUATE = Score(["rotation"], _make_dot_form(Operator.QUATERNION), _make_quate_operands, score_quate)


def score_rescal(head: Tensor, matrix: Tensor, tail: Tensor) -> Tensor:
    """RESCAL (Nickel et al. 2011)."""
    # `einsum` turns the broadcast axes into matrix products.
    transformed = torch.einsum("...i,...ij->...j", head, matrix)
    return torch.einsum("...j,...j->...", transformed, tail)


def _initialise_near_identity(noise: Tensor, identity_scale: float) -> Tensor:
    return noise + identity_scale * torch.eye(noise.shape[-1], dtype=noise.dtype, device=noise.device)


_MATRIX = Part("matrix", shape=lambda embedding_dim: (embedding_dim, embedding_dim), initial=_initialise_near_identity)
_RESCAL_DEFAULTS = PRODUCT_DEFAULTS | {"loss.n3": 0.0, "loss.l2": 0.01, "optimiser.rate": 0.01}
RESCAL = Score([_MATRIX], formula=score_rescal, defaults=_RESCAL_DEFAULTS)
