"""What each rank of a pipeline runs and holds. With no pipeline, one rank has it all.

A rank's timeline is the passes during which its memory can peak, one after the other, and then the update. During
each, what the other microbatches in flight have saved is held too, and so is what their deferred halves will read.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from shardsat.base.arrays import borders_of, highest
from shardsat.base.jit import Ints
from shardsat.pipeline.schedule import Moment
from shardsat.space.memory import ACTIVATIONS, Holdings
from shardsat.space.offload import HostWork, Placed
from shardsat.space.timeline import SAVED, Schedule
from shardsat.step.program import Stretch
from shardsat.step.wiring import STRETCHES


@dataclass(eq=False)
class Rank:
    number: int
    steps: Ints
    """A send is a step of both of its ranks."""
    chunks: Ints
    """In which it runs each of those."""
    moves: Ints
    free_ports: Ints
    holdings: Holdings
    """On the rank's own timeline."""
    on_host: Holdings
    """They all count at once, each as often as it can be in flight."""
    host_work: list[HostWork]
    horizon: int = 0
    shifts: dict[tuple[int, Stretch], list[int]] = field(default_factory=dict)
    """For each chunk and pass, from the schedule's points to each of their places on the timeline."""

    def places(self, chunk: int, stretch: Stretch, point: int) -> list[int]:
        return [point + shift for shift in self.shifts[chunk, stretch]] if self.shifts else [point]


def ranks_of(schedule: Schedule, holdings: Holdings, placed: Placed, in_pairs: bool) -> list[Rank]:
    """`in_pairs`, a forward pass runs beside each backward one."""
    program, (first, last), free = schedule.program, schedule.step_chunks, schedule.free_ports
    if program.pipeline.ranks == 1:
        moves = np.arange(len(schedule.move.point))
        return [
            Rank(0, np.arange(len(first)), first, moves, free, holdings, placed.on_host, placed.work, schedule.horizon)
        ]
    pipeline, chunks = program.pipeline, schedule.port_chunks
    sends = np.flatnonzero(first != last)
    steps, step_chunks = np.insert(np.arange(len(first)), sends, sends), np.insert(last, sends, first[sends])
    owned = (
        _by_number(pipeline.owners[each], pipeline.ranks)
        for each in (step_chunks, chunks[schedule.move.target], chunks[free])
    )
    ranks = [
        Rank(number, steps[own], step_chunks[own], moves, free[ports], holdings, placed.on_host, [])
        for number, (own, moves, ports) in enumerate(zip(*owned, strict=True))
    ]
    points, count = np.append(schedule.points[steps], schedule.move.point), pipeline.chunks * len(STRETCHES)
    passes = np.append(step_chunks, chunks[schedule.move.target]) * len(STRETCHES)
    passes += schedule.stretches(np.append(schedule.wiring.phase[steps], schedule.move.phase), points)
    starts, stops = -highest(count, passes, -points, -schedule.horizon), highest(count, passes, points + 1)
    spans = {
        key: range(start, max(start, stop))
        for key, start, stop in zip(
            itertools.product(range(pipeline.chunks), STRETCHES), starts.tolist(), stops.tolist(), strict=True
        )
    }
    by_chunk = list(map(holdings.only, _by_number(chunks[holdings.port], pipeline.chunks)))
    for rank in ranks:
        _lay_out(rank, schedule, passes_at := pipeline.moments(rank.number, in_pairs), spans, by_chunk)
        rank.on_host = _own_on_host(rank, schedule, passes_at)
    for each in placed.work:
        ranks[pipeline.owner(schedule.chunks[each.port])].host_work.append(each)
    return ranks


def _own_on_host(rank: Rank, schedule: Schedule, passes: list[Moment]) -> Holdings:
    parts = []
    for turn, chunk in enumerate(schedule.program.pipeline.chunks_of(rank.number)):
        parts.append(own := rank.on_host.only(schedule.port_chunks[rank.on_host.port] == chunk))
        in_flight = max(each.saved[turn] + (each.chunk == chunk) for each in passes)
        own.item_bytes[own.category == ACTIVATIONS] *= max(1, in_flight)
    return Holdings.joined(parts)


def _by_number(numbers: Ints, count: int) -> list[Ints]:
    """For each number, the indices that have it."""
    return np.split(np.argsort(numbers, kind="stable"), borders_of(np.bincount(numbers, minlength=count))[1:-1])


def _lay_out(
    rank: Rank,
    schedule: Schedule,
    passes: list[Moment],
    spans: dict[tuple[int, Stretch], range],
    by_chunk: list[Holdings],
) -> None:
    own = schedule.program.pipeline.chunks_of(rank.number)
    rank.shifts = {(chunk, phase): [] for chunk in own for phase in STRETCHES}
    ends = [0]
    stretches: list[tuple[int, Stretch]] = [(each.chunk, each.phase) for each in passes]
    stretches += [(chunk, "update") for chunk in own]
    for chunk, phase in stretches:
        rank.shifts[chunk, phase].append(ends[-1] - spans[chunk, phase].start)
        ends.append(ends[-1] + len(spans[chunk, phase]))
    rank.horizon, parts = ends[-1], []
    for turn, chunk in enumerate(own):
        port, _, start, end, *_ = (holdings := by_chunk[chunk]).columns
        stays = holdings.is_resident | ((start == schedule.update_point) & (end == schedule.horizon))
        done, first_half = spans[chunk, "forward"].stop, spans[chunk, "backward"]
        resumed = min(spans[chunk, "weight"].start, schedule.update_point)
        is_saved = (start < done) | ((start == done) & (schedule.port.role[port] == SAVED))
        waits = ~stays & (end > min(first_half.start, resumed)) & is_saved
        pends = ~stays & (end > resumed) & (start <= first_half.stop) & ~schedule.deferred_ports[port]
        # Each is where a holding may be on the timeline: whether it is, from and to when, and how many times.
        places = [(stays, (start > 0) * ends[len(passes)], np.full_like(end, rank.horizon), 1)]
        for phase in STRETCHES:
            first, stop = np.maximum(start, spans[chunk, phase].start), np.minimum(end, spans[chunk, phase].stop)
            places += [(~stays & (first < stop), first + shift, stop + shift, 1) for shift in rank.shifts[chunk, phase]]
        for chosen, counts in ((waits, [each.saved for each in passes]), (pends, [each.pending for each in passes])):
            for run, times in _runs([each[turn] for each in counts], ends):
                places.append((chosen, np.full_like(end, run[0]), np.full_like(end, run[1]), times))
        is_there, starts, stops, copies = (np.array(each) for each in zip(*places, strict=True))
        holding, place = np.nonzero(is_there.T)
        parts.append(part := holdings.only(holding))
        part.start[:], part.end[:] = starts[place, holding], stops[place, holding]
        part.item_bytes *= copies[place]
    rank.holdings = Holdings.joined(parts)


def _runs(counts: list[int], ends: list[int]) -> list[tuple[tuple[int, int], int]]:
    """The stretches of the timeline over which a count stays the same and is not zero, each with the count."""
    found, at = [], 0
    for count, run in itertools.groupby(counts):
        length = len(list(run))
        if count:
            found.append(((ends[at], ends[at + length]), count))
        at += length
    return found
