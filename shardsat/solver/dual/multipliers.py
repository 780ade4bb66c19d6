"""The Lagrangian dual: moving the multipliers until the relaxation's bound is as high as it gets.

A multiplier turns a load into a cost. For the memory limit that is a price on each byte. For a maximum in the objective
the multipliers are weights: if they sum to 1, the weighted sum of the loads is never above the highest.
"""

import math
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual.elimination import Restriction
from shardsat.solver.dual.master_lp import Combination, Master, allowance, solve_master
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
# The first relaxation is solved to this share of its value.
_ROUGH = 0.01
# The search's gap is shared out: this much of it may be lost in the multipliers, and as much again in each relaxation.
_SHARE_OF_GAP = 0.05
# That share is this many times as large for a network that needs a shortlist.
_DEAR = 2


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
        """Kelley's cutting planes, from multipliers whose bound is known to hold under these restrictions.

        With a shortlist, each step goes as far as that leads, so the whole network is relaxed only a few times.
        """
        incumbent, is_dear = self._incumbent, self.relaxation.shortlist is not None
        bound, best_multipliers = best.bound, best.multipliers
        allowed, damped = self.tolerance * (_DEAR if is_dear else 1), bool(restrictions) and not is_dear
        if incumbent.best:  # With memory free, the optimum can be next to nothing, as it is in bytes sent.
            self._rescale(incumbent.to_beat / _POOREST_START, incumbent.best.peak)
        for _ in range(_MAX_STEPS):
            master = self._master(restrictions)
            if bound >= incumbent.good_enough or master.is_met(bound + 2 * allowed):
                break
            if is_dear:
                multipliers, master = self._follow_shortlist(restrictions, master, best_multipliers)
            else:
                multipliers = self._step(master, best_multipliers, damped)
            foreseen, least = self._least_known(restrictions, multipliers)
            tolerance, preferred = Tolerance(allowed, expected=master.expected), least if is_dear else None
            found = self.evaluate(multipliers, restrictions, tolerance, self.cells, preferred)
            if found > bound:
                bound, best_multipliers = found, multipliers
                if not restrictions:
                    self._scale = max(self._scale, bound)
                    incumbent.raise_bound(bound)
            # Where the relaxation is loose, there is no end of new solutions that are as good as the known ones.
            is_cut = self._least_known(restrictions, multipliers)[0] < foreseen - allowed / 2
            if not (is_cut or damped or master.overflows):
                break
            damped = is_cut and len(self.rows) > 1 and not (master.overflows or is_dear)
        return DualPoint(bound, self._padded(best_multipliers), master.combination)

    def _follow_shortlist(
        self, restrictions: tuple[Restriction, ...], master: Master, best: Floats
    ) -> tuple[Floats, Master]:
        """The same steps, to where they end. They prove nothing, so each is judged by the least known solution."""
        self.relaxation.enlist(seen.solution for seen in self._incumbent.seen)
        damped = True
        for _ in range(_MAX_STEPS):
            multipliers = self._step(master, best, damped)
            foreseen, least = self._least_known(restrictions, multipliers)
            tolerance = Tolerance(self.tolerance, expected=master.expected + self._rebate(multipliers))
            self._incumbent.offer(self.relaxation.estimate(self._by_term(multipliers), restrictions, least, tolerance))
            found, earlier = (self._least_known(restrictions, each)[0] for each in (multipliers, best))
            best, is_cut = multipliers if found >= earlier else best, found < foreseen - self.tolerance / 2
            is_last = not (is_cut or damped or master.overflows)
            damped = is_cut and len(self.rows) > 1 and not master.overflows
            master = self._master(restrictions)
            if is_last or master.is_met(max(found, earlier) + self.tolerance):
                break
        return self._padded(best), master

    def _master(self, restrictions: tuple[Restriction, ...]) -> Master:
        known = [seen for seen in self._incumbent.seen if _obeys(seen, restrictions)]
        return solve_master(self._network, self.rows, known, self._penalty, self._scale, self._deadline)

    def _step(self, master: Master, best: Floats, damped: bool) -> Floats:
        """Cutting planes overshoot in several dimensions, so a damped step goes only half the way from the best."""
        if master.overflows:
            self._penalty *= _PENALTY_GROWTH
        if master.value == math.inf:
            return self._padded(best)
        return (master.multipliers + self._padded(best)) / 2 if damped else master.multipliers

    def _padded(self, multipliers: Floats) -> Floats:
        return np.pad(multipliers, (0, len(self.rows) - len(multipliers)))

    def _least_known(self, restrictions: tuple[Restriction, ...], multipliers: Floats) -> tuple[float, Ints]:
        """No bound at these multipliers is above this value, which is that of this solution."""
        known = [seen for seen in self._incumbent.seen if _obeys(seen, restrictions)]
        if not known:
            return math.inf, self._incumbent.preferred
        values = self.rows.loads(known)[:, : len(multipliers)] @ multipliers + [float(each.cost) for each in known]
        return float(values.min()) - self._rebate(multipliers), known[values.argmin()].solution

    def _rebate(self, multipliers: Floats) -> float:
        return sum(float(each) * allowance(row.peak) for each, row in zip(multipliers, self.rows, strict=False))

    @property
    def tolerance(self) -> float:
        incumbent = self._incumbent
        size = incumbent.to_beat if incumbent.best else self._scale
        return max(0.25, _SHARE_OF_GAP * max(min(incumbent.settings.gap, 0.01), 1e-5) * size)

    @property
    def _token(self) -> float:
        """A load with no multiplier gets a token one, or it would be wasted. The bound gives that back in full."""
        return self.tolerance / 2 if self._incumbent.settings.gap else 0.25

    def evaluate(
        self,
        multipliers: Floats,
        restrictions: tuple[Restriction, ...],
        tolerance: Tolerance,
        cells: int,
        preferred: Ints | None = None,
    ) -> float:
        """The bound at these multipliers. The solution that the relaxation suggests is offered."""
        incumbent, multipliers = self._incumbent, self._with_valid_weights(multipliers)
        rebate = self._token + self._rebate(multipliers)
        tolerance = tolerance._replace(expected=tolerance.expected + rebate)
        preferred = incumbent.preferred if preferred is None else preferred
        bound, solution = self.relaxation.solve(self._by_term(multipliers), restrictions, preferred, tolerance, cells)
        if bound == math.inf:
            return bound
        incumbent.offer(solution)
        return bound - rebate - ROUNDOFF * (2 * len(multipliers) + 64) * (abs(bound) + rebate)

    def _by_term(self, multipliers: Floats) -> Floats:
        return self.rows.term_multipliers(multipliers) + self._token / max(1.0, self._most_usage())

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


def _obeys(candidate: Candidate, restrictions: tuple[Restriction, ...]) -> bool:
    return all(least <= candidate.usages[term] <= most for term, least, most in restrictions)
