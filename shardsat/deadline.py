"""One clock for the time limit and for Ctrl-C."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    """Unwinds work that the deadline cut short. It never reaches the user."""


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self._start = time.monotonic()
        self._seconds = seconds
        self.interrupted = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        return 0.0 if self.interrupted else max(0.0, self._seconds - self.elapsed)

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime

    @contextmanager
    def ending_on_interrupt(self) -> Iterator[None]:
        """Make the first Ctrl-C end the time, so that the best plan survives. A second one aborts."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(*_: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)
