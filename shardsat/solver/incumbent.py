"""What a search knows so far: the solutions seen, the best that fits, and the bound."""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.network import FORBIDDEN, Network
from shardsat.solver.settings import Progress, Settings, within_gap


@dataclass(frozen=True, eq=False)
class Candidate:
    """A solution, priced exactly. It may break the limit."""

    solution: Ints
    cost: int
    usages: Ints
    profile: Ints
    peak: int
    """Of memory."""
    objective: int


class Outcome(NamedTuple):
    solution: Ints | None
    objective: int | None
    bound: int
    infeasible: bool = False


Search = Callable[[Network, Settings, Deadline, Ints], Outcome]
"""The whole search, from a start. Some steps run it on parts of the network."""


class Incumbent:
    """Several threads may share one."""

    def __init__(self, network: Network, settings: Settings, most_seen: int = 500) -> None:
        self.network = network
        self.settings = settings
        self._lock = threading.Lock()
        self._seen: dict[bytes, Candidate] = {}
        self._most_seen = most_seen
        self.best: Candidate | None = None
        self.bound = 0
        """No solution is below this. Above the network's ceiling, it proves that there is none."""

    @property
    def seen(self) -> list[Candidate]:
        """The latest solutions, oldest first."""
        with self._lock:
            return list(self._seen.values())

    def offer(self, solution: Ints) -> Candidate | None:
        """Price a solution, and keep it if it is the best that fits. None if it is forbidden."""
        key, network = solution.tobytes(), self.network
        if known := self._seen.get(key):
            return known
        if (cost := network.cost(solution)) >= FORBIDDEN:
            return None
        usages = network.values(network.usages, solution)
        profile = network.profile(usages)
        objective = cost + sum(peak.of(profile) for peak in network.peaks if peak.in_objective)
        new = Candidate(solution, cost, usages, profile, network.memory.of(profile), objective)
        with self._lock:
            self._seen[key] = new
            if len(self._seen) > self._most_seen:
                del self._seen[next(old for old, candidate in self._seen.items() if candidate is not self.best)]
            if self.fits(new) and (
                self.best is None or (new.objective, new.peak) < (self.best.objective, self.best.peak)
            ):
                self.best = new
                self._report()
        return new

    def raise_bound(self, bound: float) -> None:
        """`bound` holds for all solutions better than the best. Objectives are whole, so it rounds up."""
        with self._lock:
            if bound > self.bound:
                self.bound = self.to_beat if bound == math.inf else min(self.to_beat, math.ceil(bound))
                self._report()

    def with_best(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """The best solution, if there is one, and then these. Each is listed once."""
        return list(dict.fromkeys([*filter(None, [self.best]), *candidates]))

    def fits(self, candidate: Candidate) -> bool:
        return self.network.limit is None or candidate.peak <= self.network.limit

    @property
    def to_beat(self) -> int:
        return self.network.ceiling + 1 if self.best is None else self.best.objective

    @property
    def good_enough(self) -> int:
        """A bound this high ends the search. In whole numbers, since a float cannot tell huge objectives apart."""
        own = self.to_beat if self.best is None else within_gap(self.to_beat, self.settings.gap)
        return own if own <= self.settings.cutoff else math.ceil(self.settings.cutoff)

    @property
    def done(self) -> bool:
        return self.bound >= self.good_enough

    @property
    def preferred(self) -> Ints:
        """Breaking ties the same way every time keeps solutions alike, so that their parts can be swapped."""
        known = self.best or next(reversed(self.seen), None)
        return known.solution if known else np.zeros(len(self.network.sizes), dtype=np.int64)

    def _report(self) -> None:
        if self.settings.report:
            self.settings.report(Progress(self.to_beat if self.best else None, self.bound))
