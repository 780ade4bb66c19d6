"""Lifted message passing: on one copy of each repeated part, to start the messages of all the copies.

This only proposes messages. Bounds are read from sweeps over the whole core, so they hold for the untied problem.
"""

import numpy as np

from shardsat.base.arrays import spans
from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import Core, sweep_both_ways

# Nodes are alike if their surroundings are, out to this many edges.
_RADIUS = 6
_WORTHWHILE_SHARE = 0.5
_SWEEPS_PER_STEP = 2
_STEPS_PER_BATCH = 4
_MOMENTUM = 0.8
_CHAIN_BATCHES = 3
_RING_BATCHES = 2


class Fold:
    """If too little repeats, every node stands for itself."""

    def __init__(self, core: Core) -> None:
        self._core = core
        colours = _colours(core)
        self.is_worthwhile = colours.max(initial=0) + 1 < _WORTHWHILE_SHARE * len(colours)
        self.colours = colours = colours if self.is_worthwhile else np.arange(len(colours))
        """Equal for the copies of one node."""
        by_colour = np.argsort(colours, kind="stable")
        counts = np.bincount(colours)
        starts = np.cumsum(counts) - counts
        first_links = core.nodes[:, kernels.LINKS]

        def same_links(copies: Ints) -> Ints:
            """For each link, the one in its place at this copy of its node."""
            same: Ints = (
                np.arange(len(core.links)) + (first_links[by_colour[copies][colours]] - first_links)[core.owners]
            )
            return same

        # The middle copy is the farthest from the ends of the model, and keeps the copies' order among themselves.
        middles = starts + counts // 2
        self.chosen = by_colour[middles]
        """For each colour, the position that stands for it."""
        self.nodes = core.nodes[np.sort(self.chosen)]
        self._ring = core.links.copy()
        """The links by which each chosen copy hears from copies like itself, as it would among endless layers."""
        self._ring[:, kernels.INCOMING] = core.links[same_links(middles)[core.reverse], kernels.OUTGOING]
        self._chain = self._ring.copy()
        """Those by which it hears what the first and the last copy hear, as if the layers between were cut out."""
        is_earlier = core.links[:, kernels.NEIGHBOUR] < core.owners
        outermost = np.where(is_earlier, same_links(starts), same_links(starts + counts - 1))
        self._chain[:, kernels.INCOMING] = self._ring[outermost, kernels.INCOMING]
        written = spans(self.nodes[:, kernels.LINKS], self.nodes[:, kernels.LINKS_END] - self.nodes[:, kernels.LINKS])
        self._written = spans(core.links[written, kernels.OUTGOING], core.links[written, kernels.WIDTH])

    def start_messages(self, from_the_ends: bool, deadline: Deadline) -> None:
        """Sweep the chosen copies, and hand their messages to all the others.

        A ring settles on any of many messages, since it does not hear the model's ends. Most of those cost the bound
        a move at each end, and sweeps of the whole core do not mend that. So the chain goes first, if the
        messages are to come `from_the_ends`.
        """
        own = self._core.own.copy()
        for links in [self._chain if from_the_ends else self._ring] * _CHAIN_BATCHES + [self._ring] * _RING_BATCHES:
            self._steps(links, own, deadline)
        self._hand_out()

    def _steps(self, links: Ints, own: Floats, deadline: Deadline) -> None:
        """With momentum: each step starts further along the way that the last one went."""
        messages, written = self._core.messages, self._written
        earlier = messages[written]
        for _ in range(_STEPS_PER_BATCH):
            now = messages[written]
            messages[written], earlier = now + _MOMENTUM * (now - earlier), now
            for _ in range(_SWEEPS_PER_STEP):
                deadline.check()
                sweep_both_ways(self._core.pool, own, self.nodes, links, messages)

    def _hand_out(self) -> None:
        core = self._core
        kernels.hand_out(core.messages, core.links, self._ring, core.nodes[core.owners, kernels.CHOICES])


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
