"""Solving a core by message passing: on its fold, on all of it, and at last from coarse to fine."""

import math

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.dual.coarse_to_fine import CoarseCore
from shardsat.solver.dual.core import Core
from shardsat.solver.dual.folding import Fold
from shardsat.solver.dual.rounding import Rounder
from shardsat.solver.settings import Tolerance

_SWEEPS_PER_ROUNDING = 4
_MAX_SWEEPS = 400
_MAX_FOLDS = 12
# The fold is swept again while that closes this share of the gap.
_GAIN_OF_A_FOLD = 0.1
_BEAM = 8
_LEANING = 0.1


class Passing:
    """Messages stay from one call to the next, so a small change of costs needs few sweeps."""

    fold: Fold

    def __init__(self, core: Core, deadline: Deadline, without: frozenset[str]) -> None:
        self.core = core
        self._deadline = deadline
        self._without = without
        self._rounder = Rounder(core, 1 if "beam" in without else _BEAM)

    def refold(self) -> None:
        """Whenever the core follows new tables."""
        self.fold = Fold(self.core)

    def solve(self, preferred: Ints, constant: float, allowed: Tolerance, cells: int = 0) -> tuple[float, Ints]:
        """A bound on the core's costs, to which the network adds `constant`, and the choices by position."""
        core, deadline = self.core, self._deadline
        core.load_own_costs()
        best, best_cost = preferred, core.cost(preferred)
        stickiness = allowed.absolute / 10 / len(preferred)

        def keep(solution: Ints) -> None:
            nonlocal best, best_cost
            if (cost := core.cost(solution)) < best_cost:
                best, best_cost = solution, cost

        folds = _MAX_FOLDS if self.fold.is_worthwhile and "folding" not in self._without else 0
        bound = -math.inf
        for sweeps in range(1, math.ceil(min(_MAX_SWEEPS, allowed.work / core.cells)) + 1):
            if is_folded := sweeps <= folds:
                self.fold.start_messages(deadline)
            deadline.check()
            earlier, bound = bound, core.sweep()
            if bound == math.inf:
                return bound, best
            tolerance = allowed.at(bound + constant)
            # A bound that would need hundreds of sweeps to meet the solution, or to gain 0.1%, has stalled.
            distance = min(best_cost - bound, (bound + constant) / 1000)
            stalled = not is_folded and bound - earlier < max(tolerance / 20, distance / 200)
            if best_cost - bound > tolerance and (stalled or is_folded or sweeps % _SWEEPS_PER_ROUNDING == 1):
                deadline.check()
                keep(self._rounder.round(preferred, stickiness))
            if best_cost - bound <= tolerance or stalled:
                break
            if bound - earlier < _GAIN_OF_A_FOLD * distance:
                folds = 0
        if tolerance < best_cost - bound < math.inf:
            deadline.check()
            keep(self._rounder.round_near(best, _LEANING * min(best_cost - bound, (bound + constant) / 500)))
        if best_cost - bound > tolerance and cells:
            coarse = CoarseCore(core, best, gap=min(best_cost - bound, (bound + constant) / 100))
            for raised, solution in coarse.refinements(cells, stickiness, deadline):
                bound = max(bound, raised)
                keep(solution)
                if bound >= best_cost - tolerance:
                    break
        return bound, best
