"""The base class of table schemas. A schema detects a table's header and assigns roles to its columns."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import ClassVar

import pyarrow as pa

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.table import Block, Table
from wikikg_scale.errors import UserError, require

MAX_SAMPLE_ROWS = 20_000
Row = Sequence[str]


@dataclass(frozen=True)
class ColumnMapping:
    """The source of each role, such as `head`, `time` or `name`, in a table.

    Attributes:
        indices: The 0-based column index of each role.
        constants: The constant value of each role that has no column.
        has_literals: Whether a tail may be a KGTK literal (a string, date or number) instead of an entity.
    """

    indices: Mapping[str, int]
    constants: Mapping[str, str] = field(default_factory=dict)
    has_literals: bool = False


class TableSample:
    """The first rows of a table, from which the roles of its columns are inferred.

    Attributes:
        first_row: The first data row, as text.
        top_row: The header, or `first_row` if the table has none.
        column_references: How `prepare.columns` would refer to each column: by name if possible, else by position.
    """

    def __init__(self, table: Table, first_block: Block) -> None:
        self.source_name = table.source_name
        self.header = table.header
        self.hand_editable = table.hand_editable
        self.column_count = first_block.cells.num_columns
        self.name_row = first_block.name_row
        self._cells = first_block.cells.slice(0, MAX_SAMPLE_ROWS)
        self.column_errors = table.column_errors
        self._values: dict[int, list[str]] = {}
        self.first_row = [_format_cells(column[:1])[0] for column in self._cells.columns]
        self.top_row = list(self.header or self.first_row)
        self.column_references = list(map(self._format_reference, range(self.column_count)))

    def get_values(self, index: int) -> list[str]:
        """Return the non-blank cells of column `index`, as text."""
        if index not in self._values:
            self._values[index] = list(filter(str.strip, _format_cells(self._cells[index])))
        return self._values[index]

    def get_unique(self, index: int) -> set[str]:
        return set(self.get_values(index))

    def is_unique(self, index: int) -> bool:
        """Return whether column `index` has no repeated value."""
        return len(self.get_unique(index)) == len(self.get_values(index))

    def matches_all(self, index: int, pattern: re.Pattern[str]) -> bool:
        """Return whether every non-blank cell of column `index` matches `pattern`."""
        return all(pattern.fullmatch(value.strip()) for value in self.get_unique(index))

    def find_non_empty(self) -> list[int]:
        """Return the indices of the columns that have at least one value."""
        return [index for index in range(self.column_count) if index in self.column_errors or self.get_values(index)]

    def _format_reference(self, index: int) -> str:
        name = self.header[index].strip() if self.header else ""
        is_usable = re.fullmatch(r"(?!\d+$)[\w.:-]+", name) and self.top_row.count(self.top_row[index]) == 1
        return name if is_usable else str(index + 1)

    def find_column(self, name: str, setting: str) -> int:
        """Return the index of the column `name`, which `prepare.<setting>` gives as a name or a 1-based position."""
        if name.isdecimal() and 1 <= int(name) <= self.column_count:
            return int(name) - 1
        for fold in (str, str.casefold):
            indices = [index for index, cell in enumerate(self.header or []) if fold(cell.strip()) == fold(name)]
            require(len(indices) < 2, f"{self.source_name} has several columns called {name!r}. Choose by position.")
            if indices:
                return indices[0]
        raise UserError(
            f"prepare.{setting}: {self.source_name} has no column {name!r}. Its first row is {self.top_row}, and "
            "positions start at 1."
        )


def _format_cells(cells: pa.ChunkedArray) -> list[str]:
    try:
        return ["" if value is None else str(value) for value in cells.to_pylist()]
    except (OverflowError, ValueError):  # Python cannot represent a value, such as a date after the year 9999.
        return [str(cells.type)] * len(cells)


@dataclass
class TableSchema(ABC):
    """The expected content of a table: triples, queries, candidates or display names.

    Attributes:
        blank_nodes: The blank node labels in use, which a further RDF document must not share.
        nullable_roles: The roles whose cells may be empty.
    """

    config: PrepareConfig
    blank_nodes: set[str] = field(default_factory=set, init=False)
    min_columns: ClassVar[int] = 2
    nullable_roles: ClassVar[tuple[str, ...]] = ()

    def is_header(self, row: Row) -> bool:
        """Return whether `row`, at any position, has the column names in `config`, or else conventional names."""
        if self.config.header is False:
            return False
        cells = {cell.strip().casefold() for cell in row}
        requested = {name.casefold() for name in self.config.column_names}
        if required := requested - {str(self.config.truth).casefold()}:  # A training split may have no truth column.
            return required <= cells
        return bool(requested & cells) or self.has_known_names(row)

    def is_data_row(self, row: Row) -> bool:
        """Return whether `row` is certainly data, because it holds labels of the graph."""
        return False

    def detect_header(self, first_row: Row, next_rows: Sequence[Row], location: str, diagnostics: list[str]) -> bool:
        """Return whether a table's `first_row` is its header, using `next_rows` as context.

        Args:
            location: The file and line of `first_row`, for error messages.
            diagnostics: Receives a line if the decision is a guess.
        """
        return self.is_header(first_row)

    def find_requested_columns(self, sample: TableSample, *allowed_counts: int) -> list[int]:
        """Return the indices of `prepare.columns`, or [] if it is not set. Its length must be in `allowed_counts`."""
        names = self.config.column_list
        require(
            len(names) in (0, *allowed_counts),
            f"prepare.columns must specify {' or '.join(map(str, allowed_counts))} column(s) of {sample.source_name}, "
            f"not {names}.",
        )
        return [sample.find_column(name, "columns") for name in names]

    def find_auxiliary_columns(self, sample: TableSample) -> dict[str, int]:
        """Return the indices of `prepare.time` and `prepare.truth`. A table of plain triples may lack the latter."""
        indices = {}
        for role, name in self.config.auxiliary_columns.items():
            with suppress(UserError) if role == "truth" and sample.column_count <= 3 else nullcontext():
                indices[role] = sample.find_column(name, role)
        return indices

    @abstractmethod
    def has_known_names(self, row: Row) -> bool:
        """Return whether `row` holds conventional column names for this schema."""

    @abstractmethod
    def select_columns(self, sample: TableSample) -> ColumnMapping:
        """Assign roles to columns. If that is ambiguous, raise a UserError that names the setting to resolve it."""
