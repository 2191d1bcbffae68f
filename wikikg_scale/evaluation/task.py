"""The evaluation task: which triples are ranked, on which sides, and against which candidates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.filter_index import load_relation_targets
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation

OUTSIDE_TASK = "outside the task"
"""The value of the result column `left_out` for a triple that the task does not include."""


@dataclass(frozen=True)
class Task:
    """A link prediction task. The default, standard task ranks both sides of every triple against all entities.

    Attributes:
        relations: The sorted ids of the relations to evaluate, or None for all.
        sides: The sides to predict.
        candidate_ids: The sorted ids of the candidate entities, or None for all.
        relation_targets_only: Restrict the candidates to the directed relation's targets in the training split.
            Validation and test triples add no candidates, because that would leak their targets.
    """

    graph: Graph
    relations: np.ndarray | None = None
    sides: tuple[Side, ...] = tuple(Side)
    candidate_ids: np.ndarray | None = None
    relation_targets_only: bool = False

    @property
    def restricts_candidates(self) -> bool:
        return self.candidate_ids is not None or self.relation_targets_only

    @property
    def relation_ids(self) -> np.ndarray:
        return np.arange(self.graph.num_relations) if self.relations is None else self.relations

    def get_candidates(self, directed_relation_id: int) -> np.ndarray | None:
        """Return the sorted candidate ids for a directed relation, or None if every entity is a candidate."""
        if not self.relation_targets_only:
            return self.candidate_ids
        offsets, entities = load_relation_targets(self.graph)
        targets = entities[offsets[directed_relation_id] : offsets[directed_relation_id + 1]].astype(np.int64)
        return (
            targets if self.candidate_ids is None else np.intersect1d(targets, self.candidate_ids, assume_unique=True)
        )

    def group_by_candidates(self, directed_relations: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield the indices of each group of queries that share a candidate set, with that set."""
        if not self.relation_targets_only:
            yield np.arange(len(directed_relations)), self.candidate_ids
            return
        for relation in np.unique(directed_relations).tolist():
            yield np.flatnonzero(directed_relations == relation), self.get_candidates(relation)

    def mark_allowed(self, directed_relations: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the `ids` [queries, ...] that are candidates of their query. Padding (-1) is not."""
        is_allowed = ids >= 0
        for rows, candidate_ids in self.group_by_candidates(directed_relations):
            if candidate_ids is not None:
                is_allowed[rows] = np.isin(ids[rows], candidate_ids)
        return is_allowed

    def mark_included(self, triples: Triples) -> np.ndarray:
        """Return bool [triples]: whether the relation is evaluated, and the target is a candidate on every side."""
        mask = np.ones(triples.size, bool) if self.relations is None else np.isin(triples.relation, self.relations)
        for side in self.sides:
            _, targets = triples.take(mask).get_query_and_target(side)
            mask[mask] = self.mark_allowed(get_directed_relation(triples.relation[mask], side), targets)
        return mask

    def require_any_included(self, triples: Triples, noun: str) -> None:
        """Raise UserError if the task includes none of `triples`. The message calls one a `noun`: "test triple"."""
        if self.mark_included(triples).any():
            return
        unrestricted_task = Task(self.graph, self.relations)
        require(
            unrestricted_task.mark_included(triples).any(), f"There is no {noun} to rank for the task: {self.title}."
        )
        hint = " Set the side option to the side that the candidates belong to." if len(self.sides) > 1 else ""
        raise UserError(f"No {noun} has its targets among the candidates of the task: {self.title}.{hint}")

    @property
    def is_standard(self) -> bool:
        return self.relations is None and len(self.sides) == len(Side) and not self.restricts_candidates

    @property
    def title(self) -> str:
        """A description that is stored in `results.json`, such as `tails of 'treats', among 212 listed entities`."""
        title = " and ".join(f"{side.name.lower()}s" for side in reversed(self.sides))
        labels = self._get_relation_labels()
        title += " of " + ("every relation" if labels is None else ", ".join(map(repr, labels)))
        restrictions = []
        if self.candidate_ids is not None:
            restrictions.append(f"{len(self.candidate_ids):,} listed entities")
        if self.relation_targets_only:
            restrictions.append("the relation's answers in training")
        return f"{title}, among {' that are '.join(restrictions)}" if restrictions else title

    def to_results_entry(self) -> dict[str, Any]:
        """Return `{"task": ...}` for `results.json`, or an empty dict for the standard task."""
        if self.is_standard:
            return {}
        task = {
            "title": self.title,
            "relations": self._get_relation_labels(),
            "sides": [side.name.lower() for side in self.sides],
            "among": None if self.candidate_ids is None else len(self.candidate_ids),
            "among_answers": self.relation_targets_only,
        }
        return {"task": task}

    def _get_relation_labels(self) -> list[str] | None:
        return None if self.relations is None else sorted(self.graph.relation_labels.take(self.relations).to_pylist())
