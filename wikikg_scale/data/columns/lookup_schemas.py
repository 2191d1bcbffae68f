"""Schemas of tables whose labels are looked up in an existing graph: queries, candidates and display names."""

from collections.abc import Container
from dataclasses import dataclass, replace

from wikikg_scale.data.columns import names
from wikikg_scale.data.columns.column_inference import TRIPLE_ROLES, infer_triple_columns
from wikikg_scale.data.columns.schema import ColumnMapping, Row, TableSample, TableSchema
from wikikg_scale.data.columns.triple_schema import find_node_columns, find_truth_columns, find_type_columns
from wikikg_scale.errors import UserError, require


@dataclass
class QuerySchema(TableSchema):
    """Triples that may lack a head or a tail. Without a header, the graph's relation labels identify the columns."""

    entities: Container[str]
    relations: Container[str]
    nullable_roles = (*TRIPLE_ROLES, "head_type", "tail_type", "node", "name")

    def has_known_names(self, row: Row) -> bool:
        if not (names.is_triple_header(row) or _find_query_columns(row)):
            return False
        return not (self.is_data_row(row) and any(cell.strip() in self.entities for cell in row))

    def is_data_row(self, row: Row) -> bool:
        return any(map(self._is_relation, row))

    def select_columns(self, sample: TableSample) -> ColumnMapping:
        header = sample.header or []
        requested = self.find_requested_columns(sample, 2, 3)
        require(
            len(set(requested)) == len(requested),
            f"{sample.source_name}: prepare.columns selects the same column twice.",
        )
        if len(requested) == 3 or (not requested and names.is_triple_header(header)):
            indices = dict(zip(TRIPLE_ROLES, requested or infer_triple_columns(sample, set()), strict=True))
        elif requested:
            indices = self._infer_from_relation(sample, requested)
        else:
            indices = _find_query_columns(header) or self._infer_from_relation(sample, list(range(sample.column_count)))
        if header:
            indices |= find_node_columns(header) | find_type_columns(header, indices)
        return ColumnMapping(indices, has_literals=names.is_kgtk_header(header))

    def _is_relation(self, cell: str) -> bool:
        return cell in self.relations or cell.strip() in self.relations

    def _infer_from_relation(self, sample: TableSample, columns: list[int]) -> dict[str, int]:
        """Find which of `columns` holds a known relation. The previous one is the head, and the next one the tail."""
        non_empty = {index for index in columns if sample.first_row[index].strip()}
        for middle in [*range(1, len(columns)), 0]:
            role_positions = zip(TRIPLE_ROLES, range(middle - 1, middle + 2), strict=True)
            indices = {role: columns[position] for role, position in role_positions if 0 <= position < len(columns)}
            if self._is_relation(sample.first_row[columns[middle]]) and non_empty <= set(indices.values()):
                return indices
        raise UserError(
            f"{sample.name_row(0)}: {sample.first_row!r:.200} is not a header, and has none of the graph's relations "
            "in the relation position. Order the columns as (head, relation, tail), (head, relation) or (relation, "
            "tail), name them in a header, or specify them with --prepare.columns."
        )


class PositiveTripleSchema(QuerySchema):
    """Complete triples that are assumed to be true. Rows that a truth column marks as false are skipped."""

    min_columns = 3

    def select_columns(self, sample: TableSample) -> ColumnMapping:
        mapping = super().select_columns(sample)
        auxiliary = self.find_auxiliary_columns(sample)
        if self.config.truth is None:
            auxiliary = find_truth_columns(sample, set(mapping.indices.values()))
        return replace(mapping, indices={**mapping.indices, **auxiliary})


def _find_query_columns(header: Row) -> dict[str, int]:
    """Map roles to column indices if `header` names exactly a relation and one of head and tail, else return {}."""
    matches = [(role, index) for index, name in enumerate(header) if (role := names.infer_role(name))]
    indices = dict(matches)
    return indices if "relation" in indices and len(indices) == len(matches) == 2 else {}


@dataclass
class CandidateSchema(TableSchema):
    """A list of entities: one label per line, or a table in which exactly one column holds entity labels."""

    entities: Container[str]
    min_columns = 1

    def has_known_names(self, row: Row) -> bool:
        return any(names.normalise_name(cell) in names.ID_NAMES for cell in row) and not self.is_data_row(row)

    def is_data_row(self, row: Row) -> bool:
        return any(cell in self.entities for cell in row)

    def select_columns(self, sample: TableSample) -> ColumnMapping:
        indices = self.find_requested_columns(sample, 1) or sample.find_non_empty()
        if len(indices) > 1:
            indices = [index for index in indices if sample.first_row[index] in self.entities]
        require(
            len(indices) == 1,
            f"{sample.source_name}: cannot infer which of the columns {sample.top_row} lists the candidates. Write "
            "one label per line, or specify the column with --prepare.columns.",
        )
        return ColumnMapping({"entity": indices[0]})


class DisplayNameSchema(TableSchema):
    """Rows of an id and its display name."""

    nullable_roles = ("name",)

    def has_known_names(self, row: Row) -> bool:
        return bool(_find_id_and_name_columns(row))

    def select_columns(self, sample: TableSample) -> ColumnMapping:
        indices = _find_id_and_name_columns(sample.header or []) or sample.find_non_empty()
        require(
            len(indices) >= 2,
            f"{sample.source_name} has {len(indices)} column(s) and needs 2: id, name. Its first row is "
            f"{sample.top_row}.",
        )
        return ColumnMapping({"id": indices[0], "name": indices[1]})


def _find_id_and_name_columns(header: Row) -> list[int]:
    """Return the indices of the id column and the display name column, or [] unless `header` names both."""
    id_columns = names.find_columns(header, names.ID_NAMES)[:1]
    name_columns = [i for i in names.find_columns(header, names.DISPLAY_NAME_COLUMNS) if i not in id_columns]
    return id_columns + name_columns[:1] if id_columns and name_columns else []
