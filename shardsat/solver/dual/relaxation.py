"""The Lagrangian relaxation at given multipliers: a lower bound and a solution, by TRW-S on the core."""

import math

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.coarse_to_fine import CoarseCore
from shardsat.solver.dual.core import Core, sweep_magnitude
from shardsat.solver.dual.elimination import CONSTANT, Elimination, Restriction, TablePlan
from shardsat.solver.dual.folding import Fold
from shardsat.solver.dual.rounding import Rounder
from shardsat.solver.network import Network
from shardsat.solver.settings import Tolerance

ROUNDOFF = 2.0**-52
_SWEEPS_PER_ROUNDING = 4
_MAX_SWEEPS = 400
_BEAM = 8
_LEANING = 0.1


class Relaxation:
    """Messages stay from one call to the next, so a small change of multipliers needs few sweeps."""

    def __init__(self, network: Network, deadline: Deadline, without: frozenset[str] = frozenset()) -> None:
        self._without = without
        self._deadline = deadline
        self.elimination = Elimination(network)
        deadline.check()
        self.core = Core(self.elimination)
        self._rounder = Rounder(self.core, 1 if "beam" in without else _BEAM)
        self._order = np.array(self.elimination.order, dtype=np.int64).reshape(-1, 3)
        self._follow(np.zeros(len(network.starts), dtype=np.int64))

    def solve(
        self,
        multipliers: Floats,
        restrictions: tuple[Restriction, ...],
        preferred: Ints,
        tolerance: Tolerance,
        cells: int = 0,
    ) -> tuple[float, Ints]:
        """A valid bound on cost + multipliers x usage, and a solution. Ties go to `preferred`.

        Stops once the two are within `tolerance`, or the bound stalls. Then, given `cells` for each exact
        elimination, it goes on with a coarse copy of the core. An infinite bound proves infeasibility.
        """
        self._separate_classes(multipliers, restrictions)
        tables, core = self.tables, self.core
        tables.compute(multipliers, restrictions, self._deadline)
        core.load_own_costs()
        constant = float(tables.table(*CONSTANT)[0, 0])
        solution = np.append(preferred, 0)
        bound = constant
        if len(core.ids) and constant < math.inf:
            in_core, solution[core.ids] = self._solve_core(preferred[core.ids], constant, tolerance, cells)
            bound += in_core
        if bound == math.inf:
            return bound, preferred
        kernels.restore(tables.pool, tables.steps, self._order, solution, tables.scratch)
        return bound - self.rounding_error(bound), solution[:-1]

    def rounding_error(self, total: float) -> float:
        """More than floating point can have added to a bound of this size.

        Tables are sums of terms that are not negative, so their error is relative, as is that of the final sum.
        """
        roundings = self.tables.depth + len(self.core.links) + 4
        return ROUNDOFF * (roundings * abs(total) + sweep_magnitude(*self.core.arrays()[1:]))

    def _solve_core(self, preferred: Ints, constant: float, allowed: Tolerance, cells: int) -> tuple[float, Ints]:
        core = self.core
        best, best_cost = preferred, core.cost(preferred)
        stickiness = allowed.absolute / 10 / len(preferred)

        def keep(solution: Ints) -> None:
            nonlocal best, best_cost
            if (cost := core.cost(solution)) < best_cost:
                best, best_cost = solution, cost

        def round_messages() -> None:
            self._deadline.check()
            keep(self._rounder.round(preferred, stickiness))

        if "folding" not in self._without:
            self._fold.start_messages(allowed, self._deadline)
        bound = -math.inf
        for sweeps in range(1, math.ceil(min(_MAX_SWEEPS, allowed.work / core.cells)) + 1):
            self._deadline.check()
            earlier, bound = bound, core.sweep()
            if bound == math.inf:
                return bound, best
            tolerance = allowed.at(bound + constant)
            # A bound that would need hundreds of sweeps to meet the solution, or to gain 0.1%, has stalled.
            distance = min(best_cost - bound, (bound + constant) / 1000)
            stalled = bound - earlier < max(tolerance / 20, distance / 200)
            if best_cost - bound > tolerance and (stalled or sweeps % _SWEEPS_PER_ROUNDING == 1):
                round_messages()
            if best_cost - bound <= tolerance or stalled:
                break
        if tolerance < best_cost - bound < math.inf:
            self._deadline.check()
            keep(self._rounder.round_near(best, _LEANING * min(best_cost - bound, (bound + constant) / 500)))
        if best_cost - bound > tolerance and cells:
            coarse = CoarseCore(core, best, gap=min(best_cost - bound, (bound + constant) / 100))
            for raised, solution in coarse.refinements(cells, stickiness, self._deadline):
                bound = max(bound, raised)
                keep(solution)
                if bound >= best_cost - tolerance:
                    break
        return bound, best

    def _separate_classes(self, multipliers: Floats, restrictions: tuple[Restriction, ...]) -> None:
        """Keep the plan of the tables while the terms that it treats alike still are."""
        marks = multipliers.copy()
        for term, _, _ in restrictions:
            marks[term] = -1.0 - term
        if (marks != marks[self.tables.examples][self.tables.classes]).any():
            self._follow(np.unique(marks, return_inverse=True)[1])

    def _follow(self, classes: Ints) -> None:
        self._deadline.check()
        self.tables = TablePlan(self.elimination, classes)
        self.core.follow(self.tables)
        self._fold = Fold(self.core)
