"""The table encoding: a node for each op and free port, and a table for each move, shared by equal layers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.cost.routes import Cargo
from shardsat.encodings.strategies import op_strategies
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder
from shardsat.space.memory import ALWAYS
from shardsat.space.overlap import Charge
from shardsat.space.problem import Problem
from shardsat.step.program import Pass

# Compute comes first, since the search starts by taking the first point of a maximum for its highest.
_COMPUTE, _TRAFFIC = range(2)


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


class _OpTables(NamedTuple):
    """What equal ops share. The last three are tables' numbers."""

    variants: list[str]
    options: list[_Options]
    """For each of the op's ports."""
    cost: int
    scratch: int
    in_windows: list[tuple[int, int]]
    """Each with its window."""


class TableEncoding:
    def __init__(self, problem: Problem, deadline: Deadline) -> None:
        self._problem = problem
        self._deadline = deadline
        self._builder = NetworkBuilder()
        self._interned: dict[Hashable, _Options] = {}
        self._op_tables: dict[Hashable, _OpTables] = {}
        self._at_step: dict[int, tuple[int, _OpTables]] = {}
        self._at_port: dict[int, tuple[int, _Options]] = {}
        self._add_nodes()
        self._add_moves()
        self._add_memory()
        self._add_ties()
        horizon = problem.schedule.horizon
        windows = (self._point(window, _COMPUTE) for window in range(len(problem.minimised_windows)))
        maxima = (range(horizon),) if problem.objective == "memory" else tuple(range(at, at + 2) for at in windows)
        self.network: Network = self._builder.build(horizon, problem.memory_limit, maxima)

    def layouts(self, solution: Ints) -> list[Layout]:
        """The layout at each port."""
        choices = solution.tolist()
        ports = (self._at_port[port] for port in range(len(self._at_port)))
        return [options.layouts[choices[node]] for node, options in ports]

    def variants(self, solution: Ints) -> list[str]:
        """The variant of each step's strategy."""
        steps = (self._at_step[step] for step in range(len(self._at_step)))
        return [tables.variants[solution[node]] for node, tables in steps]

    def choices(self, layouts: Sequence[Layout]) -> Ints:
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
        steps = [
            (step.origin, slot.ports[0], index)
            for index, (step, slot) in enumerate(zip(schedule.program.steps, schedule.slots, strict=True))
        ]
        stages = [(schedule.ports[port].origin, port, -1) for port in schedule.stages.values()]
        for _, port, step in sorted(steps + stages):
            self._deadline.check()
            if step < 0:
                self._add_stage(port)
            else:
                self._add_op(step)

    def _add_stage(self, port: int) -> None:
        tensor, layouts = self._problem.type_at(port), self._problem.port_layouts(port, self._deadline)
        self._at_port[port] = (self._builder.add_node(len(layouts)), self._options(tensor, layouts))

    def _add_op(self, index: int) -> None:
        problem = self._problem
        (node, phase, _), slot = problem.schedule.program.steps[index], problem.schedule.slots[index]
        pinned = tuple((at, problem.fixed[port].layout) for at, port in enumerate(slot.ports) if port in problem.fixed)
        key = (node.signature, problem.arriving(node), pinned, problem.op_charge(phase))
        if key not in self._op_tables:
            self._op_tables[key] = self._tabulate_op(node, phase, pinned)
        tables = self._op_tables[key]
        added = self._builder.add_node(len(tables.variants))
        self._at_step[index] = (added, tables)
        self._at_port.update((port, (added, each)) for port, each in zip(slot.ports, tables.options, strict=True))
        self._builder.add_cost(added, NO_NODE, tables.cost)
        self._builder.add_usage(added, NO_NODE, tables.scratch, slot.point, slot.point + 1)
        self._add_loads(added, NO_NODE, tables.in_windows, _COMPUTE)

    def _tabulate_op(self, node: Node, phase: Pass, pinned: tuple[tuple[int, Layout], ...]) -> _OpTables:
        strategies = [
            strategy
            for strategy in op_strategies(self._problem, node, self._deadline)
            if all(strategy.layouts[at] == layout for at, layout in pinned)
        ]
        options = [
            self._options(tensor, tuple(each.layouts[at] for each in strategies))
            for at, tensor in enumerate(node.signature.operands + node.signature.results)
        ]
        cost = self._column([self._problem.op_cost(each, phase) for each in strategies])
        scratch = self._column([each.scratch_bytes for each in strategies])
        times = np.array([each.nanoseconds for each in strategies], dtype=np.int64)[:, None]
        in_windows = self._window_tables(times, self._problem.op_charge(phase))
        return _OpTables([each.variant for each in strategies], options, cost, scratch, in_windows)

    def _window_tables(self, nanoseconds: Ints, charge: Charge) -> list[tuple[int, int]]:
        windows = charge.windows if self._problem.minimised_windows else ()
        return [(self._builder.add_table(charge.beside(nanoseconds) * repeats), window) for window, repeats in windows]

    def _add_loads(self, first: int, second: int, in_windows: list[tuple[int, int]], stream: int) -> None:
        for table, window in in_windows:
            self._builder.add_usage(first, second, table, point := self._point(window, stream), point + 1)

    def _point(self, window: int, stream: int) -> int:
        """After the points of memory, each window has one for each of its streams."""
        return self._problem.schedule.horizon + 2 * window + stream

    def _column(self, values: list[int]) -> int:
        return self._builder.add_table(np.array(values, dtype=np.int64)[:, None])

    def _options(self, tensor: TensorType, layouts: tuple[Layout, ...]) -> _Options:
        return self._interned.setdefault((tensor, layouts), _Options(tensor, layouts, self._problem.mesh))

    def _add_moves(self) -> None:
        problem, builder = self._problem, self._builder
        tables: dict[tuple[_Options, _Options, Cargo, Charge], tuple[int, int, list[tuple[int, int]]]] = {}
        for move in problem.schedule.moves:
            (first, before), (second, after) = self._at_port[move.source], self._at_port[move.target]
            cargo, charge = problem.cargo_at(move.target), problem.charge(move)
            if (key := (before, after, cargo, charge)) not in tables:
                prices = problem.router.table(cargo, before.layouts, after.layouts, self._deadline)
                cost = np.where(prices.possible, problem.move_costs(prices, charge), FORBIDDEN)
                in_windows = self._window_tables(prices.nanoseconds, charge)
                tables[key] = (builder.add_table(cost), builder.add_table(prices.scratch), in_windows)
            cost_table, scratch_table, in_windows = tables[key]
            builder.add_cost(first, second, cost_table)
            builder.add_usage(first, second, scratch_table, move.point, move.point + 1)
            self._add_loads(first, second, in_windows, _TRAFFIC)

    def _add_memory(self) -> None:
        tables: dict[tuple[_Options, _Options | None, int], int] = {}
        for port, twin, start, end, _, item_bytes in self._problem.holdings:
            first, own = self._at_port[port]
            second, other = (NO_NODE, None) if twin == ALWAYS else self._at_port[twin]
            if (own, other, item_bytes) not in tables:
                self._deadline.check()
                sizes = own.elements[:, None] * item_bytes
                tables[own, other, item_bytes] = self._builder.add_table(
                    sizes * (1 - own.equals(other)) if other else sizes
                )
            self._builder.add_usage(first, second, tables[own, other, item_bytes], start, end)

    def _add_ties(self) -> None:
        tables: dict[tuple[_Options, _Options, bool], int] = {}
        for tie in self._problem.ties:
            (first, own), (second, other) = self._at_port[tie.first], self._at_port[tie.second]
            if (own, other, tie.reduced) not in tables:
                wanted = self._options(own.tensor, tuple(map(tie.wanted, own.layouts)))
                tables[own, other, tie.reduced] = self._builder.add_table(FORBIDDEN * (1 - wanted.equals(other)))
            self._builder.add_cost(first, second, tables[own, other, tie.reduced])
