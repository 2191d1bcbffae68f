"""Check that the tables of one graph have compatible headers, columns and quoting, and a plausible relation column."""

import re
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.columns.column_inference import TRIPLE_ROLES, format_column_advice
from wikikg_scale.data.columns.names import is_triple_header, normalise_name
from wikikg_scale.data.columns.triple_schema import MIN_SAMPLE_SIZE
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.label_encoding import EncodedColumn
from wikikg_scale.data.reader import TableReader
from wikikg_scale.errors import UserError, require


def check_table_consistency(splits: dict[str, list[TableReader]], config: PrepareConfig) -> None:
    """Raise a UserError if two non-empty tables were parsed in contradictory ways."""
    splits = {split: [part for part in parts if part.row_count] for split, parts in splits.items()}
    all_parts = list(chain(*splits.values()))
    by_quoting = {part.table.report.quoted: part.table.source_name for part in all_parts}
    require(
        config.quoted is not None or not {True, False} <= set(by_quoting),
        f"Quotes are CSV quoting in {by_quoting.get(True)} but part of the labels in {by_quoting.get(False)}. "
        "Pass --prepare.quoted false to keep all quotes in the labels, or quote both files alike.",
    )
    for parts in splits.values():
        _require_same_header(parts)
    if config.columns is None:
        _require_same_arity(all_parts, splits["train"])
        for split, parts in splits.items():
            _reject_missing_header(split, parts, all_parts)


def _require_same_header(parts: list[TableReader]) -> None:
    """Reject different headers within a split: the odd file may be something else, such as a model's predictions."""
    tables = [part.table for part in parts if part.table.header]
    distinct = list({frozenset(map(normalise_name, table.header or [])) - {""}: table for table in tables}.values())
    if len(distinct) > 1:
        raise UserError(
            f"{distinct[0].source_name} has the columns {distinct[0].header}, and {distinct[1].source_name} has "
            f"{distinct[1].header}. If both hold triples, give them the same header. Otherwise move one elsewhere."
        )


def _require_same_arity(all_parts: list[TableReader], train_parts: list[TableReader]) -> None:
    """Reject a mix of triples and pairs, and edge lists with different file names.

    Pairs next to triples may be display names or ids. Differently named edge lists may hold one relation each.
    """
    by_has_relation = {"relation" in part.mapping.indices: part.table.source_name for part in all_parts}
    require(
        len(by_has_relation) == 1,
        f"{by_has_relation.get(True)} holds triples, but {by_has_relation.get(False)} holds pairs. Move the file that "
        "is not part of the graph elsewhere.",
    )
    by_name = {re.sub(r"\d+", "", Path(part.table.source_name).name): part.table.source_name for part in train_parts}
    require(
        True in by_has_relation or len(by_name) == 1,
        f"{' and '.join(list(by_name.values())[:2])} are edge lists that may hold different relations. Add a relation "
        f"column. If there is only one relation, pass {_format_positions(train_parts[0])}.",
    )


def _reject_missing_header(split: str, split_parts: list[TableReader], all_parts: list[TableReader]) -> None:
    """Reject a headerless file if another in its split has a header, or if any file has its columns out of order."""
    headerless = [part for part in split_parts if part.table.hand_editable and not part.table.header]
    with_header = [part for part in all_parts if _get_indices(part) != sorted(_get_indices(part))]
    with_header += [part for part in split_parts if part not in headerless]
    if headerless and with_header:
        raise UserError(
            f"{with_header[0].table.source_name} has a header, but {headerless[0].table.source_name} does not. If the "
            f"latter is {split} data, add a header, or pass {_format_positions(with_header[0])} if both have the same "
            "column order. Otherwise move it elsewhere."
        )


def _get_indices(reader: TableReader) -> list[int]:
    return [reader.mapping.indices[role] for role in TRIPLE_ROLES if role in reader.mapping.indices]


def _format_positions(reader: TableReader) -> str:
    return "--prepare.columns " + ",".join(str(index + 1) for index in _get_indices(reader))


def check_relation_column(columns: dict[str, EncodedColumn], reader: TableReader) -> None:
    """Raise a UserError if the relation column of `reader` appears to be swapped with its head or tail column.

    `columns` holds the whole graph. A sample would not do, as the first rows of a sorted file are not representative.
    """
    if "relation" not in reader.mapping.indices:
        return
    head, relation, tail = (reader.column_references[index] for index in _get_indices(reader))
    relations = columns["relation"].labels
    has_header = is_triple_header(reader.table.header or [])
    swaps = {("tail", "head"): (head, tail, relation), ("head", "tail"): (relation, head, tail)}
    for (side, other_side), swapped in swaps.items():
        require(
            not _is_likelier_relation(columns[side].labels, relations, columns[other_side].labels, has_header),
            f"{reader.table.source_name}: column {relation} has {len(relations):,} labels, which look more like "
            f"entities than relations. {format_column_advice([swapped, swapped[::2], (head, relation, tail)])}",
        )


def _is_likelier_relation(candidate: pa.Array, current: pa.Array, entities: pa.Array, has_header: bool) -> bool:
    """Return whether the `candidate` labels are more likely to be the relations than the `current` ones.

    Relations are few, and rarely overlap with `entities`. The test is stricter if it would override a header.
    """
    if 4 * len(current) < min(len(candidate), len(entities)):
        return False
    overlap = _count_common_labels(current, entities)
    candidate_overlap = _count_common_labels(candidate, entities)
    if has_header:
        return candidate_overlap == 0 and overlap >= max(MIN_SAMPLE_SIZE, len(current) / 2) and not _is_numeric(current)
    is_significant = 2 * overlap >= len(entities) or (len(current) > len(candidate) and not _is_numeric(current))
    holds_entities = overlap >= max(2, 2 * candidate_overlap + 1) and is_significant
    has_too_many_labels = len(current) >= max(20, 5 * len(candidate)) and overlap >= candidate_overlap
    return holds_entities or has_too_many_labels


def _is_numeric(labels: pa.Array) -> bool:
    """Return whether most `labels` are integers. Entities and relations numbered from 0 overlap by coincidence."""
    return pc.mean(pc.ascii_is_decimal(labels)).as_py() > 0.5


def _count_common_labels(labels: pa.Array, other_labels: pa.Array) -> int:
    smaller, larger = sorted([labels, other_labels], key=len)
    return pc.sum(pc.is_in(larger, smaller), min_count=0).as_py()
