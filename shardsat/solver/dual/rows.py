"""The points whose loads get a Lagrangian multiplier. Few ever need one, so they are added when violated."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.solver.incumbent import Candidate
from shardsat.solver.network import Network, Peak

# Points whose overflow is within this share of the worst share a row.
_NEAR_TIE = 0.02


class Row(NamedTuple):
    """The mean of the load over some of a peak's points, which cannot exceed that peak either.

    Equal layers often peak alike. One row for them all gives them one multiplier, and keeps their tables shared.
    """

    peak: Peak
    points: Ints
    shares: Floats
    """For each usage term, the share of those points at which it counts."""


class Rows(list[Row]):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        self._loads: WeakKeyDictionary[Candidate, list[float]] = WeakKeyDictionary()

    def loads(self, candidates: list[Candidate]) -> Floats:
        """For each of them, that of each row."""
        lists = [self._loads.setdefault(each, []) for each in candidates]
        for candidate, known in zip(candidates, lists, strict=True):
            known += [float(candidate.profile[row.points].mean()) for row in self[len(known) :]]
        return np.array(lists).reshape(len(candidates), len(self))

    def add_worst(self, peak: Peak, profile: Floats, room: float) -> bool:
        """Add a row where the peak's loads are furthest over `room`. Says whether there was a new one."""
        loads = profile[peak.points.start : peak.points.stop]
        overflow = loads.max() - room
        if overflow <= 0:
            return False
        worst = np.flatnonzero(loads >= loads.max() - min(_NEAR_TIE * overflow, 1e-4 * loads.max()))
        for points in (worst + peak.points.start, np.array([peak.points[loads.argmax()]])):
            if not any(np.array_equal(points, known.points) for known in self):
                self.add(peak, points)
                return True
        return False

    def add(self, peak: Peak, points: Ints) -> None:
        covered = np.searchsorted(points, self._network.ends) - np.searchsorted(points, self._network.starts)
        self.append(Row(peak, points, covered / len(points)))

    def term_multipliers(self, multipliers: Floats) -> Floats:
        """What a unit of each usage term costs, given each row's multiplier."""
        total = np.zeros(len(self._network.starts))
        for multiplier, row in zip(multipliers, self, strict=False):
            total += multiplier * row.shares
        return total
