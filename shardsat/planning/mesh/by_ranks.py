"""Solving a problem one rank at a time: with its cuts free for a bound, and with them tied for a plan."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import ints, spans
from shardsat.base.deadline import Deadline
from shardsat.encodings.table import Narrowing, TableEncoding
from shardsat.planning.mesh.solving import Found, search_readably
from shardsat.rules.ops.definition import Trait
from shardsat.sharding.layout import Layout
from shardsat.sharding.tensor import TensorType
from shardsat.solver.search import search
from shardsat.solver.settings import Progress, Settings
from shardsat.space.price import Price, RankPrice, price_rank
from shardsat.space.problem import Problem, Tie
from shardsat.space.ranks import Rank

# A rank that is hardly dearer than another adds little to the step, so its gap may be this many times as wide.
_SLACK = 4


def solve_rank(problem: Problem, rank: int, settings: Settings, deadline: Deadline) -> float:
    """A bound on what it costs, with the layouts at its cuts free."""
    outcome = search(TableEncoding(problem, deadline, [problem.ranks[rank]]).network, settings, deadline)
    return math.inf if outcome.infeasible else outcome.bound


def plan_by_ranks(problem: Problem, narrowing: Narrowing, settings: Settings, deadline: Deadline) -> Found | None:
    """Tensors of one type cross all cuts as the rank with most ops would have them. Equal ranks share a solution."""
    planner, prices = _Planner(problem, narrowing, settings, deadline), dict[int, RankPrice]()
    for rank in dict.fromkeys([max(problem.ranks, key=lambda each: len(each.steps)), *problem.ranks]):
        if (priced := planner.plan(rank)) is None:
            return None
        prices[rank.number] = priced
    layouts = [planner.layouts[port] for port in range(len(problem.schedule.names))]
    return Found(layouts, Price([prices[number] for number in sorted(prices)], problem.pipeline))


class _Solution(NamedTuple):
    layouts: list[Layout]
    """In the order of the rank's ports."""
    variants: list[str]


class _Planner:
    def __init__(self, problem: Problem, narrowing: Narrowing, settings: Settings, deadline: Deadline) -> None:
        self.layouts: dict[int, Layout] = {}
        self._problem = problem
        self._narrowing = narrowing
        self._settings = settings
        self._deadline = deadline
        self._solutions: dict[Hashable, list[_Solution]] = defaultdict(list)
        self._dearest = 0
        self._crossing: dict[TensorType, list[int]] = defaultdict(list)
        """The ports at which activations leave for the next chunk."""
        for step, slot in problem.schedule.steps_at(problem.schedule.wiring.having(Trait.SENDS)):
            if step.phase == "forward":
                self._crossing[step.node.signature.operands[0]].append(slot.operands[0])

    def plan(self, rank: Rank) -> RankPrice | None:
        of_steps, borders = self._problem.schedule.step_ports
        ports = np.union1d(rank.free_ports, of_steps[spans(borders[rank.steps], np.diff(borders)[rank.steps])]).tolist()
        narrowing, known = self._at_the_cuts(set(ports)), self._solutions[self._likeness(rank, ports)]
        for solution in reversed(known):
            priced = self._priced(rank, ports, solution, narrowing)
            if priced and priced.weighed(self._problem) <= self._dearest:
                break
        else:
            # Where the backward pass is split, the guess of where memory peaks is mostly wrong.
            for guesses_peak in (True, False)[self._problem.pipeline.splits_backward :]:
                if (solved := self._solve(rank, narrowing._replace(guesses_peak=guesses_peak))) is None:
                    return None
                if priced := self._priced(rank, ports, solution := solved, narrowing):
                    break
            else:
                if self._problem.host_limit is not None:  # The host's bytes were rounded down.
                    return None
                raise RuntimeError(f"the solver's plan for rank {rank.number} breaks its limit or its cuts")
            known.append(solution)
        self.layouts.update(zip(ports, solution.layouts, strict=True))
        self._dearest = max(self._dearest, priced.weighed(self._problem))
        return priced

    def _solve(self, rank: Rank, narrowing: Narrowing) -> _Solution | None:
        encoding = TableEncoding(self._problem, self._deadline, [rank], narrowing)
        latest, slack = [Progress(None, 0)], _SLACK * self._settings.gap

        def is_good_enough() -> bool:
            cost, bound = latest[-1]
            return cost is not None and cost <= self._dearest * (1 + slack) and bound >= cost * (1 - slack)

        settings, deadline = self._settings._replace(report=latest.append), self._deadline.until(is_good_enough)
        solution = search_readably(self._problem, encoding, settings, deadline).solution
        if solution is None:
            return None
        variants = encoding.variants(solution)
        return _Solution(list(encoding.layouts(solution).values()), [variants[index] for index in rank.steps.tolist()])

    def _priced(self, rank: Rank, ports: list[int], solution: _Solution, narrowing: Narrowing) -> RankPrice | None:
        """None if it does not fit, or does not meet the ranks that have their plans."""
        problem, layouts = self._problem, dict(zip(ports, solution.layouts, strict=True))
        ties = (tie for tie in (*problem.ties, *narrowing.ties) if tie.first in layouts and tie.second in layouts)
        if any(layouts[tie.second] != tie.wanted(layouts[tie.first]) for tie in ties):
            return None
        if any(layouts[port] != layout for port, layout in narrowing.pinned.items()):
            return None
        priced = price_rank(problem, rank, layouts, dict(zip(rank.steps.tolist(), solution.variants, strict=True)))
        return priced if priced.fits(problem) else None

    def _at_the_cuts(self, ports: set[int]) -> Narrowing:
        pinned, ties = {port: self.layouts[port] for port in ports & self.layouts.keys()}, []
        for crossing in self._crossing.values():
            own = [port for port in crossing if port in ports]
            decided = next((self.layouts[port] for port in crossing if port in self.layouts), None)
            if decided:
                pinned |= dict.fromkeys(own, decided)
            else:  # A tensor that is tied to itself so is not partial.
                ties += [Tie(*pair, reduced=True) for pair in itertools.pairwise([*own[:1], *own])]
        for tie in self._problem.ties:
            for own_port, other in (tie[:2], tie[1::-1]):
                if own_port in ports and other not in ports and other in self.layouts:
                    pinned[own_port] = self.layouts[other]
        return self._narrowing._replace(pinned=pinned, ties=ties)

    def _likeness(self, rank: Rank, ports: Sequence[int]) -> Hashable:
        """Equal for ranks on which the same layouts, port by port, are legal."""
        schedule, (of_steps, borders) = self._problem.schedule, self._problem.schedule.step_ports
        linked = of_steps[borders[rank.steps]], schedule.move.source[rank.moves], schedule.move.target[rank.moves]
        own = ints(ports)
        parts = (
            schedule.wiring.form[rank.steps],
            self._problem.port_kinds[own],
            *(own.searchsorted(each) for each in linked),
        )
        return tuple(each.tobytes() for each in parts)
