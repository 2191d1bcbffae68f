"""The backend for scores with a `form`: computes operands from the relations, and scores with the fused kernels."""

import torch
from torch import Tensor

from wikikg_scale.graph.triples import Side
from wikikg_scale.kernels.algebra import measure, multiply, unit_length
from wikikg_scale.kernels.interface import Kernels, Operands, OperandSpec, QueryGroups, Scores
from wikikg_scale.scores.layout import RelationLayout
from wikikg_scale.scores.score import Score
from wikikg_scale.scores.tracing import trace_operands


class FusedScoreBackend:
    """Scores groups of queries with the fused kernels.

    In each method, `relation_weights` [R, parts, d] is the relation table, and `relation` [G] and `side` [G] are each
    group's relation id and predicted side. A kernel computes the operands if `Score.operands` can be traced, and
    PyTorch computes them otherwise.
    """

    def __init__(self, layout: RelationLayout, kernels: Kernels, device: torch.device) -> None:
        assert layout.score.form is not None
        self.layout = layout
        self.form = layout.score.form
        self.kernels = kernels
        self.operand_spec: OperandSpec | None = None
        if trace := trace_operands(layout.score, layout.inverse):
            terms = torch.tensor([trace.tail_terms, trace.head_terms], dtype=torch.int64)
            self.operand_spec = OperandSpec(terms.to(device), trace.algebra)

    def compute_operands(self, relation_weights: Tensor, relation: Tensor, side: Tensor) -> Operands:
        """Compute each group's operands, [G, d] each."""
        if self.operand_spec:
            return self.kernels.make_operands(self.operand_spec, relation_weights, relation, side)
        return self._compute_operands_in_pytorch(relation_weights.index_select(0, relation), side)

    def compute_relation_gradients(
        self, relation_weights: Tensor, relation: Tensor, side: Tensor, grad_operands: Operands
    ) -> Tensor:
        """Backpropagate `grad_operands` to the parameters of each group's relation, [G, parts, d]."""
        if self.operand_spec:
            return self.kernels.make_operands_backward(
                self.operand_spec, relation_weights, relation, side, grad_operands
            )
        with torch.enable_grad():
            group_relations = relation_weights.index_select(0, relation).requires_grad_()
            operands = torch.stack(self._compute_operands_in_pytorch(group_relations, side))
        return torch.autograd.grad(operands, group_relations, torch.stack(grad_operands))[0]

    def compute_scores(self, groups: QueryGroups) -> Scores:
        """Score each query's target and its group's candidates."""
        return self.kernels.compute_scores(self.form, groups)

    def _compute_operands_in_pytorch(self, group_relations: Tensor, side: Tensor) -> Operands:
        make_operands = self.layout.score.operands
        part_count = len(self.layout.parts)
        assert make_operands is not None
        parts = group_relations.unbind(1)
        tail_operands, head_operands = make_operands(*parts[:part_count])
        if self.layout.inverse:
            head_operands, _ = make_operands(*parts[part_count:])
        predicts_heads = side[:, None] == Side.HEAD
        return Operands(
            *(head.where(predicts_heads, tail) for tail, head in zip(tail_operands, head_operands, strict=True))
        )


def score_triples_from_form(score: Score, head: Tensor, parts: list[Tensor], tail: Tensor) -> Tensor:
    """Compute in PyTorch the scores [n] that the fused kernels give n triples, for a score without a `formula`."""
    assert score.form is not None and score.operands is not None
    operands, _ = score.operands(*parts)
    if score.form.unit_rows:
        head, tail = unit_length(head), unit_length(tail)
    query = multiply(head, operands.query, score.form.query_operator) + operands.offset
    return measure(score.form.metric, query, multiply(tail, operands.candidate, score.form.candidate_operator))
