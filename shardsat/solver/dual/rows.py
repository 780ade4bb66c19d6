"""The points of the schedule at which memory has to be watched. Few ever are, so they are added when broken."""

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.solver.network import Network

# Points whose overflow is within this share of the worst are priced together.
_NEAR_TIE = 0.02


class Rows:
    """Each row is the mean of the load over some points, and so cannot exceed the limit either.

    Equal layers often peak alike. One row over all their peaks gives them one price, and keeps their tables shared.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self.points: list[Ints] = []
        self._shares: list[Floats] = []

    def __len__(self) -> int:
        return len(self.points)

    def add_worst(self, profile: Floats, limit: float) -> bool:
        """Add a row where `profile` is furthest over the limit. Says whether there was a new one."""
        overflow = profile.max() - limit
        if overflow <= 0:
            return False
        worst = np.flatnonzero(profile >= profile.max() - min(_NEAR_TIE * overflow, 1e-4 * profile.max()))
        for points in (worst, np.array([profile.argmax()])):
            if not any(np.array_equal(points, known) for known in self.points):
                network = self._network
                covered = np.searchsorted(points, network.ends) - np.searchsorted(points, network.starts)
                self.points.append(points)
                self._shares.append(covered / len(points))
                return True
        return False

    def loads(self, profile: Ints) -> Floats:
        return np.array([profile[points].mean() for points in self.points])

    def term_prices(self, prices: Floats) -> Floats:
        """What a byte of each usage term costs, given each row's price."""
        total = np.zeros(len(self._network.starts))
        for price, shares in zip(prices, self._shares, strict=False):
            total += price * shares
        return total


def overflowing_points(profile: Ints, limit: int, count: int) -> list[int]:
    """The highest points over the limit."""
    over = np.flatnonzero(profile > limit)
    highest: list[int] = over[np.argsort(-profile[over], kind="stable")[:count]].tolist()
    return highest
