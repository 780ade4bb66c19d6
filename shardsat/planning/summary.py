"""A solved problem, in the names and units that users read."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardsat.cost.model import REVISION, Traffic
from shardsat.graph.file import attrs_to_json
from shardsat.planning.mesh.solving import Found
from shardsat.plans.plan import Plan
from shardsat.plans.records import PlannedChunk, PlannedCollective, PlannedOp, PlannedPipeline, PlannedStage
from shardsat.sharding.layout import Axes, Layout
from shardsat.space.options import Objective
from shardsat.space.pins import pinnable
from shardsat.space.problem import Problem
from shardsat.step.partition import layers_by_rank
from shardsat.step.program import Pass


def in_units(amount: int, objective: Objective) -> int | float:
    """Seconds or bytes."""
    return amount / 1e9 if objective == "time" else amount


def from_units(amount: float, objective: Objective) -> int:
    return round(amount * 10**9) if objective == "time" else int(amount)


def with_layouts(blank: Plan, problem: Problem, found: Found, bound: int | None) -> Plan:
    schedule, program, (layouts, price) = problem.schedule, problem.schedule.program, found
    cost, slowest = price.cost(problem.objective), price.slowest
    text = functools.cache(Layout.__str__)

    def texts(ports: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(text(layouts[port]) for port in ports)

    tensors = {name: layouts[port] for name, port in pinnable(schedule).items() if not layouts[port].is_absent}
    # A pinned tensor is reported as it was pinned, with any mesh axes of size 1.
    tensors |= {fixed.name: fixed.pin.layout for fixed in problem.fixed.values()}
    stages: dict[str, dict[str, str]] = {}
    for (name, role), port in schedule.stages.items():
        if not layouts[port].is_absent:
            stages.setdefault(name, {})[role] = text(layouts[port])
    run = [
        pair for pair in zip(program.steps, schedule.slots, strict=True) if not layouts[pair[1].results[0]].is_absent
    ]
    ops = [
        PlannedOp(node.op, phase, node.inputs, node.outputs, attrs_to_json(node.attrs), texts(operands), texts(results))
        for (node, phase, _), (operands, results, _) in run
    ]
    computed = (name for step, _ in run if not step.node.signature.is_view for name in step.node.outputs)
    remade = set(map(program.remade.get, computed))
    is_pipeline = program.pipeline.ranks > 1
    return replace(
        blank,
        cost_revision=REVISION,
        options=replace(blank.options, stages=program.pipeline.stages) if is_pipeline else blank.options,
        status="optimal" if bound == cost else "feasible",
        cost=in_units(cost, problem.objective),
        lower_bound=None if bound is None else in_units(bound, problem.objective),
        gap=None if bound is None else (cost - bound) / max(1, cost),
        step_seconds=price.time / 1e9,
        compute_seconds=slowest.compute / 1e9,
        communication_seconds=slowest.communication / 1e9,
        hidden_seconds=slowest.hidden / 1e9 if problem.overlap else None,
        bytes_sent=price.bytes_sent,
        peak_memory_bytes=price.peak,
        memory=price.fullest.memory,
        tensors=tensors,
        collectives=[each for rank in range(len(price.ranks)) for each in _collectives(problem, found, rank, text)],
        ops=ops,
        stages=stages,
        recomputed=[name for name in program.types if name in remade],
        pipeline=_pipeline(problem, found) if is_pipeline else None,
    )


def _collectives(
    problem: Problem, found: Found, rank: int, text: Callable[[Layout], str]
) -> Iterator[PlannedCollective]:
    schedule, own = problem.schedule, found.price.ranks[rank]

    def listed(kind: str, tensor: str, axes: Axes, phase: Pass, traffic: Traffic, *ends: Layout) -> PlannedCollective:
        seconds, repeats = traffic.nanoseconds / 1e9, schedule.program.repeats(phase)
        before, after = map(text, ends)
        return PlannedCollective(kind, tensor, axes, phase, traffic.bytes_sent, seconds, before, after, repeats, rank)

    for move, hop in own.hops:
        tensor = schedule.ports[move.target].tensor
        yield listed(hop.collective.value, tensor, hop.axes, move.phase, hop.traffic, hop.before, hop.after)
    for index, traffic in own.exchanges:
        (node, phase, _), axes = schedule.program.steps[index], (str(problem.costs.pipeline),)
        kind = "all_reduce" if phase == "update" else "send"
        yield listed(kind, node.inputs[0], axes, phase, traffic, *own.strategies[index].layouts)


def _pipeline(problem: Problem, found: Found) -> PlannedPipeline:
    program, price = problem.schedule.program, found.price
    stages = [
        PlannedStage(rank, layers, own.busy / 1e9, own.peak, own.update / 1e9)
        for rank, (layers, own) in enumerate(zip(layers_by_rank(program.pipeline), price.ranks, strict=True))
    ]
    chunks = [
        PlannedChunk(price.pipeline.owner(chunk), layers, forward / 1e9, backward / 1e9)
        for chunk, (layers, (forward, backward)) in enumerate(
            zip(program.pipeline.stages, price.times.passes.tolist(), strict=True)
        )
    ]
    return PlannedPipeline(
        axis=str(problem.costs.pipeline),
        ranks=price.pipeline.ranks,
        interleave=price.pipeline.interleave,
        microbatches=program.microbatches,
        bubble_seconds=(price.time - price.slowest.busy) / 1e9,
        stages=stages,
        schedule=price.pipeline.name,
        chunks=chunks,
    )
