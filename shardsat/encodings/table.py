"""The table encoding: a node for each op and free port, and a table for each move, shared by equal layers."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import NONE, Kinds, borders_of, ints, kinds_of, kinds_of_stretches, numbered, picked, spans
from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.jit import Flags, Ints
from shardsat.cost.model import Strategy
from shardsat.cost.routes import Cargo
from shardsat.cost.symmetry import Symmetry
from shardsat.encodings.sharing import sharing_of, with_shared_nodes
from shardsat.encodings.strategies import op_layouts
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder, Terms
from shardsat.space.memory import ALWAYS
from shardsat.space.overlap import Charge, Stream
from shardsat.space.paths import Part
from shardsat.space.problem import Problem, Tie
from shardsat.space.ranks import Rank
from shardsat.space.timeline import Move
from shardsat.step.program import Pass, Stretch
from shardsat.step.wiring import STRETCHES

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
    number: int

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
    """The nanoseconds of one run, with how they count."""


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
    shares_layers: bool = False
    """Whether equal layers choose alike, in a few groups."""
    guesses_peak: bool = False
    """Whether memory is then limited only where it is likely to peak, so that a solution may turn out not to fit."""


_Weights = tuple[tuple[int, int], ...]
_Usage = tuple[int, int, int, bool]
"""A table, its first point and the one after its last, and whether those count from the point of its op or move."""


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
        # The host's memory has a point for each rank, before the ranks' timelines.
        for_hosts = 0 if problem.host_limit is None else len(ranks)
        *self._starts, self._horizon = itertools.accumulate((rank.horizon for rank in ranks), initial=for_hosts)
        self._windows, self._streams = len(problem.minimised_windows), 2 + bool(problem.launch_time)
        self._paths = problem.paths if len(ranks) > 1 and problem.objective == "time" else ()
        self._builder = NetworkBuilder()
        self._cost_tables = cache(self._tabulate_cost)
        self._path_table = cache(self._tabulate_on_path)
        self._path_runs = cache(self._runs_of_weights)
        self._interned: dict[Hashable, _Options] = {}
        self._op_tables: dict[Hashable, _OpTables] = {}
        self._node_at, self._options_at = np.full((2, len(problem.schedule.names)), NONE)
        """By port. Options go by their numbers."""
        self._numbered: list[_Options] = []
        self._steps = np.unique(np.concatenate([rank.steps for rank in ranks]))
        self._costs: list[Ints] = []
        self._usages: list[Ints] = []
        self._step_tables, self._step_kinds = self._tabulate_steps()
        self._list_free_ports()
        sizes, leading, kinds = self._number_nodes()
        self._check_size()
        self._add_ops()
        self._add_moves()
        self._add_memory()
        self._add_host_work()
        self._add_host_memory()
        self._add_ties()
        costs, (*usages, starts, ends) = (np.concatenate(each, axis=1) for each in (self._costs, self._usages))
        limits = self._horizon, problem.memory_limit, self._maxima()
        loose = Network(sizes, [], Terms(*costs), Terms(*usages), starts, ends, *limits)
        if narrowing.shares_layers:
            nodes, is_near_peak = sharing_of(problem.schedule, leading, kinds)
            loose = with_shared_nodes(loose, self._builder, nodes, is_near_peak | (not narrowing.guesses_peak))
            self._node_at = np.append(nodes, NONE)[self._node_at]
        self.network: Network = self._builder.tidied(loose)

    def _check_size(self) -> None:
        problem = self._problem
        pairs = {
            (self._lying(move.source), self._lying(move.target), problem.cargo_at(move.target), problem.charge(move))
            for moves, _ in self._move_kinds
            for move in moves
        }
        if (cells := sum(len(before.layouts) * len(after.layouts) for before, after, _, _ in pairs)) > MOST_CELLS:
            raise TooLarge(cells)

    def _lying(self, port: int) -> _Options:
        return self._numbered[int(self._options_at[port])]

    def _maxima(self) -> tuple[range, ...]:
        if self._problem.objective == "memory":
            return (range(self._horizon),)
        if len(self._ranks) > 1:
            return (range(self._horizon, self._horizon + len(self._paths or self._ranks)),)
        starts = range(self._horizon, self._horizon + self._streams * self._windows, self._streams)
        return tuple(range(at, at + self._streams) for at in starts)

    def layouts(self, solution: Ints) -> dict[int, Layout]:
        """The layout at each port, in their order."""
        ports, offered = np.flatnonzero(self._node_at != NONE), [each.layouts for each in self._numbered]
        chosen = borders_of(ints(map(len, offered)))[self._options_at[ports]] + solution[self._node_at[ports]]
        return dict(zip(ports.tolist(), picked(list(itertools.chain(*offered)), chosen), strict=True))

    def variants(self, solution: Ints) -> dict[int, str]:
        """The variant of each step's strategy."""
        offered = [[each.variant for each in tables.strategies] for tables in self._step_tables]
        chosen = borders_of(ints(map(len, offered)))[self._step_kinds] + solution[self._nodes_of(self._steps)]
        return dict(zip(self._steps.tolist(), picked(list(itertools.chain(*offered)), chosen), strict=True))

    def _nodes_of(self, steps: Ints) -> Ints:
        ports, borders = self._problem.schedule.step_ports
        nodes: Ints = self._node_at[ports[borders[steps]]]
        return nodes

    @property
    def leading_steps(self) -> Flags:
        """By step, whether it is the first that has its node."""
        flags = np.zeros(len(self._problem.schedule.points), dtype=np.bool_)
        flags[self._steps[kinds_of(self._nodes_of(self._steps)).firsts]] = True
        return flags

    def node_at(self, port: int) -> tuple[int, Hashable] | None:
        """The port's node, and a value that is equal for ports whose nodes' choices mean the same."""
        return None if (node := self._node_at.item(port)) == NONE else (node, self._lying(port))

    def choices(self, layouts: Sequence[Layout] | Mapping[int, Layout]) -> Ints:
        """The inverse of `layouts`, in plain variants. Raises ValueError if some node has no choice with them."""
        ports = np.flatnonzero(self._node_at != NONE)
        ports = ports[np.argsort(self._node_at[ports], kind="stable")]
        borders, (_, given) = (
            borders_of(np.bincount(self._node_at[ports])),
            numbered(map(layouts.__getitem__, ports.tolist())),
        )
        firsts, kinds = kinds_of_stretches(borders, kinds_of(self._options_at[ports], given).of)

        @cache
        def numbers(options: tuple[_Options, ...]) -> dict[tuple[Layout, ...], int]:
            by_choice = list(enumerate(zip(*(each.layouts for each in options), strict=True)))
            return {found: choice for choice, found in reversed(by_choice)}

        found = []
        for node in firsts.tolist():
            own = ports[borders[node] : borders[node + 1]].tolist()
            wanted = tuple(layouts[port] for port in own)
            choice = numbers(tuple(map(self._lying, own))).get(wanted)
            if choice is None:
                raise ValueError(f"ports {own} cannot have the layouts {', '.join(map(str, wanted))}")
            found.append(choice)
        return ints(found)[kinds]

    def _number_nodes(self) -> tuple[Ints, Ints, Ints]:
        """In the order of the forward pass, each backward op beside its forward one: messages travel in this order.

        Returns each node's size, its first port, and a number that is equal for nodes with the same choices.
        """
        schedule, free = self._problem.schedule, np.concatenate([rank.free_ports for rank in self._ranks])
        ports, borders = schedule.step_ports
        leading, counts = np.append(ports[borders[self._steps]], free), np.diff(borders)[self._steps]
        order = np.lexsort((leading, schedule.port.origin[leading]))
        self._node_at[leading[order]] = np.arange(len(order))
        self._node_at[ports[spans(borders[self._steps], counts)]] = np.repeat(self._nodes_of(self._steps), counts)
        sizes = ints(len(each.layouts) for each in self._numbered)[self._options_at[leading]]
        kinds = np.append(numbered(map(id, self._step_tables))[1][self._step_kinds], -1 - self._options_at[free])
        return sizes[order], leading[order], kinds[order]

    def _allowed(self, port: int) -> frozenset[Layout] | None:
        if port in self._pinned:
            return frozenset([self._pinned[port]])
        return self._narrowing.layouts(self._problem.schedule.names[port])

    def _port_kinds(self, ports: Ints) -> Kinds:
        """Equal for ports that have the same layouts to choose from here."""
        schedule, pinned = self._problem.schedule, np.full(len(self._node_at), NONE)
        pinned[ints(self._pinned)] = numbered(self._pinned.values())[1]
        firsts, tensors = kinds_of(schedule.port.tensor[ports])
        _, allowed = numbered(map(self._narrowing.layouts, picked(schedule.names, ports[firsts])))
        return kinds_of(self._problem.port_kinds[ports], pinned[ports], allowed[tensors])

    def _list_free_ports(self) -> None:
        ports = np.concatenate([rank.free_ports for rank in self._ranks])
        firsts, kinds = self._port_kinds(ports)
        lists: dict[Hashable, int] = {}
        self._options_at[ports] = ints(self._free_options(port, lists) for port in ports[firsts].tolist())[kinds]

    def _free_options(self, port: int, lists: dict[Hashable, int]) -> int:
        self._deadline.check()
        tensor, layouts = self._problem.type_at(port), self._problem.port_layouts(port, self._deadline)
        allowed = self._allowed(port)
        # The problem keeps its long lists, so their identity tells them apart.
        key = (tensor, layouts if len(layouts) == 1 else id(layouts), allowed)
        if key not in lists:
            kept = (each for each in layouts if (allowed is None or each in allowed) and self._is_choice((each,)))
            lists[key] = self._options(tensor, tuple(kept)).number
        return lists[key]

    def _tabulate_steps(self) -> tuple[list[_OpTables], Ints]:
        """The tables of each kind of step, and the steps' kinds."""
        schedule, steps, (ports, borders) = self._problem.schedule, self._steps, self._problem.schedule.step_ports
        counts = np.diff(borders)[steps]
        own = ports[spans(borders[steps], counts)]
        around = kinds_of_stretches(borders_of(counts), self._port_kinds(own).of).of
        firsts, kinds = kinds_of(schedule.wiring.form[steps], schedule.wiring.phase[steps], around)
        tables = [self._tables_of(at, ports[borders[at] : borders[at + 1]].tolist()) for at in steps[firsts].tolist()]
        options = ints(each.number for own in tables for each in own.options)
        self._options_at[own] = options[spans(borders_of(counts[firsts])[kinds], counts)]
        return tables, kinds

    def _tables_of(self, step: int, ports: list[int]) -> _OpTables:
        self._deadline.check()
        problem, (node, phase, _) = self._problem, self._problem.schedule.program.steps[step]
        allowed = tuple(map(self._allowed, ports))
        is_optional = node.outputs[0] in problem.schedule.program.optional
        key = (node.signature, problem.arriving(node), allowed, problem.op_charge(phase), is_optional)
        if key not in self._op_tables:
            self._op_tables[key] = self._tabulate_op(node, phase, allowed)
        return self._op_tables[key]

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
        if (launching := _column(problem.launching(node.signature, each, phase) for each in strategies)).any():
            runs.append((launching, problem.host_charge(phase)))
        if node.signature.peers:
            sent, exposed = [problem.sent_by(node, each) for each in strategies], problem.exposed_charge(phase)
            runs.append((_column(each.nanoseconds for each in sent), exposed))
            cost = cost + exposed.exposed(runs[-1][0]) * per_nanosecond
            sending = _column(each.bytes_sent for each in sent) * exposed.repeats * per_byte
        spending = {sends: _Spending(cost + sending * sends, tuple(runs)) for sends in {True, not node.signature.peers}}
        scratch = self._builder.add_table(_column(each.scratch_bytes for each in strategies))
        return _OpTables(strategies, options, scratch, spending)

    def _spent(
        self, place: int, spending: _Spending, scratch: int | None, part: Part, stretch: Stretch
    ) -> tuple[int, list[_Usage]]:
        """The table of a cost, and the usages that go with it. `place` is the rank's among those that are encoded."""
        cost, loads = self._cost_tables(spending)
        usages = [(table, at := self._horizon + place + point, at + 1, False) for table, point in loads]
        streams = tuple(charge.stream for _, charge in spending.times)
        for weights, start, stop in self._path_runs(part, streams) if self._paths else ():
            usages.append((self._path_table(spending, weights), start, stop, False))
        if scratch is not None and self._builder.tables[scratch].any():
            shifts = self._ranks[place].places(part.chunk, stretch, self._starts[place])
            usages += [(scratch, shift, shift + 1, True) for shift in shifts]
        return cost, usages

    def _add_spent(
        self, spent: list[tuple[int, list[_Usage]]], kinds: Ints, first: Ints, second: Ints, points: Ints
    ) -> None:
        """`spent` is by kind, and the arrays are by op or move."""
        self._costs.append(np.stack([first, second, ints(cost for cost, _ in spent)[kinds]]))
        rows = np.array([row for _, usages in spent for row in usages], dtype=np.int64).reshape(-1, 4)
        counts = ints(len(usages) for _, usages in spent)
        table, start, end, is_at_point = rows[spans(borders_of(counts)[kinds], counts[kinds])].T
        first, second, points = (np.repeat(each, counts[kinds]) for each in (first, second, points))
        self._usages.append(np.stack([first, second, table, start + points * is_at_point, end + points * is_at_point]))

    def _tabulate_cost(self, spending: _Spending) -> tuple[int, list[tuple[int, int]]]:
        """The cost's table, and those that go into maxima, each with its point."""
        add, forbidden = self._builder.add_table, spending.cost >= FORBIDDEN
        if len(self._ranks) > 1:
            by_rank = [(add(spending.cost * ~forbidden), 0)] if self._problem.objective == "bytes" else []
            return add(FORBIDDEN * forbidden), by_rank
        # Compute comes first, since the search starts by taking the first point of a maximum for its highest.
        return add(spending.cost), [
            (add(load), self._streams * window + charge.stream.in_windows)
            for nanoseconds, charge in (spending.times if self._windows else ())
            for window, load in charge.loads(nanoseconds)
        ]

    def _runs_of_weights(self, part: Part, streams: tuple[Stream, ...]) -> list[tuple[_Weights, int, int]]:
        """The stretches of the paths' points over which some times count alike, each after their weights."""
        runs, start = [], self._horizon
        for weights, run in itertools.groupby(
            tuple(path.weights(part, each) for each in streams) for path in self._paths
        ):
            runs.append((weights, start, start := start + len(list(run))))
        return [run for run in runs if any(map(any, run[0]))]

    def _tabulate_on_path(self, spending: _Spending, weights: _Weights) -> int:
        total = sum(
            (times - beside) * ordinary + beside * in_stream
            for (times, charge), (ordinary, in_stream) in zip(spending.times, weights, strict=True)
            for beside in [charge.beside(times)]
        )
        return self._builder.add_table(np.where(spending.cost < FORBIDDEN, total, 0))

    def _add_ops(self) -> None:
        schedule = self._problem.schedule
        for place, rank in enumerate(self._ranks):
            own = self._step_kinds[np.searchsorted(self._steps, rank.steps)]
            columns = (
                own,
                rank.chunks,
                rank.chunks == schedule.step_chunks[0][rank.steps],
                schedule.step_stretches[rank.steps],
            )
            (firsts, kinds), spent = kinds_of(*columns), []
            for kind, chunk, has_operand, stretch in zip(*(each[firsts].tolist() for each in columns), strict=True):
                tables, part = self._step_tables[kind], Part(chunk, STRETCHES[stretch])
                scratch = tables.scratch if has_operand else None
                spent.append(self._spent(place, tables.spending[has_operand], scratch, part, part.stretch))
            nodes = self._nodes_of(rank.steps)
            self._add_spent(spent, kinds, nodes, np.full_like(nodes, NO_NODE), schedule.points[rank.steps])

    def _is_choice(self, layouts: tuple[Layout, ...]) -> bool:
        return self._symmetry is None or self._symmetry.is_canonical(layouts)

    def _options(self, tensor: TensorType, layouts: tuple[Layout, ...]) -> _Options:
        if self._symmetry:
            layouts = tuple(map(self._symmetry.canonical, layouts))
        made = _Options(tensor, layouts, self._problem.mesh, len(self._numbered))
        if (found := self._interned.setdefault((tensor, layouts), made)) is made:
            self._numbered.append(made)
        return found

    @cached_property
    def _move_kinds(self) -> list[tuple[list[Move], Ints]]:
        """For each rank, a move of each kind, and the kinds of all."""
        problem, found = self._problem, []
        for rank in self._ranks:
            firsts, kinds = problem.move_kinds(rank.moves, self._options_at)
            found.append((problem.schedule.moves_at(rank.moves[firsts]), kinds))
        return found

    def _add_moves(self) -> None:
        problem = self._problem
        tables: dict[tuple[_Options, _Options, Cargo, Charge], tuple[_Spending, int]] = {}
        table_of = partial(self._symmetry.table, problem.router) if self._symmetry else problem.router.table
        for place, (rank, (moves, kinds)) in enumerate(zip(self._ranks, self._move_kinds, strict=True)):
            spent = []
            for move in moves:
                before, after = self._lying(move.source), self._lying(move.target)
                cargo, charge = problem.cargo_at(move.target), problem.charge(move)
                if (key := (before, after, cargo, charge)) not in tables:
                    prices = table_of(cargo, before.layouts, after.layouts, self._deadline)
                    cost = np.where(prices.possible, problem.move_costs(prices, charge), FORBIDDEN)
                    tables[key] = (
                        _Spending(cost, ((prices.nanoseconds, charge),)),
                        self._builder.add_table(prices.scratch),
                    )
                stretch = problem.schedule.stretch(move.phase, move.point)
                spent.append(self._spent(place, *tables[key], problem.part_of(move), stretch))
            source, target, _, points = (each[rank.moves] for each in problem.schedule.move)
            self._add_spent(spent, kinds, self._node_at[source], self._node_at[target], points)

    def _add_memory(self) -> None:
        @cache
        def table(own: int, other: int, item_bytes: int, per: int) -> int:
            self._deadline.check()
            sizes = -(-self._numbered[own].elements[:, None] // per) * item_bytes
            return self._builder.add_table(
                sizes if other == NONE else sizes * (1 - self._numbered[own].equals(self._numbered[other]))
            )

        for rank, shift in zip(self._ranks, self._starts, strict=True):
            port, twin, start, end, _, *size = rank.holdings.columns
            columns = self._options_at[port], np.where(twin == ALWAYS, NONE, self._options_at[twin]), *size
            firsts, kinds = kinds_of(*columns)
            tables = ints(map(table, *(each[firsts].tolist() for each in columns)))[kinds]
            second = np.where(twin == ALWAYS, NO_NODE, self._node_at[twin])
            self._usages.append(np.stack([self._node_at[port], second, tables, start + shift, end + shift]))

    def _add_host_work(self) -> None:
        problem = self._problem

        @cache
        def spending(options: _Options, nanoseconds: float, charge: Charge) -> _Spending:
            times = np.ceil(options.elements[:, None] * nanoseconds).astype(np.int64)
            return _Spending(charge.exposed(times) * problem.weights[0], ((times, charge),))

        for place, rank in enumerate(self._ranks):
            found, kinds = numbered(
                (
                    spending(self._lying(each.port), each.nanoseconds, problem.offload_charge(each)),
                    Part(problem.schedule.chunks[each.port], each.phase),
                )
                for each in rank.host_work
            )
            spent = [self._spent(place, own, None, part, part.stretch) for own, part in found]
            nodes = self._node_at[ints(each.port for each in rank.host_work)]
            self._add_spent(spent, kinds, nodes, np.full_like(nodes, NO_NODE), 0 * nodes)

    def _add_host_memory(self) -> None:
        """All points have one limit. So the host's bytes count in a larger unit, on top of what fills up the rest."""
        if (limit := self._problem.host_limit) is None or (own_limit := self._problem.memory_limit) is None:
            return
        unit = 1 << (limit // own_limit).bit_length()

        @cache
        def table(options: _Options, item_bytes: int, per: int) -> int:
            return self._builder.add_table(-(-options.elements[:, None] // per) * item_bytes // unit)

        for place, rank in enumerate(self._ranks):
            terms = [(each.port, table(self._lying(each.port), each.item_bytes, each.per)) for each in rank.on_host]
            for port, _ in terms[:1]:
                filling = np.full((len(self._lying(port).layouts), 1), own_limit - limit // unit)
                terms.append((port, self._builder.add_table(filling)))
            rows = [(self._node_at[port], NO_NODE, number, place, place + 1) for port, number in terms]
            self._usages.append(np.array(rows, dtype=np.int64).reshape(-1, 5).T)

    def _add_ties(self) -> None:
        tables: dict[tuple[_Options, _Options, bool], int] = {}
        terms = []
        for tie in (*self._problem.ties, *self._narrowing.ties):
            if NONE not in (nodes := (self._node_at.item(tie.first), self._node_at.item(tie.second))):
                own, other = self._lying(tie.first), self._lying(tie.second)
                if (own, other, tie.reduced) not in tables:
                    wanted = self._options(own.tensor, tuple(map(tie.wanted, own.layouts)))
                    tables[own, other, tie.reduced] = self._builder.add_table(FORBIDDEN * (1 - wanted.equals(other)))
                terms.append((*nodes, tables[own, other, tie.reduced]))
        self._costs.append(np.array(terms, dtype=np.int64).reshape(-1, 3).T)


def _column(values: Iterable[int]) -> Ints:
    return np.array(list(values), dtype=np.int64)[:, None]
