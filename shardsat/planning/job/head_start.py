"""A first plan and a first bound for a large problem on one mesh, from its sketch."""

import contextlib
import math

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.encodings.table import TableEncoding
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.relaxations import Sketches
from shardsat.planning.mesh.domains import guided
from shardsat.planning.mesh.solving import Found, Hints, Solved, best_of, search_readably, solved_by
from shardsat.plans.plan import Plan
from shardsat.relaxation.states import MOST_AXES
from shardsat.solver.settings import Settings, within_gap
from shardsat.space.problem import Problem

# Below this, the full search is about as quick.
_LEAST_PORTS = 2000


def needs_head_start(problem: Problem) -> bool:
    """Its whole tables take long to build. A sketch knows nothing of pins and ties."""
    is_large = len(problem.mesh.splitting_axes) == MOST_AXES and len(problem.schedule.ports) >= _LEAST_PORTS
    return is_large and problem.co_shard and problem.objective == "time" and not (problem.fixed or problem.tie_layers)


def head_start(
    blank: Plan, problem: Problem, baseline: Found | None, settings: Settings, deadline: Deadline
) -> tuple[Solved, Hints]:
    """The plan is the best among the layouts that the sketch used. The bound holds for all."""
    sketches = Sketches(blank.graph, blank.hardware, blank.options, blank.mesh.devices)
    enough = within_gap(baseline.price.time, settings.gap) if baseline else math.inf
    best, bound, hints = baseline, 0.0, []
    with contextlib.suppress(OutOfTime):
        deadline.check()
        ((_, family),) = sketches.families([Candidate(blank.mesh, None, int(blank.options.microbatches))], [1])
        while (bound := family.bounds[0]) < enough and not family.is_settled(0):
            family.refine(0, enough, None, deadline)
        if bound < enough and (guide := family.guide(0)):
            encoding = TableEncoding(problem, deadline, narrowing=guided(problem, guide, strictly=True))
            brief = settings._replace(gap=settings.gap / 2, rounds=0, report=None)
            outcome = search_readably(problem, encoding, brief, deadline)
            best = best_of(problem, baseline, solved_by(problem, encoding, outcome).found)
            hints = list(map(encoding.layouts, outcome.recent())) if deadline.remaining else []
    return Solved(best, 0 if bound == math.inf else math.ceil(bound), bound == math.inf), hints
