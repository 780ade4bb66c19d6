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
from shardsat.space.paths import Part, Stream
from shardsat.space.problem import Problem, Tie
from shardsat.space.ranks import Rank
from shardsat.step.program import Pass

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


@dataclass(frozen=True, eq=False)
class _Spending:
    """What an op or a move takes under each choice."""

    cost: Ints
    """What it adds to a lone rank's objective outside any window, or FORBIDDEN."""
    times: tuple[tuple[Ints, Charge], ...]
    """The nanoseconds of one run, with how they count. Only the first can have windows."""


class _OpTables(NamedTuple):
    """What equal ops share."""

    strategies: list[Strategy]
    options: list[_Options]
    """For each of the op's ports."""
    scratch: int
    spending: dict[bool, _Spending]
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

    One rank's time is a cost, plus a maximum for each window. For several, the objective is one maximum. For time
    it has a point for each of the problem's paths, and for bytes one for each rank.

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
        self._paths = problem.paths if len(ranks) > 1 and problem.objective == "time" else ()
        self._builder = NetworkBuilder()
        self._cost_tables = cache(self._tabulate_cost)
        self._path_table = cache(self._tabulate_on_path)
        self._path_runs = cache(self._runs_of_weights)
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
            return (range(self._horizon, self._horizon + len(self._paths or self._ranks)),)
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
        sending, runs = 0 * cost, [(times, charge)]
        if node.signature.peers:
            sent, exposed = [problem.sent_by(node, each) for each in strategies], problem.exposed_charge(phase)
            runs.append((_column(each.nanoseconds for each in sent), exposed))
            cost = cost + exposed.exposed(runs[-1][0]) * per_nanosecond
            sending = _column(each.bytes_sent for each in sent) * exposed.repeats * per_byte
        spending = {sends: _Spending(cost + sending * sends, tuple(runs)) for sends in {True, not node.signature.peers}}
        scratch = self._builder.add_table(_column(each.scratch_bytes for each in strategies))
        return _OpTables(strategies, options, scratch, spending)

    def _add_spending(self, place: int, first: int, second: int, spending: _Spending, part: Part) -> None:
        """`place` is the rank's among those that are encoded."""
        builder, (cost, usages) = self._builder, self._cost_tables(spending, part.stream is not Stream.COMPUTE)
        builder.add_cost(first, second, cost)
        for table, point in usages:
            builder.add_usage(first, second, table, at := self._horizon + place + point, at + 1)
        for weights, start, stop in self._path_runs(part) if self._paths else ():
            builder.add_usage(first, second, self._path_table(spending, *weights), start, stop)

    def _tabulate_cost(self, spending: _Spending, is_traffic: bool) -> tuple[int, list[tuple[int, int]]]:
        """The cost's table, and those that go into maxima, each with its point."""
        add, forbidden, (nanoseconds, charge) = self._builder.add_table, spending.cost >= FORBIDDEN, spending.times[0]
        if len(self._ranks) > 1:
            by_rank = [(add(spending.cost * ~forbidden), 0)] if self._problem.objective == "bytes" else []
            return add(FORBIDDEN * forbidden), by_rank
        # Compute comes first, since the search starts by taking the first point of a maximum for its highest.
        loads = charge.loads(nanoseconds) if self._windows else []
        return add(spending.cost), [(add(load), 2 * window + is_traffic) for window, load in loads]

    def _runs_of_weights(self, part: Part) -> list[tuple[tuple[int, int], int, int]]:
        """The stretches of the paths' points over which a time counts alike, each after its weights."""
        runs, start = [], self._horizon
        for weights, run in itertools.groupby(path.weights(part) for path in self._paths):
            runs.append((weights, start, start := start + len(list(run))))
        return [run for run in runs if any(run[0])]

    def _tabulate_on_path(self, spending: _Spending, ordinary: int, in_windows: int) -> int:
        total = sum(
            (times - beside) * ordinary + beside * (in_windows if charge.windows else 0)
            for times, charge in spending.times
            for beside in [charge.beside(times)]
        )
        return self._builder.add_table(np.where(spending.cost < FORBIDDEN, total, 0))

    def _add_scratch(self, place: int, ends: tuple[int, int], table: int, port: int, phase: Pass, point: int) -> None:
        for at in self._ranks[place].places(self._problem.schedule.chunks[port], phase, point):
            self._builder.add_usage(*ends, table, self._starts[place] + at, self._starts[place] + at + 1)

    def _add_ops(self) -> None:
        problem, schedule = self._problem, self._problem.schedule
        for place, rank in enumerate(self._ranks):
            for index in rank.steps:
                (node, tables), slot = self._at_step[index], schedule.slots[index]
                chunk, phase = problem.chunk_on(rank, index), schedule.program.steps[index].phase
                has_operand = chunk == schedule.chunks[slot.ports[0]]
                self._add_spending(
                    place, node, NO_NODE, tables.spending[has_operand], Part(chunk, phase, Stream.COMPUTE)
                )
                if has_operand:
                    self._add_scratch(place, (node, NO_NODE), tables.scratch, slot.ports[0], phase, slot.point)

    def _is_choice(self, layouts: tuple[Layout, ...]) -> bool:
        return self._symmetry is None or self._symmetry.is_canonical(layouts)

    def _options(self, tensor: TensorType, layouts: tuple[Layout, ...]) -> _Options:
        if self._symmetry:
            layouts = tuple(map(self._symmetry.canonical, layouts))
        return self._interned.setdefault((tensor, layouts), _Options(tensor, layouts, self._problem.mesh))

    def _add_moves(self) -> None:
        problem = self._problem
        tables: dict[tuple[_Options, _Options, Cargo, Charge], tuple[_Spending, int]] = {}
        table_of = partial(self._symmetry.table, problem.router) if self._symmetry else problem.router.table
        for place, rank in enumerate(self._ranks):
            for move in rank.moves:
                (first, before), (second, after) = self._at_port[move.source], self._at_port[move.target]
                cargo, charge = problem.cargo_at(move.target), problem.charge(move)
                if (key := (before, after, cargo, charge)) not in tables:
                    prices = table_of(cargo, before.layouts, after.layouts, self._deadline)
                    cost = np.where(prices.possible, problem.move_costs(prices, charge), FORBIDDEN)
                    tables[key] = (
                        _Spending(cost, ((prices.nanoseconds, charge),)),
                        self._builder.add_table(prices.scratch),
                    )
                spending, scratch = tables[key]
                self._add_spending(place, first, second, spending, problem.part_of(move))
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
