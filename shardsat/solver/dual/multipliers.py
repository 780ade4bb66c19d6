"""The Lagrangian dual: moving the multipliers until the relaxation's bound is as high as it gets.

A multiplier turns a load into a cost. For the memory limit that is a price on each byte. For a maximum in the objective
the multipliers are weights: if they sum to 1, the weighted sum of the loads is never above the highest.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.solver.dual.elimination import Restriction
from shardsat.solver.dual.master_lp import Combination, allowance, solve_master
from shardsat.solver.dual.relaxation import ROUNDOFF, Relaxation
from shardsat.solver.dual.rows import Rows
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.settings import Tolerance

_MAX_STEPS = 40
_PENALTY_GROWTH = 4
_POOREST_START = 16
# About a second. A proof or a leaner tie is worth no more once the gap is met.
_POLISH_WORK = 1e9
# Among ties, a byte that is held at the peak counts as this many more.
_WEIGHT_OF_PEAK = 8.0
# What each exact elimination of a coarse copy may take.
_COARSE_CELLS = 200_000_000
# While the multipliers are still far off, a relaxation is solved to this share of its value.
_ROUGH = 0.01
# The search's gap is shared out: this much of it may be lost in the multipliers, and as much again in each relaxation.
_SHARE_OF_GAP = 0.05


class DualPoint(NamedTuple):
    """The best multipliers found under some restrictions, the bound that they prove, and the master LP's solution."""

    bound: float
    multipliers: Floats
    combination: Combination


class LagrangianDual:
    def __init__(self, incumbent: Incumbent, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._deadline = deadline
        self._network = network = incumbent.network
        without = incumbent.settings.without
        self.relaxation = Relaxation(network, deadline, without)
        self.rows = Rows(network)
        self._most_cells = 0 if "wildcards" in without else _COARSE_CELLS
        self.cells = 0
        """What each exact elimination may take. There are none until `tighten`."""
        self._penalty = 1.0
        self._scale = 1.0
        """About the size of the optimum."""

    def start(self) -> DualPoint:
        """Solve with memory free, and all of each other maximum's weight on its first point.

        If the solution bears those guesses out, go on to a proof, and to the leanest of those that tie.
        """
        incumbent, network = self._incumbent, self._network
        for peak in network.peaks:
            if peak != network.memory:
                self.rows.add(peak, np.array([peak.points.start]))
        multipliers = np.ones(len(self.rows))
        by_term = self.rows.term_multipliers(multipliers)
        bound, solution = self.relaxation.solve(by_term, (), incumbent.preferred, Tolerance(0.25, _ROUGH))
        if bound < math.inf and (first := incumbent.offer(solution)):
            incumbent.raise_bound(bound)
            self._rescale(max(1, first.objective), first.peak)
            as_guessed = first.objective == first.cost + sum(int(first.profile[row.points[0]]) for row in self.rows)
            any_will_do = incumbent.settings.gap == 1
            if incumbent.fits(first) and as_guessed and not (network.memory.in_objective or any_will_do):
                bound = max(bound, self._solve_exactly(first, by_term))
        incumbent.raise_bound(bound)
        return DualPoint(bound, multipliers, [])

    def _rescale(self, objective: float, peak: int) -> None:
        if objective >= self._scale:
            self._scale = objective
            self._penalty = objective / max(1, self._network.limit or peak) / _PENALTY_GROWTH

    def tighten(self) -> None:
        """From now on, where message passing leaves a gap, close it from coarse to fine."""
        self.cells = self._most_cells

    def _solve_exactly(self, first: Candidate, by_term: Floats) -> float:
        incumbent = self._incumbent
        work, solution = _POLISH_WORK if incumbent.done else math.inf, first.solution
        # The first pass aims at a proof, which is often cheap. The second is dear, and stops at the gap.
        for share, cells in ((0.0, 0), (incumbent.settings.gap / 2, self._most_cells)):
            bound, solution = self.relaxation.solve(by_term, (), solution, Tolerance(0.25, share, work), cells)
            incumbent.offer(solution)
            incumbent.raise_bound(bound)
            if incumbent.done:
                break
        network = self._network
        fullest = network.memory.point_of(first.profile)
        weights = 1 + _WEIGHT_OF_PEAK * ((network.starts <= fullest) & (fullest < network.ends))
        # All of these multipliers together are worth less than one unit of cost.
        tie_breaking = by_term + 0.5 * weights / max(1.0, float(weights @ first.usages))
        _, leanest = self.relaxation.solve(tie_breaking, (), solution, Tolerance(1e-6, work=_POLISH_WORK / 4))
        incumbent.offer(leanest)
        return bound

    def maximise(self, restrictions: tuple[Restriction, ...], best: DualPoint) -> DualPoint:
        """From multipliers whose bound is known to hold under these restrictions."""
        incumbent = self._incumbent
        if incumbent.best:  # With memory free, the optimum can be next to nothing, as it is in bytes sent.
            self._rescale(incumbent.to_beat / _POOREST_START, incumbent.best.peak)
        if self.relaxation.shortlist:
            for seen in incumbent.seen:
                self.relaxation.shortlist.add(seen.solution[self.relaxation.ids])
            best = self._follow_estimates(restrictions, best)
        return self._climb(restrictions, best, is_estimate=False)

    def _follow_estimates(self, restrictions: tuple[Restriction, ...], best: DualPoint) -> DualPoint:
        """Take the steps on the shortlist, and relax the whole network only where they end, until the two agree."""
        tolerance = self._tolerance_of(is_estimate=False)
        for _ in range(_MAX_STEPS):
            estimate, multipliers, _ = self._climb(restrictions, best, is_estimate=True)
            if best.bound >= min(self._incumbent.good_enough, estimate - 2 * tolerance):
                break
            found, candidate = self.evaluate(multipliers, restrictions, Tolerance(tolerance), self.cells)
            if found > best.bound:
                best = DualPoint(found, multipliers, [])
                self._prove(restrictions, found)
            if candidate is None or self._priced(candidate, multipliers) >= estimate - tolerance:
                break
        return best

    def _prove(self, restrictions: tuple[Restriction, ...], bound: float) -> None:
        if not restrictions:
            self._scale = max(self._scale, bound)
            self._incumbent.raise_bound(bound)

    def _priced(self, candidate: Candidate, multipliers: Floats) -> float:
        """No bound at these multipliers is above it."""
        excesses = [row.load(candidate.profile) - allowance(row.peak) for row in self.rows]
        return candidate.cost + float(multipliers @ excesses)

    def _climb(self, restrictions: tuple[Restriction, ...], best: DualPoint, is_estimate: bool) -> DualPoint:
        """Kelley's cutting planes. If `is_estimate` they are the shortlist's, and what they reach is no bound."""
        incumbent = self._incumbent
        bound, best_multipliers = best.bound, best.multipliers
        damped, rough, allowed = bool(restrictions), True, self._tolerance_of(is_estimate)
        for _ in range(_MAX_STEPS):
            known = [seen for seen in incumbent.seen if _obeys(seen, restrictions)]
            master = solve_master(self._network, self.rows, known, self._penalty, self._scale, self._deadline)
            multipliers, capped = master.multipliers, master.overflows
            best_multipliers = _padded(best_multipliers, len(multipliers))
            if bound >= incumbent.good_enough or (master.value - bound <= 2 * allowed and not capped):
                break
            if capped:
                self._penalty *= _PENALTY_GROWTH
            if damped or not known:  # Cutting planes overshoot in several dimensions.
                multipliers = (multipliers + best_multipliers) / 2 if known else best_multipliers
            rough = rough and (capped or master.value - bound > _ROUGH * master.value)
            tolerance = Tolerance(allowed, _ROUGH / 10 if rough else 0)
            cells = 0 if rough else self.cells
            found, candidate = self.evaluate(multipliers, restrictions, tolerance, cells, is_estimate)
            if found > bound:
                bound, best_multipliers = found, multipliers
                if not is_estimate:
                    self._prove(restrictions, bound)
            is_new = candidate is not None and candidate not in known
            if not (is_new or damped or capped):
                if not rough:
                    break
                rough = False
            damped = is_new and len(self.rows) > 1 and not capped
        return DualPoint(bound, best_multipliers, master.combination)

    @property
    def tolerance(self) -> float:
        incumbent = self._incumbent
        size = incumbent.to_beat if incumbent.best else self._scale
        return max(0.25, _SHARE_OF_GAP * max(min(incumbent.settings.gap, 0.01), 1e-5) * size)

    def _tolerance_of(self, is_estimate: bool) -> float:
        return self.tolerance * (2 if self.relaxation.shortlist and not is_estimate else 1)

    def evaluate(
        self,
        multipliers: Floats,
        restrictions: tuple[Restriction, ...],
        tolerance: Tolerance,
        cells: int,
        is_estimate: bool = False,
    ) -> tuple[float, Candidate | None]:
        """The bound at these multipliers, and the solution that the relaxation suggests."""
        incumbent, multipliers = self._incumbent, self._with_valid_weights(multipliers)
        # A load with no multiplier gets a token one, or it would be wasted. The bound gives that back in full.
        token = self.tolerance / 2 if incumbent.settings.gap else 0.25
        by_term = self.rows.term_multipliers(multipliers) + token / max(1.0, self._most_usage())
        solve = self.relaxation.estimate if is_estimate else partial(self.relaxation.solve, cells=cells)
        bound, solution = solve(by_term, restrictions, incumbent.preferred, tolerance)
        if bound == math.inf:
            return bound, None
        rebate = token + sum(each * allowance(row.peak) for each, row in zip(multipliers, self.rows, strict=False))
        error = ROUNDOFF * (2 * len(multipliers) + 64) * (abs(bound) + rebate)
        return bound - rebate - error, incumbent.offer(solution)

    def _with_valid_weights(self, multipliers: Floats) -> Floats:
        """The master LP's duals can sum to a little over 1 in a maximum."""
        valid = multipliers.copy()
        for peak in self._network.peaks:
            if peak.in_objective:
                own = [at for at in range(len(valid)) if self.rows[at].peak == peak]
                valid[own] /= max(1.0, valid[own].sum())
        return valid

    def _most_usage(self) -> float:
        """In no solution that matters do the usage terms add up to more."""
        network = self._network
        most = network.largest[network.usages.table]
        for peak in network.peaks:
            inside = (network.starts < peak.points.stop) & (network.ends > peak.points.start)
            most[inside] = np.minimum(most[inside], self._incumbent.to_beat if peak.in_objective else allowance(peak))
        return float(most.sum(dtype=np.float64))


def _padded(multipliers: Floats, rows: int) -> Floats:
    return np.pad(multipliers, (0, rows - len(multipliers)))


def _obeys(candidate: Candidate, restrictions: tuple[Restriction, ...]) -> bool:
    return all(least <= candidate.usages[term] <= most for term, least, most in restrictions)
