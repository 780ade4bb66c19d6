"""The one function that prices a plan, whoever made it. It reads no table of the solver's."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np

from shardsat.cost.model import PLAIN, Strategy, Traffic
from shardsat.cost.routes import Hop, Route
from shardsat.pipeline.schedule import PHASES, PipelineSchedule
from shardsat.pipeline.simulation import Path, Simulation, Times
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.moves import Collective
from shardsat.space.memory import ALWAYS, Category
from shardsat.space.options import Objective
from shardsat.space.overlap import Charge
from shardsat.space.paths import Lead, Part, Stream, TimedPath
from shardsat.space.problem import Problem
from shardsat.space.ranks import Rank
from shardsat.space.timeline import Move
from shardsat.step.program import Pass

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
    passes: dict[tuple[int, Pass], int]
    """By chunk and phase, for one microbatch."""
    update: int
    """All that it does once a step."""
    leads: dict[Pass, Lead]
    at_peak: list[tuple[str, Category, int]]
    """The bytes that are live at the peak, by tensor."""
    blocks: list[Block]
    """All that is ever held, on the rank's timeline."""

    @cached_property
    def communication(self) -> int:
        return sum(each.traffic.nanoseconds for each in self._transfers)

    @property
    def busy(self) -> int:
        return self.compute + self.communication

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
        return self.peak if problem.objective == "memory" else self.busy * per_nanosecond + self.bytes_sent * per_byte


@dataclass(frozen=True)
class Price:
    """The time is the schedule's. Every other figure is that of the rank where it is highest."""

    ranks: list[RankPrice]
    pipeline: PipelineSchedule

    @cached_property
    def _passes(self) -> list[list[int]]:
        owners = map(self.ranks.__getitem__, self.pipeline.owners)
        return [[own.passes.get((chunk, phase), 0) for phase in PHASES] for chunk, own in enumerate(owners)]

    @cached_property
    def times(self) -> Times:
        return Times(np.array(self._passes, dtype=float), np.array([each.update for each in self.ranks], dtype=float))

    def simulated(self) -> Simulation:
        return self.pipeline.simulate(self.times)

    def timed(self, path: Path) -> TimedPath:
        leads = {(rank, phase): lead for rank, own in enumerate(self.ranks) for phase, lead in own.leads.items()}
        return TimedPath.of(path, self.pipeline, leads)

    @property
    def slowest(self) -> RankPrice:
        return max(self.ranks, key=lambda each: each.busy)

    @property
    def fullest(self) -> RankPrice:
        return max(self.ranks, key=lambda each: each.peak)

    @cached_property
    def time(self) -> int:
        if len(self.ranks) == 1:
            return self.ranks[0].busy
        # Added up again in whole numbers, which no size rounds.
        counts, updates = self.simulated().critical_path
        taken = zip(counts.ravel().tolist(), itertools.chain(*self._passes), strict=True)
        return sum(int(count) * time for count, time in taken) + self.ranks[updates.argmax()].update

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
        if problem.objective == "time" and problem.byte_weight is None:
            return self.time
        return max(each.weighed(problem) for each in self.ranks)


def price(problem: Problem, layouts: Sequence[Layout], variants: Mapping[int, str] = {}) -> Price:
    """`layouts` has one entry for each port of the schedule, and `variants` one for each step that is not plain."""
    return Price([price_rank(problem, rank, layouts, variants) for rank in problem.ranks], problem.pipeline)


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
    streams = _Streams(problem, _spent(problem, rank, strategies, routes, sent))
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
        compute=sum(
            each.nanoseconds * program.repeats(program.steps[index].phase) for index, each in strategies.items()
        ),
        hops=hops,
        exchanges=exchanges,
        hidden=traffic - sum(hop.traffic.nanoseconds for _, hop in hops),
        passes=streams.passes(problem.pipeline.chunks_of(rank.number)),
        update=streams.update,
        leads=streams.leads,
        at_peak=[(schedule.ports[port].tensor, kind, size) for port, kind, size in _at_peak(blocks, rank.horizon)],
        blocks=blocks,
    )


def _sent_between_stages(problem: Problem, rank: Rank, strategies: dict[int, Strategy]) -> list[Exchange]:
    """For one microbatch. The bytes count for the rank that they leave."""
    schedule, found = problem.schedule, []
    for index in rank.steps if len(problem.ranks) > 1 else ():
        if (node := schedule.program.steps[index].node).signature.peers:
            time, size = problem.sent_by(node, strategies[index])
            is_sender = problem.pipeline.owner(schedule.chunks[schedule.slots[index].operands[0]]) == rank.number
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


Spent = Counter[tuple[Part, Charge, int]]
"""How often each time occurs, in one microbatch or in the update."""


def _spent(
    problem: Problem,
    rank: Rank,
    strategies: dict[int, Strategy],
    routes: list[tuple[Move, Route]],
    sent: list[Exchange],
) -> Spent:
    steps, is_cut = problem.schedule.program.steps, len(problem.ranks) > 1
    ops = Counter(
        (problem.chunk_on(rank, index) if is_cut else 0, steps[index].phase, strategy.nanoseconds)
        for index, strategy in strategies.items()
    )
    spent: Spent = Counter(
        {
            (Part(chunk, phase, Stream.COMPUTE), problem.op_charge(phase), time): count
            for (chunk, phase, time), count in ops.items()
        }
    )
    spent.update((problem.part_of(move), problem.charge(move), route.nanoseconds) for move, route in routes)
    for index, traffic in sent:
        part = Part(problem.chunk_on(rank, index), steps[index].phase, Stream.EXPOSED)
        spent[part, problem.exposed_charge(part.phase), traffic.nanoseconds] += 1
    return spent


class _Streams:
    """In each window, the traffic that compute does not hide. It is shared out among the hops there, by their times."""

    def __init__(self, problem: Problem, spent: Spent) -> None:
        self._problem = problem
        self._own: Counter[tuple[int, Pass]] = Counter()
        """By chunk and phase, a pass's time if compute hides all the traffic that it may."""
        beside: Counter[tuple[Pass, Stream]] = Counter()
        self.update = 0
        for ((chunk, phase, stream), charge, time), count in spent.items():
            share = charge.beside(time) * count
            beside[phase, stream] += share * bool(charge.windows)
            if phase == "update" or stream is Stream.ONCE:
                self.update += time * count - share
            else:
                self._own[chunk, phase] += time * count - share * (stream is not Stream.COMPUTE)
        self._beyond = {phase: beside[phase, Stream.TRAFFIC] - beside[phase, Stream.COMPUTE] for phase in PHASES}
        self.leads: dict[Pass, Lead] = {}
        for phase, beyond in self._beyond.items():
            self.leads[phase] = Lead(beyond > 0, beyond + beside[phase, Stream.ONCE] > 0)
            self.update += max(0, beyond + beside[phase, Stream.ONCE]) - max(0, beyond)
        self._traffic, self._excess = [], []
        for phase, repeats, is_at_an_end in problem.windows:
            self._traffic.append(repeats * beside[phase, Stream.TRAFFIC] + is_at_an_end * beside[phase, Stream.ONCE])
            self._excess.append(max(0, self._traffic[-1] - repeats * beside[phase, Stream.COMPUTE]))
        self._passed = [0] * len(problem.windows)

    def passes(self, chunks: list[int]) -> dict[tuple[int, Pass], int]:
        """Traffic runs on from one chunk's pass to the next, so all of a rank's chunks bear its excess alike."""
        return {
            (chunk, phase): self._own[chunk, phase] + (max(0, beyond) + turn) // len(chunks)
            for phase, beyond in self._beyond.items()
            for turn, chunk in enumerate(chunks)
        }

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
