"""The compiled loops that turn beliefs into odds, and odds into the slope and curvature of the bound in the prices."""

import math

import numpy as np

from shardsat.base.jit import Floats, Ints, kernel

# The columns of a holding, which is a node's usage term. The first four are those of `kernels.add_tables`.
PLACE, TABLE, SIZE, NUMBER, START, END = range(6)

_NEGLIGIBLE_EXPONENT = 20
_NEGLIGIBLE_ODDS = 1e-4


@kernel
def soften(odds: Floats, beliefs: Floats, starts: Ints, warmths: Floats) -> float:
    """Fill in the probability of each choice. Returns the sum of the nodes' soft minima."""
    total = 0.0
    for node in range(len(warmths)):
        belief, own_odds = beliefs[starts[node] : starts[node + 1]], odds[starts[node] : starts[node + 1]]
        least, weight, rate = np.inf, 0.0, 1 / warmths[node]
        for choice in range(len(belief)):
            least = min(least, belief[choice])
        for choice in range(len(belief)):
            exponent = (belief[choice] - least) * rate
            own_odds[choice] = math.exp(-exponent) if exponent < _NEGLIGIBLE_EXPONENT else 0.0
            weight += own_odds[choice]
        for choice in range(len(belief)):
            own_odds[choice] *= 1 / weight
        total += least - warmths[node] * math.log(weight)
    return total


@kernel
def expect_changes(changes: Floats, odds: Floats, cells: Floats, holdings: Ints) -> None:
    """Add each holding's expected size to `changes` where it starts, and take it off where it ends."""
    for index in range(len(holdings)):
        place, table, expected = holdings[index, PLACE], holdings[index, TABLE], 0.0
        for choice in range(holdings[index, SIZE]):
            expected += odds[np.uint64(place + choice)] * cells[np.uint64(table + choice)]
        changes[holdings[index, START]] += expected
        changes[holdings[index, END]] -= expected


@kernel
def add_curvature(
    curvature: Floats,
    odds: Floats,
    cells: Floats,
    holdings: Ints,
    bounds: Ints,
    rows_before: Ints,
    warmths: Floats,
    scratch: Floats,
) -> None:
    """The covariance of the rows' loads, over each node's warmth: the lower triangle only.

    Node k has the holdings from `bounds[k]` to `bounds[k + 1]`, and `rows_before` counts the rows before each point.
    """
    loads, mean = scratch[0], scratch[1]
    for node in range(len(warmths)):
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
            chance = odds[place + choice]
            if chance < _NEGLIGIBLE_ODDS:
                continue
            for row in range(low, high + 1):
                loads[row] = 0.0
            for index in range(bounds[node], bounds[node + 1]):
                size = cells[holdings[index, TABLE] + choice]
                loads[max(low, min(high, rows_before[holdings[index, START]]))] += size
                loads[max(low, min(high, rows_before[holdings[index, END]]))] -= size
            # Welford's update, since loads are far larger than their spread.
            load, weight = 0.0, chance * seen / (seen + chance) / warmths[node]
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
def climb(prices: Floats, slope: Floats, curvature: Floats, passes: int) -> None:
    """Move `prices` to the top of a concave quadratic, one at a time, and none below zero."""
    for _ in range(passes):
        for row in range(len(prices)):
            step = max(slope[row] / curvature[row, row], -prices[row])
            if step:
                prices[row] += step
                for other in range(len(prices)):
                    slope[other] -= curvature[row, other] * step
