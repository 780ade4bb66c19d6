"""Planning where more than the layouts is to be chosen: the mesh, the pipeline's stages, or the microbatches.

There are two searches, each best first. One runs over recipes, and gives the first plan. The other runs over meshes:
`AllMeshes`, `RelaxedMesh`, `OpenSplits` and `OneSplit`, each with a dearer and tighter bound than the one before.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.cost.hardware import Hardware
from shardsat.encodings.table import TooLarge
from shardsat.graph.graph import Graph
from shardsat.planning.building import pipeline_axis, structure_of
from shardsat.planning.job.bounds import Bound
from shardsat.planning.job.candidates import Candidates, note_uneven_batch
from shardsat.planning.job.contender import Contender
from shardsat.planning.job.crew import Crew, Figure
from shardsat.planning.job.job import Job, Offer, Planned
from shardsat.planning.job.mesh_nodes import AllMeshes
from shardsat.planning.job.mesh_queue import MeshQueue
from shardsat.planning.job.nodes import Effort
from shardsat.planning.job.outcome import Outcome, Written, searched_by
from shardsat.planning.job.recipe_queue import RecipeQueue
from shardsat.planning.job.recipe_search import RecipeSearch
from shardsat.planning.job.relaxations import Relaxations
from shardsat.planning.job.rivals import Rivals, least_by_mesh
from shardsat.planning.job.target import TargetFilter
from shardsat.planning.mesh.conflict import explain_infeasible, with_leanest
from shardsat.planning.mesh.search import solve_mesh
from shardsat.planning.mesh.solving import Found, Solved, best_baseline
from shardsat.planning.recipes import lean_recipe
from shardsat.planning.remedies import Priced, Trial, of_options, tried
from shardsat.planning.summary import in_units
from shardsat.plans.plan import Plan
from shardsat.plans.records import Reason
from shardsat.relaxation.states import MOST_AXES
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Progress, Settings
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.step.partition import chunk_blocks

# Finding the least bound takes longer as nodes pile up, so reports get rarer.
_BETWEEN_REPORTS, _RARER = 0.1, 1.02
# Once this share of the time is gone, a poor best recipe is improved on.
_FOR_A_FAIR_RECIPE = 0.5
# Under a time limit, the best recipe may prolong a search by this factor, or by so many seconds.
_FOR_THE_BEST_RECIPE, _AT_LEAST_FOR_IT = 1.1, 5
# A search with fewer is over before further processes would pay.
_MANY_CANDIDATES = 4000


def chooses_more_than_layouts(mesh: Mesh, options: Options) -> bool:
    return pipeline_axis(mesh, options) is not None or options.microbatches == "auto"


class MeshOutcome(NamedTuple):
    mesh: Mesh
    bound: float
    offer: Offer | None
    refusal: InputError | None = None


class JobSearch:
    def __init__(
        self,
        graph: Graph,
        where: Mesh | int,
        hardware: Hardware,
        options: Options,
        settings: Settings,
        deadline: Deadline,
        audit: Callable[[Bound], None] | None = None,
        plain_axes: int | None = None,
        ceiling: float = math.inf,
    ) -> None:
        """`where` is a mesh, or a number of devices. `audit` is told every bound that is proved.

        With `plain_axes`, a stage's mesh has at most so many, and they are not named for what they do. A plan that
        is not the gap below the `ceiling` need not be found.
        """
        if options.encoding == "direct" or options.constrained:
            what = "constraints in Python need" if options.constrained else "--encoding direct needs"
            raise InputError(f"{what} one mesh with no pipeline, and a number of microbatches. Give those.")
        devices = where.devices if isinstance(where, Mesh) else where
        structure = structure_of(graph, devices, options)
        self._target = TargetFilter(structure, where, options) if options.target else None
        if self._target:
            where, options = devices, self._target.options
        self._mesh, self._devices, self._deadline = where if isinstance(where, Mesh) else None, devices, deadline
        self._candidates = Candidates(structure, where, options, plain_axes or MOST_AXES)
        self._rivals = Rivals(self._candidates, self._mesh is None, options.objective)
        is_free = not (self._mesh or options.pins or plain_axes)
        is_long = options.objective == "time" and deadline.seconds > 0 and self._candidates.count >= _MANY_CANDIDATES
        crew = Crew(settings.threads if is_free and is_long and not (self._target or audit) else 1)
        self._job = job = Job(
            structure,
            devices,
            hardware,
            options,
            settings._replace(threads=settings.threads // crew.size),
            Relaxations(structure, hardware, options, devices, crew),
            is_free,
            audit or (lambda _: None),
            crew,
            ceiling,
        )
        self._contenders: list[Contender] = []
        self._meshes = MeshQueue(job, [AllMeshes(job, *group, self._contenders) for group in self._candidates.groups()])
        self._recipes = RecipeSearch(job, self._target)
        has_recipes = structure.has_batch and options.objective == "time" and not (self._mesh or options.pins)
        schedules = self._candidates.schedules if has_recipes else {}
        if self._target and has_recipes and not self._recipes.allows_any(schedules):
            raise self._target.refusal(devices)
        self._open_recipes = RecipeQueue(self._recipes, schedules, deadline.seconds)
        self._floor = 0.0
        """A bound by the compute alone, which holds for the shares of all processes."""
        self._next_report, self._cost_reported = 0.0, math.inf

    def plan(self) -> Plan:
        job = self._job
        if not self._mesh and job.structure.has_batch:
            note_uneven_batch(job.structure.batch, self._devices)
        shares = job.crew.run(self._search, self._deadline, self._report)
        self._report(is_due=True)
        outcomes = [each for each in shares if each]
        is_whole, devices = len(outcomes) == len(shares), None if self._mesh else self._devices
        bound = max(self._floor, min(each.bound for each in outcomes) if is_whole else job.crew.least(Figure.BOUND))
        searched = searched_by(job, self._rivals, outcomes, is_whole, self._candidates.count, devices)
        if self._target:
            priced, unrestricted = self._recipes.priced, self._unrestricted_bound()
            searched = structs.replace(
                searched, candidates=priced, planned=priced, best_recipe=None, unrestricted_bound=unrestricted
            )
        best = min((each.best for each in outcomes if each.best), key=lambda each: each.cost, default=None)
        if best := best or (job.best and Written.of(job, job.best)):
            return best.finished(bound, searched)
        mesh = self._mesh or Mesh(dp=self._devices)
        blank = Plan(job.structure.graph, mesh, job.hardware, job.options, "infeasible", 0.0, searched=searched)
        if bound == math.inf:
            return blank
        return replace(blank, status="unknown", lower_bound=in_units(int(bound), job.options.objective))

    def _search(self, deadline: Deadline) -> Outcome:
        """This process's share."""
        if self._job.settings.gap >= 1:  # Any plan will do.
            deadline = deadline.until(lambda: self._job.least_cost < math.inf)
        self._deadline = deadline
        if self._open_recipes.nodes and not self._job.crew.number:  # One process is enough for that.
            self._first_recipe()
        if not self._target:
            self._search_meshes(Effort.LONG_PROOF)
        self._search_recipes()
        refusals = [each.refusal for each in self._contenders]
        if refusals and all(refusals) and refusals[0]:
            raise refusals[0]
        if self._job.best is None and self._mesh and self._bound < math.inf:
            contender, split = self._leanest()
            contender.offer(split, best_baseline(contender.problem(split), self._deadline))
        self._report(is_due=True)
        return self._outcome()

    def warm_start(self, problem: Problem, baseline: Found | None) -> Solved:
        """On one mesh with no pipeline: the relaxation's bound, and the best plan among the layouts that it used."""
        self._job.latest = (self._candidates.leanest(), ()), problem
        self._job.best = baseline and Planned(problem, self._job.options, baseline)
        self._search_meshes(Effort.PLAN)
        bound, best = self._bound, self._job.best
        return Solved(best and best.found, 0 if bound == math.inf else int(bound), bound == math.inf)

    def by_mesh(self) -> Iterator[MeshOutcome]:
        """What the search has left known of each mesh, and then of the best recipe if that is the plan."""
        job, likeness = self._job, self._likeness
        fitting = sorted((each for each in job.offers if each.fits), key=lambda each: (each.cost, each.time))
        offers = {likeness(each.candidate.mesh): each for each in reversed(fitting) if each.recipe is None}
        refusals = {likeness(each.candidate.mesh): each.refusal for each in self._contenders if each.refusal}
        bounds = least_by_mesh((node.bound for node in self._meshes.nodes), self._candidates.meshes, likeness)
        for mesh, bound in bounds.items():
            yield MeshOutcome(mesh, bound, offers.get(key := likeness(mesh)), refusals.get(key))
        if job.best and job.best.recipe:
            yield MeshOutcome(
                job.best.problem.costs.cluster, self._bound, next(each for each in fitting if each.recipe)
            )

    def _likeness(self, mesh: Mesh) -> Hashable:
        axis = self._candidates.axis if self._candidates.axis in mesh.splitting_axes else None
        return (
            mesh
            if self._job.options.pins
            else (mesh.size(axis) if axis else 1, self._job.relaxations.likeness(mesh, axis))
        )

    def _first_recipe(self) -> None:
        deadline = self._deadline.with_grace()
        with contextlib.suppress(OutOfTime):
            self._open_recipes.find_first(deadline)
            for root in self._meshes.roots:  # Time may be up, and there is no bound without these.
                deadline.check()
                root.bound_by_compute(0, deadline)
            self._floor = self._meshes.bound
        self._report()

    def _search_meshes(self, most: Effort) -> None:
        """The recipes get as much work as keeps their bound from being the lower one."""
        meshes, recipes, deadline = self._meshes, self._open_recipes, self._deadline
        # The plan is set beside the best recipe found, and the bounds may never get far enough to price another.
        may_hunt = not self._job.crew.number
        try:
            while deadline.remaining and meshes.advance(recipes, deadline, most):
                if may_hunt and deadline.is_past(_FOR_A_FAIR_RECIPE):
                    may_hunt = False
                    recipes.improve_if_poor(self._job.cutoff() if meshes.has_plan else meshes.bound, deadline)
                while meshes.let_pass(recipes, deadline):
                    self._report()
                self._report()
        except TooLarge as refusal:
            warnings.warn(f"{refusal}, so the search ends early. Merge some axes of the mesh.", Notice, stacklevel=4)
        except OutOfTime:
            pass
        self._job.crew.post(Figure.EXPECTED_BOUND, math.inf)

    def _search_recipes(self) -> None:
        """Once the gap is met, all that is left to prove is which recipe is the best."""
        recipes, whole = self._open_recipes, self._deadline
        with contextlib.suppress(OutOfTime):
            while whole.remaining and recipes.step_for_the_gap(whole):
                self._report()
            self._report(is_due=True)
            end = max(whole.elapsed * _FOR_THE_BEST_RECIPE, whole.elapsed + _AT_LEAST_FOR_IT)
            end = min(end, whole.seconds / _FOR_THE_BEST_RECIPE)
            is_hurried = whole.seconds < math.inf and not self._target and self._bound >= self._job.cutoff()
            for _ in recipes.proving(self._bound, whole.until(lambda: is_hurried and whole.elapsed > end)):
                self._report()

    @property
    def _bound(self) -> float:
        """The meshes that are searched have up to three axes, and a recipe's may have more."""
        job = self._job
        of_recipes = self._open_recipes.bound if self._recipes.trusts_templates else self.even_bound()
        least = max(self._floor, min(of_recipes, math.inf if self._target else self._meshes.bound))
        return min(least, job.best.cost if job.best else math.inf)

    def even_bound(self) -> float:
        """For any mesh and any recipe."""
        floors = self._job.relaxations.floors
        return min(count / ranks * floors(ranks, count).total for ranks, count in self._candidates.schedules) // 1

    def _report(self, is_due: bool = False) -> None:
        job, cost = self._job, self._job.least_cost
        is_due |= self._deadline.elapsed > self._next_report or cost != self._cost_reported
        if is_due and (job.settings.report or job.crew.size > 1):
            self._next_report, self._cost_reported = self._deadline.elapsed * _RARER + _BETWEEN_REPORTS, cost
            job.crew.post(Figure.BOUND, bound := self._bound)
            bound = min(bound, max(self._floor, job.crew.least(Figure.BOUND)))
            if job.settings.report and not job.crew.number and bound < math.inf:
                job.settings.report(Progress(int(cost) if cost < math.inf else None, int(bound)))

    def reason(self) -> Reason:
        """Why no candidate has a plan."""
        job, limit, graph = self._job, self._job.options.memory, self._job.structure.graph

        def price(model: Graph, options: Options, devices: int = self._devices) -> Priced | None:
            return lean_recipe(model, options, devices, job.hardware, self._deadline)

        def with_remedies(reason: Reason) -> Reason:
            doubled = Trial(f"--devices {2 * self._devices}", lambda: price(graph, job.options, 2 * self._devices))
            trials = itertools.chain([doubled], of_options(graph, job.options, price))
            return structs.replace(reason, remedies=tried(trials, reason.least_memory_bytes or 0, self._deadline))

        if self._target:
            reason = Reason([f"memory={limit}", f"target={job.options.target}"], minimal=False)
            with contextlib.suppress(InputError, OutOfTime), warnings.catch_warnings(action="ignore", category=Notice):
                lean = price(graph, job.options)
                reason = with_leanest(reason, lean[1], (limit or 0) + 1) if lean else reason
            return with_remedies(reason)
        contender, split = self._leanest()
        problem, options = contender.problem(split), contender.options(split)
        unlimited = replace(problem, memory_limit=None)
        if self._mesh and options.pins and solve_mesh(unlimited, Settings(gap=1), self._deadline).infeasible:
            blank = Plan(job.structure.graph, problem.costs.cluster, job.hardware, options, "infeasible", 0.0)
            return explain_infeasible(blank, problem, job.settings, self._deadline)
        reason = Reason([*options.pins, *([] if limit is None else [f"memory={limit}"])], minimal=not options.pins)
        leanest = best_baseline(replace(unlimited, objective="memory"), self._deadline)
        return with_remedies(with_leanest(reason, leanest.price, limit + 1)) if leanest and limit else reason

    def _leanest(self) -> tuple[Contender, tuple[int, ...]]:
        candidate, blocks = self._candidates.leanest(), self._job.structure.blocks
        if candidate.ranks == 1:
            return Contender(self._job, candidate), ()
        return Contender(self._job, candidate), chunk_blocks(blocks, candidate.schedule, self._job.options.stages)

    def _outcome(self) -> Outcome:
        job, bounds = self._job, [node.bound for node in self._meshes.nodes]
        return Outcome(
            Written.of(job, job.best) if job.best and job.best.cost <= job.least_cost else None,
            self._bound,
            self._open_recipes.bound if self._recipes.trusts_templates else 0,
            job.offers,
            len({each.candidate for each in job.offers if each.recipe is None}),
            {} if self._target else self._rivals.bounded(bounds, self._likeness),
        )

    def _unrestricted_bound(self) -> float | None:
        """What the relaxations alone say of all plans, once none of them can be ruled out any further."""
        if self._job.best is None:
            return None
        with contextlib.suppress(OutOfTime):
            while self._meshes.step(self._deadline, most=Effort.BOUND):
                self._deadline.check()
            return min(self._meshes.bound, self._job.best.cost) / 1e9
        return None
