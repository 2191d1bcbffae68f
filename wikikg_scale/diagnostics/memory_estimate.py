"""Estimate a rank's peak memory from the config and the graph's size, before anything is allocated."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wikikg_scale.config.model import build_relation_layout, count_table_rows, get_encoder_config
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.memory import MemoryItem, StepSizes
from wikikg_scale.retrieval.scorer import SCORE_CHUNK_SIZE
from wikikg_scale.scores.catalogue import find_score
from wikikg_scale.tables.vectors import BLOCK_BYTES
from wikikg_scale.training.matmul_objective import get_chunk_size
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK

log = logging.getLogger("wikikg_scale")

PROCESS_BYTES = {"cpu": 500 * 10**6, "cuda": 10**9}
"""On a CPU: Python, PyTorch and numba, as measured on the demo. On a GPU: an allowance for CUDA and NCCL."""
DISTRIBUTED_BYTES = 10**8
"""The additional memory of the process group and DDP."""
MAX_WORLD_SIZE = 4096
"""The limit of the search for a world size at which the model fits."""


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB"


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of each of `world_size` ranks that train `config` on `graph`. `device_type` is cpu or cuda."""

    config: ResolvedConfig
    graph: Graph
    world_size: int
    device_type: str

    @property
    def peak_bytes(self) -> int:
        """The estimated peak, including upper bounds and memory-mapped files."""
        return sum(item.size_bytes for item in self.compute_items())

    @property
    def required_bytes(self) -> int:
        """The memory that is certainly required."""
        return sum(item.size_bytes for item in self.compute_items() if item.is_required)

    def compute_items(self) -> list[MemoryItem]:
        """Estimate the memory of each component."""
        config = self.config
        on_gpu = self.device_type != "cpu"
        local_rows = self._get_local_count(count_table_rows(config, self.graph))
        moment_bytes = 2 * self._row_bytes if config.optimiser.rule == "adam" else self._element_bytes
        process_bytes = PROCESS_BYTES[self.device_type] + DISTRIBUTED_BYTES * (self.world_size > 1)
        graph_name = "graph" if on_gpu else "graph (memory-mapped, shared by a node's ranks)"
        items = [
            MemoryItem("process and libraries", process_bytes),
            MemoryItem("entity table shard", local_rows * self._row_bytes),
            MemoryItem("optimiser state of the shard", local_rows * (4 + moment_bytes)),
            MemoryItem("relation table and its moments", self._estimate_relation_bytes()),
            MemoryItem("batch, gradients and schedule", self._estimate_step_bytes() + 64 * config.train.steps),
            MemoryItem("ranking and checkpoint buffers (upper bound)", self._estimate_buffer_bytes(local_rows), False),
            MemoryItem(graph_name, self._estimate_graph_bytes(), on_gpu),
        ]
        triple_count = min(self._group_count * config.sampling.group, config.sampling.batch)
        negative_count = min(self._group_count * config.sampling.negatives, config.sampling.negative_sample_count)
        sizes = StepSizes(
            self.world_size, on_gpu, self._slot_count, config.model.width, self._row_bytes, triple_count, negative_count
        )
        return items + find_encoder(config.model.encoder).memory(self.graph, get_encoder_config(config), sizes)

    @property
    def _element_bytes(self) -> int:
        return np.dtype(self.config.runtime.dtype).itemsize

    @property
    def _row_bytes(self) -> int:
        return self.config.model.width * self._element_bytes

    @property
    def _group_count(self) -> int:
        """The number of query groups in one rank's batch."""
        return self._get_local_count(self.config.sampling.query_group_count)

    @property
    def _slot_count(self) -> int:
        """The number of entity ids in one rank's batch."""
        return self.config.sampling.count_local_slots(self.world_size)

    def _get_local_count(self, global_count: int) -> int:
        return -(-global_count // self.world_size)

    def _estimate_relation_bytes(self) -> int:
        return 3 * self.graph.num_relations * build_relation_layout(self.config).parameter_count * self._element_bytes

    def _estimate_step_bytes(self) -> int:
        """Estimate a step's gradients, exchange buffers and scores, and the plans of a block of steps."""
        sampling = self.config.sampling
        row_count = count_table_rows(self.config, self.graph)
        negatives_are_local = sampling.negative_classes % self.world_size == 0
        local_negatives = self._group_count * sampling.negatives if negatives_are_local else 0
        # A remote row needs four buffers: its weights and its gradient are each sent and received.
        exchange_rows = 0 if self.world_size == 1 else 4 * min(self._slot_count - local_negatives, row_count)
        planned_slots = max(MAX_SLOTS_PER_BLOCK[self.device_type] // self.world_size, self._slot_count)
        return (
            (self._slot_count + exchange_rows + 6 * self._group_count) * self._row_bytes
            + 2 * self._group_count * build_relation_layout(self.config).parameter_count * self._element_bytes
            + self._estimate_score_bytes()
            + (48 + 40 * bool(sampling.typed)) * planned_slots
        )

    def _estimate_score_bytes(self) -> int:
        """Estimate the scores that exist at one time with their gradients, and the copies of a batch's negatives."""
        sampling = self.config.sampling
        query_bytes = 3 * sampling.candidate_count * self._element_bytes
        if sampling.shared_by == "batch":
            chunk_size = get_chunk_size(sampling.negatives, self.config.model.width, self.device_type)
            return min(chunk_size, self._group_count) * query_bytes + 3 * sampling.negatives * self._row_bytes
        uses_numba = self.device_type == "cpu" and self.config.runtime.kernels != "reference"
        return (1 if uses_numba else self._group_count) * sampling.group * query_bytes

    def _estimate_buffer_bytes(self, local_rows: int) -> int:
        """Estimate a chunk of ranking scores with their ids, and catch-up Adam's copies of a block of rows."""
        query_count = max(self.graph.manifest.triple_counts[split] for split in ("valid", "test"))
        is_ogb = self.config.evaluation.protocol == "ogb"
        candidate_count = 500 if is_ogb else self._get_local_count(self.graph.num_entities)
        copy_bytes = 2 * min(BLOCK_BYTES, local_rows * self._row_bytes) * (self.config.optimiser.rule == "adam")
        return 24 * min(SCORE_CHUNK_SIZE[self.device_type], query_count * candidate_count) + copy_bytes

    def _estimate_graph_bytes(self) -> int:
        """Estimate each training triple's head, tail, loss weight and filter-index entries, and the entity degrees."""
        config, graph = self.config, self.graph
        triple_bytes = 8 + 4 * config.sampling.frequency_weights + 40 * config.sampling.filter_known
        triple_bytes += 8 * bool(config.sampling.typed)
        triple_bytes += 8 * (config.evaluation.protocol == "filtered")
        entity_bytes = 4 * (self.device_type == "cpu")
        return triple_bytes * graph.manifest.triple_counts["train"] + entity_bytes * graph.num_entities

    def suggest_changes(self, capacity_bytes: int) -> list[str]:
        """Describe each change of a single setting after which the required memory is at most `capacity_bytes`."""
        config = self.config
        dim_multiple = find_score(config.model.score).width_divisor
        suggestions = []

        def fits_with(**sections: Any) -> bool:
            return replace(self, config=replace(config, **sections)).required_bytes <= capacity_bytes

        def fits_on(world_size: int) -> bool:
            return replace(self, world_size=world_size).required_bytes <= capacity_bytes

        min_world_size = bisect_left(range(MAX_WORLD_SIZE), True, self.world_size + 1, key=fits_on)
        if min_world_size < MAX_WORLD_SIZE:
            suggestions.append(f"{min_world_size} ranks with {format_gigabytes(capacity_bytes)} each")
        dims = range(dim_multiple, config.model.width, dim_multiple)
        fit_count = bisect_left(dims, True, key=lambda x: not fits_with(model=replace(config.model, width=x)))
        if fit_count:
            suggestions.append(f"--model.width {dims[fit_count - 1]}")
        if fits_with(optimiser=replace(config.optimiser, rule="row-wise")):
            suggestions.append("--optimiser.rule row-wise")
        batches = range(config.sampling.group, config.sampling.batch, config.sampling.group)
        fit_count = bisect_left(batches, True, key=lambda x: not fits_with(sampling=replace(config.sampling, batch=x)))
        if fit_count:
            suggestions.append(f"--sampling.batch {batches[fit_count - 1]}")
        return suggestions

    def check_capacity(self, capacity_bytes: int) -> None:
        """Raise UserError if the required memory exceeds `capacity_bytes`, and warn if only the peak estimate does."""
        if self.required_bytes > capacity_bytes:
            largest = max((item for item in self.compute_items() if item.is_required), key=lambda item: item.size_bytes)
            suggestions = ", or ".join(self.suggest_changes(capacity_bytes))
            advice = f"It would just fit with {suggestions}." if suggestions else "No single change would make it fit."
            raise UserError(
                f"The model does not fit: each of {self.world_size} ranks needs at least "
                f"{format_gigabytes(self.required_bytes)} of memory "
                f"({largest.name}: {format_gigabytes(largest.size_bytes)}), "
                f"and has {format_gigabytes(capacity_bytes)}. "
                f"{advice} `train --dry-run` shows the breakdown."
            )
        if self.peak_bytes > capacity_bytes:
            log.warning(
                "A rank may need up to %s of memory, and has %s.",
                format_gigabytes(self.peak_bytes),
                format_gigabytes(capacity_bytes),
            )
