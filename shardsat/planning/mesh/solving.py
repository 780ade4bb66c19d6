"""Solving a problem by either encoding, from its best baseline, and breaking the ties that its objective leaves."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import Notice
from shardsat.base.jit import Ints
from shardsat.encodings.choices import Constraints
from shardsat.encodings.direct import DirectEncoding
from shardsat.encodings.table import Narrowing, TableEncoding
from shardsat.greedy.plans import Baselines
from shardsat.planning.mesh.readable import in_runs
from shardsat.sharding.layout import Layout
from shardsat.solver.cpsat import minimise
from shardsat.solver.incumbent import Outcome
from shardsat.solver.search import search
from shardsat.solver.settings import Settings
from shardsat.space.price import Price, price
from shardsat.space.problem import Problem

Hints = Iterable[Sequence[Layout] | Mapping[int, Layout]]
"""Plans, fitting or not, that show a search what memory and traffic are worth."""

_SMALL = 1500
_PRICE_OF_RUNS = 0.001

# Once time is up, baselines are tried for so many seconds more while none fits.
_FOR_A_FIRST_PLAN = 3


class Found(NamedTuple):
    layouts: list[Layout]
    price: Price

    def rank(self, problem: Problem) -> tuple[int, int, int]:
        """Lower is better: by the objective, then by time, then by memory."""
        return self.price.cost(problem.objective), self.price.time, self.price.peak

    def fits(self, problem: Problem) -> bool:
        return self.price.fits(problem)


class Solved(NamedTuple):
    found: Found | None
    bound: int = 0
    infeasible: bool = False


def best_of(problem: Problem, *plans: Found | None) -> Found | None:
    """The earlier one wins a tie."""
    return min(filter(None, plans), key=lambda each: each.rank(problem), default=None)


def best_baseline(problem: Problem, deadline: Deadline, rival: Found | None = None) -> Found | None:
    """Of those that fit, or the `rival` if it is better. Only the ones that could still win are priced."""
    best, baselines = rival, Baselines(problem, deadline)
    baselines.ceiling = rival.price.cost(problem.objective) if rival else math.inf

    overdue_at = math.inf

    def is_too_late() -> bool:
        nonlocal overdue_at
        overdue_at = min(overdue_at, deadline.elapsed if deadline.is_overdue else math.inf)
        if late := deadline.elapsed >= overdue_at + _FOR_A_FIRST_PLAN * (best is None):
            warnings.warn("time ran out before all the greedy baselines were tried.", Notice, stacklevel=2)
        return late

    for greedy in baselines.unaided(is_too_late):
        if greedy.least_cost <= baselines.ceiling:
            found = Found(greedy.layouts, price(problem, greedy.layouts))
            if found.fits(problem) and (best is None or found.rank(problem) < best.rank(problem)):
                best, baselines.ceiling = found, found.price.cost(problem.objective)
        if is_too_late():
            break
    return best


def solve_table(problem: Problem, settings: Settings, deadline: Deadline, narrowing: Narrowing) -> Solved:
    """In a part of the space. For all of it, `solve_mesh` is the way in."""
    try:
        encoding = TableEncoding(problem, deadline, narrowing=narrowing)
    except OutOfTime:
        return Solved(None)
    return search_table(problem, encoding, settings, deadline, None)


def search_table(
    problem: Problem,
    encoding: TableEncoding,
    settings: Settings,
    deadline: Deadline,
    start: Found | None,
    hints: Hints = (),
) -> Solved:
    chosen = encoding.choices(start.layouts) if start else None
    outcome = search_readably(problem, encoding, settings, deadline, chosen, map(encoding.choices, hints))
    return solved_by(problem, encoding, outcome)


def solved_by(problem: Problem, encoding: TableEncoding, outcome: Outcome) -> Solved:
    if outcome.solution is None:
        return Solved(None, outcome.bound, outcome.infeasible)
    layouts, variants = list(encoding.layouts(outcome.solution).values()), encoding.variants(outcome.solution)
    found = checked(problem, layouts, variants, outcome.objective)
    return Solved(found if found.fits(problem) else None, outcome.bound)  # The host's bytes were rounded down.


def search_readably(
    problem: Problem,
    encoding: TableEncoding,
    settings: Settings,
    deadline: Deadline,
    start: Ints | None = None,
    hints: Iterable[Ints] = (),
) -> Outcome:
    """A plan whose layers lie in runs may cost a little more, while it stays within the gap."""
    outcome = search(encoding.network, settings, deadline, start, hints)
    if outcome.solution is None or outcome.objective is None:
        return outcome
    room = 0 if outcome.bound == outcome.objective else int(outcome.bound * (1 + min(settings.gap, _PRICE_OF_RUNS)))
    solution, objective = in_runs(encoding, problem.schedule, outcome.solution, max(room, outcome.objective))
    return outcome._replace(solution=solution, objective=objective)


def has_direct_encoding(problem: Problem) -> bool:
    return len(problem.ranks) == 1 and not (problem.schedule.program.optional or problem.placed.kinds)


def is_small(problem: Problem) -> bool:
    """Whether one CP-SAT model can hold it."""
    return (
        has_direct_encoding(problem) and len(problem.schedule.names) << 2 * len(problem.mesh.splitting_axes) <= _SMALL
    )


def solve_direct(
    problem: Problem,
    settings: Settings,
    deadline: Deadline,
    start: Found | None = None,
    constraints: Constraints | None = None,
) -> Solved:
    try:
        encoding = DirectEncoding(problem, deadline)
        if constraints:
            encoding.constrain(constraints)
        if start:
            encoding.hint(start.layouts)
        values, bound = minimise(encoding.model, settings, deadline, report=settings.report)
    except OutOfTime:
        return Solved(None)
    if values is None:
        return Solved(None, infeasible=bound == math.inf)
    found = checked(problem, encoding.layouts(values), encoding.variants(values), encoding.objective(values))
    return Solved(found, max(0, int(bound)))


def checked(problem: Problem, layouts: list[Layout], variants: dict[int, str], claimed: int | None) -> Found:
    """No plan leaves here unless the separate pricing agrees with the solver."""
    priced = price(problem, layouts, variants)
    excess = priced.weighed(problem) - (claimed or 0)
    # A search for least memory that was cut short may claim more than its plan needs. Paths claim less than the step.
    agrees = excess <= 0 if problem.objective == "memory" else excess >= 0 if problem.paths else excess == 0
    if not agrees or priced.peak > (problem.memory_limit or math.inf):
        raise RuntimeError(
            f"the solver claims {claimed}, but its plan prices at {priced.weighed(problem)}, peak {priced.peak}"
        )
    return Found(layouts, priced)
