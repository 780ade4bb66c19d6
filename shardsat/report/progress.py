"""A line on the terminal that shows how the search is going."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


class ProgressLine:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("")

    def say(self, text: str) -> None:
        self._progress.update(self._task, description=text, refresh=True)


@contextmanager
def progress_line() -> Iterator[ProgressLine]:
    """Draws on standard error, and only if that is a terminal. The line is gone afterwards."""
    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    display = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    )
    with display:
        yield ProgressLine(display)
