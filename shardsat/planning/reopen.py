"""From a plan back to its problem and its layouts, believing nothing that can be derived or checked again."""

import functools
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.encodings.strategies import legal_layouts, with_absences
from shardsat.graph.file import attrs_to_json
from shardsat.planning.building import build_problem
from shardsat.planning.mesh.solving import Found
from shardsat.planning.summary import with_layouts
from shardsat.plans.plan import Plan
from shardsat.plans.records import PlannedOp
from shardsat.rules.ops.definition import Trait
from shardsat.sharding.layout import ABSENT, Layout
from shardsat.sharding.moves import reachable
from shardsat.space.pins import pinnable
from shardsat.space.price import price
from shardsat.space.problem import Problem
from shardsat.step.program import Step


class Unsound(InputError):
    """The plan reads well, but is not a legal plan for its own graph."""


class Reopened(NamedTuple):
    problem: Problem
    layouts: list[Layout]
    """One for each port of the schedule."""


def need_layouts(plan: Plan) -> Plan:
    if not isinstance(plan, Plan):
        raise InputError(f"a Plan is needed, not {plan!r}. Get one from shardsat.plan, or from Plan.load(path).")
    if plan.status in ("infeasible", "unknown"):
        raise InputError(f"the plan's status is {plan.status}, so it has no layouts. Plan again with looser limits.")
    if plan.cost is None or None in (
        plan.step_seconds,
        plan.compute_seconds,
        plan.communication_seconds,
        plan.bytes_sent,
        plan.peak_memory_bytes,
    ):
        raise Unsound(f"the plan's status is {plan.status}, but it lacks some of its figures.")
    return plan


def reopen(plan: Plan) -> Reopened:
    """Raises Unsound unless every strategy is legal, every pin holds and every move exists."""
    need_layouts(plan)
    with warnings.catch_warnings(action="ignore", category=Notice):
        problem = build_problem(plan.graph, plan.mesh, plan.hardware, plan.options)
    reopened = Reopened(problem, _layouts(plan, problem))
    for fault in (_illegal_strategies, _broken_pins, _illegal_stages, _missing_moves):
        for message in fault(reopened):
            raise Unsound(message)
    _check_summary(plan, reopened)
    return reopened


def as_priced_today(plan: Plan) -> Plan:
    """A plan of an earlier revision of the prices gets today's figures, and loses all that its search had proved."""
    if plan.is_current or plan.cost is None:
        return plan
    searched = plan.searched and structs.replace(plan.searched, best_recipe=None, unrestricted_bound=None, rivals=[])
    return replace(priced_afresh(plan, reopen(plan)), searched=searched, history=[], tied_lower_bound=None, reason=None)


def priced_afresh(plan: Plan, reopened: Reopened) -> Plan:
    problem, layouts = reopened
    return with_layouts(plan, problem, Found(layouts, price(problem, layouts)), bound=None)


def op_label(index: int, step: Step) -> str:
    return f"op {index} ({step.phase} {step.node.op}, which makes {step.node.outputs[0]!r})"


def _layouts(plan: Plan, problem: Problem) -> list[Layout]:
    schedule, steps = problem.schedule, problem.schedule.program.steps
    optional, listed_ops = schedule.program.optional, deque(plan.ops)
    if len(plan.ops) != len(steps) and not optional:
        raise Unsound(f"the plan lists {len(plan.ops)} ops, and its graph's step has {len(steps)}.")
    texts: dict[int, tuple[str, str]] = {}
    for index, (step, slot) in enumerate(zip(steps, schedule.slots, strict=True)):
        if listed_ops and _is_step(listed_ops[0], step):
            listed = listed_ops.popleft()
            own = listed.operands + listed.results
        elif step.node.outputs[0] in optional:
            own = (str(ABSENT),) * len(slot.ports)
        else:
            given = f"{listed_ops[0].op} of {list(listed_ops[0].inputs)}" if listed_ops else "end"
            raise Unsound(f"the plan's {given} is not the graph's {op_label(index, step)}.")
        label = op_label(index, step)
        texts.update((port, (text, label)) for port, text in zip(slot.ports, own, strict=True))
    if listed_ops:
        raise Unsound(f"the plan lists {len(listed_ops)} ops after the last one of its graph's step.")
    for (name, role), port in schedule.stages.items():
        if role not in plan.stages.get(name, ()) and not problem.may_lack(port):
            raise Unsound(f"the plan gives no {role} layout for {name!r}.")
        texts[port] = (plan.stages.get(name, {}).get(role, str(ABSENT)), f"the {role} layout")

    @functools.cache
    def read(text: str, shape: tuple[int, ...]) -> Layout:
        if text == str(ABSENT):
            return ABSENT
        layout = Layout.parse(text)
        layout.check(shape, problem.mesh)
        return layout.only_on(problem.mesh.splitting_axes)

    layouts = []
    for port, (text, place) in sorted(texts.items()):
        try:
            layouts.append(read(text, problem.type_at(port).shape))
        except InputError as error:
            raise Unsound(f"{schedule.ports[port].tensor!r} {problem.type_at(port)}, at {place}: {error}") from None
    return layouts


def _is_step(listed: PlannedOp, step: Step) -> bool:
    node = step.node
    return (
        (listed.op, listed.phase, listed.inputs, listed.outputs) == (node.op, step.phase, node.inputs, node.outputs)
        and (len(listed.operands), len(listed.results)) == (len(node.inputs), len(node.outputs))
        # An op may have gained attributes since, which then have their defaults.
        and listed.attrs.items() <= attrs_to_json(node.attrs).items()
    )


def _illegal_strategies(plan: Reopened) -> Iterator[str]:
    problem, seen = plan.problem, set()
    for index, (step, slot) in enumerate(zip(problem.schedule.program.steps, problem.schedule.slots, strict=True)):
        node, strategy = step.node, tuple(plan.layouts[port] for port in slot.ports)
        is_optional = node.outputs[0] in problem.schedule.program.optional
        if (node.signature, strategy, is_optional) in seen:
            continue
        seen.add((node.signature, strategy, is_optional))
        count = len(node.inputs)
        read = [strategy[-1]] * count if node.has(Trait.CHOOSES) else strategy[:count]
        arriving = tuple((layout.reduction,) if layout.partial else () for layout in read)
        legal = legal_layouts(node.signature.rule, problem.mesh, problem.co_shard, arriving, Deadline())
        if strategy not in with_absences(node, legal, is_optional):
            operands, results = (", ".join(map(str, side)) for side in (strategy[:count], strategy[count:]))
            yield f"{op_label(index, step)}: its rule, '{node.signature.rule}', does not allow {operands} -> {results}."


def _broken_pins(plan: Reopened) -> Iterator[str]:
    for port, fixed in plan.problem.fixed.items():
        if plan.layouts[port] != fixed.layout:
            yield f"the pin '{fixed.pin}' does not hold: {fixed.name!r} lies as {plan.layouts[port]}."


def _illegal_stages(plan: Reopened) -> Iterator[str]:
    problem, layouts = plan
    for (name, role), port in problem.schedule.stages.items():
        if layouts[port] not in problem.port_layouts(port, Deadline()):
            needs = "--co-shard" if layouts[port].is_co_sharded and not problem.co_shard else "a pin to be partial"
            yield f"the {role} layout of {name!r} is {layouts[port]}, and it needs {needs}."
    for tie in problem.ties:
        if layouts[tie.second] != tie.wanted(layouts[tie.first]):
            first, second = (f"{problem.schedule.ports[port].tensor!r}, as {layouts[port]}" for port in tie[:2])
            yield f"{first}, and {second}, must lie alike."


def _missing_moves(plan: Reopened) -> Iterator[str]:
    for move in plan.problem.schedule.moves:
        before, after = plan.layouts[move.source], plan.layouts[move.target]
        if not reachable(before, after):
            name = plan.problem.schedule.ports[move.target].tensor
            cause = "it is neither saved nor made again" if before.is_absent else "no collective makes a tensor partial"
            yield f"{name!r} cannot move from {before} to {after}: {cause}."


def _check_summary(plan: Plan, reopened: Reopened) -> None:
    """`tensors` is what users and exports read, so it must say what the step does."""
    problem, layouts = reopened
    expected = {name: layouts[port] for name, port in pinnable(problem.schedule).items() if not layouts[port].is_absent}
    expected |= {fixed.name: fixed.pin.layout.only_on(problem.mesh.splitting_axes) for fixed in problem.fixed.values()}
    idle = tuple(axis for axis in problem.mesh.names if axis not in problem.mesh.splitting_axes)
    for name in [*expected, *plan.tensors]:
        if name not in expected or name not in plan.tensors:
            raise Unsound(f"'tensors' {'lacks' if name in expected else 'has the unknown tensor'} {name!r}.")
        listed = plan.tensors[name]
        if listed.only_on(tuple({*listed.split_axes, *listed.partial}.difference(idle))) != expected[name]:
            raise Unsound(f"'tensors' says that {name!r} lies as {listed}, but the step holds it as {expected[name]}.")
