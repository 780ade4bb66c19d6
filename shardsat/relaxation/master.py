"""The best mixture of the solutions seen so far for one rank. Its duals are the next multipliers."""

import math
from typing import NamedTuple

from ortools.linear_solver import pywraplp

from shardsat.base.jit import Floats
from shardsat.relaxation import resources
from shardsat.relaxation.resources import WINDOWS, Multipliers, Repeats
from shardsat.space.options import Overlap
from shardsat.space.overlap import WINDOWED_SHARE


class Mixture(NamedTuple):
    time: float
    """With the penalty."""
    multipliers: Multipliers
    weights: list[float]
    overflows: bool


def best_mixture(
    usages: list[Floats], repeats: Repeats, overlap: Overlap, in_flight: float, limit: int | None, penalty: float
) -> Mixture | None:
    """Memory over the limit costs `penalty` a byte. None if there are no usages, or in case of numerical trouble."""
    if not usages:
        return None
    prices = resources.time_prices(repeats, overlap)
    unit = max(1.0, min(float(prices @ usage) for usage in usages))
    lp = pywraplp.Solver.CreateSolver("GLOP")
    weights = [lp.NumVar(0, math.inf, "") for _ in usages]
    whole = lp.Constraint(1, 1)
    for weight, usage in zip(weights, usages, strict=True):
        whole.SetCoefficient(weight, 1)
        lp.Objective().SetCoefficient(weight, float(prices @ usage) / unit)

    def row(loads: list[float], room: float, price: float) -> tuple[pywraplp.Constraint, pywraplp.Variable]:
        constraint, excess = lp.Constraint(-math.inf, room), lp.NumVar(0, math.inf, "")
        for weight, load in zip(weights, loads, strict=True):
            constraint.SetCoefficient(weight, float(load))
        constraint.SetCoefficient(excess, -1)
        lp.Objective().SetCoefficient(excess, price)
        return constraint, excess

    held = [float(each @ resources.memory_prices(in_flight)) / limit if limit else 0 for each in usages]
    memory, excess = row(held, 1, penalty * (limit or 0) / unit)
    share = resources.windowed_share(overlap)

    def window(side: int, is_at_the_end: bool) -> pywraplp.Constraint:
        (compute, traffic, once), count = WINDOWS[side], repeats.windows(side)[not is_at_the_end]
        return row(
            [(each[traffic] - each[compute] + each[once] * is_at_the_end) * count / unit for each in usages], 0, share
        )[0]

    ends, middles = ([window(side, is_at_the_end) for side in (0, 1)] for is_at_the_end in (True, False))
    if lp.Solve() != lp.OPTIMAL:
        return None

    def weights_of(rows: list[pywraplp.Constraint]) -> tuple[float, ...]:
        return tuple(min(1.0, max(0.0, -each.dual_value() / WINDOWED_SHARE)) for each in rows)

    at = Multipliers(
        max(0.0, -memory.dual_value()) * unit / (limit or 1),
        weights_of(ends),
        weights_of(middles),
    )
    shares = [weight.solution_value() for weight in weights]
    return Mixture(lp.Objective().Value() * unit, at, shares, excess.solution_value() > 1e-7)
