"""Select the validation and test triples of a task, and turn their ranks into the keys of `results.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from wikikg_scale.evaluation.breakdown import Breakdown, compute_breakdown
from wikikg_scale.evaluation.config import EvaluationProtocol
from wikikg_scale.evaluation.metrics import compute_rank_metrics_with_seen, compute_split_ranks, mark_seen_triples
from wikikg_scale.evaluation.task import OUTSIDE_TASK, Task
from wikikg_scale.graph.triples import Triples
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.runs.leakage_guard import HELD_OUT_SPLITS

SplitRanks = Mapping[str, Tensor]
"""The ranks [sides, rows] of each split in `SplitEvaluation.rows`."""


class SplitEvaluation:
    """One evaluation of a run's held-out splits. The protocol and the task default to the run's own.

    Attributes:
        graph: Supplies the negatives and the filter.
        rows: The sorted rows to rank in each split. A split with none is omitted.
    """

    def __init__(self, run: LoadedRun, protocol: EvaluationProtocol | None = None, task: Task | None = None) -> None:
        self.run = run
        self.task = task or run.task
        self.protocol = run.resolve_protocol(self.task, protocol)
        self.graph = run.get_evaluation_graph(self.protocol)
        self._triples = {split: run.get_ranked_triples(split) for split in HELD_OUT_SPLITS}
        if not self.task.is_standard:
            self.task.require_any_included(Triples.concatenate(*self._triples.values()), "valid or test triple")
        task_rows = {
            split: np.flatnonzero(self.task.mark_included(triples)) for split, triples in self._triples.items()
        }
        self.rows = {split: rows for split, rows in task_rows.items() if len(rows)}

    def compute_embedding_ranks(self) -> SplitRanks:
        """Rank by the embedding scores alone. Every rank calls it."""
        if not self.rows:
            return {}
        scorer = self.run.build_scorer()
        return {
            split: compute_split_ranks(scorer, self.graph, self.protocol, split, rows, self.task)
            for split, rows in self.rows.items()
        }

    def build_results(self, ranks: SplitRanks) -> dict[str, Any]:
        """Return `compute_metrics`, with the keys that describe the protocol and the task."""
        negatives = {"negatives": self.graph.negatives_origin or "drawn"} if self.protocol == "ogb" else {}
        return {"protocol": self.protocol, **self.task.to_results_entry(), **self.compute_metrics(ranks), **negatives}

    def compute_metrics(self, ranks: SplitRanks) -> dict[str, Any]:
        """Return the keys `valid` and `test`. A split with nothing to rank has None."""
        metrics: dict[str, Any] = dict.fromkeys(HELD_OUT_SPLITS)
        for split, rows in self.rows.items():
            triples = self._triples[split]
            metrics[split] = compute_rank_metrics_with_seen(
                ranks[split], mark_seen_triples(self.run.graph, triples.take(rows))
            )
            if len(rows) < triples.size:
                metrics[split]["left_out"] = {OUTSIDE_TASK: triples.size - len(rows)}
        return metrics

    def compute_breakdowns(self, ranks: SplitRanks) -> dict[str, Breakdown]:
        """Return each ranked split's MRR by direction, relation and degree."""
        return {
            split: compute_breakdown(self.task, self._triples[split].take(rows), ranks[split].numpy())
            for split, rows in self.rows.items()
        }
