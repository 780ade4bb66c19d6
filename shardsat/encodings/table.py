"""The table encoding: a node for each op and free port, and a table for each move, shared by equal layers."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.jit import Ints
from shardsat.cost.model import Strategy
from shardsat.cost.routes import Cargo
from shardsat.cost.symmetry import Symmetry
from shardsat.encodings.strategies import op_layouts
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder
from shardsat.space.memory import ALWAYS
from shardsat.space.overlap import Charge
from shardsat.space.problem import Problem, Tie
from shardsat.space.ranks import Rank
from shardsat.step.program import Pass

# Compute comes first, since the search starts by taking the first point of a maximum for its highest.
_COMPUTE, _TRAFFIC = range(2)
# With its copies in the search, a cell takes about 40 bytes.
MOST_CELLS = 80_000_000


class TooLarge(OutOfTime):
    """The tables of the moves would not fit in memory. Unless it is caught, it ends a search as the time limit does."""

    def __init__(self, cells: int) -> None:
        super().__init__(f"the mesh's tables would have over {cells:,} cells, too many for memory")


def rough_cells(problem: Problem) -> int:
    """Known before any strategy is listed: one table for each type of tensor. There are usually a few times as many."""
    lists = map(problem.router.listed, set(problem.schedule.program.types.values()))
    return sum((len(each) if problem.co_shard else int((each.lengths < 2).all(axis=1).sum())) ** 2 for each in lists)


@dataclass(frozen=True, eq=False)
class _Options:
    """A port's layout under each choice of its node. Equal ones are one object, and tables are cached by it."""

    tensor: TensorType
    layouts: tuple[Layout, ...]
    mesh: Mesh

    @cached_property
    def elements(self) -> Ints:
        return np.array([local_elements(self.tensor, layout, self.mesh) for layout in self.layouts], dtype=np.int64)

    def equals(self, other: "_Options") -> Ints:
        numbers = {layout: number for number, layout in enumerate(self.layouts)}
        theirs = np.array([numbers.get(layout, -1) for layout in other.layouts], dtype=np.int64)
        return np.equal.outer([numbers[layout] for layout in self.layouts], theirs).astype(np.int64)


class _Timed(NamedTuple):
    """The tables of an op's or a move's cost, by their numbers."""

    ordinary: int
    forbidding: int | None
    """Where there are several ranks, what is forbidden has a table of its own."""
    in_windows: list[tuple[int, int]]
    """Each with its window."""


class _OpTables(NamedTuple):
    """What equal ops share."""

    strategies: list[Strategy]
    options: list[_Options]
    """For each of the op's ports."""
    scratch: int
    timed: dict[bool, _Timed]
    """For a rank that has its first operand, and for one that only gets its result."""


class Narrowing(NamedTuple):
    """A part of a problem's space. A bound for it says nothing of the rest."""

    layouts: Callable[[str], frozenset[Layout] | None] = lambda _: None
    """Those that a tensor may have, where no pin says otherwise. None allows all."""
    pinned: Mapping[int, Layout] = {}
    """By port."""
    ties: Sequence[Tie] = ()


class TableEncoding:
    """Of some ranks, and by default of all. With one of several, the layouts at its cuts are free.

    One rank's time is a cost, plus a maximum for each window. For several, the objective is one maximum, with a point
    for each rank and each way to choose the longer stream of every window.

    With a `symmetry` it is a relaxation, whose choices are orbits. Its layouts are canonical ones, and form no plan.
    """

    def __init__(
        self,
        problem: Problem,
        deadline: Deadline,
        ranks: Sequence[Rank] = (),
        narrowing: Narrowing | None = None,
        symmetry: Symmetry | None = None,
    ) -> None:
        self._problem = problem
        self._symmetry = symmetry
        cells = 0 if narrowing else rough_cells(problem) // (symmetry.order if symmetry else 1) ** 2
        if cells > MOST_CELLS:
            raise TooLarge(cells)
        self._narrowing = narrowing = narrowing or Narrowing()
        self._pinned = {**narrowing.pinned, **{port: each.layout for port, each in problem.fixed.items()}}
        self._deadline = deadline
        self._ranks = ranks = ranks or problem.ranks
        *self._starts, self._horizon = itertools.accumulate((rank.horizon for rank in ranks), initial=0)
        self._windows = len(problem.minimised_windows)
        self._builder = NetworkBuilder()
        self._interned: dict[Hashable, _Options] = {}
        self._op_tables: dict[Hashable, _OpTables] = {}
        self._at_step: dict[int, tuple[int, _OpTables]] = {}
        self._at_port: dict[int, tuple[int, _Options]] = {}
        self._add_nodes()
        self._check_size()
        self._add_ops()
        self._add_moves()
        self._add_memory()
        self._add_ties()
        self.network: Network = self._builder.build(self._horizon, problem.memory_limit, self._maxima())

    def _check_size(self) -> None:
        problem, moves = self._problem, [move for rank in self._ranks for move in rank.moves]
        pairs = {
            (
                self._at_port[move.source][1],
                self._at_port[move.target][1],
                problem.cargo_at(move.target),
                problem.charge(move),
            )
            for move in moves
        }
        if (cells := sum(len(before.layouts) * len(after.layouts) for before, after, _, _ in pairs)) > MOST_CELLS:
            raise TooLarge(cells)

    def _maxima(self) -> tuple[range, ...]:
        if self._problem.objective == "memory":
            return (range(self._horizon),)
        if len(self._ranks) > 1:
            return (range(self._horizon, self._horizon + (len(self._ranks) << self._windows)),)
        return tuple(range(at, at + 2) for at in range(self._horizon, self._horizon + 2 * self._windows, 2))

    def layouts(self, solution: Ints) -> dict[int, Layout]:
        """The layout at each port, in their order."""
        choices = solution.tolist()
        return {port: options.layouts[choices[node]] for port, (node, options) in sorted(self._at_port.items())}

    def variants(self, solution: Ints) -> dict[int, str]:
        """The variant of each step's strategy."""
        return {step: tables.strategies[solution[node]].variant for step, (node, tables) in self._at_step.items()}

    def node_at(self, port: int) -> tuple[int, Hashable] | None:
        """The port's node, and a value that is equal for ports whose nodes' choices mean the same."""
        return self._at_port.get(port)

    def choices(self, layouts: Sequence[Layout] | Mapping[int, Layout]) -> Ints:
        """The inverse of `layouts`, in plain variants. Raises ValueError if some node has no choice with them."""
        ports_of: list[list[int]] = [[] for _ in self.network.sizes]
        for port, (node, _) in self._at_port.items():
            ports_of[node].append(port)

        @cache
        def numbers(options: tuple[_Options, ...]) -> dict[tuple[Layout, ...], int]:
            by_choice = list(enumerate(zip(*(each.layouts for each in options), strict=True)))
            return {found: choice for choice, found in reversed(by_choice)}

        found = []
        for ports in ports_of:
            wanted = tuple(layouts[port] for port in ports)
            choice = numbers(tuple(self._at_port[port][1] for port in ports)).get(wanted)
            if choice is None:
                raise ValueError(f"ports {ports} cannot have the layouts {', '.join(map(str, wanted))}")
            found.append(choice)
        return np.array(found, dtype=np.int64)

    def _add_nodes(self) -> None:
        """In the order of the forward pass, each backward op beside its forward one: messages travel in this order."""
        schedule = self._problem.schedule
        steps = {
            (schedule.program.steps[index].origin, schedule.slots[index].ports[0], index)
            for rank in self._ranks
            for index in rank.steps
        }
        stages = [(schedule.ports[port].origin, port, -1) for rank in self._ranks for port in rank.free_ports]
        lists: dict[Hashable, _Options] = {}
        for _, port, step in sorted([*steps, *stages]):
            self._deadline.check()
            if step < 0:
                self._add_free_port(port, lists)
            else:
                self._add_op(step)

    def _allowed(self, port: int) -> frozenset[Layout] | None:
        if port in self._pinned:
            return frozenset([self._pinned[port]])
        return self._narrowing.layouts(self._problem.schedule.ports[port].tensor)

    def _add_free_port(self, port: int, lists: dict[Hashable, _Options]) -> None:
        tensor, layouts = self._problem.type_at(port), self._problem.port_layouts(port, self._deadline)
        allowed = self._allowed(port)
        # The problem keeps its long lists, so their identity tells them apart.
        key = (tensor, layouts if len(layouts) == 1 else id(layouts), allowed)
        if key not in lists:
            kept = (each for each in layouts if (allowed is None or each in allowed) and self._is_choice((each,)))
            lists[key] = self._options(tensor, tuple(kept))
        self._at_port[port] = (self._builder.add_node(len(lists[key].layouts)), lists[key])

    def _add_op(self, index: int) -> None:
        problem = self._problem
        (node, phase, _), slot = problem.schedule.program.steps[index], problem.schedule.slots[index]
        allowed = tuple(map(self._allowed, slot.ports))
        is_optional = node.outputs[0] in problem.schedule.program.optional
        key = (node.signature, problem.arriving(node), allowed, problem.op_charge(phase), is_optional)
        if key not in self._op_tables:
            self._op_tables[key] = self._tabulate_op(node, phase, allowed)
        tables = self._op_tables[key]
        added = self._builder.add_node(len(tables.strategies))
        self._at_step[index] = (added, tables)
        self._at_port.update((port, (added, each)) for port, each in zip(slot.ports, tables.options, strict=True))

    def _tabulate_op(self, node: Node, phase: Pass, allowed: tuple[frozenset[Layout] | None, ...]) -> _OpTables:
        problem = self._problem
        limits = [(at, own) for at, own in enumerate(allowed) if own is not None]
        strategies = [
            strategy
            for layouts in op_layouts(problem, node, self._deadline)
            if all(layouts[at] in own for at, own in limits) and self._is_choice(layouts)
            for strategy in problem.costs.strategies(node.signature, layouts)
        ]
        options = [
            self._options(tensor, tuple(each.layouts[at] for each in strategies))
            for at, tensor in enumerate(node.signature.operands + node.signature.results)
        ]
        times, charge = _column(each.nanoseconds for each in strategies), problem.op_charge(phase)
        cost, (per_nanosecond, per_byte) = charge.exposed(times) * problem.weights[0], problem.weights
        sending = 0 * cost
        if node.signature.peers:
            sent, exposed = [problem.sent_by(node, each) for each in strategies], problem.exposed_charge(phase)
            cost = cost + exposed.exposed(_column(each.nanoseconds for each in sent)) * per_nanosecond
            sending = _column(each.bytes_sent for each in sent) * exposed.repeats * per_byte
        timed = {
            sends: self._timed(cost + sending * sends, times, charge) for sends in {True, not node.signature.peers}
        }
        scratch = self._builder.add_table(_column(each.scratch_bytes for each in strategies))
        return _OpTables(strategies, options, scratch, timed)

    def _timed(self, cost: Ints, nanoseconds: Ints, charge: Charge) -> _Timed:
        add = self._builder.add_table
        in_windows = [(add(load), window) for window, load in charge.loads(nanoseconds)] if self._windows else []
        if len(self._ranks) == 1:
            return _Timed(add(cost), None, in_windows)
        forbidden = cost >= FORBIDDEN
        return _Timed(add(cost * ~forbidden), add(FORBIDDEN * forbidden), in_windows)

    def _add_time(self, place: int, first: int, second: int, timed: _Timed, stream: int) -> None:
        """`place` is the rank's among those that are encoded."""
        builder, windows = self._builder, self._windows
        if timed.forbidding is None:
            builder.add_cost(first, second, timed.ordinary)
            for table, window in timed.in_windows:
                builder.add_usage(first, second, table, at := self._horizon + 2 * window + stream, at + 1)
            return
        builder.add_cost(first, second, timed.forbidding)
        if self._problem.objective != "memory":
            start, stop = (self._horizon + (each << windows) for each in (place, place + 1))
            builder.add_usage(first, second, timed.ordinary, start, stop)
            for table, window in timed.in_windows:  # Bit `window` of a point's number says which stream it has.
                for at in range(start + (stream << window), stop, 2 << window):
                    builder.add_usage(first, second, table, at, at + (1 << window))

    def _add_scratch(self, place: int, ends: tuple[int, int], table: int, port: int, phase: Pass, point: int) -> None:
        for at in self._ranks[place].places(self._problem.schedule.chunks[port], phase, point):
            self._builder.add_usage(*ends, table, self._starts[place] + at, self._starts[place] + at + 1)

    def _add_ops(self) -> None:
        schedule, count = self._problem.schedule, len(self._problem.ranks)
        for place, rank in enumerate(self._ranks):
            for index in rank.steps:
                (node, tables), slot = self._at_step[index], schedule.slots[index]
                has_operand = schedule.chunks[slot.ports[0]] % count == rank.number
                self._add_time(place, node, NO_NODE, tables.timed[has_operand], _COMPUTE)
                if has_operand:
                    phase = schedule.program.steps[index].phase
                    self._add_scratch(place, (node, NO_NODE), tables.scratch, slot.ports[0], phase, slot.point)

    def _is_choice(self, layouts: tuple[Layout, ...]) -> bool:
        return self._symmetry is None or self._symmetry.is_canonical(layouts)

    def _options(self, tensor: TensorType, layouts: tuple[Layout, ...]) -> _Options:
        if self._symmetry:
            layouts = tuple(map(self._symmetry.canonical, layouts))
        return self._interned.setdefault((tensor, layouts), _Options(tensor, layouts, self._problem.mesh))

    def _add_moves(self) -> None:
        problem = self._problem
        tables: dict[tuple[_Options, _Options, Cargo, Charge], tuple[_Timed, int]] = {}
        table_of = partial(self._symmetry.table, problem.router) if self._symmetry else problem.router.table
        for place, rank in enumerate(self._ranks):
            for move in rank.moves:
                (first, before), (second, after) = self._at_port[move.source], self._at_port[move.target]
                cargo, charge = problem.cargo_at(move.target), problem.charge(move)
                if (key := (before, after, cargo, charge)) not in tables:
                    prices = table_of(cargo, before.layouts, after.layouts, self._deadline)
                    cost = np.where(prices.possible, problem.move_costs(prices, charge), FORBIDDEN)
                    tables[key] = self._timed(cost, prices.nanoseconds, charge), self._builder.add_table(prices.scratch)
                timed, scratch = tables[key]
                self._add_time(place, first, second, timed, _TRAFFIC)
                self._add_scratch(place, (first, second), scratch, move.target, move.phase, move.point)

    def _add_memory(self) -> None:
        tables: dict[tuple[_Options, _Options | None, int], int] = {}
        for rank, shift in zip(self._ranks, self._starts, strict=True):
            for port, twin, start, end, _, item_bytes in rank.holdings:
                first, own = self._at_port[port]
                second, other = (NO_NODE, None) if twin == ALWAYS else self._at_port[twin]
                if (own, other, item_bytes) not in tables:
                    self._deadline.check()
                    sizes = own.elements[:, None] * item_bytes
                    tables[own, other, item_bytes] = self._builder.add_table(
                        sizes * (1 - own.equals(other)) if other else sizes
                    )
                self._builder.add_usage(first, second, tables[own, other, item_bytes], start + shift, end + shift)

    def _add_ties(self) -> None:
        tables: dict[tuple[_Options, _Options, bool], int] = {}
        for tie in (*self._problem.ties, *self._narrowing.ties):
            if tie.first in self._at_port and tie.second in self._at_port:
                (first, own), (second, other) = self._at_port[tie.first], self._at_port[tie.second]
                if (own, other, tie.reduced) not in tables:
                    wanted = self._options(own.tensor, tuple(map(tie.wanted, own.layouts)))
                    tables[own, other, tie.reduced] = self._builder.add_table(FORBIDDEN * (1 - wanted.equals(other)))
                self._builder.add_cost(first, second, tables[own, other, tie.reduced])


def _column(values: Iterable[int]) -> Ints:
    return np.array(list(values), dtype=np.int64)[:, None]
