"""The CP-SAT models watch a peak at only a few of its points, and add those at which a solution overflows."""

import numpy as np

from shardsat.base.jit import Ints
from shardsat.solver.network import Peak


def highest_allowed(peak: Peak, to_beat: int) -> int:
    """In a solution that fits, and is below `to_beat`."""
    limits = [2**60 if peak.limit is None else peak.limit, *([to_beat - 1] if peak.in_objective else [])]
    return min(limits)


def overflowing_points(profile: Ints, rooms: dict[Peak, int], count: int) -> list[int]:
    """For each peak, the highest of its points that are over its room."""
    found: list[int] = []
    for peak, room in rooms.items():
        over = peak.points.start + np.flatnonzero(profile[peak.points.start : peak.points.stop] > room)
        found += over[np.argsort(-profile[over], kind="stable")[:count]].tolist()
    return found
