"""A seeded generator of synthetic graphs, from the small `demo` to the size of ogbl-wikikg2.

Each head belongs to a latent cluster, and the tail is a function of the cluster and the relation. A held-out triple
can therefore be predicted from other heads in the same cluster. Each relation samples its tails from its own pool of
entities, with a skewed distribution that makes the first few of them hubs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data import demo_labels
from wikikg_scale.data.splitting import split_at_random
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.filter_index import build_filter_index
from wikikg_scale.graph.triples import Side, Triples, mark_run_starts
from wikikg_scale.graph.writing import FixedNegatives, InMemoryGraph

SAMPLE_CHUNK_SIZE = 1 << 18
MAX_SAMPLING_ROUNDS = 30


# The repr of this class is hashed into the cache key, so its name and the names and order of its fields are fixed.
@dataclass(frozen=True)
class SyntheticSpec:
    """The size of a synthetic graph. The defaults match ogbl-wikikg2.

    Attributes:
        entities: The number of entities.
        relations: The number of relations.
        train: The number of training triples. `valid` and `test` are the sizes of the other splits.
        fixed_negatives: Whether to store evaluation negatives with the graph, as OGB does.
    """

    name: str = "synthetic-wikikg2"
    entities: int = 2_500_604
    relations: int = 535
    train: int = 16_109_182
    valid: int = 429_456
    test: int = 598_543
    fixed_negatives: bool = True

    def __post_init__(self) -> None:
        require(
            min(self.entities - 1, self.relations, self.train) > 0 and min(self.valid, self.test) >= 0,
            f"{self} needs entities >= 2, relations >= 1, train >= 1, valid >= 0 and test >= 0.",
        )
        require(
            self.entities < 2**31 and self.entities**2 * self.relations < 2**64,
            f"{self} is too large: entities^2 x relations must be under 2^64, and entities under 2^31.",
        )


class _TripleDistribution(NamedTuple):
    """The parameters of the distribution that triples are sampled from.

    Attributes:
        head_population: Entity ids to sample uniformly. Each is repeated in proportion to its frequency.
        relation_population: Relation ids, repeated in the same way.
        pool_start: int [relations], the first entity id in each relation's pool of tails.
        pool_size: int [relations], the number of entities in that pool.
        tail_skew: 0 for a uniform distribution over a pool, 1 for Zipf's law, and more for a steeper one.
        extra_tail_probability: The probability of advancing from a (cluster, relation) pair's first tail to its
            second, from its second to its third, and so on.
    """

    entity_labels: pa.Array
    relation_labels: pa.Array
    head_population: np.ndarray
    cluster_count: int
    relation_population: np.ndarray
    pool_start: np.ndarray
    pool_size: np.ndarray
    tail_skew: float
    extra_tail_probability: float


DEMO = SyntheticSpec("demo", 864, 8, 5_760, 320, 320, fixed_negatives=False)
SYNTHETIC_GRAPHS = {spec.name: spec for spec in (DEMO, SyntheticSpec())}


def generate_graph(spec: SyntheticSpec, seed: int) -> InMemoryGraph:
    """Generate the graph that `spec` describes, split at random. The result depends only on `spec` and `seed`."""
    rng = np.random.default_rng(seed)
    distribution = _build_demo_distribution() if spec == DEMO else _build_wikikg2_distribution(spec, rng)
    triples = _sample_unique_triples(distribution, spec.train + spec.valid + spec.test, rng)
    splits = split_at_random(triples, spec.valid, spec.test, seed)
    require(splits["train"].size == spec.train, f"{spec} is too sparse for its valid and test sizes. Lower them.")
    negatives = _build_fixed_negatives(splits, spec, seed) if spec.fixed_negatives else None
    return InMemoryGraph(
        distribution.entity_labels, distribution.relation_labels, splits, ["generated, not real data"], negatives
    )


def _build_demo_distribution() -> _TripleDistribution:
    """Build a distribution over fictional plants. Plants with the same noun form a cluster with equal attributes."""
    plants = [f"{adjective}_{noun}" for adjective in demo_labels.ADJECTIVES for noun in demo_labels.NOUNS]
    pool_sizes = np.array([len(tails) for tails in demo_labels.TAILS_BY_RELATION.values()])
    return _TripleDistribution(
        entity_labels=pa.array(plants + [tail for tails in demo_labels.TAILS_BY_RELATION.values() for tail in tails]),
        relation_labels=pa.array(list(demo_labels.TAILS_BY_RELATION)),
        head_population=np.arange(len(plants)),
        cluster_count=len(demo_labels.NOUNS),
        relation_population=np.arange(len(pool_sizes)),
        pool_start=len(plants) + np.cumsum(pool_sizes) - pool_sizes,
        pool_size=pool_sizes,
        tail_skew=0.0,
        extra_tail_probability=0.0,
    )


def _build_wikikg2_distribution(spec: SyntheticSpec, rng: np.random.Generator) -> _TripleDistribution:
    """Build a distribution whose skews are fitted to the published statistics of ogbl-wikikg2."""
    head_weights = np.ceil(rng.lognormal(0.7, 1.2, spec.entities)).astype(np.int64)
    relation_ids = np.arange(spec.relations)
    weights = 1 / (relation_ids + 2.0) ** 1.3
    # The most frequent relations have the fewest distinct tails, as `instance of` and `country` do in Wikidata.
    pool_fraction = np.minimum(1.0, 10.0 ** (relation_ids / 8 - 5))
    return _TripleDistribution(
        entity_labels=_make_numbered_labels("Q", spec.entities),
        relation_labels=_make_numbered_labels("P", spec.relations),
        head_population=np.repeat(np.arange(spec.entities, dtype=np.int32), head_weights),
        cluster_count=max(1, spec.entities // 150),
        relation_population=np.repeat(relation_ids, np.ceil(weights / weights.sum() * 200_000).astype(np.int64)),
        pool_start=rng.integers(spec.entities, size=spec.relations),
        pool_size=np.clip(pool_fraction * spec.entities, min(8, spec.entities), None).astype(np.int64),
        tail_skew=2.5,
        extra_tail_probability=0.7,
    )


def _make_numbered_labels(prefix: str, count: int) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(np.arange(count)).cast(pa.string()), "")


def _sample_unique_triples(distribution: _TripleDistribution, triple_count: int, rng: np.random.Generator) -> Triples:
    """Sample until there are `triple_count` unique triples, and return them in random order."""
    salt = rng.integers(2**63, dtype=np.uint64)
    keys = np.empty(0, np.uint64)
    for _ in range(MAX_SAMPLING_ROUNDS):
        chunks = range((triple_count - len(keys)) * 3 // 2 // SAMPLE_CHUNK_SIZE + 1)
        keys = np.concatenate([keys, *(_sample_keys(distribution, salt, rng) for _ in chunks)])
        keys.sort()
        keys = keys[mark_run_starts(keys)]
        if len(keys) >= triple_count:
            break
    else:
        raise UserError(f"Cannot generate {triple_count:,} unique triples. Increase `entities` or `relations`.")
    rng.shuffle(keys)
    keys = keys[:triple_count]
    num_entities = len(distribution.entity_labels)
    columns = (keys // num_entities % num_entities, keys // num_entities**2, keys % num_entities)
    return Triples(*(column.astype(np.int32) for column in columns))


def _sample_keys(distribution: _TripleDistribution, salt: np.uint64, rng: np.random.Generator) -> np.ndarray:
    """Sample triples as uint64 [SAMPLE_CHUNK_SIZE] keys, each of which packs (relation, head, tail)."""
    head = rng.choice(distribution.head_population, SAMPLE_CHUNK_SIZE).astype(np.int64)
    relation = rng.choice(distribution.relation_population, SAMPLE_CHUNK_SIZE)
    tail_number = rng.geometric(1 - distribution.extra_tail_probability, SAMPLE_CHUNK_SIZE)
    cluster = head % distribution.cluster_count
    tail_key = (tail_number * len(distribution.relation_labels) + relation) * distribution.cluster_count + cluster
    uniform = _hash_to_uniform(tail_key.astype(np.uint64) + salt)
    pool_size = distribution.pool_size[relation]
    skew = distribution.tail_skew
    pool_offset = uniform * pool_size if skew == 0 else (pool_size + 1.0) ** (uniform**skew) - 1
    num_entities = len(distribution.entity_labels)
    tail = (distribution.pool_start[relation] + pool_offset.astype(np.int64)) % num_entities
    return (relation * num_entities + head).astype(np.uint64) * num_entities + tail.astype(np.uint64)


def _hash_to_uniform(keys: np.ndarray) -> np.ndarray:
    """Hash each uint64 key to a float in [0, 1)."""
    for _ in range(3):
        keys = (keys ^ keys >> 32) * 0xD6E8FEB86659FD93
    return (keys >> 11) / 2.0**53


def _build_fixed_negatives(splits: dict[str, Triples], spec: SyntheticSpec, seed: int) -> FixedNegatives:
    # Imported lazily, because numba is slow to load and `demo` has no fixed negatives.
    from wikikg_scale.graph.negatives import draw_negatives

    known_targets = build_filter_index(list(splits.values()), spec.entities, spec.relations)

    def load_negatives(split: str, side: Side) -> np.ndarray:
        return draw_negatives(known_targets, splits[split], seed, split, side, np.arange(splits[split].size))

    return FixedNegatives("synthetic", load_negatives)
