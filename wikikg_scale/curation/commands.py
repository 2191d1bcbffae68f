"""Run `discover` and `audit` on a loaded run, from relation labels to a result table."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import expit

from wikikg_scale.curation.audit import find_likely_errors, fit_error_detector, merge_splits
from wikikg_scale.curation.discovery import Discoverer
from wikikg_scale.curation.missing_link_prior import MissingLinkPrior
from wikikg_scale.curation.probability_fitting import load_probability_model
from wikikg_scale.curation.reasons import explain_discoveries, explain_errors
from wikikg_scale.errors import UserError, require
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.filter_index import load_filter_index
from wikikg_scale.graph.labels import get_triple_columns, to_label_array
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Triples
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.graph_features.reasons import FeatureContext
from wikikg_scale.graph_features.rules import mine_rules
from wikikg_scale.inference.explanation import Explainer
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.inference.prediction import score_triples
from wikikg_scale.inference.predictor import Predictor

log = logging.getLogger("wikikg_scale")


def discover_triples(
    run: LoadedRun, predictor: Predictor, k: int, relation_labels: Any, keep_known: bool, with_reasons: bool
) -> pa.Table:
    """List the `k` most probable missing triples within the run's task, on which the probability is fitted."""
    graph, task = run.graph, run.task
    pipeline = predictor.require_pipeline()
    require(
        run.source_run is run,
        "discover does not support new entities. Add their triples to the run with `update` first.",
    )
    relations = _resolve_relations(predictor, relation_labels, task)
    require(
        np.isin(relations, task.relation_ids).all(),
        f"This run is limited to {task.title}, so it has no probability for another relation.",
    )
    if not task.is_standard:
        log.info("Limited to %s.", task.title)
    model = load_probability_model(run, predictor.scorer)
    if model is None or len(relations := np.intersect1d(relations, model.featuriser.relation_ids)) == 0:
        raise UserError("The requested relations have too few held-out triples to fit a probability on. Use `predict`.")
    discoverer = Discoverer(model, MissingLinkPrior.load(graph, ("train",) if keep_known else SPLITS))
    directed_triples, logits = discoverer.find_likely_triples(relations, k)
    table = _build_table(predictor, directed_triples.to_triples(), "probability", logits, keep_known)
    if with_reasons:
        reasons = explain_discoveries(directed_triples, Explainer(graph, pipeline), predictor.scorer)
        table = table.append_column("reason", pa.array(reasons, pa.string()))
    return table


def audit_triples(run: LoadedRun, predictor: Predictor, k: int, relation_labels: Any, with_reasons: bool) -> pa.Table:
    """List the `k` triples of any split that are most likely to be wrong. The run's task does not restrict them."""
    pipeline = predictor.require_pipeline()
    relations = _resolve_relations(predictor, relation_labels, Task(run.graph))
    graph = merge_splits(run.graph)
    adjacency, search_budget = EdgeStore.from_graph(graph), pipeline.feature_context.budget
    context = FeatureContext(adjacency, mine_rules(adjacency, search_budget, predictor.scorer.world), search_budget)
    detector = fit_error_detector(graph, context, run.config.seed)
    directed_triples, logits = find_likely_errors(context, detector, load_filter_index(graph, ("train",)), relations, k)
    table = _build_table(predictor, directed_triples.to_triples(), "suspicion", logits, with_splits=True)
    if with_reasons:
        explainer = Explainer(graph, replace(pipeline, feature_context=context))
        reasons = explain_errors(
            directed_triples, explainer, predictor.scorer, MissingLinkPrior.load(graph, ("train",))
        )
        table = table.append_column("reason", pa.array(reasons, pa.string()))
    return table


def _resolve_relations(predictor: Predictor, labels: Any, task: Task) -> np.ndarray:
    """Return the sorted ids of `labels`, or by default of all the task's relations that occur in training."""
    if labels is None:
        return task.relation_ids[predictor.relations.is_trained[task.relation_ids]]
    return np.unique(predictor.relations.find_trained_ids(to_label_array(labels)))


def _build_table(
    predictor: Predictor, triples: Triples, probability_column: str, logits: np.ndarray, with_splits: bool
) -> pa.Table:
    has_score = predictor.entities.is_trained[triples.head] & predictor.entities.is_trained[triples.tail]
    return pa.table(
        {
            "rank": np.arange(triples.size) + 1,
            **get_triple_columns(predictor.entities, predictor.relations, triples),
            "score": pa.array(score_triples(predictor.scorer, triples), mask=~has_score),
            probability_column: expit(logits.astype(np.float64)),
            **({"known": predictor.known_triples.find_splits(triples)} if with_splits else {}),
        }
    )
