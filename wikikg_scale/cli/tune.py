"""`wikikg-scale tune`."""

import shlex
import sys

from wikikg_scale.cli.options import SettingsCommandParser
from wikikg_scale.distributed.stop import Stopped, listen_for_stop


def main(arguments: list[str]) -> int:
    parser = SettingsCommandParser("tune")
    parser.add_argument(
        "--minutes",
        type=float,
        default=10,
        help="Time budget, including the time that a resumed search has already used.",
    )
    explicit_settings, options = parser.parse_command(arguments)
    try:
        with listen_for_stop() as stop:
            from wikikg_scale.tuning.tune import tune

            result = tune(explicit_settings, options.minutes, stop)
    except Stopped as stopped:
        print(f"The search was {stopped}. The same command resumes it.", file=sys.stderr)
        return 128 + stopped.signal_number
    print(f"{result} To train with the recipe:\n\nwikikg-scale train --config {shlex.quote(str(result.recipe))}")
    return 0
