"""Derive the GPU self-test's settings from a run's config.

The self-test inherits every setting that is not listed here, so it takes the run's branches and compiles the run's
kernel variants, also for settings that are added later. Sizes shrink only as far as the variants stay the same.
"""

from wikikg_scale.config.model import count_table_rows
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, config_to_settings
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.graph.prepared import Graph

EXCLUDED_SETTINGS = {
    # These have no effect on which kernels a step launches.
    *("data", "out", "seed", "init_from", "init_vectors", "prepare", "train", "checkpoint", "evidence"),
    *("runtime.device", "runtime.kernels", "runtime.threads", "runtime.collectives"),
    # `kernel_probes` covers the ranking kernels' variants under every protocol.
    "evaluation",
    # These are run-time scalars. With their defaults the tolerance holds, and tuning them does not repeat the test.
    *("model.identity", "attention.matrix_gain", "loss.margin", "loss.temperature", "optimiser.dense_gain"),
    *("optimiser.decay_from", "optimiser.drops", "optimiser.beta1", "optimiser.beta2"),
}
"""The sections and settings that take their defaults."""
STEP_COUNT = 3
"""The first step runs eagerly and is captured, and the others are replayed. In the third, Adam has rows to catch up."""
FIXED_SETTINGS = {
    "train.steps": STEP_COUNT,
    "model.initial": 0.1,
    "optimiser.rate": 2e-3,
    "optimiser.schedule": "constant",
    "optimiser.epsilon": 1e-3,  # with the default, Adam would take a full step along a gradient that is rounding error
}
REGULARISER_COEFFICIENTS = {"loss.penalty": 0.4, "loss.l2": 0.01, "loss.n3": 0.01}
"""The values of the regularisers that the run enables."""

MIN_ENTITY_COUNT = 97
MIN_RESERVED_COUNT = 20
MAX_NEGATIVE_CLASSES = 2
MIN_BATCH_SIZE = 16
MATMUL_BATCH_SIZE = MATMUL_NEGATIVE_COUNT = 64
"""The sizes of a batch that shares its negatives."""
MAX_GROUP_SIZE = 64
MATMUL_GROUP_SIZE = 16
"""A group of at least this many queries selects the matrix-product kernels, so no group shrinks below it."""
MAX_STEP_ELEMENTS = 1 << 23
"""Groups shrink while queries x candidates x embedding dimension, a tensor that the reference allocates, is larger."""
LARGE_CANDIDATE_COUNT = 2064
"""From this count up, the kernels use their largest tiles, and specialise only on divisibility by 16."""


def derive_self_test_settings(config: ResolvedConfig, graph: Graph | None) -> Settings:
    """Return the settings of a small run that launches the same kernel variants as a run of `config` on `graph`.

    `graph` matters only if it has fewer than `attention.k` reserved entities. None assumes that it has enough.
    """
    settings = {
        key: value
        for key, value in config_to_settings(config).items()
        if key not in EXCLUDED_SETTINGS and key.partition(".")[0] not in EXCLUDED_SETTINGS
    }
    settings |= {key: value if settings[key] else 0.0 for key, value in REGULARISER_COEFFICIENTS.items()}
    settings |= FIXED_SETTINGS | _shrink_sampling(config)
    if find_encoder(config.model.encoder).section == "attention":
        # The kernels are compiled for the smaller of `attention.k` and the number of reserved entities.
        reserved_count = max(config.attention.k, MIN_RESERVED_COUNT)
        if graph is not None:
            reserved_count = min(reserved_count, count_table_rows(config, graph))
        settings["attention.reserved"] = reserved_count / get_entity_count(settings)
    return settings


def get_entity_count(settings: Settings) -> int:
    """Return the number of entities in the self-test's random graph, of which at most half are reserved."""
    return max(MIN_ENTITY_COUNT, 2 * settings["attention.k"] + 1)


def _shrink_sampling(config: ResolvedConfig) -> Settings:
    """Shrink the batch to a few groups. Keep the number of candidates, which selects the loss kernel's variant."""
    sampling = config.sampling
    if sampling.shared_by == "batch":  # only the filter kernel depends on that number, and `probe_ranking` covers it
        return {"sampling.batch": MATMUL_BATCH_SIZE, "sampling.negatives": MATMUL_NEGATIVE_COUNT}
    candidate_count = min(sampling.candidate_count, LARGE_CANDIDATE_COUNT + sampling.candidate_count % 16)
    elements_per_triple = sampling.side_count * candidate_count * config.model.width
    group_size = min(sampling.group, MAX_GROUP_SIZE)
    while group_size > MATMUL_GROUP_SIZE and 2 * group_size * elements_per_triple > MAX_STEP_ELEMENTS:
        group_size = max(group_size // 2, MATMUL_GROUP_SIZE)
    in_batch_count = group_size * (sampling.in_batch + sampling.anchors_as_negatives)
    return {
        "sampling.batch": max(2 * group_size, MIN_BATCH_SIZE),
        "sampling.group": group_size,
        "sampling.negatives": candidate_count - in_batch_count,
        "sampling.negative_classes": min(sampling.negative_classes, MAX_NEGATIVE_CLASSES),
    }
