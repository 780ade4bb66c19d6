"""A plan's layouts on a graph that it was not made for: other sizes, an evaluation pass, or one more argument."""

import functools
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.base.units import format_bytes
from shardsat.encodings.table import Narrowing
from shardsat.graph.graph import Graph
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.building import build_problem
from shardsat.planning.mesh.by_ranks import plan_by_ranks
from shardsat.planning.mesh.solving import Found, solve_table
from shardsat.planning.reopen import Reopened
from shardsat.plans.plan import Plan
from shardsat.sharding.layout import ABSENT, Layout
from shardsat.sharding.mesh import divisors
from shardsat.solver.settings import Settings
from shardsat.space.options import Options
from shardsat.space.pins import Fixed, Pin, pinnable
from shardsat.space.problem import Problem
from shardsat.step.batch import batch_size

_QUICK = Settings(gap=0.01, rounds=0)


def adapted(plan: Plan, own: Reopened, graph: Graph, train: bool, states: Mapping[str, Layout]) -> Reopened:
    """`own` is the plan, reopened. Without a pipeline, `graph` is that of one microbatch.

    Weights lie as in the plan, and their optimizer state as in `states`. Every other tensor lies as the plan has it,
    or has its like, less any axes that no longer divide.
    """
    with warnings.catch_warnings(action="ignore", category=Notice):
        problem = build_problem(
            graph, plan.mesh, plan.hardware, _options(plan, own.problem.pipeline, graph, train), own.problem.router
        )
    program, planned, ports = problem.schedule.program, own.problem.schedule, pinnable(problem.schedule)
    weights, gradients = {}, {}
    for name in program.graph.parameters:
        original = program.copies.get(name, name)
        if program.padded.get(original) == planned.program.padded.get(original):
            weights[name] = own.layouts[planned.stages[original, "held"]]
            weights |= {f"{name}:optimizer": states[original]} if original in states else {}
            if (held := planned.stages.get((f"{name}:grad", "held"))) is not None:
                gradients[f"{name}:grad"] = own.layouts[held]
    narrowing = Narrowing(_allowed(own, problem))
    # Gradients that wait as the plan's do are reduced once a step, not once a microbatch.
    for limit, kept in itertools.product(dict.fromkeys([plan.options.memory, None]), (weights | gradients, weights)):
        fixed = {ports[name]: Fixed(name, each, Pin(name, each)) for name, each in kept.items() if name in ports}
        pinned = replace(problem, fixed=fixed, memory_limit=limit)
        if found := _solved(pinned, narrowing):
            if found.price.peak > (plan.options.memory or math.inf):
                peak, most = format_bytes(found.price.peak), format_bytes(plan.options.memory or 0)
                message = f"this call needs {peak} a device, above the plan's limit of {most}. Plan for such calls."
                warnings.warn(message, Notice, stacklevel=2)
            return Reopened(pinned, found.layouts)
    raise InputError("the plan's layouts do not suit this call. Plan the module with inputs like these.")


def _options(plan: Plan, pipeline: PipelineSchedule, graph: Graph, train: bool) -> Options:
    options = replace(plan.options, pins=[], tie_layers=False)
    if plan.pipeline is None:
        passes = {} if train else {"recompute": "none", "reduce_dtype": None, "ep_overlap": False}
        return replace(options, train=train, microbatches=1, **passes)  # type: ignore[arg-type]
    batch, planned = batch_size(graph), batch_size(plan.graph)
    counts = [count for count in divisors(batch) if not replace(pipeline, microbatches=count).fault] or [batch]
    small_enough = (count for count in counts if batch // count <= planned // pipeline.microbatches)
    return replace(options, microbatches=next(small_enough, counts[-1]))


def _solved(problem: Problem, narrowing: Narrowing) -> Found | None:
    if len(problem.ranks) > 1:
        return plan_by_ranks(problem, narrowing, _QUICK, Deadline())
    return solve_table(problem, _QUICK, Deadline(), narrowing).found


def _allowed(plan: Reopened, problem: Problem) -> Callable[[str], frozenset[Layout]]:
    before, after = (each.schedule.program for each in (plan.problem, problem))
    has_same_ops = [node.outputs for node in before.graph.nodes] == [node.outputs for node in after.graph.nodes]
    used: dict[Hashable, set[Layout]] = defaultdict(set)
    for (name, _, _), layout in zip(plan.problem.schedule.ports, plan.layouts, strict=True):
        if not layout.is_absent:
            used[name in plan.problem.weights_and_gradients, len(layout.dims)].add(layout)
            used[name, len(layout.dims)].update([layout] * (has_same_ops or name in before.graph.parameters))
    axes = problem.mesh.splitting_axes
    subsets = [each for count in range(len(axes) + 1) for each in itertools.combinations(axes, count)]

    @functools.cache
    def with_fewer_axes(layouts: frozenset[Layout], rank: int) -> frozenset[Layout]:
        return frozenset(
            [ABSENT, Layout.replicated(rank), *(each.only_on(kept) for each in layouts for kept in subsets)]
        )

    @functools.cache
    def allowed(name: str) -> frozenset[Layout]:
        rank = after.types[name].rank
        return with_fewer_axes(frozenset(used[name, rank] or used[name in problem.weights_and_gradients, rank]), rank)

    return allowed
