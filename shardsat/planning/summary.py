"""A solved problem, in the names and units that users read."""

import functools
from dataclasses import replace

from shardsat.graph.file import attrs_to_json
from shardsat.planning.result import Plan, PlannedCollective, PlannedOp
from shardsat.planning.solving import Found
from shardsat.sharding.layout import Layout
from shardsat.space.options import Objective
from shardsat.space.pins import pinnable
from shardsat.space.problem import Problem


def in_units(amount: int, objective: Objective) -> int | float:
    """Seconds or bytes."""
    return amount / 1e9 if objective == "time" else amount


def from_units(amount: float, objective: Objective) -> int:
    return round(amount * 10**9) if objective == "time" else int(amount)


def with_layouts(blank: Plan, problem: Problem, found: Found, bound: int | None) -> Plan:
    schedule, (layouts, price) = problem.schedule, found
    cost = price.cost(problem.objective)
    text = functools.cache(Layout.__str__)

    def texts(ports: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(text(layouts[port]) for port in ports)

    tensors = {name: layouts[port] for name, port in pinnable(schedule).items()}
    # A pinned tensor is reported as it was pinned, with any mesh axes of size 1.
    tensors |= {fixed.name: fixed.pin.layout for fixed in problem.fixed.values()}
    stages: dict[str, dict[str, str]] = {}
    for (name, role), port in schedule.stages.items():
        stages.setdefault(name, {})[role] = text(layouts[port])
    collectives = [
        PlannedCollective(
            kind=hop.collective.value,
            tensor=schedule.ports[move.target].tensor,
            axes=hop.axes,
            phase=move.phase,
            bytes_sent=hop.traffic.bytes_sent,
            seconds=hop.traffic.nanoseconds / 1e9,
            before=text(hop.before),
            after=text(hop.after),
            repeats=schedule.program.repeats(move.phase),
        )
        for move, hop in price.hops
    ]
    ops = [
        PlannedOp(node.op, phase, node.inputs, node.outputs, attrs_to_json(node.attrs), texts(operands), texts(results))
        for (node, phase, _), (operands, results, _) in zip(schedule.program.steps, schedule.slots, strict=True)
    ]
    return replace(
        blank,
        status="optimal" if bound == cost else "feasible",
        cost=in_units(cost, problem.objective),
        lower_bound=None if bound is None else in_units(bound, problem.objective),
        gap=None if bound is None else (cost - bound) / max(1, cost),
        step_seconds=price.time / 1e9,
        compute_seconds=price.compute / 1e9,
        communication_seconds=price.communication / 1e9,
        hidden_seconds=price.hidden / 1e9 if problem.overlap else None,
        bytes_sent=price.bytes_sent,
        peak_memory_bytes=price.peak,
        memory=price.memory,
        tensors=tensors,
        collectives=collectives,
        ops=ops,
        stages=stages,
        recomputed=[name for name in schedule.program.types if name in schedule.program.remade],
    )
