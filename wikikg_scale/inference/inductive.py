"""Embed new entities from their edges with a trained attention encoder, without further training."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from wikikg_scale.config.model import get_encoder_config
from wikikg_scale.config.settings import Settings
from wikikg_scale.data.embedding_files import EmbeddingFile, merge_features
from wikikg_scale.data.table_loader import read_triples
from wikikg_scale.distributed.world import World
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.encoders.encoder import ExtendedGraph
from wikikg_scale.errors import require
from wikikg_scale.graph.entity_features import EntityFeatures
from wikikg_scale.graph.labels import Vocabulary, encode_triple_table, extend_labels
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Triples, isin_triples, mark_first_occurrences
from wikikg_scale.graph.writing import InMemoryGraph, store_graph_variant
from wikikg_scale.inference.loaded_run import InductiveRun, LoadedRun
from wikikg_scale.model_builder import build_context, build_table_optimiser
from wikikg_scale.runs.leakage_guard import HELD_OUT_SPLITS, load_trained_triples
from wikikg_scale.runs.reader_settings import resolve_reader_config
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.step_counter import StepCounter

log = logging.getLogger("wikikg_scale")


def embed_new_entities(
    run: LoadedRun, triples: Any, held_out: Mapping[str, Any], alone: bool, given: Settings
) -> InductiveRun:
    """Embed the entities with no training triple from `triples` and `prepare.features`. Others are unchanged.

    Args:
        held_out: Maps `valid` and `test` to triples that are ranked instead of the run's.
        alone: Keep only the entities in `triples` and `held_out`.
        given: The explicit settings `prepare.*`.
    """
    graph = run.graph
    features_path = given.get("prepare.features")
    require(triples is not None or features_path, "Give new triples, or new entities' features.")
    require(not isinstance(run, InductiveRun), "Give all the new triples at once, to the model as it was loaded.")
    sources = {split: source for split, source in {"train": triples, **held_out}.items() if source is not None}
    tables = {
        split: read_triples(
            source, resolve_reader_config(run.config, graph, source, given, "triples"), graph.entity_labels
        )
        for split, source in sources.items()
    }
    feature_file = EmbeddingFile.read_extra_features(features_path, graph) if features_path else None
    labels, new_splits = _assign_ids(tables, graph, feature_file)
    keeps_own_splits = not (held_out or alone)
    splits, ranked_counts = _select_splits(run, labels, new_splits, keeps_own_splits)
    require(splits["train"].size or (feature_file and not alone), "There are no new triples.")

    edges = _append_new_edges(graph.triples("train"), splits["train"])
    features = _extend_features(graph, feature_file, labels) if feature_file else graph.features
    embeddings = _encode(run, ExtendedGraph(edges, len(labels), features))
    id_map = np.arange(len(labels), dtype=np.int32)
    if alone:
        kept_ids = np.unique(np.concatenate([ids for split in splits.values() for ids in (split.head, split.tail)]))
        id_map.fill(-1)
        id_map[kept_ids] = np.arange(len(kept_ids))
        splits = {
            name: Triples(id_map[heads], relations, id_map[tails]) for name, (heads, relations, tails) in splits.items()
        }
        labels = labels.take(kept_ids)
        embeddings = embeddings[torch.from_numpy(kept_ids).to(embeddings.device)]
    else:
        splits["train"] = edges
        splits |= {
            split: Triples.concatenate(splits[split], graph.triples(split)) for split in HELD_OUT_SPLITS if held_out
        }
    contents = InMemoryGraph(
        labels, graph.relation_labels, splits, features=features and partial(features.iterate_remapped, id_map)
    )
    extended_graph = store_graph_variant(graph, contents, f"{graph.name} with new triples")
    return InductiveRun.from_run(run, extended_graph, embeddings, ranked_counts, graph if keeps_own_splits else None)


def _assign_ids(
    tables: dict[str, pa.Table], graph: Graph, feature_file: EmbeddingFile | None
) -> tuple[pa.Array, dict[str, Triples]]:
    """Return the graph's entity labels followed by the new ones, and each table as ids."""
    columns = [table[role] for table in tables.values() for role in ("head", "tail")]
    labels = extend_labels(graph.entity_labels, columns + ([feature_file.labels] if feature_file else []))
    relations = Vocabulary.for_relations(graph)
    for table in tables.values():
        relations.find_trained_ids(table["relation"].combine_chunks(), lambda row: f"New triple {row + 1}")
    return labels, {split: encode_triple_table(table, labels, graph.relation_labels) for split, table in tables.items()}


def _select_splits(
    run: LoadedRun, labels: pa.Array, new_splits: dict[str, Triples], keeps_own_splits: bool
) -> tuple[dict[str, Triples], dict[str, int]]:
    """Return the new edges and the held-out splits, and the number of leading triples to rank in each of those."""
    splits = dict.fromkeys(SPLITS, run.graph.triples("train").take(slice(0))) | new_splits
    if keeps_own_splits:
        splits |= {split: run.graph.triples(split) for split in HELD_OUT_SPLITS}
    splits["train"] = _drop_held_out_edges(splits)
    ranked_counts = {split: splits[split].size for split in HELD_OUT_SPLITS}
    if new_held_out := [split for split in HELD_OUT_SPLITS if split in new_splits]:
        trained_triples = load_trained_triples(run.directory, labels, run.graph.relation_labels)
        for split in new_held_out:
            splits[split], ranked_counts[split] = _move_trained_last(splits[split], trained_triples, split)
    return splits, ranked_counts


def _drop_held_out_edges(splits: dict[str, Triples]) -> Triples:
    """Return the new training triples that are in neither held-out split."""
    is_held_out = isin_triples(splits["train"], Triples.concatenate(splits["valid"], splits["test"]))
    if is_held_out.any():
        require(not is_held_out.all(), "Every new triple is a validation or test triple, so none can be an edge.")
        log.warning("New triples excluded from the edges because they are held out: %s", f"{is_held_out.sum():,}")
    return splits["train"].take(~is_held_out)


def _move_trained_last(triples: Triples, trained_triples: Triples, split: str) -> tuple[Triples, int]:
    """Return `triples` with those that the run was trained on at the end, and the number of the others."""
    is_trained = isin_triples(triples, trained_triples)
    if is_trained.any():
        require(not is_trained.all(), f"The run was trained on every new {split} triple, so none can be ranked.")
        log.warning("New %s triples not ranked because the run was trained on them: %s", split, f"{is_trained.sum():,}")
    return triples.take(np.argsort(is_trained, kind="stable")), int(np.count_nonzero(~is_trained))


def _append_new_edges(train: Triples, new_edges: Triples) -> Triples:
    """Return all of `train`, followed by the distinct `new_edges` that it lacks."""
    edges = Triples.concatenate(train, new_edges)
    return edges.take(mark_first_occurrences(edges) | (np.arange(edges.size) < train.size))


def _extend_features(graph: Graph, feature_file: EmbeddingFile, labels: pa.Array) -> EntityFeatures:
    """Add the file's features. An entity of the training split keeps its old features, and so its embedding."""
    entity_ids = feature_file.match_entities(labels)
    entity_ids = np.where(np.isin(entity_ids, np.flatnonzero(graph.degree)), -1, entity_ids)
    return EntityFeatures(*map(np.concatenate, zip(*merge_features(graph, feature_file, entity_ids), strict=True)))


def _encode(run: LoadedRun, extended_graph: ExtendedGraph) -> Tensor:
    """Return the embeddings [entities, embedding_dim] of `extended_graph`. Each rank computes all of them."""
    config, graph, checkpoint = run.config, run.training_graph, run.checkpoint
    local_runtime = run.runtime._replace(world=World(run.runtime.world.device))
    schedule = LearningRateSchedule(config.optimiser, checkpoint.progress["lengths"])
    step_counter = StepCounter(run.runtime.world.device, checkpoint.progress["step"])
    optimiser = build_table_optimiser(config, graph, schedule, local_runtime, step_counter)
    encoder = find_encoder(config.model.encoder)
    return encoder.embed_new(
        graph, get_encoder_config(config), build_context(config, local_runtime), optimiser, checkpoint, extended_graph
    )
