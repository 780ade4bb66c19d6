"""The relaxations of one job. What candidates share is made once, when the first needs it."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.hardware import Hardware
from shardsat.cost.model import CostModel
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.building import COST_MODELS
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.crew import Crew
from shardsat.planning.job.short_steps import Form, ShortSteps
from shardsat.relaxation import resources
from shardsat.relaxation.blocks import BlockSolver
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.in_flight import Priced, SpareCosts, least_work
from shardsat.relaxation.mesh import FINEST, Load, Relaxation, Setting
from shardsat.relaxation.moves import MoveTimes, fastest_rate
from shardsat.relaxation.networks import Networks
from shardsat.relaxation.op_times import EvenTimes, OpTimes
from shardsat.relaxation.pricing import HopPrices, Tables
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.rough import roughened
from shardsat.relaxation.scaling import Scale, Sizes
from shardsat.relaxation.spare import Spare, only_spare
from shardsat.relaxation.states import MOST_AXES
from shardsat.relaxation.usage import KnownUsage, LeastCosts, known_passes
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure

_COARSEST = 2e-3
# As shares of a step's compute.
_WORTHS_OF_MEMORY = (0.05, 0.2)
_NEVER = 1e30


class Relaxations:
    def __init__(
        self, structure: ModelStructure, hardware: Hardware, options: Options, devices: int, crew: Crew
    ) -> None:
        self._batch, self._options, self._devices, self._crew = structure.batch, options, devices, crew
        self.steps = steps = ShortSteps(structure, hardware, options, devices)
        self._hops = HopPrices()
        self.moves = MoveTimes(self._hops)
        self._rough = functools.cache(lambda form: roughened(steps.skeleton(form)))
        self._solver = functools.cache(self._build_solver)
        self._both = functools.cache(self._build_both)
        self._op_times = functools.cache(OpTimes)
        self._even_times = functools.cache(lambda form: EvenTimes.of_kinds(steps.skeleton(form)))
        self._even_usage = functools.cache(self._evenly)
        self._latest: dict[Networks, tuple[Hashable, Tables]] = {}
        self._sizes = functools.cache(self._sizes_below)
        self._spare = functools.cache(self._build_spare)
        self._spare_shares = functools.cache(self._spare_share)
        self.known_of_all = functools.cache(self._known_of_all)
        self._spare_costs = functools.cache(self._spare_costs_of)
        self._priced_evenly = functools.cache(self._price_evenly)
        self.covers = functools.cache(self._covers)
        self.floors = functools.cache(self._even_passes)
        self.bubbles = functools.cache(self._build_bubbles)
        self.covers_joined_axes = COST_MODELS[options.costs].merges_axes
        """Whether two axes that act as one cost what a single axis in their place does."""
        self.likeness = functools.cache(self._likeness)
        self.costs_on = functools.cache(lambda mesh, axis: COST_MODELS[options.costs](mesh, hardware, axis))

    @functools.cached_property
    def fastest_rate(self) -> float:
        return fastest_rate(lambda mesh: self.costs_on(mesh, None), self._devices)

    def even_memory(self, ranks: int, microbatches: int) -> tuple[float, float]:
        """Of the weights, gradients and state, if all devices share them: on each device, and on its host."""
        on_host = self.steps.skeleton(self.steps.form(ranks, microbatches)).on_host
        return self._split_evenly(ranks, microbatches)[:, resources.RESIDENT].sum() / ranks, on_host / self._devices

    def _scale(self, ranks: int, microbatches: int) -> Scale:
        scaling = self.steps.skeleton(self.steps.form(ranks, microbatches)).scaling
        return scaling.at(self._batch // microbatches, self._devices // ranks)

    def _evenly(self, form: Form, ranks: int, ratios: tuple[float, ...]) -> Floats:
        skeleton, costs = self.steps.skeleton(form), self.costs_on(Mesh([1]), None)
        by_kind = self._even_times(form).at(costs, self._devices // ranks, ratios).reshape(-1, resources.COUNT)
        by_kind[:, resources.HOSTS] = np.array([each.launches for each in skeleton.kinds]) * skeleton.launch_time
        for usage, kind in zip(by_kind, skeleton.kinds, strict=True):
            for _, held, amount, resource in kind.held:
                if held.is_weight and resource not in (resources.STASH, resources.PENDING):
                    usage[resource] += held.tensor.elements * amount * ranks / self._devices
        return by_kind[skeleton.blocks]

    def _split_evenly(self, ranks: int, microbatches: int) -> Floats:
        """For any mesh: every op is split evenly, and nothing moves."""
        ratios = tuple(self._scale(ranks, microbatches).ratios.tolist())
        return self._even_usage(self.steps.form(ranks, microbatches), ranks, ratios)

    def _even_passes(self, ranks: int, microbatches: int) -> KnownUsage:
        usage = self._split_evenly(ranks, microbatches)
        return known_passes(usage, self._options.overlap, lambda each: LeastCosts(each, usage @ each, lacks_spare=True))

    def _build_bubbles(self, schedules: tuple[PipelineSchedule, ...]) -> Bubbles:
        floors = functools.partial(self.floors, schedules[0].ranks, schedules[0].microbatches)
        return Bubbles(schedules, floors, self._crew.once)

    def can_relax(self, candidate: Candidate) -> bool:
        return self._options.objective == "time" and len(candidate.stage.splitting_axes) <= MOST_AXES

    def whole_load(self, candidate: Candidate) -> Load:
        """All blocks, with all ranks' memory."""
        count, ranks, limit = candidate.microbatches, candidate.ranks, self._options.memory
        inner = max(0, len(self.steps.skeleton(self.steps.form(ranks, count)).blocks) - 2)
        return Load(
            inner, True, True, ranks * candidate.interleave, Repeats(count, count, 1), 1, limit and limit * ranks
        )

    def both(self, candidate: Candidate) -> tuple[Relaxation, Relaxation]:
        """The rough one and the fine one, which all schedules share."""
        return self._both(Candidate(candidate.mesh, candidate.pipeline, candidate.microbatches))

    def _build_both(self, candidate: Candidate) -> tuple[Relaxation, Relaxation]:
        """But for its spare part, what the rough one proves of a whole step holds for all counts that it `covers`."""
        ranks, count = candidate.ranks, candidate.microbatches
        rough = self._relaxation(candidate, self.covers(ranks, count), self._spare_shares(ranks, count))
        return rough, self._relaxation(candidate, [count], None)

    def _covers(self, ranks: int, count: int) -> tuple[int, ...]:
        """Smaller microbatches only add launches, latencies and weights' traffic, unless they divide in new ways."""
        form, batch = self.steps.form(ranks, count), self._batch
        return tuple(
            each
            for each in divisors(batch)
            if each >= count and batch // count % math.gcd(batch // each, self._devices // ranks) == 0
            if each == count or (form.microbatches is None and self.steps.form(ranks, each) == form)
        )

    def _relaxation(self, candidate: Candidate, counts: Sequence[int], spare: Spare | None) -> Relaxation:
        form, sizes = self.steps.form(ranks := candidate.ranks, counts[0]), self._sizes(ranks, tuple(counts))
        solver = self._solver(form, len(candidate.stage.splitting_axes), spare is not None)
        setting = Setting(solver, self._options.overlap, min(max(self._options.gap / 10, FINEST), _COARSEST))
        tables = functools.partial(self._tables, solver.networks, self.costs_on(candidate.mesh, candidate.axis), sizes)
        return Relaxation(
            setting, self._scale(ranks, counts[0]), self._even_usage(form, ranks, sizes.ratios), tables, spare
        )

    def _sizes_below(self, ranks: int, counts: tuple[int, ...]) -> Sizes:
        return Sizes.below([self._scale(ranks, each) for each in counts])

    def _build_spare(self, form: Form) -> tuple[Spare, Floats]:
        """And its ratios, those of the whole batch on one device."""
        skeleton, costs = self.steps.skeleton(form), self.costs_on(Mesh([1]), None)
        whole = skeleton.scaling.at(self._batch // (form.microbatches or 1), 1)
        networks = Networks(only_spare(skeleton), axes=0)
        tables = self._tables(networks, costs, Sizes.below([whole]))
        return Spare(BlockSolver(networks), tables, costs.memory_time(2**30) / 2**30), whole.ratios

    def _spare_share(self, ranks: int, count: int) -> Spare:
        spare, ratios = self._spare(self.steps.form(ranks, count))
        return spare.scaled(float((self._scale(ranks, count).ratios / ratios).min()) * ranks / self._devices)

    def _known_of_all(self, ranks: int, count: int) -> KnownUsage:
        """What a schedule's program needs beside the costs that a mesh's relaxations have proved."""
        moves = self.steps.skeleton(self.steps.form(ranks, count)).weight_moves
        usage, spare = self._split_evenly(ranks, count), self._spare_shares(ranks, count)
        known = {resources.PENDING: spare.pending}
        if self.floors(ranks, count).waiting:
            known |= {each: usage[:, each] for each in resources.HOSTS}
        others = tuple(LeastCosts(resources.unit_prices(each), blocks) for each, blocks in known.items())
        return self.floors(ranks, count)._replace(others=others, rounding=moves, spare=spare.lines())

    def least_work(self, known: Sequence[Priced], bubbles: Bubbles, ceiling: float) -> tuple[Floats, Floats]:
        """By schedule, of all ranks and of the busiest, in any plan that is quicker than the `ceiling`."""
        ranks, count = bubbles.ranks, bubbles.microbatches
        evenly = self._priced_evenly(ranks, count)
        spare = self._spare_costs(ranks, count)
        return least_work(
            [*evenly, *known], spare, evenly[0].blocks, bubbles, self._options.memory or 0, min(ceiling, _NEVER)
        )

    def _spare_costs_of(self, ranks: int, count: int) -> SpareCosts:
        @functools.lru_cache(maxsize=256)
        def costs(memory: float, backward: float, in_flight: float) -> Floats:
            prices = memory * resources.memory_prices(in_flight)
            prices[resources.BACKWARD] = backward * count
            found: Floats = self._spare_shares(ranks, count).usage(prices) @ prices
            return found

        return costs

    def _price_evenly(self, ranks: int, count: int) -> list[Priced]:
        """For any mesh, at some prices of memory. The first is zero."""
        form, limit = self.steps.form(ranks, count), self._options.memory
        usage = self._even_usage(form, ranks, self._sizes(ranks, (count,)).ratios)
        overlap = self._options.overlap
        of_time = resources.time_prices(
            Repeats(count, count, 1), overlap, resources.longer_streams(usage.sum(axis=0), overlap)
        )
        times, backward = usage @ of_time, of_time[resources.BACKWARD] / count
        prices = [0.0, *(each * times.sum() / ranks / limit for each in _WORTHS_OF_MEMORY if limit)]
        return [Priced(times + each * usage[:, resources.RESIDENT], (0, 0), each, backward) for each in prices]

    def _build_solver(self, form: Form, axes: int, is_rough: bool) -> BlockSolver:
        return BlockSolver(Networks((self._rough if is_rough else self.steps.skeleton)(form), axes))

    def _tables(self, networks: Networks, costs: CostModel, sizes: Sizes) -> Tables:
        """They take some megabytes, so only the latest are kept."""
        key, tables = self._latest.get(networks, (None, None))
        if tables is None or key != (costs, sizes):
            pool = tables.pool if tables else None
            tables = Tables(networks, self._op_times(networks), costs, sizes, self._hops, pool)
            self._latest[networks] = (costs, sizes), tables
        return tables

    def _likeness(self, mesh: Mesh, pipeline: str | None) -> Hashable:
        """Equal for meshes that differ only in the order of axes whose links are alike. They have the same plans."""
        costs: CostModel = self.costs_on(mesh, pipeline)
        return frozenset(
            tuple(
                costs.placement(group)
                for count in range(1, len(axes) + 1)
                for group in itertools.combinations(axes, count)
            )
            for axes in itertools.permutations(costs.mesh.splitting_axes)
        )
