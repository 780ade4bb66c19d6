"""Schedules, against a clock that runs them event by event, and against PyTorch's."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardsat.pipeline.one_f_one_b import OneFOneB, can_interleave
from shardsat.pipeline.schedule import PHASES
from shardsat.pipeline.simulation import Times
from shardsat.pipeline.waits import START, waits_of
from tests.oracles import schedules

SCHEDULES = [
    OneFOneB(ranks, chunks, count)
    for ranks, chunks, count in itertools.product(range(2, 6), range(1, 4), range(1, 26))
    if chunks == 1 or can_interleave(ranks, count)
]


def sizes(schedule):
    return schedule.ranks, schedule.interleave, schedule.microbatches


def random_times(schedule, random):
    passes = [[random.randint(0, 9), random.randint(1, 9)] for _ in range(schedule.chunks)]
    return Times(np.array(passes, float), np.array([random.randint(0, 30) for _ in range(schedule.ranks)], float))


def test_the_order_of_passes_and_the_time_of_equal_chunks():
    for schedule in SCHEDULES:
        ranks, chunks, count = sizes(schedule)
        for rank in range(ranks):
            assert schedule.actions(rank) == schedules.passes(ranks, chunks, count, rank)
        equal = Times(np.tile([1.0, 2.0], (schedule.chunks, 1)), np.zeros(ranks))
        assert schedule.simulate(equal).time == 3 * (count * chunks + ranks - 1)


def torch_order(kind, schedule, rank):
    """With stand-ins for the stages, which would need a process group."""
    stages = [
        SimpleNamespace(
            num_stages=schedule.chunks, group_size=schedule.ranks, group_rank=rank, stage_index=chunk, submod=None
        )
        for chunk in schedule.chunks_of(rank)
    ]
    if schedule.interleave > 1:
        order = kind(stages, schedule.microbatches).pipeline_order
    else:
        order = kind(stages[0], schedule.microbatches).pipeline_order
    phases = {"FORWARD": "forward", "FULL_BACKWARD": "backward"}
    return [
        (each.stage_index, phases[each.computation_type.name], each.microbatch_index) for each in order[rank] if each
    ]


@pytest.mark.xdist_group("torch")
def test_the_order_of_interleaved_passes_is_pytorchs():
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    for schedule in (each for each in SCHEDULES if each.interleave > 1):
        for rank in range(schedule.ranks):
            assert schedule.actions(rank) == torch_order(ScheduleInterleaved1F1B, schedule, rank)


@pytest.mark.xdist_group("torch")
def test_the_order_of_1f1b_is_the_one_that_pytorch_runs():
    from unittest.mock import MagicMock

    from torch.distributed.pipelining import Schedule1F1B

    for schedule in (each for each in SCHEDULES if each.interleave == 1 and each.ranks <= each.microbatches <= 9):
        for rank in range(schedule.ranks):
            stage, ran = MagicMock(num_stages=schedule.ranks, stage_index=rank, is_last=False), []
            stage.forward_one_chunk = lambda at, *_, rank=rank, ran=ran, **__: ran.append((rank, "forward", at))
            stage.backward_one_chunk = lambda at, *_, rank=rank, ran=ran, **__: ran.append((rank, "backward", at))
            for name in ("get_fwd_recv_ops", "get_fwd_send_ops", "get_bwd_recv_ops", "get_bwd_send_ops"):
                getattr(stage, name).return_value = []
            theirs = Schedule1F1B(stage, schedule.microbatches)
            theirs._initialize_stage = lambda *_, **__: None
            theirs._step_microbatches()
            assert schedule.actions(rank) == ran


@given(st.sampled_from(SCHEDULES), st.randoms())
def test_the_simulation_is_the_clocks_and_no_path_is_longer(schedule, random):
    times, others = random_times(schedule, random), random_times(schedule, random)
    seconds = {(chunk, phase): own[side] for chunk, own in enumerate(times.passes) for side, phase in enumerate(PHASES)}
    run = schedule.simulate(times)
    assert run.finishes.tolist() == (schedules.finishing_times(*sizes(schedule), seconds) + times.updates).tolist()
    assert run.critical_path.length(times) == run.time
    paths = [*schedule.simulate(others).long_paths(), *schedule.own_work, *schedule.usual_paths]
    assert max(each.length(times) for each in paths) <= run.time


@given(st.sampled_from(SCHEDULES), st.randoms())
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


def test_what_is_in_flight_at_the_first_backward_pass():
    for schedule in SCHEDULES:
        for rank in range(schedule.ranks):
            warm_up = list(
                itertools.takewhile(lambda each: each[1] == "forward", schedules.passes(*sizes(schedule), rank))
            )
            for chunk in schedule.chunks_of(rank):
                assert schedule.in_flight[chunk] == sum(each[0] == chunk for each in warm_up)
