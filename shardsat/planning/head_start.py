"""A first plan and a first bound for a large problem on one mesh, from its sketch."""

import contextlib
import math

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.planning.candidates import Candidate
from shardsat.planning.contender import Contender, Job, Planned
from shardsat.planning.result import Plan
from shardsat.planning.sketches import Sketches
from shardsat.planning.solving import Found, Solved
from shardsat.sketch.states import MOST_AXES
from shardsat.solver.settings import Settings
from shardsat.space.problem import Problem

# Below this, the full search is about as quick.
_LEAST_PORTS = 2000


def needs_head_start(problem: Problem) -> bool:
    """Its whole tables take long to build. A sketch knows nothing of pins and ties."""
    is_large = len(problem.mesh.splitting_axes) == MOST_AXES and len(problem.schedule.ports) >= _LEAST_PORTS
    return is_large and problem.co_shard and problem.objective == "time" and not (problem.fixed or problem.tie_layers)


def head_start(blank: Plan, problem: Problem, baseline: Found | None, settings: Settings, deadline: Deadline) -> Solved:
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
        if bound < job.cutoff:
            Contender(job, candidate, bound, (family, 0), problem).advance()
    return Solved(job.best.found if job.best else None, 0 if bound == math.inf else math.ceil(bound), bound == math.inf)
