"""Ending a command while its model is imported: on Ctrl-C, on SIGTERM, or when its time is up."""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from shardsat.cli.status import SIGNALS, ExitStatus
from shardsat.frontends.watch import Say
from shardsat.report.progress import ProgressLine

_STANDARD_ERROR = 2  # While a library runs, sys.stderr leads nowhere.


class ImportWatch:
    """The command's time limit, which began to run at `started`. A limit of 0 asks for a first plan, however late."""

    def __init__(self, line: ProgressLine, started: float, time_limit: float | None) -> None:
        self._line, self._started, self._limit = line, started, time_limit
        self._was_long = False

    @contextlib.contextmanager
    def long_import(self) -> Iterator[Say]:
        """The process ends on the spot. An exception could be swallowed by the library, or crash it as it loads."""
        self._was_long = True
        with contextlib.ExitStack() as stack:
            for number in SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, self._interrupted))
            if self._limit:
                left = self._started + self._limit - time.monotonic()
                timer = threading.Timer(min(left, threading.TIMEOUT_MAX), self._out_of_time)
                stack.callback(timer.cancel)
                timer.start()
            yield lambda phase: self._line.say(f"importing the model: {phase}")
            gc.freeze()  # Or each full collection, and the exit, would walk all of the library's objects.

    @property
    def spent(self) -> float:
        """Of the limit. An ordinary start takes at most a quarter, or a short limit would leave nothing."""
        spent = time.monotonic() - self._started
        return spent if self._was_long else min(spent, (self._limit or 0) / 4)

    def _interrupted(self, number: int, _: object) -> NoReturn:
        self._end("interrupted while importing the model. Nothing was written.", SIGNALS[number])

    def _out_of_time(self) -> NoReturn:
        self._end(
            f"no plan: the time limit of {self._limit:g} s ran out while importing the model. Raise --time-limit.",
            ExitStatus.NO_PLAN_IN_TIME,
        )

    def _end(self, message: str, status: ExitStatus) -> NoReturn:
        with contextlib.suppress(OSError):
            os.write(_STANDARD_ERROR, f"{self._line.eraser}{message}\n".encode())
        os._exit(status)
