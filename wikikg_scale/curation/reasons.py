"""One-line reasons for the rows of `discover` and `audit`."""

import numpy as np

from wikikg_scale.curation.missing_link_prior import MissingLinkPrior
from wikikg_scale.curation.ranking import DirectedTriples
from wikikg_scale.graph.triples import Side, get_directed_relation, get_relation_id, get_side
from wikikg_scale.graph_features.proposals import propose_candidates
from wikikg_scale.inference.explanation import Explainer
from wikikg_scale.inference.prediction import score_triples
from wikikg_scale.machine.progress import report_progress
from wikikg_scale.retrieval.scorer import Scorer

NO_SUPPORT = "no path and no similar entity supports it"
ScoredTriple = tuple[int, int, int, float]
"""The head, relation, tail and score."""


def explain_discoveries(triples: DirectedTriples, explainer: Explainer, scorer: Scorer) -> list[str]:
    """Return each triple's top reason, with the training triples that it cites."""
    reasons = []
    with report_progress(len(triples.targets), "reasons") as advance:
        for triple in _attach_scores(triples, scorer):
            reasons.append(_format_top_reason(explainer, triple) or NO_SUPPORT)
            advance(1)
    return reasons


def explain_errors(
    triples: DirectedTriples, explainer: Explainer, scorer: Scorer, prior: MissingLinkPrior
) -> list[str]:
    """Return, for each triple, any conflicting triple, its top reason, and a proposed correction."""
    context = explainer.pipeline.feature_context
    proposed_ids = propose_candidates(context, triples.query_entities, triples.directed_relations, 1).ids[:, 0]
    has_correction = (proposed_ids >= 0) & (proposed_ids != triples.targets)
    corrections = iter(_attach_scores(triples._replace(targets=proposed_ids).take(has_correction), scorer))
    reasons = []
    with report_progress(len(triples.targets), "reasons") as advance:
        for row, triple in enumerate(_attach_scores(triples, scorer)):
            support = _format_top_reason(explainer, triple)
            clauses = _describe_conflicts(explainer, prior, triple)
            clauses.append(f"at best, {support}" if support else NO_SUPPORT)
            if has_correction[row] and (reason := _format_top_reason(explainer, correction := next(corrections))):
                clauses.append(f"the graph suggests {_format_triple(explainer, *correction[:3])}, as {reason}")
            reasons.append("; ".join(clauses))
            advance(1)
    return reasons


def _attach_scores(directed_triples: DirectedTriples, scorer: Scorer) -> list[ScoredTriple]:
    triples = directed_triples.to_triples()
    scores = score_triples(scorer, triples)
    return list(zip(*(column.tolist() for column in (*triples, scores)), strict=True))


def _format_top_reason(explainer: Explainer, triple: ScoredTriple) -> str | None:
    for reason in explainer.find_reasons(*triple, k=1):
        citations = (_format_edge(explainer, *edge) for edge in reason.cited_edges)
        return f"{reason.text} (see {', '.join(citations)})"
    return None


def _describe_conflicts(explainer: Explainer, prior: MissingLinkPrior, triple: ScoredTriple) -> list[str]:
    """Name another target of the head or of the tail, in each direction in which the relation is functional."""
    head, relation, tail, _ = triple
    index = prior.filter_index
    conflicts = []
    for side, role, query_entity, target in ((Side.TAIL, "tails", head, tail), (Side.HEAD, "heads", tail, head)):
        direction = get_directed_relation(relation, side)
        [begin], [end] = index.get_spans(np.array([direction]), np.array([query_entity]))
        if end - begin > 1 and prior.is_functional(direction):
            other_target = next(int(entity) for entity in index.targets[begin:end] if entity != target)
            conflict = _format_edge(explainer, query_entity, direction, other_target)
            conflicts.append(f"the relation seldom has two {role}, and the graph has {conflict}")
    return conflicts


def _format_edge(explainer: Explainer, entity: int, direction: int, neighbour: int) -> str:
    head, tail = (entity, neighbour) if get_side(direction) == Side.TAIL else (neighbour, entity)
    return _format_triple(explainer, head, get_relation_id(direction), tail)


def _format_triple(explainer: Explainer, head: int, relation: int, tail: int) -> str:
    entities = explainer.entities
    return (
        f"{entities.format_label(head)} -[{explainer.relations.format_label(relation)}]-> {entities.format_label(tail)}"
    )
