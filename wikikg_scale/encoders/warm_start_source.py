"""Copy an earlier run's weights for a warm start, matched by label and read one shard at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.checkpoint.mapped import iterate_shards
from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY, Checkpoint


@dataclass(frozen=True)
class WarmStartSource:
    """The checkpoint of the source run, and the mapping from the new run's ids to the source run's."""

    checkpoint: Checkpoint
    entity_map: np.ndarray  # the source id of each entity of the new run, or -1 if it has none
    relation_map: np.ndarray  # the source id of each relation of the new run, or -1 if it has none
    num_source_relations: int
    table_entities: np.ndarray | None  # the entity id of each row of the source's table; None if its encoder differs

    def copy_entities(self, entity_ids: np.ndarray, out: Tensor) -> None:
        """Fill row i of `out` with the source's table row for `entity_ids[i]`, or else with its final embedding."""
        source_ids = self.entity_map[entity_ids]
        if self.table_entities is not None and "table.weights" in self.checkpoint.arrays:
            has_row = np.isin(source_ids, self.table_entities)
            self._copy_rows(
                "table.weights", np.where(has_row, np.searchsorted(self.table_entities, source_ids), -1), out
            )
            source_ids = np.where(has_row, -1, source_ids)
        self._copy_rows(EMBEDDINGS_ARRAY, source_ids, out)

    def copy_parameter(self, key: str, out: Tensor, by_relation: bool) -> None:
        """Copy the parameter with checkpoint key `key` into `out`, unless it is missing or has another shape.

        If `by_relation`, its rows are matched through `relation_map`.
        """
        array_name = f"{key}.weights"
        if array_name not in self.checkpoint.arrays:
            return
        stored = self.checkpoint.read_array(array_name)
        rows = out.view(-1, out.shape[-1])
        if by_relation:
            rows_per_relation = len(rows) // len(self.relation_map)
            if stored.shape == (rows_per_relation * self.num_source_relations, rows.shape[1]):
                source_rows = rows_per_relation * self.relation_map[:, None] + np.arange(rows_per_relation)
                self._copy_rows(array_name, source_rows.ravel(), rows)
        elif stored.shape == rows.shape:
            rows.copy_(stored)

    def _copy_rows(self, array_name: str, source_rows: np.ndarray, out: Tensor) -> None:
        """Set row i of `out` to row `source_rows[i]` of the stored array. A negative index leaves the row unchanged."""
        ids = torch.from_numpy(source_rows)
        for block in iterate_shards(self.checkpoint, array_name, ids):
            indices = block.find_indices(ids)
            in_block = (indices >= 0).nonzero()[:, 0]
            out[in_block.to(out.device)] = block.rows[indices[in_block]].to(out)
