"""A first plan and a first bound for a large problem on one mesh, from its sketch."""

import contextlib
import math

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.planning.candidates import Candidate
from shardsat.planning.contender import Contender, Job, Planned
from shardsat.planning.result import Plan
from shardsat.planning.sketches import Sketches
from shardsat.planning.solving import Found, Solved, solve_table
from shardsat.sketch.states import MOST_AXES
from shardsat.solver.settings import Progress, Settings, within_gap
from shardsat.space.problem import Problem

# Below this, the full search is about as quick.
_LEAST_PORTS = 2000


def needs_head_start(problem: Problem) -> bool:
    """Its whole tables take long to build. A sketch knows nothing of pins and ties."""
    is_large = len(problem.mesh.splitting_axes) == MOST_AXES and len(problem.schedule.ports) >= _LEAST_PORTS
    return is_large and problem.co_shard and problem.objective == "time" and not (problem.fixed or problem.tie_layers)


def from_head_start(
    blank: Plan, problem: Problem, baseline: Found | None, settings: Settings, deadline: Deadline
) -> Solved:
    """The full search follows only if the gap is not met by then."""
    first = _head_start(blank, problem, baseline, settings, deadline)
    cost = first.found.price.time if first.found else None

    def is_met() -> bool:
        return cost is not None and first.bound >= within_gap(cost, settings.gap)

    def report(now: Progress) -> None:
        nonlocal cost
        cost = min(filter(None, (cost, now.cost)), default=None)
        if settings.report:
            settings.report(Progress(cost, max(now.bound, first.bound)))

    if first.infeasible or is_met():
        return first
    full = solve_table(problem, settings._replace(report=report), deadline.until(is_met), first.found)
    found = min(filter(None, (full.found, first.found)), key=lambda each: each.rank(problem), default=None)
    return Solved(found, max(first.bound, full.bound), full.infeasible)


def _head_start(
    blank: Plan, problem: Problem, baseline: Found | None, settings: Settings, deadline: Deadline
) -> Solved:
    """The plan is the best among the layouts that the sketch used. The bound holds for all."""
    options = blank.options
    sketches = Sketches(blank.graph, blank.hardware, options, blank.mesh.devices)
    job = Job(blank.graph, blank.hardware, options, settings, deadline, sketches, names_axes=False)
    job.best, bound = baseline and Planned(problem, options, baseline), 0.0
    with contextlib.suppress(OutOfTime):
        deadline.check()
        ((candidate, family),) = sketches.families([Candidate(blank.mesh, None, int(options.microbatches))], [1])
        while (bound := family.bounds[0]) < job.cutoff and not family.is_settled(0):
            family.refine(0, job.cutoff, None, deadline)
        contender = Contender(job, candidate, bound, (family, 0), problem)
        while bound < job.cutoff and contender.effort < 2 and contender.advance():
            if settings.report:
                settings.report(Progress(job.best.cost if job.best else None, math.ceil(bound)))
    return Solved(job.best.found if job.best else None, 0 if bound == math.inf else math.ceil(bound), bound == math.inf)
