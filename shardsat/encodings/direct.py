"""The direct encoding: the whole problem as one CP-SAT model, with each op's constraints in it as they stand."""

import itertools
from collections.abc import Sequence

import numpy as np
from ortools.sat.python.cp_model import INFEASIBLE, CpModel, CpSolver, IntVar, LinearExpr

from shardsat.base.deadline import Deadline
from shardsat.cost.compute import local_elements, roofline
from shardsat.encodings.choices import Constraints, add_constraints
from shardsat.encodings.constraints import RuleVariables, encode_rule, spell_layout
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Layout
from shardsat.solver.network import check_total
from shardsat.space.memory import ALWAYS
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
        self._pairs: dict[tuple[int, int], dict[tuple[Layout, Layout], IntVar]] = {}
        self._costs: list[Weighted] = []
        self._usages: list[tuple[Weighted, int, int]] = []
        self._pick_one_layout_per_port()
        self._obey_op_rules()
        self._connect_by_moves()
        self._keep_ties()
        self._count_memory()
        self._set_objective()

    def layouts(self, values: Sequence[int]) -> list[Layout]:
        """The layout at each port, from every variable's value by index."""
        return [next(layout for layout, literal in port.items() if values[literal.index]) for port in self._ports]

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
        self.model.proto.clear_objective()  # With one, CP-SAT blames every assumption.
        self.model.add_assumptions(literals.values())
        solver = CpSolver()
        solver.parameters.num_workers = 1
        solver.parameters.max_deterministic_time = _CORE_EFFORT
        solver.parameters.max_time_in_seconds = self._deadline.remaining
        solver.parameters.catch_sigint_signal = False
        if solver.solve(self.model) != INFEASIBLE:
            return None
        needed = set(solver.sufficient_assumptions_for_infeasibility())
        return {pin for pin, literal in literals.items() if literal.index in needed}

    def objective(self, values: Sequence[int]) -> int:
        return sum(values[variable.index] * weight for variable, weight in self._objective)

    def _pick_one_layout_per_port(self) -> None:
        for port in range(len(self._problem.schedule.ports)):
            self._deadline.check()
            layouts = self._problem.port_layouts(port, self._deadline)
            layouts += self._problem.unpinned_layouts(port, self._deadline) if self._loose else ()
            self._ports.append({layout: self.model.new_bool_var("") for layout in dict.fromkeys(layouts)})
            self.model.add_exactly_one(self._ports[-1].values())

    def _obey_op_rules(self) -> None:
        problem = self._problem
        for (node, phase, _), slot in zip(problem.schedule.program.steps, problem.schedule.slots, strict=True):
            self._deadline.check()
            arriving = [problem.reductions[name] for name in node.inputs]
            op = encode_rule(self.model, node.signature.rule, problem.mesh, problem.co_shard, arriving)
            ports = [self._ports[port] for port in slot.ports]
            for index, port in enumerate(ports):
                spell_layout(self.model, op, index, port)
            if problem.weights[0] and not node.signature.is_view:
                repeats = problem.schedule.program.repeats(phase)
                self._costs.append(
                    [(case, time * repeats) for case, time in self._compute_time(node.signature, op, ports)]
                )

    def _compute_time(self, signature: Signature, op: RuleVariables, ports: list[Choice]) -> Weighted:
        """A literal for each case of the roofline: the axes that share the work, and the bytes touched."""
        model, mesh = self.model, self._problem.mesh
        touched = [
            [(literal, local_elements(tensor, layout, mesh) * traffic) for layout, literal in port.items()]
            for tensor, traffic, port in zip(
                signature.operands + signature.results, signature.traffic, ports, strict=True
            )
        ]
        totals = {0}
        for sizes in touched:
            totals = {total + size for total in totals for size in {size for _, size in sizes}}
        groups = [group for count in range(len(op.axes) + 1) for group in itertools.combinations(op.axes, count)]
        cases = [(model.new_bool_var(""), group, total) for group in groups for total in sorted(totals)]
        model.add_exactly_one(literal for literal, _, _ in cases)
        model.add(_sum([(literal, total) for literal, _, total in cases]) == _sum(list(itertools.chain(*touched))))
        for axis in op.axes:
            sharing = [literal for literal, group, _ in cases if axis in group]
            model.add(LinearExpr.sum(sharing) == LinearExpr.sum(op.on_axis(axis)))
        hardware = self._problem.hardware
        return [(case, roofline(signature.flops, mesh.pieces(group), total, hardware)) for case, group, total in cases]

    def _connect_by_moves(self) -> None:
        problem = self._problem
        for each in problem.schedule.moves:
            source, target, _, point = each
            before, after = list(self._ports[source]), list(self._ports[target])
            move = problem.router.table(problem.type_at(target), before, after, self._deadline)
            pairs = self._pair(source, target, [(before[i], after[j]) for i, j in np.argwhere(move.possible)])
            self._costs.append(
                list(zip(pairs, problem.move_costs(move, problem.charge(each))[move.possible].tolist(), strict=True))
            )
            self._usages.append((list(zip(pairs, move.scratch[move.possible].tolist(), strict=True)), point, point + 1))

    def _keep_ties(self) -> None:
        for tie in self._problem.ties:
            for layout, literal in self._ports[tie.first].items():
                self.model.add_implication(literal, self._ports[tie.second].get(tie.wanted(layout), False))

    def _pair(self, first: int, second: int, allowed: list[tuple[Layout, Layout]]) -> list[IntVar]:
        """A literal for each allowed pair of layouts. Those in a row or a column sum to their port's literal."""
        self._deadline.check()
        pairs = self._pairs[first, second] = {pair: self.model.new_bool_var("") for pair in allowed}
        for side, port in enumerate((first, second)):
            lines: dict[Layout, list[IntVar]] = {layout: [] for layout in self._ports[port]}
            for pair, literal in pairs.items():
                lines[pair[side]].append(literal)
            for layout, line in lines.items():
                self.model.add_exactly_one([*line, ~self._ports[port][layout]])
        return list(pairs.values())

    def _count_memory(self) -> None:
        problem = self._problem
        for port, twin, start, end, _, item_bytes in problem.holdings:
            sizes = {
                layout: local_elements(problem.type_at(port), layout, problem.mesh) * item_bytes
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
        model.minimize(_sum(self._objective))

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
