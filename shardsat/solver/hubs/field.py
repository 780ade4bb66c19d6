"""A whole network as the arrays that message passing runs on, with nothing eliminated, so that nodes can be fixed."""

import copy

import numpy as np

from shardsat.base.arrays import spans
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import sweep_both_ways
from shardsat.solver.dual.simd import LANES
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network

FREE = -1


class Field:
    """It holds costs only. A choice's place in `costs` and `own` is its node's entry in `starts` plus its number."""

    def __init__(self, network: Network) -> None:
        self.sizes = sizes = network.sizes
        self.starts = np.cumsum([0, *sizes.tolist()])
        first, second, table = network.costs
        on_edge = second != NO_NODE
        edge_tables, turned = np.unique(table[on_edge], return_inverse=True)
        lengths = np.diff(network.offsets)[edge_tables]
        turned_starts = len(network.cells) + np.cumsum(lengths) - lengths
        parts = [network.cells, *(network.tables[number].T.ravel() for number in edge_tables), np.zeros(LANES)]
        self.pool = np.concatenate(parts, dtype=np.float64)
        self.pool[self.pool >= FORBIDDEN] = np.inf

        self.constant = float(self.pool[network.offsets[table[first == NO_NODE]]].sum())
        alone = network.costs.only(np.flatnonzero(~on_edge & (first != NO_NODE)))
        self.costs = np.zeros(self.starts[-1] + LANES)
        self._add_costs(self.starts[alone.first], network.offsets[alone.table], sizes[alone.first])
        self.own = self.costs.copy()
        """Each choice's cost with its memory priced in."""

        owners, others = np.append(first[on_edge], second[on_edge]), np.append(second[on_edge], first[on_edge])
        order = np.lexsort((others, owners))
        reverse = np.argsort(order)[(order + len(order) // 2) % max(1, len(order))]
        owners, others = owners[order], others[order]
        tables = np.append(network.offsets[table[on_edge]], turned_starts[turned])[order]
        incoming = np.cumsum(sizes[owners]) - sizes[owners]
        columns = [others, sizes[others], tables, tables[reverse], incoming, incoming[reverse], self.starts[others]]
        self._link(owners, np.column_stack(columns))
        self.messages = np.zeros(sizes[owners].sum() + LANES)
        self.fixed = np.full(len(sizes), FREE)

    def copy(self) -> "Field":
        twin = copy.copy(self)
        twin.costs, twin.messages, twin.fixed = self.costs.copy(), self.messages.copy(), self.fixed.copy()
        return twin

    def neighbours(self, node: int) -> list[int]:
        first, end = self.nodes[node, [kernels.LINKS, kernels.LINKS_END]]
        found: list[int] = self.links[first:end, kernels.NEIGHBOUR].tolist()
        return found

    def sweep(self, temperature: float, messages: Floats | None = None) -> float:
        messages = self.messages if messages is None else messages
        return self.constant + sweep_both_ways(self.pool, self.own, self.nodes, self.links, messages, temperature)

    def fix(self, nodes: Ints, choices: Ints) -> None:
        """Their edges become costs of their neighbours, so the network falls apart as nodes are fixed."""
        self.fixed[nodes] = choices
        others = np.ones(len(self.costs), dtype=np.bool_)
        others[self.starts[nodes] + choices] = False
        places = spans(self.starts[nodes], self.sizes[nodes])
        self.costs[places[others[places]]] = np.inf
        neighbours = self.links[:, kernels.NEIGHBOUR]
        gone, other_gone = self.fixed[self.owners] != FREE, self.fixed[neighbours] != FREE
        handing = gone & (~other_gone | (self.owners < neighbours))
        links = self.links[handing]
        rows = links[:, kernels.TABLE] + self.fixed[self.owners[handing]] * links[:, kernels.WIDTH]
        self._add_costs(links[:, kernels.NEIGHBOUR_OWN], rows, links[:, kernels.WIDTH])
        self._link(self.owners[~gone & ~other_gone], self.links[~gone & ~other_gone])

    def _add_costs(self, places: Ints, rows: Ints, lengths: Ints) -> None:
        additions = np.column_stack([places, rows, lengths, np.zeros_like(rows)])
        kernels.add_tables(self.costs, self.pool, additions, np.ones(1))

    def _link(self, owners: Ints, links: Ints) -> None:
        self.owners, self.links = owners, links
        bounds = np.searchsorted(owners, np.arange(len(self.sizes) + 1))
        earlier = np.bincount(owners[links[:, kernels.NEIGHBOUR] < owners], minlength=len(self.sizes))
        self.nodes = np.column_stack([self.starts[:-1], self.sizes, bounds[:-1], bounds[:-1] + earlier, bounds[1:]])
        self.degrees = np.diff(bounds)
        self.chains = np.maximum(1, np.maximum(earlier, self.degrees - earlier))
        """How many of TRW-S's chains share each node's belief."""
        self.cells = int(self.sizes[owners] @ links[:, kernels.WIDTH])
