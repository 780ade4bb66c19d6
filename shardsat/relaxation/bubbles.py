"""Quick bounds on a pipeline's step, for all of its schedules at once."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.relaxation.schedule_lp import ScheduleLp
from shardsat.relaxation.splits import Splits
from shardsat.relaxation.usage import KnownUsage

# A line is tightest for a total that is this many times the compute bound's.
_USUAL_EXCESS = 1.2
# A line has about this share of the bubble of equal chunks, and seldom more than that.
_USUAL_BUBBLE, _MOST_BUBBLE = 0.6, 0.7
# A line takes longer to draw the more chunks there are, and then gains less. Beyond this many for each rank, none is.
_MOST_TURNS = 8
_ROUNDOFF = 1e-12

Line = tuple[float, float]
"""Its slope and its offset."""
Once = Callable[[Hashable, Callable[[], Line]], Line]
"""Draws a line, unless one is known under that key."""


class Bubbles:
    """For schedules with the same ranks and microbatches. Arrays are by schedule.

    A `total` is the time for which all ranks together are busy, for each microbatch. No split's step is shorter than a
    line in that total, which all meshes and recipes share.
    """

    def __init__(
        self,
        schedules: Sequence[PipelineSchedule],
        floors: Callable[[], KnownUsage],
        once: Once = lambda _, draw: draw(),
    ) -> None:
        self.schedules = schedules
        self.chunks = np.array([each.chunks for each in schedules], dtype=np.float64)
        self._floors, self._once = floors, once
        self.ranks, self.microbatches = schedules[0].ranks, schedules[0].microbatches
        self._plain_slope = self.microbatches / self.ranks * (1 - _ROUNDOFF)
        """Some rank has at least an even share of the work."""
        self._bubbles = (self.ranks - 1) / self.chunks * [each.usual_bubble for each in schedules]
        self.is_last: Floats = np.eye(self.ranks)[[each.last_rank for each in schedules]]
        """By schedule and rank, 1 for the one that has the last chunk."""
        self._ends = np.eye(self.ranks)[0], self.is_last
        self.estimated_slopes: Floats = self._plain_slope + _USUAL_BUBBLE * self._bubbles
        self._slopes, self._offsets = np.zeros((2, len(schedules)))
        self._is_final: Flags = (self._bubbles == 0) | (self.chunks > _MOST_TURNS * self.ranks)

    def bounds(self, totals: Floats) -> Floats:
        """A total is infinite for a schedule that is of no interest."""
        lines = self._slopes * np.where(totals < math.inf, totals, 0) + self._offsets
        return np.maximum(self._plain_slope * totals, lines)

    def least_bounds(self, totals: Floats) -> Floats:
        """For each total, of any schedule."""
        return self.bounds(totals[..., None]).min(axis=-1) if self._slopes.all() else self._plain_slope * totals

    def tighten(self, totals: Floats, known: Floats | float, enough: float, deadline: Deadline) -> Floats:
        """The bounds, with lines drawn for as long as they may still make all of them enough."""
        while (short := (bounds := np.maximum(known, self.bounds(totals))) < enough).any():
            hopes = np.where(self._is_final, 0, (self._plain_slope + _MOST_BUBBLE * self._bubbles) * totals)
            if hopes[at := int(np.where(short, hopes, math.inf).argmin())] < enough or self._is_final[at]:
                break
            self._draw(at, deadline)
        return bounds

    def totals_for(self, enough: float) -> Floats:
        """Those that would make the bounds enough. Where a line is yet to be drawn, it is guessed."""
        with np.errstate(divide="ignore"):
            by_lines = np.where(self._is_final, (enough - self._offsets) / self._slopes, enough / self.estimated_slopes)
        return np.minimum(enough / self._plain_slope, by_lines)

    def busiest(self, blocks: Floats, cut: Sequence[float] = (0, 0), most_blocks: Floats | None = None) -> Floats:
        """No rank has part of a block. So some rank's sum is at least this, even if it gets the cheapest ones.

        `most_blocks` is by schedule and rank, and leaves out the first and the last block.
        """
        if self.ranks == 1:
            return np.array([blocks.sum()])
        turns, inner = self.chunks[:, None] / self.ranks, np.append(0, np.cumsum(np.sort(blocks[1:-1])))
        is_first, is_last = self._ends
        ends = blocks[0] * is_first + blocks[-1] * is_last + (turns - is_first) * cut[0] + (turns - is_last) * cut[1]
        fewest, counts = (turns - is_first - is_last)[:, :, None], np.arange(len(inner))
        # A sum that falls as blocks are added would upset the order in which they are handed out.
        sums = ends[:, :, None] + np.minimum.accumulate(inner[::-1])[::-1]
        if most_blocks is not None:
            sums = np.where(counts <= most_blocks[:, :, None], sums, math.inf)
        further = np.where(counts > fewest, sums, -math.inf)[:, :, 1:].reshape(len(turns), -1)
        last_given = np.partition(further, len(inner) - 2, axis=1)[:, len(inner) - 2] if len(inner) > 1 else 0
        least: Floats = np.maximum(np.where(counts == fewest, sums, 0).max(axis=(1, 2)), last_given)
        return least * (1 - _ROUNDOFF)

    def most_blocks(self, resident: Floats, saved: Floats, room: Floats) -> Floats:
        """How many inner blocks can fit, by schedule and rank, if all that may go to its chunk with least in flight."""
        in_flight, least, (is_first, is_last) = self._in_flight, self.least_in_flight, self._ends
        first_in_flight = np.array([each.in_flight[0] for each in self.schedules])[:, None]
        kept, stashed = (each[1:-1].min(initial=math.inf) if len(each) > 2 else 0 for each in (resident, saved))
        fewest = self.chunks[:, None] / self.ranks - is_first - is_last
        ends = is_first * (resident[0] + first_in_flight * saved[0]) + is_last * (resident[-1] + saved[-1])
        spare = room - ends - fewest * kept - (in_flight - is_first * first_in_flight - is_last) * stashed
        most: Floats = np.where(spare < 0, -1, fewest + spare // np.maximum(_ROUNDOFF, kept + least * stashed))
        return most

    def held_at_cuts(self, resident: Floats, saved: float) -> Floats:
        """By schedule and rank. `resident` is at a chunk's start and at its end, and `saved` at its start."""
        turns, (is_first, is_last) = self.chunks[:, None] / self.ranks, self._ends
        in_flight = self._in_flight - is_first * np.array([each.in_flight[0] for each in self.schedules])[:, None]
        held: Floats = (turns - is_first) * resident[0] + (turns - is_last) * resident[1] + in_flight * saved
        return held

    @functools.cached_property
    def _in_flight(self) -> Floats:
        """By schedule and rank, over all of its chunks."""
        return np.array([np.bincount(each.owners, each.in_flight) for each in self.schedules])

    @functools.cached_property
    def least_in_flight(self) -> Floats:
        return np.array(
            [each.in_flight[each.owners.argsort()].reshape(self.ranks, -1).min(axis=1) for each in self.schedules]
        )

    def _draw(self, at: int, deadline: Deadline) -> None:
        schedule = self.schedules[at]
        line = self._once((schedule.name, *astuple(schedule)), functools.partial(self._tangent, schedule, deadline))
        (self._slopes[at], self._offsets[at]), self._is_final[at] = line, True

    def _tangent(self, schedule: PipelineSchedule, deadline: Deadline) -> Line:
        """The LP's optimum is convex in the total, so it lies above this."""
        floors = self._floors()
        total = _USUAL_EXCESS * floors.total
        lp = ScheduleLp(schedule, Splits.every(len(floors.passes[0].blocks), schedule), floors, total=total)
        lp.follow_schedule(frozenset([0]))
        found = lp.solve(deadline)
        return found.slope, found.bound - found.slope * total
