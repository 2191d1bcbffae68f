"""TransERR (Li et al., "Translation-based Knowledge Graph Embedding via Efficient Relation Rotation").

Embeddings are vectors of quaternions. The ablations in the paper's Table 4 use complex numbers, or no normalisation.
"""

from torch import Tensor

from wikikg_scale.kernels.algebra import l1, multiply, unit
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.scores.score import Score, SideOperands, translation_between


def build_transerr(algebra: Operator = Operator.QUATERNION, normalised: bool = True) -> Score:
    """Build the score over quaternions or complex numbers. If `normalised`, each rotation has modulus 1."""

    def normalise_rotation(rotation: Tensor) -> Tensor:
        return unit(rotation, algebra) if normalised else rotation

    def score_transerr(
        head: Tensor, head_rotation: Tensor, translation: Tensor, tail_rotation: Tensor, tail: Tensor
    ) -> Tensor:
        """Equation 5."""
        rotated_head = multiply(head, normalise_rotation(head_rotation), algebra)
        rotated_tail = multiply(tail, normalise_rotation(tail_rotation), algebra)
        return -l1(rotated_head + translation - rotated_tail)

    def make_operands(head_rotation: Tensor, translation: Tensor, tail_rotation: Tensor) -> SideOperands:
        return translation_between(normalise_rotation(head_rotation), translation, normalise_rotation(tail_rotation))

    parts = "head_rotation", "translation", "tail_rotation"
    return Score(parts, Form(algebra, algebra, Metric.L1), make_operands, score_transerr)
