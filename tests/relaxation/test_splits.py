"""The bounds over a pipeline's splits, against every split, simulated."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardsat.base.deadline import Deadline
from shardsat.pipeline.dualpipe_v import DualPipeV
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.pipeline.zb_v import ZbV
from shardsat.pipeline.zero_bubble import ZeroBubble
from shardsat.planning.job.recipe_usage import Usage
from shardsat.relaxation import resources
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.schedule_lp import ScheduleLp
from shardsat.relaxation.splits import Splits, Tally
from shardsat.relaxation.usage import LeastCosts, Query
from tests.oracles import schedules

SCHEDULES = st.sampled_from(
    [
        kind(*each)
        for kind in (OneFOneB, ZeroBubble, ZbV, DualPipeV)
        for each in [(2, 1, 2), (2, 1, 6), (3, 1, 4), (2, 2, 2), (2, 2, 6), (2, 3, 4), (3, 2, 3), (3, 2, 9)]
        if not kind(*each).fault
    ]
    + [OneFOneB(2, 1, 1)]
)
# Compute, the moves that nothing hides, and the host's work.
OF_A_PASS = {
    "forward": [resources.FORWARD, resources.FORWARD_MOVES, resources.FORWARD_HOST],
    "backward": [resources.BACKWARD, resources.BACKWARD_MOVES, resources.BACKWARD_HOST],
    "weight": [resources.WEIGHT, resources.WEIGHT_MOVES, resources.WEIGHT_HOST],
}
TRAFFIC = {"forward": [resources.FETCH, resources.RETURN], "backward": [resources.REDUCE, resources.LEAVE]}


def every_split(blocks, chunks):
    for cuts in itertools.combinations(range(1, blocks), chunks - 1):
        yield tuple(np.diff([0, *cuts, blocks]).tolist())


def random_usage(random, blocks):
    """Of one to three kinds of layer, in no pattern."""
    kinds = [[random.randint(0, 40) * 1000 for _ in range(resources.COUNT)] for _ in range(random.randint(1, 3) + 2)]
    rows = [kinds[0], *(random.choice(kinds[2:]) for _ in range(blocks - 2)), kinds[1]]
    for row in kinds:
        row[resources.PENDING] = min(row[resources.PENDING], row[resources.STASH])
    cut = np.zeros((2, resources.COUNT))
    cut[:, resources.MOVES] = random.choice([0, 3000])
    return Usage(np.array(rows, float), cut, np.zeros(blocks))


def step_and_peak(schedule, split, usage):
    """By the manual's words."""
    by_chunk = np.add.reduceat(usage.blocks, np.cumsum([0, *split[:-1]]))
    by_chunk[1:] += usage.cut[0]
    by_chunk[:-1] += usage.cut[1]
    seconds, hiding, updates, peaks = Counter(), Counter(), [], []
    for chunk, used in enumerate(by_chunk):
        own = {phase: used[each] for phase, each in OF_A_PASS.items()}
        if not schedule.splits_backward:
            own["backward"] += own.pop("weight")
        elif chunk == 0:
            own["weight"] += own.pop("backward")
        for phase, (compute, moves, host) in own.items():
            seconds[chunk, phase] = 0.1 * compute + moves + max(0.9 * compute, host)
            hiding[chunk, phase.replace("weight", "backward")] += max(0.9 * compute, host)
    for rank in range(schedule.ranks):
        total = by_chunk[chunks := schedules.chunks_of(schedule, rank)].sum(axis=0)
        updates.append(total[resources.UPDATE])
        peaks.append(total[resources.RESIDENT] + most_held(schedule, rank, by_chunk))
        for phase, (traffic, once) in TRAFFIC.items():
            beyond = 0.9 * total[traffic] - sum(hiding[chunk, phase] for chunk in chunks)
            updates[-1] += 0.1 * total[once] + max(0, beyond + 0.9 * total[once]) - max(0, beyond)
            for chunk in chunks:
                seconds[chunk, phase] += 0.1 * by_chunk[chunk, traffic] + max(0, beyond) / len(chunks)
    ends = schedules.finishing_times(schedule, lambda chunk, phase: seconds[chunk, phase])
    return max(np.add(ends, updates)), max(peaks)


def most_held(schedule, rank, by_chunk):
    saved, pending = by_chunk[:, resources.STASH], by_chunk[:, resources.PENDING] * schedule.splits_backward
    pending[0] = saved[0] * schedule.splits_backward
    changes = {"forward": saved, "backward": pending - saved, "weight": -pending}
    return np.cumsum([changes[phase][chunk] for chunk, phase, _, _ in schedules.passes(schedule, rank)]).max()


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
    leaves = by_branching(schedule, every, known, limit)
    for split, time in fitting.items():
        (bound,) = (bound for splits, bound in leaves if splits.holds(split))
        assert bound <= time
    bubbles = Bubbles([schedule], lambda: known._replace(others=()))
    repeats = resources.Repeats(schedule.microbatches, schedule.microbatches, 1)
    whole = usage.blocks.sum(axis=0)
    busy = (
        whole @ resources.time_prices(repeats, "auto", resources.longer_streams(whole, "auto")) / schedule.microbatches
    )
    bubbles._draw(0, Deadline())
    assert bubbles.bounds(np.array([busy + (schedule.chunks - 1) * usage.cut.sum()]))[0] <= min(fitting.values())
    prices = resources.time_prices(repeats, "auto")
    most = bubbles.most_blocks(
        *usage.blocks[:, [resources.RESIDENT, resources.STASH]].T, np.full(schedule.ranks, limit)
    )
    assert bubbles.busiest(usage.blocks @ prices, tuple(usage.cut @ prices), most)[0] <= min(fitting.values())


def as_a_meshs_answers(known):
    def asked(costs):
        return costs._replace(query=Query(tuple(costs.prices), 1, True))

    passes, waiting = (each and each._make(map(asked, each)) for each in known[:2])
    return known._replace(passes=passes, waiting=waiting, others=tuple(map(asked, known.others)))


def answers_of(usage):
    def answer(query):
        return LeastCosts(query.prices, usage.blocks @ query.prices, tuple(usage.cut @ query.prices))

    return answer


@given(SCHEDULES, st.randoms(use_true_random=False), st.sampled_from([0.02, 0.5]))
def test_a_certificate_bounds_every_split_on_another_mesh(schedule, random, spread):
    usage = random_usage(random, blocks := schedule.chunks + random.randint(0, 3))
    draw = np.random.default_rng(random.randrange(2**32))
    other = Usage(*(own * draw.uniform(1 - spread, 1 + spread, own.shape) for own in usage))
    other.blocks[:, resources.PENDING] = other.blocks[:, [resources.PENDING, resources.STASH]].min(axis=1)
    priced = [step_and_peak(schedule, split, other) for split in every_split(blocks, schedule.chunks)]
    limit = int(random.choice(priced)[1]) + 1
    known = as_a_meshs_answers(usage.known("auto", rounding=0))
    lp = ScheduleLp(schedule, Splits.every(blocks, schedule), known, "auto", limit)
    lp.follow_schedule(schedule.landmarks)
    if certificate := lp.solve(Deadline()).certificate:
        assert certificate.bound_by(answers_of(other)) <= min(time for time, peak in priced if peak <= limit)
        assert certificate.bound_by(answers_of(usage)) == pytest.approx(certificate.bound)


def even_blocks(factor=1.0):
    blocks = np.zeros((8, resources.COUNT))
    blocks[:, [resources.FORWARD, resources.BACKWARD, resources.UPDATE]] = np.multiply(factor, [1000, 2000, 500])
    blocks[:, resources.RESIDENT] = 100
    return Usage(blocks, np.zeros((2, resources.COUNT)), np.zeros(8))


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_certificate_is_exact_where_all_costs_change_alike(factor):
    schedule, usage = OneFOneB(2, 2, 4), even_blocks()
    lp = ScheduleLp(schedule, Splits.every(8, schedule), as_a_meshs_answers(usage.known("auto", rounding=0)), "auto")
    found = lp.solve(Deadline())
    carried = found.certificate.bound_by(answers_of(even_blocks(factor)))
    assert carried == pytest.approx(factor * found.bound, rel=0.01)


@pytest.mark.parametrize(("share", "asks", "is_enough"), [(0.4, False, True), (0.99, True, True), (1.1, False, False)])
def test_a_certificate_asks_only_where_an_answer_could_decide(share, asks, is_enough):
    schedule, known = OneFOneB(2, 2, 4), as_a_meshs_answers(even_blocks().known("auto", rounding=0))
    certificate = ScheduleLp(schedule, Splits.every(8, schedule), known, "auto").solve(Deadline()).certificate
    asked, enough = [], share * certificate.bound
    value = certificate.bound_up_to(
        enough, answers_of(even_blocks(0.5)), lambda query: asked.append(query) or answers_of(even_blocks())(query)
    )
    assert (bool(asked), value >= enough) == (asks, is_enough) and value <= certificate.bound


def test_memory_that_may_overflow_gives_a_certificate_where_nothing_fits():
    schedule, known = OneFOneB(2, 2, 4), even_blocks().known("auto", rounding=0)

    def solved(limit, may_overflow):
        lp = ScheduleLp(schedule, Splits.every(8, schedule), known, "auto", limit, may_overflow=may_overflow)
        return lp.solve(Deadline())

    assert solved(300, False).bound == math.inf
    assert 2 * solved(400, False).bound < solved(300, True).certificate.bound < math.inf
    assert solved(400, True).bound == pytest.approx(solved(400, False).bound)


def by_branching(schedule, splits, known, limit=None):
    """The sets in whose solutions each rank has whole blocks of each kind, with their bounds."""
    lp = ScheduleLp(schedule, splits, known, "auto", limit)
    lp.follow_schedule(schedule.landmarks)
    if not (found := lp.solve(Deadline())).fraction:
        return [(splits, found.bound)]
    return [each for half in splits.halves_at(found.fraction) for each in by_branching(schedule, half, known, limit)]


@pytest.mark.parametrize("layers", [[8, 6] * 6, [8, 8, 8, 3] * 3, [2] * 3 + [8] * 9], ids=str)
@pytest.mark.parametrize("schedule", [OneFOneB(2, 1, 64), OneFOneB(2, 2, 64), OneFOneB(3, 1, 96)], ids=str)
def test_branching_on_the_kinds_that_ranks_have_reaches_the_best_split(layers, schedule):
    blocks = np.zeros((14, resources.COUNT))
    blocks[:, [resources.FORWARD, resources.BACKWARD]] = np.outer([0, *layers, 13], [1000, 2000])
    usage = Usage(blocks, np.zeros((2, resources.COUNT)), np.zeros(14))
    best = min(step_and_peak(schedule, split, usage)[0] for split in every_split(14, schedule.chunks))
    leaves = by_branching(schedule, Splits.every(14, schedule), usage.known("auto", rounding=0))
    assert 0.995 * best <= min(bound for _, bound in leaves) <= best


def test_the_bound_of_one_split_is_its_step_where_nothing_overlaps():
    schedule, usage = OneFOneB(2, 2, 4), even_blocks()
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
    tally = Tally(rank=1, blocks=tuple(random.sample(range(blocks), 3)), number=1)
    for parts in filter(None, (every.halves(counts), every.halves_at(tally), [agreeing, *others])):
        assert all(sum(part.holds(split) for part in parts) == 1 for split in all_of_them)
    assert every.nearest(counts) in all_of_them and every.nearest(np.array(one, float)) == one
