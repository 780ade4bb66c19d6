"""The bounds over a pipeline's splits, against every split, simulated."""

import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardsat.base.deadline import Deadline
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.planning.job.recipe_usage import Usage
from shardsat.relaxation import resources
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.schedule_lp import ScheduleLp
from shardsat.relaxation.splits import Splits
from tests.oracles import schedules

SCHEDULES = st.sampled_from(
    [OneFOneB(*each) for each in [(2, 1, 1), (2, 1, 5), (3, 1, 4), (2, 2, 2), (2, 2, 6), (2, 3, 4), (3, 2, 3)]]
)


def every_split(blocks, chunks):
    for cuts in itertools.combinations(range(1, blocks), chunks - 1):
        yield tuple(np.diff([0, *cuts, blocks]).tolist())


def random_usage(random, blocks):
    """Of one to three kinds of layer, in no pattern."""
    kinds = [[random.randint(0, 40) * 1000 for _ in range(resources.COUNT)] for _ in range(random.randint(1, 3) + 2)]
    rows = [kinds[0], *(random.choice(kinds[2:]) for _ in range(blocks - 2)), kinds[1]]
    cut = np.zeros((2, resources.COUNT))
    cut[:, resources.MOVES] = random.choice([0, 3000])
    return Usage(np.array(rows, float), cut, np.zeros(blocks))


def step_and_peak(schedule, split, usage):
    """By the manual's words."""
    by_chunk = np.add.reduceat(usage.blocks, np.cumsum([0, *split[:-1]]))
    by_chunk[1:] += usage.cut[0]
    by_chunk[:-1] += usage.cut[1]
    seconds, updates, peaks = {}, [], []
    for rank in range(schedule.ranks):
        own = by_chunk[rank :: schedule.ranks]
        updates.append((total := own.sum(axis=0))[resources.UPDATE])
        peaks.append(total[resources.RESIDENT] + own[:, resources.STASH] @ schedule.in_flight[rank :: schedule.ranks])
        for phase, (compute, traffic, once), moves in zip(
            ("forward", "backward"), resources.WINDOWS, resources.MOVES, strict=True
        ):
            beyond = total[traffic] - total[compute]
            updates[-1] += 0.1 * total[once] + 0.9 * (max(0, beyond + total[once]) - max(0, beyond))
            for turn, used in enumerate(own):
                time = used[compute] + used[moves] + 0.1 * used[traffic] + 0.9 * max(0, beyond) / len(own)
                seconds[turn * schedule.ranks + rank, phase] = time
    ends = schedules.finishing_times(schedule.ranks, schedule.interleave, schedule.microbatches, seconds)
    return max(np.add(ends, updates)), max(peaks)


@given(SCHEDULES, st.randoms())
def test_no_split_that_fits_is_below_any_bound(schedule, random):
    usage = random_usage(random, blocks := schedule.chunks + random.randint(0, 4))
    priced = {split: step_and_peak(schedule, split, usage) for split in every_split(blocks, schedule.chunks)}
    limit = int(random.choice([peak for _, peak in priced.values()])) + 1
    fitting = {split: time for split, (time, peak) in priced.items() if peak <= limit}
    known, every = usage.known("auto", rounding=0), Splits.every(blocks, schedule)
    one = random.choice(list(fitting))
    for splits in (every, every.only(one), every.limited(0, one[0], blocks)):
        lp = ScheduleLp(schedule, splits, known, "auto", limit)
        lp.follow_schedule(schedule.landmarks)
        least = min(time for split, time in fitting.items() if splits.holds(split))
        assert 0.5 * least <= lp.solve(Deadline()).bound <= least
    bubbles = Bubbles([schedule], lambda: known._replace(others=()))
    repeats = resources.Repeats(schedule.microbatches, schedule.microbatches, 1)
    whole = usage.blocks.sum(axis=0)
    busy = whole @ resources.time_prices(repeats, "auto", resources.longer_streams(whole)) / schedule.microbatches
    bubbles._draw(0, Deadline())
    assert bubbles.bounds(np.array([busy + (schedule.chunks - 1) * usage.cut.sum()]))[0] <= min(fitting.values())
    prices = resources.time_prices(repeats, "auto")
    most = bubbles.most_blocks(
        *usage.blocks[:, [resources.RESIDENT, resources.STASH]].T, np.full(schedule.ranks, limit)
    )
    assert bubbles.busiest(usage.blocks @ prices, tuple(usage.cut @ prices), most)[0] <= min(fitting.values())


def test_the_bound_of_one_split_is_its_step_where_nothing_overlaps():
    schedule, blocks = OneFOneB(2, 2, 4), np.zeros((8, resources.COUNT))
    blocks[:, [resources.FORWARD, resources.BACKWARD, resources.UPDATE]] = 1000, 2000, 500
    usage = Usage(blocks, np.zeros((2, resources.COUNT)), np.zeros(8))
    for split in every_split(8, 4):
        lp = ScheduleLp(schedule, Splits.every(8, schedule).only(split), usage.known("auto", rounding=0), "auto")
        lp.follow_schedule(frozenset(range(4)))
        assert math.isclose(lp.solve(Deadline()).bound, step_and_peak(schedule, split, usage)[0], rel_tol=1e-5)


@given(SCHEDULES, st.randoms())
def test_branching_loses_no_split_and_doubles_none(schedule, random):
    every = Splits.every(blocks := schedule.chunks + random.randint(1, 4), schedule)
    all_of_them = list(every_split(blocks, schedule.chunks))
    one, other = random.choices(all_of_them, k=2)
    counts = 0.3 * np.array(one) + 0.7 * np.array(other)
    agreeing, others = every.parted(one, random.sample(range(schedule.chunks), 2))
    for parts in filter(None, (every.halves(counts), every.halves_by_rank(counts), [agreeing, *others])):
        assert all(sum(part.holds(split) for part in parts) == 1 for split in all_of_them)
    assert every.nearest(counts) in all_of_them and every.nearest(np.array(one, float)) == one
