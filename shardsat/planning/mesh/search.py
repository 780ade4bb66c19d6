"""The search on one mesh. Where its tables are large, smaller ones come first; where they would not fit, only those."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import Notice
from shardsat.cost.symmetry import Symmetry
from shardsat.encodings.table import TableEncoding, TooLarge, rough_cells
from shardsat.planning.mesh.domains import within_orbits
from shardsat.planning.mesh.joining import plan_joined
from shardsat.planning.mesh.solving import Found, Hints, Solved, best_of, search_table, solve_table
from shardsat.solver.search import search
from shardsat.solver.settings import Progress, Settings, within_gap
from shardsat.space.overlap import WINDOWED_SHARE
from shardsat.space.paths import TimedPath
from shardsat.space.problem import Problem
from shardsat.step.program import Pass

# With fewer cells than this, the whole tables are about as quick.
_MANY_CELLS = 1_000_000
_MANY_AXES = 4
_NOTHING = Solved(None)
_FEW_CELLS = 100_000


def solve_mesh(
    problem: Problem, settings: Settings, deadline: Deadline, known: Solved = _NOTHING, hints: Hints = ()
) -> Solved:
    """The one way into the search over all layouts, for any objective. It starts from what is `known` already.

    A pipeline's step is the longest of its paths. The search sees some of them, and each plan adds its longest ones.
    """
    is_by_paths = len(problem.ranks) > 1 and problem.objective == "time"
    paths = dict.fromkeys(_first_paths(problem, known.found) if is_by_paths else ())
    while True:
        mesh_search = _MeshSearch(replace(problem, paths=tuple(paths)) if paths else problem, settings, deadline, known)
        with contextlib.suppress(OutOfTime):
            mesh_search.run(hints)
        known, latest = mesh_search.best, mesh_search.latest
        longest = _long_paths(latest) if is_by_paths and latest else []
        if not longest or longest[0] in paths or mesh_search.is_met() or not deadline.remaining:
            return known
        paths.update(dict.fromkeys(longest))


def solve_again(problem: Problem, settings: Settings, deadline: Deadline) -> Solved:
    """A further search on a mesh, of whose size the user has been told already."""
    with warnings.catch_warnings(action="ignore", category=Notice):
        return solve_mesh(problem, settings, deadline)


def _first_paths(problem: Problem, known: Found | None) -> Iterator[TimedPath]:
    """Those of a plan, and for each rank one that takes all of its work."""
    yield from _long_paths(known) if known else ()
    for path in problem.pipeline.own_work:
        yield known.price.timed(path) if known else TimedPath.of(path, problem.pipeline, {})


def _long_paths(found: Found) -> list[TimedPath]:
    """The critical one comes first."""
    critical, *others = found.price.simulated().long_paths()
    others.sort(key=lambda each: -each.length(found.price.times))
    return [found.price.timed(each) for each in (critical, *others[: len(found.price.ranks)])]


def has_small_tables(problem: Problem) -> bool:
    return rough_cells(problem) <= _FEW_CELLS


def early_start(problem: Problem, settings: Settings, deadline: Deadline) -> Solved:
    """On many axes even the baselines take seconds. This is quicker, and its plan is usually better."""
    if len(problem.mesh.splitting_axes) < _MANY_AXES or settings.without or rough_cells(problem) <= _MANY_CELLS:
        return Solved(None)
    return Solved(plan_joined(problem, 2, settings, deadline, solve_again), even_compute(problem))


def even_compute(problem: Problem) -> int:
    """A bound on the objective: every op that must run is split over all devices, and nothing moves.

    A pass of small kernels still waits for the host to launch them.
    """
    program, compute, launches = problem.schedule.program, Counter[Pass](), Counter[Pass]()
    for node, phase, _ in (step for step in program.steps if step.node.outputs[0] not in program.optional):
        compute[phase] += problem.costs.even_time(node.signature, problem.mesh.devices)
        launches[phase] += node.signature.launches * (phase != "update")
    total = sum(
        max(time, int(time * (1 - WINDOWED_SHARE)) + launches[phase] * problem.launch_time) * program.repeats(phase)
        for phase, time in compute.items()
    )
    return total * problem.weights[0] // len(problem.ranks)


class _MeshSearch:
    def __init__(self, problem: Problem, settings: Settings, deadline: Deadline, known: Solved) -> None:
        self._problem = problem
        self._settings = settings
        self.best = known
        self.latest: Found | None = None
        """What the search found last, be it better or not."""
        self._cost: int | None = None
        """The least that has been seen, also by a search that is still running."""
        self._deadline = deadline.until(self.is_met) if known.bound else deadline

    def run(self, hints: Hints) -> None:
        problem = self._problem
        self._keep(self.best)
        self._deadline.check()
        pinned = {axis for each in problem.fixed.values() for axis in (*each.layout.split_axes, *each.layout.partial)}
        symmetry = Symmetry(())
        if not self._settings.without and rough_cells(problem) > _MANY_CELLS:
            self._deadline, symmetry = self._deadline.until(self.is_met), Symmetry.of(problem.costs, pinned)
            self._through_orbits(symmetry, rounds=0)
        try:
            self._deadline.check()
            encoding = TableEncoding(problem, self._deadline)
        except TooLarge as refusal:
            message = f"{refusal}, so only a part of the space is searched. The bound holds for all of it."
            warnings.warn(f"{message} For a closer one, merge some axes of the mesh.", Notice, stacklevel=2)
            self._keep(Solved(None, even_compute(problem)))
            for count in range(2 if self.best.found is None else 3, _MANY_AXES):
                self._keep(Solved(plan_joined(problem, count, self._settings, self._deadline, solve_again)))
            self._through_orbits(symmetry, rounds=2)
        else:
            settings = self._settings._replace(report=self._report)
            self._keep(search_table(problem, encoding, settings, self._deadline, self.best.found, hints))

    def _through_orbits(self, symmetry: Symmetry, rounds: int) -> None:
        """The network of orbits gives a bound. The plan is then looked for in the orbits that its solution used."""
        if symmetry.order == 1:
            return
        problem = self._problem
        settings = self._settings._replace(gap=self._settings.gap / 2, rounds=rounds, report=None)
        try:
            encoding = TableEncoding(problem, self._deadline, symmetry=symmetry)
        except TooLarge:
            return
        outcome = search(encoding.network, settings, self._deadline)
        self._keep(Solved(None, outcome.bound, outcome.infeasible))
        if outcome.solution is not None:
            narrowing = within_orbits(problem, encoding.layouts(outcome.solution), symmetry)
            settings = settings._replace(report=lambda now: self._report(Progress(now.cost, 0)))
            self._keep(Solved(solve_table(problem, settings, self._deadline, narrowing).found))

    def _keep(self, new: Solved) -> None:
        self.latest = new.found or self.latest
        found = best_of(self._problem, new.found, self.best.found)
        self.best = Solved(found, max(self.best.bound, new.bound), new.infeasible or self.best.infeasible)
        self._report(Progress(found.price.weighed(self._problem) if found else None, 0))

    def _report(self, now: Progress) -> None:
        """By some paths alone, a plan may seem to cost less than it does."""
        cost = self.best.found and self.best.found.price.time if self._problem.paths else now.cost
        self._cost = min((each for each in (self._cost, cost) if each is not None), default=None)
        if self._settings.report:
            self._settings.report(Progress(self._cost, max(now.bound, self.best.bound)))

    def is_met(self) -> bool:
        if self.best.infeasible or self.best.bound >= self._settings.cutoff:
            return True
        return self._cost is not None and self.best.bound >= within_gap(self._cost, self._settings.gap)
