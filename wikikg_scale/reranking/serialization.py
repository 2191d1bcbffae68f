"""Convert a fitted pipeline to and from its stored description and tables. Every stored key is spelt out here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.graph_features.reasons import FeatureContext
from wikikg_scale.graph_features.rules import RULE_DTYPE, RuleTable
from wikikg_scale.graph_features.search_budget import SearchBudget
from wikikg_scale.reranking.calibration import Calibration
from wikikg_scale.reranking.candidates import ShortlistSizes
from wikikg_scale.reranking.pipeline import RerankingPipeline
from wikikg_scale.reranking.registry import find_reranker
from wikikg_scale.reranking.scope import RelationScope
from wikikg_scale.reranking.storage import StoredReranker, Tables

# The stored keys of these tuples and records, in the order of their fields.
SEARCH_BUDGET_KEYS = "hops", "paths", "back_hops", "back_paths", "traits", "peers", "answers", "examples"
SHORTLIST_SIZE_KEYS = "best", "proposed", "best_of_listed"
CALIBRATION_KEYS = "offset", "slopes"
RULE_KEYS = "key", "hits", "tries"
SCOPE_KEYS = "fitted", "missed"


def serialize_pipeline(pipeline: RerankingPipeline) -> tuple[dict[str, Any], Tables]:
    """Return the JSON description and the Arrow tables. The table `networks` has one row per fold."""
    context = pipeline.feature_context
    description = {
        "reranker": pipeline.reranker_name,
        "folds": len(pipeline.rerankers),
        "effort": dict(zip(SEARCH_BUDGET_KEYS, context.budget, strict=True)),
        "lengths": dict(zip(SHORTLIST_SIZE_KEYS, pipeline.sizes, strict=True)),
        "calibration": dict(zip(CALIBRATION_KEYS, pipeline.calibration, strict=True)),
        "scope": dict(zip(SCOPE_KEYS, pipeline.scope, strict=True)),
    }
    rules = {key: context.rules.entries[field] for key, field in zip(RULE_KEYS, RULE_DTYPE.names or (), strict=True)}
    states = [reranker.to_arrays() for reranker in pipeline.rerankers]
    networks = {name: np.stack([state[name] for state in states]) for name in states[0]}
    return description, {"rules": rules} | ({"networks": networks} if networks else {})


def deserialize_pipeline(
    stored: StoredReranker, graph: Graph, derive_scope: Callable[[int], RelationScope]
) -> RerankingPipeline:
    """Build the pipeline over `graph`, which may have more entities and training triples than it was fitted with.

    Args:
        derive_scope: Maps `evidence.triples` to the reranker's scope, which version 1 does not store.
    """
    description, tables = stored.description, stored.tables
    directed_relation_count = 2 * graph.num_relations
    rules = RuleTable.from_records(
        RuleTable.make_records(*(tables["rules"][key] for key in RULE_KEYS)), directed_relation_count
    )
    search_budget = SearchBudget(*(description["effort"][key] for key in SEARCH_BUDGET_KEYS))
    reranker_class = find_reranker(description["reranker"])
    networks = tables.get("networks", {})
    states = [{name: column[fold] for name, column in networks.items()} for fold in range(description["folds"])]
    if "scope" in description:
        scope = RelationScope(*(description["scope"][key] for key in SCOPE_KEYS))
    else:
        scope = derive_scope(description["settings"]["triples"])
    return RerankingPipeline(
        feature_context=FeatureContext(EdgeStore.from_graph(graph), rules, search_budget),
        degrees=graph.degree,
        sizes=ShortlistSizes(*(description["lengths"][key] for key in SHORTLIST_SIZE_KEYS)),
        scope=scope,
        reranker_name=description["reranker"],
        rerankers=[reranker_class.from_arrays(state, directed_relation_count) for state in states],
        calibration=Calibration(*(description["calibration"][key] for key in CALIBRATION_KEYS)),
    )
