"""The config schema. It imports no heavy library, so that `--help` is fast."""

import math
from dataclasses import dataclass, field
from typing import Literal

from wikikg_scale.checkpoint.config import CheckpointConfig
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.errors import require
from wikikg_scale.evaluation.config import EvaluationConfig, ResolvedEvaluationConfig
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.reranking.config import RerankerConfig, ResolvedRerankerConfig
from wikikg_scale.sampling.config import ResolvedSamplingConfig, SamplingConfig
from wikikg_scale.training.config import (
    LossConfig,
    OptimiserConfig,
    ResolvedLossConfig,
    ResolvedOptimiserConfig,
    ResolvedTrainConfig,
    TrainConfig,
)


@dataclass(frozen=True)
class ModelConfig:
    """Model architecture and initialisation.

    Args:
        encoder: The entity encoder: an embedding table (table), the hierarchical attention encoder (attention), or
            one registered by a plugin.
        score: The score function: transerr, transe, rotate, pairre, triplere, interht, trans, distmult, complex,
            quate, rescal, transerr-complex, transerr-unnormalised, transerr-complex-unnormalised, or one registered
            by a plugin.
        width: The embedding dimension, in real numbers: 200 is 50 quaternions. The default depends on the graph.
        initial: Embeddings are initialised uniformly in [-initial, initial]. Defaults to 0.01 for a distance score
            and 0.1 for a dot-product score.
        identity: Rotation and scale parameters are initialised to this multiple of the identity, plus that uniform
            noise.
        inverse: Use inverse relations: each relation has a second set of parameters for head prediction.
        precision: The precision of the score's matrix products in training, if sampling.shared_by is batch. By default
            bfloat16 if the hardware supports it.
    """

    encoder: str = "table"
    score: str = "transerr"
    width: int | None = None
    initial: float | None = None
    identity: float = 0.0
    inverse: bool = False
    precision: Literal["auto", "bfloat16", "full"] = "auto"

    def __post_init__(self) -> None:
        require(self.width is None or self.width >= 1, f"model.width must be at least 1, not {self.width}.")
        require(
            self.initial is None or 0 < self.initial < math.inf,
            f"model.initial must be a finite number above 0, not {self.initial}.",
        )
        require(math.isfinite(self.identity), f"model.identity must be a finite number, not {self.identity}.")


@dataclass(frozen=True)
class Config:
    """Settings of a training run.

    Args:
        data: The dataset: a benchmark name, a file or directory of triples, an OGB zip, a prepared graph directory,
            demo or synthetic-wikikg2.
        out: The run directory. Defaults to a directory in runs/, named after the graph and a hash of the settings.
        seed: Random seed for weight initialisation and batch sampling.
        init_from: Warm-start from the weights and settings of this run. Its graph may differ.
        init_vectors: Initialise entities from labelled embeddings: a Parquet or Arrow file, or an export directory.
    """

    data: str = "demo"
    out: str | None = None
    seed: int = 0
    init_from: str | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    prepare: PrepareConfig = field(default_factory=PrepareConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    init_vectors: str | None = None
    evidence: RerankerConfig = field(default_factory=RerankerConfig)

    def __post_init__(self) -> None:
        require(not (self.init_from and self.init_vectors), "Give --init-from or --init-vectors, not both.")


@dataclass(frozen=True, kw_only=True)
class ResolvedModelConfig(ModelConfig):
    width: int = field()
    initial: float = field()


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(Config):
    """A config in which every default that depends on the graph or the score function is resolved."""

    model: ResolvedModelConfig = field()
    sampling: ResolvedSamplingConfig = field()
    loss: ResolvedLossConfig = field()
    optimiser: ResolvedOptimiserConfig = field()
    train: ResolvedTrainConfig = field()
    evaluation: ResolvedEvaluationConfig = field()
    evidence: ResolvedRerankerConfig = field()
