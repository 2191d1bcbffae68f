"""Build an in-memory graph from loaded triples: remove duplicates, and create the splits."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.columns.names import is_triple_header
from wikikg_scale.data.config import PrepareConfig, normalise_label_list
from wikikg_scale.data.inverse_triples import InverseGroups, find_inverse_groups
from wikikg_scale.data.splitting import mask_relations, resolve_split_sizes, split_at_random, split_by_time
from wikikg_scale.data.table_loader import LoadedTriples
from wikikg_scale.errors import require
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Triples, mark_first_occurrences
from wikikg_scale.graph.writing import InMemoryGraph


def build_graph(loaded: LoadedTriples, config: PrepareConfig, keep_duplicates: bool = False) -> InMemoryGraph:
    """Build a graph from `loaded`. If it has only a `train` split, hold out validation and test triples from it."""
    diagnostics = [
        *loaded.diagnostics,
        *_describe_similar_labels(loaded.entities, "entities"),
        *_describe_similar_labels(loaded.relations, "relations"),
    ]
    offsets = np.cumsum([0, *(loaded.split_sizes.get(split, 0) for split in SPLITS)])
    splits = {split: loaded.triples.take(slice(*offsets[i : i + 2])) for i, split in enumerate(SPLITS)}
    is_split = set(loaded.split_sizes) != {"train"}
    if is_split:
        require_no_split_settings(config)
    if loaded.times is not None:
        splits["train"] = splits["train"].take(_argsort_times(loaded.times, config.seed))
    if not keep_duplicates:
        splits["train"] = _drop_duplicates(splits["train"], diagnostics)
    graph = InMemoryGraph(loaded.entities, loaded.relations, splits, diagnostics, names=loaded.display_names)
    if config.custom_reader_settings or (loaded.layout.header and not is_triple_header(loaded.layout.header)):
        graph = replace(graph, source_layout=loaded.layout._replace(settings=config.custom_reader_settings))
    return graph if is_split or config.train_on_all else _split_graph(graph, config)


def merge_splits(graph: InMemoryGraph) -> InMemoryGraph:
    """Return `graph` with all its triples in the training split."""
    diagnostics = [*graph.diagnostics, "every triple is in training; none is held out"]
    train = _drop_duplicates(Triples.concatenate(*(graph.splits[split] for split in SPLITS)), diagnostics)
    splits = {"train": train, "valid": train.take(slice(0)), "test": train.take(slice(0))}
    return replace(graph, splits=splits, diagnostics=diagnostics, negatives=None, split_method="none")


def require_no_split_settings(config: PrepareConfig) -> None:
    """Raise a UserError if `config` has split settings. Call this for a source with predefined splits."""
    require(
        not config.has_split_settings,
        "This graph comes with its own splits, so prepare.time, hold_out, valid_size and test_size do not apply. "
        "Remove them, or pass all its triples as one file to split it again. To evaluate only some relations, pass "
        "--evaluation.relations.",
    )


def _describe_similar_labels(labels: pa.Array, vocabulary_name: str) -> list[str]:
    """Return a diagnostic if some of `labels` differ only in case or Unicode normalisation."""
    normalised = labels
    if not pc.all(pc.string_is_ascii(labels)).as_py():
        normalised = pc.replace_substring(pc.utf8_normalize(labels, "NFKC"), "\N{RIGHT SINGLE QUOTATION MARK}", "'")
    folded = pc.utf8_upper(normalised)
    if folded.equals(labels) or pc.utf8_lower(normalised).equals(labels):
        return []
    ids = folded.dictionary_encode().indices.to_numpy()
    group_sizes = np.bincount(ids)[ids]
    if group_sizes.max() == 1:
        return []
    first, second = labels.filter(pa.array(ids == ids[group_sizes.argmax()]))[:2].to_pylist()
    return [
        f"distinct {vocabulary_name} whose labels differ only in case or Unicode form, such as {first!r} and "
        f"{second!r}: {np.count_nonzero(group_sizes > 1):,}"
    ]


def _drop_duplicates(triples: Triples, diagnostics: list[str]) -> Triples:
    is_first = mark_first_occurrences(triples)
    if is_first.all():
        return triples
    diagnostics.append(f"duplicate triples dropped: {np.count_nonzero(~is_first):,}")
    return triples.take(is_first)


def _argsort_times(times: pa.ChunkedArray, seed: int) -> np.ndarray:
    """Return the row indices, oldest first. Ties are shuffled, because files are often sorted by relation or head."""
    permutation = np.random.default_rng(seed).permutation(len(times))
    return permutation[pc.sort_indices(times.combine_chunks().take(permutation)).to_numpy()]


def _split_graph(graph: InMemoryGraph, config: PrepareConfig) -> InMemoryGraph:
    """Hold out validation and test triples from the training split of `graph`, by time or at random."""
    triples = graph.splits["train"]
    diagnostics = list(graph.diagnostics)
    held_out_relations = normalise_label_list(config.hold_out)
    mask = mask_relations(triples, graph.relations, held_out_relations)
    valid_size, test_size = resolve_split_sizes(int(mask.sum()), config)
    if config.time is not None:
        diagnostics.append("split by time: test has the newest triples, and valid the next newest")
        return replace(
            graph, splits=split_by_time(triples, valid_size, test_size), diagnostics=diagnostics, split_method="time"
        )
    inverses = find_inverse_groups(triples)
    splits = split_at_random(triples, valid_size, test_size, config.seed, inverses=inverses, sampling_mask=mask)
    diagnostics.append(f"split at random with seed {config.seed}; every held-out entity is also in training")
    if held_out_relations:
        diagnostics.append(f"valid and test are sampled only from {', '.join(map(repr, held_out_relations))}")
    diagnostics += _describe_inverse_relations(inverses, graph.relations)
    held_out_count = mask.sum() - mask_relations(splits["train"], graph.relations, held_out_relations).sum()
    if held_out_count < valid_size + test_size:
        diagnostics.append(f"only {held_out_count:,} triples can be held out, instead of {valid_size + test_size:,}")
    return replace(
        graph, splits=splits, diagnostics=diagnostics, split_method="random", holdout_relations=held_out_relations
    )


def _describe_inverse_relations(inverses: InverseGroups, relation_labels: pa.Array) -> list[str]:
    if len(inverses.relation_pairs) == 0:
        return []
    relation_ids = np.unique(inverses.relation_pairs[:, 0])
    examples = ", ".join(map(repr, relation_labels.take(relation_ids[:3]).to_pylist()))
    return [
        f"symmetric or inverse relations, whose triples stay in the same split as their inverses, such as "
        f"{examples}: {len(relation_ids):,}"
    ]
