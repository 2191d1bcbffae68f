"""Fit a run's reranker, and evaluate its held-out splits with it."""

import logging
import time
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from wikikg_scale.evaluation.breakdown import serialise_breakdowns
from wikikg_scale.graph.filter_index import load_filter_index
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.graph_features.reasons import FeatureContext
from wikikg_scale.graph_features.rules import mine_rules
from wikikg_scale.graph_features.search_budget import SearchBudget
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.inference.split_evaluation import SplitEvaluation, SplitRanks
from wikikg_scale.machine.timing import PhaseTimer
from wikikg_scale.reranking.calibration import ReliabilityHistogram
from wikikg_scale.reranking.candidates import ShortlistSizes
from wikikg_scale.reranking.cross_validation import CrossValidator, FitResult, FittingData
from wikikg_scale.reranking.evaluator import RerankedChunk, RerankerEvaluator
from wikikg_scale.reranking.held_out import HeldOutRetriever
from wikikg_scale.reranking.pipeline import RerankingPipeline
from wikikg_scale.reranking.scope import RelationScope
from wikikg_scale.reranking.serialization import serialize_pipeline
from wikikg_scale.reranking.storage import write_reranker
from wikikg_scale.retrieval.scorer import Scorer

log = logging.getLogger("wikikg_scale")

SCAN_BUDGET = 10**12
"""The maximum queries * entities * embedding_dim of a full scan that the run's evaluation does not need anyway."""
MIN_SCANNED_TRIPLES = 500


class RerankedRanks(NamedTuple):
    """The outcome of one pass over the held-out splits."""

    embedding: SplitRanks
    reranked: SplitRanks
    test_reliability: ReliabilityHistogram


def fit_and_evaluate_reranker(
    run: LoadedRun, embedding_parameter_count: int, timer: PhaseTimer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fit and store the reranker. Return the evaluation keys of `results.json`, and the content of `breakdown.json`.

    Every rank calls it.
    """
    start_time = time.perf_counter()
    scorer = run.build_scorer()
    data = _select_fitting_data(run)
    split, adjective = ("train", "holdout") if run.config.evidence.hold_back else ("valid", "validation")
    log.info("Fitting the reranker on %s %s triples.", f"{len(data.rows):,}", adjective)
    pipeline, gain, scan_results = _fit_pipeline(run, scorer, data, timer)
    fit_seconds = time.perf_counter() - start_time
    if pipeline.is_identity and scorer.world.is_rank_zero:
        log.warning(
            "Reranking does not improve the MRR of those triples, so predictions keep the embedding model's order."
        )

    evaluation = SplitEvaluation(run)
    evaluator = _build_evaluator(evaluation, pipeline, scorer, scan_results if split == "valid" else None)
    ranks = _rank_splits(evaluation, evaluator)
    timer.end_phase("evaluation")
    if evaluation.protocol == "ogb" and "test" in evaluation.rows:
        rows = evaluation.rows["test"]  # a probability is relative to all entities, so checking it needs a full scan
        sample = rows[:: len(rows) // _get_max_scanned_triples(run) + 1]
        ranks = ranks._replace(test_reliability=evaluator.measure_test_reliability(sample))
        timer.end_phase("calibration_check")

    parameter_counts = {
        "networks": sum(reranker.parameter_count for reranker in pipeline.rerankers),
        "rules": len(pipeline.feature_context.rules.entries),
    }
    results = _build_results(evaluation, pipeline, ranks)
    results["with_evidence"] |= {
        "parameters": embedding_parameter_count + sum(parameter_counts.values()),
        "own_parameters": parameter_counts,
        "fitted_on": {
            "split": split,
            "triples": len(data.rows),
            "gain": gain.mean,
            "standard_error": gain.standard_error,
        },
        "fit_seconds": fit_seconds,
        "stage": scorer.world.run_on_rank_zero(lambda: _store_pipeline(run, pipeline)),
    }
    breakdown = serialise_breakdowns(evaluation.compute_breakdowns(ranks.embedding))
    return results, breakdown | {"with_evidence": evaluation.compute_breakdowns(ranks.reranked)}


def evaluate_with_reranker(evaluation: SplitEvaluation, pipeline: RerankingPipeline) -> dict[str, Any]:
    """Return the embedding model's results, and those of `pipeline` under `with_evidence`. Every rank calls it."""
    evaluator = _build_evaluator(evaluation, pipeline, evaluation.run.build_scorer())
    return _build_results(evaluation, pipeline, _rank_splits(evaluation, evaluator))


def _select_fitting_data(run: LoadedRun) -> FittingData:
    config, graph = run.config, run.graph
    triples, rows = run.sample_fitting_triples(config.evidence.triples)
    filter_index = load_filter_index(graph, ("train",) if config.evidence.hold_back else ("train", "valid"))
    if config.evidence.hold_back or config.evaluation.protocol == "ogb":
        return FittingData(triples, rows, _get_max_scanned_triples(run), filter_index, None)
    # Filtered evaluation must scan these triples anyway, and reuses the result.
    return FittingData(triples, rows, len(rows), filter_index, load_filter_index(graph, SPLITS))


def _get_max_scanned_triples(run: LoadedRun) -> int:
    return max(SCAN_BUDGET // (2 * run.graph.num_entities * run.config.model.width), MIN_SCANNED_TRIPLES)


def _fit_pipeline(run: LoadedRun, scorer: Scorer, data: FittingData, timer: PhaseTimer) -> FitResult:
    config, world = run.config.evidence, scorer.world
    search_budget = SearchBudget.from_limits(config.hops, config.paths)
    adjacency = world.run_on_every_rank(lambda: EdgeStore.from_graph(run.training_graph))
    timer.end_phase("indexing")
    rules = mine_rules(adjacency, search_budget, world)
    timer.end_phase("rule_mining")
    context = FeatureContext(adjacency, rules, search_budget)
    scope = RelationScope.from_fitting_set(run.task, data.triples.take(data.rows))
    pipeline = RerankingPipeline(context, run.graph.degree, ShortlistSizes.from_config(config), scope, config.reranker)
    retriever = HeldOutRetriever(pipeline, scorer, run.task)
    result = CrossValidator(retriever, data, config, run.config.evaluation.protocol, run.config.seed).fit()
    timer.end_phase("reranker_fitting")
    # After fitting, compute features on the full training graph, including the holdout triples.
    full_context = FeatureContext(
        world.run_on_every_rank(lambda: EdgeStore.from_graph(run.graph)), rules, search_budget
    )
    timer.end_phase("indexing")
    return result._replace(pipeline=replace(result.pipeline, feature_context=full_context))


def _store_pipeline(run: LoadedRun, pipeline: RerankingPipeline) -> str:
    description, tables = serialize_pipeline(pipeline)
    description["settings"] = asdict(run.config.evidence)
    return write_reranker(run.directory.reranker_directory, run.weights_checksum, description, tables)


def _build_evaluator(
    evaluation: SplitEvaluation,
    pipeline: RerankingPipeline,
    scorer: Scorer,
    cached_validation: RerankedChunk | None = None,
) -> RerankerEvaluator:
    run = evaluation.run
    valid = run.source_run.graph.triples("valid")
    fitted_triples = valid.take(slice(0 if run.config.evidence.hold_back else None))
    retriever = HeldOutRetriever(pipeline.to_device(scorer.world.device), scorer, evaluation.task)
    return RerankerEvaluator(retriever, evaluation.graph, fitted_triples, cached_validation)


def _rank_splits(evaluation: SplitEvaluation, evaluator: RerankerEvaluator) -> RerankedRanks:
    results = {
        split: evaluator.evaluate_split(evaluation.protocol, split, rows) for split, rows in evaluation.rows.items()
    }
    return RerankedRanks(
        {split: result.embedding_ranks for split, result in results.items()},
        {split: result.reranked_ranks for split, result in results.items()},
        results["test"].reliability if "test" in results else ReliabilityHistogram.make_empty(),
    )


def _build_results(evaluation: SplitEvaluation, pipeline: RerankingPipeline, ranks: RerankedRanks) -> dict[str, Any]:
    summary = {"helps": not pipeline.is_identity, "calibration": ranks.test_reliability.to_records()}
    with_reranker = evaluation.compute_metrics(ranks.reranked) | summary
    return evaluation.build_results(ranks.embedding) | {"with_evidence": with_reranker}
