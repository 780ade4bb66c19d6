"""How hard to search, and what a search hands back."""

import math
from collections.abc import Callable
from typing import NamedTuple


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
