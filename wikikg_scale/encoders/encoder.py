"""The base class of entity encoders. A subclass must implement `forward` and `vectors`; the rest has defaults.

Shapes: S slots (the entity ids of one rank's batch, with repeats), and embedding dimension d.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.encoders.warm_start_source import WarmStartSource
from wikikg_scale.errors import UserError
from wikikg_scale.graph.entity_features import EntityFeatures
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples
from wikikg_scale.machine.memory import MemoryItem, StepSizes
from wikikg_scale.tables.context import BuildContext
from wikikg_scale.tables.optimiser import RowOptimiser
from wikikg_scale.tables.sharded import ShardedTable, TablePlan
from wikikg_scale.tables.vectors import Vectors


class Request(NamedTuple):
    """The input of `Encoder.forward`: the entities whose embeddings a training step needs."""

    ids: Tensor  # [S], padded with -1
    step: int
    triples: Tensor  # the indices of the global batch's triples in the training split, padded with -1
    plan: Any  # this step's slice of the result of `Encoder.plan`


class TableRows(NamedTuple):
    """Rows read from the encoder's table, with the plan that routes their gradients back."""

    values: Tensor
    plan: TablePlan


class Lookup(NamedTuple):
    """The output of `Encoder.forward`. The embedding of slot s is `values[slot_rows[s]]`."""

    values: Tensor  # [*, d]
    slot_rows: Tensor  # [S], -1 for padding
    rows: TableRows  # the table rows from which `values` were computed
    spare_rows: int = 0  # the number of extra rows to allocate after the slots' gradients


class ExtendedGraph(NamedTuple):
    """The training graph extended for inductive inference. New triples and new entity ids follow the trained ones."""

    triples: Triples
    num_entities: int
    features: EntityFeatures | None = None


class Encoder(nn.Module, ABC):
    """Maps entity ids to embeddings. Its methods are collective: every rank must make each call.

    Attributes:
        table: A sharded embedding table with a row for some or all entities. Any `nn.Parameter` of the encoder is
            replicated instead, and synchronised by DDP.
        settings: The encoder's own section of the config, or None.
    """

    section: ClassVar[str | None] = None
    """The name of the config section that is passed as `settings`."""
    table_name: ClassVar[str] = "entities"
    """The name of the random stream that initialises the table."""
    highest_rate: ClassVar[float] = 0.003
    """The cap on the default learning rate, which is higher for short or low-dimensional runs.

    Dense layers collapse at the learning rates that suit a lookup table.
    """
    reads_features: ClassVar[bool] = False
    """Whether the encoder uses `graph.features`. If not, a graph with entity features is rejected."""
    fixed_shapes: ClassVar[bool] = False
    """Whether a step can be captured as a CUDA graph: the same calls and shapes each time, and no host sync."""

    def __init__(self, graph: Graph, settings: Any, context: BuildContext, optimiser: RowOptimiser) -> None:
        super().__init__()
        self.graph = graph
        self.settings = settings
        self.context = context
        self.table = ShardedTable(self.table_name, self.table_rows(graph, settings), context, optimiser)

    # Before construction

    @classmethod
    def defaults(cls, graph: Graph) -> dict[str, Any]:
        """Return the encoder's default settings for `graph`, by dotted key."""
        return {}

    @classmethod
    def table_rows(cls, graph: Graph, settings: Any) -> int:
        """Return the number of rows of the table."""
        return graph.num_entities

    @classmethod
    def table_entities(cls, graph: Graph, settings: Any, seed: int) -> np.ndarray:
        """Return the entity id of each row of the table, in ascending order."""
        return np.arange(graph.num_entities)

    @classmethod
    def memory(cls, graph: Graph, settings: Any, sizes: StepSizes) -> list[MemoryItem]:
        """Estimate the encoder's memory on each rank, excluding the table."""
        return []

    # Training

    def plan(self, ids: Tensor) -> Any:
        """Precompute tensors [steps, ...] from the `ids` [steps, S] of a block of steps, without reading weights."""
        return ()

    @abstractmethod
    def forward(self, request: Request) -> Lookup:
        """Compute the embeddings of `request.ids` from `read_rows` and the parameters. `update` must be called next."""

    def read_rows(self, rows: Tensor) -> TableRows:
        """Fetch the table rows with ids `rows` from their ranks, as an autograd leaf. Call it once in each step.

        A padding id (-1) reads an arbitrary row and updates none.
        """
        plan = tree_map(lambda x: x[0], self.table.plan_steps(rows[None]))
        return TableRows(self.table.fetch(plan).index_select(0, plan.slot_rows.clamp(min=0)).requires_grad_(), plan)

    def update(self, lookup: Lookup, gradient: Tensor) -> None:
        """Backpropagate the slots' `gradient` [S + spare_rows, d]: update the table, and set each parameter's grad."""
        kernels = self.context.kernels
        lookup.values.backward(kernels.sum_rows(len(lookup.values), kernels.sort_indices(lookup.slot_rows), gradient))
        rows, plan = lookup.rows
        assert rows.grad is not None
        self.table.update(
            plan,
            pad(rows.grad, (0, 0, 0, plan.received_row_count)) if plan.received_row_count else rows.grad.contiguous(),
        )

    def get_checkpoint_parameters(self) -> dict[str, nn.Parameter]:
        """Return the dense parameters by checkpoint key. The default key is `encoder.` and the attribute path."""
        return dict(self.named_parameters("encoder"))

    def gain(self, parameter: Tensor) -> float:
        """Return the learning-rate multiplier of a dense parameter."""
        return 1.0

    @abstractmethod
    def vectors(self) -> Vectors:
        """Return the embeddings of this rank's entities under `Sharding`, without changing the training state."""

    # Warm start and inductive inference

    def own_entities(self) -> np.ndarray:
        """Return the entity id of each row of this rank's shard of the table."""
        return self.table_entities(self.graph, self.settings, self.context.seed)[self.table.owned]

    @torch.no_grad()
    def start_from(self, source: WarmStartSource) -> None:
        """Initialise the table, and each dense parameter whose key and shape match, from an earlier run."""
        source.copy_entities(self.own_entities(), self.table.state.weights)
        for key, parameter in self.get_checkpoint_parameters().items():
            source.copy_parameter(key, parameter, self.is_by_relation(parameter))

    def is_by_relation(self, parameter: Tensor) -> bool:
        """Return whether `parameter` is indexed by relation, with equally many consecutive rows for each."""
        return False

    @classmethod
    def embed_new(
        cls,
        graph: Graph,
        settings: Any,
        context: BuildContext,
        optimiser: RowOptimiser,
        checkpoint: Checkpoint,
        extended_graph: ExtendedGraph,
    ) -> Tensor:
        """Compute the embeddings [entities, d] of `extended_graph` from `checkpoint`, in one process."""
        raise UserError(
            "New entities need a run with model.encoder=attention: an embedding table has no rows for them. "
            "To continue training this run with them, use `wikikg-scale update`."
        )
