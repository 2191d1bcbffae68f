"""The reranker's settings. This module imports only the standard library, to keep `--help` fast."""

from dataclasses import dataclass, field

from wikikg_scale.errors import require

MIN_FITTING_TRIPLES = 200
"""The minimum number of triples to fit on. With fewer, a gain in MRR is indistinguishable from noise."""
VALID_RANGES = {
    "candidates": (2, 1024),
    "hops": (1, 8),
    "paths": (64, 1 << 20),
    "triples": (MIN_FITTING_TRIPLES, 10**7),
    "networks": (2, 32),
    "epochs": (1, 1000),
}


@dataclass(frozen=True)
class RerankerConfig:
    """The reranker, which reorders the embedding model's top candidates using features of the training graph.

    Args:
        enabled: Fit the reranker after training.
        hold_back: The number of training triples to exclude from embedding training and fit the reranker on. With 0
            it is fitted on the validation split, which is the default unless the graph is OGB's, has no such split,
            or has too few validation triples of the relations that are evaluated.
        candidates: The number of top-scoring candidates to rerank. Graph search proposes half as many again.
        hops: The maximum path length.
        paths: The maximum number of paths expanded from a query entity.
        triples: The maximum number of held-out triples to fit on.
        networks: The number of cross-validation folds. One model is fitted without each fold and evaluated on it.
            Predictions use the mean of their logits.
        epochs: The number of training epochs of each model.
        reranker: The type of model: mlp, identity (probabilities only, in the embedding model's order), or a plugin's.
    """

    enabled: bool = True
    hold_back: int | None = None
    candidates: int = 32
    hops: int = 3
    paths: int = 2048
    triples: int = 10_000
    networks: int = 2
    epochs: int = 6
    reranker: str = "mlp"

    def __post_init__(self) -> None:
        require(
            not self.hold_back or self.hold_back >= MIN_FITTING_TRIPLES,
            f"evidence.hold_back must be 0, or at least {MIN_FITTING_TRIPLES}; got {self.hold_back}.",
        )
        for name, (minimum, maximum) in VALID_RANGES.items():
            value = getattr(self, name)
            require(minimum <= value <= maximum, f"evidence.{name} must be from {minimum} to {maximum:,}; got {value}.")


@dataclass(frozen=True, kw_only=True)
class ResolvedRerankerConfig(RerankerConfig):
    """An `RerankerConfig` whose `hold_back` has been resolved from the graph."""

    hold_back: int = field()
