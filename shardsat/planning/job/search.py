"""Planning where more than the layouts is to be chosen: the mesh, the pipeline's stages, or the microbatches.

There are two searches, each best first. One runs over recipes, and gives the first plan. The other runs over meshes:
`AllMeshes`, `RelaxedMesh`, `OpenSplits` and `OneSplit`, each with a dearer and tighter bound than the one before.
"""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.cost.hardware import Hardware
from shardsat.encodings.table import TooLarge
from shardsat.graph.graph import Graph
from shardsat.planning.building import note_changes, pipeline_axis, structure_of
from shardsat.planning.job.bounds import Bound
from shardsat.planning.job.candidates import Candidates, note_uneven_batch
from shardsat.planning.job.contender import Contender
from shardsat.planning.job.job import Job, Offer, Planned
from shardsat.planning.job.mesh_nodes import AllMeshes
from shardsat.planning.job.nodes import BestFirst, Effort
from shardsat.planning.job.recipe_search import BEST_RECIPE_GAP, RecipeSearch
from shardsat.planning.job.recipe_sets import recipe_roots
from shardsat.planning.job.relaxations import Relaxations
from shardsat.planning.job.target import TargetFilter
from shardsat.planning.mesh.conflict import explain_infeasible, with_leanest
from shardsat.planning.mesh.search import solve_mesh
from shardsat.planning.mesh.solving import Found, Solved, best_baseline
from shardsat.planning.summary import in_units, with_layouts
from shardsat.plans.plan import Plan
from shardsat.plans.records import BestRecipe, Reason, Rival, Searched
from shardsat.relaxation.states import MOST_AXES
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Progress, Settings
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.step.partition import chunk_blocks, even_stages

# When this share of the time is gone, the best recipe so far is priced. At those, the best mesh so far is planned.
_RECIPES_SHARE, _DIVES = 0.2, (0.35, 0.7)
# The first recipe is priced as soon as no other promises to take less than this share of its time.
_CLEARLY_BETTER = 0.99
# A mesh's plan is expected to lie above its bound by this share of the gap.
_EXPECTED_LOSS = 0.4
# Finding the least bound takes longer as nodes pile up, so reports get rarer.
_BETWEEN_REPORTS, _RARER = 0.1, 1.02
_MOST_MISFITS = 6
_MOST_RIVALS = 400
_CHOSEN = ("recompute", "microbatches", "pipeline", "interleave")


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
        audit: Callable[[Bound], None] = lambda _: None,
        plain_axes: int | None = None,
    ) -> None:
        """`where` is a mesh, or a number of devices. `audit` is told every bound that is proved.

        With `plain_axes`, a stage's mesh has at most so many, and they are not named for what they do.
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
        relaxations = Relaxations(structure, hardware, options, devices)
        self._job = job = Job(
            structure,
            devices,
            hardware,
            options,
            settings,
            relaxations,
            not (self._mesh or options.pins or plain_axes),
            audit,
        )
        self._contenders: list[Contender] = []
        self._roots = [AllMeshes(job, *group, self._contenders) for group in self._candidates.groups()]
        self._meshes = BestFirst(self._roots, job.cutoff, settings.gap, _EXPECTED_LOSS)
        self._recipes = RecipeSearch(job, *(self._target.filter() if self._target else ()))
        self._open_recipes = BestFirst([], self._recipes.cutoff, BEST_RECIPE_GAP)
        self._next_report, self._best_reported = 0.0, job.best

    def plan(self) -> Plan:
        self._first_recipe()
        if not self._target:
            self._run(self._meshes, self._deadline, self._open_recipes)
        self._run(self._open_recipes, self._deadline)
        refusals = [each.refusal for each in self._contenders]
        if refusals and all(refusals) and refusals[0]:
            raise refusals[0]
        if self._job.best is None and self._mesh and self._bound < math.inf:
            contender, split = self._leanest()
            contender.offer(split, best_baseline(contender.problem(split), self._deadline))
        self._next_report = 0
        self._report()
        return self._result()

    def warm_start(self, problem: Problem, baseline: Found | None) -> Solved:
        """On one mesh with no pipeline: the relaxation's bound, and the best plan among the layouts that it used."""
        self._job.latest = (self._candidates.leanest(), ()), problem
        self._job.best = baseline and Planned(problem, self._job.options, baseline)
        self._run(self._meshes, self._deadline, most=Effort.PLAN)
        bound, best = self._bound, self._job.best
        return Solved(best and best.found, 0 if bound == math.inf else int(bound), bound == math.inf)

    def by_mesh(self) -> Iterator[MeshOutcome]:
        """What the search has left known of each mesh, and then of the best recipe if that is the plan."""
        job, likeness = self._job, self._likeness
        fitting = sorted((each for each in job.offers if each.fits), key=lambda each: (each.cost, each.time))
        offers = {likeness(each.candidate.mesh): each for each in reversed(fitting) if each.recipe is None}
        refusals = {likeness(each.candidate.mesh): each.refusal for each in self._contenders if each.refusal}
        bounds: dict[Hashable, float] = defaultdict(lambda: math.inf)
        for value, covers, _ in (node.bound for node in self._meshes.nodes):
            key = likeness(covers.mesh) if covers.mesh else covers.ranks
            bounds[key] = min(bounds[key], value)
        for ranks, meshes in self._candidates.meshes.items():
            for mesh in meshes:
                key = likeness(mesh)
                yield MeshOutcome(mesh, min(bounds[key], bounds[ranks]), offers.get(key), refusals.get(key))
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

    def _is_past(self, share: float) -> bool:
        return self._deadline.elapsed > share * self._deadline.seconds

    def _run(
        self, nodes: BestFirst, deadline: Deadline, beside: BestFirst | None = None, most: Effort = Effort.LONG_PROOF
    ) -> None:
        """The nodes `beside` them get as much work as keeps their bound from being the lower one."""
        dives = list(_DIVES if nodes is self._meshes else ())
        try:
            while deadline.remaining and nodes.step(deadline, most=most):
                if dives and self._is_past(dives[0]):
                    dives.pop(0)
                    # With contenders open, a plan is near. So only the last dive interrupts them.
                    if not (nodes.has_plan or (dives and self._contenders)):
                        nodes.dive(deadline)
                    nodes.has_plan |= bool(self._job.best and not dives)  # The time that is left goes to the bound.
                while beside and nodes.has_plan and beside.lowest < nodes.lowest and beside.step(deadline):
                    pass
                self._report()
        except TooLarge as refusal:
            warnings.warn(f"{refusal}, so the search ends early. Merge some axes of the mesh.", Notice, stacklevel=4)
        except OutOfTime:
            pass

    def _first_recipe(self) -> None:
        """One that fits is priced before all else, unless several in a row turn out not to."""
        job, recipes = self._job, self._recipes
        if self._mesh or not job.structure.has_batch:
            return
        note_uneven_batch(job.structure.batch, self._devices)
        if job.options.objective != "time" or job.options.pins:
            return
        self._open_recipes = BestFirst(
            recipe_roots(recipes, self._candidates.schedules), recipes.cutoff, BEST_RECIPE_GAP
        )
        if self._target and not recipes.allows_any(self._candidates.schedules):
            raise self._target.refusal(self._devices)
        deadline = self._deadline.with_grace()
        with contextlib.suppress(OutOfTime):
            self._seek_recipe(deadline, is_patient=not self._deadline.seconds)
            # Without a pipeline, a recipe is only a few steps from its price.
            with self._open_recipes.only({each for each in self._open_recipes.nodes if each.bound.covers.ranks == 1}):
                self._seek_recipe(deadline)
            self._seek_recipe(deadline)
            for root in self._roots:  # The recipes have done the work for it, and time may be up.
                deadline.check()
                root.bound_by_compute(0, deadline)
        self._report()

    def _seek_recipe(self, deadline: Deadline, is_patient: bool = True) -> None:
        """Until one fits. Unless it `is_patient`, it gives up when the recipes' share of the time is gone."""
        recipes, nodes = self._recipes, self._open_recipes
        while recipes.best is None and recipes.priced < _MOST_MISFITS and deadline.remaining:
            is_late = self._is_past(_RECIPES_SHARE)
            if (is_late and not is_patient) or not nodes.step(deadline, is_late or not nodes.promises(_CLEARLY_BETTER)):
                break

    @property
    def _bound(self) -> float:
        """The meshes that are searched have up to three axes, and a recipe's may have more."""
        job = self._job
        of_recipes = self._open_recipes.bound if self._recipes.trusts_templates else self._even_bound()
        return min(
            of_recipes, math.inf if self._target else self._meshes.bound, job.best.cost if job.best else math.inf
        )

    def _even_bound(self) -> float:
        """For any mesh and any recipe."""
        floors = self._job.relaxations.floors
        return (
            min(
                count / ranks * sum(each.blocks.sum() for each in floors(ranks, count).passes)
                for ranks, count in self._candidates.schedules
            )
            // 1
        )

    def _report(self) -> None:
        job = self._job
        if job.settings.report and (self._deadline.elapsed > self._next_report or job.best is not self._best_reported):
            self._next_report, self._best_reported = self._deadline.elapsed * _RARER + _BETWEEN_REPORTS, job.best
            if (bound := self._bound) < math.inf:
                job.settings.report(Progress(job.best.cost if job.best else None, int(bound)))

    def reason(self) -> Reason:
        """Why no candidate has a plan."""
        job, limit = self._job, self._job.options.memory
        if self._target:
            return Reason([f"memory={limit}", f"target={job.options.target}"], minimal=False)
        contender, split = self._leanest()
        problem, options = contender.problem(split), contender.options(split)
        unlimited = replace(problem, memory_limit=None)
        if self._mesh and options.pins and solve_mesh(unlimited, Settings(gap=1), self._deadline).infeasible:
            blank = Plan(job.structure.graph, problem.costs.cluster, job.hardware, options, "infeasible", 0.0)
            return explain_infeasible(blank, problem, job.settings, self._deadline)
        reason = Reason([*options.pins, *([] if limit is None else [f"memory={limit}"])], minimal=not options.pins)
        leanest = best_baseline(replace(unlimited, objective="memory"), self._deadline)
        return with_leanest(reason, leanest, (limit or 0) + 1) if leanest and limit else reason

    def _leanest(self) -> tuple[Contender, tuple[int, ...]]:
        candidate, blocks = self._candidates.leanest(), self._job.structure.blocks
        if candidate.ranks == 1:
            return Contender(self._job, candidate), ()
        chunks = (blocks, candidate.ranks, candidate.interleave)
        return Contender(self._job, candidate), chunk_blocks(*chunks, self._job.options.stages or even_stages(*chunks))

    def _result(self) -> Plan:
        job, bound, searched, graph = self._job, self._bound, self._searched(), self._job.structure.graph
        if job.best is None:
            blank = Plan(
                graph,
                self._mesh or Mesh(dp=self._devices),
                job.hardware,
                job.options,
                "infeasible",
                0.0,
                searched=searched,
            )
            if bound == math.inf:
                return blank
            return replace(blank, status="unknown", lower_bound=in_units(int(bound), job.options.objective))
        problem, options, found, recipe = job.best
        note_changes(problem)
        options = replace(options, co_shard=problem.co_shard)
        blank = Plan(
            graph, problem.costs.cluster, job.hardware, options, "unknown", 0.0, recipe=recipe, searched=searched
        )
        return with_layouts(blank, problem, found, int(bound))

    def _searched(self) -> Searched:
        job, recipes, stages = self._job, self._recipes, self._job.options.stages
        asked = {name: getattr(job.options, name) for name in _CHOSEN} | {"stages": stages and list(stages)}
        devices, offers = (
            None if self._mesh else self._devices,
            [
                Rival(
                    each.recipe or str(each.candidate),
                    in_units(each.cost, job.options.objective),
                    each.peak,
                    each.recipe is not None,
                )
                for each in dict.fromkeys(job.offers)
            ],
        )
        if self._target:
            return Searched(recipes.priced, recipes.priced, devices, None, self._unrestricted_bound(), asked, offers)
        best = None
        if recipes.best:
            is_proved = recipes.trusts_templates and self._open_recipes.bound >= recipes.cutoff()
            best = BestRecipe(str(recipes.best.recipe), recipes.best.cost / 1e9, is_proved)
        planned = [each.candidate for each in self._contenders if each.has_plan]
        lowest: dict[str, float] = {}
        open_bounds = (node.bound for node in self._meshes.nodes if not node.has_plan and node.bound.value < math.inf)
        for bound in sorted(open_bounds, key=lambda each: each.value):
            lowest.setdefault(str(bound.covers), bound.value)
        bounded = [Rival(name, in_units(int(least), job.options.objective)) for name, least in lowest.items()]
        return Searched(
            self._candidates.count, len(planned), devices, best, None, asked, offers + bounded[:_MOST_RIVALS]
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
