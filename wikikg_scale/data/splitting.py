"""Split a graph into training, validation and test triples, at random or by time."""

import numpy as np
import pyarrow as pa

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.inverse_triples import InverseGroups, find_inverse_groups
from wikikg_scale.errors import require
from wikikg_scale.graph.labels import Vocabulary, to_label_array
from wikikg_scale.graph.triples import Triples, compute_degrees

MAX_DEFAULT_SPLIT_SIZE = 5_000


def resolve_split_sizes(triple_count: int, config: PrepareConfig) -> tuple[int, int]:
    """Return the sizes of the validation and test splits for a graph of `triple_count` triples."""
    default = min(MAX_DEFAULT_SPLIT_SIZE, triple_count // 10)
    valid_size, test_size = (default if size is None else size for size in (config.valid_size, config.test_size))
    require(
        valid_size + test_size < triple_count,
        f"prepare.valid_size ({valid_size:,}) and test_size ({test_size:,}) leave none of the {triple_count:,} "
        "triples for training. Lower them.",
    )
    return valid_size, test_size


def mask_relations(triples: Triples, relation_labels: pa.Array, held_out_relations: list[str] | None) -> np.ndarray:
    """Return a bool [triples] mask of the triples whose relation is in `held_out_relations`; all true if it is None."""
    if held_out_relations is None:
        return np.ones(triples.size, bool)
    vocabulary = Vocabulary("relation", relation_labels, None, np.ones(len(relation_labels), bool))
    return np.isin(
        triples.relation, vocabulary.find_ids(to_label_array(held_out_relations), lambda _: "prepare.hold_out")
    )


def split_at_random(
    triples: Triples,
    valid_size: int,
    test_size: int,
    seed: int,
    allowed_mask: np.ndarray | None = None,
    inverses: InverseGroups | None = None,
    sampling_mask: np.ndarray | None = None,
) -> dict[str, Triples]:
    """Hold out random triples, such that every entity and relation still occurs in training.

    A triple and its inverse triples are assigned to the same split. If the graph is too sparse for the requested
    sizes, both held-out splits shrink in proportion.

    Args:
        triples: The graph, without duplicates.
        allowed_mask: bool [triples], the triples that may be held out. A triple whose inverse is not allowed stays
            in training; to hold out both, pass `inverses.expand_mask(allowed_mask)`.
        inverses: The inverse groups of `triples`, if they are already computed.
        sampling_mask: bool [triples], the triples that are sampled and counted towards the sizes. Their inverses
            are held out with them but not counted.
    """
    inverses = inverses or find_inverse_groups(triples)
    if sampling_mask is not None and not sampling_mask.all():
        allowed_mask = inverses.expand_mask(sampling_mask) & (True if allowed_mask is None else allowed_mask)
    rows, groups = _sample_groups(triples, 4 * (valid_size + test_size), seed, allowed_mask, inverses)
    group_sizes = np.bincount(groups if sampling_mask is None else groups[sampling_mask[rows]])
    available = min(int(group_sizes.sum()), valid_size + test_size)
    in_valid = _select_groups(group_sizes, available * valid_size // max(valid_size + test_size, 1))
    in_test = _select_groups(
        np.where(in_valid, 0, group_sizes), min(test_size, available - group_sizes[in_valid].sum())
    )
    return _split_by_rows(triples, rows[in_valid[groups]], rows[in_test[groups]])


def split_by_time(triples: Triples, valid_size: int, test_size: int) -> dict[str, Triples]:
    """Hold out the last rows of `triples`, which are sorted oldest first. The test split gets the newest."""
    newest = np.arange(triples.size - valid_size - test_size, triples.size)
    return _split_by_rows(triples, newest[:valid_size], newest[valid_size:])


def _sample_groups(
    triples: Triples, max_groups: int, seed: int, allowed: np.ndarray | None, inverses: InverseGroups
) -> tuple[np.ndarray, np.ndarray]:
    """Sample inverse groups that can all be held out together without removing an entity or relation from training.

    Returns:
        The row indices of the sampled triples, and for each row the index of its group in sampling order.
    """
    degree = compute_degrees(triples, int(max(triples.head.max(), triples.tail.max())) + 1)
    relation_counts = np.bincount(triples.relation)
    recurs = degree > 1
    excluded = ~(recurs[triples.head] & recurs[triples.tail] & (relation_counts > 1)[triples.relation])
    if allowed is not None:
        excluded |= ~allowed
    is_representative = inverses.representative == np.arange(triples.size)
    eligible = np.flatnonzero(is_representative & ~inverses.expand_mask(excluded))
    representatives = np.random.default_rng(seed).choice(eligible, min(len(eligible), max_groups), replace=False)

    group_index = np.full(triples.size, -1, np.int32)
    group_index[representatives] = np.arange(len(representatives))
    group_index = group_index[inverses.representative]
    rows = np.flatnonzero(group_index >= 0)
    rows = rows[np.argsort(group_index[rows], kind="stable")]
    sampled = triples.take(rows)
    must_train = _mask_last_occurrences(np.stack([sampled.head, sampled.tail], 1), degree)
    must_train |= _mask_last_occurrences(sampled.relation[:, None], relation_counts)
    rows = rows[~np.isin(group_index[rows], group_index[rows[must_train]])]
    return rows, group_index[rows]


def _mask_last_occurrences(ids: np.ndarray, total_counts: np.ndarray) -> np.ndarray:
    """Return a bool [sampled] mask of the last sampled triple of each id that occurs only in sampled triples.

    Args:
        ids: int [sampled, k], the entity or relation ids of each sampled triple.
        total_counts: int [ids], the number of occurrences of each id in the whole graph.
    """
    unique, index_from_end, sampled_counts = np.unique(ids.ravel()[::-1], return_index=True, return_counts=True)
    mask = np.zeros(len(ids), bool)
    mask[(ids.size - 1 - index_from_end[sampled_counts == total_counts[unique]]) // ids.shape[1]] = True
    return mask


def _select_groups(group_sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Return a bool [groups] mask of the leading groups that fit in `capacity` triples, topped up with singletons."""
    selected = (group_sizes > 0) & (np.cumsum(group_sizes) <= capacity)
    remaining = capacity - group_sizes[selected].sum()
    selected[np.flatnonzero(~selected & (group_sizes == 1))[:remaining]] = True
    return selected


def _split_by_rows(triples: Triples, valid_rows: np.ndarray, test_rows: np.ndarray) -> dict[str, Triples]:
    in_train = np.ones(triples.size, bool)
    in_train[valid_rows] = False
    in_train[test_rows] = False
    return {"train": triples.take(in_train), "valid": triples.take(valid_rows), "test": triples.take(test_rows)}
