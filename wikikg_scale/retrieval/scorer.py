"""The interface through which evaluation, retrieval and reranking score candidates.

Shapes: G groups of Q queries, against C candidates per group. The queries of a group share a directed relation.
Ids are int64, and -1 is padding. A *collective* method must be called by every rank with the same arguments.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from wikikg_scale.distributed.world import World
from wikikg_scale.kernels.interface import Kernels, Scores

SCORE_CHUNK_SIZE = {"cpu": 1 << 22, "cuda": 1 << 27}
"""The maximum number of scores in one block, by device type."""


class Queries(NamedTuple):
    """Encoded queries, available on every rank. These are the first four fields of the kernels' `Groups`."""

    operands: Any  # each group's relation parameters
    pair_rows: Tensor  # the embeddings of the query entities and targets; scores have their dtype and device
    query_entity: Tensor  # [G, Q], indices into `pair_rows`
    target: Tensor  # [G, Q], indices into `pair_rows`


class Scorer(Protocol):
    """Scores candidate entities for queries (query entity, directed relation). A higher score is more plausible."""

    @property
    def world(self) -> World:
        """The ranks over which the entities are sharded, and this rank's device."""

    @property
    def kernels(self) -> Kernels:
        """The backend that masks and ranks the scores."""

    def encode_queries(self, directed_relations: Tensor, query_entities: Tensor, targets: Tensor, /) -> Queries:
        """Encode `directed_relations` [G] with their `query_entities` and `targets` [G, Q]. Collective."""

    def score_targets(self, queries: Queries, /) -> Tensor:
        """Return the scores [G, Q] of the queries' targets."""

    def score_candidates(self, queries: Queries, candidate_ids: Tensor, /) -> Scores:
        """Score the targets and each group's `candidate_ids` [G, C]. Collective."""

    def score_pairs(
        self, directed_relations: np.ndarray, query_entities: np.ndarray, candidate_ids: np.ndarray, /
    ) -> np.ndarray:
        """Return the scores [n, C] of n queries' own `candidate_ids` [n, C]. Padding scores 0. Collective."""

    def scan_entities(
        self, queries: Queries, candidate_ids: Tensor | None = None, /
    ) -> Iterator[tuple[Tensor, Scores]]:
        """Yield bounded blocks of this rank's entity ids [G, C], with their scores.

        `candidate_ids`, if given, restricts the scan to those sorted ids.
        """
