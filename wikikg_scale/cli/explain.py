"""`wikikg-scale explain`."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from wikikg_scale.cli.console import is_rank_zero
from wikikg_scale.cli.options import create_run_parser, open_model
from wikikg_scale.cli.predict import add_output_arguments, resolve_output_format
from wikikg_scale.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

TRIPLE_COLUMNS = ("head", "relation", "tail")


def main(arguments: list[str]) -> None:
    parser = create_run_parser("explain")
    for column in TRIPLE_COLUMNS:
        parser.add_label_argument(f"--{column}", f"The {column} of the triple.")
    parser.add_argument("--k", "-k", type=int, default=5, help="Maximum number of explanations.")
    add_output_arguments(parser)
    options = parser.parse_args(arguments)
    if any(len(options[column] or []) != 1 for column in TRIPLE_COLUMNS):
        raise UsageError("Give --head, --relation and --tail, once each.")
    output_format = resolve_output_format(options)
    if not is_rank_zero():
        return
    from wikikg_scale.cli.table_writers import write_tables

    model = open_model(options)
    head, relation, tail = (options[column][0] for column in TRIPLE_COLUMNS)
    explanations = model.explain(head, relation, tail, k=options.k)
    if output_format == "table" and options.out is None:
        print("\n".join(_format_explanations(model.score(head, relation, tail).to_pylist()[0], explanations)))
    else:
        write_tables([explanations], output_format, options.out)


def _format_explanations(scored_triple: dict[str, Any], explanations: "pa.Table") -> list[str]:
    from wikikg_scale.cli.table_writers import format_cell

    def format_triple(row: dict[str, Any]) -> str:
        cells = (f"{name} ({row[key]})" if (name := row.get(f"{key}_name")) else row[key] for key in TRIPLE_COLUMNS)
        return "{} -[{}]-> {}".format(*map(format_cell, cells))

    lines = [
        format_triple(scored_triple),
        f"probability {format_cell(scored_triple['probability']) or 'unknown'}, score {scored_triple['score']:.4f}",
    ]
    for number, group in groupby(explanations.to_pylist(), lambda row: row["reason"]):
        first, *_ = rows = list(group)
        lines += ["", f"{number}. {first['type']}, weight {first['weight']:.2f}: {format_cell(first['text'])}"]
        lines += [f"     {format_triple(row)}" for row in rows]
    return lines if len(explanations) else [*lines, "", "No path and no similar entity supports this triple."]
