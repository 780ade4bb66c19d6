"""Aligned columns of text that is safe to print."""

from collections import defaultdict
from collections.abc import Sequence


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """A row of one cell is a remark, and does not widen its column."""
    widths: dict[int, int] = defaultdict(int)
    for row in rows:
        for column, cell in enumerate(row if len(row) > 1 else ()):
            widths[column] = max(widths[column], len(cell))
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
