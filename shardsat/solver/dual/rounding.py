"""From messages to a solution.

Choosing node by node fails where the relaxation has ties, as it has between mirror images of a plan: parts of
the network settle on different images. A beam keeps the tied partial solutions until they meet.
"""

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import Core, sweep_both_ways

_LEANING_SWEEPS = 2


class Rounder:
    def __init__(self, core: Core, beam: int) -> None:
        self._beam = beam
        self._core = core
        neighbours, ends = core.links[:, kernels.NEIGHBOUR], core.nodes[:, kernels.LINKS_END]
        last_neighbour = neighbours[ends - 1]
        self._closing = (last_neighbour[neighbours] == core.owners).astype(np.int64)
        # Hubs do not tell partial solutions apart, or their near-ties would fill the beam from first layer to last.
        waits = (last_neighbour > np.arange(len(ends))) & ~core.hubs
        self._hashes = np.random.default_rng(0).integers(2**40, size=len(ends)) * waits
        self._slots = _assign_slots(last_neighbour.tolist())

    def round(self, preferred: Ints, stickiness: float, widening: int = 1) -> Ints:
        """The choices, by position. They are `preferred` if every partial solution came to a dead end."""
        return self._search(self._core.own, self._core.messages, preferred, stickiness, widening * self._beam)

    def round_near(self, known: Ints, discount: float) -> Ints:
        """Make the known choices cheaper by `discount` in all, so that the messages themselves break ties one way."""
        core = self._core
        own, messages = core.own.copy(), core.messages.copy()
        own[core.nodes[:, kernels.OWN_START] + known] -= discount / len(known)
        for _ in range(_LEANING_SWEEPS):
            sweep_both_ways(core.pool, own, core.nodes, core.links, messages)
        return self._search(own, messages, known, 0.0, self._beam)

    def _search(self, own: Floats, messages: Floats, preferred: Ints, stickiness: float, beam: int) -> Ints:
        core = self._core
        solution = preferred.copy()
        states = np.zeros((2, beam, self._slots.max(initial=0) + 1), dtype=np.int64)
        trail = np.empty((len(solution), beam), dtype=np.int64)
        keys, scores = np.zeros((2, beam), dtype=np.int64), np.zeros((2, beam))
        frontier = (core.pool, own, core.nodes, core.links, messages, self._slots, self._hashes, self._closing)
        kernels.beam_search(*frontier, stickiness, solution, states, trail, keys, scores, core.scratch)
        return solution


def _assign_slots(last_neighbour: list[int]) -> Ints:
    """A node keeps its slot until its last neighbour has chosen."""
    slots: list[int] = []
    free: list[int] = []
    released: dict[int, list[int]] = {}
    count = 0
    for position, last in enumerate(last_neighbour):
        free += released.pop(position, [])
        if not free:
            free, count = [count], count + 1
        slots.append(free.pop())
        released.setdefault(max(last, position + 1), []).append(slots[-1])
    return np.array(slots, dtype=np.int64)
