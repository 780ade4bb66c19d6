"""Folding the names of equal layers into one: `layers.0-31.mlp.up`."""

import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)

_LAYER_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_DOTTED_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")


def fold(named: Iterable[tuple[str, Value]]) -> list[tuple[str, Value, int]]:
    """Each group of names that differ in their layer number alone and have one value, with how many there are."""
    groups: dict[tuple[str, str], dict[Value, list[int]]] = {}
    for name, value in named:
        match = _DOTTED_NUMBER.search(name) or _LAYER_NUMBER.search(name)
        around = (name[: match.start()], name[match.end() :]) if match else (name, "\0")
        groups.setdefault(around, {}).setdefault(value, []).extend([int(match[0])] if match else [])
    return [
        (f"{before}{_braced(ranges(numbers))}{after}" if numbers else before, value, max(1, len(numbers)))
        for (before, after), by_value in groups.items()
        for value, numbers in by_value.items()
    ]


def _braced(text: str) -> str:
    return f"{{{text}}}" if "," in text else text


def ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
