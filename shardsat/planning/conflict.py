"""Why a problem has no plan."""

from collections import Counter
from dataclasses import replace

from shardsat.deadline import Deadline
from shardsat.planning.result import Reason, TensorBytes
from shardsat.planning.solving import solve_table
from shardsat.solver.settings import Settings
from shardsat.space.pins import Pin
from shardsat.space.problem import Problem

_LARGEST_TENSORS = 5


def explain_infeasible(problem: Problem, settings: Settings, deadline: Deadline) -> Reason:
    """The conflict is always a proved one. Where time runs out, it may name more than it needs to."""
    settings = settings._replace(rounds=2, report=None)
    leanest = solve_table(replace(problem, objective="memory", memory_limit=None), settings._replace(gap=0), deadline)
    if leanest.infeasible:
        problem = replace(problem, memory_limit=None)
    conflict = [str(pin) for pin in _needed_pins(problem, settings, deadline)]
    if problem.memory_limit is not None:
        conflict.append(f"memory={problem.memory_limit}")
    if leanest.found is None:
        return Reason(conflict)
    sizes: Counter[str] = Counter()
    for name, _, size in leanest.found.price.at_peak:
        sizes[name] += size
    largest = [TensorBytes(name, size) for name, size in sizes.most_common(_LARGEST_TENSORS)]
    return Reason(conflict, leanest.found.price.peak, largest)


def _needed_pins(problem: Problem, settings: Settings, deadline: Deadline) -> list[Pin]:
    """Drop pins, in ever smaller batches, for as long as the rest is still proved infeasible."""
    pins = list(dict.fromkeys(fixed.pin for fixed in problem.fixed.values()))
    batch = len(pins)
    while batch:
        for dropped in [pins[start : start + batch] for start in range(0, len(pins), batch)]:
            rest = [pin for pin in pins if pin not in dropped]
            fixed = {port: fixed for port, fixed in problem.fixed.items() if fixed.pin in rest}
            if (
                deadline.remaining
                and solve_table(replace(problem, fixed=fixed), settings._replace(gap=1), deadline).infeasible
            ):
                pins = rest
        batch //= 2
    return pins
