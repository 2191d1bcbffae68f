"""Report the progress of a scan over a graph."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("wikikg_scale")

LOG_INTERVAL_SECONDS = 10


@contextmanager
def report_progress(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds completed items. It updates a bar on a terminal, and logs periodically elsewhere."""
    completed = 0
    last_log_time = time.monotonic()

    def advance(count: int) -> None:
        nonlocal completed, last_log_time
        completed += count
        bar.update(count)
        if bar.disable and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            log.info("%s of %s %s", f"{completed:,}", f"{total:,}", unit)
            last_log_time = time.monotonic()

    disable = None if log.isEnabledFor(logging.INFO) else True  # with None, tqdm shows a bar only on a terminal
    with tqdm(total=total, unit=f" {unit}", disable=disable, leave=False) as bar:
        yield advance
