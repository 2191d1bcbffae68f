"""Resolve unset settings from the score function, the encoder and the graph."""

import math

import numpy as np

from wikikg_scale.config.schema import Config, ResolvedConfig
from wikikg_scale.config.settings import Settings, instantiate_config, merge_settings, settings_to_config
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.errors import require
from wikikg_scale.graph.labels import find_label_indices, to_label_array
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels.form import Metric
from wikikg_scale.losses import find_loss
from wikikg_scale.reranking.config import MIN_FITTING_TRIPLES
from wikikg_scale.sampling.epochs import count_groups_per_epoch
from wikikg_scale.scores.catalogue import find_score
from wikikg_scale.scores.products import PRODUCT_DEFAULTS, is_matrix_product

DISTANCE_DEFAULTS = {
    "model.initial": 0.01,
    "loss.kind": "adversarial",
    "loss.penalty": 0.4,
    "loss.n3": 0.0,
}
UNGROUPED_SETTINGS = {
    "sampling.group": 1,
    "sampling.negative_classes": 1,
    "sampling.pool": 0,
    "sampling.in_batch": False,
    "sampling.anchors_as_negatives": False,
}
"""The settings of a group's negatives, with the values that they must have if the batch shares its negatives."""
BATCH_SHARING_DEFAULTS = {"sampling.negatives": 512}
EMBEDDING_DIM = 256
MIN_EMBEDDING_DIM = 64
MAX_TABLE_PARAMETERS = 5 * 10**8
"""The default embedding dimension shrinks to keep the table within this many parameters, which is 2 GB."""
BATCH_SIZE = 4096
MIN_BATCHES_PER_EPOCH = 32
MIN_GROUP_OCCUPANCY = 0.5
"""The group size is halved until this fraction of the slots is used, which matters if most relations are rare."""
MIN_NEGATIVES = 32
STEP_COUNT = 4000
MIN_EPOCHS, MAX_EPOCHS = 20, 200
"""STEP_COUNT is clamped to this range of epochs."""
MIN_STEP_COUNT = 1000
LEARNING_RATE = 0.003
"""Tuned for STEP_COUNT steps at EMBEDDING_DIM."""
NEGATIVE_CLASSES = 192
"""Divisible by the common GPU counts: 2, 3, 4, 6, 8, 16, 24, 32, 48, 64 and more."""
MIN_CLASS_SIZE_RATIO = 8
"""A class needs this many entities for each negative of a group, so that few negatives are duplicates."""
MARGIN, DENSE_GRAPH_MARGIN = 6.0, 8.0
DENSE_GRAPH_TRIPLES_PER_ENTITY = 10
"""DENSE_GRAPH_MARGIN applies from this many training triples per entity, at EMBEDDING_DIM or more."""
MAX_HOLDOUT_FRACTION = 0.03
"""The largest fraction of the training triples that is held out by default to fit the reranker."""


def validate_model_settings(settings: Settings) -> None:
    """Reject an unknown score, loss or encoder, or a `model.width` that the score cannot use. Needs no graph."""
    config = settings_to_config(settings)
    find_encoder(config.model.encoder)
    find_loss(config.loss.kind or "adversarial")
    multiple = find_score(config.model.score).width_divisor
    embedding_dim = config.model.width
    require(
        embedding_dim is None or embedding_dim % multiple == 0,
        f"model.width is {embedding_dim}, but {config.model.score} needs a multiple of {multiple}.",
    )


def resolve_defaults(explicit_settings: Settings, graph: Graph) -> ResolvedConfig:
    """Return the config with every unset setting resolved. Each rule may read the results of earlier rules."""
    settings = merge_settings(_get_model_defaults(explicit_settings, graph), explicit_settings)
    if settings["sampling.shared_by"] == "batch":
        _validate_batch_sharing(settings)
    rules = (
        _choose_embedding_dim,
        _choose_batch_size,
        _choose_step_count,
        _choose_learning_rate,
        _choose_negative_classes,
        _choose_margin,
        _choose_protocol,
        _choose_holdout_size,
    )
    for rule in rules:
        settings = rule(settings_to_config(settings), graph) | settings
    sampling = settings_to_config(settings).sampling
    assert sampling.batch is not None
    group_size = min(sampling.group, sampling.batch)
    settings |= {"sampling.batch": sampling.batch - sampling.batch % group_size, "sampling.group": group_size}
    if sampling.shared_by == "batch" and sampling.negatives >= graph.num_entities:  # 1-vs-all
        settings |= {"sampling.negatives": graph.num_entities, "sampling.typed": 0.0}
    settings.pop("train.epochs", None)
    config = instantiate_config(ResolvedConfig, settings)
    require(
        find_encoder(config.model.encoder).reads_features or not graph.manifest.feature_dim,
        f"model.encoder={config.model.encoder} does not read entity features. Add --model.encoder attention, or "
        "prepare the graph without prepare.features.",
    )
    class_count = config.sampling.negative_classes
    require(
        class_count <= graph.num_entities,
        f"sampling.negative_classes is {class_count}, but the graph has only {graph.num_entities} entities.",
    )
    return config


def _get_model_defaults(explicit_settings: Settings, graph: Graph) -> Settings:
    config = settings_to_config(explicit_settings)
    score = find_score(config.model.score)
    is_dot_product = score.form is not None and score.form.metric == Metric.DOT
    encoder_defaults = find_encoder(config.model.encoder).defaults(graph)
    defaults = merge_settings(
        DISTANCE_DEFAULTS, encoder_defaults, PRODUCT_DEFAULTS if is_dot_product else {}, score.defaults
    )
    if config.loss.penalty is not None or config.loss.l2 or config.loss.n3:  # replaces the default regulariser
        defaults |= {"loss.l2": 0.0, "loss.n3": 0.0}
    if merge_settings(defaults, explicit_settings).get("sampling.shared_by") == "batch":
        return defaults | BATCH_SHARING_DEFAULTS | UNGROUPED_SETTINGS
    if "sampling.group" not in explicit_settings | defaults:
        defaults = _choose_group_size(config, graph) | defaults
    return defaults | {"sampling.shared_by": "group"}


def _validate_batch_sharing(settings: Settings) -> None:
    """Reject a score or a sampling setting that `sampling.shared_by=batch` cannot be combined with."""
    score_name = settings_to_config(settings).model.score
    require(
        is_matrix_product(find_score(score_name)),
        f"sampling.shared_by=batch requires a dot-product score that transforms only the query, such as distmult, "
        f"complex or quate, but model.score is {score_name}. Use --sampling.shared_by group.",
    )
    for key, value in UNGROUPED_SETTINGS.items():
        require(
            settings.get(key, value) == value,
            f"{key}={settings.get(key)} configures the negatives of a group, but sampling.shared_by is batch. "
            f"Remove {key}, or use --sampling.shared_by group.",
        )


def _choose_embedding_dim(config: Config, graph: Graph) -> Settings:
    embedding_dim = min(EMBEDDING_DIM, max(MAX_TABLE_PARAMETERS // graph.num_entities // 16 * 16, MIN_EMBEDDING_DIM))
    multiple = find_score(config.model.score).width_divisor
    return {"model.width": max(embedding_dim - embedding_dim % multiple, multiple)}


def _choose_group_size(config: Config, graph: Graph) -> Settings:
    """Halve the group size until groups are full enough, and with it the negatives, which fewer triples then share."""
    group_size = config.sampling.group
    negatives = config.sampling.negatives
    triple_count = graph.triples("train").size
    while triple_count > BATCH_SIZE and triple_count < MIN_GROUP_OCCUPANCY * group_size * count_groups_per_epoch(
        graph.triples("train"), group_size
    ):
        group_size //= 2
        negatives = min(max(negatives // 2, MIN_NEGATIVES), negatives)
    return {"sampling.group": group_size, "sampling.negatives": negatives}


def _choose_batch_size(config: Config, graph: Graph) -> Settings:
    return {
        "sampling.batch": max(
            min(BATCH_SIZE, graph.triples("train").size // MIN_BATCHES_PER_EPOCH), config.sampling.group
        )
    }


def _choose_step_count(config: Config, graph: Graph) -> Settings:
    assert config.sampling.batch is not None
    group_size = min(config.sampling.group, config.sampling.batch)
    steps_per_epoch = count_groups_per_epoch(graph.triples("train"), group_size) / (config.sampling.batch // group_size)
    if config.train.epochs is not None:
        return {"train.steps": math.ceil(config.train.epochs * steps_per_epoch)}
    min_steps = int(MIN_EPOCHS * steps_per_epoch)
    max_steps = MAX_EPOCHS * graph.triples("train").size // config.sampling.batch
    return {"train.steps": max(min(STEP_COUNT, max_steps), min_steps, MIN_STEP_COUNT)}


def compute_learning_rate_factor(embedding_dim: int, step_count: int) -> float:
    """Return the factor on LEARNING_RATE for this embedding dimension and run length.

    To span the same margin, each coordinate must move further in a smaller embedding, and faster in a shorter run.
    """
    return (EMBEDDING_DIM / embedding_dim) ** 0.75 * (STEP_COUNT / step_count) ** 0.5


def _choose_learning_rate(config: Config, graph: Graph) -> Settings:
    assert config.model.width is not None and config.train.steps is not None
    factor = max(compute_learning_rate_factor(config.model.width, config.train.steps), 1)
    max_learning_rate = find_encoder(config.model.encoder).highest_rate
    return {"optimiser.rate": round(min(LEARNING_RATE * factor, max_learning_rate), 4)}


def _choose_negative_classes(config: Config, graph: Graph) -> Settings:
    is_large = graph.num_entities >= NEGATIVE_CLASSES * MIN_CLASS_SIZE_RATIO * config.sampling.negatives
    return {"sampling.negative_classes": NEGATIVE_CLASSES if is_large and not config.sampling.pool else 1}


def _choose_margin(config: Config, graph: Graph) -> Settings:
    is_dense = graph.triples("train").size >= DENSE_GRAPH_TRIPLES_PER_ENTITY * graph.num_entities
    needs_larger_margin = config.loss.kind == "adversarial" and is_dense and (config.model.width or 0) >= EMBEDDING_DIM
    return {"loss.margin": DENSE_GRAPH_MARGIN if needs_larger_margin else MARGIN}


def _choose_protocol(config: Config, graph: Graph) -> Settings:
    is_ogb = graph.negatives_origin and not config.evaluation.restricts_candidates
    return {"evaluation.protocol": "ogb" if is_ogb else "filtered"}


def _choose_holdout_size(config: Config, graph: Graph) -> Settings:
    """Hold out training triples if the reranker cannot use validation labels: OGB forbids it, or there are too few.

    A run that is limited to some relations holds out enough of their triples to fit on, if that is at most half.
    """
    train_size, valid_size = (_count_task_triples(config, graph, split) for split in ("train", "valid"))
    holdout_size = min(config.evidence.triples, int(MAX_HOLDOUT_FRACTION * train_size))
    is_needed = bool(graph.negatives_origin) or valid_size == 0
    if config.evaluation.relations or graph.manifest.holdout_relations:
        holdout_size = min(max(holdout_size, MIN_FITTING_TRIPLES), train_size // 2)
        is_needed |= valid_size < MIN_FITTING_TRIPLES
    is_held_out = config.evidence.enabled and is_needed and holdout_size >= MIN_FITTING_TRIPLES
    return {"evidence.hold_back": holdout_size if is_held_out else 0}


def _count_task_triples(config: Config, graph: Graph, split: str) -> int:
    """Count the triples of `split` whose relation the run is evaluated on."""
    triples = graph.triples(split)
    if labels := config.evaluation.relations or graph.manifest.holdout_relations:
        relations = find_label_indices(to_label_array(labels), graph.relation_labels)
        return int(np.isin(triples.relation, relations).sum())
    return triples.size
