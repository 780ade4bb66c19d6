"""Merging parallel edges and eliminating nodes of degree 2 or less, under any multipliers.

Which nodes go depends on the network's shape alone. The tables that result depend on the multipliers, so they are
computed from a plan, in which equal layers share each sum and each elimination.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import borders_of, ints, kinds_of, kinds_of_stretches, spans
from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.simd import LANES
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network

Scope = tuple[int, int]
"""The two ends of a table, the greater first."""

CONSTANT: Scope = (NO_NODE, NO_NODE)
_CELL_STEPS_BETWEEN_CHECKS = 10**8


def scope_of(one: int, other: int) -> Scope:
    return (one, other) if one > other else (other, one)


class Elimination:
    """The order in which nodes go, and the core that is left."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.sizes: list[int] = [*network.sizes.tolist(), 1]
        self.cells = np.where(network.cells < FORBIDDEN, network.cells, np.inf)
        ones, others, tables = map(np.concatenate, zip(network.costs, network.usages, strict=True))
        examples, scopes = kinds_of(ones, others)
        self.scopes: list[Scope] = list(zip(ones[examples].tolist(), others[examples].tolist(), strict=True))
        order = np.argsort(scopes, kind="stable")
        self.by_scope = order, borders_of(np.bincount(scopes)), tables[order]
        """The cost terms and then the usage terms, sorted so; where each scope's start; and their tables."""
        neighbours: list[set[int]] = [set() for _ in network.sizes]
        for first, second in self.scopes:
            if second != NO_NODE:
                neighbours[first].add(second)
                neighbours[second].add(first)
        self.order: list[tuple[int, int, int]] = []
        """Each node that goes, with the scope of the table that takes its place."""
        gone = [False] * len(neighbours)
        pending = deque(range(len(neighbours)))
        while pending:
            node = pending.popleft()
            if gone[node] or len(neighbours[node]) > 2:
                continue
            gone[node] = True
            around = sorted(neighbours[node], reverse=True)
            left, right = [*around, NO_NODE, NO_NODE][:2]
            self.order.append((node, left, right))
            for other in around:
                neighbours[other].update(around)
                neighbours[other] -= {node, other}
            pending.extend(around)
        self.core = {node: sorted(around) for node, around in enumerate(neighbours) if not gone[node]}


class Restriction(NamedTuple):
    """Usage term `term` must lie in [least, most]."""

    term: int
    least: int
    most: int


class TablePlan:
    """How to compute every priced table. Usage terms of one class must have one multiplier."""

    def __init__(self, elimination: Elimination, classes: Ints) -> None:
        self._elimination = elimination
        self.classes = classes
        self.examples = np.unique(classes, return_index=True)[1]
        """A term of each class."""
        self._used = max(elimination.sizes) ** 2  # The pool opens with zeros, which stand for any missing table.
        self._depth = {0: 0}
        self.place: dict[Scope, int] = {}
        """Where each scope's table starts in the pool, as it is when its first end goes, or in the core."""
        self._plan_sums()
        self._first_place = dict(self.place)
        self._plan_eliminations()
        self._plan_transposes()
        self.pool = np.zeros(self._used + LANES)
        self.scratch = np.zeros((max(elimination.sizes) + LANES) ** 2)
        self.depth = max(self._depth.values())
        """No entry has been through more roundings than this."""

    def compute(self, multipliers: Floats, restrictions: tuple[Restriction, ...], deadline: Deadline) -> None:
        """Fill the pool. `multipliers` is by usage term. A restricted term must be alone in its class."""
        elimination, pool = self._elimination, self.pool
        pool[: self._sums_end] = 0
        kernels.add_tables(pool, elimination.cells, self._additions, np.append(multipliers[self.examples], 1.0))
        for term, least, most in restrictions:
            first, second, table = (int(column[term]) for column in elimination.network.usages)
            sizes = elimination.network.tables[table].ravel()
            pool[self._first_place[first, second] + np.flatnonzero((sizes < least) | (sizes > most))] = np.inf
        for steps in self._batches:
            deadline.check()
            kernels.eliminate(pool, steps, self.scratch, np.empty(max(elimination.sizes), dtype=np.int64))
        for (start, rows, columns), copy in self._transposes.items():
            pool[copy : copy + rows * columns] = self._grid(start, rows, columns).T.ravel()

    def table(self, one: int, other: int) -> Floats:
        """The priced table of a scope, with the choices of `one` as rows."""
        first, second = scope = scope_of(one, other)
        grid = self._grid(self.place.get(scope, 0), self._elimination.sizes[first], self._elimination.sizes[second])
        return grid if one == first else grid.T

    def start_of_rows(self, node: int, other: int) -> int:
        """Where a core edge's table starts, in the copy that has the choices of `node` as rows."""
        if node > other:
            return self.place[node, other]
        return self._transposes[self.place[other, node], self._elimination.sizes[other], self._elimination.sizes[node]]

    def _grid(self, start: int, rows: int, columns: int) -> Floats:
        return self.pool[start : start + rows * columns].reshape(rows, columns)

    def _reserve(self, size: int, depth: int) -> int:
        self._depth[self._used] = depth
        self._used += size
        return self._used - size

    def _plan_sums(self) -> None:
        elimination = self._elimination
        offsets = elimination.network.offsets
        order, borders, tables = elimination.by_scope
        weights = np.append(np.full(len(elimination.network.costs.table), len(self.examples)), self.classes)[order]
        firsts, kinds = kinds_of_stretches(2 * borders, np.stack([tables, weights], axis=1).ravel())
        counts, own = np.diff(borders)[firsts], spans(borders[firsts], np.diff(borders)[firsts])
        sizes = np.diff(offsets)[tables[borders[firsts]]]
        starts = ints(map(self._reserve, sizes.tolist(), (counts + 2).tolist()))
        self.place.update(zip(elimination.scopes, starts[kinds].tolist(), strict=True))
        additions = np.repeat(starts, counts), offsets[tables[own]], np.repeat(sizes, counts), weights[own]
        self._additions = np.stack(additions, axis=1)
        self._sums_end = self._used

    def _plan_eliminations(self) -> None:
        sizes, place = self._elimination.sizes, self.place
        known: dict[tuple[int, ...], int] = {}
        steps = []

        def side(node: int, other: int) -> tuple[int, int, int]:
            if other == NO_NODE:
                return 0, 0, 0
            return (place[node, other], sizes[other], 1) if node > other else (place[other, node], 1, sizes[node])

        for node, left, right in self._elimination.order:
            own, before = place.get((node, NO_NODE), 0), place.get((left, right), 0)
            step = (own, sizes[node], *side(node, left), *side(node, right), sizes[left], sizes[right], before)
            if step not in known:
                inputs = (own, step[kernels.LEFT], step[kernels.RIGHT], before)
                known[step] = self._reserve(sizes[left] * sizes[right], 3 + max(self._depth[at] for at in inputs))
            place[left, right] = known[step]
            steps.append(step)
        self.steps = np.array(steps, dtype=np.int64).reshape(-1, kernels.AFTER)
        distinct = np.array([(*step, after) for step, after in known.items()], dtype=np.int64)
        distinct = distinct.reshape(-1, kernels.AFTER + 1)
        work = np.cumsum(distinct[:, [kernels.SIZE, kernels.LEFT_SIZE, kernels.RIGHT_SIZE]].prod(axis=1))
        self._batches = np.split(distinct, np.flatnonzero(np.diff(work // _CELL_STEPS_BETWEEN_CHECKS)) + 1)

    def _plan_transposes(self) -> None:
        sizes = self._elimination.sizes
        self._transposes: dict[tuple[int, int, int], int] = {}
        for node, around in self._elimination.core.items():
            for other in around:
                if (
                    node > other
                    and (key := (self.place[node, other], sizes[node], sizes[other])) not in self._transposes
                ):
                    self._transposes[key] = self._reserve(sizes[node] * sizes[other], 0)
