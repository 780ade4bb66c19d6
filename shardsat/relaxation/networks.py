"""A skeleton's kinds of block as arrays for the kernels, for meshes of some number of axes."""

import functools
import graphlib
import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.cost.model import Packing
from shardsat.relaxation import kernels
from shardsat.relaxation.resources import BACKWARD_HOST, HOSTS, MOVES, RETURN
from shardsat.relaxation.skeleton import Edge, End, Form, Kind, Op, Skeleton
from shardsat.relaxation.states import OpStates, absent_state, op_states
from shardsat.solver.dual.simd import LANES

_FORESTS = 6
RUNS = "runs"
"""Stands for two values: 1 for an op that runs, and 0 for one that does not."""


class Table(NamedTuple):
    """What an edge's table depends on. With `item_bytes`, it is one of memory."""

    nbytes: int
    growth: int
    classes: int
    packing: Packing
    exposed: float
    item_bytes: int
    closes: int | None = None
    """For an edge that closes a ring, its resource. Each evaluation fills such a table anew."""


class Held(NamedTuple):
    """What the share of a tensor that a device holds depends on, beside its state."""

    classes: int
    growth: int


class Even(NamedTuple):
    """Ops that run together, each split evenly."""

    ops: tuple[Op, ...]


class Border(NamedTuple):
    node: int
    incoming: Ints
    """By link and state, where the messages to it are."""
    table: Table
    leaves: bool
    resource: int
    """What its tensor's moves count as."""


class Network(NamedTuple):
    """The columns are named in `kernels`. Borders are the last nodes, from `inner` on."""

    nodes: Ints
    links: Ints
    states: Ints
    """Lists that give a port's state for each choice of its node."""
    terms: Ints
    scales: Floats
    orders: tuple[Ints, Ints]
    """In which to read off a solution."""
    forests: Callable[[], list[Ints]]
    """On which to improve one. Most networks only give bounds, and never need them."""
    inner: int
    borders: tuple[list[Border], ...]
    is_ring: bool
    """Whether the block recurs, so that an edge closes it from one border to the other as if it followed itself."""
    vertices: list[int]
    """Each node's, in its kind."""
    ports: list[Ints]
    """For each node, by port and choice, the state."""
    messages: int


def states_in(form: Form, axes: int) -> int:
    return absent_state(form.classes.number, axes) + 1


class Networks:
    """Also lays out the two pools that each mesh fills: the values of nodes' own terms, and the tables of edges."""

    def __init__(self, skeleton: Skeleton, axes: int) -> None:
        self.skeleton = skeleton
        self.axes = axes
        self.ops: dict[Op, tuple[OpStates, Ints]] = {}
        """With each, the ports' states in all of its choices."""
        self.values: dict[Op | Held | Even | str, slice] = {}
        """An op's times; the share of a tensor that a device holds in each state; or some ops' time."""
        self.tables: dict[Table, slice] = {}
        rings = {kind for kind, count in Counter(skeleton.blocks).items() if count > 1}
        self.by_kind = [self._network(kind, number in rings) for number, kind in enumerate(skeleton.kinds)]

    def _ports(self, op: Op) -> Ints:
        if op not in self.ops:
            classes, is_stored = tuple(form.classes for form in op.forms), all(form.is_weight for form in op.forms)
            found = op_states(op.signature, classes, op.carried, self.axes, self.skeleton.splittable, is_stored)
            ports, absent = found.ports, np.array([[states_in(form, self.axes) - 1] for form in op.forms])
            if op.chooses:
                ports = np.hstack([np.where(np.arange(3)[:, None] == at, absent, ports) for at in (1, 0)])
            self.ops[op] = found, np.hstack([ports, absent]) if op.is_optional else ports
        return self.ops[op][1]

    def _table(self, form: Form, item_bytes: int, closes: int | None = None) -> Table:
        nbytes = form.tensor.elements * item_bytes or form.tensor.nbytes
        table = Table(nbytes, form.growth, form.classes.number, form.packing, form.exposed, item_bytes, closes)
        _reserve(self.tables, table, 2 * states_in(form, self.axes) ** 2)
        return table

    def _network(self, kind: Kind, recurs: bool) -> Network:
        before, after = ([vertex for vertex, _ in side] for side in kind.borders)
        forms = [[kind.vertices[vertex].form for vertex in side] for side in (before, after)]
        is_ring = recurs and forms[0] == forms[1]
        vertices = [at for at in range(len(kind.vertices)) if at not in before + after]
        inner = len(vertices)
        vertices += before + after
        node_of = {vertex: node for node, vertex in enumerate(vertices)}
        edges = [each for each in kind.edges if min(node_of[each.source.vertex], node_of[each.target.vertex]) < inner]
        for (first, leaves), second, form in zip(kind.borders[0], after, forms[0], strict=True) if is_ring else ():
            assert form is not None
            source, target = map(End, (first, second) if leaves else (second, first))
            edges.append(Edge(source, target, form, MOVES[leaves]))
        ports = [
            self._ports(op) if op else np.arange(states_in(form, self.axes))[None]  # type: ignore[arg-type]
            for op, form, _ in map(kind.vertices.__getitem__, vertices)
        ]
        lists: dict[Hashable, slice] = {}
        pool: list[Ints] = []

        def listed(key: Hashable, states: Ints) -> int:
            pool.extend([] if key in lists else [states])
            return _reserve(lists, key, len(states))

        def states_at(end: End) -> int:
            own = ports[node_of[end.vertex]]
            return listed((id(own), end.port) if kind.vertices[end.vertex].op else own.shape[1], own[end.port])

        seen: list[list[tuple[int, ...]]] = [[] for _ in vertices]
        messages = 0
        for source, target, form, resource, item_bytes in edges:
            ends = (node_of[source.vertex], node_of[target.vertex])
            width, start = (
                states_in(form, self.axes),
                self.tables[self._table(form, item_bytes, resource if min(ends) >= inner else None)].start,
            )
            if ends[0] != ends[1]:
                for side, (own, other) in enumerate(((source, target), (target, source))):
                    ways = (messages + side * (width + LANES), messages + (1 - side) * (width + LANES))
                    row = (
                        ends[1 - side],
                        states_at(own),
                        states_at(other),
                        start + side * width**2,
                        width,
                        resource,
                        *ways,
                    )
                    seen[ends[side]].append(row)
                messages += 2 * (width + LANES)
        terms, scales = [], []
        for node, (op, _, counted_as) in enumerate(map(kind.vertices.__getitem__, vertices)):
            if op and counted_as is not None:
                count = ports[node].shape[1]
                terms.append((node, listed(count, np.arange(count)), _reserve(self.values, op, count), counted_as))
                scales.append(1.0)
        for end, form, amount, resource in kind.held:
            start = _reserve(self.values, Held(form.classes.number, form.growth), states_in(form, self.axes))
            terms.append((node_of[end.vertex], states_at(end), start, resource))
            scales.append(float(form.tensor.elements * amount))
        for resource in sorted({each for _, each in kind.even}) if vertices else ():
            ops, count = Even(tuple(op for op, own in kind.even if own == resource)), ports[0].shape[1]
            terms.append(
                (0, listed(("any", count), np.zeros(count, np.int64)), _reserve(self.values, ops, 1), resource)
            )
            scales.append(1.0)

        for node, may_lack, launches, host in _launching(kind, vertices) if self.skeleton.launch_time else ():
            count = ports[node].shape[1]
            runs = listed(("runs", count, may_lack), (np.arange(count) == count - may_lack).astype(np.int64))
            terms.append((node, runs, _reserve(self.values, RUNS, 2), host))
            scales.append(float(launches * self.skeleton.launch_time))

        def border(side: int, vertex: int, leaves: bool) -> Border:
            form = kind.vertices[vertex].form
            assert form is not None
            starts = [row[kernels.INCOMING] for row in seen[node_of[vertex]] if row[kernels.NEIGHBOUR] < inner]
            incoming = np.array(starts, dtype=np.int64)[:, None] + np.arange(states_in(form, self.axes))
            return Border(node_of[vertex], incoming, self._table(form, 0), leaves, MOVES[leaves != side])

        rows = [sorted(own) for own in seen]
        flops = [op.signature.flops if op else 0 for op, *_ in map(kind.vertices.__getitem__, vertices)]
        flows = [
            (node_of[source.vertex], node_of[target.vertex])
            for source, target, _, resource, item_bytes in kind.edges
            if resource != RETURN and not item_bytes
        ]
        return Network(
            nodes=_nodes(rows, [each.shape[1] for each in ports]),
            links=np.array([row for own in rows for row in own], dtype=np.int64).reshape(-1, 8),
            states=np.concatenate([np.zeros(0, dtype=np.int64), *pool]),
            terms=np.array(terms, dtype=np.int64).reshape(-1, 4),
            scales=np.array(scales),
            orders=(_readers_first(len(rows), flows), _connected_order(rows, flops)),
            forests=functools.cache(lambda: _forests(rows)),
            inner=inner,
            borders=tuple([border(side, *each) for each in own] for side, own in enumerate(kind.borders)),
            is_ring=is_ring,
            vertices=vertices,
            ports=ports,
            messages=messages,
        )


def _launching(kind: Kind, vertices: list[int]) -> Iterator[tuple[int, bool, int, int]]:
    """Each is a node, whether it may be absent, its launches and their resource. Node 0 has those that must run."""
    yield from ((0, False, count, host) for count, host in zip(kind.launches, HOSTS, strict=True) if vertices)
    for node, (op, _, _) in enumerate(map(kind.vertices.__getitem__, vertices)):
        if op and op.is_optional and op.signature.launches:
            yield node, True, op.signature.launches, BACKWARD_HOST


def _reserve(places: dict, key: Hashable, size: int) -> int:  # type: ignore[type-arg]
    if key not in places:
        start = next(reversed(places.values())).stop if places else 0
        places[key] = slice(start, start + size)
    return int(places[key].start)


def _nodes(rows: list[list[tuple[int, ...]]], choices: list[int]) -> Ints:
    nodes, own, first = [], 0, 0
    for node, (links, count) in enumerate(zip(rows, choices, strict=True)):
        nodes.append(
            (own, count, first, first + sum(row[kernels.NEIGHBOUR] < node for row in links), first + len(links))
        )
        own, first = own + count, first + len(links)
    return np.array(nodes, dtype=np.int64).reshape(-1, 5)


def _readers_first(count: int, flows: list[tuple[int, int]]) -> Ints:
    """A tensor can always be made for those that need it, so this order never ends in an impossible move."""
    readers: dict[int, list[int]] = {node: [] for node in range(count)}
    for source, target in flows:
        readers[source].append(target)
    sorter, order, ready = graphlib.TopologicalSorter(readers), [], list[int]()
    sorter.prepare()
    while ready := ready + list(sorter.get_ready()):
        order.append(ready.pop())
        sorter.done(order[-1])
    return np.array(order, dtype=np.int64)


def _connected_order(rows: list[list[tuple[int, ...]]], flops: list[int]) -> Ints:
    """From the op with most FLOPs outwards. Symmetric plans tie, and nodes that are decided apart would mix them."""
    order: dict[int, None] = {}
    for start in sorted(range(len(rows)), key=lambda node: -flops[node]):
        waiting = [(0, start)]
        while waiting:
            distance, node = heapq.heappop(waiting)
            if node not in order:
                order[node] = None
                for row in rows[node]:
                    heapq.heappush(waiting, (distance + 1, row[kernels.NEIGHBOUR]))
    return np.array(list(order), dtype=np.int64)


def _forests(rows: list[list[tuple[int, ...]]]) -> list[Ints]:
    """Large sets of nodes with no cycle among them. Each takes first the nodes that those before it left out most."""
    firsts, draw = list(itertools.accumulate(map(len, rows), initial=0)), random.Random(0)
    neighbours = [[row[kernels.NEIGHBOUR] for row in own] for own in rows]
    left_out, forests = [0] * len(rows), []
    for _ in range(_FORESTS):
        trees: dict[int, list[int]] = {}
        for node in sorted(range(len(rows)), key=lambda each: draw.random() - left_out[each] + len(rows[each]) / 4):
            joined = [trees[other] for other in neighbours[node] if other in trees]
            if len(set(map(id, joined))) < len(joined):
                left_out[node] += 1
                continue
            largest = max(joined, key=len, default=[])
            for member in [node, *(each for tree in joined if tree is not largest for each in tree)]:
                largest.append(member)
                trees[member] = largest
        ups: dict[int, int] = {}
        for root in trees:
            waiting = [] if root in ups else [(root, -1)]
            for node, parent in waiting:
                ups[node] = -1 if parent < 0 else firsts[node] + neighbours[node].index(parent)
                waiting += [(other, node) for other in neighbours[node] if other in trees and other != parent]
        forests.append(np.array(list(ups.items()), dtype=np.int64).reshape(-1, 2))
    return forests
