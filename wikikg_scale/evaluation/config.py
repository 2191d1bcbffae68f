"""Evaluation settings."""

from dataclasses import dataclass, field
from typing import Literal

from wikikg_scale.data.config import LabelList, normalise_label_list
from wikikg_scale.errors import require

EvaluationProtocol = Literal["ogb", "filtered"]
Sides = Literal["head", "tail", "both"]
OGB_CANDIDATES_MESSAGE = (
    "The ogb protocol ranks against its own 500 candidates. To restrict the candidates, use the filtered protocol."
)


@dataclass(frozen=True)
class EvaluationConfig:
    """The evaluation protocol and task.

    Args:
        protocol: Rank against 500 negatives with OGB's evaluator (ogb), or against all entities except the known
            targets (filtered). The default is ogb if the graph has fixed negatives.
        sample: The maximum number of validation triples ranked during training. It is reduced if ranking would be
            slow. Final metrics use the full splits.
        relations: A relation to evaluate. Repeat the option for several. The default is the relations of
            prepare.hold_out, or else all.
        side: The side to predict: head, tail or both.
        among_file: A file of candidate entities, one label per line. The run stores a copy.
        among_answers: Restrict the candidates to entities on the predicted side of the relation in a training triple.
    """

    protocol: EvaluationProtocol | None = None
    sample: int = 5000
    relations: LabelList = None
    side: Sides = "both"
    among_file: str | None = None
    among_answers: bool = False

    @property
    def restricts_candidates(self) -> bool:
        return self.among_file is not None or self.among_answers

    def __post_init__(self) -> None:
        object.__setattr__(self, "relations", normalise_label_list(self.relations))
        require(not (self.protocol == "ogb" and self.restricts_candidates), OGB_CANDIDATES_MESSAGE)
        require(self.sample >= 1, f"evaluation.sample must be at least 1, not {self.sample}.")


@dataclass(frozen=True, kw_only=True)
class ResolvedEvaluationConfig(EvaluationConfig):
    protocol: EvaluationProtocol = field()
