"""The relaxations of one job. What candidates share is made once, when the first needs it."""

import functools
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.hardware import Hardware
from shardsat.cost.model import CostModel
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.planning.building import COST_MODELS
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.short_steps import Form, ShortSteps
from shardsat.relaxation import resources
from shardsat.relaxation.blocks import BlockSolver
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.mesh import Load, Relaxation, Setting
from shardsat.relaxation.moves import MoveTimes, fastest_rate
from shardsat.relaxation.networks import Networks
from shardsat.relaxation.op_times import EvenTimes, OpTimes
from shardsat.relaxation.pricing import HopPrices, Tables, even_memory
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.rough import roughened
from shardsat.relaxation.scaling import Scale, Sizes
from shardsat.relaxation.states import MOST_AXES
from shardsat.relaxation.usage import KnownUsage, LeastCosts
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure

# A mesh's tables take some megabytes, and fresh memory is slower to fill than reused.
_KEPT_TABLES = 2
_FINEST, _COARSEST = 1e-4, 1e-3


class Relaxations:
    def __init__(self, structure: ModelStructure, hardware: Hardware, options: Options, devices: int) -> None:
        self._batch, self._options, self._devices = structure.batch, options, devices
        self.steps = steps = ShortSteps(structure, hardware, options, devices)
        self._hops = HopPrices()
        self.moves = MoveTimes(self._hops)
        self._rough = functools.cache(lambda form: roughened(steps.skeleton(form)))
        self._solver = functools.cache(self._build_solver)
        self._op_times = functools.cache(OpTimes)
        self._even_times = functools.cache(lambda form: EvenTimes.of_kinds(steps.skeleton(form)))
        self._even_usage = functools.cache(self._evenly)
        self._even_memory = functools.cache(self._shared_evenly)
        self._tables = functools.lru_cache(_KEPT_TABLES)(self._build_tables)
        self.floors = functools.cache(self._even_passes)
        self.bubbles = functools.cache(self._build_bubbles)
        self.likeness = functools.cache(self._likeness)
        self.costs_on = functools.cache(lambda mesh, axis: COST_MODELS[options.costs](mesh, hardware, axis))

    @functools.cached_property
    def fastest_rate(self) -> float:
        return fastest_rate(lambda mesh: self.costs_on(mesh, None), self._devices)

    def even_memory(self, ranks: int, microbatches: int) -> float:
        """Of the weights, their gradients and the optimizer's state, if all devices share them."""
        return self._even_memory(self.steps.form(ranks, microbatches))

    def _shared_evenly(self, form: Form) -> float:
        skeleton = self.steps.skeleton(form)
        return float(np.array([even_memory(kind, self._devices) for kind in skeleton.kinds])[skeleton.blocks].sum())

    def _scale(self, ranks: int, microbatches: int) -> Scale:
        scaling = self.steps.skeleton(self.steps.form(ranks, microbatches)).scaling
        return scaling.at(self._batch // microbatches, self._devices // ranks)

    def _evenly(self, form: Form, ranks: int, ratios: tuple[float, ...]) -> Floats:
        by_kind = self._even_times(form).at(self.costs_on(Mesh([1]), None), self._devices // ranks, ratios)
        return by_kind.reshape(-1, resources.COUNT)[self.steps.skeleton(form).blocks]

    def _even_passes(self, ranks: int, microbatches: int) -> KnownUsage:
        """For any mesh: every op is split evenly, and nothing moves."""
        ratios = tuple(self._scale(ranks, microbatches).ratios.tolist())
        usage = self._even_usage(self.steps.form(ranks, microbatches), ranks, ratios)
        forward, backward = (LeastCosts(each, usage @ each) for each in resources.pass_prices(self._options.overlap))
        return KnownUsage((forward, backward))

    def _build_bubbles(self, ranks: int, microbatches: int, interleavings: tuple[int, ...]) -> Bubbles:
        schedules = [OneFOneB(ranks, each, microbatches) for each in interleavings]
        return Bubbles(schedules, functools.partial(self.floors, ranks, microbatches))

    def can_relax(self, candidate: Candidate) -> bool:
        return self._options.objective == "time" and len(candidate.stage.splitting_axes) <= MOST_AXES

    def whole_load(self, candidate: Candidate) -> Load:
        """All blocks, with all ranks' memory."""
        (_, _, count, interleave), ranks, limit = candidate, candidate.ranks, self._options.memory
        inner = max(0, len(self.steps.skeleton(self.steps.form(ranks, count)).blocks) - 2)
        return Load(inner, True, True, ranks * interleave, Repeats(count, count, 1), 1, limit and limit * ranks)

    def of(self, candidate: Candidate, is_rough: bool = False, further_counts: Sequence[int] = ()) -> Relaxation:
        """It also holds for those larger counts of microbatches, which must have the same form."""
        ranks, counts = candidate.ranks, (candidate.microbatches, *further_counts)
        form, scales = self.steps.form(ranks, counts[0]), [self._scale(ranks, each) for each in counts]
        solver, sizes = self._solver(form, len(candidate.stage.splitting_axes), is_rough), Sizes.below(scales)
        setting = Setting(solver, self._options.overlap, min(max(self._options.gap / 10, _FINEST), _COARSEST))
        tables = functools.partial(self._tables, solver.networks, self.costs_on(candidate.mesh, candidate.axis), sizes)
        return Relaxation(setting, scales[0], self._even_usage(form, ranks, sizes.spent), tables)

    def _build_solver(self, form: Form, axes: int, is_rough: bool) -> BlockSolver:
        return BlockSolver(Networks((self._rough if is_rough else self.steps.skeleton)(form), axes))

    def _build_tables(self, networks: Networks, costs: CostModel, sizes: Sizes) -> Tables:
        return Tables(networks, self._op_times(networks), costs, sizes, self._hops)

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
