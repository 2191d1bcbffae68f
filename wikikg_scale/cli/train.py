"""`wikikg-scale train`."""

import atexit
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from wikikg_scale.cli.console import format_metrics_table, is_rank_zero
from wikikg_scale.cli.options import SettingsCommandParser
from wikikg_scale.distributed.stop import STOP_SIGNALS, Stopped, StopRequest, listen_for_stop, stop_file_exists
from wikikg_scale.errors import UsageError
from wikikg_scale.storage.checksums import read_json


def main(arguments: list[str]) -> int:
    parser = SettingsCommandParser("train")
    parser.add_argument("--dry-run", action="store_true", help="Print the estimated memory per rank, and exit.")
    parser.add_argument("--world-size", type=int, metavar="RANKS", help="Number of ranks for the --dry-run estimate.")
    explicit_settings, options = parser.parse_command(arguments)
    if options.dry_run:
        from wikikg_scale.cli.dry_run import print_memory_estimate

        print_memory_estimate(explicit_settings, options.world_size)
        return 0
    if options.world_size is not None:
        raise UsageError("--world-size needs --dry-run. To train on several ranks, use torchrun with launch/train.py.")

    def train_run(stop: StopRequest) -> Path:
        from wikikg_scale.orchestration.train import train

        return train(explicit_settings, stop=stop).path

    return run_and_print_summary(train_run)


def run_and_print_summary(train_run: Callable[[StopRequest], Path]) -> int:
    """Call `train_run`, which returns a run directory, print that run's results, and return the exit status."""
    for signal_number in STOP_SIGNALS:  # a signal during interpreter shutdown must not change the exit status
        atexit.register(signal.signal, signal_number, signal.SIG_IGN)
    try:
        with listen_for_stop() as stop:  # installs the signal handlers before the slow imports
            run_directory = train_run(stop)
    except Stopped as stopped:
        if is_rank_zero():
            print(f"The run was {stopped}. The same command resumes it.", file=sys.stderr)
        # Exit with 0 for a stop file: torchrun restarts ranks that fail, and the file's creator reads status.json.
        return 0 if stop_file_exists() else 128 + stopped.signal_number
    if is_rank_zero():
        print(_format_summary(run_directory, read_json(run_directory / "results.json")))
    return 0


def _format_summary(run_directory: Path, results: Mapping[str, Any]) -> str:
    throughput = results["triples_per_second"]
    return (
        f"{run_directory}: {results['parameters']:,} parameters, best weights from step {results['best_step']:,}\n"
        f"{results['steps']:,} steps in {results['train_seconds']:,.1f} s, "
        + (f"{throughput:,.0f} triples/s, " if throughput else "")
        + f"peak memory {results['peak_memory_bytes'] / 1e9:.2f} GB\n\n{format_metrics_table(results)}"
    )
