"""How hard to search, and what a search reports as it goes."""

import math
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shardsat.base.errors import InputError, one_of, whole_number

_DEFAULT_MAX_THREADS = 8
_SHARE_OF_SURPRISE = 0.1

STEPS = (
    "baseline",
    "presolve",
    "messages",
    "folding",
    "shortlist",
    "beam",
    "swaps",
    "wildcards",
    "splicing",
    "exploring",
    "repairing",
    "branching",
    "cp-sat",
)
"""What an experiment may switch off. Bounds and plans stay valid without any of them."""


class Progress(NamedTuple):
    """In the objective's whole units. `cost` is None until a solution fits."""

    cost: int | None
    bound: int


class Tolerance(NamedTuple):
    absolute: float
    relative: float = 0.0
    work: float = math.inf
    """Message passing also stops after visiting about this many cells."""
    expected: float = -math.inf
    """A value that is far below this need not be known as exactly."""

    def at(self, size: float) -> float:
        return max(self.absolute, self.relative * abs(size), _SHARE_OF_SURPRISE * (self.expected - size))


class Settings(NamedTuple):
    gap: float = 0.0
    threads: int = 1
    seed: int = 0
    rounds: int | None = None
    """A cap on the rounds of branching and CP-SAT. Unlike a time limit, it gives the same result every run."""
    report: Callable[[Progress], None] | None = None
    without: frozenset[str] = frozenset()
    cutoff: float = math.inf
    """A bound this high ends the search, since the caller has no use for a solution that costs so much."""


def within_gap(cost: int, gap: float) -> int:
    """The least bound that shows a solution of this cost to be good enough."""
    return cost - int(cost * gap)


def checked_gap(gap: float) -> float:
    if not 0 <= gap <= 1:
        raise InputError(f"the gap is {gap}. Give a share from 0 to 1, like 0.001 for 0.1%.")
    return float(gap)


def checked_threads(threads: int | None) -> int:
    """None means the cores, up to 8."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _DEFAULT_MAX_THREADS)
    return whole_number(threads, "threads", most=1024)


def checked_seed(seed: int) -> int:
    return whole_number(seed, "the seed", least=0, most=2**31 - 1)


def checked_seconds(time_limit: float | None) -> float | None:
    """None means no limit."""
    if time_limit is not None and not time_limit >= 0:
        raise InputError(f"the time limit is {time_limit}. Give 0 or more seconds.")
    return None if time_limit in (None, math.inf) else float(time_limit or 0)


def checked_steps(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return tuple(sorted({one_of(name, STEPS, "step") for name in ([names] if isinstance(names, str) else names or ())}))
