"""The nodes that elimination leaves, as the arrays that message passing runs on."""

import itertools

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.elimination import Elimination, TablePlan
from shardsat.solver.dual.simd import LANES
from shardsat.solver.network import NO_NODE, spans

_HUB_DEGREE = 11


class Core:
    """Positions count the core's nodes from 0, in the network's order. The columns are named in `kernels`."""

    def __init__(self, elimination: Elimination) -> None:
        self._neighbours = neighbours = elimination.core
        sizes = elimination.sizes
        self.ids = np.array(list(neighbours), dtype=np.int64)
        """Each position's node in the network."""
        self._pairs = [(node, other) for node, around in neighbours.items() for other in around]
        position = {node: index for index, node in enumerate(neighbours)}
        own_starts = [0, *itertools.accumulate(sizes[node] for node in neighbours)]
        link_starts = [0, *itertools.accumulate(map(len, neighbours.values()))]
        nodes = [
            (own_start, sizes[node], first, first + sum(other < node for other in around), first + len(around))
            for (node, around), own_start, first in zip(neighbours.items(), own_starts, link_starts, strict=False)
        ]
        self.nodes = np.array(nodes, dtype=np.int64).reshape(-1, 5)
        self.hubs = self.nodes[:, kernels.LINKS_END] - self.nodes[:, kernels.LINKS] > _HUB_DEGREE
        """The nodes with very many neighbours, such as a table that every layer reads."""
        number = {pair: index for index, pair in enumerate(self._pairs)}
        self.reverse = np.array([number[other, node] for node, other in self._pairs], dtype=np.int64)
        """For each link, the same edge as the neighbour sees it."""
        self.links = links = np.zeros((len(self._pairs), 7), dtype=np.int64)
        links[:, kernels.NEIGHBOUR] = [position[other] for _, other in self._pairs]
        self.owners = links[self.reverse, kernels.NEIGHBOUR]
        """For each link, the position that sees it."""
        links[:, [kernels.WIDTH, kernels.NEIGHBOUR_OWN]] = self.nodes[links[:, kernels.NEIGHBOUR]][
            :, [kernels.CHOICES, kernels.OWN_START]
        ]
        lengths = self.nodes[self.owners, kernels.CHOICES]
        self.cells = int(lengths @ links[:, kernels.WIDTH])
        """How many a sweep up and down visits."""
        links[:, kernels.INCOMING] = np.cumsum(lengths) - lengths
        links[:, kernels.OUTGOING] = links[self.reverse, kernels.INCOMING]
        self.messages = np.zeros(lengths.sum() + LANES)
        self.scratch = np.zeros(2 * max(sizes) + LANES)
        self.pool = self.own = np.zeros(0)
        self.own_places = self._own_cells = np.zeros(0, dtype=np.int64)

    def follow(self, tables: TablePlan) -> None:
        """Point at where a plan keeps its tables."""
        self.pool = tables.pool
        self.links[:, kernels.TABLE] = [tables.start_of_rows(node, other) for node, other in self._pairs]
        self.links[:, kernels.BACK_TABLE] = self.links[self.reverse, kernels.TABLE]
        self.own_places = np.array([tables.place.get((node, NO_NODE), 0) for node in self._neighbours], dtype=np.int64)
        self._own_cells = np.pad(spans(self.own_places, self.nodes[:, kernels.CHOICES]), (0, LANES))

    def load_own_costs(self) -> None:
        """Take a copy for each node, because sweeps strike choices out of it."""
        self.own = self.pool[self._own_cells]

    def sweep(self) -> float:
        """Up and then down. Returns the bound."""
        return sweep_both_ways(*self.arrays())

    def cost(self, choices: Ints) -> float:
        theirs = choices[self.links[:, kernels.NEIGHBOUR]]
        cells = self.links[:, kernels.TABLE] + choices[self.owners] * self.links[:, kernels.WIDTH] + theirs
        return float(self.own[self.nodes[:, kernels.OWN_START] + choices].sum() + self.pool[cells].sum() / 2)

    def arrays(self) -> tuple[Floats, Floats, Ints, Ints, Floats]:
        return self.pool, self.own, self.nodes, self.links, self.messages


def sweep_both_ways(
    pool: Floats, own: Floats, nodes: Ints, links: Ints, messages: Floats, temperature: float = 0.0
) -> float:
    """Up and then down, as `kernels.sweep` describes."""
    room = nodes[:, kernels.CHOICES].max(initial=0).item() + LANES
    widest = max(room, links[:, kernels.WIDTH].max(initial=0).item() + LANES)
    scratch, rows = np.empty(3 * widest), np.empty(room, dtype=np.int64)
    kernels.sweep(pool, own, nodes, links, messages, True, temperature, scratch, rows)
    return kernels.sweep(pool, own, nodes, links, messages, False, temperature, scratch, rows)


def sweep_magnitude(own: Floats, nodes: Ints, links: Ints, messages: Floats) -> float:
    """What the rounding errors of a sweep scale with: messages cancel, so it is their size and not their sum."""
    if not len(nodes):
        return 0.0
    own = np.maximum.reduceat(np.where(own < np.inf, own, 0), nodes[:, kernels.OWN_START])
    incoming = np.cumsum([0, *np.maximum.reduceat(messages, links[:, kernels.INCOMING])])
    first, end = nodes[:, kernels.LINKS], nodes[:, kernels.LINKS_END]
    return float((end - first + 8) @ (own + incoming[end] - incoming[first]))
