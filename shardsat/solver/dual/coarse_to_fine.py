"""Coarse-to-fine dynamic programming: closing the gap that message passing leaves, on a coarse copy of the core.

Each node keeps the few choices that the messages favour, and one wildcard for all the rest, which takes their
least cost in every table. So the copy's optimum is a lower bound; if it uses no wildcard, it is the true optimum.
Wildcards that it does use give up the choices that they stood for, and the copy is solved again.
"""

import math
from collections.abc import Iterator

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.buckets import Factor, eliminate_all
from shardsat.solver.dual.core import Core

_MOST_KEPT_AT_FIRST = 8
# At first a node keeps the choices within this many times its even share of the gap.
_FIRST_REACH = 6


class CoarseCore:
    def __init__(self, core: Core, best: Ints, gap: float) -> None:
        self._core = core
        self._nodes: list[list[int]] = core.nodes.tolist()
        self._links: list[list[int]] = core.links.tolist()
        self._edges = [
            (node, link)
            for node, columns in enumerate(self._nodes)
            for link in range(columns[kernels.LINKS], columns[kernels.LATER_LINKS])
        ]
        self._hubs: list[bool] = core.hubs.tolist()
        self._shares: list[Floats] = []
        """Each node's belief, shared out equally among its edges."""
        self._kept: list[list[int]] = []
        for node, (start, size, first_link, _, links_end) in enumerate(self._nodes):
            incoming = self._links[first_link][kernels.INCOMING]
            messages = core.messages[incoming : incoming + size * (links_end - first_link)].reshape(-1, size)
            belief = core.own[start : start + size] + messages.sum(axis=0)
            self._shares.append(belief / len(messages))
            ranked = belief.argsort(kind="stable")[:_MOST_KEPT_AT_FIRST]
            close = ranked[belief[ranked] <= belief[ranked[0]] + _FIRST_REACH * gap / len(best)]
            # A hub that kept choices would widen every elimination, so hubs are refined last.
            self._kept.append(
                [] if self._hubs[node] else list(dict.fromkeys([int(best[node]), *sorted(close.tolist())]))
            )
        self._orders = [self._kept_first(node) for node in range(len(best))]
        self._factors: dict[int, Factor] = {}
        self._floors: dict[int, float] = {}

    def refinements(self, max_cells: int, tie: float, deadline: Deadline) -> Iterator[tuple[float, Ints]]:
        """Rising bounds, each with a solution, until they meet or the next would take more than `max_cells`."""
        changed = set(range(len(self._nodes)))
        while changed:
            sizes = [min(len(kept) + 1, len(order)) for kept, order in zip(self._kept, self._orders, strict=True)]
            for node, link in self._edges:
                if node in changed or self._links[link][kernels.NEIGHBOUR] in changed:
                    deadline.check()
                    self._coarsen(node, link, sizes)
            solved = eliminate_all(sizes, list(self._factors.values()), max_cells, tie, deadline)
            if solved is None:
                return
            groups = [
                order[choice:] if choice == size - 1 else order[choice : choice + 1]
                for order, choice, size in zip(self._orders, solved[1], sizes, strict=True)
            ]
            wild = [node for node, group in enumerate(groups) if len(group) > 1]
            solution = self._settled(groups, wild)
            yield solved[0] + math.fsum(self._floors.values()), solution
            changed = {node for node in wild if not self._hubs[node]} or set(wild)
            for node in changed:
                self._kept[node] += sorted({int(solution[node]), *self._stood_for(node, groups)})
                self._orders[node] = self._kept_first(node)

    def _kept_first(self, node: int) -> Ints:
        kept = self._kept[node]
        return np.array(kept + [choice for choice in range(len(self._shares[node])) if choice not in kept])

    def _residual(self, node: int, link: int) -> Floats:
        """The edge's table with the messages moved in. These tables alone sum to every solution's cost."""
        other, width, table, _, incoming, outgoing, _ = self._links[link]
        pool, messages, size = self._core.pool, self._core.messages, len(self._shares[node])
        rows = self._shares[node] - messages[incoming : incoming + size]
        columns = self._shares[other] - messages[outgoing : outgoing + width]
        return pool[table : table + size * width].reshape(size, width) + rows[:, None] + columns

    def _coarsen(self, node: int, link: int, sizes: list[int]) -> None:
        other = self._links[link][kernels.NEIGHBOUR]
        table = self._residual(node, link)
        for axis, end in enumerate((node, other)):
            table = np.minimum.reduceat(table.take(self._orders[end], axis), np.arange(sizes[end]), axis)
        floor = float(table.min())
        self._floors[link] = floor
        self._factors[link] = ((node, other), table - floor if floor < math.inf else table)

    def _around(self, node: int, groups: list[Ints]) -> Iterator[Floats]:
        """Each of the node's edges, cut down to what its two ends may be."""
        for link in range(self._nodes[node][kernels.LINKS], self._nodes[node][kernels.LINKS_END]):
            yield self._residual(node, link)[groups[node][:, None], groups[self._links[link][kernels.NEIGHBOUR]]]

    def _settled(self, groups: list[Ints], wild: list[int]) -> Ints:
        """A real solution: each wildcard in turn becomes its best choice."""
        groups = list(groups)
        for node in wild:
            best = int(np.argmin(sum(table.min(axis=1) for table in self._around(node, groups))))
            groups[node] = groups[node][best : best + 1]
        return np.concatenate(groups)

    def _stood_for(self, node: int, groups: list[Ints]) -> set[int]:
        """The choices that the wildcard took its costs from."""
        if self._hubs[node]:
            return set()
        return {int(groups[node][table.min(axis=1).argmin()]) for table in self._around(node, groups)}
