"""Bucket elimination: exact minimisation, for networks whose nodes have very few choices."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats

Factor = tuple[tuple[int, ...], Floats]
"""Nodes, and a table with an axis for each."""

_MAX_STORED_CELLS = 40_000_000
_CELLS_AT_ONCE = 100_000


def eliminate_all(
    sizes: list[int], factors: list[Factor], max_cells: int, tie: float, deadline: Deadline
) -> tuple[float, list[int]] | None:
    """The least sum of the factors and choices that reach it, the earliest within `tie`. None if it takes too much."""
    order = _min_fill_order(sizes, factors, max_cells, deadline)
    if order is None:
        return None
    rank = {node: index for index, node in enumerate(order)}
    buckets: dict[int, list[Factor]] = {node: [] for node in order}
    total = 0.0
    for nodes, table in factors:
        axes = sorted((axis for axis, node in enumerate(nodes) if sizes[node] > 1), key=lambda axis: rank[nodes[axis]])
        if not axes:
            total += table.item()
        else:
            table = table.squeeze()
            buckets[nodes[axes[0]]].append((tuple(nodes[axis] for axis in axes), table.T if axes == [1, 0] else table))
    for node in order:
        deadline.check()
        bucket = sorted(buckets[node], key=lambda factor: factor[1].size)
        scope = sorted({other for nodes, _ in bucket for other in nodes}, key=rank.__getitem__)
        aligned = [table.reshape([sizes[other] if other in nodes else 1 for other in scope]) for nodes, table in bucket]
        least = _least_sum(aligned, math.prod([sizes[other] for other in scope]))
        if len(scope) > 1:
            buckets[scope[1]].append((tuple(scope[1:]), least))
        else:
            total += least.item()
    choices = [0] * len(sizes)
    for node in reversed(order):
        values = np.zeros(sizes[node])
        for nodes, table in buckets[node]:
            later: list[Any] = [choices[other] for other in nodes[1:]]
            values += table[:, *later]
        choices[node] = int((values <= values.min() + tie).argmax())
    return float(total), choices


def _least_sum(tables: list[Floats], cells: int) -> Floats:
    """Over the first axis, which all the tables have. A large sum is made a slice at a time, to save memory."""
    if cells > _CELLS_AT_ONCE:
        sums: Iterator[Floats] = (sum(slices[1:], slices[0]) for slices in zip(*tables, strict=True))
        return np.asarray(functools.reduce(np.minimum, sums))
    least: Floats = sum(tables[1:], tables[0]).min(axis=0)
    return least


def _min_fill_order(sizes: list[int], factors: list[Factor], max_cells: int, deadline: Deadline) -> list[int] | None:
    """Next goes the node that joins the fewest pairs of choices which no factor joins yet."""
    neighbours: dict[int, set[int]] = {}
    for nodes, _ in factors:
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
