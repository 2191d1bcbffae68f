"""Limits on the graph search for one query and one candidate."""

from typing import NamedTuple


class SearchBudget(NamedTuple):
    """Feature values depend on these limits, so a reranker must be applied with the budget it was fitted with."""

    max_hops: int  # the length of a complete path
    max_paths: int  # paths in the query entity's tree
    max_candidate_hops: int  # the depth of a candidate's tree
    max_candidate_paths: int  # paths in a candidate's tree
    max_edges: int  # edges sampled from one entity
    max_peers: int  # peers sampled over all the query entity's edges
    max_targets: int  # known targets sampled for one query
    max_rule_examples: int  # queries from which the rules of one edge type are mined

    @staticmethod
    def from_limits(max_hops: int, max_paths: int) -> "SearchBudget":
        """Derive all the limits from the settings `evidence.hops` and `evidence.paths`."""
        return SearchBudget(
            max_hops=max_hops,
            max_paths=max_paths,
            max_candidate_hops=(max_hops + 1) // 2,
            max_candidate_paths=max(max_paths // 32, 16),
            max_edges=64,
            max_peers=max(max_paths // 2, 256),
            max_targets=max(max_paths // 16, 32),
            max_rule_examples=256,
        )
