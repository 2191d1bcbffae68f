"""`wikikg-scale prepare`."""

from wikikg_scale.cli.console import is_rank_zero
from wikikg_scale.cli.options import CommandParser
from wikikg_scale.data.config import PrepareConfig


def main(arguments: list[str]) -> None:
    parser = CommandParser("prepare")
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="A benchmark name, a file or directory of triples, an OGB zip or directory, demo or synthetic-wikikg2.",
    )
    parser.add_argument("--out", metavar="DIR", help="Output directory. By default the graph stays in the cache.")
    parser.add_class_arguments(PrepareConfig, "prepare", instantiate=False)
    options = parser.parse_args(arguments)
    config = PrepareConfig(**options.prepare.as_dict())
    from wikikg_scale.data.prepare import prepare

    graph = prepare(options.source, config, options.out)
    if is_rank_zero():
        print(options.out or graph.directory)
