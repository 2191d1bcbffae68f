"""Build an evaluation task from labels, and store a run's candidate list as `candidates.json`."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from wikikg_scale.config.schema import Config
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.errors import require
from wikikg_scale.evaluation.config import Sides
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.labels import Vocabulary, find_label_indices, to_label_array
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Side
from wikikg_scale.queries.reader import read_candidates
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.storage.checksums import read_json, write_json
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvaluationFilter:
    """Restrictions on one evaluation. `relations` and `candidates` are each one label or a sequence of labels."""

    relations: Any = None
    side: Sides | None = None
    candidates: Any = None
    among_training_targets: bool = False

    def __post_init__(self) -> None:
        require(self.side in (None, *get_args(Sides)), f"side must be head, tail or both, not {self.side!r}.")

    @property
    def is_active(self) -> bool:
        return self.among_training_targets or any(
            value is not None for value in (self.relations, self.side, self.candidates)
        )

    def build_task(self, graph: Graph) -> Task:
        """Look up the labels in `graph`. An unknown label is an error."""
        relation_ids = candidate_ids = None
        if self.relations is not None:
            relation_ids = np.unique(Vocabulary.for_relations(graph).find_ids(to_label_array(self.relations)))
        if self.candidates is not None:
            labels = to_label_array(self.candidates)
            candidate_ids = np.unique(
                Vocabulary.for_entities(graph).find_ids(labels, lambda index: f"Candidate {index + 1}")
            )
        sides = tuple(Side) if self.side in (None, "both") else (Side[self.side.upper()],)
        return Task(graph, relation_ids, sides, candidate_ids, self.among_training_targets)


def build_run_task(config: Config, graph: Graph, candidates: list[str] | None) -> Task:
    """Return a run's evaluation task. `candidates` may come from an earlier graph, so unknown ones are dropped."""
    labels = None if candidates is None else to_label_array(candidates)
    if labels is not None:
        labels = labels.filter(pa.array(find_label_indices(labels, graph.entity_labels) >= 0))
    evaluation = config.evaluation
    relations = evaluation.relations or graph.manifest.holdout_relations or None
    return EvaluationFilter(relations, evaluation.side, labels, evaluation.among_answers).build_task(graph)


def require_evaluation_triples(task: Task) -> None:
    """Reject a restricted task that matches no held-out triple, because its run would never be validated."""
    if not task.is_standard:
        split = "valid" if task.graph.triples("valid").size else "test"
        task.require_any_included(task.graph.triples(split), f"{split} triple")


def load_candidate_labels(config: Config, graph: Graph, stored_run: RunDirectory | None) -> list[str] | None:
    """Return the sorted labels in `evaluation.among_file`, or None if it is unset.

    If the setting comes from `stored_run`, that run's copy of the labels is used instead of the file.
    """
    if config.evaluation.among_file is None:
        return None
    if stored_run and stored_run.candidates_path.exists():
        return read_stored_candidates(config, stored_run)
    reader_config = PrepareConfig(encoding=config.prepare.encoding, trim=config.prepare.trim)
    return sorted(set(read_candidates(config.evaluation.among_file, Vocabulary.for_entities(graph), reader_config)))


def read_stored_candidates(config: Config, directory: RunDirectory) -> list[str] | None:
    """Return the run's copy of `evaluation.among_file`, or None if that setting is unset."""
    if config.evaluation.among_file is None:
        return None
    stored = read_json(directory.candidates_path)
    read_format_version(stored, directory.candidates_path, FORMAT_VERSION)
    return stored["labels"]


def save_candidate_labels(candidates: list[str] | None, config: Config, directory: RunDirectory) -> None:
    """Write `candidates.json`, or check that it has the same labels.

    The copy makes the run self-contained, and keeps its validations comparable when it resumes.
    """
    if candidates is None:
        return
    if not directory.candidates_path.exists():
        write_json(directory.candidates_path, {"version": FORMAT_VERSION, "labels": candidates})
    require(
        read_stored_candidates(config, directory) == candidates,
        f"{directory.path} holds a different run: {config.evaluation.among_file} listed other candidates. "
        "Choose another --out.",
    )
