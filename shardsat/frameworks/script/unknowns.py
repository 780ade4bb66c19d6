"""Text that is known only when the script runs.

One private character stands for each such piece, so values can be joined, split and parsed again as any other text.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardsat.base.errors import InputError

_FIRST, _LAST = 0xF0000, 0xFFFFD
MARK = re.compile(f"[{chr(_FIRST)}-{chr(_LAST)}]")
_MOST_WORK = 200_000
_CHARACTERS_A_STEP = 50


class Unknown(NamedTuple):
    cause: str
    """Completes "it depends on"."""
    alternatives: tuple[str, ...] = ()
    """It is one of these, if any are known."""
    unset: str | None = None
    """The variable's name, if it is only that nothing sets it. Where the script has a default, that counts."""


class Doubt(NamedTuple):
    """The outcome of a condition that cannot be decided."""

    cause: str
    usual: bool | None = None
    """With no arguments and an empty environment, if the script provides for that case."""


Truth = bool | Doubt


def negated(truth: Truth) -> Truth:
    if isinstance(truth, bool):
        return not truth
    return truth._replace(usual=None if truth.usual is None else not truth.usual)


def both(one: Truth, other: Truth) -> Truth:
    if isinstance(one, bool) or isinstance(other, bool):
        return one is not False and other is not False and (other if one is True else one)
    if False in (one.usual, other.usual):
        return one if one.usual is False else other
    return other if one.usual else one


class Unknowns:
    """Those of one script. It also meters the work, since a script may never end."""

    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._unknowns: dict[str, Unknown] = {}
        self._work = 0
        self.defaulted: dict[str, None] = {}
        """The variables that were taken to be empty."""

    def spend(self, characters: int = 0) -> None:
        self._work += 1 + characters // _CHARACTERS_A_STEP
        if self._work > _MOST_WORK or len(self._marks) > _LAST - _FIRST:
            raise InputError("the script loops or grows for too long to be read. Give a file with only its flags.")

    def mark(self, cause: str, alternatives: tuple[str, ...] = (), unset: str | None = None) -> str:
        self.spend()
        mark = self._marks.setdefault(unknown := Unknown(cause, alternatives, unset), chr(_FIRST + len(self._marks)))
        self._unknowns[mark] = unknown
        return mark

    def within(self, text: str) -> list[Unknown]:
        return [self._unknowns[each] for each in MARK.findall(text)]

    def is_empty(self, text: str) -> Truth:
        if MARK.sub("", text) or not text:
            return not text
        if doubtful := [each for each in self.within(text) if not each.unset]:
            return Doubt(doubtful[0].cause)
        self.defaulted |= {str(each.unset): None for each in self.within(text)}
        return Doubt(self.within(text)[0].cause, usual=True)

    def either(self, cause: str, one: list[str], other: list[str]) -> list[str]:
        """Of two values of a variable. The words with which both start and end stay known."""
        if len(one) == len(other) == 1:
            one, other = (re.split(r"(\s+)", each[0]) for each in (one, other))
            return ["".join(self._middle_unknown(cause, one, other, ""))]
        return self._middle_unknown(cause, one, other, " ")

    def _middle_unknown(self, cause: str, one: list[str], other: list[str], joint: str) -> list[str]:
        self.spend(sum(map(len, one + other)))
        start = _common(one, other)
        end = _common(one[start:][::-1], other[start:][::-1])
        middles = tuple(joint.join(each[start : len(each) - end]) for each in (one, other))
        return [*one[:start], self.mark(cause, middles), *one[len(one) - end :]]


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (at for at, (own, theirs) in enumerate(zip(one, other, strict=False)) if own != theirs)
    return next(differing, min(len(one), len(other)))
