"""Diagnostics of the validation and test splits: leakage from training, duplicates and unseen ids."""

import numpy as np

from wikikg_scale.graph.triples import Triples, isin_hashed, isin_triples, mark_first_occurrences


def diagnose_holdout_splits(splits: dict[str, Triples], degree: np.ndarray) -> list[str]:
    """Return one message for each condition that affects at least one triple or entity, with its count.

    `degree` [entities] is each entity's training degree.
    """
    train = splits["train"]
    messages = []
    if unseen_count := np.count_nonzero(degree == 0):
        messages.append(f"entities in no training triple: {unseen_count:,}")
    is_trained_relation = np.zeros(max(int(part.relation.max(initial=0)) for part in splits.values()) + 1, bool)
    is_trained_relation[train.relation] = True
    linking = _select_linking_triples(train, Triples.concatenate(splits["valid"], splits["test"]), len(degree))
    for split in ("valid", "test"):
        holdout = splits[split]
        reverse = Triples(holdout.tail, holdout.relation, holdout.head)
        masks = {
            "also in training": isin_triples(holdout, linking),
            "whose reverse is in training": isin_triples(reverse, linking),
            "whose reverse is in training under any relation": isin_hashed(_pack_pairs(reverse), _pack_pairs(linking)),
            "with an entity unseen in training": (degree[holdout.head] == 0) | (degree[holdout.tail] == 0),
            "with a relation unseen in training": ~is_trained_relation[holdout.relation],
            "that repeat an earlier one (kept)": ~mark_first_occurrences(holdout),
        }
        if split == "test":
            masks["also in valid"] = isin_triples(holdout, splits["valid"])
        messages += [f"{split} triples {condition}: {mask.sum():,}" for condition, mask in masks.items() if mask.any()]
    return messages


def _pack_pairs(triples: Triples) -> np.ndarray:
    return triples.head.astype(np.int64) << 32 | triples.tail


def _select_linking_triples(train: Triples, holdout: Triples, num_entities: int) -> Triples:
    """Return the training triples that link the two entities of a `holdout` triple, in either direction."""
    is_in_holdout = np.zeros(num_entities, bool)
    is_in_holdout[holdout.head] = is_in_holdout[holdout.tail] = True
    train = train.take(np.flatnonzero(is_in_holdout[train.head] & is_in_holdout[train.tail]))
    both_directions = Triples.concatenate(holdout, Triples(holdout.tail, holdout.relation, holdout.head))
    return train.take(isin_hashed(_pack_pairs(train), _pack_pairs(both_directions)))
