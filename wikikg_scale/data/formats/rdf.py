"""RDF: N-Triples, N-Quads, Turtle, TriG, RDF/XML and JSON-LD. An entity's label is its IRI.

pyoxigraph parses each syntax and reserialises it as N-Quads, one block at a time. Arrow then splits the lines into
terms, which is twice as fast as converting each term to a Python object.
"""

import io
import re
import zlib
from collections.abc import Iterator
from functools import cache
from itertools import count, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.formats.text import decode_preview, detect_encoding
from wikikg_scale.data.limits import MAX_COMPRESSION_RATIO
from wikikg_scale.data.table import ROWS_PER_BLOCK, Block, ReadReport, Table, make_row_namer
from wikikg_scale.errors import UserError, require

EXTENSIONS = {"N_QUADS": {".nt", ".nq"}, "TRIG": {".ttl", ".trig", ".n3"}, "JSON_LD": {".jsonld"}}
"""The keys are members of `pyoxigraph.RdfFormat`. N-Quads is a superset of N-Triples, and TriG of Turtle."""
_COMMENTS = r"(?:\s*+#.*+)*+\s*+"
_NODE = r"(?:<[^<>\s]*>|_:\S+)"
SYNTAX_SIGNATURES = {
    "RDF_XML": re.compile(r"\s*(<[?!](?s:.*))?<(rdf:RDF|(\w+:)?RDF\s)"),
    "TRIG": re.compile(_COMMENTS + r"(?i:@?prefix +\S*: *<|@?base +<)"),
    "N_QUADS": re.compile(_COMMENTS + _NODE + r'[ \t]*<[^<>\s]*>[ \t]*(?:<|_:|").*\.[ \t]*(?:#.*)?(?:[\r\n]|$)'),
    "JSON_LD": re.compile(r'\s*\{\s*"@context"'),
}
"""A pattern for the start of a file in each syntax."""
NAME_PREDICATE = r"(?i)[#/](label|preflabel|name)>$"
"""Matches the predicates whose literal is used as a display name."""
ANONYMOUS_NODE = re.compile("_:[0-9a-f]{24,32}")
"""Matches the random id that the parser assigns to a blank node written as `[]`."""
BASE_IRI = "x-document:"
"""The base of relative IRIs. It is removed from their labels, which therefore do not depend on the file's location."""


def _detect_syntax(first_bytes: bytes, extensions: list[str]) -> str | None:
    text = decode_preview(first_bytes)
    by_content = [syntax for syntax, signature in SYNTAX_SIGNATURES.items() if signature.match(text)]
    by_extension = [syntax for syntax, known in EXTENSIONS.items() if known.intersection(extensions)]
    if by_content == ["N_QUADS"] and by_extension == ["TRIG"]:  # Turtle can start with an N-Triples statement.
        return "TRIG"
    return next(iter(by_content + by_extension), None)


def matches_format(first_bytes: bytes, extensions: list[str], config: PrepareConfig) -> bool:
    return config.delimiter is None and config.columns is None and _detect_syntax(first_bytes, extensions) is not None


def read_table(file: SourceFile, stream: io.BufferedReader, schema: TableSchema) -> Table:
    first_bytes = stream.peek()
    syntax = _detect_syntax(first_bytes, [extension.lower() for extension in file.relative_path.suffixes[-2:]])
    encoding = detect_encoding(first_bytes, schema.config.encoding)
    source = stream if encoding == "utf-8" else io.TextIOWrapper(stream, encoding)
    if syntax == "RDF_XML":
        _check_entity_expansion(decode_preview(first_bytes), file.source_name)
    report = ReadReport()
    blocks = _iter_blocks(source, str(syntax), file.source_name, report)
    blocks = _scope_blank_nodes(blocks, syntax, f"{zlib.crc32(first_bytes):08x}", schema.blank_nodes, report)
    return Table(file.source_name, ["head", "relation", "tail"], blocks, report)


def _check_entity_expansion(prolog: str, source_name: str) -> None:
    """Reject XML entities that expand excessively. The parser expands each at its declaration, with no limit."""
    lengths: dict[str, int] = {}
    for name, value in re.findall(r'<!ENTITY\s*%?\s*(\S+)\s+"([^"]*)"', prolog):
        lengths[name] = len(value) + sum(lengths.get(reference, 0) for reference in re.findall("&([^;]*);", value))
        require(
            lengths[name] <= len(value) or lengths[name] <= MAX_COMPRESSION_RATIO * len(f"&{name};"),
            f"{source_name}: the XML entity &{name}; expands to more than {MAX_COMPRESSION_RATIO} times its size.",
        )


def _iter_blocks(source: IO[Any], syntax: str, source_name: str, report: ReadReport) -> Iterator[Block]:
    import pyoxigraph

    # Parse leniently: published dumps contain IRIs that the standard forbids, and any text is a valid label.
    quads = pyoxigraph.parse(source, getattr(pyoxigraph.RdfFormat, syntax), base_iri=BASE_IRI, lenient=True)
    triple_count = 0
    try:
        while data := pyoxigraph.serialize(islice(quads, ROWS_PER_BLOCK), format=pyoxigraph.RdfFormat.N_QUADS):
            cells = _parse_nquads(re.sub(f"<{BASE_IRI}(?!>)".encode(), b"<", data), source_name, report)
            yield Block(cells, make_row_namer(f"{source_name}, triple", triple_count + 1))
            triple_count += len(cells)
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"{source_name} is not well-formed RDF: {getattr(error, 'msg', error)}") from None


def _parse_nquads(nquads: bytes, source_name: str, report: ReadReport) -> pa.Table:
    """Return the statements that link two nodes. Count the others in `report`, and collect their display names."""
    lines = pc.split_pattern(pa.array([nquads[:-1]], pa.large_string()), "\n").flatten()
    terms = pc.split_pattern(lines, " ", max_splits=3)
    subjects, predicates, objects = (pc.list_element(terms, index) for index in range(3))
    is_edge = pc.invert(pc.or_(pc.starts_with(objects, '"'), pc.starts_with(objects, "<<")))
    if is_edge.false_count:
        report.skipped_rows["statements whose object is a literal"] += is_edge.false_count
        is_name = pc.and_not(pc.match_substring_regex(predicates, NAME_PREDICATE), is_edge)
        report.display_names.append(_extract_display_names(lines.filter(is_name)))
    columns = [_convert_terms(column.filter(is_edge), source_name) for column in (subjects, predicates, objects)]
    return pa.table(columns, ["head", "relation", "tail"])


def _convert_terms(terms: pa.Array, source_name: str) -> pa.Array:
    """Convert RDF terms to labels: an IRI loses its angle brackets, and a blank node stays `_:name`."""
    is_valid = pc.or_(pc.starts_with(terms, "_:"), pc.and_(pc.starts_with(terms, "<"), pc.ends_with(terms, ">")))
    invalid = terms.filter(pc.invert(is_valid))[:1].to_pylist()
    require(not invalid, f"{source_name} is not well-formed RDF: an IRI contains a space, at {''.join(invalid)!r}.")
    return pc.ascii_trim(terms, "<>")


def _extract_display_names(lines: pa.Array) -> pa.Table:
    """Extract (id, name) rows from the N-Quads `lines` whose literal is in English or has no language tag."""
    pattern = r'^<?(?P<id>[^ >]*)>? \S+ "(?P<name>(?:[^"\\]|\\.)*)"(?:@en\S*|\^\^\S+)? '
    matches = pc.extract_regex(lines, pattern).drop_null()
    names = pc.replace_substring_regex(matches.field("name"), r'\\(["\\])', r"\1")
    return pa.table({"id": matches.field("id"), "name": names})


def _scope_blank_nodes(
    blocks: Iterator[Block], syntax: str | None, file_id: str, used_labels: set[str], report: ReadReport
) -> Iterator[Block]:
    """Number anonymous nodes, and rename the blank nodes that other documents use. The parser's renaming is random."""
    numbers = count()

    @cache
    def assign_label(node: str) -> str:
        label = f"_:{file_id}-{next(numbers)}" if syntax != "N_QUADS" and ANONYMOUS_NODE.fullmatch(node) else node
        while label in used_labels:
            label += f"-{file_id}"
        used_labels.add(label)
        return label

    def relabel_column(cells: pa.Table, index: int) -> pa.Table:
        nodes = cells[index].combine_chunks()
        is_blank_node = pc.starts_with(nodes, "_:")
        labels = pa.array(map(assign_label, nodes.filter(is_blank_node).to_pylist()), nodes.type)
        return cells.set_column(index, cells.column_names[index], pc.replace_with_mask(nodes, is_blank_node, labels))

    for block in blocks:
        yield block._replace(cells=relabel_column(relabel_column(block.cells, 0), 2))
    report.display_names = [relabel_column(names, 0) for names in report.display_names]
