"""`wikikg-scale discover`."""

from wikikg_scale.cli.curation import create_curation_parser, run_curation_command


def main(arguments: list[str]) -> None:
    parser = create_curation_parser("discover")
    parser.add_argument(
        "--keep-known",
        action="store_true",
        help="Treat the held-out triples as missing, and mark those that are recovered.",
    )
    run_curation_command(
        parser,
        arguments,
        lambda model, options: model.discover(
            options.k, options.relation, keep_known=options.keep_known, reasons=options.reasons
        ),
    )
