"""`wikikg-scale report`."""

from wikikg_scale.cli.console import is_rank_zero
from wikikg_scale.cli.options import CommandParser


def main(arguments: list[str]) -> None:
    parser = CommandParser("report")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="Run directories. A run may be unfinished.")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="Defaults to report.html in the run directory, or in the working directory for several runs.",
    )
    options = parser.parse_args(arguments)
    from wikikg_scale.reporting.report import report

    if is_rank_zero():
        print(report(*options.runs, out=options.out))
