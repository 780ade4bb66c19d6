"""One clock for the time limit and for Ctrl-C."""

import copy
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_GRACE_SECONDS, _AN_INSTANT = 0.3, 1e-3
_spent = ContextVar("spent", default=0.0)


class OutOfTime(Exception):
    """Unwinds work that the deadline cut short. It never reaches the user."""


@contextmanager
def already_spent(seconds: float) -> Iterator[None]:
    """Deadlines made inside are that much shorter. A plan's options still hold the limit that was asked for."""
    token = _spent.set(seconds)
    try:
        yield
    finally:
        _spent.reset(token)


class Deadline:
    def __init__(self, seconds: float | None = None) -> None:
        self._start = time.monotonic()
        self.seconds = math.inf if seconds is None else max(seconds - _spent.get(), min(seconds, _GRACE_SECONDS))
        self.interrupted = False
        self._ended: Callable[[], bool] = lambda: False

    def until(self, ended: Callable[[], bool]) -> "Deadline":
        """The same deadline, which also runs out as soon as `ended` says so."""
        sooner = copy.copy(self)
        sooner._ended = lambda: self.remaining <= 0 or ended()
        return sooner

    @contextmanager
    def part(self, share: float) -> Iterator["Deadline"]:
        """One that starts now, with this share of the time that is left. An interrupt ends both."""
        own = Deadline()
        own.seconds, own.interrupted = self.seconds and max(self.remaining * share, _AN_INSTANT), self.interrupted
        with own.ending_on_interrupt():
            yield own
        self.interrupted |= own.interrupted

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        return 0.0 if self.interrupted or self._ended() else max(0.0, self.seconds - self.elapsed)

    def is_past(self, share: float) -> bool:
        return self.elapsed > share * self.seconds

    @property
    def is_overdue(self) -> bool:
        """Whether even work that gives the first plan should stop. A limit of 0 asks for just that work, all of it."""
        return self.interrupted or (self.seconds > 0 and self.elapsed > self.seconds + _GRACE_SECONDS)

    def with_grace(self) -> "Deadline":
        """For the work that gives the first plan. It runs out when this one is overdue."""
        return Deadline().until(lambda: self.is_overdue)

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime

    @contextmanager
    def ending_on_interrupt(self) -> Iterator[None]:
        """Make the first Ctrl-C or SIGTERM end the time, so that the best plan survives. A second one aborts."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(*_: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True

        previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


NEVER = Deadline()
"""For work that always runs to its end."""
