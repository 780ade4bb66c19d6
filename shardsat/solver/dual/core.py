"""The nodes that elimination leaves, as the arrays that message passing runs on."""

import numpy as np

from shardsat.base.arrays import spans
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.simd import LANES

_HUB_DEGREE = 11


class Core:
    """Positions count the core's nodes from 0, in the network's order. The columns are named in `kernels`."""

    def __init__(self, sizes: Ints, owners: Ints, neighbours: Ints) -> None:
        """Each edge is given as two links, from an owner to a neighbour, and they are sorted by both."""
        self.owners = owners
        """For each link, the position that sees it."""
        self.reverse = np.lexsort((owners, neighbours))
        """For each link, the same edge as the neighbour sees it."""
        bounds = np.searchsorted(owners, np.arange(len(sizes) + 1))
        earlier = np.bincount(owners[neighbours < owners], minlength=len(sizes))
        own_starts = np.cumsum(sizes) - sizes
        self.nodes = np.column_stack([own_starts, sizes, bounds[:-1], bounds[:-1] + earlier, bounds[1:]])
        self.hubs = np.diff(bounds) > _HUB_DEGREE
        """The nodes with very many neighbours, such as a table that every layer reads."""
        lengths, widths = sizes[owners], sizes[neighbours]
        incoming, tables = np.cumsum(lengths) - lengths, np.zeros_like(owners)
        self.links = np.column_stack(
            [neighbours, widths, tables, tables, incoming, incoming[self.reverse], own_starts[neighbours]]
        )
        self.cells = int(lengths @ widths)
        """How many a sweep up and down visits."""
        self.messages = np.zeros(lengths.sum() + LANES)
        self.scratch = np.zeros(2 * sizes.max(initial=0) + LANES)
        self.pool = self.own = np.zeros(0)
        self.own_places = self._own_cells = np.zeros(0, dtype=np.int64)

    def follow(self, pool: Floats, tables: Ints, own_places: Ints) -> None:
        """Point at where the pool has each link's table, and each node's own costs."""
        self.pool, self.own_places = pool, own_places
        self.links[:, kernels.TABLE], self.links[:, kernels.BACK_TABLE] = tables, tables[self.reverse]
        self._own_cells = np.pad(spans(own_places, self.nodes[:, kernels.CHOICES]), (0, LANES))

    def load_own_costs(self) -> None:
        """Take a copy for each node, because sweeps strike choices out of it."""
        self.own = self.pool[self._own_cells]

    @property
    def downward(self) -> Ints:
        """Of each edge's two links, that of its later end."""
        return np.flatnonzero(self.links[:, kernels.NEIGHBOUR] < self.owners)

    def edges(self) -> list[tuple[int, int]]:
        """The ends of those links."""
        return list(
            zip(self.owners[self.downward].tolist(), self.links[self.downward, kernels.NEIGHBOUR].tolist(), strict=True)
        )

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
