"""Merging parallel edges and eliminating nodes of degree 2 or less, under any multipliers.

Which nodes go depends on the network's shape alone. The tables that result depend on the multipliers, so they are
computed from a plan, in which equal layers share each sum and each elimination.
"""

import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.simd import LANES
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, Terms, distinct_rows

Scope = tuple[int, int]
"""The two ends of a table, the greater first."""

CONSTANT: Scope = (NO_NODE, NO_NODE)
_CELL_STEPS_BETWEEN_CHECKS = 10**8


def scope_of(one: int, other: int) -> Scope:
    return (one, other) if one > other else (other, one)


class Elimination:
    """The order in which nodes go, and the core that is left. Each scope that ever has a table gets a number."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.sizes = np.append(network.sizes, 1)
        self.cells = np.where(network.cells < FORBIDDEN, network.cells, np.inf)
        self.terms = Terms(*map(np.concatenate, zip(network.costs, network.usages, strict=True)))
        """The costs, and then the usages."""
        neighbours: list[set[int]] = [set() for _ in network.sizes]
        for first, second in zip(*(ends.tolist() for ends in network.edges), strict=True):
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

        self.steps = np.array(self.order, dtype=np.int64).reshape(-1, 3)
        nodes, lefts, rights = self.steps.T
        ends = np.append(self.terms.first, lefts), np.append(self.terms.second, rights)
        keys = np.concatenate([self._key(*ends), self._key(np.arange(NO_NODE, len(gone)), NO_NODE)])
        self._keys = keys[distinct_rows(keys)[0]]
        self.term_scopes = self.numbers(self.terms.first, self.terms.second)
        sides = ((nodes, NO_NODE), (nodes, lefts), (nodes, rights), (lefts, rights))
        self.step_scopes = np.column_stack([self.numbers(*each) for each in sides])
        """For each node that goes: its own table's, those toward its neighbours, and the one that it adds to."""

    @property
    def scopes(self) -> int:
        return len(self._keys)

    def numbers(self, ones: Ints | int, others: Ints | int) -> Ints:
        """Those of the scopes with these ends."""
        return np.asarray(self._keys.searchsorted(self._key(ones, others)))

    def _key(self, ones: Ints | int, others: Ints | int) -> Ints:
        keys: Ints = np.maximum(ones, others) * len(self.sizes) + np.minimum(ones, others)
        return keys


class Restriction(NamedTuple):
    """Usage term `term` must lie in [least, most]."""

    term: int
    least: int
    most: int


class TablePlan:
    """How to compute every priced table. Usage terms of one class must have one multiplier."""

    def __init__(self, elimination: Elimination, classes: Ints, owners: Ints, neighbours: Ints) -> None:
        """`owners` and `neighbours` are the nodes at the ends of the core's links."""
        self._elimination = elimination
        self.classes = classes
        self.examples = np.unique(classes, return_index=True)[1]
        """A term of each class."""
        widest = int(elimination.sizes.max())
        self._used = widest**2  # The pool opens with zeros, which stand for any missing table.
        self._depth = {0: 0}
        self._first_places = self._plan_sums()
        self._places = self._plan_eliminations()
        """Where each scope's table starts in the pool, as it is when its first end goes, or in the core."""
        self.link_places = self._plan_transposes(owners, neighbours)
        """Where each link's table starts, in the copy that has its owner's choices as rows."""
        self.pool = np.zeros(self._used + LANES)
        self.scratch = np.zeros((widest + LANES) ** 2)
        self.depth = max(self._depth.values())
        """No entry has been through more roundings than this."""

    def compute(self, multipliers: Floats, restrictions: tuple[Restriction, ...], deadline: Deadline) -> None:
        """Fill the pool. `multipliers` is by usage term. A restricted term must be alone in its class."""
        elimination, pool = self._elimination, self.pool
        pool[: self._sums_end] = 0
        kernels.add_tables(pool, elimination.cells, self._additions, np.append(multipliers[self.examples], 1.0))
        for term, least, most in restrictions:
            at = len(elimination.network.costs.table) + term
            sizes = elimination.network.tables[elimination.terms.table[at]].ravel()
            start = self._first_places[elimination.term_scopes[at]]
            pool[start + np.flatnonzero((sizes < least) | (sizes > most))] = np.inf
        for steps in self._batches:
            deadline.check()
            kernels.eliminate(pool, steps, self.scratch, np.empty(elimination.sizes.max(), dtype=np.int64))
        for start, rows, columns, copy in self._transposes:
            pool[copy : copy + rows * columns] = self._grid(start, rows, columns).T.ravel()

    def table(self, one: int, other: int) -> Floats:
        """The priced table of a scope, with the choices of `one` as rows."""
        first, second = scope_of(one, other)
        grid = self._grid(int(self.places(first, second)), *self._elimination.sizes[[first, second]])
        return grid if one == first else grid.T

    def places(self, ones: Ints | int, others: Ints | int) -> Ints:
        return np.asarray(self._places[self._elimination.numbers(ones, others)])

    def _grid(self, start: int, rows: int, columns: int) -> Floats:
        return self.pool[start : start + rows * columns].reshape(rows, columns)

    def _reserve(self, size: int, depth: int) -> int:
        self._depth[self._used] = depth
        self._used += size
        return self._used - size

    def _plan_sums(self) -> Ints:
        """Returns each scope's place before any node goes."""
        elimination, terms = self._elimination, self._elimination.terms
        offsets, lengths = elimination.network.offsets.tolist(), np.diff(elimination.network.offsets).tolist()
        weights = np.append(np.full(len(elimination.network.costs.table), len(self.examples)), self.classes)
        parts = np.column_stack([terms.table, weights])[np.argsort(elimination.term_scopes, kind="stable")]
        counts, packed = np.bincount(elimination.term_scopes, minlength=elimination.scopes), parts.tobytes()
        bounds = (np.cumsum(np.append(0, counts)) * 2 * parts.itemsize).tolist()
        keys = [packed[start:stop] for start, stop in itertools.pairwise(bounds)]
        known, additions = {b"": 0}, []
        for key in filter(None, dict.fromkeys(keys)):
            listed = np.frombuffer(key, dtype=np.int64).reshape(-1, 2).tolist()
            start = known[key] = self._reserve(lengths[listed[0][0]], len(listed) + 2)
            additions += [(start, offsets[table], lengths[table], weight) for table, weight in listed]
        self._additions = np.array(additions, dtype=np.int64).reshape(-1, 4)
        self._sums_end = self._used
        return np.array([known[key] for key in keys], dtype=np.int64)

    def _plan_eliminations(self) -> Ints:
        """Returns each scope's place after all have gone."""
        elimination = self._elimination
        sizes, (node, left, right) = elimination.sizes, elimination.steps.T
        self.steps = steps = np.zeros((len(node), kernels.AFTER), dtype=np.int64)
        steps[:, [kernels.SIZE, kernels.LEFT_SIZE, kernels.RIGHT_SIZE]] = sizes[elimination.steps]
        for side, other in ((kernels.LEFT, left), (kernels.RIGHT, right)):
            strides = np.where(node > other, [sizes[other], np.ones_like(node)], [np.ones_like(node), sizes[node]])
            steps[:, side + 1 : side + 3] = (strides * (other != NO_NODE)).T
        # A side with no neighbour reads the zeros, whose place stands last.
        scopes = elimination.step_scopes.copy()
        scopes[:, 1:3][elimination.steps[:, 1:] == NO_NODE] = -1
        places, known = [*self._first_places.tolist(), 0], dict[tuple[int, ...], int]()
        inputs, firsts = list[tuple[int, ...]](), list[int]()
        shapes, cells = distinct_rows(*steps.T)[1], sizes[left] * sizes[right]
        for shape, own, to_left, to_right, result in np.column_stack([shapes, scopes]).tolist():
            step = (places[own], places[to_left], places[to_right], places[result], shape)
            if step not in known:
                firsts.append(len(inputs))
                known[step] = self._reserve(int(cells[len(inputs)]), 3 + max(self._depth[at] for at in step[:4]))
            places[result] = known[step]
            inputs.append(step)
        read = np.array(inputs, dtype=np.int64).reshape(-1, 5)[:, :4]
        steps[:, [kernels.OWN, kernels.LEFT, kernels.RIGHT, kernels.BEFORE]] = read
        distinct = np.column_stack([steps[firsts], np.array(list(known.values()), dtype=np.int64)])
        work = np.cumsum(distinct[:, [kernels.SIZE, kernels.LEFT_SIZE, kernels.RIGHT_SIZE]].prod(axis=1))
        self._batches = np.split(distinct, np.flatnonzero(np.diff(work // _CELL_STEPS_BETWEEN_CHECKS)) + 1)
        return np.array(places[:-1], dtype=np.int64)

    def _plan_transposes(self, owners: Ints, neighbours: Ints) -> Ints:
        sizes, places, turned = self._elimination.sizes, self.places(owners, neighbours), owners < neighbours
        tables = np.array([places[turned], sizes[neighbours[turned]], sizes[owners[turned]]])
        examples, kinds = distinct_rows(*tables)
        self._transposes = [
            (start, rows, columns, self._reserve(rows * columns, 0))
            for start, rows, columns in tables.T[examples].tolist()
        ]
        places[turned] = np.array([each[-1] for each in self._transposes], dtype=np.int64)[kinds]
        return places
