"""Planning where more than the layouts is to be chosen: the mesh, the pipeline's stages, or the microbatches."""

import contextlib
import heapq
import math
import warnings
from dataclasses import replace

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.cost.hardware import Hardware
from shardsat.encodings.table import TooLarge
from shardsat.graph.graph import Graph
from shardsat.pipeline.passes import check_microbatches
from shardsat.planning.building import note_changes, pipeline_axis
from shardsat.planning.job.candidates import Candidate, Schedules, depths, meshes_of, microbatch_counts, schedules_of
from shardsat.planning.job.contender import Contender, Job, Planned
from shardsat.planning.job.recipe_search import RecipeSearch
from shardsat.planning.job.relaxations import Sketches
from shardsat.planning.job.search import OuterSearch
from shardsat.planning.mesh.conflict import explain_infeasible, with_leanest
from shardsat.planning.mesh.solving import best_baseline, solve_table
from shardsat.planning.recipes import options_under, priced_recipe, sizes_of
from shardsat.planning.summary import in_units, with_layouts
from shardsat.plans.plan import BestRecipe, Plan, Reason, Rival, Searched
from shardsat.relaxation.states import MOST_AXES
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Progress, Settings
from shardsat.space.options import Options
from shardsat.step.stages import check_depth

# No recipe's price was seen to be below its estimate by this much.
ESTIMATES_ERROR = 0.01
_MOST_MISFITS = 6
_MOST_RIVALS = 400
_CHOSEN = ("recompute", "microbatches", "pipeline", "interleave")


def chooses_more_than_layouts(mesh: Mesh, options: Options) -> bool:
    return pipeline_axis(mesh, options) is not None or options.microbatches == "auto"


class WholeJob:
    """`where` is a mesh, or a number of devices."""

    def __init__(
        self,
        graph: Graph,
        where: Mesh | int,
        hardware: Hardware,
        options: Options,
        settings: Settings,
        deadline: Deadline,
    ) -> None:
        if options.encoding == "direct" or options.constrained:
            what = "constraints in Python need" if options.constrained else "--encoding direct needs"
            raise InputError(f"{what} one mesh with no pipeline, and a number of microbatches. Give those.")
        self._mesh = where if isinstance(where, Mesh) else None
        self._devices = where.devices if isinstance(where, Mesh) else where
        self._sketches = Sketches(graph, hardware, options, self._devices)
        self._job = Job(graph, hardware, options, settings, deadline, self._sketches, not (self._mesh or options.pins))
        self._axis, self._meshes = self._meshes_by_depth()
        self._schedules = self._all_schedules()
        self._search = OuterSearch(self._job, self._meshes, self._axis, self._schedules)
        self._recipes: RecipeSearch | None = None
        self._best_recipe: BestRecipe | None = None
        self._reported = Progress(None, 0)

    def _meshes_by_depth(self) -> tuple[str | None, dict[int, list[Mesh]]]:
        options = self._job.options
        if self._mesh:
            axis = pipeline_axis(self._mesh, options)
            return axis, {self._mesh.size(axis) if axis else 1: [self._mesh]}
        axis, found = depths(self._devices, len(self._sketches.blocks.starts), options)
        return axis, {ranks: meshes_of(self._devices, ranks, MOST_AXES, axis) for ranks in found}

    def _all_schedules(self) -> Schedules:
        graph, options, blocks = self._job.graph, self._job.options, self._sketches.blocks
        counts = microbatch_counts(graph, options)
        if found := schedules_of(list(self._meshes), counts, len(blocks.starts), options):
            return found
        ranks, chunks = max(self._meshes), 1 if options.interleave == "auto" else options.interleave
        if len(self._meshes) == 1 and ranks > 1:
            check_depth(blocks, ranks, chunks)
            check_microbatches(ranks, chunks, counts[-1])
        asked = f"--stages with {len(options.stages)} chunks" if options.stages else f"--interleave {chunks}"
        raise InputError(
            f"{asked} suits no pipeline of {' or '.join(map(str, self._meshes))} ranks. Leave it out, or change it."
        )

    def is_dearer_than(self, cost: int) -> bool:
        """Whether a quick bound shows it."""
        with contextlib.suppress(OutOfTime):
            return self._search.rules_out(cost + 1)
        return False

    def plan(self) -> Plan:
        job = self._job
        self._start()
        try:
            self._search.run(self._report)
        except TooLarge as refusal:
            warnings.warn(f"{refusal}, so the search ends early. Merge some axes of the mesh.", Notice, stacklevel=3)
        except OutOfTime:
            pass
        refusals = [each.refusal for each in self._search.contenders]
        if refusals and all(refusals) and refusals[0]:
            raise refusals[0]
        # No recipe is left cheaper than the plan, although the gap might allow that.
        while job.best and job.deadline.remaining and self._price_next_recipe(job.best.cost / (1 - ESTIMATES_ERROR)):
            pass
        if job.best is None and self._mesh and self._search.bound < math.inf:
            self._first_contender().offer_baseline()
        self._report()
        return self._result()

    def reason(self) -> Reason:
        """Why no candidate has a plan."""
        job, limit = self._job, self._job.options.memory
        problem, options = self._first_contender().liked_problem()
        blank = Plan(job.graph, problem.costs.cluster, job.hardware, options, "infeasible", 0.0)
        if (
            self._mesh
            and options.pins
            and solve_table(replace(problem, memory_limit=None), Settings(gap=1), job.deadline).infeasible
        ):
            return explain_infeasible(blank, problem, job.settings, job.deadline)
        reason = Reason([*options.pins, *([] if limit is None else [f"memory={limit}"])], minimal=not options.pins)
        leanest = best_baseline(replace(problem, objective="memory", memory_limit=None), job.deadline)
        return with_leanest(reason, leanest, (limit or 0) + 1) if leanest and limit else reason

    def _first_contender(self) -> Contender:
        """Likely to be lean: the shallowest pipeline, with the most microbatches that its devices can share."""
        sizes = sizes_of(self._job.graph)

        def waste(ranks: int, count: int) -> tuple[int, ...]:
            return ranks, -math.gcd(sizes.batch // count if sizes else 1, self._devices // ranks), -count

        (ranks, count), interleavings = min(self._schedules.items(), key=lambda item: waste(*item[0]))
        return Contender(
            self._job,
            Candidate(
                mesh := self._meshes[ranks][0],
                self._axis if self._axis in mesh.names else None,
                count,
                interleavings[0],
            ),
            0,
            None,
        )

    def _start(self) -> None:
        """With the best recipe, whatever the time limit."""
        job, sizes = self._job, sizes_of(self._job.graph, self._sketches.blocks)
        if self._mesh or sizes is None:
            return
        _note_uneven_batch(sizes.batch, self._devices)
        if job.options.objective == "time" and not job.options.pins:
            self._recipes = RecipeSearch(self._sketches, sizes, self._devices, self._schedules, job.options)
            for _ in range(_MOST_MISFITS):
                if job.best or not self._price_next_recipe(math.inf):
                    break
            self._report()

    def _price_next_recipe(self, below: float) -> bool:
        """Returns whether there was one."""
        job = self._job
        estimated = self._recipes and self._recipes.next_below(
            below, lambda: not job.best or job.deadline.remaining > 0
        )
        if not (self._recipes and estimated):
            return False
        recipe, batch = estimated.recipe, self._recipes.sizes.batch
        unsaid = replace(job.options, recompute="none", microbatches=1, interleave=1, pipeline=None, stages=None)
        with warnings.catch_warnings(action="ignore", category=Notice), contextlib.suppress(InputError):
            options = options_under(recipe, unsaid, batch)
            problem, found = priced_recipe(job.graph, recipe, job.hardware, options)
            job.offer(Planned(problem, options, found, str(recipe)))
            self._priced_recipe(estimated.nanoseconds, found.price.time)
            if not found.fits(problem):
                self._recipes.unseen_bytes = found.price.peak - estimated.peak
            elif self._best_recipe is None or found.price.time / 1e9 < self._best_recipe.step_seconds:
                self._best_recipe = BestRecipe(str(recipe), found.price.time / 1e9)
        return True

    def _priced_recipe(self, estimate: float, price: int) -> None:
        """Here no bound rests on the estimates."""

    @property
    def _bound(self) -> float:
        return min(self._search.bound, self._job.best.cost if self._job.best else math.inf)

    def _report(self) -> None:
        job = self._job
        if job.settings.report and self._bound < math.inf:
            now = Progress(job.best.cost if job.best else None, math.ceil(self._bound))
            if now.cost != self._reported.cost or now.bound > self._reported.bound * 1.001:
                job.settings.report(now)
                self._reported = now

    def _result(self) -> Plan:
        job, bound, stages = self._job, self._bound, self._job.options.stages
        planned = sum(each.has_plan for each in self._search.contenders)
        lowest = heapq.nsmallest(_MOST_RIVALS, (each for each in self._search.unplanned() if each[0] < math.inf))
        bounded = [Rival(name, in_units(math.ceil(least), job.options.objective)) for least, name in lowest]
        searched = Searched(
            self._search.candidates,
            planned,
            None if self._mesh else self._devices,
            self._best_recipe,
            asked={name: getattr(job.options, name) for name in _CHOSEN} | {"stages": stages and list(stages)},
            rivals=[*dict.fromkeys(job.offers), *bounded],
        )
        if job.best is None:
            mesh = self._mesh or Mesh(dp=self._devices)
            blank = Plan(job.graph, mesh, job.hardware, job.options, "infeasible", 0.0, searched=searched)
            return (
                blank
                if bound == math.inf
                else replace(blank, status="unknown", lower_bound=in_units(math.ceil(bound), job.options.objective))
            )
        problem, options, found, recipe = job.best
        note_changes(problem)
        options = replace(options, co_shard=problem.co_shard)
        blank = Plan(
            job.graph, problem.costs.cluster, job.hardware, options, "unknown", 0.0, recipe=recipe, searched=searched
        )
        return with_layouts(blank, problem, found, math.ceil(bound))


def _note_uneven_batch(batch: int, devices: int) -> None:
    if batch % devices and devices % batch:
        even = [
            batch // devices * devices or max(each for each in range(1, batch + 1) if devices % each == 0),
            -(-batch // devices) * devices,
        ]
        warnings.warn(
            f"a batch of {batch} cannot be divided among {devices} devices: data parallelism reaches "
            f"{math.gcd(batch, devices)} at most. A batch of {even[0]} or {even[1]} would leave more choice.",
            Notice,
            stacklevel=4,
        )
