"""Graceful stop requests, from a signal or a stop file.

This module imports only the standard library, so that the handlers can be installed before the slow imports.
"""

import _thread
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
STOP_FILE_VARIABLE = "WIKIKG_SCALE_STOP_FILE"
"""The path of a file whose existence requests a stop. Unlike a signal, it bypasses torchrun and any container."""
POLL_SECONDS = 0.5


class Stopped(KeyboardInterrupt):
    """The run stopped on request and can be resumed. Like Ctrl-C, it is not caught by `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return (
            "stopped by its stop file"
            if stop_file_exists()
            else f"stopped by {signal.Signals(self.signal_number).name}"
        )


@dataclass
class StopRequest:
    """Records a stop request, for the training loop to poll."""

    signal_number: int = 0  # the first signal received, or 0 if no stop has been requested
    _raises_immediately: bool = False

    def handle_signal(self, signal_number: int, _frame: object = None) -> None:
        self.signal_number = self.signal_number or signal_number
        if self._raises_immediately:
            self._raises_immediately = False  # a second signal must not interrupt the cleanup
            raise Stopped(self.signal_number)

    @contextmanager
    def raise_immediately(self) -> Iterator[None]:
        """Raise `Stopped` inside the block as soon as a stop is requested. For work that has no state to save."""
        try:
            self._raises_immediately = True
            if self.signal_number:
                self.handle_signal(self.signal_number)
            yield
        except Exception:
            if self.signal_number:  # some libraries wrap an interrupt in their own exception type
                raise Stopped(self.signal_number) from None
            raise
        finally:
            self._raises_immediately = False


def stop_file_exists() -> bool:
    return os.path.exists(os.environ.get(STOP_FILE_VARIABLE, ""))


@contextmanager
def listen_for_stop() -> Iterator[StopRequest]:
    """Record stop requests within the block, then restore the previous signal handlers.

    Only the main thread can install signal handlers, so on other threads only the stop file is monitored.
    """
    stop = StopRequest()
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as cleanup:
        for signal_number in STOP_SIGNALS if is_main_thread else ():
            previous_handler = signal.getsignal(signal_number)
            under_nohup = signal_number == signal.SIGHUP and previous_handler == signal.SIG_IGN
            if previous_handler is not None and not under_nohup:  # None is a C handler, which cannot be restored
                cleanup.callback(signal.signal, signal_number, previous_handler)
                signal.signal(signal_number, stop.handle_signal)
        if STOP_FILE_VARIABLE in os.environ:
            done = threading.Event()
            poller = threading.Thread(target=_poll_stop_file, args=(stop, done, is_main_thread), daemon=True)
            poller.start()
            cleanup.callback(poller.join)
            cleanup.callback(done.set)
        yield stop


def _poll_stop_file(stop: StopRequest, done: threading.Event, interrupt_main: bool) -> None:
    while not stop_file_exists():
        if done.wait(POLL_SECONDS):
            return
    stop.signal_number = stop.signal_number or signal.SIGUSR1
    if interrupt_main:
        _thread.interrupt_main(signal.SIGUSR1)
