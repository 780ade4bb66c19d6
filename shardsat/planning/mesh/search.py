"""The search on one mesh. Where its tables are large, smaller ones come first; where they would not fit, only those."""

import contextlib
import warnings

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import Notice
from shardsat.cost.model import Work
from shardsat.cost.symmetry import Symmetry
from shardsat.encodings.table import TableEncoding, TooLarge, rough_cells
from shardsat.planning.mesh.domains import within_orbits
from shardsat.planning.mesh.joining import plan_joined
from shardsat.planning.mesh.solving import Hints, Solved, best_of, search_table, solve_table
from shardsat.solver.search import search
from shardsat.solver.settings import Progress, Settings, within_gap
from shardsat.space.problem import Problem

# With fewer cells than this, the whole tables are about as quick.
_MANY_CELLS = 1_000_000
_MANY_AXES = 4
_FEW_PORTS, _FEW_CELLS = 20_000, 100_000


def solve_mesh(problem: Problem, settings: Settings, deadline: Deadline, known: Solved, hints: Hints = ()) -> Solved:
    """From a plan and a bound that are `known` already."""
    mesh_search = _MeshSearch(problem, settings, deadline, known)
    with contextlib.suppress(OutOfTime):
        mesh_search.run(hints)
    return mesh_search.best


def is_quick(problem: Problem) -> bool:
    """Whether its tables and its first relaxation take about a second at most."""
    return len(problem.schedule.ports) <= _FEW_PORTS and rough_cells(problem) <= _FEW_CELLS


def early_start(problem: Problem, settings: Settings, deadline: Deadline) -> Solved:
    """On many axes even the baselines take seconds. This is quicker, and its plan is usually better."""
    if len(problem.mesh.splitting_axes) < _MANY_AXES or settings.without or rough_cells(problem) <= _MANY_CELLS:
        return Solved(None)
    return Solved(plan_joined(problem, 2, settings, deadline), even_compute(problem))


def even_compute(problem: Problem) -> int:
    """A bound on the objective: every op that must run is split over all devices, and nothing moves."""
    program, devices, total = problem.schedule.program, problem.mesh.devices, 0
    for node, phase, _ in program.steps:
        if node.outputs[0] not in program.optional:
            signature = node.signature
            tensors = zip(signature.operands + signature.results, signature.traffic, strict=True)
            work = Work(devices, sum(tensor.elements // devices * size for tensor, size in tensors))
            total += int(problem.costs.kernel_time(signature, work)) * program.repeats(phase)
    return total * problem.weights[0] // len(problem.ranks)


class _MeshSearch:
    def __init__(self, problem: Problem, settings: Settings, deadline: Deadline, known: Solved) -> None:
        self._problem = problem
        self._settings = settings
        self.best = known
        self._cost: int | None = None
        """The least that has been seen, also by a search that is still running."""
        self._deadline = deadline.until(self._is_met) if known.bound else deadline

    def run(self, hints: Hints) -> None:
        problem = self._problem
        self._keep(self.best)
        self._deadline.check()
        pinned = {axis for each in problem.fixed.values() for axis in (*each.layout.split_axes, *each.layout.partial)}
        symmetry = Symmetry(())
        if not self._settings.without and rough_cells(problem) > _MANY_CELLS:
            self._deadline, symmetry = self._deadline.until(self._is_met), Symmetry.of(problem.costs, pinned)
            self._through_orbits(symmetry, rounds=0)
        try:
            self._deadline.check()
            encoding = TableEncoding(problem, self._deadline)
        except TooLarge as refusal:
            message = f"{refusal}, so only a part of the space is searched. The bound holds for all of it."
            warnings.warn(f"{message} For a closer one, merge some axes of the mesh.", Notice, stacklevel=2)
            self._keep(Solved(None, even_compute(problem)))
            for count in range(2 if self.best.found is None else 3, _MANY_AXES):
                self._keep(Solved(plan_joined(problem, count, self._settings, self._deadline)))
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
            self._keep(Solved(solve_table(problem, settings, self._deadline, narrowing=narrowing).found))

    def _keep(self, new: Solved) -> None:
        found = best_of(self._problem, new.found, self.best.found)
        self.best = Solved(found, max(self.best.bound, new.bound), new.infeasible or self.best.infeasible)
        self._report(Progress(found.price.weighed(self._problem) if found else None, 0))

    def _report(self, now: Progress) -> None:
        self._cost = min((each for each in (self._cost, now.cost) if each is not None), default=None)
        if self._settings.report:
            self._settings.report(Progress(self._cost, max(now.bound, self.best.bound)))

    def _is_met(self) -> bool:
        if self.best.infeasible or self.best.bound >= self._settings.cutoff:
            return True
        return self._cost is not None and self.best.bound >= within_gap(self._cost, self._settings.gap)
