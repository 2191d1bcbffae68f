"""`wikikg-scale export`."""

from wikikg_scale.cli.console import is_rank_zero
from wikikg_scale.cli.options import create_run_parser, open_model


def main(arguments: list[str]) -> None:
    parser = create_run_parser("export")
    parser.add_argument("--out", metavar="DIR", required=True, help="Output directory, which must be new or empty.")
    parser.add_argument("--format", choices=["parquet", "npy", "projector"], default="parquet", help="Output format.")
    options = parser.parse_args(arguments)
    if is_rank_zero():  # the table is streamed to one file at disk speed, so more ranks would not be faster
        model = open_model(options)
        output_directory = model.export(options.out, options.format)
        print(f"{output_directory}: {', '.join(sorted(path.name for path in output_directory.iterdir()))}")
