"""The compiled loops from beliefs to marginals, and from those to the bound's slope and curvature."""

import math

import numpy as np

from shardsat.base.jit import Floats, Ints, kernel

# The columns of a holding, which is a node's usage term. The first four are those of `kernels.add_tables`.
PLACE, TABLE, SIZE, NUMBER, START, END = range(6)

_NEGLIGIBLE_EXPONENT = 20
_NEGLIGIBLE_CHANCE = 1e-4


@kernel
def soften(marginals: Floats, beliefs: Floats, starts: Ints, temperatures: Floats) -> float:
    """Fill in the probability of each choice. Returns the sum of the nodes' soft minima."""
    total = 0.0
    for node in range(len(temperatures)):
        belief, own_marginals = beliefs[starts[node] : starts[node + 1]], marginals[starts[node] : starts[node + 1]]
        least, weight, rate = np.inf, 0.0, 1 / temperatures[node]
        for choice in range(len(belief)):
            least = min(least, belief[choice])
        for choice in range(len(belief)):
            exponent = (belief[choice] - least) * rate
            own_marginals[choice] = math.exp(-exponent) if exponent < _NEGLIGIBLE_EXPONENT else 0.0
            weight += own_marginals[choice]
        for choice in range(len(belief)):
            own_marginals[choice] *= 1 / weight
        total += least - temperatures[node] * math.log(weight)
    return total


@kernel
def expect_changes(changes: Floats, marginals: Floats, cells: Floats, holdings: Ints) -> None:
    """Add each holding's expected size to `changes` where it starts, and take it off where it ends."""
    for index in range(len(holdings)):
        place, table, expected = holdings[index, PLACE], holdings[index, TABLE], 0.0
        for choice in range(holdings[index, SIZE]):
            expected += marginals[np.uint64(place + choice)] * cells[np.uint64(table + choice)]
        changes[holdings[index, START]] += expected
        changes[holdings[index, END]] -= expected


@kernel
def add_curvature(
    curvature: Floats,
    marginals: Floats,
    cells: Floats,
    holdings: Ints,
    bounds: Ints,
    rows_before: Ints,
    temperatures: Floats,
    scratch: Floats,
) -> None:
    """The covariance of the rows' loads, over each node's temperature: the lower triangle only.

    Node k has the holdings from `bounds[k]` to `bounds[k + 1]`, and `rows_before` counts the rows before each point.
    """
    loads, mean = scratch[0], scratch[1]
    for node in range(len(temperatures)):
        low, high = len(curvature), 0
        for index in range(bounds[node], bounds[node + 1]):
            first, end = rows_before[holdings[index, START]], rows_before[holdings[index, END]]
            if first < end:
                low, high = min(low, first), max(high, end)
        if low >= high:
            continue
        place = holdings[bounds[node], PLACE]
        for row in range(low, high):
            mean[row] = 0.0
        seen = 0.0
        for choice in range(holdings[bounds[node], SIZE]):
            chance = marginals[place + choice]
            if chance < _NEGLIGIBLE_CHANCE:
                continue
            for row in range(low, high + 1):
                loads[row] = 0.0
            for index in range(bounds[node], bounds[node + 1]):
                size = cells[holdings[index, TABLE] + choice]
                loads[max(low, min(high, rows_before[holdings[index, START]]))] += size
                loads[max(low, min(high, rows_before[holdings[index, END]]))] -= size
            # Welford's update, since loads are far larger than their spread.
            load, weight = 0.0, chance * seen / (seen + chance) / temperatures[node]
            seen += chance
            for row in range(low, high):
                load += loads[row]
                loads[row] = load - mean[row]
                mean[row] += loads[row] * chance / seen
                scaled = weight * loads[row]
                if scaled:
                    for column in range(low, row + 1):
                        curvature[np.uint64(row), np.uint64(column)] += scaled * loads[np.uint64(column)]


@kernel
def climb(multipliers: Floats, slope: Floats, curvature: Floats, passes: int) -> None:
    """Move `multipliers` to the top of a concave quadratic, one at a time, and none below zero."""
    for _ in range(passes):
        for row in range(len(multipliers)):
            step = max(slope[row] / curvature[row, row], -multipliers[row])
            if step:
                multipliers[row] += step
                for other in range(len(multipliers)):
                    slope[other] -= curvature[row, other] * step
