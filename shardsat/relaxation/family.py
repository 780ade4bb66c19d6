"""The bounds of one mesh, pipeline and count of microbatches, for all of its interleavings at once."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.relaxation import resources
from shardsat.relaxation.blocks import BlockSolver, Effort, Solved
from shardsat.relaxation.guide import Guide
from shardsat.relaxation.master import best_mixture
from shardsat.relaxation.pricing import Tables
from shardsat.relaxation.resources import Multipliers
from shardsat.relaxation.shares import Shares
from shardsat.space.options import Overlap

_ROUNDOFF = 1e-9
_MOST_STEPS = 14
# Until a sketch knows better, all of the memory is taken to be worth this share of a step.
_WORTH_OF_MEMORY = 0.03
_FIRST_PENALTY, _PENALTY_GROWTH = 0.1, 4
_SHORTEST_STRIDE, _LONGEST_STRIDE = 0.05, 0.8
# Once the limit's worth of memory costs this many steps, it is asked whether anything fits at all.
_HOPELESS = 30
# Messages stop once a round gains this share of the tolerance.
_ROUND_GAIN = 0.2
_AROUND, _ROOMS = (1.3, 2.5), (1, 0.97, 0.9)


class Setting(NamedTuple):
    """What the families of one pipeline depth, count of microbatches and number of axes share."""

    solver: BlockSolver
    shares: Shares
    overlap: Overlap
    limit: int | None
    tolerance: float
    """The share of a bound that may be lost by stopping early."""


class Seat(NamedTuple):
    """A rank under an interleaving, given by its place among the family's, with this many inner blocks."""

    interleaving: int
    rank: int
    blocks: int


@dataclass(eq=False)
class Family:
    setting: Setting
    values: Floats
    least: Floats
    """By kind of block, the least that it can use of each resource."""
    tables: Callable[[], Tables]
    multipliers: Multipliers | None = None
    seen: list[list[Solved]] = field(default_factory=list)
    """The solutions that the sketch found, and that can be run."""
    _settled: dict[Seat, Multipliers] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shares = self.setting.shares
        self._blocks = np.array(self.setting.solver.networks.skeleton.blocks)
        self._compute = self.least[self._blocks][:, [resources.FORWARD, resources.BACKWARD]].sum(axis=1)
        self._pass_floor = shares.totals(self._compute, (0, 0))
        """No microbatch takes less, so no further pass of a bubble does."""
        self.times = self._safely(shares.passes[:, None, None] * self._pass_floor)
        """By interleaving, rank and count of inner blocks, a bound on the rank's time."""
        self._averages = self._safely(shares.passes * shares.average(self._compute, (0, 0)))
        self.bounds = np.maximum(self._averages, shares.best(self.times))
        """By interleaving."""

    def is_settled(self, interleaving: int) -> bool:
        """Whether the sketch has no more to give."""
        return next(self._open_seats(interleaving), None) is None

    def refine(self, interleaving: int, enough: float, hint: Multipliers | None, deadline: Deadline) -> None:
        """Raise one rank's bound under one interleaving, until it is enough or its multipliers are the best."""
        guess = Multipliers(_WORTH_OF_MEMORY * self.bounds[interleaving] / (self.setting.limit or math.inf))
        self._optimise(next(self._open_seats(interleaving)), self.multipliers or hint or guess, enough, deadline)

    def _open_seats(self, interleaving: int) -> Iterator[Seat]:
        """The slowest rank, the first that has the most layers, and the two ends."""
        if self.bounds[interleaving] == math.inf:
            return
        shares = self.setting.shares
        counts = np.minimum(shares.best_counts(self.times, interleaving), shares.counts[-1])
        slowest = self.times[interleaving, np.arange(shares.ranks), counts].argmax()
        for rank in (slowest, counts.argmax(), 0, shares.ranks - 1):
            if (seat := Seat(interleaving, int(rank), int(counts[rank]))) not in self._settled:
                yield seat

    def _optimise(self, seat: Seat, at: Multipliers, enough: float, deadline: Deadline) -> None:
        """Kelley's cutting planes. They overshoot, so each step goes only part of the way from the best multipliers."""
        (_, shares, overlap, limit, tolerance), centre = self.setting, at
        best, stride, scale = -math.inf, 1.0, max(1.0, self.times[seat])
        passes, sends, penalty = shares.passes[seat.interleaving], self._sends(seat), 2 * at.memory
        penalty = max(penalty, _FIRST_PENALTY * scale / (limit or 1))
        for _ in range(_MOST_STEPS):
            deadline.check()
            if (found := self._evaluate(seat, at, enough)) > best:
                best, centre, stride = found, at, min(_LONGEST_STRIDE, 2 * stride)
            else:
                stride /= 2
            self.multipliers = centre
            if at.memory * (limit or 0) > _HOPELESS * scale:
                self._rule_out_by_memory(seat)
            if max(self.bounds[seat.interleaving], self.times[seat]) >= enough:
                return
            mixture = self.seen and best_mixture(
                self._usages(seat), passes, overlap, self._copies(seat), limit, penalty
            )
            if not mixture:
                continue
            if mixture.overflows:
                penalty *= _PENALTY_GROWTH
            elif (
                stride < _SHORTEST_STRIDE or mixture.time + sends <= self.bounds[seat.interleaving] + tolerance * scale
            ):
                break
            at = centre.towards(mixture.multipliers, stride)
        self._settled[seat] = centre

    def floor_between(self, interleaving: int, first: Ints, stop: Ints) -> Floats:
        """For a rank that has just these blocks."""
        before = np.append(0, np.cumsum(self._compute))
        computing: Floats = np.take(before, stop, mode="clip") - np.take(before, first, mode="clip")
        return self._safely(self.setting.shares.passes[interleaving] * computing)

    def guide(self, interleaving: int) -> Guide | None:
        """From the solutions that the settled ranks would mix, also with a little less room: a real plan holds more."""
        solver, shares, overlap, limit, tolerance = self.setting
        seats = {seat: at for seat, at in self._settled.items() if seat.interleaving == interleaving}
        weights: Counter[int] = Counter()
        for seat, at in seats.items():
            slight = tolerance * self.times[seat] / (limit or 1)
            for factor in _AROUND if limit and at not in list(seats.values())[: list(seats).index(seat)] else ():
                self._evaluate(seat, at._replace(memory=at.memory * factor + slight * factor**2), math.inf)
            for room in _ROOMS if self.seen else ():
                given = (shares.passes[interleaving], overlap, self._copies(seat), limit and int(limit * room))
                mixture = best_mixture(self._usages(seat), *given, _HOPELESS * self.times[seat] / (limit or 1))
                weights.update(dict(enumerate(mixture.weights if mixture else ())))
        mixed = [self.seen[at] for at, weight in weights.most_common() if weight > 0]
        return Guide(solver.networks, mixed) if mixed else None

    def _copies(self, seat: Seat) -> float:
        """How many microbatches most of the rank's chunks have in flight."""
        own = self.setting.shares.in_flight[seat.interleaving, seat.rank]
        return float(np.sort(own[own < np.inf])[(own < np.inf).sum() // 2])

    def _usages(self, seat: Seat) -> list[Floats]:
        return [self.usage_of(solved, seat) for solved in self.seen]

    def usage_of(self, solved: list[Solved], seat: Seat) -> Floats:
        """Each inner block counts as their average."""
        by_block, shares = np.array([each.usage for each in solved])[self._blocks], self.setting.shares
        usage: Floats = by_block[1:-1].sum(axis=0) * seat.blocks / max(1, shares.inner)
        usage += by_block[0] * (seat.rank == 0) + by_block[-1] * (shares.is_last[seat.rank] and len(by_block) > 1)
        return usage

    def _sends(self, seat: Seat) -> float:
        shares = self.setting.shares
        cuts = 2 * shares.interleavings[seat.interleaving] - shares.is_first[seat.rank] - shares.is_last[seat.rank]
        return float(shares.passes[seat.interleaving] * cuts * self._least_send)

    @functools.cached_property
    def _least_send(self) -> float:
        """At either end of a cut, for one microbatch."""
        shares, networks = self.setting.shares, self.setting.solver.networks
        sides = (side for each in networks.by_kind for side in each.borders if side and shares.ranks > 1)
        return min(
            (sum(self.tables().sending(each.table, each.leaves).min() for each in side) for side in sides), default=0
        )

    def _evaluate(self, seat: Seat, at: Multipliers, enough: float) -> float:
        """Raises every bound that these multipliers can. Returns what they give for the seat."""
        solver, shares, overlap, limit, tolerance = self.setting
        passes, copies = shares.passes[seat.interleaving], self._copies(seat)
        prices = resources.time_prices(passes, overlap, at)
        floors = self.least[self._blocks] @ prices
        prices[[resources.RESIDENT, resources.STASH]] = at.memory, at.memory * copies
        effort = Effort(_ROUND_GAIN * tolerance * floors.mean(), seat.blocks / shares.interleavings[seat.interleaving])
        if seat.blocks:
            at_the_ends = floors[0] * (seat.rank == 0) + floors[-1] * shares.is_last[seat.rank]
            rest = enough * (1 + tolerance) + at.memory * (limit or 0) - self._sends(seat) - at_the_ends
            effort = effort._replace(enough=rest / seat.blocks)
        solved = solver.solve(self.values, self.tables(), prices, effort)
        is_hasty = any(each.usage is None for each in solved)
        if not is_hasty and all(np.isfinite(each.usage).all() for each in solved):
            self.seen.append(solved)
        bounded = solver.bounded(solved, self.tables(), passes)
        times = shares.totals(bounded.blocks, bounded.cut) - at.memory * (limit or 0)
        if at.memory:
            # Either the blocks are worth less at a lower price, or a higher price must be paid for the limit.
            higher = at.memory * (limit or 0) * np.maximum(0, copies / shares.in_flight.min(axis=2, keepdims=True) - 1)
            times -= np.minimum(shares.overpriced(bounded, floors, copies), higher)
        if len(set(self._blocks[1:-1].tolist())) > 1:
            higher = at.memory * (limit or 0) * np.maximum(1, copies / shares.in_flight.min(axis=2)).mean(axis=1)
            average = self._rescaled(shares.average(bounded.blocks, bounded.cut) - higher, passes, 0)
            self._averages = np.maximum(self._averages, average)
        self._raise(self._rescaled(times.T, passes, self._pass_floor.T).T)
        if is_hasty and max(self.bounds[seat.interleaving], self.times[seat]) < enough:
            return self._evaluate(seat, at, math.inf)
        return float(times[seat])

    def _rescaled(self, times: Floats, passes: float, pass_floor: Floats | float) -> Floats:
        """For each interleaving's own bubble, by the last dim. With less of one, the time at most shrinks alike."""
        own = self.setting.shares.passes
        return self._safely(np.where(own < passes, times * own / passes, times + (own - passes) * pass_floor))

    def _rule_out_by_memory(self, seat: Seat) -> None:
        solver, shares, _, limit, tolerance = self.setting
        prices, copies = np.zeros(resources.COUNT), self._copies(seat)
        prices[[resources.RESIDENT, resources.STASH]] = 1, copies
        solved = solver.solve(
            self.values, self.tables(), prices, Effort(tolerance * (limit or 0) / len(self._blocks), 1)
        )
        bounded = solver.bounded(solved, self.tables(), 0)
        held = shares.totals(bounded.blocks, bounded.cut) - shares.overpriced(bounded, 0 * self._compute, copies)
        self._raise(np.where(held * (1 - _ROUNDOFF) > (limit or 0) + 1, np.inf, 0))

    def _raise(self, times: Floats) -> None:
        # Sharing out needs bounds that do not fall as blocks are added.
        self.times = np.maximum(self.times, np.minimum.accumulate(times[:, :, ::-1], axis=2)[:, :, ::-1])
        self.bounds = np.maximum(self._averages, self.setting.shares.best(self.times))

    def _safely(self, times: Floats) -> Floats:
        """Less floating-point errors, and the nanosecond by which each term's share of a bubble is rounded down."""
        rounded = self.setting.solver.networks.skeleton.terms * (self.setting.shares.ranks > 1)
        return np.maximum(0, times * (1 - _ROUNDOFF) - rounded)
