"""Sample the subgraph from which entities' embeddings are computed: each layer's edges, and the composition inputs.

Composition (Equations 1 to 3) computes an entity's input embedding from its relations and similar reserved entities.
On a GPU, the host synchronises once for each set of distinct entities, to read its size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wikikg_scale.encoders.attention.features import FeatureStore
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.memory import to_read_only_tensor
from wikikg_scale.kernels.neighbourhoods import (
    AdjacencyLists,
    Block,
    CompositionInputs,
    NodeFeatures,
    RaggedLayout,
    TripleMask,
)
from wikikg_scale.tables.context import BuildContext

FRACTION_BITS = 20
"""The fixed-point precision of `attention.hide`."""


class NeighbourhoodInputs(NamedTuple):
    """The inputs of Equations 1 to 3 for a set of entities."""

    entities: Tensor
    table_rows: Tensor  # the ids of the distinct table rows to read; on a GPU, padded with -1
    terms: CompositionInputs  # its reserved rows are indices into `table_rows`


class Neighbourhood(NamedTuple):
    """The subgraph of one training step.

    `Block.source` indexes the input nodes of the block's layer. As in DGL, the destination nodes come first among them.
    """

    inputs: NeighbourhoodInputs
    blocks: list[Block]  # one for each layer, from the first to the last
    output_indices: Tensor  # the index of each requested id in the last layer's output


class NeighbourhoodSampler:
    """Holds the feature store on this rank's device, and samples subgraphs from it."""

    def __init__(self, features: FeatureStore, config: AttentionConfig, context: BuildContext) -> None:
        self.config = config
        self.context = context
        self.kernels = context.kernels
        device = context.world.device
        self.edges = AdjacencyLists(*(to_read_only_tensor(x, device) for x in features.edges))
        self.num_entities = len(features.profiles.reserved_row)
        profiles = features.profiles._replace(
            path_relation=features.profiles.path_relation.reshape(self.num_entities, -1)
        )
        self.profiles = NodeFeatures(*(to_read_only_tensor(x, device) for x in profiles))
        self.table_row_count = int(features.profiles.reserved_row.max()) + 1
        self.train_triple_count = features.triples.size
        # List lengths by entity id. The appended 0 is the length for the padding id, -1.
        self.degree = pad(self.edges.starts.diff(), (0, 1))
        self.sampled_degree = self.degree.clamp(max=config.neighbours) if config.neighbours else self.degree
        self.token_counts = pad(self.profiles.starts.diff() * (self.profiles.reserved_row < 0), (0, 1))

    def sample_neighbourhood(self, ids: Tensor, step: int, triple_indices: Tensor) -> Neighbourhood:
        """Sample the subgraph for the entities `ids`, in a step whose batch has the training triples `triple_indices`.

        Both tensors are padded with -1.
        """
        edge_mask = self._sample_edge_mask(step, triple_indices)
        layer_count = self.config.layers
        layout, output_indices = self._deduplicate(
            ids, ids[:0], self.sampled_degree if layer_count else self.token_counts
        )
        blocks: list[Block] = []
        for hop in range(layer_count):
            key = derive_stream_key(self.context.seed, "neighbours", step, hop)
            block = self.kernels.sample_edges(self.edges, layout, key, edge_mask)
            list_lengths = self.sampled_degree if hop + 1 < layer_count else self.token_counts
            layout, source_indices = self._deduplicate(block.source, layout.entities, list_lengths)
            blocks.insert(0, block._replace(source=source_indices))
        return Neighbourhood(self._gather_inputs(layout, edge_mask), blocks, output_indices)

    def get_full_block(self, entity_ids: Tensor) -> tuple[Block, Tensor]:
        """Return the block of all edges of the distinct `entity_ids`, and the ids of the block's source entities."""
        block = self.kernels.sample_edges(self.edges, _allocate_lists(entity_ids, self.degree), 0, None)
        layout, source_indices = self._deduplicate(block.source, entity_ids, self.token_counts)
        return block._replace(source=source_indices), layout.entities

    def get_full_inputs(self, entity_ids: Tensor) -> NeighbourhoodInputs:
        """Return the composition inputs of the distinct `entity_ids`, with no edge masked."""
        inputs = self._gather_inputs(_allocate_lists(entity_ids, self.token_counts), None)
        return inputs._replace(table_rows=inputs.table_rows.clamp(min=0))

    def _sample_edge_mask(self, step: int, triple_indices: Tensor) -> TripleMask | None:
        """Mask the fraction `attention.hide` of the batch's triples, to prevent label leakage.

        A training triple appears in its entities' relation counts, similar reserved entities and edges, but a test
        triple does not. Without masking, the model would learn to read the target from its input.
        """
        if not self.config.hide:
            return None
        threshold = (math.ceil(self.config.hide * 2**FRACTION_BITS) << (63 - FRACTION_BITS)) - 1
        is_visible = (
            self.kernels.hash_counters(derive_stream_key(self.context.seed, "hidden", step), triple_indices) > threshold
        )
        is_masked = triple_indices.new_zeros(self.train_triple_count + 1, dtype=torch.bool)  # the last is for padding
        is_masked.index_fill_(0, triple_indices.masked_fill(is_visible, -1), True)
        return TripleMask(is_masked, self.config.similar_by == "graph")

    def _deduplicate(self, ids: Tensor, prefix_ids: Tensor, list_lengths: Tensor) -> tuple[RaggedLayout, Tensor]:
        """Allocate a list for each of `prefix_ids`, and then for each other distinct id in `ids` in ascending order.

        Returns:
            The layout of the lists, whose lengths come from `list_lengths`, and the index of each of `ids` among them.
        """
        unique_ids, inverse = self.kernels.find_unique_ids(ids, prefix_ids, self.num_entities)
        offsets = pad(list_lengths.take(unique_ids).cumsum(0), (1, 0))
        list_count, total_length = torch.stack([(unique_ids >= 0).sum(), offsets[-1]]).tolist()
        return RaggedLayout(unique_ids[:list_count], offsets[: list_count + 1], total_length), inverse

    def _gather_inputs(self, layout: RaggedLayout, edge_mask: TripleMask | None) -> NeighbourhoodInputs:
        terms = self.kernels.gather_composition_inputs(self.profiles, self.edges, layout, edge_mask, self.context.dtype)
        table_rows, inverse = self.kernels.find_unique_ids(terms.rows, layout.entities[:0], self.table_row_count)
        return NeighbourhoodInputs(layout.entities, table_rows, terms._replace(rows=inverse))


def _allocate_lists(entity_ids: Tensor, list_lengths: Tensor) -> RaggedLayout:
    offsets = pad(list_lengths.take(entity_ids).cumsum(0), (1, 0))
    return RaggedLayout(entity_ids, offsets, int(offsets[-1]))
