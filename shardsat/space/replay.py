"""A priced pipeline, pass by pass. The step's formula is exact for equal chunks. For others this shows its error."""

from collections import Counter
from typing import NamedTuple

from shardsat.pipeline.passes import Action, replay
from shardsat.space.price import Price
from shardsat.space.problem import Problem
from shardsat.step.program import Pass


class Replayed(NamedTuple):
    passes: dict[Action, tuple[float, float]]
    nanoseconds: float


def replayed(problem: Problem, price: Price) -> Replayed:
    """What a rank does once a step follows its last pass."""
    schedule, program = problem.schedule, problem.schedule.program
    ranks, interleave, _ = program.pipeline
    totals: Counter[tuple[int, Pass]] = Counter()
    for rank, own in enumerate(price.ranks):
        times = [
            (index, each.nanoseconds * program.repeats(program.steps[index].phase))
            for index, each in own.strategies.items()
        ]
        for index, time in [*times, *((index, traffic.nanoseconds) for index, traffic in own.exchanges)]:
            slot = schedule.slots[index]
            chunk = next(schedule.chunks[port] for port in slot.ports if schedule.chunks[port] % ranks == rank)
            totals[chunk, program.steps[index].phase] += time
        for move, hop in own.hops:
            totals[schedule.chunks[move.target], move.phase] += hop.traffic.nanoseconds
    phases: tuple[Pass, ...] = ("forward", "backward")
    chunks = range(ranks * interleave)
    durations = {(chunk, phase): totals[chunk, phase] / program.microbatches for chunk in chunks for phase in phases}
    passes = replay(ranks, interleave, program.microbatches, durations)
    ends = [0.0] * ranks
    for action, (_, end) in passes.items():
        ends[action.chunk % ranks] = end
    once = (sum(totals[chunk, "update"] for chunk in chunks[rank::ranks]) for rank in range(ranks))
    return Replayed(passes, max(end + own for end, own in zip(ends, once, strict=True)))
