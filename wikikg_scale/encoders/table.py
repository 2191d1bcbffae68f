"""The lookup encoder: one trainable embedding for each entity."""

from torch import Tensor

from wikikg_scale.encoders.encoder import Encoder, Lookup, Request, TableRows
from wikikg_scale.tables.sharded import TablePlan
from wikikg_scale.tables.vectors import Vectors


class TableEncoder(Encoder):
    """An embedding table. The kernels index its rows in place, and a step does not use autograd."""

    fixed_shapes = True
    highest_rate = 0.03

    def plan(self, ids: Tensor) -> TablePlan:
        return self.table.plan_steps(ids)

    def forward(self, request: Request) -> Lookup:
        rows = TableRows(self.table.fetch(request.plan), request.plan)
        return Lookup(rows.values, rows.plan.slot_rows, rows, spare_rows=rows.plan.received_row_count)

    def update(self, lookup: Lookup, gradient: Tensor) -> None:
        self.table.update(lookup.rows.plan, gradient)

    def vectors(self) -> Vectors:
        return self.table.vectors()
