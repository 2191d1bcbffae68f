"""Rank individual triples, given by the user or held out by the run, and record why any of them is skipped."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import torch

from wikikg_scale.data.columns.lookup_schemas import PositiveTripleSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.errors import UserError
from wikikg_scale.evaluation.config import EvaluationProtocol
from wikikg_scale.evaluation.metrics import (
    compute_rank_metrics_with_seen,
    compute_split_ranks,
    compute_triple_ranks,
    mark_seen_triples,
)
from wikikg_scale.evaluation.task import OUTSIDE_TASK, Task
from wikikg_scale.graph.labels import Vocabulary, get_triple_columns
from wikikg_scale.graph.triples import Side, Triples, isin_large_triples
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.queries.reader import read_queries
from wikikg_scale.queries.unknown_labels import UnknownLabelTracker
from wikikg_scale.runs.leakage_guard import HELD_OUT_SPLITS, load_trained_triples
from wikikg_scale.runs.task import EvaluationFilter

# The values of the column `left_out`, besides the one for a triple outside the task.
UNKNOWN_LABEL, TRAINED_ON = "unknown label", "trained on"
RANK_COLUMNS = {Side.HEAD: "head_rank", Side.TAIL: "tail_rank"}


@dataclass(frozen=True)
class RankedTriples:
    """Triples with their ranks."""

    task: Task
    protocol: EvaluationProtocol
    labels: pa.Table
    triples: Triples  # -1 for an unknown label
    skip_reasons: np.ndarray  # [triples]; "" for a ranked triple
    ranks: torch.Tensor  # [sides, ranked triples]

    def to_table(self) -> pa.Table:
        """Return the labels, a column of ranks for each side, and the column `left_out`."""
        is_ranked = self.skip_reasons == ""
        table = self.labels
        for side, side_ranks in reversed(list(zip(self.task.sides, self.ranks.numpy(), strict=True))):
            ranks = np.zeros(len(table))
            ranks[is_ranked] = side_ranks
            table = table.append_column(RANK_COLUMNS[side], pa.array(ranks, mask=~is_ranked))
        return table.append_column("left_out", pa.array(self.skip_reasons, pa.string(), mask=is_ranked))

    def build_results(self) -> dict[str, Any]:
        """Return the keys of `SplitEvaluation.build_results`, with `given` instead of the splits."""
        negatives = {"negatives": "drawn"} if self.protocol == "ogb" else {}
        return {
            "protocol": self.protocol,
            **self.task.to_results_entry(),
            **negatives,
            "given": self._compute_metrics(),
        }

    def _compute_metrics(self) -> dict[str, Any]:
        is_ranked = self.skip_reasons == ""
        reasons, counts = np.unique(self.skip_reasons[~is_ranked], return_counts=True)
        skip_counts = dict(zip(reasons.tolist(), counts.tolist(), strict=True))
        if not is_ranked.any():
            self._raise_nothing_ranked(skip_counts)
        is_seen = mark_seen_triples(self.task.graph, self.triples.take(is_ranked))
        return compute_rank_metrics_with_seen(self.ranks, is_seen) | ({"left_out": skip_counts} if skip_counts else {})

    def _raise_nothing_ranked(self, skip_counts: dict[str, int]) -> NoReturn:
        if OUTSIDE_TASK in skip_counts:
            self.task.require_any_included(self.triples.take(self.skip_reasons == OUTSIDE_TASK), "given triple")
        summary = ", ".join(f"{reason}: {count:,}" for reason, count in skip_counts.items())
        raise UserError(f"None of the triples can be ranked ({summary or 'there are none'}).")


def rank_given_triples(
    run: LoadedRun,
    source: Any,
    reader_config: PrepareConfig,
    task_filter: EvaluationFilter,
    protocol: EvaluationProtocol | None,
    skip_unknown: bool,
) -> RankedTriples:
    """Rank the triples of a file or table. They are added to the filter, so they do not compete with one another."""
    task = task_filter.build_task(run.graph)
    protocol = run.resolve_protocol(task, protocol)
    entities, relations = Vocabulary.for_entities(run.graph), Vocabulary.for_relations(run.graph)
    vocabularies = entities, relations, entities
    unknown_labels = UnknownLabelTracker(skip_unknown)
    label_tables, id_blocks = [], []
    for block in read_queries(source, entities, relations, reader_config, PositiveTripleSchema):
        labels = {"head": block.head, "relation": block.relation, "tail": block.tail}
        ids = (
            unknown_labels.find_ids(vocabulary, column, block.name_row, allow_untrained=True)
            for vocabulary, column in zip(vocabularies, labels.values(), strict=True)
        )
        label_tables.append(pa.table(labels))
        id_blocks.append(Triples(*(column.astype(np.int32) for column in ids)))
    triples = Triples.concatenate(*id_blocks)
    has_ids = unknown_labels.mark_kept_rows(np.stack(triples) >= 0)
    unknown_labels.log_summary()

    resolved = triples.take(has_ids)
    skip_reasons = np.full(triples.size, UNKNOWN_LABEL, object)
    skip_reasons[has_ids] = np.select(
        [_is_trained_on(run, resolved), ~task.mark_included(resolved)], [TRAINED_ON, OUTSIDE_TASK], ""
    )
    ranks = compute_triple_ranks(
        run.build_scorer(), protocol, resolved, np.flatnonzero(skip_reasons[has_ids] == ""), task
    )
    return RankedTriples(task, protocol, pa.concat_tables(label_tables), triples, skip_reasons, ranks)


def _is_trained_on(run: LoadedRun, triples: Triples) -> np.ndarray:
    """Return bool [triples]: whether each is a training triple of the run, or of a run that it was warm-started from.

    The edges from which new entities were embedded count as training triples.
    """
    graph, directory = run.graph, run.directory
    is_trained_on = isin_large_triples(triples, graph.triples("train"))
    if run.config.init_from or run.config.init_vectors or graph.directory != directory.graph_directory.absolute():
        is_trained_on |= isin_large_triples(
            triples, load_trained_triples(directory, graph.entity_labels, graph.relation_labels)
        )
    return is_trained_on


def rank_held_out_triples(
    run: LoadedRun, task_filter: EvaluationFilter, protocol: EvaluationProtocol | None
) -> pa.Table:
    """Return `RankedTriples.to_table` for the validation and test triples, with a leading column `split`."""
    task = run.resolve_task(task_filter)
    protocol = run.resolve_protocol(task, protocol)
    scorer = run.build_scorer()
    entities, relations = Vocabulary.for_entities(run.graph), Vocabulary.for_relations(run.graph)
    tables = []
    for split in HELD_OUT_SPLITS:
        triples = run.get_ranked_triples(split)
        is_in_task = task.mark_included(triples)
        ranks = compute_split_ranks(
            scorer, run.get_evaluation_graph(protocol), protocol, split, np.flatnonzero(is_in_task), task
        )
        labels = pa.table({"split": pa.repeat(split, triples.size), **get_triple_columns(entities, relations, triples)})
        ranked = RankedTriples(task, protocol, labels, triples, np.where(is_in_task, "", OUTSIDE_TASK), ranks)
        tables.append(ranked.to_table())
    return pa.concat_tables(tables)
