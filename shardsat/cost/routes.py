"""The cheapest way to move a tensor from one layout to another: a shortest path over its layouts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Ints, kernel
from shardsat.cost.model import CostModel, Traffic
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.moves import Collective, HopGraph, divisible_part, reachable, reachable_pairs
from shardsat.sharding.tensor import Shape, TensorType

# The rows of a path tree. Paths are compared by the first four, in this order.
_COST, _TIE_COST, _HOPS, _LARGEST, _LAST_HOP = range(5)
_UNREACHED = 2**62


class Cargo(NamedTuple):
    """All that the price of a tensor's moves depends on."""

    tensor: TensorType
    bucketed: bool = False
    """Weights and their gradients travel many to a call."""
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
    local_bytes: Ints
    trees: dict[int, Ints]


class Router:
    """Finds the moves that take least time or, `by_bytes`, send least. Paths are cached per type and bucketing."""

    def __init__(self, costs: CostModel, by_bytes: bool) -> None:
        self.costs = costs
        self._by_bytes = by_bytes
        self._graphs: dict[Shape, HopGraph] = {}
        self._paths: dict[tuple[TensorType, bool], _Paths] = {}
        self._routes: dict[tuple[Cargo, Layout, Layout], Route] = {}

    def layouts(self, tensor: TensorType, deadline: Deadline) -> list[Layout]:
        """Every layout of the tensor, with sums standing for all reductions."""
        return self._graph_of(tensor, deadline).layouts

    def table(
        self, cargo: Cargo, sources: Sequence[Layout], targets: Sequence[Layout], deadline: Deadline
    ) -> MoveTable:
        paths = self._paths_of(cargo, deadline)
        columns = np.array([paths.graph.number(layout) for layout in targets], dtype=np.int64)
        rows = np.empty((_LAST_HOP + 1, len(sources), len(targets)), dtype=np.int64)
        for row, source in enumerate(sources):
            deadline.check()
            rows[:, row] = _tree(paths, paths.graph.number(source))[:, columns]
        possible = reachable_pairs(sources, targets)
        time, sent, scratch = self._figures(rows)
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
        paths = self._paths_of(cargo, Deadline())
        graph, start, end = paths.graph, paths.graph.number(source), paths.graph.number(target)
        tree, at, hops = _tree(paths, start), end, []
        while at != start:
            hop = tree[_LAST_HOP, at]
            collective, axes, _ = graph.kinds[graph.kind_of[hop]]
            ends = (graph.layouts[graph.sources[hop]], graph.layouts[at])
            before, after = (Layout.of(each.dims, each.partial, source.reduction) for each in ends)
            at = int(graph.sources[hop])
            traffic = self.costs.traffic(collective, axes, int(paths.local_bytes[at]), cargo.bucketed)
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

    def _graph_of(self, tensor: TensorType, deadline: Deadline) -> HopGraph:
        shape = divisible_part(tensor.shape, self.costs.mesh)
        if shape not in self._graphs:
            self._graphs[shape] = HopGraph(shape, self.costs.mesh, deadline, self.costs.merges_axes)
        return self._graphs[shape]

    def _paths_of(self, cargo: Cargo, deadline: Deadline) -> _Paths:
        if (key := cargo[:2]) not in self._paths:
            graph, size = self._graph_of(cargo.tensor, deadline), cargo.tensor.nbytes
            prices = [
                self.costs.traffic(collective, axes, size // pieces, cargo.bucketed)
                for collective, axes, pieces in graph.kinds
            ]
            traffic = np.array(prices, dtype=np.int64)[:, :: -1 if self._by_bytes else 1][graph.kind_of]
            self._paths[key] = _Paths(graph, np.ascontiguousarray(traffic), size // graph.pieces, {})
        return self._paths[key]


def _tree(paths: _Paths, source: int) -> Ints:
    if source not in paths.trees:
        count = len(paths.local_bytes)
        tree = paths.trees[source] = np.zeros((_LAST_HOP + 1, count), dtype=np.int64)
        tree[_COST] = _UNREACHED
        tree[_COST, source] = 0
        changed = np.arange(count) == source
        _shorten(paths.graph.row_starts, paths.graph.targets, paths.traffic, paths.local_bytes, changed, tree)
    return paths.trees[source]


@kernel
def _shorten(row_starts: Ints, targets: Ints, traffic: Ints, local_bytes: Ints, changed: Flags, tree: Ints) -> None:
    """Bellman-Ford from the changed layouts. Paths have few hops, so a few rounds settle them."""
    settled = False
    while not settled:
        settled = True
        for at in range(len(changed)):
            if not changed[at]:
                continue
            changed[at] = False
            hops = tree[_HOPS, at] + 1
            largest = max(tree[_LARGEST, at], local_bytes[at]) if hops > 1 else 0
            for hop in range(row_starts[at], row_starts[at + 1]):
                to = targets[hop]
                cost, tie_cost = tree[_COST, at] + traffic[hop, 0], tree[_TIE_COST, at] + traffic[hop, 1]
                known = (tree[_COST, to], tree[_TIE_COST, to], tree[_HOPS, to], tree[_LARGEST, to])
                if (cost, tie_cost, hops, largest) < known:
                    tree[_COST, to], tree[_TIE_COST, to] = cost, tie_cost
                    tree[_HOPS, to], tree[_LARGEST, to], tree[_LAST_HOP, to] = hops, largest, hop
                    changed[to], settled = True, False
