"""Second searches on a problem, under another objective than its own: for least memory, and to break ties."""

from dataclasses import replace

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.planning.mesh.search import solve_again
from shardsat.planning.mesh.solving import Found, Solved, best_baseline, best_of, is_small
from shardsat.solver.settings import Settings
from shardsat.space.problem import Problem

_LEAN_GAP = 0.001
_WORTH_A_BASELINE = 0.01


def leanest_plan(problem: Problem, settings: Settings, deadline: Deadline) -> Solved:
    """The least memory under the problem's pins: proved for a small graph, and by one short search for a large one."""
    problem = replace(problem, objective="memory", memory_limit=None)
    if is_small(problem):
        return solve_again(problem, settings._replace(gap=0, report=None), deadline)
    solved = solve_again(problem, settings._replace(gap=_LEAN_GAP, rounds=0, report=None), deadline)
    if solved.found and solved.bound < (1 - _WORTH_A_BASELINE) * solved.found.price.peak:
        return solved._replace(found=best_of(problem, solved.found, best_baseline(problem, deadline)))
    return solved


def break_ties(problem: Problem, found: Found, settings: Settings, deadline: Deadline) -> Found:
    """A short second search for a plan as good by the objective, with less time and then less memory."""
    first = found.price
    settings = settings._replace(rounds=1, report=None)
    if problem.objective == "memory":
        second = replace(problem, objective="time", memory_limit=first.peak)
    elif problem.objective == "bytes":
        # A byte should outweigh any time, as far as sums cannot overflow and floats still tell two times apart.
        dearest = sum(problem.type_at(move.target).nbytes for move in problem.schedule.moves) * len(problem.mesh.names)
        dearest *= problem.schedule.program.microbatches
        weight = max(1, min(first.time + 1, 2**50 // max(1, first.bytes_sent), 2**57 // max(1, dearest)))
        second = replace(problem, byte_weight=weight)
    else:
        second, settings = problem, settings._replace(rounds=0)
    try:
        other = solve_again(second, settings, deadline).found or found
    except InputError:  # The second problem's costs can be too large to sum where the first one's were not.
        return found
    return min(found, other, key=lambda each: each.rank(problem))
