"""A run directory opened for inference: its config, graph, best checkpoint and reranker."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
import torch

from wikikg_scale.checkpoint.mapped import MappedEmbeddings
from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY, INFERENCE_ARRAYS, Checkpoint
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.config.model import build_relation_layout
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.diagnostics.gpu_self_test import run_gpu_self_test
from wikikg_scale.distributed.sharding import get_contiguous_shard
from wikikg_scale.distributed.world import World
from wikikg_scale.errors import require
from wikikg_scale.evaluation.config import OGB_CANDIDATES_MESSAGE, EvaluationProtocol
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.labels import find_label_indices
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples
from wikikg_scale.kernels.memory import allocate_zeros
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.reranking.scope import RelationScope
from wikikg_scale.reranking.storage import StoredReranker
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.holdout import describe_fitting_shortage, exclude_holdout, select_fitting_triples
from wikikg_scale.runs.task import EvaluationFilter, build_run_task, read_stored_candidates
from wikikg_scale.scores.backends import create_score_backend
from wikikg_scale.storage.cache import get_cache_directory
from wikikg_scale.storage.checksums import compute_json_checksum
from wikikg_scale.tables.vectors import RowBlock, StoredVectors, Vectors

if TYPE_CHECKING:
    from wikikg_scale.reranking.pipeline import RerankingPipeline


def needs_only_embeddings(config: ResolvedConfig) -> bool:
    """Return whether a finished run needs only its embeddings.

    Any encoder but the table also needs its weights, to embed new entities or to warm-start another run.
    """
    return config.model.encoder.lower() == "table"


@dataclass(frozen=True)
class LoadedRun:
    """A run with the checkpoint that has the best validation MRR, or with the latest if it was never validated."""

    directory: RunDirectory
    config: ResolvedConfig
    graph: Graph
    checkpoint: Checkpoint
    runtime: Runtime

    @staticmethod
    def open(path: str | Path, runtime: Runtime, cache: str | Path | None = None) -> "LoadedRun":
        directory = RunDirectory(RunDirectory.from_path(path).path.absolute())
        directory.require_plugins()
        config = directory.read_config()
        store = CheckpointStore(directory.checkpoint_directory, runtime.world)
        require(store.list_steps(), f"{directory.path} has no checkpoint yet.")
        progress = store.open(store.list_steps()[-1]).progress
        checkpoint = store.open(progress["step"] if progress["best_step"] is None else progress["best_step"])
        checkpoint = (
            checkpoint.select_inference_arrays() if needs_only_embeddings(config) else checkpoint
        ).hold_files_open()
        if cache is None and config.prepare.cache and os.path.isdir(get_cache_directory(config.prepare.cache)):
            cache = config.prepare.cache
        graph = Graph.open(directory.graph_directory, cache)
        run_gpu_self_test(config, runtime, graph)
        return LoadedRun(directory, config, graph, checkpoint, runtime)

    @property
    def training_graph(self) -> Graph:
        """The graph that the embedding model was trained on: the run's graph without the holdout triples."""
        return exclude_holdout(self.graph, self.directory)

    @property
    def source_run(self) -> "LoadedRun":
        """The run over the graph in its directory, without any new entities."""
        return self

    def select_fitting_triples(self) -> tuple[Triples, np.ndarray]:
        """Return the holdout or else the validation triples, and the rows that a reranker may be fitted on."""
        return select_fitting_triples(self.config, self.task, self.directory)

    def sample_fitting_triples(self, max_count: int) -> tuple[Triples, np.ndarray]:
        """Like `select_fitting_triples`, with the rows shuffled and truncated to `max_count`."""
        triples, rows = self.select_fitting_triples()
        return triples, np.random.default_rng(self.config.seed).permutation(rows)[:max_count]

    def describe_missing_reranker(self) -> str:
        """Return how to get a reranker for a run that has none."""
        run = self.source_run
        shortage = describe_fitting_shortage(run.config, run.task, run.directory)
        return shortage or f"Fit one with `wikikg-scale evidence {run.directory.path}`."

    @property
    def weights_checksum(self) -> str:
        """A checksum of the entity and relation embeddings, independent of the run's path."""
        arrays = self.checkpoint.arrays
        return compute_json_checksum({name: [shard.checksum for shard in arrays[name]] for name in INFERENCE_ARRAYS})

    @cached_property
    def stored_reranker(self) -> StoredReranker | None:
        """The reranker's files, or None if none was fitted for these weights."""
        return StoredReranker.open(self.directory.reranker_directory, self.weights_checksum)

    @property
    def has_opened_reranker(self) -> bool:
        """Whether `stored_reranker` has been read without an error."""
        return "stored_reranker" in vars(self)

    def ignore_reranker(self) -> None:
        """Make `stored_reranker` None, whatever the run directory contains."""
        vars(self)["stored_reranker"] = None

    @cached_property
    def pipeline(self) -> "RerankingPipeline | None":
        """The stored reranker's pipeline, over this graph's training triples."""
        if self.stored_reranker is None:
            return None
        from wikikg_scale.reranking.serialization import deserialize_pipeline

        def derive_scope(max_count: int) -> RelationScope:
            triples, rows = self.source_run.sample_fitting_triples(max_count)
            return RelationScope.from_fitting_set(self.source_run.task, triples.take(rows))

        pipeline = deserialize_pipeline(self.stored_reranker, self.graph, derive_scope)
        return replace(pipeline, is_new_entity=self.mark_new_entities(), fitted_task=self.source_run.task)

    def mark_new_entities(self) -> np.ndarray | None:
        """Return bool [entities]: those that are not embedded as in training. None stands for no entity."""
        return None

    def get_ranked_triples(self, split: str) -> Triples:
        """Return the triples that evaluation ranks, which are a prefix of `split`."""
        return self.graph.triples(split)

    def get_evaluation_graph(self, protocol: EvaluationProtocol) -> Graph:
        """Return the graph that supplies the negatives and the filter of held-out triples."""
        return self.graph

    def build_scorer(self, mapped: bool = False) -> EmbeddingScorer:
        """Build a scorer over this rank's shard in memory, or over the whole table if `mapped`, for one process.

        Memory mapping suits a sequential scan or a few lookups. Evaluation reads random rows, which is faster from one
        block on huge pages.
        """
        world, kernels = self.runtime
        layout = build_relation_layout(self.config)
        relations = self.checkpoint.read_array("relations.weights").view(-1, layout.row_count, layout.column_count)
        backend = create_score_backend(layout, kernels, world.device)
        scorer_world = World(world.device) if mapped else world
        return EmbeddingScorer(backend, relations.to(world.device), self.load_embeddings(mapped), kernels, scorer_world)

    def load_embeddings(self, mapped: bool) -> Vectors:
        world = self.runtime.world
        dtype = getattr(torch, self.config.runtime.dtype)
        if mapped:
            return MappedEmbeddings(self.checkpoint, world.device)
        local_ids = get_contiguous_shard(self.graph.num_entities, world)
        block = RowBlock(
            local_ids.start, allocate_zeros((len(local_ids), self.config.model.width), dtype, world.device)
        )
        world.run_and_gather(lambda: self.checkpoint.read_into(EMBEDDINGS_ARRAY, block))
        return StoredVectors([block])

    @cached_property
    def task(self) -> Task:
        """The task that the run was validated on."""
        return build_run_task(self.config, self.graph, read_stored_candidates(self.config, self.directory))

    def resolve_task(self, task_filter: EvaluationFilter) -> Task:
        """Return the task for the held-out splits: the run's own, unless `task_filter` sets anything."""
        if not task_filter.is_active:
            return self.task
        relations = self.graph.manifest.holdout_relations if task_filter.relations is None else task_filter.relations
        return replace(task_filter, relations=relations).build_task(self.graph)

    def resolve_protocol(self, task: Task, requested: EvaluationProtocol | None) -> EvaluationProtocol:
        """Return `requested`, or else the run's protocol. A task that restricts the candidates is always filtered."""
        require(
            requested in (None, *get_args(EvaluationProtocol)),
            f"There is no protocol {requested!r}: choose ogb or filtered.",
        )
        require(not (requested == "ogb" and task.restricts_candidates), OGB_CANDIDATES_MESSAGE)
        return "filtered" if task.restricts_candidates else requested or self.config.evaluation.protocol


@dataclass(frozen=True)
class InductiveRun(LoadedRun):
    """A run's weights over a graph with new entities.

    Attributes:
        embeddings: [entities, embedding_dim]. Every rank holds all of them.
        ranked_counts: The number of leading triples to rank in each held-out split. The rest only act as a filter.
        original_graph: The run's own graph, if its held-out triples are still the ones that are ranked.
    """

    embeddings: torch.Tensor
    ranked_counts: Mapping[str, int]
    original_graph: Graph | None

    @staticmethod
    def from_run(
        run: LoadedRun, graph: Graph, embeddings: torch.Tensor, counts: Mapping[str, int], original: Graph | None
    ) -> "InductiveRun":
        return InductiveRun(run.directory, run.config, graph, run.checkpoint, run.runtime, embeddings, counts, original)

    @cached_property
    def source_run(self) -> LoadedRun:
        graph = Graph.open(self.directory.graph_directory, self.graph.cache_directory)
        return LoadedRun(self.directory, self.config, graph, self.checkpoint, self.runtime)

    def mark_new_entities(self) -> np.ndarray:
        """An entity is new if it had no training triple, or if this graph has fewer of its triples, as with `alone`."""
        source_graph = self.source_run.graph
        source_ids = find_label_indices(self.graph.entity_labels, source_graph.entity_labels)
        source_degrees = np.where(source_ids >= 0, source_graph.degree[source_ids], 0)
        return (source_degrees == 0) | (self.graph.degree < source_degrees)

    def get_ranked_triples(self, split: str) -> Triples:
        return self.graph.triples(split).take(slice(self.ranked_counts[split]))

    def get_evaluation_graph(self, protocol: EvaluationProtocol) -> Graph:
        """The run's own triples keep their negatives, whether fixed or sampled."""
        return self.original_graph if protocol == "ogb" and self.original_graph else self.graph

    def load_embeddings(self, mapped: bool) -> Vectors:
        entity_count = len(self.embeddings)
        local_ids = range(entity_count) if mapped else get_contiguous_shard(entity_count, self.runtime.world)
        return StoredVectors([RowBlock(local_ids.start, self.embeddings[local_ids.start : local_ids.stop])])
