"""A solved problem, in the names and units that users read."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardsat.base.arrays import numbered, picked
from shardsat.cost.model import REVISION, Traffic
from shardsat.cost.software import OWN
from shardsat.graph.file import attrs_to_json
from shardsat.planning.mesh.solving import Found
from shardsat.planning.speed_ups import speed_ups
from shardsat.plans.plan import Plan
from shardsat.plans.records import PlannedChunk, PlannedCollective, PlannedOp, PlannedPipeline, PlannedStage
from shardsat.sharding.layout import Axes, Layout
from shardsat.space.options import Objective
from shardsat.space.pins import pinnable
from shardsat.space.problem import Problem
from shardsat.space.timeline import ROLES, Schedule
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

    distinct, numbers = numbered(layouts)
    is_present = np.array([not each.is_absent for each in distinct], dtype=np.bool_)[numbers]
    texts, free = np.array(list(map(text, distinct)), dtype=object)[numbers], schedule.free_ports
    tensors = {name: layouts[port] for name, port in pinnable(schedule).items() if is_present[port]}
    # A pinned tensor is reported as it was pinned, with any mesh axes of size 1.
    tensors |= {fixed.name: fixed.pin.layout for fixed in problem.fixed.values()}
    stages: dict[str, dict[str, str]] = defaultdict(dict)
    free = free[is_present[free]]
    for name, role, layout in zip(
        picked(schedule.names, free), picked(ROLES, schedule.port.role[free]), texts[free], strict=True
    ):
        stages[name][role] = layout
    wiring = schedule.wiring
    is_run = is_present[schedule.result_ports[wiring.results.firsts]]
    is_computed = (is_run & ~wiring.where(lambda node: node.signature.is_view))[wiring.results.step]
    remade = set(map(program.remade.get, picked(wiring.names, wiring.results.tensor[is_computed])))
    is_pipeline = program.pipeline.ranks > 1
    plan = replace(
        blank,
        cost_revision=REVISION,
        options=replace(blank.options, stages=program.stages) if is_pipeline else blank.options,
        cost=in_units(cost, problem.objective),
        step_seconds=price.time / 1e9,
        compute_seconds=slowest.compute / 1e9,
        communication_seconds=slowest.communication / 1e9,
        hidden_seconds=slowest.hidden / 1e9 if problem.overlap else None,
        host_seconds=slowest.waiting / 1e9,
        host_memory_bytes=price.on_host,
        offload_seconds=slowest.offloading / 1e9,
        speed_ups=speed_ups(problem, price) if blank.options.software == OWN else [],
        bytes_sent=price.bytes_sent,
        peak_memory_bytes=price.peak,
        memory=price.fullest.memory,
        tensors=tensors,
        collectives=[each for rank in range(len(price.ranks)) for each in _collectives(problem, found, rank, text)],
        ops=list(itertools.compress(_ops(schedule, texts), is_run.tolist())),
        stages=dict(stages),
        recomputed=[name for name in program.types if name in remade],
        pipeline=_pipeline(problem, found) if is_pipeline else None,
    )
    return with_bound(plan, cost, bound)


def with_bound(plan: Plan, cost: int, bound: int | None) -> Plan:
    return replace(
        plan,
        status="optimal" if bound == cost else "feasible",
        lower_bound=None if bound is None else in_units(bound, plan.options.objective),
        gap=None if bound is None else (cost - bound) / max(1, cost),
    )


def _ops(schedule: Schedule, texts: NDArray[np.object_]) -> Iterator[PlannedOp]:
    """`texts` has each port's layout."""
    wiring, sides = schedule.wiring, []
    for ends, ports in ((wiring.operands, schedule.operand_ports), (wiring.results, schedule.result_ports)):
        own = tuple(texts[ports].tolist())
        sides.append([own[start:stop] for start, stop in itertools.pairwise(ends.borders.tolist())])
    attrs = picked([attrs_to_json(node.attrs) for node in wiring.forms], wiring.form)
    for (node, phase, _), given, operands, results in zip(schedule.program.steps, attrs, *sides, strict=True):
        yield PlannedOp(node.op, phase, node.inputs, node.outputs, given, operands, results)


def _collectives(
    problem: Problem, found: Found, rank: int, text: Callable[[Layout], str]
) -> Iterator[PlannedCollective]:
    schedule, own = problem.schedule, found.price.ranks[rank]

    def listed(kind: str, tensor: str, axes: Axes, phase: Pass, traffic: Traffic, *ends: Layout) -> PlannedCollective:
        seconds, repeats = traffic.nanoseconds / 1e9, schedule.program.repeats(phase)
        before, after = map(text, ends)
        return PlannedCollective(kind, tensor, axes, phase, traffic.bytes_sent, seconds, before, after, repeats, rank)

    for move, hop in own.hops:
        tensor = schedule.names[move.target]
        yield listed(hop.collective.value, tensor, hop.axes, move.phase, hop.traffic, hop.before, hop.after)
    for index, traffic in own.exchanges:
        (node, phase, _), axes = schedule.program.steps[index], (str(problem.costs.pipeline),)
        kind = "all_reduce" if phase == "update" else "send"
        yield listed(kind, node.inputs[0], axes, phase, traffic, *own.strategies[index].layouts)


def _pipeline(problem: Problem, found: Found) -> PlannedPipeline:
    program, price = problem.schedule.program, found.price
    stages = [
        PlannedStage(rank, layers, own.busy / 1e9, own.peak, own.update / 1e9)
        for rank, (layers, own) in enumerate(
            zip(layers_by_rank(program.pipeline, program.stages), price.ranks, strict=True)
        )
    ]
    chunks = [
        PlannedChunk(price.pipeline.owner(chunk), layers, *times)
        for chunk, (layers, times) in enumerate(zip(program.stages, (price.times.passes / 1e9).tolist(), strict=True))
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
