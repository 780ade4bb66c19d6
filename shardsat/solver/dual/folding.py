"""Lifted message passing: on one copy of each repeated part, to start the messages of all the copies.

This only proposes messages. Bounds are read from sweeps over the whole core, so they hold for the untied problem.
"""

import math

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import Core, sweep_both_ways
from shardsat.solver.network import spans
from shardsat.solver.settings import Tolerance

# Nodes are alike if their surroundings are, out to this many edges.
_RADIUS = 6
_WORTHWHILE_SHARE = 0.5
_SWEEPS_PER_STEP = 2
_STEPS_PER_BATCH = 4
_MOMENTUM = 0.8
_MAX_BATCHES = 40


class Fold:
    """If too little repeats, every node stands for itself."""

    def __init__(self, core: Core) -> None:
        self._core = core
        colours = _colours(core)
        self._worthwhile = colours.max(initial=0) + 1 < _WORTHWHILE_SHARE * len(colours)
        colours = colours if self._worthwhile else np.arange(len(colours))
        by_colour = np.argsort(colours, kind="stable")
        counts = np.bincount(colours)
        # The middle copy is the farthest from the ends of the model, and keeps the copies' order among themselves.
        chosen = by_colour[np.cumsum(counts) - counts + counts // 2]
        self.nodes = core.nodes[np.sort(chosen)]
        first_links = core.nodes[:, kernels.LINKS]
        stand_in = np.arange(len(core.links)) + (first_links[chosen[colours]] - first_links)[core.owners]
        self._links = core.links.copy()
        self._links[:, kernels.INCOMING] = core.links[stand_in[core.reverse], kernels.OUTGOING]
        written = spans(self.nodes[:, kernels.LINKS], self.nodes[:, kernels.LINKS_END] - self.nodes[:, kernels.LINKS])
        self._written = spans(core.links[written, kernels.OUTGOING], core.links[written, kernels.WIDTH])

    def start_messages(self, tolerance: Tolerance, deadline: Deadline) -> None:
        """Sweep the chosen copies until their messages settle, and hand those to all the others."""
        if not self._worthwhile:
            return
        own, level = self._core.own.copy(), math.inf
        copies = len(self._core.nodes) / len(self.nodes)
        affordable = tolerance.work * copies / self._core.cells / _SWEEPS_PER_STEP / _STEPS_PER_BATCH
        for _ in range(math.ceil(min(_MAX_BATCHES, affordable))):
            # This is no bound, since the copies do not form a network. It does stop moving when they settle.
            reading = self._steps(own, deadline)
            if not abs(reading - level) * copies > max(tolerance.at(reading * copies), 1e-11 * reading * copies):
                break
            level = reading
        self._hand_out()

    def _steps(self, own: Floats, deadline: Deadline) -> float:
        """With momentum: each step starts further along the way that the last one went."""
        messages, written = self._core.messages, self._written
        earlier = messages[written]
        for _ in range(_STEPS_PER_BATCH):
            now = messages[written]
            messages[written], earlier = now + _MOMENTUM * (now - earlier), now
            for _ in range(_SWEEPS_PER_STEP):
                deadline.check()
                reading = sweep_both_ways(self._core.pool, own, self.nodes, self._links, messages)
        return reading

    def _hand_out(self) -> None:
        core = self._core
        sources = spans(self._links[:, kernels.INCOMING], core.nodes[core.owners, kernels.CHOICES])
        core.messages[: len(sources)] = core.messages[sources]


def _colours(core: Core) -> Ints:
    """Colour refinement, by 64-bit hashes."""
    links, nodes = core.links, core.nodes
    first_links = nodes[:, kernels.LINKS]
    slots = np.arange(len(links)) - first_links[core.owners]
    later = np.arange(len(links)) >= nodes[core.owners, kernels.LATER_LINKS]
    edges = _mixed(_mixed(_mixed(links[:, kernels.TABLE]) + links[:, kernels.WIDTH]) + 2 * slots + later)
    colours = _mixed(_mixed(core.own_places) + nodes[:, kernels.CHOICES])
    for _ in range(_RADIUS):
        colours = _mixed(colours + np.add.reduceat(_mixed(edges + colours[links[:, kernels.NEIGHBOUR]]), first_links))
    return np.unique(colours, return_inverse=True)[1]


def _mixed(values: Ints) -> Ints:
    values = (values + 0x1E3779B97F4A7C15) * 0x2545F4914F6CDD1D
    return (values ^ (values >> 29)) * 0x2545F4914F6CDD1D
