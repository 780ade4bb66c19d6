"""A line on the terminal that shows how the search is going."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)


class ProgressLine:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("")

    def say(self, text: str) -> None:
        self._progress.update(self._task, description=text, refresh=True)

    @property
    def eraser(self) -> str:
        """What removes the line and shows the cursor again, for a process that ends without unwinding."""
        return "" if self._progress.disable or not self._progress.console.is_interactive else "\r\x1b[2K\x1b[?25h"


@contextmanager
def progress_line() -> Iterator[ProgressLine]:
    with _display(SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)) as display:
        yield ProgressLine(display)


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of how many are done and how many there are."""
    with _display(BarColumn(), MofNCompleteColumn(), TextColumn(unit), TimeElapsedColumn()) as display:
        task = display.add_task("", total=None)
        yield lambda done, total: display.update(task, completed=done, total=total, refresh=True)


def _display(*columns: ProgressColumn) -> Progress:
    """Draws on standard error, and only if that is a terminal. It is gone afterwards."""
    return Progress(
        *columns,
        console=Console(file=sys.stderr),  # Held, since an import sends the libraries' sys.stderr nowhere.
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    )
