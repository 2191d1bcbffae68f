"""Report invalid use of the simulated GPU, with the source line that caused it."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NoReturn

LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

reported: list[str] = []
"""All violations in this process. They are kept because the code under test may catch the exception."""
_replay_call_sites: list[str] = []


class Violation(AssertionError):
    """An operation that would cause an error, a deadlock or a data race on a real GPU."""


def report_violation(message: str) -> NoReturn:
    reported.append(f"{get_call_site()}: {message}")
    raise Violation(reported[-1])


def get_call_site() -> str:
    """Return `file:line` of the innermost frame under test or, in a graph replay, of the captured call."""
    if _replay_call_sites:
        return _replay_call_sites[-1]
    frame = sys._getframe()
    while frame.f_back and not _is_under_test(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


@contextmanager
def override_call_site(call_site: str) -> Iterator[None]:
    _replay_call_sites.append(call_site)
    try:
        yield
    finally:
        _replay_call_sites.pop()


def is_replaying() -> bool:
    return bool(_replay_call_sites)


@cache
def _is_under_test(file: str) -> bool:
    path = Path(file)
    is_simulator = path.parent == Path(__file__).parent and not path.name.startswith("test_")
    return not is_simulator and not file.startswith(LIBRARY_DIRECTORIES)
