"""The one function that prices a plan, whoever made it. It reads no table of the solver's."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, get_args

import numpy as np

from shardsat.base.arrays import NONE, Kinds, borders_of, ints, kinds_of, kinds_of_stretches, numbered, picked, spans
from shardsat.base.jit import Ints
from shardsat.cost.model import PLAIN, Strategy, Traffic
from shardsat.cost.routes import Hop, Route
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import Path, Simulation, Times
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.moves import Collective
from shardsat.space.memory import ALWAYS, CATEGORIES, Category, Holding, Holdings
from shardsat.space.options import Objective
from shardsat.space.overlap import Charge, Stream
from shardsat.space.paths import SIDES, Lead, Part, TimedPath
from shardsat.space.problem import Problem
from shardsat.space.ranks import Rank
from shardsat.space.timeline import Move
from shardsat.step.program import Pass, Stretch
from shardsat.step.wiring import STRETCHES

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
    waiting: int
    """The part of that for which kernels wait for the host."""
    waiting_passes: frozenset[Part]
    moved: Traffic
    """By all moves over all microbatches, less the time that compute hides."""
    listed_hops: Callable[[], Iterator[tuple[Move, Hop]]] = field(compare=False)
    exchanges: list[Exchange]
    hidden: int
    """The communication time that is taken to overlap compute."""
    passes: dict[tuple[int, Stretch], int]
    """By chunk and phase, for one microbatch."""
    update: int
    """All that it does once a step."""
    leads: dict[Pass, Lead]
    at_peak: list[tuple[str, Category, int]]
    """The bytes that are live at the peak, by tensor."""
    held: tuple[Holdings, Ints] = field(compare=False)
    """All that is ever held, on the rank's timeline, and the bytes of each."""
    on_host: int
    offloading: int
    """The time of transfers to and from the host, and of updates there, that compute does not hide."""

    @property
    def blocks(self) -> list[Block]:
        holdings, sizes = self.held
        return [(each.port, *each[2:5], size) for each, size in zip(holdings, sizes.tolist(), strict=True)]

    @cached_property
    def hops(self) -> list[tuple[Move, Hop]]:
        """Every collective of the moves, in order, with its part of what is `moved`. No slices."""
        return list(self.listed_hops())

    @cached_property
    def communication(self) -> int:
        return self.moved.nanoseconds + sum(each.traffic.nanoseconds for each in self.exchanges) + self.offloading

    @property
    def busy(self) -> int:
        return self.compute + self.communication

    @cached_property
    def bytes_sent(self) -> int:
        return self.moved.bytes_sent + sum(each.traffic.bytes_sent for each in self.exchanges)

    @cached_property
    def peak(self) -> int:
        return sum(size for _, _, size in self.at_peak)

    def fits(self, problem: Problem) -> bool:
        return self.peak <= (problem.memory_limit or math.inf) and (
            problem.host_limit is None or self.on_host <= problem.host_limit
        )

    @property
    def memory(self) -> dict[str, int]:
        totals = dict.fromkeys(get_args(Category), 0)
        for _, category, size in self.at_peak:
            totals[category] += size
        return totals

    @property
    def named_at_peak(self) -> list[tuple[str, Category, int]]:
        """As people are told. `at_peak` has the optimizer's state under the gradient that updates it."""
        return [
            (f"{name.removesuffix(':grad')}:optimizer" if category == "optimizer" else name, category, size)
            for name, category, size in self.at_peak
        ]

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
        return [
            [own.passes.get((chunk, phase), 0) for phase in self.pipeline.phases] for chunk, own in enumerate(owners)
        ]

    @cached_property
    def times(self) -> Times:
        return Times(np.array(self._passes, dtype=float), np.array([each.update for each in self.ranks], dtype=float))

    def simulated(self) -> Simulation:
        return self.pipeline.simulate(self.times)

    def timed(self, path: Path) -> TimedPath:
        leads = {(rank, phase): lead for rank, own in enumerate(self.ranks) for phase, lead in own.leads.items()}
        on_the_host = frozenset(part for each in self.ranks for part in each.waiting_passes)
        return TimedPath.of(path, self.pipeline, leads, on_the_host)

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

    @property
    def on_host(self) -> int:
        return max(each.on_host for each in self.ranks)

    def fits(self, problem: Problem) -> bool:
        return all(each.fits(problem) for each in self.ranks)

    def cost(self, objective: Objective) -> int:
        return self.time if objective == "time" else self.bytes_sent if objective == "bytes" else self.peak

    def weighed(self, problem: Problem) -> int:
        """What the problem's solver minimises."""
        if problem.objective == "time" and problem.byte_weight is None:
            return self.time
        return max(each.weighed(problem) for each in self.ranks)


def price(problem: Problem, layouts: Sequence[Layout], variants: Mapping[int, str] = {}) -> Price:
    """`layouts` has one entry for each port of the schedule, and `variants` one for each step that is not plain."""
    lying = _Lying(*numbered(layouts))
    return Price([_Pricer(problem, rank, lying, variants).price() for rank in problem.ranks], problem.pipeline)


def price_rank(problem: Problem, rank: Rank, layouts: Mapping[int, Layout], variants: Mapping[int, str]) -> RankPrice:
    """From the layouts of the rank's own ports alone."""
    (distinct, numbers), at = numbered(layouts.values()), np.full(len(problem.schedule.names), NONE)
    at[ints(layouts)] = numbers
    return _Pricer(problem, rank, _Lying(distinct, at), variants).price()


class _Lying(NamedTuple):
    distinct: list[Layout]
    at: Ints
    """By port, which of them it has."""


Spent = Counter[tuple[Part, Charge, int]]
"""How often each time occurs, in one microbatch or in the update."""


class _Pricer:
    """Equal ops on equal layouts are priced once, and so are equal moves and tensors. Sums are exact."""

    def __init__(self, problem: Problem, rank: Rank, lying: _Lying, variants: Mapping[int, str]) -> None:
        self._problem, self._schedule, self._rank = problem, problem.schedule, rank
        self._layouts, self._at = lying
        self._is_present = np.array([not each.is_absent for each in self._layouts], dtype=np.bool_)
        self._strategies, self._chosen = self._choose_strategies(variants)
        self._moves, self._move_kinds, self._routes = self._find_routes()

    def price(self) -> RankPrice:
        problem, rank, program = self._problem, self._rank, self._schedule.program
        sent, spent = self._sent_between_stages(), self._spent_on_ops()
        compute = sum(
            time * count * charge.repeats
            for (_, charge, time), count in spent.items()
            if charge.stream is not Stream.HOST
        )
        moving, bytes_moved = Spent(), 0
        for (move, route), count in zip(self._routes, self._move_kinds.counts.tolist(), strict=True):
            moving[problem.part_of(move), charge := problem.charge(move), route.nanoseconds] += count
            bytes_moved += route.bytes_sent * charge.repeats * count
        for _, part, traffic in sent:
            spent[part, problem.exposed_charge(part.phase), traffic.nanoseconds] += 1
        hideable, held = moving + self._spent_on_offloading(), self._held()
        streams = _Streams(problem, spent + hideable)
        for_moves, not_hidden = streams.not_hidden(moving), streams.not_hidden(hideable)
        return RankPrice(
            strategies=dict(zip(rank.steps.tolist(), picked(self._strategies, self._chosen), strict=True)),
            compute=compute + (waiting := streams.waits.total() * program.microbatches),
            waiting=waiting,
            waiting_passes=frozenset(streams.waits),
            moved=Traffic(for_moves, bytes_moved),
            listed_hops=partial(self._hops, streams),
            exchanges=[
                Exchange(step, Traffic(*(each * program.repeats(part.phase) for each in traffic)))
                for step, part, traffic in sent
            ],
            hidden=sum(time * count * charge.repeats for (_, charge, time), count in hideable.items()) - not_hidden,
            passes=streams.passes(problem.pipeline.chunks_of(rank.number)),
            update=streams.update,
            leads=streams.leads,
            at_peak=self._at_peak(*held),
            held=held,
            on_host=sum(each.size(self._elements(each.port)) for each in rank.on_host),
            offloading=not_hidden - for_moves,
        )

    def _hops(self, streams: "_Streams") -> Iterator[tuple[Move, Hop]]:
        routes = [(route, self._problem.charge(move)) for move, route in self._routes]
        charged = streams.charged(picked(routes, self._move_kinds.of))
        for move, hops in zip(self._schedule.moves_at(self._moves), charged, strict=True):
            yield from ((move, hop) for hop in hops if hop.collective is not Collective.SLICE)

    def _choose_strategies(self, variants: Mapping[int, str]) -> tuple[list[Strategy], Ints]:
        """The distinct ones, and that of each of the rank's steps."""
        steps, wiring, (ports, borders) = self._rank.steps, self._schedule.wiring, self._schedule.step_ports
        counts = borders[steps + 1] - borders[steps]
        lying = kinds_of_stretches(borders_of(counts), self._at[ports[spans(borders[steps], counts)]]).of
        ways = numbered(map(variants.get, steps.tolist()))[1] if variants else 0 * steps
        firsts, chosen = kinds_of(wiring.form[steps], lying, ways)
        strategies = [
            self._problem.costs.strategy(
                wiring.forms[wiring.form[step]].signature,
                tuple(picked(self._layouts, self._at[ports[borders[step] : borders[step + 1]]])),
                variants.get(step, PLAIN),
            )
            for step in steps[firsts].tolist()
        ]
        return strategies, chosen

    def _find_routes(self) -> tuple[Ints, Kinds, list[tuple[Move, Route]]]:
        """The moves that change a layout, their kinds, and one of each kind with its route."""
        problem, schedule, moves = self._problem, self._schedule, self._rank.moves
        after = self._at[schedule.move.target[moves]]
        moves = moves[(self._at[schedule.move.source[moves]] != after) & self._is_present[after]]
        kinds = problem.move_kinds(moves, self._at)
        return moves, kinds, [(move, self._route(move)) for move in schedule.moves_at(moves[kinds.firsts])]

    def _route(self, move: Move) -> Route:
        before, after = self._layouts[self._at[move.source]], self._layouts[self._at[move.target]]
        return self._problem.router.route(self._problem.cargo_at(move.target), before, after)

    def _sent_between_stages(self) -> list[tuple[int, Part, Traffic]]:
        """By step, for one microbatch. The bytes count for the rank that they leave."""
        problem, schedule, rank, found = self._problem, self._schedule, self._rank, []
        has_peers = schedule.wiring.where(lambda node: node.signature.peers)[rank.steps] & (len(problem.ranks) > 1)
        for step, chunk, chosen in zip(
            *(each[has_peers].tolist() for each in (rank.steps, rank.chunks, self._chosen)), strict=True
        ):
            node, phase, _ = schedule.program.steps[step]
            time, size = problem.sent_by(node, self._strategies[chosen])
            is_sender = schedule.step_chunks[0].item(step) == chunk
            found.append((step, Part(chunk, phase), Traffic(time, size * is_sender)))
        return found

    def _spent_on_ops(self) -> Spent:
        problem, wiring, steps = self._problem, self._schedule.wiring, self._rank.steps
        columns = self._rank.chunks, self._schedule.step_stretches[steps], self._chosen, wiring.form[steps]
        kinds, spent = kinds_of(*columns[:3]), Spent()
        rows = zip(*(each[kinds.firsts].tolist() for each in columns), kinds.counts.tolist(), strict=True)
        for chunk, stretch, chosen, form, count in rows:
            part, strategy = Part(chunk, STRETCHES[stretch]), self._strategies[chosen]
            spent[part, problem.op_charge(part.phase), strategy.nanoseconds] += count
            if time := problem.launching(wiring.forms[form].signature, strategy, part.phase):
                spent[part, problem.host_charge(part.phase), time] += count
        return spent

    def _spent_on_offloading(self) -> Spent:
        return Counter(
            (Part(self._schedule.chunks[each.port], each.phase), self._problem.offload_charge(each), time)
            for each in self._rank.host_work
            for time in [math.ceil(self._elements(each.port) * each.nanoseconds)]
        )

    def _elements(self, port: int) -> int:
        layout = self._layouts[self._at[port]]
        return 0 if layout.is_absent else local_elements(self._problem.type_at(port), layout, self._problem.mesh)

    def _held(self) -> tuple[Holdings, Ints]:
        holdings, (types, type_of) = self._rank.holdings, self._schedule.wiring.types
        own = self._at[holdings.port]
        holdings = holdings.only(((holdings.twin == ALWAYS) | (self._at[holdings.twin] != own)) & self._is_present[own])
        columns = type_of[self._schedule.port.tensor[holdings.port]], self._at[holdings.port]
        firsts, kinds = kinds_of(*columns)
        pairs = zip(*(each[firsts].tolist() for each in columns), strict=True)
        elements = ints(
            local_elements(types[tensor], self._layouts[layout], self._problem.mesh) for tensor, layout in pairs
        )
        holdings = Holdings.joined([holdings, scratch := Holdings.listed(self._scratch())])
        elements = -(-np.append(elements[kinds], np.ones(len(scratch), dtype=np.int64)) // holdings.per)
        may_overflow = (elements.astype(float) * holdings.item_bytes).sum() > 2**62
        return holdings, (elements.astype(object) if may_overflow else elements) * holdings.item_bytes

    def _scratch(self) -> Iterator[Holding]:
        """Each as one element of that many bytes."""
        schedule, steps = self._schedule, self._rank.steps
        sizes = ints(each.scratch_bytes for each in self._strategies)[self._chosen]
        steps, sizes = steps[sizes > 0], sizes[sizes > 0]
        ports, phases = schedule.result_ports[schedule.wiring.results.firsts[steps]], schedule.step_stretches[steps]
        needs = [
            *zip(
                ports.tolist(), picked(STRETCHES, phases), schedule.points[steps].tolist(), sizes.tolist(), strict=True
            )
        ]
        sizes = ints(route.scratch for _, route in self._routes)[self._move_kinds.of]
        needs += [
            (move.target, schedule.stretch(move.phase, move.point), move.point, size)
            for move, size in zip(schedule.moves_at(self._moves[sizes > 0]), sizes[sizes > 0].tolist(), strict=True)
        ]
        for port, phase, point, size in needs:
            for at in self._rank.places(schedule.chunks[port], phase, point):
                yield Holding(port, ALWAYS, at, at + 1, "temporaries", size)

    def _at_peak(self, holdings: Holdings, sizes: Ints) -> list[tuple[str, Category, int]]:
        changes = np.zeros(self._rank.horizon + 1, dtype=sizes.dtype)
        np.add.at(changes, holdings.start, sizes)
        np.subtract.at(changes, holdings.end, sizes)
        peak = np.cumsum(changes).argmax()
        live = (holdings.start <= peak) & (peak < holdings.end)
        names, categories = (
            picked(self._schedule.names, holdings.port[live]),
            picked(CATEGORIES, holdings.category[live]),
        )
        return list(zip(names, categories, sizes[live].tolist(), strict=True))


class _Streams:
    """What each pass waits for the host, and by how much the traffic in each window is longer than the rest.

    That excess is shared out among the hops there, by their times.
    """

    def __init__(self, problem: Problem, spent: Spent) -> None:
        self._problem = problem
        self._own: Counter[tuple[int, Stretch]] = Counter()
        """By chunk and stretch, a pass's time if all the traffic that may hide does."""
        beside, ahead, self.update = Counter[tuple[Pass, Stream]](), Counter[Part](), 0
        for (part, charge, time), count in spent.items():
            share = charge.beside(time) * count
            beside[part.phase, charge.stream] += share
            ahead[part] += share * ((charge.stream is Stream.COMPUTE) - (charge.stream is Stream.HOST))
            if part.stretch == "update" or charge.stream is Stream.ONCE:
                self.update += time * count - share
            else:
                self._own[part] += time * count - share * (charge.stream is not Stream.COMPUTE)
        self.waits = -ahead
        for part, time in self.waits.items():
            self._own[part] += time
            beside[part.phase, Stream.COMPUTE] += time

        def excess(phase: Pass, is_at_an_end: bool) -> int:
            traffic = beside[phase, Stream.TRAFFIC] + is_at_an_end * beside[phase, Stream.ONCE]
            return max(0, traffic - beside[phase, Stream.COMPUTE])

        self._beyond = {phase: excess(phase, False) for phase in SIDES}
        self.leads = {phase: Lead(excess(phase, False) > 0, excess(phase, True) > 0) for phase in SIDES}
        self.update += sum(excess(phase, True) - excess(phase, False) for phase in SIDES)
        self._traffic = [
            repeats * beside[phase, Stream.TRAFFIC] + is_at_an_end * beside[phase, Stream.ONCE]
            for phase, repeats, is_at_an_end in problem.windows
        ]
        self._excess = [repeats * excess(phase, is_at_an_end) for phase, repeats, is_at_an_end in problem.windows]

    def passes(self, chunks: list[int]) -> dict[tuple[int, Stretch], int]:
        """Traffic runs on from one chunk's pass to the next, so all of a rank's chunks bear its excess alike."""
        passes = self._own.copy()
        for (phase, beyond), (turn, chunk) in itertools.product(self._beyond.items(), enumerate(chunks)):
            passes[chunk, phase] += (beyond + turn) // len(chunks)
        return dict(passes)

    def not_hidden(self, spent: Spent) -> int:
        """Over the whole step."""
        exposed, loads = 0, Counter[int]()
        for (_, charge, time), count in spent.items():
            exposed += charge.exposed(time) * count
            loads.update({window: load * count for window, load in charge.loads(time)})
        return exposed + sum(itertools.starmap(self._beyond_compute, loads.items()))

    def charged(self, routes: Iterable[tuple[Route, Charge]]) -> Iterator[list[Hop]]:
        """What is not hidden is rounded once, so each hop gets the growth of the rounded running total."""
        loads = Counter[int]()
        for route, charge in routes:
            hops, before = [], 0
            for hop in route.hops:
                after = before + hop.traffic.nanoseconds
                time, beside = (
                    charge.exposed(after) - charge.exposed(before),
                    charge.beside(after) - charge.beside(before),
                )
                for window, repeats in charge.windows:
                    time -= self._beyond_compute(window, loads[window])
                    loads[window] += beside * repeats
                    time += self._beyond_compute(window, loads[window])
                hops.append(hop._replace(traffic=Traffic(time, hop.traffic.bytes_sent * charge.repeats)))
                before = after
            yield hops

    def _beyond_compute(self, window: int, load: int) -> int:
        return self._excess[window] and load * self._excess[window] // self._traffic[window]
