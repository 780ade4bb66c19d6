"""A sketch for each candidate of one job. What candidates share is made once, when the first needs it."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from shardsat.cost.hardware import Hardware
from shardsat.cost.model import CostModel
from shardsat.graph.graph import Graph
from shardsat.planning.building import COST_MODELS, build_program, forward_pass, problem_on, router_for
from shardsat.planning.job.candidates import Candidate
from shardsat.relaxation.blocks import BlockSolver, least_usage
from shardsat.relaxation.family import Family, Setting
from shardsat.relaxation.networks import Networks
from shardsat.relaxation.pricing import HopPrices, Tables, even_memory, even_time, node_values, subset_sizes
from shardsat.relaxation.shares import Shares
from shardsat.relaxation.skeleton import Skeleton, skeleton_of
from shardsat.relaxation.states import MOST_AXES, Splittable
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.space.timeline import Schedule, build_schedule
from shardsat.step.cutting import locally_made, readers
from shardsat.step.layers import Blocks, layer_borders, pipeline_blocks
from shardsat.step.padding import vocabularies
from shardsat.step.shortening import Shortened, shortened

# A mesh's tables take some megabytes, and fresh memory is slower to fill than reused.
_KEPT_TABLES = 2
_FINEST, _COARSEST = 1e-4, 1e-3


class Sketches:
    def __init__(self, graph: Graph, hardware: Hardware, options: Options, devices: int) -> None:
        self._graph = graph
        self._hardware = hardware
        self._options = options
        self._devices = devices
        self.hops = HopPrices()
        self._schedule = functools.cache(self._build_schedule)
        self._skeleton = functools.cache(self._build_skeleton)
        self._solver = functools.cache(lambda key, axes: BlockSolver(Networks(self._skeleton(*key), axes)))
        self._tables = functools.lru_cache(_KEPT_TABLES)(lambda networks, costs: Tables(networks, costs, self.hops))
        self.costs_on = functools.cache(lambda mesh, axis: COST_MODELS[options.costs](mesh, hardware, axis))

    @functools.cached_property
    def short(self) -> Shortened:
        """A pin may name any layer."""
        return Shortened(self._graph, {}) if self._options.pins else shortened(self._graph)

    @functools.cached_property
    def blocks(self) -> Blocks:
        return pipeline_blocks(forward_pass(self._graph, self._devices, self._options))

    @functools.cached_property
    def _stages_change_nothing(self) -> bool:
        """Whether a step with no pipeline has a pipeline's blocks, and keeps them apart too."""
        program = forward_pass(self.short.graph, self._devices, self._options)
        borders = sorted({0, *layer_borders(program)} - {len(program.steps)})
        return self._options.kernels == "fused" and len(borders) > 1 and borders == pipeline_blocks(program).starts

    @functools.cached_property
    def shares_weights_widely(self) -> bool:
        """Whether more than two blocks read one weight, so that what a rank pays for it depends on others' cuts."""
        program = forward_pass(self._graph, self._devices, self._options)
        reading = readers(program, self.blocks.starts, locally_made(program))[0]
        return any(len(reading[name]) > 2 for name in self._graph.parameters)

    @functools.cached_property
    def has_equal_layers(self) -> bool:
        """Whether a rank's problem is the same wherever its layers start."""
        is_one_stack = list(self.short.repeats.values()) == [self.blocks.layers - 2]
        if not (is_one_stack and self.blocks.opens and self.blocks.closes) or self.shares_weights_widely:
            return False
        return len(set(self._skeleton(1, True).blocks[1:-1])) == 1

    def can_bound(self, candidate: Candidate) -> bool:
        return self._options.objective == "time" and len(candidate.stage.splitting_axes) <= MOST_AXES

    def skeleton(self, candidate: Candidate) -> Skeleton:
        return self._skeleton(*self._key(candidate))

    def _key(self, candidate: Candidate) -> tuple[int, bool]:
        return candidate.microbatches, candidate.ranks > 1 or self._stages_change_nothing

    def _build_schedule(self, microbatches: int, has_stages: bool) -> Schedule:
        options = replace(self._options, microbatches=microbatches, interleave=1, pipeline=None, stages=None)
        return build_schedule(build_program(self.short.graph, self._devices, options, 1 + has_stages, uncut=True))

    def short_problem(self, microbatches: int, has_stages: bool, mesh: Mesh) -> Problem:
        """The shortened model on one rank, with no pins."""
        options = replace(self._options, pins=[], tie_layers=False, pipeline=None, interleave=1, stages=None)
        return problem_on(self._schedule(microbatches, has_stages), router_for(mesh, self._hardware, options), options)

    def _build_skeleton(self, microbatches: int, has_stages: bool) -> Skeleton:
        graph, problem = self.short.graph, self.short_problem(microbatches, has_stages, Mesh([1]))
        if self._options.pins:  # One may make any input partial.
            problem.reductions.update(dict.fromkeys(problem.schedule.program.types, ("sum",)))
        words = frozenset(graph.types[name].shape[dim] for name, dim in vocabularies(graph))
        return skeleton_of(problem, self.short.repeats, Splittable(self._devices, self._options.pad, words))

    def floor(self, candidate: Candidate, interleavings: list[int]) -> float:
        """A bound for all meshes with as many devices and ranks: everything is split evenly, and nothing moves."""
        skeleton, devices = self.skeleton(candidate), candidate.stage.devices
        held = np.array([even_memory(kind, candidate.mesh.devices) for kind in skeleton.kinds])[skeleton.blocks].sum()
        if held > 1 + (self._options.memory or math.inf):
            return math.inf
        if self._options.objective != "time":
            return 0
        shares = Shares(len(skeleton.blocks), candidate.ranks, interleavings[-1:], candidate.microbatches)
        times = np.array([even_time(kind, self.costs(candidate), devices) for kind in skeleton.kinds])
        slowest = shares.best(shares.totals(times[skeleton.blocks], (0, 0)))[0]
        return float(max(0, shares.passes[0] * slowest - skeleton.terms))

    def families(self, candidates: Iterable[Candidate], interleavings: list[int]) -> Iterator[tuple[Candidate, Family]]:
        """For candidates that differ in their meshes alone."""
        alike: dict[int, list[Candidate]] = defaultdict(list)
        for each in candidates:
            alike[len(each.stage.splitting_axes)].append(each)
        shares, tolerance = None, min(max(self._options.gap / 10, _FINEST), _COARSEST)
        for axes, group in alike.items():
            first = group[0]
            solver = self._solver(self._key(first), axes)
            networks = solver.networks
            shares = shares or Shares(len(networks.skeleton.blocks), first.ranks, interleavings, first.microbatches)
            setting = Setting(solver, shares, self._options.overlap, self._options.memory, tolerance)
            pieces = subset_sizes([[size for size in each.stage.sizes if size > 1] for each in group])
            values = node_values(networks, self.costs(first), pieces)
            for candidate, own, least in zip(group, values, least_usage(networks, values), strict=True):
                tables = functools.partial(self._tables, networks, self.costs(candidate))
                yield candidate, Family(setting, own, least, tables)

    def costs(self, candidate: Candidate) -> CostModel:
        return self.costs_on(candidate.mesh, candidate.pipeline if candidate.ranks > 1 else None)

    def likeness(self, candidate: Candidate) -> Hashable:
        """Equal for meshes that differ only in the order of axes whose links are alike. They have the same plans."""
        costs = self.costs(candidate)
        return frozenset(
            tuple(
                costs.placement(group)
                for count in range(1, len(axes) + 1)
                for group in itertools.combinations(axes, count)
            )
            for axes in itertools.permutations(candidate.stage.splitting_axes)
        )
