"""Initialise a model from the best weights of an earlier run, matching rows by label. Optimiser state is reset."""

import logging

import numpy as np
import torch

from wikikg_scale.config.model import get_encoder_config
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.encoders.warm_start_source import WarmStartSource
from wikikg_scale.errors import require
from wikikg_scale.graph.labels import Vocabulary, find_label_indices
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, get_directed_relation, isin_hashed
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.model import Model
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.leakage_guard import reject_mostly_new_graph, resplit_without_leakage, store_resplit_graph
from wikikg_scale.runs.lineage import load_source_lineage

log = logging.getLogger("wikikg_scale")


def select_training_graph(config: ResolvedConfig, source: Graph, directory: RunDirectory, runtime: Runtime) -> Graph:
    """Return `source`, re-split if it holds out triples that `init_from` or `init_vectors` was trained on.

    A run that has already started in `directory` keeps its split.
    """
    if not (config.init_from or config.init_vectors):
        return source
    world = runtime.world
    stored_graph = world.run_on_every_rank(lambda: directory.open_matching_graph(source))
    if not all(world.all_gather_object(stored_graph is not None)) or stored_graph is None:
        old_graph = open_source_run(config, source, runtime).graph if config.init_from else None
        return world.run_on_every_rank(lambda: _resplit_graph(config, source, old_graph))
    if stored_graph.checksum == source.checksum:
        return source
    splits = {split: stored_graph.triples(split) for split in SPLITS}
    return world.run_on_every_rank(lambda: store_resplit_graph(source, splits, stored_graph.manifest.holdout_relations))


def _resplit_graph(config: ResolvedConfig, graph: Graph, old_graph: Graph | None) -> Graph:
    lineage = load_source_lineage(config, graph)
    if lineage and old_graph:
        reject_mostly_new_graph(lineage, old_graph, graph)
    return resplit_without_leakage(lineage, graph) if lineage else graph


def open_source_run(config: ResolvedConfig, graph: Graph, runtime: Runtime) -> LoadedRun:
    """Open the run `config.init_from`, and check that its weights are compatible with `config` and `graph`."""
    assert config.init_from is not None
    source_run = LoadedRun.open(config.init_from, runtime, graph.cache_directory)
    old, new = (
        {"width": model.width, "score": model.score.lower(), "inverse": model.inverse}
        for model in (source_run.config.model, config.model)
    )
    mismatches = [
        f"model.{key} is {old[key]} in that run and {new[key]} in this one" for key in old if old[key] != new[key]
    ]
    require(not mismatches, f"Cannot start from {config.init_from}: {'; '.join(mismatches)}. Give the same settings.")
    require(
        (_match_trained_ids(Vocabulary.for_entities(source_run.graph), Vocabulary.for_entities(graph)) >= 0).any(),
        f"Cannot start from {config.init_from}: it was trained on none of this graph's entities.",
    )
    return source_run


@torch.no_grad()
def initialise_from_run(source_run: LoadedRun, model: Model, config: ResolvedConfig, graph: Graph) -> None:
    """Copy into `model` the weights that `source_run` has for the same labels. Every rank must call it."""
    world = source_run.runtime.world
    old_entity_ids = _match_trained_ids(Vocabulary.for_entities(source_run.graph), Vocabulary.for_entities(graph))
    old_relation_ids = _match_trained_ids(Vocabulary.for_relations(source_run.graph), Vocabulary.for_relations(graph))
    source_ids = _assign_proxy_entities(old_entity_ids, graph)
    # An entity in no training triple was still trained as a negative. With a random row it would outrank true targets.
    source_ids = np.where(
        graph.degree > 0, source_ids, find_label_indices(graph.entity_labels, source_run.graph.entity_labels)
    )
    table_entities = None
    if find_encoder(source_run.config.model.encoder) is type(model.encoder):
        table_entities = model.encoder.table_entities(
            source_run.training_graph, get_encoder_config(source_run.config), source_run.config.seed
        )
    source_weights = WarmStartSource(
        source_run.checkpoint, source_ids, old_relation_ids, source_run.graph.num_relations, table_entities
    )

    def copy_weights() -> None:
        source_weights.copy_parameter("relations", model.relations.weights, by_relation=True)
        model.encoder.start_from(source_weights)

    world.run_and_gather(copy_weights)
    log.info(
        "Warm-starting from %s, which has %s of the %s entities and %s of the %s relations",
        config.init_from,
        *(
            f"{count:,}"
            for ids in (old_entity_ids, old_relation_ids)
            for count in (np.count_nonzero(ids >= 0), len(ids))
        ),
    )


def _match_trained_ids(old: Vocabulary, new: Vocabulary) -> np.ndarray:
    """Return the old id of each new label, or -1 if the label is new or its old row is untrained."""
    ids = find_label_indices(new.labels, old.labels)
    return np.where(old.is_trained[ids], ids, -1)


def _assign_proxy_entities(old_ids: np.ndarray, graph: Graph) -> np.ndarray:
    """Replace each -1 in `old_ids` by the old id of a similar entity, where one exists.

    The first choice is another target of the same training query; the second, another target of the same directed
    relation.
    """
    source_ids = old_ids.copy()
    train = graph.triples("train")
    for same_query_entity in (True, False):
        for side in Side:
            query_entity, target = train.get_query_and_target(side)
            is_new, is_old = source_ids[target] < 0, old_ids[target] >= 0
            if not (is_new.any() and is_old.any()):
                continue
            relation_key = get_directed_relation(train.relation, side).astype(np.int64) << 32
            query_key = relation_key | (query_entity if same_query_entity else 0)
            is_old &= isin_hashed(query_key, query_key[is_new])
            unique_keys, first_indices = np.unique(query_key[is_old], return_index=True)
            is_new &= isin_hashed(query_key, unique_keys)
            proxy_indices = first_indices[np.searchsorted(unique_keys, query_key[is_new])]
            source_ids[target[is_new]] = old_ids[target[is_old][proxy_indices]]
    return source_ids
