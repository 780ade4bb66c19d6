"""The one function that prices a plan, whoever made it. It reads no table of the solver's."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

from shardsat.cost.model import PLAIN, Strategy, Traffic
from shardsat.cost.routes import Hop, Route
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.moves import Collective
from shardsat.space.memory import ALWAYS, Category
from shardsat.space.options import Objective
from shardsat.space.overlap import NO_BUBBLE, Charge
from shardsat.space.problem import Problem
from shardsat.space.ranks import Rank
from shardsat.space.timeline import Move

PortLayouts = Sequence[Layout] | Mapping[int, Layout]
Block = tuple[int, int, int, Category, int]
"""A port, the first point and the one after the last, the category and the bytes."""


class Exchange(NamedTuple):
    """A rank's part in an op that reaches another stage, over all microbatches."""

    step: int
    traffic: Traffic


@dataclass(frozen=True)
class RankPrice:
    """Per device of one rank, and step. Times are in nanoseconds."""

    strategies: dict[int, Strategy]
    """By step."""
    compute: int
    hops: list[tuple[Move, Hop]]
    """Every collective, in order, with its traffic over all microbatches, less what compute hides. No slices."""
    exchanges: list[Exchange]
    hidden: int
    """The communication time that is taken to overlap compute."""
    bubble: int
    at_peak: list[tuple[str, Category, int]]
    """The bytes that are live at the peak, by tensor."""
    blocks: list[Block]
    """All that is ever held, on the rank's timeline."""

    @cached_property
    def communication(self) -> int:
        return sum(each.traffic.nanoseconds for each in self._transfers)

    @property
    def time(self) -> int:
        return self.compute + self.communication + self.bubble

    @cached_property
    def bytes_sent(self) -> int:
        return sum(each.traffic.bytes_sent for each in self._transfers)

    @cached_property
    def peak(self) -> int:
        return sum(size for _, _, size in self.at_peak)

    @property
    def memory(self) -> dict[str, int]:
        totals = dict.fromkeys(get_args(Category), 0)
        for _, category, size in self.at_peak:
            totals[category] += size
        return totals

    @property
    def _transfers(self) -> list[Hop | Exchange]:
        return [*(hop for _, hop in self.hops), *self.exchanges]

    def weighed(self, problem: Problem) -> int:
        per_nanosecond, per_byte = problem.weights
        return self.peak if problem.objective == "memory" else self.time * per_nanosecond + self.bytes_sent * per_byte


@dataclass(frozen=True)
class Price:
    """Each figure is that of the rank where it is highest."""

    ranks: list[RankPrice]

    @property
    def slowest(self) -> RankPrice:
        return max(self.ranks, key=lambda each: each.time)

    @property
    def fullest(self) -> RankPrice:
        return max(self.ranks, key=lambda each: each.peak)

    @property
    def time(self) -> int:
        return self.slowest.time

    @property
    def bytes_sent(self) -> int:
        return max(each.bytes_sent for each in self.ranks)

    @property
    def peak(self) -> int:
        return self.fullest.peak

    def cost(self, objective: Objective) -> int:
        return self.time if objective == "time" else self.bytes_sent if objective == "bytes" else self.peak

    def weighed(self, problem: Problem) -> int:
        """What the problem's solver minimises."""
        return max(each.weighed(problem) for each in self.ranks)


def price(problem: Problem, layouts: Sequence[Layout], variants: Mapping[int, str] = {}) -> Price:
    """`layouts` has one entry for each port of the schedule, and `variants` one for each step that is not plain."""
    return Price([price_rank(problem, rank, layouts, variants) for rank in problem.ranks])


def price_rank(problem: Problem, rank: Rank, layouts: PortLayouts, variants: Mapping[int, str] = {}) -> RankPrice:
    """Reads the layouts of the rank's own ports alone."""
    schedule, program = problem.schedule, problem.schedule.program
    strategies = {
        index: problem.costs.strategy(
            program.steps[index].node.signature,
            tuple([layouts[port] for port in schedule.slots[index].ports]),
            variants.get(index, PLAIN),
        )
        for index in rank.steps
    }
    routes = [
        (move, problem.router.route(problem.cargo_at(move.target), layouts[move.source], layouts[move.target]))
        for move in rank.moves
        if layouts[move.source] != layouts[move.target] and not layouts[move.target].is_absent
    ]
    sent = _sent_between_stages(problem, rank, strategies)
    computing = Counter(
        (problem.op_charge(program.steps[index].phase), strategy.nanoseconds) for index, strategy in strategies.items()
    )
    moving = Counter((problem.charge(move), route.nanoseconds) for move, route in routes)
    moving.update((problem.exposed_charge(program.steps[index].phase), each.nanoseconds) for index, each in sent)
    streams = _Streams(problem, _while_busy(computing), _while_busy(moving))
    hops = [
        (move, hop)
        for move, route in routes
        for hop in streams.charged(move, route)
        if hop.collective is not Collective.SLICE
    ]
    exchanges = [
        Exchange(index, Traffic(*(each * program.repeats(program.steps[index].phase) for each in traffic)))
        for index, traffic in sent
    ]
    traffic = sum(route.nanoseconds * program.repeats(move.phase) for move, route in routes)
    blocks = _blocks(problem, rank, layouts, strategies, routes)
    return RankPrice(
        strategies=strategies,
        compute=sum(time * charge.repeats * count for (charge, time), count in computing.items()),
        hops=hops,
        exchanges=exchanges,
        hidden=traffic - sum(hop.traffic.nanoseconds for _, hop in hops),
        bubble=_Streams(problem, computing, moving).time - streams.time,
        at_peak=[(schedule.ports[port].tensor, kind, size) for port, kind, size in _at_peak(blocks, rank.horizon)],
        blocks=blocks,
    )


def _sent_between_stages(problem: Problem, rank: Rank, strategies: dict[int, Strategy]) -> list[Exchange]:
    """For one microbatch. The bytes count for the rank that they leave."""
    schedule, found = problem.schedule, []
    for index in rank.steps if len(problem.ranks) > 1 else ():
        if (node := schedule.program.steps[index].node).signature.peers:
            time, size = problem.sent_by(node, strategies[index])
            is_sender = schedule.chunks[schedule.slots[index].operands[0]] % len(problem.ranks) == rank.number
            found.append(Exchange(index, Traffic(time, size * is_sender)))
    return found


def _blocks(
    problem: Problem,
    rank: Rank,
    layouts: PortLayouts,
    strategies: dict[int, Strategy],
    routes: list[tuple[Move, Route]],
) -> list[Block]:
    schedule = problem.schedule
    elements_of = functools.cache(functools.partial(local_elements, mesh=problem.mesh))
    blocks = [
        (port, start, end, category, elements_of(problem.type_at(port), layouts[port]) * item_bytes)
        for port, twin, start, end, category, item_bytes in rank.holdings
        if (twin == ALWAYS or layouts[twin] != layouts[port]) and not layouts[port].is_absent
    ]
    scratch = [
        (schedule.slots[index].results[0], schedule.program.steps[index].phase, schedule.slots[index].point, size)
        for index, strategy in strategies.items()
        if (size := strategy.scratch_bytes)
    ]
    scratch += [(move.target, move.phase, move.point, route.scratch) for move, route in routes if route.scratch]
    for port, phase, point, size in scratch:
        blocks += [(port, at, at + 1, "temporaries", size) for at in rank.places(schedule.chunks[port], phase, point)]
    return blocks


def _at_peak(blocks: list[Block], horizon: int) -> list[tuple[int, Category, int]]:
    changes = [0] * (horizon + 1)
    for _, start, end, _, size in blocks:
        changes[start] += size
        changes[end] -= size
    live = list(itertools.accumulate(changes))
    peak = live.index(max(live))
    return [(port, category, size) for port, start, end, category, size in blocks if start <= peak < end]


Times = Counter[tuple[Charge, int]]


def _while_busy(times: Times) -> Times:
    busy: Times = Counter()
    for (charge, time), count in times.items():
        busy[charge._replace(bubble=NO_BUBBLE), time] += count
    return busy


class _Streams:
    """In each window, the traffic that compute does not hide. It is shared out among the hops there, by their times."""

    def __init__(self, problem: Problem, computing: Times, moving: Times) -> None:
        self._problem = problem
        compute, self._traffic = self._loads(computing.items()), self._loads(moving.items())
        self._excess = [max(0, traffic - cover) for traffic, cover in zip(self._traffic, compute, strict=True)]
        self._passed = [0] * len(compute)
        exposed = sum(charge.exposed(time) * count for (charge, time), count in (computing + moving).items())
        self.time: int = exposed + sum(compute) + sum(self._excess)

    def _loads(self, times: Iterable[tuple[tuple[Charge, int], int]]) -> list[int]:
        loads = [0] * len(self._problem.windows)
        for (charge, time), count in times:
            for window, load in charge.loads(time):
                loads[window] += load * count
        return loads

    def charged(self, move: Move, route: Route) -> list[Hop]:
        """A move's time is rounded once, so each hop gets the growth of the rounded running total."""
        charge, hops = self._problem.charge(move)._replace(bubble=NO_BUBBLE), []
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
