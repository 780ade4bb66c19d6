"""How hard to search, and what a search hands back."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

from shardsat.base.errors import InputError, whole_number

_DEFAULT_MAX_THREADS = 8

STEPS = (
    "baseline",
    "presolve",
    "messages",
    "folding",
    "beam",
    "swaps",
    "wildcards",
    "exploring",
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

    def at(self, size: float) -> float:
        return max(self.absolute, self.relative * abs(size))


class Settings(NamedTuple):
    gap: float = 0.0
    threads: int = 1
    seed: int = 0
    rounds: int | None = None
    """A cap on the rounds of branching and CP-SAT. Unlike a time limit, it gives the same result every run."""
    report: Callable[[Progress], None] | None = None
    without: frozenset[str] = frozenset()


def checked_settings(gap: float, threads: int | None, seed: int) -> Settings:
    """From what a user gave. No `threads` means the cores, up to 8."""
    if not 0 <= gap <= 1:
        raise InputError(f"the gap is {gap}. Give a share from 0 to 1, like 0.001 for 0.1%.")
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(cores, _DEFAULT_MAX_THREADS)
    seed = whole_number(seed, "the seed", least=0, most=2**31 - 1)
    return Settings(float(gap), whole_number(threads, "threads", most=1024), seed)


def checked_seconds(time_limit: float | None) -> float:
    if time_limit is not None and not time_limit >= 0:
        raise InputError(f"the time limit is {time_limit}. Give 0 or more seconds.")
    return math.inf if time_limit is None else float(time_limit)
