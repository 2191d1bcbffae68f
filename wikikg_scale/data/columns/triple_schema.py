"""The schema of a table of triples: its head, relation and tail columns, and its time, truth and type columns."""

import re
from collections.abc import Sequence

from wikikg_scale.data.columns import names
from wikikg_scale.data.columns.column_inference import (
    BOOLEAN,
    TRIPLE_ROLES,
    format_truth_advice,
    infer_triple_columns,
    parse_truth_values,
)
from wikikg_scale.data.columns.schema import ColumnMapping, Row, TableSample, TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.errors import UserError, require

EDGE_LIST_RELATION = "edge"
"""The label of an edge list's single relation."""
DEFAULT_HEADER = re.compile(r"(|_c|col)0,\1[1](,\1\d+)*|(v|x|col|column ?|field)1,\3[2](,\3\d+)*", re.IGNORECASE)
"""The comma-joined column names that pandas, R and spreadsheets generate for unnamed columns."""
DIGIT = re.compile(r"\d")
MIN_SAMPLE_SIZE = 5
"""The number of rows or labels below which a heuristic is not trusted."""


class TripleSchema(TableSchema):
    """Triples, or the pairs of an edge list. Tables with the same header get the same column mapping."""

    nullable_roles = ("head_type", "tail_type", "node", "name")

    def __init__(self, config: PrepareConfig) -> None:
        super().__init__(config)
        self._mapping_by_header: dict[tuple[str, ...], ColumnMapping] = {}
        self._first_column_count = 0

    def has_known_names(self, row: Row) -> bool:
        return names.is_triple_header(row)

    def detect_header(self, first_row: Row, next_rows: Sequence[Row], location: str, diagnostics: list[str]) -> bool:
        """Detect a header by its column names, and by the rule that those do not recur as labels in `next_rows`."""
        ambiguity_error = (
            f"{location}: {list(first_row)} may be a header or a triple. Specify which with --prepare.header true or "
            "false."
        )
        next_rows = [row for row in next_rows if row != first_row and len(row) == len(first_row)]
        labels = {cell.strip() for row in next_rows for cell, top in zip(row, first_row, strict=True) if top.strip()}
        cells = [cell.strip() for cell in first_row if cell.strip()]
        if self.is_header(first_row):
            for index in names.find_columns(first_row, names.RELATION_NAMES)[:1]:
                name_is_relation = any(row[index] == first_row[index] for row in next_rows)
                require(
                    not name_is_relation
                    or (len(next_rows) >= MIN_SAMPLE_SIZE and len(labels.intersection(cells)) == 1),
                    ambiguity_error,
                )
            return True
        pairs = names.find_entity_columns(cells)
        resembles_triple = len(cells) == 3 and pairs in ([(0, 2)], [(2, 0)])
        if pairs and not resembles_triple:
            return not all(cells[index] in labels for index in pairs[0])
        is_default_header = DEFAULT_HEADER.fullmatch(",".join(cells))
        if is_default_header and len(first_row) > 3 and not first_row[0]:  # The empty cell heads pandas' index.
            return True
        if not next_rows or labels.intersection(cells):
            return False
        if is_default_header:
            return not all(label.isdecimal() for label in labels if label)
        if len(next_rows) >= MIN_SAMPLE_SIZE and (pairs or _resembles_header(first_row, next_rows)):
            diagnostics.append(f"the first row, {cells}, is read as a header")
            return True
        require(sum(names.infer_role(cell) is not None for cell in cells) < 2, ambiguity_error)
        if not all(map(DIGIT.search, cells)):
            diagnostics.append(
                f"the first row, {cells}, is read as data, although its labels occur in none of the next rows; "
                "if it is a header, pass --prepare.header true"
            )
        return False

    def select_columns(self, sample: TableSample) -> ColumnMapping:
        header = tuple(sample.header or ())
        if not header or header not in self._mapping_by_header:
            self._mapping_by_header[header] = self._infer_mapping(sample)
        return self._mapping_by_header[header]

    def _infer_mapping(self, sample: TableSample) -> ColumnMapping:
        auxiliary = self.find_auxiliary_columns(sample)
        self._first_column_count = last = self._first_column_count or sample.column_count
        # In triple classification benchmarks, valid and test have a truth column after the columns of train.
        has_extra_column = sample.header is None and sample.column_count == last + 1
        if self.config.truth is None and has_extra_column and True in parse_truth_values(sample, last):
            auxiliary["truth"] = last
        assignment = self.find_requested_columns(sample, 2, 3) or infer_triple_columns(sample, set(auxiliary.values()))
        roles = TRIPLE_ROLES if len(assignment) == 3 else ("head", "tail")
        indices = dict(zip(roles, assignment, strict=True)) | auxiliary
        require(
            len(set(indices.values())) == len(indices),
            f"{sample.source_name}: prepare.columns, prepare.time and prepare.truth select the same column twice.",
        )
        constants = {} if "relation" in indices else {"relation": EDGE_LIST_RELATION}
        if self.config.truth is None:
            indices |= find_truth_columns(sample, set(indices.values()))
        if sample.header is None:
            require(
                all(sample.first_row[index].strip() or index in sample.column_errors for index in assignment)
                or not sample.hand_editable,
                f"{sample.name_row(0)}: {sample.first_row} has an empty cell. Fill it in, or skip a title with "
                "--prepare.skip_lines.",
            )
            return ColumnMapping(indices, constants)
        indices |= find_node_columns(sample.header) | find_type_columns(sample.header, indices)
        id_spaces = {f"{side}_type": names.parse_id_space(sample.header[indices[side]]) for side in ("head", "tail")}
        constants |= {role: id_space for role, id_space in id_spaces.items() if id_space}
        return ColumnMapping(indices, constants, has_literals=names.is_kgtk_header(sample.header))


def _resembles_header(first_row: Row, next_rows: Sequence[Row]) -> bool:
    """Return whether `first_row` names a relation column, or has no digit while a column has one in all `next_rows`."""
    if any(names.normalise_name(cell) in ("relation", "predicate", "relationship") for cell in first_row):
        return True
    return not any(map(DIGIT.search, first_row)) and any(
        all(map(DIGIT.search, column)) for column in zip(*next_rows, strict=True)
    )


def find_truth_columns(sample: TableSample, excluded: set[int]) -> dict[str, int]:
    """Find the boolean columns outside `excluded` that mark rows as true (`truth`) or, in KGX, as false (`negated`)."""
    if sample.header is None and (advice := format_truth_advice(sample, excluded)):
        raise UserError(f"{sample.source_name} has an unused column of truth values. {advice}")
    indices = {}
    for index, name in enumerate(map(names.normalise_name, sample.header or [])):
        if index not in excluded and name in (*names.TRUTH_NAMES, "negated") and sample.matches_all(index, BOOLEAN):
            indices["negated" if name == "negated" else "truth"] = index
    return indices


def find_node_columns(header: Row) -> dict[str, int]:
    """Find the node id and display name columns of a Neo4j APOC export, which has nodes and edges in one table."""
    if not {"_id", "_start", "_end"} <= set(header):
        return {}
    name_columns = names.find_columns(header, names.DISPLAY_NAME_COLUMNS)
    return {"node": header.index("_id")} | ({"name": name_columns[0]} if name_columns else {})


def find_type_columns(header: Row, selected: dict[str, int]) -> dict[str, int]:
    """Find the type column of each `selected` entity column, such as `head_type` for `head_id`.

    Returns {} unless every selected entity column has one.
    """
    stems = {side: names.get_stem(header[selected[side]]) for side in ("head", "tail") if side in selected}
    matches = {side: names.find_columns(header, [stem + "type"] if stem else []) for side, stem in stems.items()}
    return {f"{side}_type": indices[0] for side, indices in matches.items()} if all(matches.values()) else {}
