"""The report's section on the reranker: its MRR gain for each relation, and its calibration."""

from typing import Any, NamedTuple

from wikikg_scale.reporting.runs import RunRecord


class RelationGain(NamedTuple):
    relation: dict[str, Any]  # the relation's entry in the breakdown, with the embedding model's MRR
    reranked_mrr: float


class RerankerSection(NamedTuple):
    run: RunRecord
    metrics: dict[str, Any]  # `with_evidence` in results.json
    split: str | None  # the split that `gains` is computed on
    gains: list[RelationGain]  # by descending query count


def build_reranker_section(run: RunRecord) -> RerankerSection | None:
    if not run.results or "with_evidence" not in run.results:
        return None
    split = next((name for name in ("test", "valid") if name in run.reranked_breakdowns), None)
    gains = []
    if split:
        groups = zip(run.breakdowns[split]["relation"], run.reranked_breakdowns[split]["relation"], strict=True)
        gains = [RelationGain(group, reranked["mrr"]) for group, reranked in groups]
        gains.sort(key=lambda gain: -gain.relation["queries"])
    return RerankerSection(run, run.results["with_evidence"], split, gains)
