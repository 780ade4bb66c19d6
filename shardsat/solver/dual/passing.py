"""Solving a core by message passing: on its fold, on all of it, and at last from coarse to fine."""

import math
from functools import cached_property

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.dual.buckets import Buckets
from shardsat.solver.dual.coarse_to_fine import CoarseCore
from shardsat.solver.dual.core import Core
from shardsat.solver.dual.folding import Fold
from shardsat.solver.dual.rounding import Rounder
from shardsat.solver.settings import Tolerance

_SWEEPS_PER_ROUNDING = 4
_MAX_SWEEPS = 400
_FOLDS_FROM_THE_ENDS = 2
_PATIENCE, _PATIENCE_WITH_A_FOLD = 200, 5
_BEAM = 8
# A solution this far above the bound is rounded again, with a beam this many times as wide.
_WORTH_WIDENING, _WIDENING = 1e-4, 4
_LEANING = 0.1


class Passing:
    """Messages stay from one call to the next, so a small change of costs needs few sweeps."""

    fold: Fold

    def __init__(self, core: Core, deadline: Deadline, without: frozenset[str]) -> None:
        self.core = core
        self._deadline = deadline
        self._without = without
        self._rounder = Rounder(core, 1 if "beam" in without else _BEAM)

    @cached_property
    def _buckets(self) -> Buckets:
        return Buckets(self.core.edges(), self._deadline)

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

        def round_messages(widening: int = 1) -> None:
            deadline.check()
            keep(self._rounder.round(preferred, stickiness, widening))

        can_fold = self.fold.is_worthwhile and "folding" not in self._without
        bound, is_folding = -math.inf, can_fold
        for sweeps in range(1, math.ceil(min(_MAX_SWEEPS, allowed.work / core.cells)) + 1):
            if is_folding:
                self.fold.start_messages(sweeps <= _FOLDS_FROM_THE_ENDS, deadline)
            deadline.check()
            earlier, bound = bound, core.sweep()
            if bound == math.inf:
                return bound, best
            tolerance = allowed.at(bound + constant)
            # A bound that would need that many sweeps to meet the solution, or to gain 0.1%, has stalled.
            distance = min(best_cost - bound, (bound + constant) / 1000)
            patience = _PATIENCE_WITH_A_FOLD if can_fold else _PATIENCE
            stalled = bound - earlier < max(tolerance / 20, distance / patience)
            if best_cost - bound > tolerance and (stalled or is_folding or sweeps % _SWEEPS_PER_ROUNDING == 1):
                round_messages()
            if best_cost - bound <= tolerance or (stalled and not is_folding):
                break
            if is_folding and sweeps > _FOLDS_FROM_THE_ENDS and bound - earlier < (best_cost - bound) / patience:
                is_folding = False
                if cells:
                    break
        if best_cost - bound > max(tolerance, _WORTH_WIDENING * (bound + constant)) and "beam" not in self._without:
            round_messages(_WIDENING)
        if tolerance < best_cost - bound < math.inf and not (cells and can_fold):
            deadline.check()
            keep(self._rounder.round_near(best, _LEANING * min(best_cost - bound, (bound + constant) / 500)))
        if best_cost - bound > tolerance and cells:
            coarse = CoarseCore(core, best, gap=min(best_cost - bound, (bound + constant) / 100))
            for raised, solution in coarse.refinements(self._buckets, cells, stickiness, deadline):
                bound = max(bound, raised)
                keep(solution)
                if bound >= best_cost - tolerance:
                    break
        return bound, best
