"""The `wikikg-scale` command.

Each subcommand is a module of this package with a `main(arguments)` function and an entry in COMMANDS. It imports
heavy modules only after parsing its arguments, so that `--help` and usage errors are fast.
"""

import errno
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from wikikg_scale.cli.console import is_rank_zero, log_to_stderr
from wikikg_scale.errors import UsageError, UserError
from wikikg_scale.machine.process import configure_process

COMMANDS = {
    "train": "Train a model, or resume an unfinished run.",
    "update": "Add triples to a run's graph, and fine-tune its weights as a new run.",
    "evidence": "Fit the reranker of a finished run.",
    "tune": "Search the unset hyperparameters on the validation split within a time budget, and write a recipe.",
    "prepare": "Convert a dataset to a directory of Arrow files.",
    "evaluate": "Compute a run's ranking metrics on the validation and test splits.",
    "predict": "Predict the top-k tails or heads, score triples, or find an entity's nearest neighbours.",
    "explain": "Show the paths and the similar entities that support a triple.",
    "discover": "List the most probable triples that are missing from the graph.",
    "audit": "List the triples in the graph that are most likely to be wrong.",
    "export": "Write a run's embeddings as Parquet, as .npy, or for TensorBoard's projector.",
    "report": "Write an HTML report of one run, or a comparison of several.",
    "summarise": "Compute the mean and standard deviation of MRR over seeds, as the OGB leaderboard requires.",
}
ERROR_REPORT_DELAY_SECONDS = 5
"""How long a failed rank other than 0 waits for rank 0 to report the same error."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    try:
        with log_to_stderr(logging.INFO if is_rank_zero() else logging.WARNING):
            status = _dispatch_command(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except UserError as error:
        _print_error(error)
        status = 2 if isinstance(error, UsageError) else 1
        return status if error.on_all_ranks else _exit_rank(status)
    except KeyboardInterrupt:
        if is_rank_zero():
            print("Interrupted.", file=sys.stderr)
        return _exit_rank(128 + signal.SIGINT)
    except BrokenPipeError:
        _discard_stdout()
        return 128 + signal.SIGPIPE
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _discard_stdout()
            _print_error(UserError(f"Cannot write {error.filename or 'the output'}: {error.strerror}."))
            return _exit_rank(1)
        if not _is_distributed():
            raise
        traceback.print_exc()
        return _exit_rank(1)


def _discard_stdout() -> None:
    """Redirect stdout to /dev/null, because Python flushes it again at exit and would repeat the error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _is_distributed() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _exit_rank(status: int) -> int:
    """Exit immediately in a distributed job, where a pending collective could abort or hang Python's shutdown.

    In a single process, return `status`.
    """
    if _is_distributed():
        with suppress(OSError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(status)
    return status


def _dispatch_command(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in COMMANDS:
        configure_process()
        return import_module(f"{__name__}.{name}").main(arguments[1:]) or 0
    if name == "--version":
        from importlib.metadata import version

        print(version("wikikg-scale"))
    elif name in ("-h", "--help"):
        print("usage: wikikg-scale COMMAND [options]\n\nKnowledge-graph embeddings at the scale of ogbl-wikikg2.\n")
        print("\n".join(f"  {command:<11}{summary}" for command, summary in COMMANDS.items()))
        print("\n`wikikg-scale COMMAND --help` lists a command's options. To start: wikikg-scale train --data demo")
    else:
        raise UsageError(f"Unknown command {name!r}. Choose from {', '.join(COMMANDS)}.")
    return 0


def _print_error(error: UserError) -> None:
    """Print the error. If all ranks raise it, it appears once: torchrun kills the other ranks when rank 0 exits."""
    if not is_rank_zero():
        time.sleep(ERROR_REPORT_DELAY_SECONDS)
    print(f"error: {error}", file=sys.stderr)
