"""Message passing on one copy of each repeated part, to start the messages of all the copies.

This only proposes messages. Bounds are read from sweeps over the whole core, so they hold for the untied problem.
"""

import math

import numpy as np

from shardsat.deadline import Deadline
from shardsat.jit import Ints
from shardsat.solver import kernels
from shardsat.solver.core import Core, sweep_both_ways
from shardsat.solver.network import spans
from shardsat.solver.settings import Tolerance

# Nodes are alike if their surroundings are, out to this many edges.
_RADIUS = 6
_WORTHWHILE_SHARE = 0.5
_SWEEPS_PER_BATCH = 10
_MAX_BATCHES = 40


class Fold:
    def __init__(self, core: Core) -> None:
        self._core = core
        colours = _colours(core)
        by_colour = np.argsort(colours, kind="stable")
        counts = np.bincount(colours)
        # The middle copy is the farthest from the ends of the model, and keeps the copies' order among themselves.
        chosen = by_colour[np.cumsum(counts) - counts + counts // 2]
        self.nodes = core.nodes[np.sort(chosen)]
        first_links = core.nodes[:, kernels.LINKS]
        stand_in = np.arange(len(core.links)) + (first_links[chosen[colours]] - first_links)[core.owners]
        self._links = core.links.copy()
        self._links[:, kernels.INCOMING] = core.links[stand_in[core.reverse], kernels.OUTGOING]
        self._sources = spans(self._links[:, kernels.INCOMING], core.nodes[core.owners, kernels.CHOICES])

    def start_messages(self, tolerance: Tolerance, deadline: Deadline) -> None:
        """Sweep the chosen copies until their messages settle, and hand those to all the others."""
        core = self._core
        if len(self.nodes) >= _WORTHWHILE_SHARE * len(core.nodes):
            return
        own, level = core.own.copy(), math.inf
        copies = len(core.nodes) / len(self.nodes)
        for _ in range(math.ceil(min(_MAX_BATCHES, tolerance.work * copies / core.cells / _SWEEPS_PER_BATCH))):
            for _ in range(_SWEEPS_PER_BATCH):
                deadline.check()
                # This is no bound, since the copies do not form a network. It does stop moving when they settle.
                reading = sweep_both_ways(core.pool, own, self.nodes, self._links, core.messages)
            if not abs(reading - level) * copies > max(tolerance.at(reading * copies), 1e-11 * reading * copies):
                break
            level = reading
        core.messages[: len(self._sources)] = core.messages[self._sources]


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
