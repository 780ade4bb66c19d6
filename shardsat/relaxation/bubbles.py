"""Bounds on a step that are lines in a total: the time for which all ranks are busy, for each microbatch."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.relaxation.resources import RESIDENT, STASH
from shardsat.relaxation.schedule_lp import ScheduleLp
from shardsat.relaxation.splits import Splits
from shardsat.relaxation.usage import KnownUsage

# A line is tightest for a microbatch that takes this many times its compute bound.
_USUAL_EXCESS = 1.2
# With the best split, about this share is left of the bubble that equal chunks have, and seldom more than that.
_USUAL_BUBBLE, _MOST_BUBBLE = 0.6, 0.7
_ROUNDOFF = 1e-12


class Bubbles:
    """For schedules that differ in their interleavings alone. Arrays are by schedule."""

    def __init__(self, schedules: Sequence[PipelineSchedule], floors: Callable[[], KnownUsage]) -> None:
        self.schedules = schedules
        self.chunks = np.array([each.chunks for each in schedules], dtype=np.float64)
        self._floors = floors
        ranks, microbatches = schedules[0].ranks, schedules[0].microbatches
        self._plain_slope = microbatches / ranks * (1 - _ROUNDOFF)
        """Some rank has at least an even share of the work."""
        self._bubbles = (ranks - 1) / self.chunks
        self._slopes, self._offsets = np.zeros((2, len(schedules)))
        self._is_drawn = self._bubbles == 0

    @property
    def estimated_slopes(self) -> Floats:
        return self._plain_slope + _USUAL_BUBBLE * self._bubbles

    def bounds(self, totals: Floats) -> Floats:
        """No split's step is shorter. A total is infinite for a schedule that is of no interest."""
        lines = self._slopes * np.where(totals < math.inf, totals, 0) + self._offsets
        return np.maximum(self._plain_slope * totals, lines)

    def tighten(self, totals: Floats, enough: float, deadline: Deadline) -> Floats:
        """The bounds, with the lines drawn for as long as they may still make all of them enough."""
        hopes = np.where(self._is_drawn, 0, (self._plain_slope + _MOST_BUBBLE * self._bubbles) * totals)
        while (short := (bounds := self.bounds(totals)) < enough).any():
            if hopes[at := int(np.where(short, hopes, math.inf).argmin())] < enough:
                break
            self._draw(at, deadline)
            hopes[at] = 0
        return bounds

    def totals_for(self, enough: float) -> Floats:
        """Those that would make the bounds enough. Where a line is yet to be drawn, it is guessed."""
        with np.errstate(divide="ignore"):
            by_lines = np.where(self._is_drawn, (enough - self._offsets) / self._slopes, enough / self.estimated_slopes)
        return np.minimum(enough / self._plain_slope, by_lines)

    def busiest(self, blocks: Floats) -> float:
        """No rank has part of a block, so some rank is at least so busy, even if it gets the quickest ones."""
        ranks, ends = self.schedules[0].ranks, np.zeros(self.schedules[0].ranks)
        ends[0] += blocks[0]
        ends[-1] += blocks[-1] * (len(blocks) > 1)
        further = np.sort((ends[:, None] + np.cumsum(np.sort(blocks[1:-1]))).ravel())[: len(blocks[1:-1])]
        return float(further.max(initial=ends.max())) * ranks * self._plain_slope

    def could_hold(self, usage: Floats, working: Floats, limit: int | None) -> Flags:
        """Whether some split might fit, given what each block uses, and the most that it holds beyond that."""
        resident, saved, room = usage[:, RESIDENT], usage[:, STASH], (limit or math.inf) + 1
        if self.schedules[0].ranks == 1:
            return np.array([resident.sum() + (saved.cumsum() + working).max() <= room])
        least = (
            resident.sum()
            + saved.sum()
            + saved[1:-1].min(initial=saved.max()) * self._further_in_flight * (len(saved) > 2)
        )
        fits: Flags = least <= room * self.schedules[0].ranks
        return fits

    @functools.cached_property
    def _further_in_flight(self) -> Floats:
        """Beyond one for each chunk, in the chunks that surely have a layer."""
        return np.array([(each.in_flight[1:-1] - 1).sum() for each in self.schedules])

    def _draw(self, at: int, deadline: Deadline) -> None:
        """The LP's optimum is convex in the total, so it lies above its tangent."""
        schedule, floors = self.schedules[at], self._floors()
        total = _USUAL_EXCESS * sum(float(each.total()) for each in floors.passes)
        splits = Splits.every(len(floors.passes[0].blocks), schedule)
        (lp := ScheduleLp(schedule, splits, floors, total=total)).follow_schedule(frozenset([0]))
        found = lp.solve(deadline)
        self._slopes[at], self._offsets[at], self._is_drawn[at] = found.slope, found.bound - found.slope * total, True
