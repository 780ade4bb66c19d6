"""What a plan would gain from the switches that only some frameworks have."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardsat.plans.records import SpeedUp
from shardsat.sharding.layout import local_elements
from shardsat.sharding.moves import Collective
from shardsat.space.overlap import OVERLAPS, hidden_shares
from shardsat.space.price import Price, RankPrice
from shardsat.space.problem import Problem

# Of the step.
_WORTH_A_WORD = 0.02
# Only these can be cut into pieces that arrive while the same microbatch's product runs.
_IN_PIECES = (Collective.ALL_GATHER, Collective.REDUCE_SCATTER)


def speed_ups(problem: Problem, price: Price) -> list[SpeedUp]:
    """Each alone, on the busiest rank, with the layouts as they are."""
    saved = Counter[str]()
    for option, time in _savings(problem, price.slowest) if problem.schedule.program.trained else ():
        saved[option] += time
    most = {option: min(time, price.slowest.compute) for option, time in saved.most_common()}
    return [SpeedUp(option, time / 1e9) for option, time in most.items() if time > _WORTH_A_WORD * price.time]


def _savings(problem: Problem, rank: RankPrice) -> Iterator[tuple[str, int]]:
    schedule, costs, streams = problem.schedule, problem.costs, problem.streams
    shares, can_pair = hidden_shares(tuple(OVERLAPS), schedule.program.software), schedule.program.microbatches > 1
    unused = {purpose: option for option, purpose in OVERLAPS.items() if not streams.hidden[purpose]}
    with_deepep = replace(problem, streams=streams._replace(sends_tokens_once=True))
    for move, hop in rank.hops:
        purpose, time = schedule.purposes[schedule.port.tensor[move.target]], hop.traffic.nanoseconds
        if (option := unused.get(purpose)) and (can_pair if option == "ep_overlap" else hop.collective in _IN_PIECES):
            yield option, int(shares[purpose] * time)
        tensor, packing, _ = with_deepep.cargo_at(move.target)
        if packing.routes and costs.hardware.runs_deepep and not streams.sends_tokens_once:
            asked = hop.collective, hop.axes, local_elements(tensor, hop.before, problem.mesh) * tensor.item_bytes
            yield (
                "dispatcher",
                time - time * costs.traffic(*asked, packing).nanoseconds // costs.traffic(*asked).nanoseconds,
            )
