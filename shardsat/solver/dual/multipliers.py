"""Moving the prices on memory until the relaxation's bound is as high as it gets.

A small LP mixes the solutions seen so far into the cheapest blend that fits, and its duals are the next prices.
With one row, that is a secant step.
"""

import math
from typing import NamedTuple

import numpy as np
from ortools.linear_solver import pywraplp

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.solver.dual.elimination import Ban
from shardsat.solver.dual.relaxation import ROUNDOFF, Relaxation
from shardsat.solver.dual.rows import Rows
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.settings import Tolerance

Blend = list[tuple[Candidate, float]]

_MAX_STEPS = 40
_CAP_GROWTH = 4
# About a second. A proof or a leaner tie is worth no more once the gap is met.
_POLISH_WORK = 1e9
FIRST_CELLS = 200_000_000
# While the prices are still far off, a relaxation is solved to this share of its value.
_ROUGH = 0.01
# The search's gap is shared out: this much of it may be lost in the prices, and as much again in each relaxation.
_SHARE_OF_GAP = 0.05


class Priced(NamedTuple):
    """The best prices found under some bans, the bound that they prove, and the cheapest blend that fits."""

    bound: float
    prices: Floats
    blend: Blend


class Pricer:
    def __init__(self, incumbent: Incumbent, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._deadline = deadline
        self._network = network = incumbent.network
        self.relaxation = Relaxation(network, deadline, incumbent.settings.without)
        self.rows = Rows(network)
        # For a min-max the prices sum to 1, and the bound is the priced load itself.
        self._allowance = 0 if network.minimise_peak else network.limit or 0
        self.cells = 0
        """What each exact elimination may take, once message passing alone has proved too little."""
        self._cap = 1.0
        self._scale = 1.0
        """About the size of the optimum."""

    def start(self) -> Priced:
        """Solve with memory free. If the solution fits, go on to a proof, and to the leanest of those that tie."""
        incumbent, free = self._incumbent, np.zeros(len(self._network.starts))
        bound, solution = self.relaxation.solve(free, (), incumbent.preferred, Tolerance(0.25, _ROUGH))
        if bound < math.inf and (first := incumbent.offer(solution)):
            incumbent.raise_bound(bound)
            self._scale = max(1, incumbent.objective(first))
            if not self._network.minimise_peak:
                self._cap = self._scale / max(1, self._allowance or first.peak) / _CAP_GROWTH
                if incumbent.fits(first):
                    bound = max(bound, self._solve_exactly(first))
        incumbent.raise_bound(bound)
        return Priced(bound, np.zeros(0), [])

    def _solve_exactly(self, first: Candidate) -> float:
        incumbent, free = self._incumbent, np.zeros(len(first.usages))
        work, solution = _POLISH_WORK if incumbent.done else math.inf, first.solution
        for cells in (0, FIRST_CELLS):
            # The first pass aims at a proof, which is often cheap. The second is dear, and stops at the gap.
            tolerance = Tolerance(0.25, incumbent.settings.gap / 2 if cells else 0, work)
            bound, solution = self.relaxation.solve(free, (), solution, tolerance, cells)
            incumbent.offer(solution)
            incumbent.raise_bound(bound)
            if incumbent.done:
                break
        # All of this price together is worth less than one unit of cost.
        tie_breaking = free + 0.5 / max(1, first.usages.sum())
        _, leanest = self.relaxation.solve(tie_breaking, (), solution, Tolerance(1e-6, work=_POLISH_WORK / 4))
        incumbent.offer(leanest)
        return bound

    def improve(self, bans: tuple[Ban, ...], best: Priced) -> Priced:
        """Climb from prices whose bound is known to hold under these bans."""
        incumbent = self._incumbent
        bound, best_prices = best.bound, best.prices
        blend: Blend = []
        damped, rough = bool(bans), True
        for _ in range(_MAX_STEPS):
            known = [seen for seen in incumbent.seen if _obeys(seen, bans)]
            value, prices, blend, capped = self._blend(known)
            best_prices = np.pad(best_prices, (0, len(prices) - len(best_prices)))
            if bound >= incumbent.good_enough or (value - bound <= self.tolerance and not capped):
                break
            if capped:
                self._cap *= _CAP_GROWTH
            if damped or not known:  # Cutting planes overshoot in several dimensions.
                prices = (prices + best_prices) / 2 if known else best_prices
            rough = rough and (capped or value - bound > _ROUGH * value)
            tolerance = Tolerance(self.tolerance, _ROUGH / 10 if rough else 0)
            found, candidate = self.evaluate(prices, bans, tolerance, 0 if rough else self.cells)
            if found > bound:
                bound, best_prices = found, prices
                if not bans:
                    incumbent.raise_bound(bound)
            news = candidate is not None and candidate not in known
            if not (news or damped or capped):
                if not rough:
                    break
                rough = False
            damped = news and len(self.rows) > 1 and not capped
        return Priced(bound, best_prices, blend)

    @property
    def tolerance(self) -> float:
        incumbent = self._incumbent
        size = incumbent.to_beat if incumbent.best else self._scale
        return max(0.25, _SHARE_OF_GAP * max(min(incumbent.settings.gap, 0.01), 1e-5) * size)

    def evaluate(
        self, prices: Floats, bans: tuple[Ban, ...], tolerance: Tolerance, cells: int
    ) -> tuple[float, Candidate | None]:
        """The bound at these prices, and the solution that the relaxation suggests."""
        incumbent, network = self._incumbent, self._network
        if network.minimise_peak:
            prices = prices / max(1.0, prices.sum())
        # Memory at unpriced points gets a token price, or it would be wasted. The bound gives it back in full.
        most = np.minimum(network.largest[network.usages.table], self._most_memory()).sum(dtype=np.float64)
        token = self.tolerance / 2 if incumbent.settings.gap else 0.25
        term_prices = self.rows.term_prices(prices) + token / max(1.0, most)
        bound, solution = self.relaxation.solve(term_prices, bans, incumbent.preferred, tolerance, cells)
        if bound == math.inf:
            return bound, None
        rebate = prices.sum() * self._allowance + token
        error = ROUNDOFF * (2 * len(prices) + 64) * (abs(bound) + rebate)
        return bound - rebate - error, incumbent.offer(solution)

    def _most_memory(self) -> int:
        """No solution that matters uses more."""
        return self._incumbent.to_beat if self._network.minimise_peak else self._network.limit or 2**62

    def _blend(self, known: list[Candidate]) -> tuple[float, Floats, Blend, bool]:
        """The LP's value, duals and solution, with rows added until it fits; and whether the cap held a price down."""
        if not known:
            return math.inf, np.zeros(len(self.rows)), [], False
        while True:
            self._deadline.check()
            value, prices, weights, overflow = self._solve_lp(known)
            blend = [(candidate, weight) for candidate, weight in zip(known, weights, strict=False) if weight > 1e-9]
            profile = np.zeros(self._network.horizon)
            for candidate, weight in blend:
                profile += weight * candidate.profile
            room = (self._allowance + overflow) * (1 + 1e-7)
            if not (self._network.memory_matters and self.rows.add_worst(profile, room)):
                return value, prices, blend, overflow > 1e-7 * self._allowance and not self._network.minimise_peak

    def _solve_lp(self, known: list[Candidate]) -> tuple[float, Floats, list[float], float]:
        """The blend may overflow, at the cap's price a byte. So the duals sum to no more than the cap."""
        byte_unit = max(1, self._allowance or min(candidate.peak for candidate in known))
        cheapest = min(candidate.cost for candidate in known)
        cost_unit = max(self._scale, cheapest)
        lp = pywraplp.Solver.CreateSolver("GLOP")
        lp.SetSolverSpecificParametersAsString("use_preprocessing: false")
        overflow = lp.NumVar(0, math.inf, "")
        weights = [lp.NumVar(0, math.inf, "") for _ in known]
        whole = lp.Constraint(1, 1)
        rows = [lp.Constraint(-math.inf, self._allowance / byte_unit) for _ in range(len(self.rows))]
        lp.Objective().SetCoefficient(overflow, self._cap * byte_unit / cost_unit)
        for row in rows:
            row.SetCoefficient(overflow, -1)
        for weight, candidate in zip(weights, known, strict=True):
            whole.SetCoefficient(weight, 1)
            lp.Objective().SetCoefficient(weight, (candidate.cost - cheapest) / cost_unit)
            for row, load in zip(rows, self.rows.loads(candidate.profile), strict=True):
                row.SetCoefficient(weight, load / byte_unit)
        if lp.Solve() != lp.OPTIMAL:  # Numerical trouble. Any prices give a valid bound, so carry on without.
            return -math.inf, np.zeros(len(rows)), [], 0.0
        prices = np.array([max(0.0, -row.dual_value()) for row in rows]) * cost_unit / byte_unit
        shares = [weight.solution_value() for weight in weights]
        return cheapest + lp.Objective().Value() * cost_unit, prices, shares, overflow.solution_value() * byte_unit


def _obeys(candidate: Candidate, bans: tuple[Ban, ...]) -> bool:
    return all(least <= candidate.usages[term] <= most for term, least, most in bans)
