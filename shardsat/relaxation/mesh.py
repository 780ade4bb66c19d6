"""The relaxation of one mesh and count of microbatches, and the search for its best multipliers."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats
from shardsat.relaxation import resources
from shardsat.relaxation.blocks import BlockSolver, Effort, Solved
from shardsat.relaxation.domains import RestrictedDomain
from shardsat.relaxation.in_flight import Priced
from shardsat.relaxation.master import Mixture, best_mixture
from shardsat.relaxation.pricing import Tables
from shardsat.relaxation.resources import Multipliers, Passes, Repeats
from shardsat.relaxation.scaling import Scale
from shardsat.relaxation.spare import Spare
from shardsat.relaxation.usage import LeastCosts, Query
from shardsat.space.options import Overlap

FINEST = 1e-4
"""Of tolerances."""
_ROUNDOFF = 1e-9
_MOST_STEPS, _STEPS_FOR_A_PLAN = 14, 7
# On a rough skeleton, and then on the fine one.
_STEPS_OF_A_STUDY = (6, 3)
# Until more is known, all of the memory is taken to be worth this share of a step.
_WORTH_OF_MEMORY = 0.03
_FIRST_PENALTY, _PENALTY_GROWTH = 0.1, 4
# The price of memory rises by about this factor at a time.
_LEAP = 2.5
_SHORTEST_STRIDE, _LONGEST_STRIDE = 0.05, 0.8
# Once the limit's worth of memory costs this many steps, it is asked whether anything fits at all.
_HOPELESS = 30
# Messages stop once a round gains this share of the tolerance.
_ROUND_GAIN = 0.2
# A search that cannot be enough ends once it is within this share of the shortfall of its best, or of the step.
_OF_THE_SHORTFALL, _LOOSEST = 0.5, 0.01
_KEPT_OF_A_SEARCH = 3
# A solution comes close if it is within so many tolerances of the best.
_CLOSE = 5
_LEAN = (0.5, 0.0) * resources.WINDOWS
_AROUND, _ROOMS = (1.3, 2.5), (1, 0.97, 0.9)


class Setting(NamedTuple):
    """What the relaxations of one count of microbatches and number of axes share."""

    solver: BlockSolver
    overlap: Overlap
    tolerance: float
    """The share of a bound that may be lost by stopping early."""


class Load(NamedTuple):
    """Some blocks that share a limit of memory: those of one rank, or of all."""

    inner: float
    """How many of the blocks between the first and the last. Each counts as their average."""
    has_first: bool
    has_last: bool
    chunks: int
    repeats: Repeats
    in_flight: float
    limit: int | None
    pending: float = 0
    by_chunk: tuple[tuple[float, float], ...] = ()
    """The distinct pairs of which `in_flight` and `pending` are the means."""

    @property
    def held(self) -> Floats:
        """The prices that give its memory."""
        return resources.memory_prices(self.in_flight, self.pending)

    def of(self, by_block: Floats) -> Floats:
        """The sum over its blocks."""
        inner = by_block[1:-1].sum(axis=0) * self.inner / max(1, len(by_block) - 2)
        total: Floats = inner + by_block[0] * self.has_first + by_block[-1] * (self.has_last and len(by_block) > 1)
        return total

    def of_cuts(self, cut: tuple[float, float]) -> float:
        return (self.chunks - self.has_first) * cut[0] + (self.chunks - self.has_last) * cut[1]


class Evaluated(NamedTuple):
    value: float
    """Of the Lagrangian, for the load that it was evaluated for."""
    costs: LeastCosts
    at: Multipliers
    rough: Priced | None = None


@dataclass(eq=False)
class Relaxation:
    setting: Setting
    scale: Scale
    least: Floats
    """By block, the least that it can use of each resource."""
    tables: Callable[[], Tables]
    spare: Spare | None = None
    """If its skeleton is rough, what that lacks."""
    multipliers: Multipliers | None = None
    """The latest best ones."""
    _seen: list[list[Solved]] = field(default_factory=list)
    _used: list[Floats] = field(default_factory=list)
    """By each of those solutions, by block."""
    kept: list[LeastCosts] = field(default_factory=list)
    """What its best evaluations proved."""
    rough: list[Priced] = field(default_factory=list)
    """What those for whole steps proved without the spare part, if that is apart."""
    _answers: dict[Query, LeastCosts] = field(default_factory=dict)
    _studied: set[Load] = field(default_factory=set)
    _settled: dict[Load, Evaluated] = field(default_factory=dict)

    def least_time(self, load: Load) -> float:
        """If each op is split evenly, and no move costs anything."""
        return float(load.of(self.least) @ resources.time_prices(load.repeats, self.setting.overlap)) * (1 - _ROUNDOFF)

    def is_settled(self, load: Load) -> bool:
        return load in self._settled

    def has_studied(self, load: Load) -> bool:
        """The number of chunks hardly moves the best multipliers."""
        return load._replace(chunks=1) in self._studied

    def study(self, load: Load, enough: float, deadline: Deadline, hint: Multipliers | None) -> Multipliers:
        self._studied.add(load._replace(chunks=1))
        at = self.maximise(load, enough, deadline, hint, _STEPS_OF_A_STUDY[self.spare is None]).at
        for in_flight, pending in load.by_chunk if self.spare is None else ():
            prices = self._prices(load._replace(in_flight=in_flight, pending=pending), at)
            self.answer(self._query(prices, load.inner / load.chunks))
        return at

    def saved_and_pending(self) -> Floats:
        """The bytes of a microbatch in the latest solution."""
        return self._used[-1][:, [resources.STASH, resources.PENDING]].sum(axis=0) if self._used else np.ones(2)

    def maximise(
        self,
        load: Load,
        enough: float,
        deadline: Deadline,
        hint: Multipliers | None = None,
        steps: int = _MOST_STEPS,
    ) -> Evaluated:
        """The Lagrangian, by Kelley's cutting planes, until it is enough or its multipliers are the best.

        They overshoot, so each step goes only part of the way from the best multipliers.
        """
        if load in self._settled:
            return self._settled[load]
        scale = max(1.0, self.least_time(load))
        least_gain = _ROUND_GAIN * self.setting.tolerance * scale
        at = hint or self.multipliers or Multipliers(_WORTH_OF_MEMORY * scale / (load.limit or math.inf))
        found, stride, penalty = list[Evaluated](), 1.0, max(2 * at.memory, _FIRST_PENALTY * scale / (load.limit or 1))
        memories = self.setting.solver.remembered()
        for _ in range(steps):
            deadline.check()
            found.append(latest := self._evaluate(load, at, enough))
            if at.memory * (load.limit or 0) > _HOPELESS * scale:
                found.append(self._least_memory(load))
            found.sort(key=lambda each: -each.value)
            best, self.multipliers = found[0], found[0].at
            if latest is best:
                memories = self.setting.solver.remembered()
            else:
                self.setting.solver.recall(memories)
            has_gained = latest is best and (len(found) == 1 or best.value > found[1].value + least_gain)
            stride = min(_LONGEST_STRIDE, 2 * stride) if has_gained else stride / 2
            if best.value >= enough:
                break
            if not (mixture := self._best_mixture(load, penalty)):
                continue
            expected = mixture.time + load.of_cuts((self.least_send * sum(load.repeats[:2]) / 2,) * 2)
            in_vain = min(_OF_THE_SHORTFALL * (enough - expected), _LOOSEST * scale) if enough < math.inf else 0
            if mixture.overflows:
                penalty *= _PENALTY_GROWTH
            elif stride < _SHORTEST_STRIDE or expected - best.value <= max(self.setting.tolerance * scale, in_vain):
                break
            at = best.at.towards(mixture.multipliers, stride)
            at = at._replace(memory=min(at.memory, max(at.memory / _LEAP**2, best.at.memory * _LEAP)))
        self.kept += [each.costs for each in found[:_KEPT_OF_A_SEARCH]]
        self.rough += [each.rough for each in found[: _KEPT_OF_A_SEARCH - 1] if each.rough]
        if best.value < enough or best.value == math.inf:
            self._settled[load] = best
        return best

    def tighten(self, tolerance: float) -> None:
        self.setting = self.setting._replace(tolerance=min(self.setting.tolerance, max(tolerance, FINEST)))

    def resume(self, load: Load, enough: float, deadline: Deadline, steps: int = _MOST_STEPS) -> Evaluated:
        """Also where an earlier search gave up."""
        self._settled.pop(load, None)
        return self.maximise(load, enough, deadline, steps=steps)

    def at_hand(self, query: Query) -> LeastCosts:
        """The answer if it is known, or else what holds on any mesh."""
        return self._answers.get(query) or self.on_any_mesh(query)

    def on_any_mesh(self, query: Query) -> LeastCosts:
        return LeastCosts(prices := np.array(query.prices), self.least @ prices)

    def answer(self, query: Query) -> LeastCosts:
        if query not in self._answers:
            prices = np.array(query.prices)
            is_one_pass = not (prices[resources.FORWARD] and prices[resources.BACKWARD])
            effort = self._effort(prices, query.in_a_row)._replace(rounds_off=False, is_afresh=is_one_pass)
            self._answers[query] = self._for_a_schedule(self._solve(prices, effort)[0])
            self.kept += [self._answers[query]] * (not is_one_pass)
        return self._answers[query]

    @functools.cached_property
    def _is_usual(self) -> Flags:
        solver = self.setting.solver
        return np.equal(solver.networks.skeleton.blocks, solver.counts.most_common(1)[0][0])

    def domain(self, loads: Iterable[Load], deadline: Deadline) -> RestrictedDomain | None:
        """From the solutions that these loads would mix, also with a little less room: a real plan holds more.

        And from those that come close at the best multipliers, since a real plan can mix parts of them.
        """
        weights, close, seen = Counter[int](), set[int](), set[Multipliers]()
        for load in loads:
            value, _, at, _ = self.resume(load, math.inf, deadline, _STEPS_FOR_A_PLAN)
            if value == math.inf:
                continue
            slight = self.setting.tolerance * value / (load.limit or 1)
            for factor in _AROUND if load.limit and at not in seen else ():
                self._evaluate(load, at._replace(memory=at.memory * factor + slight * factor**2), math.inf)
            if at.memory and not seen:  # A layer near the peak of memory may have to gather less of its weights.
                known = len(self._seen)
                self._evaluate(load, at._replace(weights=_LEAN), math.inf)
                close.update(range(known, len(self._seen)))
            seen.add(at)
            for room in _ROOMS:
                tighter = load._replace(limit=load.limit and int(load.limit * room))
                mixture = self._best_mixture(tighter, _HOPELESS * value / (load.limit or 1))
                weights.update(dict(enumerate(mixture.weights if mixture else ())))
            costs = np.reshape(self._usages(load), (-1, resources.COUNT)) @ self._prices(load, at)
            close.update(
                np.flatnonzero(costs <= costs.min(initial=math.inf) * (1 + _CLOSE * self.setting.tolerance)).tolist()
            )
        mixed = [self._seen[at] for at, weight in weights.most_common() if weight > 0 or at in close]
        return RestrictedDomain(self.setting.solver.networks, self.scale, mixed) if mixed else None

    def _best_mixture(self, load: Load, penalty: float) -> Mixture | None:
        return best_mixture(self._usages(load), load.repeats, self.setting.overlap, load.held, load.limit, penalty)

    def _usages(self, load: Load) -> list[Floats]:
        return list(map(load.of, self._used))

    def _prices(self, load: Load, at: Multipliers) -> Floats:
        of_time = resources.time_prices(load.repeats, self.setting.overlap, at)
        return of_time + at.memory * load.held

    @functools.cached_property
    def least_send(self) -> float:
        """At either end of a cut, for one microbatch in both passes."""
        if not self.tables().has_cuts:
            return 0
        sides = (side for each in self.setting.solver.networks.by_kind for side in each.borders if side)
        sends = (sum(self.tables().sending(each.table, each.leaves).min() for each in side) for side in sides)
        return min(sends, default=0)

    def alone(self, floors: Passes[LeastCosts], count: int) -> Passes[LeastCosts]:
        """The first so many of them, each solved by itself at its prices, with memory free."""
        solved = (self.answer(self._query(each.prices, 1)) for each in floors[:count])
        return Passes(*solved, *floors[count:])

    def _query(self, prices: Floats, in_a_row: float) -> Query:
        return Query(tuple(prices.tolist()), in_a_row, self.spare is not None)

    def _effort(self, prices: Floats, in_a_row: float) -> Effort:
        return Effort(_ROUND_GAIN * self.setting.tolerance * float((self.least @ prices).mean()), in_a_row)

    def _solve(self, prices: Floats, effort: Effort) -> tuple[LeastCosts, list[Solved]]:
        solver = self.setting.solver
        solved = solver.solve(self.tables(), prices, effort)
        costs = solver.least_costs(solved, self.tables(), prices)
        return costs._replace(lacks_spare=bool(self.spare), query=self._query(prices, effort.in_a_row)), solved

    def _for_a_schedule(self, costs: LeastCosts) -> LeastCosts:
        """Its program bounds the spare part chunk by chunk, but for what is held once."""
        if self.spare is None:
            return costs
        prices = np.where(resources.unit_prices(resources.STASH, resources.PENDING), 0, costs.prices)
        return costs._replace(prices=prices, blocks=costs.blocks + prices[resources.RESIDENT] * self.spare.resident)

    def _evaluate(self, load: Load, at: Multipliers, enough: float) -> Evaluated:
        """It is done in haste, and leaves no solution, if the value is seen early to be enough."""
        prices, allowance = resources.time_prices(load.repeats, self.setting.overlap, at), at.memory * (load.limit or 0)
        effort, priced = self._effort(prices, load.inner / load.chunks), self._prices(load, at)
        spared = self.spare.usage(priced) if self.spare else 0 * self.least
        if load.inner:
            sends = load.of_cuts((self.least_send * sum(load.repeats[:2]) / 2,) * 2)
            rest = (
                enough * (1 + self.setting.tolerance)
                + allowance
                - sends
                - load.of(self.least @ prices * ~self._is_usual + spared @ priced)
            )
            effort = effort._replace(
                enough=float(rest / max(_ROUNDOFF, float(load.of(self._is_usual.astype(np.float64)))))
            )
        costs, solved = self._solve(priced, effort)
        value = (load.of(costs.blocks + spared @ priced).item() + load.of_cuts(costs.cut)) * (1 - _ROUNDOFF) - allowance
        backward = prices[resources.BACKWARD] / max(1, load.repeats.backward)
        rough = Priced(costs.blocks, costs.cut, at.memory, backward)
        found = Evaluated(
            value, self._for_a_schedule(costs), at, rough if self.spare and load.repeats.update == 1 else None
        )
        if any(each.usage is None for each in solved):
            return found if value >= enough else self._evaluate(load, at, math.inf)
        self._answers[self._query(priced, effort.in_a_row)] = found.costs
        if all(np.isfinite(each.usage).all() for each in solved):
            self._seen.append(solved)
            self._used.append(
                np.array([each.usage for each in solved])[self.setting.solver.networks.skeleton.blocks] + spared
            )
        return found

    def _least_memory(self, load: Load) -> Evaluated:
        """Its value is infinite if nothing fits."""
        effort = Effort(self.setting.tolerance * (load.limit or 0) / (1 + load.inner), 1, is_afresh=True)
        costs = self._for_a_schedule(self._solve(load.held, effort)[0])
        saved = self.spare.saved * load.in_flight + self.spare.pending * load.pending if self.spare else 0
        held = (float(load.of(costs.blocks + saved)) + load.of_cuts(costs.cut)) * (1 - _ROUNDOFF)
        return Evaluated(math.inf if held > (load.limit or 0) + 1 else -math.inf, costs, Multipliers())
