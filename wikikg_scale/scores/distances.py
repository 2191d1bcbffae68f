"""Scores that are a negative distance. TransERR has a module of its own."""

import torch
from torch import Tensor

from wikikg_scale.kernels.algebra import conjugate, l1, multiply, summed_moduli, unit, unit_length
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.scores.score import Part, Score, SideOperands, make_query_operands, translation_between

_NORMALISED_DIAGONAL_L1 = Form(Operator.DIAGONAL, Operator.DIAGONAL, Metric.L1, unit_rows=True)


def score_transe(head: Tensor, translation: Tensor, tail: Tensor) -> Tensor:
    """TransE (Bordes et al. 2013)."""
    return -l1(head + translation - tail)


def _make_transe_operands(translation: Tensor) -> SideOperands:
    unused = torch.zeros_like(translation)
    return translation_between(unused, translation, unused)


TRANSE = Score(
    ["translation"], Form(Operator.IDENTITY, Operator.IDENTITY, Metric.L1), _make_transe_operands, score_transe
)


def score_rotate(head: Tensor, rotation: Tensor, tail: Tensor) -> Tensor:
    """RotatE (Sun et al. 2019): the relation rotates the head in the complex plane."""
    return -summed_moduli(multiply(head, unit(rotation, Operator.COMPLEX), Operator.COMPLEX) - tail)


def _make_rotate_operands(rotation: Tensor) -> SideOperands:
    rotation = unit(rotation, Operator.COMPLEX)
    return make_query_operands(rotation, conjugate(rotation, Operator.COMPLEX))


ROTATE = Score(
    ["rotation"], Form(Operator.COMPLEX, Operator.IDENTITY, Metric.MODULUS), _make_rotate_operands, score_rotate
)


def score_pairre(head: Tensor, head_scale: Tensor, tail_scale: Tensor, tail: Tensor) -> Tensor:
    """PairRE (Chao et al. 2021)."""
    return -l1(unit_length(head) * head_scale - unit_length(tail) * tail_scale)


def _make_pairre_operands(head_scale: Tensor, tail_scale: Tensor) -> SideOperands:
    return translation_between(head_scale, torch.zeros_like(head_scale), tail_scale)


PAIRRE = Score(["head_scale", "tail_scale"], _NORMALISED_DIAGONAL_L1, _make_pairre_operands, score_pairre)


def score_triplere(head: Tensor, head_scale: Tensor, translation: Tensor, tail_scale: Tensor, tail: Tensor) -> Tensor:
    """TripleRE (Yu et al. 2022)."""
    return -l1(unit_length(head) * head_scale + translation - unit_length(tail) * tail_scale)


TRIPLERE = Score(
    ["head_scale", "translation", "tail_scale"], _NORMALISED_DIAGONAL_L1, translation_between, score_triplere
)


def _make_half_dim_part(name: str) -> Part:
    return Part(name, shape=lambda embedding_dim: (embedding_dim // 2,))


def _split_main_and_auxiliary(entity: Tensor) -> tuple[Tensor, Tensor]:
    """Split an entity embedding into two L2-normalised halves, and add 1 to the second (auxiliary) half."""
    main, auxiliary = entity.chunk(2, -1)
    return unit_length(main), unit_length(auxiliary) + 1


def score_interht(head: Tensor, translation: Tensor, tail: Tensor) -> Tensor:
    """InterHT (Wang et al. 2022): the head and the tail are each scaled by the other's auxiliary vector."""
    head, head_auxiliary = _split_main_and_auxiliary(head)
    tail, tail_auxiliary = _split_main_and_auxiliary(tail)
    return -l1(head * tail_auxiliary + translation - tail * head_auxiliary)


INTERHT = Score([_make_half_dim_part("translation")], formula=score_interht, width_multiple=2)


def score_trans(head: Tensor, head_scale: Tensor, translation: Tensor, tail_scale: Tensor, tail: Tensor) -> Tensor:
    """TranS (Zhang et al. 2022): InterHT with a translation that depends on the head and the tail."""
    head, head_auxiliary = _split_main_and_auxiliary(head)
    tail, tail_auxiliary = _split_main_and_auxiliary(tail)
    return -l1(head * (tail_auxiliary + head_scale) + translation - tail * (head_auxiliary - tail_scale))


TRANS = Score(
    [_make_half_dim_part(name) for name in ("head_scale", "translation", "tail_scale")],
    formula=score_trans,
    width_multiple=2,
)
