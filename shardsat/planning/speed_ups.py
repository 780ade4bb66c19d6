"""What a plan would gain from the switches that only some frameworks have."""

from collections import Counter
from dataclasses import replace

from shardsat.plans.records import SpeedUp
from shardsat.sharding.layout import local_elements
from shardsat.sharding.moves import Collective
from shardsat.space.overlap import OVERLAPS
from shardsat.space.price import Price
from shardsat.space.problem import Problem

# Of the step.
_WORTH_A_WORD = 0.02


def speed_ups(problem: Problem, price: Price) -> list[SpeedUp]:
    """Each alone, on the busiest rank, with the layouts as they are and with compute enough to hide behind."""
    schedule, costs, saved = problem.schedule, problem.costs, Counter[str]()
    with_deepep = replace(problem, streams=problem.streams._replace(sends_tokens_once=True))
    by_purpose = {purpose.value: (name, share) for name, (purpose, share) in OVERLAPS.items()}
    for move, hop in price.slowest.hops if schedule.program.trained else ():
        purpose, (tensor, packing, _) = (
            schedule.purposes.item(schedule.port.tensor[move.target]),
            with_deepep.cargo_at(move.target),
        )
        name, share = by_purpose.get(purpose, ("", 0))
        # Only gathers and scatters can be cut into pieces that arrive while a product runs.
        is_in_pieces = hop.collective in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER)
        if not problem.streams.hidden[purpose] and (
            schedule.program.microbatches > 1 if name == "ep_overlap" else is_in_pieces
        ):
            saved[name] += int(share * hop.traffic.nanoseconds)
        if packing.routes and costs.hardware.runs_deepep and not problem.streams.sends_tokens_once:
            size = local_elements(tensor, hop.before, problem.mesh) * tensor.item_bytes
            now, then = (costs.traffic(hop.collective, hop.axes, size, *each).nanoseconds for each in ((), (packing,)))
            saved["dispatcher"] += hop.traffic.nanoseconds * (now - then) // now
    return [SpeedUp(name, time / 1e9) for name, time in saved.most_common() if time > _WORTH_A_WORD * price.time]
