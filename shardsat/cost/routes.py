"""The cheapest way to move a tensor from one layout to another: a shortest path over its layouts."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Ints, kernel
from shardsat.cost.model import LOOSE, CostModel, Packing, Traffic
from shardsat.sharding.hops import HopGraph, LayoutList
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.moves import Collective, divisible_part, reachable, reachable_pairs
from shardsat.sharding.tensor import TensorType

# The rows of a path tree. Paths are compared by the first four, in this order.
_COST, _TIE_COST, _HOPS, _LARGEST, _LAST_HOP = range(5)
_UNREACHED = 2**62
# With more than this, a search for one route stops at its target, and is not kept.
_FEW_LAYOUTS = 1000


class Cargo(NamedTuple):
    """All that the price of a tensor's moves depends on."""

    tensor: TensorType
    packing: Packing = LOOSE
    unwritten: bool = False
    """A tensor inside a fused kernel has to be written out before it is sent, and read again."""


class Hop(NamedTuple):
    collective: Collective
    axes: Axes
    before: Layout
    after: Layout
    traffic: Traffic


class Route(NamedTuple):
    """One move. `scratch` is the memory that it needs beyond its two ends."""

    hops: list[Hop]
    nanoseconds: int
    bytes_sent: int
    scratch: int


class MoveTable(NamedTuple):
    """The figures of many routes, by source and target. They are 0 where no move is possible."""

    possible: Flags
    nanoseconds: Ints
    bytes_sent: Ints
    scratch: Ints


class _Paths(NamedTuple):
    graph: HopGraph
    traffic: Ints
    """By kind of hop."""
    local_bytes: Ints
    trees: dict[int, Ints]


class Router:
    """Finds the moves that take least time or, `by_bytes`, send least. Paths are cached per type and packing."""

    def __init__(self, costs: CostModel, by_bytes: bool) -> None:
        self.costs = costs
        self._by_bytes = by_bytes
        self._listed = functools.cache(lambda shape: LayoutList(shape, costs.mesh))
        self._graph = functools.cache(lambda listed: HopGraph(listed, costs.merges_axes))
        self._paths: dict[tuple[TensorType, Packing], _Paths] = {}
        self._routes: dict[tuple[Cargo, Layout, Layout], Route] = {}

    def listed(self, tensor: TensorType) -> LayoutList:
        return self._listed(divisible_part(tensor.shape, self.costs.mesh))

    def table(
        self, cargo: Cargo, sources: Sequence[Layout], targets: Sequence[Layout], deadline: Deadline
    ) -> MoveTable:
        paths, number = self._paths_of(cargo), self.listed(cargo.tensor).number
        columns, starts = np.array(list(map(number, targets)), dtype=np.int64), list(map(number, sources))
        places = {start: place for place, start in enumerate(dict.fromkeys(starts))}
        rows = np.empty((_LAST_HOP, len(places), len(targets)), dtype=np.int64)
        for start, place in places.items():
            deadline.check()
            rows[:, place] = _tree(paths, start)[:_LAST_HOP, columns]
        possible = reachable_pairs(sources, targets)
        time, sent, scratch = (each[[places[start] for start in starts]] for each in self._figures(rows))
        if cargo.unwritten:
            writing, reading = (np.array([self._spill(cargo, each) for each in side]) for side in (sources, targets))
            time = time + (writing[:, None] + reading) * (sent > 0)
        moves = possible & np.array([not layout.is_absent for layout in targets], dtype=np.bool_)
        return MoveTable(possible, time * moves, sent * moves, scratch * moves)

    def route(self, cargo: Cargo, source: Layout, target: Layout) -> Route:
        """The move that `table` prices, hop by hop."""
        if (key := (cargo, source, target)) not in self._routes:
            self._routes[key] = self._traced(*key)
        return self._routes[key]

    def _traced(self, cargo: Cargo, source: Layout, target: Layout) -> Route:
        if not reachable(source, target):
            raise ValueError(f"no move leads from {source} to {target}")
        if target.is_absent:
            return Route([], 0, 0, 0)
        paths = self._paths_of(cargo)
        graph, listed = paths.graph, paths.graph.listed
        start, end = listed.number(source), listed.number(target)
        is_kept = len(listed) <= _FEW_LAYOUTS or start in paths.trees
        tree, at, hops = _tree(paths, start) if is_kept else _grown(paths, start, end), end, []
        while at != start:
            hop = tree[_LAST_HOP, at]
            collective, axes = graph.kinds[graph.kind_of[hop]].collective, graph.axes_of(hop)
            ends = (listed.layout(int(graph.sources[hop])), listed.layout(at))
            before, after = (Layout.of(each.dims, each.partial, source.reduction) for each in ends)
            at = int(graph.sources[hop])
            traffic = self.costs.traffic(collective, axes, int(paths.local_bytes[at]), cargo.packing)
            hops.append(Hop(collective, axes, before, after, traffic))
        time, sent, scratch = map(int, self._figures(tree[:, end]))
        if cargo.unwritten and sent:
            spill = self._spill(cargo, source) + self._spill(cargo, target)
            last = next(at for at, hop in enumerate(hops) if hop.traffic.bytes_sent)
            taken, own_bytes = hops[last].traffic
            hops[last], time = hops[last]._replace(traffic=Traffic(taken + spill, own_bytes)), time + spill
        return Route(hops[::-1], time, sent, scratch)

    def _spill(self, cargo: Cargo, layout: Layout) -> int:
        return self.costs.memory_time(cargo.tensor.nbytes // self.costs.mesh.pieces(layout.split_axes))

    def _figures(self, paths: Ints) -> tuple[Ints, Ints, Ints]:
        """Time, bytes and scratch, from a path tree's rows. At most two layouts on the way are alive at once."""
        time, sent = (_TIE_COST, _COST) if self._by_bytes else (_COST, _TIE_COST)
        return paths[time], paths[sent], np.minimum(np.maximum(paths[_HOPS] - 1, 0), 2) * paths[_LARGEST]

    def _paths_of(self, cargo: Cargo) -> _Paths:
        if (key := cargo[:2]) not in self._paths:
            graph, size = self._graph(self.listed(cargo.tensor)), cargo.tensor.nbytes
            prices = [
                self.costs.traffic(collective, axes, size // pieces, cargo.packing)
                for collective, axes, pieces in graph.kinds
            ]
            traffic = np.array(prices, dtype=np.int64).reshape(-1, 2)[:, :: -1 if self._by_bytes else 1]
            self._paths[key] = _Paths(graph, np.ascontiguousarray(traffic), size // graph.listed.pieces, {})
        return self._paths[key]


def _tree(paths: _Paths, source: int) -> Ints:
    if source not in paths.trees:
        paths.trees[source] = _grown(paths, source, goal=-1)
    return paths.trees[source]


def _grown(paths: _Paths, source: int, goal: int) -> Ints:
    graph, count = paths.graph, len(paths.local_bytes)
    tree, changed = np.zeros((_LAST_HOP + 1, count), dtype=np.int64), np.zeros(count, dtype=np.bool_)
    tree[_COST] = _UNREACHED
    tree[_COST, source], changed[source] = 0, True
    _shorten(graph.row_starts, graph.targets, graph.kind_of, paths.traffic, paths.local_bytes, changed, tree, goal)
    return tree


@kernel
def _shorten(
    row_starts: Ints,
    targets: Ints,
    kind_of: Ints,
    traffic: Ints,
    local_bytes: Ints,
    changed: Flags,
    tree: Ints,
    goal: int,
) -> None:
    """Bellman-Ford from the changed layouts. Paths have few hops, so a few rounds settle them.

    Given a `goal`, it extends no path that could not improve on the one there.
    """
    settled = False
    while not settled:
        settled = True
        for at in range(len(changed)):
            if not changed[at]:
                continue
            changed[at] = False
            hops = tree[_HOPS, at] + 1
            least = (tree[_COST, at], tree[_TIE_COST, at], hops)
            if goal >= 0 and least > (tree[_COST, goal], tree[_TIE_COST, goal], tree[_HOPS, goal]):
                continue
            largest = max(tree[_LARGEST, at], local_bytes[at]) if hops > 1 else 0
            for hop in range(row_starts[at], row_starts[at + 1]):
                to, kind = targets[hop], kind_of[hop]
                cost = least[0] + traffic[kind, 0]
                if cost > tree[_COST, to]:
                    continue
                tie_cost = least[1] + traffic[kind, 1]
                known = (tree[_COST, to], tree[_TIE_COST, to], tree[_HOPS, to], tree[_LARGEST, to])
                if (cost, tie_cost, hops, largest) < known:
                    tree[_COST, to], tree[_TIE_COST, to] = cost, tie_cost
                    tree[_HOPS, to], tree[_LARGEST, to], tree[_LAST_HOP, to] = hops, largest, hop
                    changed[to], settled = True, False
