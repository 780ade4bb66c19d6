"""A candidate that no sketch could rule out: first its plan, and then a bound from the full search."""

import functools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.base.jit import Floats
from shardsat.cost.hardware import Hardware
from shardsat.cost.routes import Router
from shardsat.encodings.table import Narrowing
from shardsat.graph.graph import Graph
from shardsat.planning.building import build_problem, router_for
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.relaxations import Sketches
from shardsat.planning.job.stagings import Staging, Stagings
from shardsat.planning.mesh.by_ranks import plan_by_ranks, solve_rank
from shardsat.planning.mesh.domains import guided
from shardsat.planning.mesh.search import solve_mesh
from shardsat.planning.mesh.solving import Found, Solved, best_baseline, solve_table
from shardsat.planning.summary import in_units
from shardsat.plans.plan import Rival
from shardsat.relaxation.family import Family
from shardsat.relaxation.guide import Guide
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings, within_gap
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.step.program import Pipeline
from shardsat.step.stages import even_stages, layers_by_rank, stages_of

# A search for a plan, as against a bound, may lose this share of the gap.
_SHARE_OF_GAP = 0.15
_MOST_STAGINGS_PLANNED = 3
# Up to this many ports, the first full search of a pipeline takes all of its ranks at once.
_FEW_PORTS = 400


class Planned(NamedTuple):
    problem: Problem
    options: Options
    found: Found
    recipe: str | None = None

    @property
    def cost(self) -> int:
        return self.found.price.cost(self.problem.objective)


@dataclass
class Job:
    """What the candidates of one search share."""

    graph: Graph
    hardware: Hardware
    options: Options
    settings: Settings
    deadline: Deadline
    sketches: Sketches
    names_axes: bool
    """Whether a mesh's axes are to be named by what they do."""
    best: Planned | None = None
    offers: list[Rival] = field(default_factory=list)

    def offer(self, planned: Planned) -> None:
        problem, options, found, recipe = planned
        own = Candidate(problem.costs.cluster, None, int(options.microbatches), int(options.interleave))
        cost = in_units(planned.cost, problem.objective)
        self.offers.append(Rival(recipe or str(own), cost, found.price.peak, recipe is not None))
        if found.fits(problem) and (self.best is None or found.rank(problem) < self.best.found.rank(problem)):
            self.best = planned

    @property
    def cutoff(self) -> float:
        """A candidate whose bound is this high can be left."""
        return within_gap(self.best.cost, self.settings.gap) if self.best else math.inf


class Contender:
    def __init__(self, job: Job, candidate: Candidate, floor: float, sketch: tuple[Family, int] | None) -> None:
        """`sketch` is its family, and its place among that one's interleavings."""
        self.bound = floor
        self.effort = 0
        """Its next step: 0 and 1 plan in a narrow and a wider space, 2 and 3 are a short and a long full search."""
        self.has_plan = False
        self.refusal: InputError | None = None
        """Why the pins do not suit its mesh or its microbatches."""
        self._job = job
        self.candidate = candidate
        self._sketch = sketch
        self._steps = self._run()
        self._problem = functools.lru_cache(maxsize=1)(self._build)
        self._plans: dict[Staging, Found] = {}

    def advance(self) -> bool:
        """Do the next step. Returns whether there was one."""
        try:
            return next(self._steps, False)
        except InputError as error:
            if not self._job.options.pins:
                raise
            self.refusal, self.bound = error, math.inf
            return False

    def offer_baseline(self) -> None:
        """It takes no search, and no deadline cuts it short."""
        problem = self._problem(self._liked())
        self._offer(self._liked(), problem, best_baseline(problem, self._job.deadline))

    def liked_problem(self) -> tuple[Problem, Options]:
        return self._problem(self._liked()), self._options(self._liked())

    def rest(self) -> None:
        """Let go of the problem, which is large."""
        self._problem.cache_clear()

    def _run(self) -> Iterator[bool]:
        guide = self._sketch[0].guide(self._sketch[1]) if self._sketch else None
        if guide and self._job.names_axes:
            self._name_axes(guide.axis_names())
        stagings = self._stagings()
        self._plan_stagings(stagings.copy(), guide, strictly=True)
        if guide:
            self.effort = 1
            yield True
            self._plan_stagings(stagings.copy(), guide, strictly=False)
        for self.effort, rounds in ((2, 1), (3, None)):
            yield True
            yield from self._close(stagings, self._job.settings._replace(rounds=rounds))

    def _name_axes(self, names: list[str]) -> None:
        mesh, pipeline, *_ = self.candidate
        renamed = dict(zip(self.candidate.stage.splitting_axes, names, strict=True))
        if pipeline not in names:
            self.candidate = self.candidate._replace(
                mesh=Mesh(
                    {renamed.get(axis, axis): mesh.size(axis) for axis in mesh.names if mesh.size(axis) > 1}
                    or {"dp": 1}
                )
            )

    def _options(self, staging: Staging) -> Options:
        options = self.candidate.options(self._job.options)
        is_chosen = self.candidate.ranks > 1 and not options.stages
        return replace(options, stages=stages_of(staging, self.candidate.interleave)) if is_chosen else options

    @functools.cached_property
    def _router(self) -> Router:
        return router_for(self.candidate.mesh, self._job.hardware, self.candidate.options(self._job.options))

    def _build(self, staging: Staging) -> Problem:
        with warnings.catch_warnings(action="ignore", category=Notice):
            return build_problem(
                self._job.graph, self.candidate.mesh, self._job.hardware, self._options(staging), self._router
            )

    def _offer(self, staging: Staging, problem: Problem, found: Found | None) -> None:
        if found:
            known = self._plans.setdefault(staging, found)
            self._plans[staging], self.has_plan = min(known, found, key=lambda each: each.rank(problem)), True
            self._job.offer(Planned(problem, self._options(staging), found))

    def _inner_blocks(self, rank: int, layers: int) -> int:
        """The sketch counts the first and the last block apart, whether or not they are layers."""
        blocks = self._job.sketches.blocks
        return layers - (rank == 0 and not blocks.opens) - (rank == self.candidate.ranks - 1 and not blocks.closes)

    def _liked(self) -> Staging:
        (_, _, _, interleave), ranks, given = self.candidate, self.candidate.ranks, self._job.options.stages
        blocks = self._job.sketches.blocks
        if ranks == 1:
            return (blocks.layers,)
        if given or self._sketch is None:
            return tuple(layers_by_rank(Pipeline(ranks, interleave, given or even_stages(blocks, ranks, interleave))))
        family, at = self._sketch
        counts = family.setting.shares.best_counts(family.times, at)
        return tuple(count - self._inner_blocks(rank, 0) for rank, count in enumerate(counts))

    def _stagings(self) -> Stagings:
        ranks, blocks, interleave = self.candidate.ranks, self._job.sketches.blocks, self.candidate.interleave
        counts = np.arange(blocks.layers + 1)
        bounds: Floats = np.zeros((ranks, len(counts), len(counts)))
        if self._sketch and ranks > 1:
            family, at = self._sketch
            for rank in range(ranks):
                inner = np.clip(counts + self._inner_blocks(rank, 0), 0, family.times.shape[2] - 1)
                bounds[rank] = family.times[at, rank, inner]
                if interleave == 1:
                    first = (counts + blocks.opens) * (rank > 0)
                    stop = counts[:, None] + counts + blocks.opens + blocks.closes * (rank == ranks - 1)
                    bounds[rank] = np.maximum(bounds[rank], family.floor_between(at, first[:, None], stop))
        return Stagings(blocks, interleave, bounds, self._liked(), is_only=ranks == 1 or bool(self._job.options.stages))

    def _learn(self, stagings: Stagings, staging: Staging, rank: int, cost: float) -> None:
        sketches = self._job.sketches
        if sketches.has_equal_layers or (self.candidate.interleave == 1 and not sketches.shares_weights_widely):
            stagings.raise_rank(staging, rank, cost, wherever_it_starts=sketches.has_equal_layers)
        stagings.raise_whole(staging, cost)

    def _plan_stagings(self, hopes: Stagings, guide: Guide | None, strictly: bool) -> None:
        """`hopes` takes the ranks' costs for bounds, which they are not, to choose the next staging to try."""
        job = self._job
        settings = job.settings._replace(gap=job.settings.gap * _SHARE_OF_GAP, rounds=0, report=None)
        for _ in range(_MOST_STAGINGS_PLANNED if self.candidate.ranks > 1 else int(guide is not None)):
            hope, staging = hopes.cheapest()
            if max(hope, self.bound) >= job.cutoff:
                return
            problem = self._problem(staging)
            narrowing = guided(problem, guide, strictly) if guide else Narrowing()
            if self.candidate.ranks == 1:
                self._offer(staging, problem, solve_table(problem, settings, job.deadline, narrowing=narrowing).found)
                return
            slowest = int(np.argmax(np.array(hopes.of_ranks(staging)) * (1 - 1e-6 * np.arange(len(staging)))))
            found, costs = plan_by_ranks(problem, slowest, narrowing, settings, job.deadline)
            self._offer(staging, problem, found)
            for rank, cost in costs.items():
                self._learn(hopes, staging, rank, cost)

    def _close(self, stagings: Stagings, settings: Settings) -> Iterator[bool]:
        """Raise the cheapest staging's bound: by its ranks alone, dearest first, and then by all of them together."""
        job, tried = self._job, set[tuple[Staging, int | None]]()
        while True:
            least, staging = stagings.cheapest()
            self.bound = max(self.bound, least)
            if self.bound >= job.cutoff or (staging, None) in tried:
                return
            yield True
            problem, limited = self._problem(staging), settings._replace(cutoff=job.cutoff, report=None)
            bounds, known = stagings.of_ranks(staging), self._plans.get(staging)
            apart = range(len(bounds) if len(bounds) > 1 and len(problem.schedule.ports) > _FEW_PORTS else 0)
            # A rank cannot cost more alone than it does in a plan.
            open_ranks = [
                rank
                for rank in apart
                if (staging, rank) not in tried
                and (not known or known.price.ranks[rank].weighed(problem) >= job.cutoff)
            ]
            tried.add((staging, rank := max(open_ranks, key=bounds.__getitem__, default=None)))
            if rank is not None:
                outcome = solve_rank(problem, rank, limited._replace(gap=limited.gap * _SHARE_OF_GAP), job.deadline)
                self._learn(stagings, staging, rank, math.inf if outcome.infeasible else outcome.bound)
                continue
            if apart and limited.rounds is not None:
                planned = plan_by_ranks(
                    problem,
                    int(np.argmax(bounds)),
                    Narrowing(),
                    limited._replace(gap=limited.gap * _SHARE_OF_GAP),
                    job.deadline,
                )
                self._offer(staging, problem, planned.found)
                continue
            found, bound, infeasible = solve_mesh(problem, limited, job.deadline, Solved(known))
            self._offer(staging, problem, found)
            stagings.raise_whole(staging, math.inf if infeasible else bound)
