"""Drop and count the rows of a table that are not true triples: node records, literals and rows marked as false."""

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.cells import cast_to_text, is_blank
from wikikg_scale.data.columns.column_inference import BOOLEAN, FALSE
from wikikg_scale.data.columns.schema import ColumnMapping
from wikikg_scale.data.table import Block, ReadReport
from wikikg_scale.errors import UserError

KGTK_LITERAL = r"""^(".*|'.*'@[\w-]+|\^-?\d.*|@-?[\d.]+/-?[\d.]+|True|False)$"""
KGTK_NUMBER = r"^[-+]?\d[\d.]*([eE][-+]?\d+)?(\[.*\])?(Q\d+)?$"
KGTK_LABEL = r"""^["'](?P<name>.*)["'](?:@en[\w-]*)?$"""


def filter_triple_rows(block: Block, mapping: ColumnMapping, report: ReadReport) -> Block:
    """Apply the row filters to `block`, whose columns are named by role, and drop the columns that only they use."""
    roles = block.cells.column_names
    if "node" in roles:
        block = _drop_node_rows(block, report)
    if mapping.has_literals:
        block = _drop_literal_rows(block, report)
    for role in {"truth", "negated"}.intersection(roles):
        block = _drop_false_rows(block, role, report)
    filter_roles = {"truth", "negated", *(["node", "name"] if "node" in roles else [])}
    return block._replace(cells=block.cells.drop_columns(filter_roles.intersection(roles)))


def _get_text(block: Block, role: str) -> pa.ChunkedArray:
    return cast_to_text(block.cells[role], role, block.name_row)


def _drop_node_rows(block: Block, report: ReadReport) -> Block:
    """Drop the node records of a Neo4j export, and collect their display names."""
    is_node = pc.and_(is_blank(_get_text(block, "head")), is_blank(_get_text(block, "tail")))
    is_node = pc.and_not(is_node, is_blank(_get_text(block, "node")))
    if "name" in block.cells.column_names:
        names = pa.table({"id": _get_text(block, "node"), "name": _get_text(block, "name")})
        report.display_names.append(names.filter(is_node))
    return block.drop_rows(is_node, "rows that describe a node", report)


def _drop_literal_rows(block: Block, report: ReadReport) -> Block:
    """Drop the KGTK rows whose tail is a literal, and collect display names from the `label` rows.

    A numeric tail is a literal unless the row's head is numeric too, in which case both are entity ids.
    """
    head, tail = _get_text(block, "head"), _get_text(block, "tail")
    is_number = pc.and_not(pc.match_substring_regex(tail, KGTK_NUMBER), pc.match_substring_regex(head, KGTK_NUMBER))
    is_literal = pc.or_(pc.match_substring_regex(tail, KGTK_LITERAL), is_number).fill_null(False)
    is_label = pc.and_(is_literal, pc.equal(_get_text(block, "relation"), "label"))
    names = pc.struct_field(pc.extract_regex(tail.filter(is_label), KGTK_LABEL), "name")
    report.display_names.append(pa.table({"id": head.filter(is_label), "name": names}))
    return block.drop_rows(is_literal, "statements whose object is a literal", report)


def _drop_false_rows(block: Block, role: str, report: ReadReport) -> Block:
    """Drop the rows that the column `role` ("truth" or "negated") marks as false. An empty cell keeps its row."""
    values = pc.utf8_trim_whitespace(block.cells[role].cast(pa.large_string())).fill_null("")
    is_valid = pc.match_substring_regex(values, f"(?i)^({BOOLEAN.pattern}|)$")
    if (row := pc.index(is_valid, False).as_py()) >= 0:
        raise UserError(
            f"{block.name_row(row)}: {values[row].as_py()!r} is neither true nor false. If that column does not mark "
            "rows as true or false, pass --prepare.truth none."
        )
    is_false_value = pc.match_substring_regex(values, f"(?i)^({FALSE.pattern})$")
    is_false = is_false_value if role == "truth" else pc.and_not(pc.not_equal(values, ""), is_false_value)
    return block.drop_rows(is_false, "rows marked as false", report)
