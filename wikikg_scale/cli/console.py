"""Console output of the subcommands. Results go to stdout; progress and errors go to stderr."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wikikg_scale.errors import escape_control_characters

METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")


def is_rank_zero() -> bool:
    """Whether this process is rank 0 of a torchrun job, or the only process."""
    return os.environ.get("RANK", "0") == "0"


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


@contextmanager
def log_to_stderr(level: int) -> Iterator[None]:
    log = logging.getLogger("wikikg_scale")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


def align_columns(rows: Sequence[Sequence[str]], is_numeric: Sequence[bool]) -> str:
    """Format `rows` as a text table. The columns that `is_numeric` marks are right-aligned."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padders = [str.rjust if align_right else str.ljust for align_right in is_numeric]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(padders, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def format_metrics_table(results: Mapping[str, Any]) -> str:
    """Format the metrics in `results`, which has the keys of `results.json`, with one row for each split."""
    negatives = ", sampled negatives" if results.get("negatives") == "drawn" else ""
    rows = [[f"{results['protocol']} protocol{negatives}", "triples", "MRR", "MR", "Hits@1", "Hits@3", "Hits@10"]]
    notes = [f"Limited to {results['task']['title']}."] if "task" in results else []
    reranked = results.get("with_evidence", {})
    if not reranked.get("helps", True):
        notes.append("The reranker does not improve MRR, so the embedding model's ranking is kept.")
    for split in ("valid", "test", "given"):
        split_metrics = results.get(split) or {}
        excluded_counts = split_metrics.get("left_out", {})
        notes += [f"Excluded from {split}, {reason}: {count:,}" for reason, count in excluded_counts.items()]
        metrics_by_title = {
            split: split_metrics,
            "  seen entities": split_metrics.get("seen_entities"),
            f"{split}, reranked": reranked.get(split),
        }
        for title, metrics in metrics_by_title.items():
            if metrics:
                values = (format(metrics[key], ",.1f" if key == "mr" else ".4f") for key in METRICS)
                rows.append([title, f"{metrics['triples']:,}", *values])
    if len(rows) == 1:
        return "No triples are held out, so there are no metrics."
    return "\n".join([align_columns(rows, [False] + [True] * 6), *map(escape_control_characters, notes)])
