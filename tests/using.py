"""Test helpers that call the package through its public API and CLI."""

import contextlib
import io
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import wikikg_scale
from wikikg_scale import cli

EDGE_CASE_LABELS = [
    "00260881",
    "nan",
    "null",
    "NA",
    "1e5",
    "-x",
    "--",
    "a: b",
    "Zürich",
    "a,b",
    '5" disk',
    "=1+1",
    "<script>",
]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments) -> CommandResult:
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_code = cli.main([str(x) for x in arguments])
    return CommandResult(exit_code, stdout.buffer.getvalue().decode(), stderr.getvalue())


def run_with_torchrun(*arguments) -> CommandResult:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command_line = [*launcher, "--nproc-per-node", "2", "-m", "wikikg_scale", *map(str, arguments)]
    process = subprocess.run(command_line, capture_output=True, text=True, timeout=300)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def make_cycle_triples(labels, relations=("next",)):
    """Return the triples of a cycle through `labels`, once for each relation."""
    return [(x, relation, labels[(i + 1) % len(labels)]) for relation in relations for i, x in enumerate(labels)]


def train_briefly(data, out, **settings):
    defaults = {"model.width": 8, "model.initial": 0.3, "train.steps": 2, "train.validations": 1, "attention.k": 2}
    defaults["evidence.enabled"] = False
    return wikikg_scale.train(data, out=out, **defaults | settings)


def read_exported_columns(directory, file_stem):
    """Read the columns of `<file_stem>.parquet`: embeddings as arrays, other columns as lists."""
    columns = pq.read_table(directory / f"{file_stem}.parquet").to_pydict()
    return {name: np.array(x) if isinstance(x[0], list) else x for name, x in columns.items()}


def get_labelled_triples(graph, split):
    head, relation, tail = graph.triples(split)
    columns = graph.entity_labels.take(head), graph.relation_labels.take(relation), graph.entity_labels.take(tail)
    return list(zip(*(column.to_pylist() for column in columns), strict=True))
