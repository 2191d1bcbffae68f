"""`wikikg-scale predict`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wikikg_scale.cli.console import is_rank_zero
from wikikg_scale.cli.options import (
    add_input_file_argument,
    create_run_parser,
    open_model,
    read_candidate_options,
)
from wikikg_scale.config.parsing import Parser
from wikikg_scale.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

    from wikikg_scale.trained_model import TrainedModel

OUTPUT_FORMATS = ("table", "json", "jsonl", "csv", "csv-exact", "tsv", "tsv-exact", "parquet")
QUERY_LABEL_OPTIONS = ("head", "relation", "tail", "nearest")
SCORING_OPTIONS = ("no_evidence", "min_probability")
NEIGHBOUR_OPTIONS = ("k", "among", "among_file", "keep_self")
RANKING_OPTIONS = (*NEIGHBOUR_OPTIONS, "among_answers", "keep_known", "approximate", *SCORING_OPTIONS)
OPTIONS_BY_QUERY_TYPE = {
    "head relation": RANKING_OPTIONS,
    "relation tail": RANKING_OPTIONS,
    "head tail": ("k", "keep_known", *SCORING_OPTIONS),
    "queries": (*RANKING_OPTIONS, "skip_unknown"),
    "nearest": NEIGHBOUR_OPTIONS,
    "head relation tail": SCORING_OPTIONS,
    "triples": (*SCORING_OPTIONS, "skip_unknown"),
}
"""For each valid combination of query options, the other options that affect its predictions."""
DEFAULT_K = 10


def _create_parser() -> Parser:
    parser = create_run_parser("predict")
    query = parser.add_argument_group("Query")
    parser.add_label_argument("--head", "With --relation: predict tails. With --tail: predict relations.", query)
    parser.add_label_argument("--relation", "With both --head and --tail: score that triple.", query)
    parser.add_label_argument("--tail", "With --relation: predict heads.", query)
    parser.add_label_argument("--nearest", "List this entity's nearest neighbours in embedding space.", query)
    add_input_file_argument(
        query, "--queries", "Rows of head, relation, tail. The one to predict is empty, ? or absent."
    )
    add_input_file_argument(query, "--triples", "Rows of head, relation, tail to score.")
    query.add_argument("--skip-unknown", action="store_true", help="Skip and report rows that have unknown labels.")

    predictions = parser.add_argument_group("Predictions")
    predictions.add_argument("--k", "-k", type=int, help=f"Maximum predictions per query. Defaults to {DEFAULT_K}.")
    parser.add_label_argument("--among", "A candidate entity. Repeat it to give a list.", predictions)
    add_input_file_argument(predictions, "--among-file", "File of candidate entities, one label per line.")
    for flag, description in {
        "--among-answers": "Predict only entities that are known to occur on that side of the relation.",
        "--keep-known": "Do not filter known triples, and show the split of each.",
        "--keep-self": "Do not filter the query entity.",
        "--approximate": "Score only the candidates from an approximate nearest-neighbour index, which is much faster.",
        "--no-evidence": "Skip the reranker: sort by the embedding score, and output no probability.",
    }.items():
        predictions.add_argument(flag, action="store_true", help=description)
    predictions.add_argument("--min-probability", type=float, metavar="P", help="Omit rows with a lower probability.")
    add_output_arguments(parser)
    return parser


def add_output_arguments(parser: Parser) -> None:
    group = parser.add_argument_group("Output")
    group.add_argument("--out", metavar="FILE", help="Output file, which must not exist. Defaults to stdout.")
    group.add_argument(
        "--format",
        choices=OUTPUT_FORMATS,
        help="Defaults to the extension of --out, else table. csv and tsv prefix ' to a label that a spreadsheet "
        "would evaluate as a formula; csv-exact and tsv-exact do not.",
    )


def main(arguments: list[str]) -> None:
    options = _create_parser().parse_args(arguments)
    for name in QUERY_LABEL_OPTIONS:
        labels = options[name] or [None]
        if len(labels) > 1:
            raise UsageError(f"--{name} is given more than once. For several queries, use --queries FILE.")
        options[name] = labels[0]
    _validate_query_options(options)
    output_format = resolve_output_format(options)
    if is_rank_zero():
        from wikikg_scale.cli.table_writers import write_tables

        write_tables(_compute_predictions(open_model(options), options), output_format, options.out)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _validate_query_options(options: Any) -> None:
    query_options = [name for name in (*QUERY_LABEL_OPTIONS, "queries", "triples") if options[name] is not None]
    query_type = " ".join(query_options)
    if query_type not in OPTIONS_BY_QUERY_TYPE:
        raise UsageError(
            "Give two or all of --head, --relation and --tail; or one of --nearest, --queries and --triples."
        )
    for name in OPTIONS_BY_QUERY_TYPE["queries"]:  # this query type accepts every option
        is_set = options[name] is not None and options[name] is not False
        if is_set and name not in OPTIONS_BY_QUERY_TYPE[query_type]:
            query_flags = " ".join(map(_format_flag, query_options))
            raise UsageError(f"{_format_flag(name)} has no effect with {query_flags}. Remove it.")


def resolve_output_format(options: Any) -> str:
    """Return --format, or else the format that the extension of --out implies."""
    extension = Path(options.out).suffix[1:].lower() if options.out else "table"
    output_format = options.format or ("table" if extension == "txt" else extension)
    if output_format not in OUTPUT_FORMATS:
        raise UsageError(f"Cannot infer a format from --out {options.out}. Give --format: {', '.join(OUTPUT_FORMATS)}.")
    if output_format == "parquet" and not options.out and sys.stdout.isatty():
        raise UsageError("Cannot write Parquet to a terminal. Give --out FILE.")
    return output_format


def _compute_predictions(model: "TrainedModel", options: Any) -> "Iterable[pa.Table]":
    from wikikg_scale.queries.options import Choice

    candidates = read_candidate_options(model, options, options.skip_unknown)
    k = DEFAULT_K if options.k is None else options.k
    scoring = {"evidence": not options.no_evidence, "min_probability": options.min_probability}
    flags = {
        name: options[name] for name in ("among_answers", "keep_known", "keep_self", "approximate", "skip_unknown")
    }
    choice = Choice(k, candidates, **flags, **scoring)
    if options.queries is not None:
        return model.predict_each(options.queries, choice, options.reader_settings)
    if options.triples is not None:
        return model.score_each(options.triples, options.reader_settings, skip_unknown=choice.skip_unknown, **scoring)
    if options.nearest is not None:
        return [model.nearest(options.nearest, k=choice.k, among=candidates, keep_self=choice.keep_self)]
    if None not in (options.head, options.relation, options.tail):
        return [model.score(options.head, options.relation, options.tail, **scoring)]
    return [model.predict(options.head, options.relation, options.tail, **vars(choice)).drop_columns("query")]
