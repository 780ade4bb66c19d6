"""A schedule's paths in few inequalities, whatever the number of microbatches.

Only the passes of some microbatches are kept. All passes between two kept ones of a rank become one stretch. So a
path can change ranks only with a kept microbatch, and the longest of those paths is a lower bound on the step.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from shardsat.base.jit import Ints
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import BACKWARD, WEIGHT

START = -1
"""Stands for the start of the step, where there is no earlier pass."""


class Waits(NamedTuple):
    """For each row, kept pass `later` ends no sooner than `earlier` does, plus the row's `passes`."""

    earlier: Ints
    later: Ints
    passes: sparse.csr_array
    """By row, how often it has each of each chunk's passes."""
    last: Ints
    """By rank."""


@functools.lru_cache(maxsize=64)
def waits_of(schedule: PipelineSchedule, microbatches: frozenset[int]) -> Waits:
    """Of these microbatches and the last."""
    kept = sorted({*microbatches, schedule.microbatches - 1})
    orders = [schedule.order(rank) for rank in range(schedule.ranks)]
    rows = np.vstack(orders)
    kinds, is_kept = len(schedule.phases) * rows[:, 0] + rows[:, 1], np.isin(rows[:, 2], kept)
    stretches: Ints = np.cumsum(is_kept) - is_kept
    last: Ints = stretches[np.cumsum([len(each) for each in orders]) - 1]
    chunks, phases, microbatch, sends = rows[is_kept].T
    numbers, places, sides = np.arange(len(chunks)), np.searchsorted(kept, microbatch), np.minimum(phases, BACKWARD)
    by_pass = np.zeros((schedule.chunks, 2, len(kept)), dtype=np.int64)
    np.add.at(by_pass, (chunks, sides, places), numbers * sends)
    sources = chunks + 2 * sides - 1
    fed = np.flatnonzero((sources >= 0) & (sources < schedule.chunks) & (phases != WEIGHT))
    cells = (np.append(stretches, len(numbers) + np.arange(len(fed))), np.append(kinds, kinds[is_kept][fed]))
    shape = len(numbers) + len(fed), len(schedule.phases) * schedule.chunks
    passes = sparse.csr_array((np.ones(len(cells[0])), cells), shape=shape)
    on_its_rank = np.where(np.isin(numbers - 1, last), START, numbers - 1)
    earlier = np.append(on_its_rank, by_pass[sources[fed], sides[fed], places[fed]])
    return Waits(earlier, np.append(numbers, fed), passes, last)
