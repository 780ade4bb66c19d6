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
from shardsat.solver.dual.buckets import Buckets
from shardsat.solver.dual.core import Core

_MOST_KEPT_AT_FIRST = 8
# At first a node keeps the choices within this many times its even share of the gap.
_FIRST_REACH = 6


class CoarseCore:
    def __init__(self, core: Core, best: Ints, gap: float) -> None:
        self._core = core
        self._nodes: list[list[int]] = core.nodes.tolist()
        self._links: list[list[int]] = core.links.tolist()
        self._edges: list[int] = core.downward.tolist()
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
        self._groups = [self._grouped(node) for node in range(len(best))]
        """For each node, the coarse choice that stands for each of its own."""
        self._tables = [np.zeros((0, 0))] * len(self._edges)
        self._floors = np.zeros(len(self._edges))
        self._rows = np.empty(len(core.scratch), dtype=np.int64)

    def refinements(
        self, buckets: Buckets, max_cells: int, tie: float, deadline: Deadline
    ) -> Iterator[tuple[float, Ints]]:
        """Rising bounds, each with a solution, until they meet or the next would take more than `max_cells`."""
        changed = set(range(len(self._nodes)))
        while changed:
            counts = np.array([len(kept) for kept in self._kept])
            sizes = np.minimum(counts + 1, self._core.nodes[:, kernels.CHOICES])
            for edge, (node, other) in enumerate(buckets.edges):
                if node in changed or other in changed:
                    deadline.check()
                    self._coarsen(edge, node, (sizes[node], sizes[other]))
            if (solved := buckets.minimise(sizes, self._tables, tie, max_cells)) is None:
                return
            picks = zip(self._groups, solved[1].tolist(), strict=True)
            groups = [(own == choice).nonzero()[0] for own, choice in picks]
            wild = [node for node, group in enumerate(groups) if len(group) > 1]
            solution = self._settled(groups, wild)
            yield solved[0] + math.fsum(self._floors), solution
            changed = {node for node in wild if not self._hubs[node]} or set(wild)
            for node in changed:
                deadline.check()
                self._kept[node] += sorted({int(solution[node]), *self._stood_for(node, groups)})
                self._groups[node] = self._grouped(node)

    def _grouped(self, node: int) -> Ints:
        kept = self._kept[node]
        groups = np.full(len(self._shares[node]), len(kept))
        groups[kept] = np.arange(len(kept))
        return groups

    def _shifts(self, node: int, link: int) -> tuple[Floats, Floats]:
        """What the messages add to the rows and columns of the edge's table. These tables alone sum to every cost."""
        other, width, _, _, incoming, outgoing, _ = self._links[link]
        messages, own = self._core.messages, self._shares[node]
        return own - messages[incoming : incoming + len(own)], self._shares[other] - messages[
            outgoing : outgoing + width
        ]

    def _coarsen(self, edge: int, node: int, shape: tuple[int, int]) -> None:
        core, link, coarse = self._core, self._edges[edge], np.full(shape, np.inf)
        other, _, table, *_ = self._links[link]
        groups = self._groups[node], self._groups[other]
        kernels.coarsen(coarse, core.pool, table, *self._shifts(node, link), *groups, self._rows, core.scratch)
        floor = self._floors[edge] = coarse.min()
        self._tables[edge] = coarse - floor if floor < math.inf else coarse

    def _around(self, node: int, groups: list[Ints]) -> Iterator[Floats]:
        """Each of the node's edges with the messages moved in, cut down to what its two ends may be."""
        for link in range(self._nodes[node][kernels.LINKS], self._nodes[node][kernels.LINKS_END]):
            other, width, table, *_ = self._links[link]
            rows, columns, (own, theirs) = groups[node][:, None], groups[other], self._shifts(node, link)
            yield self._core.pool[table + rows * width + columns] + own[rows] + theirs[columns]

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
