"""Telling equal rows of whole numbers, so that work is done once for each kind of row."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardsat.base.jit import Ints, kernel

Item = TypeVar("Item")
NONE = -1


class Kinds(NamedTuple):
    """Numbered in the order in which they first occur."""

    firsts: Ints
    """For each kind, its first row."""
    of: Ints
    """For each row, its kind."""

    @property
    def counts(self) -> Ints:
        return np.bincount(self.of, minlength=len(self.firsts))


def ints(values: Iterable[Any]) -> Ints:
    return np.fromiter(values, dtype=np.int64)


def picked(items: Sequence[Item], places: Ints) -> list[Item]:
    if len(places) < len(items):
        return [items[place] for place in places.tolist()]
    found: list[Item] = np.fromiter(items, dtype=object, count=len(items))[places].tolist()
    return found


def borders_of(lengths: Ints) -> Ints:
    """Where each of these stretches starts if they lie end to end, and where the last one ends."""
    borders = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=borders[1:])
    return borders


def spans(starts: Ints, lengths: Ints) -> Ints:
    """The indices from each start on, for its length, end to end."""
    shifts: Ints = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return shifts + np.arange(len(shifts))


def highest(size: int, places: Ints, values: Ints, otherwise: int = NONE) -> Ints:
    """For each place, the highest value that is given for it."""
    found = np.full(size, otherwise, dtype=np.int64)
    np.maximum.at(found, places, values)
    return found


def first_of_each(size: int, places: Ints) -> Ints:
    """For each place, the first index at which it is given, or NONE."""
    found = len(places) - highest(size, places, np.arange(len(places), 0, -1), 0)
    return np.where(found < len(places), found, NONE)


def numbered(values: Iterable[Item]) -> tuple[list[Item], Ints]:
    """The distinct values, and which of them each one is."""
    values = list(values)
    # Most are the very same objects, which spares hashing them.
    same = kinds_of(ints(map(id, values)))
    numbers: dict[Hashable, int] = {}
    found = ints(numbers.setdefault(each, len(numbers)) for each in picked(values, same.firsts))
    return list(numbers), found[same.of]  # type: ignore[arg-type]


def kinds_of(*columns: Any) -> Kinds:
    values = np.stack(columns, axis=1, dtype=np.int64).ravel()
    return kinds_of_stretches(np.arange(0, len(values) + 1, len(columns)), values)


def kinds_of_stretches(borders: Ints, values: Ints) -> Kinds:
    """Of rows of any lengths, which lie end to end."""
    rows = len(borders) - 1
    table, found = np.full(4 << rows.bit_length(), NONE), np.empty((2, rows), dtype=np.int64)
    count = _number(np.ascontiguousarray(borders), np.ascontiguousarray(values), table, found[0], found[1])
    return Kinds(found[0, :count], found[1])


def looked_up(keys: Sequence[Ints], values: Ints, wanted: Sequence[Ints]) -> Ints:
    """Keys are rows of the columns. For each wanted one, the value of the first that equals it, or NONE."""
    firsts, kinds = kinds_of(*map(np.concatenate, zip(keys, wanted, strict=True)))
    found: Ints = np.append(values, NONE)[np.minimum(firsts[kinds[len(values) :]], len(values))]
    return found


def pass_on(values: Ints, sources: Ints, targets: Ints) -> None:
    """In order, raise the value at each target to that at its source."""
    _pass_on(values, np.ascontiguousarray(sources), np.ascontiguousarray(targets))


@kernel
def _pass_on(values: Ints, sources: Ints, targets: Ints) -> None:
    for at in range(len(sources)):
        if values[sources[at]] > values[targets[at]]:
            values[targets[at]] = values[sources[at]]


@kernel
def _number(borders: Ints, values: Ints, table: Ints, firsts: Ints, kinds: Ints) -> int:
    count, mask = 0, len(table) - 1
    for row in range(len(kinds)):
        start, length = borders[row], borders[row + 1] - borders[row]
        slot = length
        for at in range(length):
            slot = (slot + values[start + at]) * 0x2545F4914F6CDD1D
            slot ^= slot >> 32
        while table[slot & mask] >= 0:
            other = firsts[table[slot & mask]]
            same = 0 if borders[other + 1] - borders[other] == length else length + 1
            while same < length and values[borders[other] + same] == values[start + same]:
                same += 1
            if same == length:
                break
            slot += 1
        if table[slot & mask] < 0:
            table[slot & mask], firsts[count] = count, row
            count += 1
        kinds[row] = table[slot & mask]
    return count
