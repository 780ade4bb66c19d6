"""The direct encoding: the whole problem as one CP-SAT model, with each op's constraints in it as they stand."""

import itertools
from collections.abc import Sequence

import numpy as np
from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from shardsat.base.deadline import Deadline
from shardsat.cost.model import Strategy
from shardsat.encodings.choices import Constraints, add_constraints
from shardsat.encodings.constraints import encode_rule, spell_layout
from shardsat.encodings.strategies import op_strategies
from shardsat.sharding.layout import Layout, Layouts, local_elements
from shardsat.solver.cpsat import unsatisfiable_core
from shardsat.solver.network import check_total
from shardsat.space.memory import ALWAYS
from shardsat.space.overlap import SIDE_BY_SIDE, Charge
from shardsat.space.pins import Pin
from shardsat.space.problem import Problem

Choice = dict[Layout, IntVar]
"""Exactly one literal holds."""

Weighted = list[tuple[IntVar, int]]

_CORE_EFFORT = 0.5


class DirectEncoding:
    def __init__(self, problem: Problem, deadline: Deadline, loose: bool = False) -> None:
        """With `loose`, pins are not built in, but left for `core` to assume."""
        self._loose = loose
        self._problem = problem
        self._deadline = deadline
        self.model = CpModel()
        self._ports: list[Choice] = []
        self._strategies: list[dict[Strategy, IntVar]] = []
        self._pairs: dict[tuple[int, int], dict[tuple[Layout, Layout], IntVar]] = {}
        self._costs: list[Weighted] = []
        self._usages: list[tuple[Weighted, int, int]] = []
        self._windows: list[list[Weighted]] = [[[] for _ in SIDE_BY_SIDE] for _ in problem.minimised_windows]
        """By window and stream."""
        self._pick_one_layout_per_port()
        self._obey_op_rules()
        self._look_up_strategies()
        self._connect_by_moves()
        self._keep_ties()
        self._count_memory()
        self._set_objective()

    def layouts(self, values: Sequence[int]) -> list[Layout]:
        """The layout at each port, from every variable's value by index."""
        return [next(layout for layout, literal in port.items() if values[literal.index]) for port in self._ports]

    def variants(self, values: Sequence[int]) -> dict[int, str]:
        """The variant of each step's strategy."""
        chosen = (next(each for each, literal in op.items() if values[literal.index]) for op in self._strategies)
        return {index: each.variant for index, each in enumerate(chosen)}

    def hint(self, layouts: Sequence[Layout]) -> None:
        """Have CP-SAT try these layouts, one for each port, first."""
        for port, layout in zip(self._ports, layouts, strict=True):
            self.model.add_hint(port[layout], True)

    def constrain(self, constraints: Constraints) -> None:
        add_constraints(constraints, self.model, self._problem, self._ports.__getitem__)

    def core(self) -> set[Pin] | None:
        """Pins that suffice to make the problem infeasible, if CP-SAT proves that quickly."""
        literals = {fixed.pin: self.model.new_bool_var("") for fixed in self._problem.fixed.values()}
        for port, fixed in self._problem.fixed.items():
            self.model.add_implication(literals[fixed.pin], self._ports[port][fixed.layout])
        needed = unsatisfiable_core(self.model, list(literals.values()), self._deadline, _CORE_EFFORT)
        return None if needed is None else {pin for pin, literal in literals.items() if literal.index in needed}

    def objective(self, values: Sequence[int]) -> int:
        def total(terms: Weighted) -> int:
            return sum(values[variable.index] * weight for variable, weight in terms)

        return total(self._objective) + sum(max(map(total, streams)) for streams in self._windows)

    def _pick_one_layout_per_port(self) -> None:
        for port in range(len(self._problem.schedule.ports)):
            self._deadline.check()
            layouts = self._problem.port_layouts(port, self._deadline)
            layouts += self._problem.unpinned_layouts(port, self._deadline) if self._loose else ()
            self._ports.append({layout: self.model.new_bool_var("") for layout in dict.fromkeys(layouts)})
            self.model.add_exactly_one(self._ports[-1].values())

    def _obey_op_rules(self) -> None:
        problem = self._problem
        for (node, _, _), slot in zip(problem.schedule.program.steps, problem.schedule.slots, strict=True):
            self._deadline.check()
            op = encode_rule(self.model, node.signature.rule, problem.mesh, problem.co_shard, problem.arriving(node))
            for index, port in enumerate(slot.ports):
                spell_layout(self.model, op, index, self._ports[port])

    def _look_up_strategies(self) -> None:
        """A literal for each of an op's strategies, which carries its time and its scratch memory."""
        problem = self._problem
        for (node, phase, _), slot in zip(problem.schedule.program.steps, problem.schedule.slots, strict=True):
            self._deadline.check()
            literals = {
                strategy: self.model.new_bool_var("")
                for strategy in op_strategies(problem, node, self._deadline)
                if all(layout in self._ports[port] for layout, port in zip(strategy.layouts, slot.ports, strict=True))
            }
            self._agree(slot.ports, [(each.layouts, literal) for each, literal in literals.items()])
            self._strategies.append(literals)
            self._costs.append([(literal, problem.op_cost(each, phase)) for each, literal in literals.items()])
            times = [(literal, each.nanoseconds) for each, literal in literals.items()]
            self._add_to_windows(times, problem.op_charge(phase))
            launching = [
                (literal, problem.launching(node.signature, each, phase)) for each, literal in literals.items()
            ]
            self._add_to_windows(launching, problem.host_charge(phase))
            scratch = [(literal, each.scratch_bytes) for each, literal in literals.items()]
            self._usages.append((scratch, slot.point, slot.point + 1))

    def _connect_by_moves(self) -> None:
        problem = self._problem
        for each in problem.schedule.moves:
            source, target, _, point = each
            before, after = list(self._ports[source]), list(self._ports[target])
            move = problem.router.table(problem.cargo_at(target), before, after, self._deadline)
            pairs = self._pair(source, target, [(before[i], after[j]) for i, j in np.argwhere(move.possible)])
            self._costs.append(
                list(zip(pairs, problem.move_costs(move, problem.charge(each))[move.possible].tolist(), strict=True))
            )
            times = list(zip(pairs, move.nanoseconds[move.possible].tolist(), strict=True))
            self._add_to_windows(times, problem.charge(each))
            self._usages.append((list(zip(pairs, move.scratch[move.possible].tolist(), strict=True)), point, point + 1))

    def _add_to_windows(self, times: Weighted, charge: Charge) -> None:
        for window, repeats in charge.windows if self._windows else ():
            loads = [(literal, charge.beside(time) * repeats) for literal, time in times if time]
            self._windows[window][charge.stream.in_windows] += loads

    def _keep_ties(self) -> None:
        for tie in self._problem.ties:
            for layout, literal in self._ports[tie.first].items():
                self.model.add_implication(literal, self._ports[tie.second].get(tie.wanted(layout), False))

    def _pair(self, first: int, second: int, allowed: list[tuple[Layout, Layout]]) -> list[IntVar]:
        """A literal for each allowed pair of layouts."""
        self._deadline.check()
        pairs = self._pairs[first, second] = {pair: self.model.new_bool_var("") for pair in allowed}
        self._agree((first, second), list(pairs.items()))
        return list(pairs.values())

    def _agree(self, ports: tuple[int, ...], cases: Sequence[tuple[Layouts, IntVar]]) -> None:
        """Each case has a layout for each port. The literals of those with a layout sum to the port's own for it."""
        for at, port in enumerate(ports):
            lines: dict[Layout, list[IntVar]] = {layout: [] for layout in self._ports[port]}
            for layouts, literal in cases:
                lines[layouts[at]].append(literal)
            for layout, line in lines.items():
                self.model.add_exactly_one([*line, ~self._ports[port][layout]])

    def _count_memory(self) -> None:
        problem = self._problem
        for holding in problem.holdings:
            port, twin, start, end = holding[:4]
            sizes = {
                layout: holding.size(local_elements(problem.type_at(port), layout, problem.mesh))
                for layout in self._ports[port]
            }
            if twin == ALWAYS:
                usage = [(literal, sizes[layout]) for layout, literal in self._ports[port].items()]
            else:
                side = (twin, port) in self._pairs
                if not side and (port, twin) not in self._pairs:
                    self._pair(port, twin, list(itertools.product(self._ports[port], self._ports[twin])))
                pairs = self._pairs[(twin, port) if side else (port, twin)]
                usage = [(literal, sizes[pair[side]]) for pair, literal in pairs.items() if pair[0] != pair[1]]
            self._usages.append((usage, start, end))

    def _set_objective(self) -> None:
        problem, model = self._problem, self.model
        check_total(sum(weight for term in self._costs for _, weight in term))
        most = check_total(sum(_largest(usage) for usage, _, _ in self._usages))
        limit = most if problem.memory_limit is None else min(most, problem.memory_limit)
        peak = model.new_int_var(0, limit, "peak")
        if problem.objective == "memory" or limit < most:
            self._bound_memory(peak)
        self._objective = [(peak, 1)] if problem.objective == "memory" else list(itertools.chain(*self._costs))
        longest = []
        for streams in self._windows:
            longest.append(model.new_int_var(0, check_total(sum(time for each in streams for _, time in each)), ""))
            # CP-SAT's own maximum can creep up on such large sums for a minute, heedless of the time limit.
            for each in filter(None, streams):
                model.add(longest[-1] >= _sum(each))
        model.minimize(_sum(self._objective) + sum(longest))

    def _bound_memory(self, peak: IntVar) -> None:
        """The load can be at its highest only at a point after which something is freed."""
        live = []
        for usage, start, end in self._usages:
            self._deadline.check()
            if largest := _largest(usage):
                size = self.model.new_int_var(0, largest, "")
                self.model.add(size == _sum(usage))
                live.append((size, start, end))
        for point in sorted({end - 1 for _, _, end in live}):
            self._deadline.check()
            self.model.add(LinearExpr.sum([size for size, start, end in live if start <= point < end]) <= peak)


def _sum(terms: Weighted) -> LinearExpr:
    return LinearExpr.weighted_sum([literal for literal, _ in terms], [weight for _, weight in terms])


def _largest(terms: Weighted) -> int:
    return max((weight for _, weight in terms), default=0)
