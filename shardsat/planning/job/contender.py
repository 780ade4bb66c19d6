"""A candidate that no relaxation could rule out: first its plan, and then a bound from the full search."""

import functools
import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardsat.base.deadline import NEVER, Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.base.jit import Floats
from shardsat.cost.routes import Router
from shardsat.encodings.table import Narrowing
from shardsat.pipeline.simulation import Path
from shardsat.planning.building import build_problem, router_for
from shardsat.planning.job.bounds import Argument, Bound
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.job import Job, Planned
from shardsat.planning.job.nodes import USUAL_LOSS, Effort, Node
from shardsat.planning.job.split_nodes import Pipelined
from shardsat.planning.mesh.by_ranks import plan_by_ranks, solve_rank
from shardsat.planning.mesh.domains import restricted
from shardsat.planning.mesh.search import solve_mesh
from shardsat.planning.mesh.solving import Found, Solved, best_baseline, best_of
from shardsat.relaxation.domains import RestrictedDomain
from shardsat.relaxation.mesh import Load, Relaxation
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.schedule_lp import Solution
from shardsat.relaxation.splits import Split, Splits
from shardsat.relaxation.states import MOST_AXES
from shardsat.relaxation.usage import KnownUsage, Query
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Options
from shardsat.space.problem import Problem

# A search for a plan, as against a bound, may lose this share of the gap, and no more than that of its cost.
_SHARE_OF_GAP, _MOST_LOSS = 0.15, 0.0006
_MOST_SPLITS_PLANNED_EARLY, _MOST_WIDENED_AT_ONCE = 3, 3
# A relaxation does not count what a layer holds while it runs. Where nothing then fits, it is given this much room.
_LEAN_ROOM = 0.85
# Up to this many ports, a pipeline's ranks are searched all at once from the start.
_FEW_PORTS = 400
# A rank that alone takes this many times the cutoff needs no closer look.
_BEYOND = 1.1
# A relaxation is resumed if it is short by at most this share of its bound, for as long as that makes up this much.
_WITHIN_REACH, _MUCH = 0.03, 0.2
_RANKS_A_LESSON = 3
# Most answers suit other schedules, and only slow this one's programs. They are left out after so many.
_MOST_IDLE = 2


class Contender(Pipelined):
    def __init__(self, job: Job, candidate: Candidate, relaxations: Sequence[Relaxation] = ()) -> None:
        super().__init__(job, candidate.schedule, relaxations)
        self._likes: dict[Mesh, Contender] = {}
        self.candidate = candidate
        self.relaxation = relaxations[-1] if relaxations else None
        self.rank_bounds: dict[tuple[int, Split], float] = {}
        """By rank, and by the numbers of blocks in the chunks that its problem depends on."""
        self._has_details = False
        self._idle = Counter[Query | None]()
        """For each answer of the relaxations, how many programs have been solved since it last counted."""
        self.refusal: InputError | None = None
        """Why the pins do not suit its mesh or its microbatches."""

    def usage(self, in_detail: bool) -> KnownUsage:
        if self.relaxation is None:
            return self.job.relaxations.floors(self.schedule.ranks, self.schedule.microbatches)
        rough, fine = self.relaxations
        known = self.job.relaxations.known_of_all(self.schedule.ranks, self.schedule.microbatches)
        known = known._replace(others=(*known.others, *rough.kept))
        # Until then it leaves out what would be dear to find again on the next mesh.
        self._has_details |= in_detail
        if not self._has_details:
            return known
        solved = 2 + self.schedule.splits_backward  # The second half has next to no moves.
        return known._replace(
            passes=rough.alone(known.passes, solved),
            waiting=known.waiting and rough.alone(known.waiting, solved),
            others=tuple(each for each in (*known.others, *fine.kept) if self._idle[each.query] < _MOST_IDLE),
        )

    def solve(self, splits: Splits, in_detail: bool, deadline: Deadline, paths: Sequence[Path] = ()) -> Solution:
        solution = super().solve(splits, in_detail, deadline, paths)
        if in_detail and solution.certificate:
            self._idle.update({each.query for own in self.relaxations for each in own.kept})
            for costs in solution.certificate.costs:
                del self._idle[costs.query]
        return solution

    def on(self, mesh: Mesh) -> "Contender":
        if mesh not in self._likes:
            like = self.candidate._replace(mesh=mesh)
            self._likes[mesh] = Contender(self.job, like, self.job.relaxations.both(like))
        return self._likes[mesh]

    def node_for(self, split: Split, bound: Bound) -> Node:
        return OneSplit(self, split, bound)

    def learn(self, solution: Solution, deadline: Deadline) -> bool:
        """The relaxation, at the weights that the solution gives the ranks that count most."""
        if self.relaxation is None or solution.weights is None or solution.counts is None:
            return False
        (passes, updates), owners, count = solution.weights, self.schedule.owners, self.schedule.microbatches
        weights: dict[Load, float] = {}
        for rank in range(self.schedule.ranks):
            if weight := passes[owners == rank].mean():
                update = _rounded(share, 8) if (share := count * updates[rank] / weight) > 0.2 else 0
                load = self.load(rank, solution.counts, Repeats(count, count, update))
                in_flight, pending = (each and _rounded(each, 1.15) for each in (load.in_flight, load.pending))
                load = load._replace(in_flight=in_flight, pending=pending, has_first=load.has_first and not load.inner)
                weights[load] = weights.get(load, 0) + weight + count * updates[rank]
        loads = sorted(weights, key=weights.__getitem__)[-_RANKS_A_LESSON:]
        lessons = self.job.lessons[self.schedule.ranks, count]
        for relaxation in self.relaxations:
            new = [load for load in loads if not relaxation.has_studied(load)]
            for load in new:
                lessons[load] = relaxation.study(load, self.job.cutoff() * _BEYOND, deadline, lessons.get(load))
            if new:
                return True
        return False

    def load(self, rank: int, counts: Floats, repeats: Repeats) -> Load:
        """At the moment that is likely to take most memory, if the chunks have so many blocks."""
        schedule, own = self.schedule, self.schedule.owners == rank
        is_first, is_last = rank == 0, rank == schedule.last_rank
        crowds = np.array(schedule.crowds)[:, :, own]
        means = crowds @ counts[own] / counts[own].sum()
        at = (means @ self.relaxations[-1].saved_and_pending()).argmax()
        inner, limit = max(0, round(counts[own].sum()) - is_first - is_last), self.job.options.memory
        by_chunk = sorted(set(zip(*crowds[at].tolist(), strict=True)))
        return Load(
            inner, is_first, is_last, schedule.interleave, repeats, means[at, 0], limit, means[at, 1], tuple(by_chunk)
        )

    def chunks_that_matter(self, rank: int) -> list[int]:
        """Those whose numbers of blocks decide the rank's problem."""
        own = self.schedule.chunks_of(rank)
        if self.job.structure.shares_weights_widely:
            return list(range(self.schedule.chunks))
        return own if self.job.relaxations.steps.has_equal_layers else list(range(own[-1] + 1))

    def rank_key(self, rank: int, split: Split) -> tuple[int, Split]:
        return rank, tuple(split[chunk] for chunk in self.chunks_that_matter(rank))

    def dearest_part(self, split: Split) -> tuple[float, list[int]]:
        if self.refusal or not self.rank_bounds:
            return math.inf if self.refusal else 0, []
        value, rank = max(
            (self.rank_bounds.get(self.rank_key(rank, split), 0), rank) for rank in range(self.schedule.ranks)
        )
        return value, self.chunks_that_matter(rank)

    def name_axes(self, names: list[str]) -> None:
        mesh, pipeline, *_ = self.candidate
        renamed = dict(zip(self.candidate.stage.splitting_axes, names, strict=True))
        if pipeline not in names and "router" not in vars(self):
            sizes = {renamed.get(axis, axis): mesh.size(axis) for axis in mesh.names if mesh.size(axis) > 1}
            self.candidate = self.candidate._replace(mesh=Mesh(sizes or {"dp": 1}))

    def options(self, split: Split) -> Options:
        options = self.candidate.options(self.job.options)
        return replace(options, stages=self.stages(split)) if self.candidate.ranks > 1 else options

    @functools.cached_property
    def router(self) -> Router:
        return router_for(self.candidate.mesh, self.job.hardware, self.candidate.options(self.job.options))

    def problem(self, split: Split, deadline: Deadline = NEVER) -> Problem:
        """Problems are large, so the job keeps only the latest."""
        if self.job.latest is None or self.job.latest[0] != (self.candidate, split):
            self.job.latest, options = None, self.options(split)
            with warnings.catch_warnings(action="ignore", category=Notice):
                built = build_problem(
                    self.job.steps, self.candidate.mesh, self.job.hardware, options, self.router, deadline
                )
            self.job.latest = (self.candidate, split), built
        return self.job.latest[1]

    def offer(self, split: Split, found: Found | None) -> None:
        if found:
            self.has_plan = True
            self.job.offer(Planned(self.problem(split), self.options(split), found))


def _rounded(number: float, base: float) -> float:
    """To a power, so that most loads were met before."""
    return float(base ** round(math.log(number, base)))


class OneSplit(Node):
    """All layouts of one candidate, with its layers split in one way."""

    def __init__(self, contender: Contender, split: Split, bound: Bound) -> None:
        self.bound = bound
        self._contender, self._job, self._split = contender, contender.job, split
        self._known: Found | None = None
        self._known_domain: RestrictedDomain | None = None
        steps: list[tuple[Effort, Callable[[Deadline], None]]] = []
        is_early, ranks = len(contender.opened) <= _MOST_SPLITS_PLANNED_EARLY, contender.schedule.ranks
        if contender.relaxation:
            steps += [(Effort.PLAN, self._plan_strictly), (Effort.PLAN_WIDELY, self._plan_loosely)]
            steps += [(Effort.PLAN_WIDELY, self._plan_freely)] * (
                len(contender.candidate.stage.splitting_axes) < MOST_AXES
            )
            self.handicap = contender.candidate.handicap
        elif is_early:
            steps += [(Effort.PLAN, self._plan_freely if ranks > 1 else self._offer_baseline)]
        steps = [(effort if is_early else Effort.SHORT_PROOF, step) for effort, step in steps]
        steps += [(Effort.SHORT_PROOF, self._bound_a_rank)] * (ranks if ranks > 1 else 0)
        self._steps = deque([*steps, (Effort.SHORT_PROOF, self._search_briefly), (Effort.LONG_PROOF, self._search)])
        self.effort = self._steps[0][0]

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        self._recall()
        try:
            if self.bound.value < enough and not self._relaxes_further(enough, deadline):
                is_shared = self._job.crew.size > 1
                # Another process may find a plan meanwhile that rules this one out.
                self._steps.popleft()[1](deadline.until(lambda: self._is_ruled_out) if is_shared else deadline)
                if not self._is_ruled_out:
                    self._relaxes_further(self._job.cutoff(), deadline)
        except OutOfTime:
            if not self._is_ruled_out:
                raise
        except InputError as error:
            if not self._job.options.pins:
                raise
            self._contender.refusal = error
        self._recall()
        self.effort = self._steps[0][0] if self._steps else Effort.SPENT
        # What a narrow search misses here, it would miss on the next mesh too.
        is_early = sum(each.recipe is None for each in self._job.offers) <= _MOST_WIDENED_AT_ONCE
        if self.effort is Effort.PLAN_WIDELY and is_early and self._job.cutoff() > self.bound.value * USUAL_LOSS:
            self.effort = Effort.PLAN
        yield self

    @property
    def _is_ruled_out(self) -> bool:
        return self.bound.value >= self._job.cutoff()

    def _relaxes_further(self, enough: float, deadline: Deadline) -> bool:
        """The search for multipliers may have given up on a higher cutoff. Returns whether going on gained much."""
        contender, short = self._contender, enough - self.bound.value
        if contender.relaxation is None or contender.candidate.ranks > 1 or short > _WITHIN_REACH * self.bound.value:
            return False
        contender.relaxation.tighten(short / self.bound.value * _MUCH)
        load = self._job.relaxations.whole_load(contender.candidate)
        self.bound = self._job.raised(
            self.bound, contender.relaxation.resume(load, enough, deadline).value, Argument.RELAXATION
        )
        return enough - self.bound.value < short * (1 - _MUCH)

    def _recall(self) -> None:
        self.has_plan = self._contender.has_plan
        if (value := self._contender.dearest_part(self._split)[0]) > self.bound.value:
            self.bound = self._job.raised(self.bound, value, Argument.RANK)

    @property
    def _problem(self) -> Problem:
        return self._contender.problem(self._split)

    def _offer(self, found: Found | None) -> None:
        self._known = best_of(self._problem, self._known, found)
        self._contender.offer(self._split, found)

    def _offer_baseline(self, deadline: Deadline) -> None:
        self._offer(best_baseline(self._problem, deadline))

    def _domain(self, deadline: Deadline, rooms: Sequence[float] = (1,)) -> RestrictedDomain | None:
        """For the first rank, the first of the fullest ones, and the last, with these shares of their memory."""
        contender, schedule = self._contender, self._contender.schedule
        assert contender.relaxation is not None
        if schedule.ranks == 1:
            loads = [self._job.relaxations.whole_load(contender.candidate)]
        else:
            blocks, count = np.bincount(schedule.owners, self._split).astype(int), schedule.microbatches
            ranks = dict.fromkeys([int(blocks.argmax()), 0, schedule.ranks - 1])
            loads = [contender.load(rank, np.array(self._split), Repeats(count, count, 1)) for rank in ranks]
        loads = [each._replace(limit=each.limit and int(each.limit * room)) for room in rooms for each in loads]
        contender.relaxation.multipliers = contender.relaxation.multipliers or contender.relaxations[0].multipliers
        domain = self._known_domain = contender.relaxation.domain(loads, deadline)
        if domain and self._job.names_axes:
            contender.name_axes(domain.axis_names())
        return domain

    def _plan_strictly(self, deadline: Deadline) -> None:
        for rooms in ((1,), (1, _LEAN_ROOM)):
            if domain := self._domain(deadline, rooms):
                self._plan(restricted(self._contender.problem(self._split, deadline), domain, strictly=True), deadline)
            if self._known or not domain:
                return

    def _plan_loosely(self, deadline: Deadline) -> None:
        if domain := self._known_domain or self._domain(deadline):
            self._plan(restricted(self._contender.problem(self._split, deadline), domain, strictly=False), deadline)

    def _plan_freely(self, deadline: Deadline) -> None:
        self._plan(Narrowing(), deadline)

    def _plan(self, narrowing: Narrowing, deadline: Deadline) -> None:
        problem, settings = self._problem, self._job.settings
        settings = settings._replace(gap=min(settings.gap * _SHARE_OF_GAP, _MOST_LOSS), rounds=0, report=None)
        self._offer(plan_by_ranks(problem, narrowing._replace(shares_layers=True), settings, deadline))

    def _bound_a_rank(self, deadline: Deadline) -> None:
        """The fullest one that could reach the cutoff. It cannot cost more alone than it does in a plan."""
        contender, problem, cutoff = self._contender, self._problem, self._job.cutoff()
        blocks = np.bincount(contender.schedule.owners, self._split)
        ranks = [
            rank
            for rank in range(len(blocks))
            if contender.rank_key(rank, self._split) not in contender.rank_bounds
            and (self._known is None or self._known.price.ranks[rank].weighed(problem) >= cutoff)
        ]
        if ranks:
            rank, settings = max(ranks, key=blocks.__getitem__), self._job.settings
            settings = settings._replace(gap=settings.gap * _SHARE_OF_GAP, rounds=1, cutoff=cutoff, report=None)
            contender.rank_bounds[contender.rank_key(rank, self._split)] = solve_rank(problem, rank, settings, deadline)

    def _search_briefly(self, deadline: Deadline) -> None:
        if len(self._problem.ranks) > 1 and len(self._problem.schedule.names) > _FEW_PORTS:
            self._plan_freely(deadline)
        else:
            self._search(deadline, rounds=1)

    def _search(self, deadline: Deadline, rounds: int | None = None) -> None:
        settings = self._job.settings._replace(rounds=rounds, cutoff=self._job.cutoff(), report=None)
        found, bound, infeasible = solve_mesh(self._problem, settings, deadline, Solved(self._known))
        self._offer(found)
        self.bound = self._job.raised(self.bound, math.inf if infeasible else bound, Argument.JOINT)
