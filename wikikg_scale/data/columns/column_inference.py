"""Infer the head, relation and tail columns of a table from both their names and their values.

An assignment is a list of column indices: [head, relation, tail], or [head, tail] for an edge list. If several
assignments are plausible, inference raises a UserError that lists them.
"""

import re
from collections.abc import Sequence

from wikikg_scale.data.columns import names
from wikikg_scale.data.columns.schema import TableSample
from wikikg_scale.errors import UserError, require

TRIPLE_ROLES = ("head", "relation", "tail")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
INTEGER = re.compile(r"[-+]?\d+")
DATE = re.compile(r"(1\d|20)\d\d(\.0|[-/]\d\d?\b.*)?|\d\d?[./-]\d\d?[./-]\d{4}")
FALSE = re.compile(r"(0|-1)(\.0)?|false|no", re.IGNORECASE)
BOOLEAN = re.compile(FALSE.pattern + r"|\+?1(\.0)?|true|yes", re.IGNORECASE)
DIRECTION = re.compile(r"(un)?directed|mutual", re.IGNORECASE)
"""The values of Gephi's `Type` column."""
MIN_ROW_ID_COUNT = 20
"""A column with at least this many values, all unique, is a row id rather than the relation."""


def format_column_advice(choices: Sequence[Sequence[str]]) -> str:
    """Format a sentence that offers each of `choices`, a list of column references, as `--prepare.columns`."""
    options = [
        f"--prepare.columns {','.join(choice)}" + ("" if len(choice) == 3 else " (head and tail, with one relation)")
        for choice in choices
    ]
    return f"Specify the head, relation and tail: {'; or '.join(options)}."


def format_ambiguity_error(sample: TableSample, cause: str, assignments: Sequence[Sequence[int]]) -> str:
    choices = [[sample.column_references[index] for index in assignment] for assignment in assignments]
    return f"{sample.source_name}: {cause}. {format_column_advice(choices)}"


def infer_triple_columns(sample: TableSample, excluded: set[int]) -> list[int]:
    """Return the only plausible assignment. `excluded` holds the columns that the settings give another role."""
    header = sample.header or []
    if {"_start", "_type", "_end"} <= set(header):  # A Neo4j export, whose property columns can have any name.
        return [header.index(name) for name in ("_start", "_type", "_end")]
    pairs = [pair for pair in names.find_entity_columns(header) if excluded.isdisjoint(pair)]
    assignment = _infer_from_names(sample, pairs, excluded) if pairs else _infer_from_order(sample, excluded)
    normalised = [names.normalise_name(name) for name in header]
    for name in filter(None, (normalised[index] for index in assignment if header)):
        require(
            normalised.count(name) == 1,
            f"{sample.source_name} has several columns called {name!r}. Choose by position with --prepare.columns.",
        )
    return assignment


def _infer_from_names(sample: TableSample, pairs: list[tuple[int, int]], excluded: set[int]) -> list[int]:
    """Infer the assignment, given `pairs`: the (head, tail) column indices that the header suggests."""
    intervals = [pair for pair in pairs if _is_interval(sample, pair, NUMBER) or _is_interval(sample, pair, DATE)]
    pairs = [pair for pair in pairs if pair not in intervals] or pairs
    head, tail = pairs[0]
    excluded = excluded | {index for pair in pairs + intervals for index in pair}
    candidates = names.find_columns(sample.top_row, names.RELATION_NAMES)
    relations = _filter_relation_columns(sample, [index for index in candidates if index not in excluded])
    remaining = [
        index
        for index in sample.find_non_empty()
        if index not in excluded and not _is_metadata(sample, index, pairs[0])
    ]
    is_between = tail == head + 2 and remaining == [head + 1]
    if not relations and is_between and (sample.column_count == 3 or names.infer_role(sample.top_row[head + 1])):
        relations = remaining

    assignments = [[first, *relations[:1], last] for first, last in pairs]
    assignments += [[head, relation, tail] for relation in relations[1:]]
    if all(sample.matches_all(index, DIRECTION) for index in relations):
        assignments += [
            [head, index, tail] for index in remaining if index not in relations and not _is_row_id(sample, index)
        ]
    unrecognised = [index for index in remaining if names.infer_role(sample.top_row[index]) is None]
    assignments += [
        [first, *relations[:1], last] for first, last in _find_alternative_pairs(sample, pairs[0], unrecognised)
    ]
    if len(assignments) > 1:
        raise UserError(format_ambiguity_error(sample, "the roles of its columns are ambiguous", assignments))
    return assignments[0]


def _filter_relation_columns(sample: TableSample, candidates: list[int]) -> list[int]:
    """Return the `candidates`, columns named like a relation, whose values are plausible relations, best first.

    Columns that encode the same relations count as one.
    """
    name = {index: names.normalise_name(sample.top_row[index]) for index in candidates}
    ambiguous = {index for index in candidates if name[index] in names.AMBIGUOUS_RELATION_NAMES}
    if {"h", "s"} & set(names.index_header(sample.top_row)):
        ambiguous -= {index for index in candidates if name[index] in ("r", "p")}
    possible = [index for index in candidates if sample.get_values(index) and not _is_float_column(sample, index)]
    possible = [index for index in possible if not (index in ambiguous and _is_row_id(sample, index))]
    if not possible:
        return [index for index in candidates if index not in ambiguous][:1]
    # KGX has a `relation` column too, but `predicate` is the one to use.
    if "predicate" in name.values() and "subject" in names.index_header(sample.top_row):
        return [index for index in candidates if name[index] == "predicate"]

    def has_other_role(index: int) -> bool:
        is_truth = name[index] in names.TRUTH_NAMES and sample.matches_all(index, BOOLEAN)
        is_edge_id = _is_row_id(sample, index) and not all(map(sample.is_unique, possible))
        return is_truth or is_edge_id or sample.matches_all(index, DIRECTION)

    plausible = [index for index in possible if not has_other_role(index)]
    if not plausible:
        return [index for index in possible if name[index] not in names.TRUTH_NAMES][:1]
    best, *rest = [index for index in plausible if index not in ambiguous] or plausible
    rest = [index for index in rest if names.RELATION_NAMES[name[index]] != names.RELATION_NAMES[name[best]]]
    return [best, *(index for index in rest if not _are_equivalent(sample, best, index))]


def _find_alternative_pairs(
    sample: TableSample, pair: tuple[int, int], unrecognised: list[int]
) -> list[tuple[int, int]]:
    """Return (head, tail) pairs that use the `unrecognised` columns and suit the values better than `pair`.

    This applies if `pair` is a `from` and `to` of dates, or if its head is a `source` that records provenance.
    """
    head, tail = pair
    if len(unrecognised) > 1 and _is_interval(sample, pair, DATE):
        return [(unrecognised[0], unrecognised[-1])]
    source_count = len(sample.get_unique(head))
    if (
        names.normalise_name(sample.top_row[head]) != "source"
        or source_count > 5
        or sample.get_unique(head) & sample.get_unique(tail)
    ):
        return []
    return [(index, tail) for index in unrecognised if len(sample.get_unique(index)) > 2 * source_count]


def _infer_from_order(sample: TableSample, excluded: set[int]) -> list[int]:
    """Assign two or three columns by their order, provided that no column name contradicts it."""
    assignment = [index for index in sample.find_non_empty() if index not in excluded]
    if sample.header and len(assignment) > 3 and not sample.header[0].strip():  # The row index of pandas or R.
        assignment = [index for index in assignment if index != 0]
    require(
        len(assignment) >= 2,
        f"{sample.source_name} has {len(assignment)} column(s), and needs a head and a tail. Its first row is "
        f"{sample.top_row}. If it is text with another delimiter, specify that with --prepare.delimiter.",
    )
    roles = TRIPLE_ROLES if len(assignment) == 3 else ("head", "tail")
    header_roles = [names.infer_role(name) for name in sample.header or [""] * sample.column_count]
    if len(assignment) > 3 or any(
        header_roles[index] not in (None, role) for index, role in zip(assignment, roles, strict=True)
    ):
        suggestion = _suggest_assignment(sample, assignment, header_roles)
        cause = f"cannot infer the head, relation and tail from the columns {sample.top_row}"
        raise UserError(
            f"{format_ambiguity_error(sample, cause, [suggestion])} If those are the wrong columns, give others, by "
            f"name or by 1-based position. {format_truth_advice(sample, {*suggestion, *excluded})}".strip()
        )
    if len(assignment) == 2:  # With an empty column between the two, the rows may be triples that lack a relation.
        is_adjacent = excluded.issuperset(range(assignment[0] + 1, assignment[1]))
        require(is_adjacent, format_ambiguity_error(sample, "the relation column is empty", [assignment]))
    elif _is_float_column(sample, assignment[2]):
        if sample.get_unique(assignment[0]) & sample.get_unique(assignment[1]):
            return assignment[:2]
        cause = f"column {sample.column_references[assignment[2]]} looks like edge weights"
        require(
            len(sample.get_unique(assignment[1])) <= 3,
            format_ambiguity_error(sample, cause, [assignment[:2], assignment]),
        )
    return assignment


def _suggest_assignment(sample: TableSample, columns: list[int], header_roles: list[str | None]) -> list[int]:
    """Give each role the column that is named for it, or else the next one that does not look like metadata."""
    roles = TRIPLE_ROLES if len(columns) > 2 else ("head", "tail")
    named = {header_roles[index]: index for index in reversed(columns) if header_roles[index] in roles}
    others = [index for index in columns if index not in named.values()]
    others.sort(key=lambda index: _is_float_column(sample, index) or _is_row_id(sample, index))
    unnamed = iter(sorted(others[: len(roles) - len(named)]))
    return [named[role] if role in named else next(unnamed) for role in roles]


def parse_truth_values(sample: TableSample, index: int) -> set[bool]:
    """Return the distinct truth values in column `index`, or an empty set if it holds anything else."""
    values = sample.get_unique(index) if sample.matches_all(index, BOOLEAN) else ()
    return {not FALSE.fullmatch(value.strip()) for value in values}


def format_truth_advice(sample: TableSample, excluded: set[int]) -> str:
    """Offer as `prepare.truth` a column outside `excluded` that holds both true and false. Return "" if none does."""
    for index, column in enumerate(sample.column_references):
        if index not in excluded and parse_truth_values(sample, index) == {True, False}:
            return f"If column {column} marks false rows, add --prepare.truth {column}; else --prepare.truth none."
    return ""


def _is_metadata(sample: TableSample, index: int, pair: tuple[int, int]) -> bool:
    """Return whether column `index` is a weight, a date or an attribute of the (head, tail) columns `pair`."""
    name = names.normalise_name(sample.top_row[index])
    stems = [names.get_stem(sample.top_row[column]) for column in pair]
    is_entity_attribute = any(name == stem + suffix for stem in stems for suffix in (*names.SUFFIXES, "type"))
    return bool(is_entity_attribute or names.EDGE_ATTRIBUTE_NAME.fullmatch(name) or _is_float_column(sample, index))


def _is_float_column(sample: TableSample, index: int) -> bool:
    return sample.matches_all(index, NUMBER) and not sample.matches_all(index, INTEGER)


def _is_row_id(sample: TableSample, index: int) -> bool:
    has_id_name = names.normalise_name(sample.top_row[index]).endswith("id")
    return sample.is_unique(index) and (has_id_name or len(sample.get_values(index)) >= MIN_ROW_ID_COUNT)


def _is_interval(sample: TableSample, pair: tuple[int, int], pattern: re.Pattern[str]) -> bool:
    """Return whether the columns `pair` look like a from/to or start/end range of values that match `pattern`."""
    has_interval_name = names.normalise_name(sample.top_row[pair[0]]) in ("from", "start")
    return has_interval_name and all(sample.matches_all(index, pattern) for index in pair)


def _are_equivalent(sample: TableSample, index: int, other_index: int) -> bool:
    """Return whether the values of two columns correspond one to one, as two encodings of the relations would."""
    pairs = set(zip(sample.get_values(index), sample.get_values(other_index), strict=False))
    return 1 < len(pairs) == len(sample.get_unique(index)) == len(sample.get_unique(other_index))
