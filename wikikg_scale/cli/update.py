"""`wikikg-scale update`."""

from pathlib import Path

from wikikg_scale.cli.options import SettingsCommandParser
from wikikg_scale.cli.train import run_and_print_summary
from wikikg_scale.distributed.stop import StopRequest


def main(arguments: list[str]) -> int:
    parser = SettingsCommandParser("update")
    parser.add_argument(
        "--add",
        metavar="FILE",
        required=True,
        help="Triples to add. Those already in the graph are counted and skipped. A file in the format "
        "of the run's source is read like it.",
    )
    parser.add_argument("run", metavar="RUN", help="The run to update. Unset settings come from this run.")
    explicit_settings, options = parser.parse_command(arguments)

    def train_run(stop: StopRequest) -> Path:
        from wikikg_scale.orchestration.train import train
        from wikikg_scale.warm_start.update import plan_update

        with stop.raise_immediately():
            settings, graph = plan_update(options.run, options.add, explicit_settings)
        return train(settings, graph, stop).path

    return run_and_print_summary(train_run)
