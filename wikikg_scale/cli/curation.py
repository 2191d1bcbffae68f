"""The options and output that `discover` and `audit` share."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from wikikg_scale.cli.console import is_rank_zero
from wikikg_scale.cli.options import create_run_parser, open_model
from wikikg_scale.cli.predict import add_output_arguments, resolve_output_format
from wikikg_scale.config.parsing import Parser

if TYPE_CHECKING:
    import pyarrow as pa

    from wikikg_scale.trained_model import TrainedModel


def create_curation_parser(command: str) -> Parser:
    parser = create_run_parser(command)
    parser.add_argument("--k", "-k", type=int, default=100, help="Maximum number of rows.")
    parser.add_label_argument("--relation", "List only triples of this relation. Repeat it for several relations.")
    parser.add_argument("--reasons", action="store_true", help="Add a column with an explanation for each row.")
    add_output_arguments(parser)
    return parser


def run_curation_command(
    parser: Parser, arguments: list[str], compute_table: "Callable[[TrainedModel, Any], pa.Table]"
) -> None:
    """Parse `arguments`, and write the result of `compute_table(model, options)`."""
    options = parser.parse_args(arguments)
    output_format = resolve_output_format(options)

    def generate_tables() -> "Iterator[pa.Table]":
        """A generator, so that an unwritable --out is rejected before the computation starts."""
        yield compute_table(open_model(options), options)

    if is_rank_zero():
        from wikikg_scale.cli.table_writers import write_tables

        write_tables(generate_tables(), output_format, options.out)
