"""Sample triples with labels that are hard to parse, and helpers to write, import and inspect them."""

import csv
import io

import numpy as np

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.data.table_loader import read_triples
from wikikg_scale.graph.prepared import SPLITS

HEADER = ("head", "relation", "tail")
ROWS = [
    ("Zürich", "in", "Switzerland"),
    ("Bern", "in", "Switzerland"),
    ("Paris, Texas", "in", "USA"),
    ("00260881", "hypernym", "00260622"),
    ("nan", "same as", "NA"),
    ("null", "same as", "nan"),
    ("Bern", "near", "Zürich"),
    ('5" disk', "near", "a;b"),
]


def format_csv(rows, delimiter=",", line_ending="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_ending, **options).writerows(rows)
    return text.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_rows(source, **settings):
    return [tuple(row.values()) for row in read_triples(source, PrepareConfig(**settings)).to_pylist()]


def prepare_graph(source, **settings):
    return prepare(source, PrepareConfig(**settings))


def get_labelled_triples(graph, split):
    head, relation, tail = graph.triples(split)
    columns = [graph.entity_labels.take(head), graph.relation_labels.take(relation), graph.entity_labels.take(tail)]
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def make_random_triples(count, num_entities, num_relations, seed=0):
    """Sample `count` labelled triples uniformly, and drop the duplicates."""
    ids = np.random.default_rng(seed).integers([num_entities, num_relations, num_entities], size=(count, 3))
    return list(dict.fromkeys((f"e{h}", f"r{r}", f"e{t}") for h, r, t in ids))


RANDOM_TRIPLES = make_random_triples(150, 25, 4)
"""Random triples, enough of them to infer a column's role from its values."""


def get_all_triples(graph):
    return sorted(row for split in SPLITS for row in get_labelled_triples(graph, split))


def get_display_names(graph):
    pairs = zip(graph.entity_labels.to_pylist(), graph.entity_names.to_pylist(), strict=True)
    return {label: name for label, name in pairs if name is not None}
