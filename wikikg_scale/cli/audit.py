"""`wikikg-scale audit`."""

from wikikg_scale.cli.curation import create_curation_parser, run_curation_command


def main(arguments: list[str]) -> None:
    run_curation_command(
        create_curation_parser("audit"),
        arguments,
        lambda model, options: model.audit(options.k, options.relation, reasons=options.reasons),
    )
