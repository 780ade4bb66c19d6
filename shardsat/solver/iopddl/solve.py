"""`solve`: a problem in the format of the IOPDDL contest, by the same search as a plan's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.files import FilePath
from shardsat.base.jit import Ints
from shardsat.solver.iopddl.reader import ContestProblem, read_problem
from shardsat.solver.iopddl.weighing import Weighed, Weigher
from shardsat.solver.network import Network
from shardsat.solver.search import search
from shardsat.solver.settings import (
    Progress,
    Settings,
    checked_gap,
    checked_seconds,
    checked_seed,
    checked_steps,
    checked_threads,
)

# With no solution by this share of the time limit, the search starts to pay forbidden costs.
_PATIENCE = 0.7


@dataclass(frozen=True)
class Solution:
    """Costs are the contest's own, exactly. `solution` has the index of a strategy for each node."""

    status: Literal["optimal", "feasible", "infeasible", "unknown"]
    cost: int | None = None
    lower_bound: int | None = None
    solution: list[int] | None = None
    peak_usage: int | None = None
    """None without a limit. If the problem is infeasible, the least that any solution would need."""
    reason: str | None = None
    seconds: float = 0.0
    interrupted: bool = False

    @property
    def gap(self) -> float | None:
        if self.cost is None or self.lower_bound is None:
            return None
        return (self.cost - self.lower_bound) / max(1, abs(self.cost))

    def to_json(self) -> dict[str, Any]:
        keys = ("status", "cost", "lower_bound", "gap", "peak_usage", "reason", "seconds", "solution")
        return {key: getattr(self, key) for key in keys}


def solve(
    problem: FilePath,
    *,
    time_limit: float | None = 60.0,
    gap: float = 0.0,
    threads: int | None = None,
    seed: int = 0,
    without: Sequence[str] = (),
    progress: Callable[[int | None, int], None] | None = None,
) -> Solution:
    """Solve the contest problem in the file `problem`, plain or gzipped. The time limit includes reading it.

    `progress` is called with the cost and the bound whenever one improves. Bad input raises InputError.
    Infeasibility and running out of time are statuses, and Ctrl-C ends the search as the time limit does.
    """
    deadline = Deadline(checked_seconds(time_limit))
    settings = Settings(
        checked_gap(gap), checked_threads(threads), checked_seed(seed), without=frozenset(checked_steps(without))
    )
    with deadline.ending_on_interrupt():
        try:
            result = _solve(read_problem(problem, deadline), settings, deadline, progress)
        except OutOfTime:
            result = Solution("unknown", reason="time ran out while the file was read. Raise --time-limit.")
    return replace(result, seconds=deadline.elapsed, interrupted=deadline.interrupted)


def _solve(
    contest: ContestProblem, settings: Settings, deadline: Deadline, progress: Callable[[int | None, int], None] | None
) -> Solution:
    problem = contest.network
    best = contest.truthful(_leanest(problem))
    if problem.limit is not None and (peak := _peak(problem, best)) > problem.limit:
        reason = f"even with every node at its least usage the peak is over usage_limit, {problem.limit}."
        return Solution("infeasible", peak_usage=peak, reason=reason)
    weigher, found = Weigher(problem), False

    def attempt(weighed: Weighed, until: Deadline) -> int:
        """Returns a bound."""
        nonlocal best

        def report(now: Progress) -> None:
            nonlocal found
            found = found or now.cost is not None
            if progress:
                progress(None if now.cost is None else weighed.true_bound(now.cost), weighed.true_bound(now.bound))

        outcome = search(weighed.network, settings._replace(report=report), until, best)
        if outcome.solution is not None:
            best = min(contest.truthful(outcome.solution), best, key=lambda each: _cost(problem, each))
        return weighed.true_bound(weigher.huge if outcome.infeasible else outcome.bound)

    patient = deadline.until(lambda: not found and deadline.elapsed > _PATIENCE * deadline.seconds)
    bound = attempt(weigher.forbidding(), patient)
    if _cost(problem, best) > weigher.least_huge_total and deadline.remaining > 0:
        bound = max(bound, attempt(weigher.paying(), deadline))
    cost = _cost(problem, best)
    peak_usage = None if problem.limit is None else _peak(problem, best)
    own = best[: len(best) - len(contest.joints)].tolist()
    return Solution("optimal" if bound == cost else "feasible", cost, bound, own, peak_usage)


def _leanest(problem: Network) -> Ints:
    """Each node has one usage, so this solution fits if any does."""
    leanest = np.array([table.argmin() for table in problem.tables], dtype=np.int64)
    solution = np.zeros(len(problem.sizes), dtype=np.int64)
    solution[problem.usages.first] = leanest[problem.usages.table]
    return solution


def _peak(problem: Network, solution: Ints) -> int:
    return int(problem.profile(problem.values(problem.usages, solution)).max())


def _cost(problem: Network, solution: Ints) -> int:
    """In Python's integers, since totals can pass 64 bits."""
    total: int = sum(problem.values(problem.costs, solution).tolist())
    return total
