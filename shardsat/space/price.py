"""The one function that prices a plan, whoever made it. It reads no table of the solver's."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from shardsat.cost.model import PLAIN, Strategy, Traffic
from shardsat.cost.routes import Hop, Route
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.moves import Collective
from shardsat.space.memory import ALWAYS, Category
from shardsat.space.options import Objective
from shardsat.space.overlap import Charge
from shardsat.space.problem import Problem
from shardsat.space.timeline import Move


@dataclass(frozen=True)
class Price:
    """Per device and step. Times are in nanoseconds."""

    strategies: list[Strategy]
    op_times: list[int]
    """These two are by step. The times are over all microbatches."""
    hops: list[tuple[Move, Hop]]
    """Every collective, in order, with its traffic over all microbatches, less what compute hides. No slices."""
    at_peak: list[tuple[str, Category, int]]
    """The bytes that are live at the peak, by tensor."""
    hidden: int
    """The communication time that is taken to overlap compute."""
    blocks: list[tuple[int, int, int, Category, int]]
    """All that is ever held: the port, the first point and the one after the last, the category and the bytes."""

    @property
    def compute(self) -> int:
        return sum(self.op_times)

    @property
    def communication(self) -> int:
        return sum(hop.traffic.nanoseconds for _, hop in self.hops)

    @property
    def time(self) -> int:
        return self.compute + self.communication

    @property
    def bytes_sent(self) -> int:
        return sum(hop.traffic.bytes_sent for _, hop in self.hops)

    @property
    def peak(self) -> int:
        return sum(size for _, _, size in self.at_peak)

    @property
    def memory(self) -> dict[str, int]:
        totals = dict.fromkeys(get_args(Category), 0)
        for _, category, size in self.at_peak:
            totals[category] += size
        return totals

    def cost(self, objective: Objective) -> int:
        return self.time if objective == "time" else self.bytes_sent if objective == "bytes" else self.peak

    def weighed(self, problem: Problem) -> int:
        """What the problem's solver minimises."""
        per_nanosecond, per_byte = problem.weights
        return self.peak if problem.objective == "memory" else self.time * per_nanosecond + self.bytes_sent * per_byte


def price(problem: Problem, layouts: Sequence[Layout], variants: Sequence[str] = ()) -> Price:
    """`layouts` has one entry for each port of the schedule, and `variants` one for each step unless all are plain."""
    schedule, program = problem.schedule, problem.schedule.program
    elements_of = functools.cache(functools.partial(local_elements, mesh=problem.mesh))
    strategies = [
        problem.costs.strategy(step.node.signature, tuple(layouts[port] for port in slot.ports), variant)
        for step, slot, variant in zip(program.steps, schedule.slots, variants or itertools.repeat(PLAIN), strict=False)
    ]
    op_times = [
        strategy.nanoseconds * program.repeats(step.phase)
        for strategy, step in zip(strategies, program.steps, strict=True)
    ]
    blocks: list[tuple[int, int, int, Category, int]] = [
        (port, start, end, category, elements_of(problem.type_at(port), layouts[port]) * item_bytes)
        for port, twin, start, end, category, item_bytes in problem.holdings
        if twin == ALWAYS or layouts[twin] != layouts[port]
    ]
    blocks += [
        (slot.results[0], slot.point, slot.point + 1, "temporaries", strategy.scratch_bytes)
        for strategy, slot in zip(strategies, schedule.slots, strict=True)
        if strategy.scratch_bytes
    ]
    routes = [
        (move, problem.router.route(problem.cargo_at(move.target), layouts[move.source], layouts[move.target]))
        for move in schedule.moves
        if layouts[move.source] != layouts[move.target]
    ]
    blocks += [(move.target, move.point, move.point + 1, "temporaries", route.scratch) for move, route in routes]
    streams = _Streams(problem, strategies, routes)
    hops = [
        (move, hop)
        for move, route in routes
        for hop in streams.charged(move, route)
        if hop.collective is not Collective.SLICE
    ]
    traffic = sum(route.nanoseconds * program.repeats(move.phase) for move, route in routes)
    hidden = traffic - sum(hop.traffic.nanoseconds for _, hop in hops)

    changes = [0] * (schedule.horizon + 1)
    for _, start, end, _, size in blocks:
        changes[start] += size
        changes[end] -= size
    live = list(itertools.accumulate(changes))
    peak = live.index(max(live))
    at_peak = [
        (schedule.ports[port].tensor, category, size)
        for port, start, end, category, size in blocks
        if start <= peak < end
    ]
    return Price(strategies, op_times, hops, at_peak, hidden, blocks)


class _Streams:
    """In each window, the traffic that compute does not hide. It is shared out among the hops there, by their times."""

    def __init__(self, problem: Problem, strategies: list[Strategy], routes: list[tuple[Move, Route]]) -> None:
        self._problem = problem
        steps = zip(problem.schedule.program.steps, strategies, strict=True)
        compute = self._loads((problem.op_charge(step.phase), strategy.nanoseconds) for step, strategy in steps)
        self._traffic = self._loads((problem.charge(move), route.nanoseconds) for move, route in routes)
        self._excess = [max(0, traffic - cover) for traffic, cover in zip(self._traffic, compute, strict=True)]
        self._passed = [0] * len(compute)

    def _loads(self, times: Iterable[tuple[Charge, int]]) -> list[int]:
        loads = [0] * len(self._problem.windows)
        for (charge, time), count in Counter(times).items() if loads else ():
            for window, repeats in charge.windows:
                loads[window] += charge.beside(time) * repeats * count
        return loads

    def charged(self, move: Move, route: Route) -> list[Hop]:
        """A move's time is rounded once, so each hop gets the growth of the rounded running total."""
        charge, hops = self._problem.charge(move), []
        if charge == Charge():
            return route.hops
        elapsed = itertools.accumulate((hop.traffic.nanoseconds for hop in route.hops), initial=0)
        for hop, (before, after) in zip(route.hops, itertools.pairwise(elapsed), strict=True):
            time, beside = charge.exposed(after) - charge.exposed(before), charge.beside(after) - charge.beside(before)
            time += sum(self._not_hidden(window, beside * repeats) for window, repeats in charge.windows)
            hops.append(hop._replace(traffic=Traffic(time, hop.traffic.bytes_sent * charge.repeats)))
        return hops

    def _not_hidden(self, window: int, load: int) -> int:
        excess, traffic, before = self._excess[window], self._traffic[window], self._passed[window]
        self._passed[window] += load
        return (before + load) * excess // traffic - before * excess // traffic if excess else 0
