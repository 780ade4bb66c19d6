"""What each rank of a pipeline runs and holds. With no pipeline, one rank has it all.

A rank's timeline is the passes during which its memory can peak, one after the other, and then the update. During
each, what the other microbatches in flight have saved is held too.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.space.memory import Holding
from shardsat.space.timeline import Move, Schedule
from shardsat.step.program import Pass, Program


@dataclass(eq=False)
class Rank:
    number: int
    steps: list[int] = field(default_factory=list)
    """A send is a step of both of its ranks."""
    moves: list[Move] = field(default_factory=list)
    free_ports: list[int] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)
    """On the rank's own timeline."""
    horizon: int = 0
    shifts: dict[tuple[int, Pass], list[int]] = field(default_factory=dict)
    """For each chunk and pass, from the schedule's points to each of their places on the timeline."""

    def places(self, chunk: int, phase: Pass, point: int) -> list[int]:
        return [point + shift for shift in self.shifts[chunk, phase]] if self.shifts else [point]


def pipeline_of(program: Program) -> PipelineSchedule:
    return OneFOneB(program.pipeline.ranks, program.pipeline.interleave, program.microbatches)


def ranks_of(schedule: Schedule, holdings: list[Holding]) -> list[Rank]:
    program, count = schedule.program, schedule.program.pipeline.ranks
    if count == 1:
        steps, ports = list(range(len(program.steps))), list(schedule.stages.values())
        return [Rank(0, steps, schedule.moves, ports, holdings, schedule.horizon)]
    ranks, chunks, pipeline = [Rank(number) for number in range(count)], schedule.chunks, pipeline_of(program)
    owners = [ranks[rank] for rank in pipeline.owners]
    points: dict[tuple[int, Pass], list[int]] = defaultdict(list)
    for index, (step, slot) in enumerate(zip(program.steps, schedule.slots, strict=True)):
        for chunk in {chunks[slot.ports[0]], chunks[slot.ports[-1]]}:
            owners[chunk].steps.append(index)
            points[chunk, step.phase].append(slot.point)
    for move in schedule.moves:
        owners[chunks[move.target]].moves.append(move)
        points[chunks[move.target], move.phase].append(move.point)
    for port in schedule.stages.values():
        owners[chunks[port]].free_ports.append(port)
    spans = defaultdict(lambda: range(schedule.horizon, schedule.horizon), {
        key: range(min(own), max(own) + 1) for key, own in points.items()
    })  # fmt: skip
    by_chunk: dict[int, list[Holding]] = defaultdict(list)
    for holding in holdings:
        by_chunk[chunks[holding.port]].append(holding)
    for rank in ranks:
        _lay_out(rank, schedule, pipeline, spans, by_chunk)
    return ranks


def _lay_out(
    rank: Rank,
    schedule: Schedule,
    pipeline: PipelineSchedule,
    spans: dict[tuple[int, Pass], range],
    by_chunk: dict[int, list[Holding]],
) -> None:
    own, passes = pipeline.chunks_of(rank.number), pipeline.moments(rank.number)
    rank.shifts = {(chunk, phase): [] for chunk in own for phase in ("forward", "backward", "update")}
    ends = [0]
    stretches: list[tuple[int, Pass]] = [(each.chunk, each.phase) for each in passes]
    stretches += [(chunk, "update") for chunk in own]
    for chunk, phase in stretches:
        rank.shifts[chunk, phase].append(ends[-1] - spans[chunk, phase].start)
        ends.append(ends[-1] + len(spans[chunk, phase]))
    rank.horizon = ends[-1]
    for turn, chunk in enumerate(own):
        waiting = _runs([each.others[turn] for each in passes], ends)
        shown = [(spans[key], shift) for key, shifts in rank.shifts.items() if key[0] == chunk for shift in shifts]
        done, back = spans[chunk, "forward"].stop, spans[chunk, "backward"].start
        for holding in by_chunk[chunk]:
            port, twin, start, end, category, size = holding
            if holding.is_resident or (start, end) == (schedule.update_point, schedule.horizon):
                rank.holdings.append(holding._replace(start=start and ends[len(passes)], end=rank.horizon))
                continue
            for span, shift in shown:
                if (first := max(start, span.start)) < (stop := min(end, span.stop)):
                    rank.holdings.append(Holding(port, twin, first + shift, stop + shift, category, size))
            if end > back and (start < done or (start == done and schedule.ports[port].role == "saved")):
                rank.holdings += [Holding(port, twin, *run, category, size * times) for run, times in waiting]


def _runs(counts: list[int], ends: list[int]) -> list[tuple[tuple[int, int], int]]:
    """The stretches of the timeline over which a count stays the same and is not zero, each with the count."""
    found, at = [], 0
    for count, run in itertools.groupby(counts):
        length = len(list(run))
        if count:
            found.append(((ends[at], ends[at + length]), count))
        at += length
    return found
