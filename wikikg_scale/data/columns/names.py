"""Conventional column names for each role. All comparisons use the result of `normalise_name`."""

import re
from collections.abc import Iterable, Sequence
from itertools import product

SUFFIXES = ("", "s", "id", "entity", "entityid", "node", "nodeid", "uri", "name", "label", "index")
"""Suffixes that may follow a name's stem, as in `head_id`, in order of preference."""


def _parse_pairs(text: str) -> list[tuple[str, str]]:
    return [(pair.partition("/")[0], pair.partition("/")[2]) for pair in text.split()]


def _add_suffixes(stems: str, suffixes: Sequence[str] = SUFFIXES) -> list[str]:
    return [stem + suffix for stem in stems.split() for suffix in suffixes]


PRIMARY_ENTITY_STEMS = _parse_pairs("head/tail subject/object")
"""The (head, tail) stems that take precedence. Next to these, a `source` column records provenance."""
ENTITY_STEMS = PRIMARY_ENTITY_STEMS + _parse_pairs(
    "source/target src/dst from/to h/t s/o subj/obj sub/obj lhs/rhs entity1/entity2 e1/e2 node1/node2 start/end "
    "xindex/yindex"
)
MIXED_ENTITY_STEMS = list(product(["head", "subject", "source"], ["tail", "object", "target", "destination"]))
NUMBERED_ENTITY_STEMS = [
    (stem + first, stem + second)
    for stem in ("node", "entity", "id", "protein", "gene", "drug", "user")
    for first, second in ("12", "ab")
]
"""Entity labels can look like these too, so they indicate a header only in a table's first row."""

_RELATION_STEMS = "relation predicate relationship rel pred property edge metaedge type label r p"
RELATION_NAMES = {stem + suffix: stem for stem in _RELATION_STEMS.split() for suffix in (*SUFFIXES[:-1], "type")}
"""Maps each name of a relation column to its stem, in order of preference."""
AMBIGUOUS_RELATION_NAMES = {"edge", "edgeid", *_add_suffixes("type label r p", (*SUFFIXES, "type"))}
"""Relation names that are also common for columns with other content."""

EDGE_ATTRIBUTE_NAME = re.compile(
    r".*(weight|score|confidence|prob|probability|count|time|timestamp|date|year)|w|ts|id|"
)
TRUTH_NAMES = {"label", "truth", "groundtruth", "istrue", "correct", "iscorrect", "y"}
ID_NAMES = _add_suffixes("id entity qid label", ("", "id"))
DISPLAY_NAME_COLUMNS = ["name", "displayname", "title", "label"]

_HEAD_NAMES = {stem + suffix for stem, _ in ENTITY_STEMS + NUMBERED_ENTITY_STEMS for suffix in SUFFIXES}
_TAIL_NAMES = {
    stem + suffix for _, stem in ENTITY_STEMS + MIXED_ENTITY_STEMS + NUMBERED_ENTITY_STEMS for suffix in SUFFIXES
}
_NEO4J_NAME = re.compile(r".*:((?:START_|END_)?ID)(?:\((.+)\))?")


def normalise_name(name: str) -> str:
    """Casefold `name` and remove its punctuation. Neo4j's `person:START_ID(Person)` becomes `startid`."""
    neo4j = _NEO4J_NAME.fullmatch(name.strip())
    return re.sub(r"[\W_]", "", neo4j[1] if neo4j else name).casefold()


def get_stem(name: str) -> str:
    return re.sub("(id|index|name)$", "", normalise_name(name))


def parse_id_space(name: str) -> str | None:
    """Return the Neo4j id space of a column name, such as `Person` for `:START_ID(Person)`, or None."""
    neo4j = _NEO4J_NAME.fullmatch(name.strip())
    return neo4j[2] if neo4j else None


def index_header(header: Sequence[str]) -> dict[str, int]:
    """Map each normalised name in `header` to the index of its first column."""
    return {normalise_name(name): index for index, name in reversed(list(enumerate(header)))}


def infer_role(name: str) -> str | None:
    """Return "head", "relation" or "tail" if `name` is a conventional name for that role, else None."""
    roles = {"head": _HEAD_NAMES, "relation": RELATION_NAMES, "tail": _TAIL_NAMES}
    return next((role for role, names in roles.items() if normalise_name(name) in names), None)


def _match_entity_stems(header: Sequence[str], stems: Sequence[tuple[str, str]]) -> list[tuple[int, int]]:
    """Return the (head, tail) column indices for each pair of `stems` in `header`, preferring equal suffixes."""
    indices = index_header(header)
    if _HEAD_NAMES.isdisjoint(indices):
        return []
    pairs = []
    for head, tail in stems:
        head_suffixes = [suffix for suffix in SUFFIXES if head + suffix in indices]
        tail_suffixes = [suffix for suffix in SUFFIXES if tail + suffix in indices]
        suffix_pairs = sorted(product(head_suffixes, tail_suffixes), key=lambda pair: pair[0] != pair[1])
        if suffix_pairs:
            pairs.append((indices[head + suffix_pairs[0][0]], indices[tail + suffix_pairs[0][1]]))
    return list(dict.fromkeys(pairs))


def find_entity_columns(header: Sequence[str]) -> list[tuple[int, int]]:
    """Return the candidate (head, tail) column indices from the highest-priority list of stems that has a match."""
    matches = (
        _match_entity_stems(header, stems)
        for stems in (PRIMARY_ENTITY_STEMS, ENTITY_STEMS, NUMBERED_ENTITY_STEMS, MIXED_ENTITY_STEMS)
    )
    return next(filter(None, matches), [])


def find_columns(header: Sequence[str], candidates: Iterable[str]) -> list[int]:
    """Return the indices of the columns that have one of the normalised names `candidates`, in the order of those."""
    indices = index_header(header)
    return [indices[name] for name in candidates if name in indices]


def is_triple_header(row: Sequence[str]) -> bool:
    """Return whether `row` has conventional names for a head, a relation and a tail."""
    return bool(_match_entity_stems(row, ENTITY_STEMS + MIXED_ENTITY_STEMS) and find_columns(row, RELATION_NAMES))


def is_kgtk_header(header: Sequence[str]) -> bool:
    return {"node1", "label", "node2"} <= set(header)
