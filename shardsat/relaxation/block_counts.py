"""How many blocks of each kind a chunk has, as variables of a schedule's program.

Blocks are of one kind if all that is known of their costs is the same. A chunk has one variable for all its blocks,
which cost what the usual kind does, and one for each other kind that it can have, which adds the difference.
"""

import numpy as np

from shardsat.base.jit import Flags, Floats, Ints
from shardsat.base.linear import LinearProgram
from shardsat.relaxation.splits import WHOLE, Splits, Tally

# A fraction of a kind is left as it is if it is worth less than this share of the bound.
_SLIGHT = 3e-4
# So is one of a kind with fewer blocks. Many such kinds would only trade places.
_RECURRING = 3
_SIGNS = np.array([[1], [-1]])


class BlockCounts:
    def __init__(self, lp: LinearProgram, splits: Splits, values: Floats) -> None:
        """`values` has, by block, every row that `subtract` will be given."""
        self._lp, self._splits = lp, splits
        counted = [np.bincount(each.blocks, minlength=splits.blocks).astype(np.float64) for each in splits.tallies]
        self._members = _kinds_by_frequency(np.vstack([values, *counted]))
        """By kind and block. The usual kind is the first."""
        self._is_counted = np.vstack([np.ones(splits.blocks), self._members[1:]])
        self._before = np.column_stack([np.zeros(len(self._members)), self._is_counted.cumsum(axis=1)])
        """By kind and place, how many blocks lie before it. Here and below, the kind 0 stands for all blocks."""
        first, last = splits.cuts
        low = (self._before[:, first[1:]] - self._before[:, last[:-1]]).clip(0)
        high = self._before[:, last[1:]] - self._before[:, first[:-1]]
        low[0], high[0] = splits.fewest, splits.most
        self._kind, self._chunk = np.nonzero(high)
        """By variable."""
        self._variables = lp.variables(len(self._kind), low=low[high > 0], high=high[high > 0])
        self.totals = self._variables[: len(splits.owners)]
        """By chunk, the variable for all its blocks."""
        self._terms: list[tuple[Ints, Floats]] = []
        lp.add(lp.rows(_SIGNS * self._before[:, -1])[:, self._kind], self._variables, _SIGNS)
        self._count_the_usual((low < high)[1:].any(axis=0))
        self._keep_the_order(first, last)
        for tally, blocks in zip(splits.tallies, counted, strict=True):
            rows, own = lp.rows(tally.sign * tally.number), np.equal(splits.owners, tally.rank)[self._chunk]
            lp.add(rows, self._variables, tally.sign * own * self._factors(blocks[None])[0])

    def subtract(self, rows: Ints, values: Floats) -> None:
        """From each row, its chunk's sum of the values. Rows are by chunk, and values by block."""
        self._terms.append(term := (rows[:, self._chunk], self._factors(values)))
        self._lp.add(term[0], self._variables, -term[1])

    def fraction(self, values: Floats, duals: Floats, bound: float) -> Tally | None:
        """Of a solution: a rank's number of blocks that is furthest from whole, or else the dearest one of a kind."""
        sums = np.zeros((len(self._members), max(self._splits.owners) + 1))
        np.add.at(sums, (self._kind, np.take(self._splits.owners, self._chunk)), values[self._variables])
        parts = np.abs(sums - sums.round())
        parts[parts < WHOLE] = 0
        urgency = parts[:1] if parts[0].any() else parts * self._worths(duals)[:, None]
        if not parts[0].any() and urgency.max() <= _SLIGHT * bound:
            return None
        kind, rank = np.unravel_index(urgency.argmax(), urgency.shape)
        return Tally(int(rank), tuple(np.flatnonzero(self._is_counted[kind]).tolist()), int(sums[kind, rank]))

    def _worths(self, duals: Floats) -> Floats:
        """By kind, the most that a block in place of a usual one changes the bound. It is 0 unless the kind recurs."""
        worths, prices = np.zeros(len(self._members)), sum((duals[rows] * own).sum(axis=0) for rows, own in self._terms)
        np.maximum.at(worths, self._kind, np.abs(prices))
        return np.where(self._before[:, -1] < _RECURRING, 0, worths)

    def _factors(self, values: Floats) -> Floats:
        """By row and variable."""
        least = np.where(self._members, values[:, None, :], np.inf).min(axis=2)
        least[:, 1:] -= least[:, :1]
        factors: Floats = least[:, self._kind]
        return factors

    def _count_the_usual(self, is_open: Flags) -> None:
        """Their number is not negative, in the chunks whose other kinds are open."""
        rows, own = self._lp.rows(np.zeros(is_open.sum())), is_open[self._chunk]
        self._lp.add(
            rows[is_open.cumsum()[self._chunk[own]] - 1], self._variables[own], np.where(self._kind[own], -1, 1)
        )

    def _keep_the_order(self, first: Ints, last: Ints) -> None:
        """How many of a kind lie before a cut follows from where that is, within a line above and one below.

        A slope is 0, 1 or how often the kind recurs. The tightest at a likely place counts.
        """
        before, places = self._before, self._before[0]
        kinds, cuts = np.nonzero((before[:, last] > 0) & (before[:, first] < before[:, -1:]))
        kinds, cuts = kinds[kinds > 0], cuts[kinds > 0]
        if self._splits.is_single or not len(kinds):
            return
        spans = self._splits.blocks - 1 - self._members.argmax(axis=1) - self._members[:, ::-1].argmax(axis=1)
        slopes = np.array([0 * kinds, (before[kinds, -1] - 1) / spans[kinds].clip(1), 1 + 0 * kinds])
        is_possible = (first[cuts, None] <= places) & (places <= last[cuts, None])
        likely = np.clip(cuts * places[-1] / len(self.totals), first[cuts], last[cuts])
        rest, is_earlier = before[kinds] - slopes[..., None] * places, self._chunk < cuts[:, None]
        for sign in (1, -1):
            constants = np.where(is_possible, sign * rest, np.inf).min(axis=2)
            best = (constants + sign * slopes * likely).argmax(axis=0), np.arange(len(kinds))
            factors = (self._kind == kinds[:, None]) - slopes[best][:, None] * (self._kind == 0)
            self._lp.add(self._lp.rows(constants[best])[:, None], self._variables, sign * is_earlier * factors)


def _kinds_by_frequency(values: Floats) -> Flags:
    """By kind and block. Equal sums can differ in their last digits, so those are dropped."""
    numbers: dict[bytes, int] = {}
    kinds = np.array([numbers.setdefault(each.tobytes(), len(numbers)) for each in values.T.astype(np.float32)])
    members: Flags = kinds == np.argsort(-np.bincount(kinds), kind="stable")[:, None]
    return members
