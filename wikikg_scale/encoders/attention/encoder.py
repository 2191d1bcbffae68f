"""The attention encoder: compose input embeddings, then pass messages, for a batch or for the whole graph."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.distributed.exchange import fetch_rows
from wikikg_scale.distributed.sharding import Sharding, ids_of
from wikikg_scale.encoders.attention.composition import (
    Fusion,
    RelationAttention,
    ReservedPooling,
    build_composition_tables,
)
from wikikg_scale.encoders.attention.defaults import compute_defaults
from wikikg_scale.encoders.attention.features import (
    build_extended_features,
    get_reserved_count,
    load_features,
    select_reserved_entities,
)
from wikikg_scale.encoders.attention.feed_forward import FeedForward
from wikikg_scale.encoders.attention.layer import EdgeAttentionLayer
from wikikg_scale.encoders.attention.memory import ENTITY_COST, MAX_CHUNK_COST, estimate_memory
from wikikg_scale.encoders.attention.neighbourhood import NeighbourhoodInputs, NeighbourhoodSampler
from wikikg_scale.encoders.attention.parameters import ParameterFactory
from wikikg_scale.encoders.attention.projection import FeatureProjection, compute_feature_scale
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.encoders.encoder import Encoder, ExtendedGraph, Lookup, Request
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels.autograd import compose_embeddings
from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.memory import allocate_zeros
from wikikg_scale.machine.memory import MemoryItem, StepSizes
from wikikg_scale.machine.precision import select_matmul_dtype
from wikikg_scale.tables.context import BuildContext
from wikikg_scale.tables.optimiser import RowOptimiser
from wikikg_scale.tables.vectors import RowBlock, StoredVectors, Vectors


class AttentionEncoder(Encoder):
    """Stores embeddings only for the reserved entities, and computes all embeddings from them and from the graph."""

    section = "attention"
    table_name = "reserved"
    reads_features = True

    def __init__(
        self,
        graph: Graph,
        config: AttentionConfig,
        context: BuildContext,
        optimiser: RowOptimiser,
        extended_graph: ExtendedGraph | None = None,
    ) -> None:
        """If `extended_graph` is given, the encoder reads its edges and entities instead of those of `graph`."""
        super().__init__(graph, config, context, optimiser)
        if extended_graph:
            features = build_extended_features(
                graph, config, context.seed, extended_graph.triples, extended_graph.num_entities
            )
        else:
            features = load_features(graph, config, context.seed)
        self.config = config
        self.world = context.world
        self.neighbourhood_sampler = NeighbourhoodSampler(features, config, context)
        self.parameter_factory = factory = ParameterFactory(context)
        self.relation_attention = RelationAttention(features.num_edge_types, config, factory)
        self.pooling = ReservedPooling(features.num_edge_types, config, factory)
        self.fusion = Fusion(config, factory)
        self.relation_embeddings = (
            factory.create_embeddings("relations", features.num_edge_types // 2) if config.layers else None
        )
        self.layers = nn.ModuleList(
            EdgeAttentionLayer(index, features.num_edge_types, config, factory) for index in range(config.layers)
        )
        self.feed_forward = FeedForward(config.feed_forward, factory) if config.feed_forward else None
        self.projection = None
        if graph.features is not None:
            entity_features = (extended_graph and extended_graph.features) or graph.features
            scale = compute_feature_scale(graph.features)
            self.projection = FeatureProjection(
                entity_features, self.neighbourhood_sampler.num_entities, scale, factory
            )
        self.matmul_dtype = select_matmul_dtype(config.precision, context.dtype, context.world.device)

    @classmethod
    def defaults(cls, graph: Graph) -> dict[str, Any]:
        return compute_defaults(graph)

    @classmethod
    def table_rows(cls, graph: Graph, settings: AttentionConfig) -> int:
        return get_reserved_count(graph, settings)

    @classmethod
    def table_entities(cls, graph: Graph, settings: AttentionConfig, seed: int) -> np.ndarray:
        return select_reserved_entities(graph, settings, seed)

    @classmethod
    def memory(cls, graph: Graph, settings: AttentionConfig, sizes: StepSizes) -> list[MemoryItem]:
        return estimate_memory(graph, settings, sizes)

    @classmethod
    def embed_new(
        cls,
        graph: Graph,
        settings: AttentionConfig,
        context: BuildContext,
        optimiser: RowOptimiser,
        checkpoint: Checkpoint,
        extended_graph: ExtendedGraph,
    ) -> Tensor:
        encoder = cls(graph, settings, context, optimiser, extended_graph)
        for key, rows in encoder.table.state.get_checkpoint_arrays("table").items():
            checkpoint.read_into(key, RowBlock(0, rows))
        for key, parameter in encoder.get_checkpoint_parameters().items():
            checkpoint.read_into(f"{key}.weights", RowBlock(0, parameter.view(-1, parameter.shape[-1])))
        return next(encoder.vectors().iter_blocks()).rows

    def get_checkpoint_parameters(self) -> dict[str, nn.Parameter]:
        keys = self.parameter_factory.checkpoint_keys  # a subclass's own parameters keep the default keys
        return {keys.get(parameter, key): parameter for key, parameter in super().get_checkpoint_parameters().items()}

    def is_by_relation(self, parameter: Tensor) -> bool:
        relation_parameters = [
            self.relation_attention.token_embeddings,
            self.pooling.gates,
            self.relation_embeddings,
            *(layer.gates for layer in self.layers),
        ]
        return any(parameter is x for x in relation_parameters)

    def gain(self, parameter: Tensor) -> float:
        return self.config.matrix_gain if any(parameter is x for x in self.parameter_factory.matrices) else 1.0

    def forward(self, request: Request) -> Lookup:
        inputs, blocks, output_indices = self.neighbourhood_sampler.sample_neighbourhood(
            request.ids, request.step, request.triples
        )
        rows = self.read_rows(inputs.table_rows)
        embeddings = self._compose_input_embeddings(inputs, rows.values, request.step)
        for (layer, relation_embeddings), block in zip(self._iter_layers(), blocks, strict=True):
            embeddings = layer(embeddings, relation_embeddings, block, self.matmul_dtype)
        if self.feed_forward:
            embeddings = self.feed_forward(embeddings, self.matmul_dtype)
        return Lookup(embeddings, output_indices, rows)

    @torch.no_grad()
    def vectors(self) -> Vectors:
        """Run layer-wise inference with all edges. A rank holds its entities' embeddings of at most two layers."""
        sharding = Sharding(self.neighbourhood_sampler.num_entities, self.world.size)
        local_ids = sharding.get_shard_ids(self.world.rank)
        chunks = self._split_inference_chunks(sharding)
        reserved_rows = self.table.vectors().take(ids_of(self.table.owned, self.world.device))
        current = allocate_zeros((len(local_ids), self.context.width), self.context.dtype, self.world.device)
        for entity_ids in chunks:
            inputs = self.neighbourhood_sampler.get_full_inputs(entity_ids)
            rows = self._fetch_rows(reserved_rows, self.table.sharding, inputs.table_rows)
            current[entity_ids // local_ids.step] = self._compose_input_embeddings(inputs, rows, None)
        for layer, relation_embeddings in self._iter_layers():
            previous = current
            current = allocate_zeros(current.shape, current.dtype, current.device)
            for entity_ids in chunks:
                block, source_ids = self.neighbourhood_sampler.get_full_block(entity_ids)
                embeddings = self._fetch_rows(previous, sharding, source_ids)
                current[entity_ids // local_ids.step] = layer(embeddings, relation_embeddings, block, embeddings.dtype)
            del previous
        if self.feed_forward:
            for rows in current.split(MAX_CHUNK_COST // ENTITY_COST):
                rows.copy_(self.feed_forward(rows, rows.dtype))
        return StoredVectors([RowBlock(local_ids.start, current, local_ids.step)])

    def _iter_layers(self) -> Iterator[tuple[EdgeAttentionLayer, Tensor]]:
        """Yield each layer with its input relation embeddings."""
        relation_embeddings: Tensor | None = self.relation_embeddings
        for layer in self.layers:
            assert isinstance(layer, EdgeAttentionLayer) and relation_embeddings is not None
            yield layer, relation_embeddings
            relation_embeddings = layer.transform_relations(relation_embeddings)

    def _compose_input_embeddings(self, inputs: NeighbourhoodInputs, rows: Tensor, step: int | None) -> Tensor:
        """Compute the first layer's input: a reserved entity's table row, and Equations 1 to 3 for the others.

        `rows` are the table rows that `inputs.table_rows` names. `step` is None at inference.
        """
        terms = inputs.terms
        matmul_dtype = rows.dtype if step is None else self.matmul_dtype
        if self.config.dropout and step is not None:
            terms, rows = self.pooling.pool_with_dropout(terms, rows, self._sample_dropout_mask(inputs.entities, step))
        tables = build_composition_tables(self.relation_attention, self.pooling, self.fusion, rows, matmul_dtype)
        embeddings = compose_embeddings(self.context.kernels, terms, self.relation_attention(terms), tables)
        if self.projection:
            embeddings = embeddings.add_(self.projection(inputs.entities, matmul_dtype))
        if self.config.fingerprint:
            step_key = (step,) if self.config.fresh_fingerprints else ()
            embeddings = embeddings.add_(
                self._sample_noise(inputs.entities, self.config.fingerprint, "fingerprint", *step_key)
            )
        return embeddings

    def _sample_noise(self, ids: Tensor, bound: float, *stream_key: object) -> Tensor:
        """Sample [len(ids), d] uniformly within +-bound. A row depends only on the seed, `stream_key` and its id."""
        out = torch.empty(len(ids), self.context.width, dtype=self.context.dtype, device=ids.device)
        self.context.kernels.fill_uniform(derive_stream_key(self.context.seed, *stream_key), ids, bound, out)
        return out

    def _sample_dropout_mask(self, entity_ids: Tensor, step: int) -> Tensor:
        keep_probability = 1 - self.config.dropout
        return self._sample_noise(entity_ids, 1, "dropout", step).abs_().lt_(keep_probability).div_(keep_probability)

    def _split_inference_chunks(self, sharding: Sharding) -> list[Tensor]:
        """Split this rank's entity ids into chunks of about MAX_CHUNK_COST.

        Empty chunks are appended until all ranks have equally many, so that their collective calls match.
        """
        entity_ids = ids_of(sharding.get_shard_ids(self.world.rank), self.world.device)
        cost = self.neighbourhood_sampler.degree[entity_ids] + ENTITY_COST
        chunk_index = (cost.cumsum(0) - cost) // MAX_CHUNK_COST
        chunks = list(entity_ids.split(chunk_index.unique_consecutive(return_counts=True)[1].tolist() or [0]))
        return chunks + [entity_ids[:0]] * (max(self.world.all_gather_object(len(chunks))) - len(chunks))

    def _fetch_rows(self, shard: Tensor, sharding: Sharding, ids: Tensor) -> Tensor:
        return fetch_rows(self.world, sharding, shard, ids, self.context.kernels.sort_indices)
