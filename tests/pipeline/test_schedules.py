"""Schedules, against a clock that runs them event by event, and against PyTorch's."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardsat.pipeline.names import SCHEDULE_NAMES
from shardsat.pipeline.one_f_one_b import can_interleave
from shardsat.pipeline.schedule import PHASES
from shardsat.pipeline.schedules import SCHEDULES
from shardsat.pipeline.simulation import Times
from shardsat.pipeline.waits import START, waits_of
from tests.oracles import schedules

pytestmark = pytest.mark.xdist_group("torch")

SIZES = list(itertools.product(range(2, 6), range(1, 4), range(1, 26)))
BY_NAME = {name: [kind(*each) for each in SIZES if not kind(*each).fault] for name, kind in SCHEDULES.items()}
# PyTorch's zero-bubble schedule needs equal rounds, even with one chunk a rank.
BY_NAME["zero-bubble"] = [each for each in BY_NAME["zero-bubble"] if can_interleave(each.ranks, each.microbatches)]
PLAIN, ANY = BY_NAME["1f1b"], st.one_of(*map(st.sampled_from, BY_NAME.values()))


def random_times(schedule, random):
    passes = [[random.randint(at == 1, 9) for at in range(len(schedule.phases))] for _ in range(schedule.chunks)]
    return Times(np.array(passes, float), np.array([random.randint(0, 30) for _ in range(schedule.ranks)], float))


def order_of(schedule, rank):
    return [
        (chunk, PHASES[phase], microbatch, sends) for chunk, phase, microbatch, sends in schedule.order(rank).tolist()
    ]


def test_the_order_of_passes_and_the_time_of_equal_chunks():
    for schedule in PLAIN:
        for rank in range(schedule.ranks):
            assert order_of(schedule, rank) == schedules.passes(schedule, rank)
        equal = Times(np.tile([1.0, 2.0], (schedule.chunks, 1)), np.zeros(schedule.ranks))
        assert schedule.simulate(equal).time == 3 * (schedule.microbatches * schedule.interleave + schedule.ranks - 1)


@pytest.mark.parametrize("name", SCHEDULE_NAMES)
def test_the_order_of_passes_is_pytorchs(name):
    for schedule in (each for each in BY_NAME[name] if each.interleave > 1 or each.splits_backward):
        for rank in range(schedule.ranks):
            assert order_of(schedule, rank) == schedules.torch_order(schedule, rank)


def test_with_equal_halves_zb_v_waits_only_for_the_first_microbatch():
    schedule = SCHEDULES["zb-v"](4, 2, 12)
    assert schedule.simulate(Times(np.ones((8, 3)), np.zeros(4))).time == 12 * 2 * 3 + 3


def test_the_order_of_1f1b_is_the_one_that_pytorch_runs():
    from unittest.mock import MagicMock

    from torch.distributed.pipelining import Schedule1F1B

    for schedule in (each for each in PLAIN if each.interleave == 1 and each.ranks <= each.microbatches <= 9):
        for rank in range(schedule.ranks):
            stage, ran = MagicMock(num_stages=schedule.ranks, stage_index=rank, is_last=False), []
            stage.forward_one_chunk = lambda at, *_, rank=rank, ran=ran, **__: ran.append((rank, "forward", at))
            stage.backward_one_chunk = lambda at, *_, rank=rank, ran=ran, **__: ran.append((rank, "backward", at))
            for name in ("get_fwd_recv_ops", "get_fwd_send_ops", "get_bwd_recv_ops", "get_bwd_send_ops"):
                getattr(stage, name).return_value = []
            theirs = Schedule1F1B(stage, schedule.microbatches)
            theirs._initialize_stage = lambda *_, **__: None
            theirs._step_microbatches()
            assert [each[:3] for each in order_of(schedule, rank)] == ran


@given(ANY, st.randoms())
def test_the_simulation_is_the_clocks_and_no_path_is_longer(schedule, random):
    times, others = random_times(schedule, random), random_times(schedule, random)
    ends = schedules.finishing_times(schedule, lambda chunk, phase: times.passes[chunk, PHASES.index(phase)])
    run = schedule.simulate(times)
    assert run.finishes.tolist() == (ends + times.updates).tolist()
    assert run.critical_path.length(times) == run.time
    paths = [*schedule.simulate(others).long_paths(), *schedule.own_work, *schedule.usual_paths]
    assert max(each.length(times) for each in paths) <= run.time


@given(ANY, st.randoms())
def test_waits_give_the_step_with_all_microbatches_and_no_more_with_few(schedule, random):
    times = random_times(schedule, random)

    def by_waits(microbatches):
        earlier, later, passes, last = waits_of(schedule, frozenset(microbatches))
        lengths, ends, before = passes @ times.passes.ravel(), np.zeros(later.max() + 1), None
        while before is None or (ends > before).any():
            before = ends.copy()
            np.maximum.at(ends, later, np.where(earlier == START, 0, before[earlier]) + lengths)
        return (ends[last] + times.updates).max()

    assert by_waits(schedule.landmarks) <= by_waits(range(schedule.microbatches)) == schedule.simulate(times).time


@given(ANY)
def test_what_is_in_flight_at_the_first_backward_pass(schedule):
    for rank in range(schedule.ranks):
        warm_up = list(itertools.takewhile(lambda each: each[1] == "forward", schedules.passes(schedule, rank)))
        for chunk in schedule.chunks_of(rank):
            assert schedule.in_flight[chunk] == sum(each[0] == chunk for each in warm_up)


@given(ANY, st.randoms())
def test_memory_peaks_at_one_of_the_moments(schedule, random):
    saved, pending, *working = np.array([[random.randint(0, 9) for _ in range(schedule.chunks)] for _ in range(5)])
    pending, working = pending * schedule.splits_backward, dict(zip(PHASES, working, strict=True))
    for rank in range(schedule.ranks):
        held = peak = 0
        for chunk, phase, _, _ in schedules.passes(schedule, rank):
            held -= saved[chunk] * (phase == "backward") + pending[chunk] * (phase == "weight")
            peak = max(peak, held + working[phase][chunk])
            held += saved[chunk] * (phase == "forward") + pending[chunk] * (phase == "backward")
        own = schedule.chunks_of(rank)
        assert peak == max(
            saved[own] @ each.saved + pending[own] @ each.pending + working[each.phase][each.chunk]
            for each in schedule.moments(rank)
        )


@given(ANY)
def test_every_crowd_is_really_in_flight_at_some_time(schedule):
    for rank in range(schedule.ranks):
        counts, seen, own = np.zeros((2, schedule.chunks)), [], schedule.chunks_of(rank)
        for chunk, phase, _, _ in schedules.passes(schedule, rank):
            if chunk == 0 and schedule.splits_backward:  # It keeps all that it saved until the second half.
                counts[0, 0] += (phase == "forward") - (phase == "weight")
            else:
                counts[0, chunk] += (phase == "forward") - (phase == "backward")
                counts[1, chunk] += ((phase == "backward") - (phase == "weight")) * schedule.splits_backward
            seen.append(counts[:, own].tolist())
        assert all(np.array(crowd)[:, own].tolist() in seen for crowd in schedule.crowds)
