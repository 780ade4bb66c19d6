"""Bucket elimination: exact minimisation, for networks whose nodes have very few choices."""

import heapq
import itertools
import math

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints, kernel

_MAX_STORED_CELLS = 40_000_000
# An order is kept until the nodes' growth has made it this many times as dear, and worth the time to find another.
_GROWTH, _FEW_CELLS_A_NODE = 3, 10_000
_BLOCK = 256


class Buckets:
    """For one graph, whose nodes may gain choices from one call to the next."""

    def __init__(self, edges: list[tuple[int, int]], deadline: Deadline) -> None:
        self.edges = edges
        self._deadline = deadline
        self._plan: _Plan | None = None
        self._worth_replanning = 0.0

    def minimise(self, sizes: Ints, tables: list[Floats], tie: float, max_cells: int) -> tuple[float, Ints] | None:
        """The least sum of the edges' tables, and choices that reach it, the earliest within `tie`.

        None if that takes more than `max_cells`.
        """
        plan = self._plan
        if plan is None or not plan.suits(sizes, min(max_cells, self._worth_replanning)):
            order = _min_fill_order(sizes.tolist(), self.edges, max_cells, self._deadline)
            if order is None:
                return None
            plan = self._plan = _Plan(sizes, self.edges, order)
            self._worth_replanning = max(_GROWTH * plan.cells(sizes), _FEW_CELLS_A_NODE * len(sizes))
        self._deadline.check()
        return plan.minimise(sizes, tables, tie)


class _Plan:
    """The factors are the edges, and then what each elimination leaves. Nodes with one choice are in no scope."""

    def __init__(self, sizes: Ints, edges: list[tuple[int, int]], order: list[int]) -> None:
        self._is_free = sizes > 1
        self._order = np.array(order, dtype=np.int64)
        rank = {node: index for index, node in enumerate(order)}
        scopes = [[node for node in edge if node in rank] for edge in edges]
        # The last bucket has the factors that are constants.
        buckets: list[list[int]] = [[] for _ in range(len(order) + 1)]
        for factor, scope in enumerate(scopes):
            buckets[min(map(rank.__getitem__, scope), default=-1)].append(factor)
        for node, bucket in zip(order, buckets, strict=False):
            scope = sorted({other for factor in bucket for other in scopes[factor]} - {node}, key=rank.__getitem__)
            buckets[rank[scope[0]] if scope else -1].append(len(scopes))
            scopes.append(scope)
        self._scopes, self._buckets = _flattened(scopes), _flattened(buckets)
        self._constants = buckets[-1]

    def suits(self, sizes: Ints, max_cells: float) -> bool:
        is_small = self._left(sizes).sum() <= _MAX_STORED_CELLS and self.cells(sizes) <= max_cells
        return is_small and np.array_equal(sizes > 1, self._is_free)

    def cells(self, sizes: Ints) -> float:
        return float(self._left(sizes) @ sizes[self._order])

    def minimise(self, sizes: Ints, tables: list[Floats], tie: float) -> tuple[float, Ints]:
        lengths = np.append([table.size for table in tables], self._left(sizes)).astype(np.int64)
        starts, pool = np.cumsum(lengths) - lengths, np.empty(lengths.sum())
        np.concatenate(tables, axis=None, out=pool[: lengths[: len(tables)].sum()])
        factors = (pool, starts, sizes, *self._scopes, *self._buckets, self._order)
        widest, fullest = np.diff(self._scopes[1]).max(), np.diff(self._buckets[1])[:-1].max(initial=0)
        strides, offsets = np.empty((fullest, widest + 1), dtype=np.int64), np.empty((fullest, _BLOCK), dtype=np.int64)
        _eliminate(*factors, strides, offsets, np.empty(fullest, dtype=np.int64), np.empty(_BLOCK))
        choices = np.zeros(len(sizes), dtype=np.int64)
        _choose(*factors, tie, choices, np.empty(sizes.max()))
        return math.fsum(pool[starts[self._constants]]), choices

    def _left(self, sizes: Ints) -> Floats:
        """The size of the table that each elimination leaves."""
        nodes, bounds = self._scopes
        products: Floats = np.ones(len(bounds) - 1)
        np.multiply.at(products, np.arange(len(products)).repeat(np.diff(bounds)), sizes[nodes].astype(np.float64))
        return products[len(products) - len(self._order) :]


def _flattened(lists: list[list[int]]) -> tuple[Ints, Ints]:
    """End to end, and where each starts."""
    return np.array([*itertools.chain(*lists)], dtype=np.int64), np.cumsum([0, *map(len, lists)])


@kernel
def _eliminate(
    pool: Floats,
    starts: Ints,
    sizes: Ints,
    scopes: Ints,
    scope_starts: Ints,
    buckets: Ints,
    bucket_starts: Ints,
    order: Ints,
    strides: Ints,
    offsets: Ints,
    bases: Ints,
    sums: Floats,
) -> None:
    """Fill the table that each node leaves, a block of its last axes at a time. The last four are scratch."""
    for step in range(len(order)):
        left = len(starts) - len(order) + step
        axes = scopes[scope_starts[left] : scope_starts[left + 1]]
        factors = buckets[bucket_starts[step] : bucket_starts[step + 1]]
        # Each factor's stride along each of those axes, and then along the node's own.
        for at in range(len(factors)):
            stride = 1
            for axis in range(len(axes) + 1):
                strides[at, axis] = 0
            for place in range(scope_starts[factors[at] + 1] - 1, scope_starts[factors[at]] - 1, -1):
                axis = 0
                while axis < len(axes) and axes[axis] != scopes[place]:
                    axis += 1
                strides[at, axis], stride = stride, stride * sizes[scopes[place]]
            offsets[at, 0] = 0
        outer, block, blocks = len(axes), 1, 1
        while outer and block * sizes[axes[outer - 1]] <= _BLOCK:
            outer -= 1
            for at in range(len(factors)):
                for cell in range(block, block * sizes[axes[outer]]):
                    offsets[at, cell] = offsets[at, cell - block] + strides[at, outer]
            block *= sizes[axes[outer]]
        for axis in range(outer):
            blocks *= sizes[axes[axis]]
        for number in range(blocks):
            least, rest = pool[starts[left] + number * block :], number
            for at in range(len(factors)):
                bases[at] = starts[factors[at]]
            for axis in range(outer - 1, -1, -1):
                rest, choice = divmod(rest, sizes[axes[axis]])
                for at in range(len(factors)):
                    bases[at] += choice * strides[at, axis]
            for cell in range(block):
                least[cell] = np.inf
            for choice in range(sizes[order[step]]):
                for cell in range(block):
                    sums[cell] = 0.0
                for at in range(len(factors)):
                    base, own = bases[at] + choice * strides[at, len(axes)], offsets[at]
                    for cell in range(block):
                        sums[cell] += pool[np.uint64(base + own[cell])]
                for cell in range(block):
                    least[cell] = min(least[cell], sums[cell])


@kernel
def _choose(
    pool: Floats,
    starts: Ints,
    sizes: Ints,
    scopes: Ints,
    scope_starts: Ints,
    buckets: Ints,
    bucket_starts: Ints,
    order: Ints,
    tie: float,
    choices: Ints,
    values: Floats,
) -> None:
    for step in range(len(order) - 1, -1, -1):
        node, least = order[step], np.inf
        for choice in range(sizes[node]):
            choices[node], values[choice] = choice, 0.0
            for factor in buckets[bucket_starts[step] : bucket_starts[step + 1]]:
                cell = 0
                for other in scopes[scope_starts[factor] : scope_starts[factor + 1]]:
                    cell = cell * sizes[other] + choices[other]
                values[choice] += pool[starts[factor] + cell]
            least = min(least, values[choice])
        choices[node] = 0
        while values[choices[node]] > least + tie:
            choices[node] += 1


def _min_fill_order(
    sizes: list[int], edges: list[tuple[int, int]], max_cells: int, deadline: Deadline
) -> list[int] | None:
    """Next goes the node that joins the fewest pairs of choices which no table joins yet."""
    neighbours: dict[int, set[int]] = {}
    for nodes in edges:
        free = {node for node in nodes if sizes[node] > 1}
        for node in free:
            neighbours.setdefault(node, set()).update(free - {node})

    def score(node: int) -> tuple[float, float]:
        around = neighbours[node]
        width = math.prod([sizes[other] for other in around])
        if width > _MAX_STORED_CELLS:
            return math.inf, math.inf
        pairs = itertools.combinations(around, 2)
        return sum([sizes[one] * sizes[other] for one, other in pairs if other not in neighbours[one]]), width

    scores = {node: score(node) for node in neighbours}
    heap = sorted((value, node) for node, value in scores.items())
    order: list[int] = []
    cells = stored = 0.0
    while heap:
        value, node = heapq.heappop(heap)
        if node not in neighbours or scores[node] != value:
            continue
        deadline.check()
        cells, stored = cells + value[1] * sizes[node], stored + value[1]
        if cells > max_cells or stored > _MAX_STORED_CELLS:
            return None
        order.append(node)
        around = neighbours.pop(node)
        for other in around:
            neighbours[other] |= around
            neighbours[other] -= {node, other}
        for other in around:
            scores[other] = score(other)
            heapq.heappush(heap, (scores[other], other))
    return order
