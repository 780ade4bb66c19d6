"""The relaxations of one job. What candidates share is made once, when the first needs it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from shardsat.cost.hardware import Hardware
from shardsat.cost.model import CostModel
from shardsat.graph.graph import Graph
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.planning.building import COST_MODELS, build_program, forward_pass, problem_on, router_for
from shardsat.planning.job.candidates import Candidate
from shardsat.relaxation import resources
from shardsat.relaxation.blocks import BlockSolver, least_usage
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.mesh import Load, Relaxation, Setting
from shardsat.relaxation.moves import MoveTimes
from shardsat.relaxation.networks import Networks
from shardsat.relaxation.parts import starts_of
from shardsat.relaxation.pricing import HopPrices, Tables, even_memory, even_times, node_values, subset_sizes
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.skeleton import Skeleton, skeleton_of
from shardsat.relaxation.states import MOST_AXES, Splittable
from shardsat.relaxation.templates import Templates
from shardsat.relaxation.usage import KnownUsage, LeastCosts
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.space.timeline import Schedule, build_schedule
from shardsat.step.layers import pipeline_blocks
from shardsat.step.microbatches import microbatch_of
from shardsat.step.padding import padded, vocabularies
from shardsat.step.program import Recompute
from shardsat.step.shortening import Shortened, shortened
from shardsat.step.structure import ModelStructure

# A mesh's tables take some megabytes, and fresh memory is slower to fill than reused.
_KEPT_TABLES = 2
_FINEST, _COARSEST = 1e-4, 1e-3


class Relaxations:
    def __init__(self, structure: ModelStructure, hardware: Hardware, options: Options, devices: int) -> None:
        self._structure = structure
        self._hardware = hardware
        self._options = options
        self._devices = devices
        hops = HopPrices()
        self._moves = MoveTimes(hops)
        self._skeleton = functools.cache(self._build_skeleton)
        self._solver = functools.cache(lambda key, axes: BlockSolver(Networks(self._skeleton(*key), axes)))
        self._tables = functools.lru_cache(_KEPT_TABLES)(lambda networks, costs: Tables(networks, costs, hops))
        self._floors = functools.cache(self._even_passes)
        self._padded = functools.cache(self._pad)
        self._shortened = functools.cache(shortened)
        self._queues = functools.cache(self._queue_elements)
        self._templates = functools.cache(self._build_templates)
        self.bubbles = functools.cache(self._build_bubbles)
        self.likeness = functools.cache(self._likeness)
        self.costs_on = functools.cache(lambda mesh, axis: COST_MODELS[options.costs](mesh, hardware, axis))

    @functools.cached_property
    def _short(self) -> Shortened:
        """A pin may name any layer."""
        return Shortened(self._structure.graph) if self._options.pins else self._structure.short

    @functools.cached_property
    def _stages_change_nothing(self) -> bool:
        """Whether a step with no pipeline has a pipeline's blocks, and keeps them apart too."""
        program = forward_pass(self._short.graph, self._devices, self._options)
        starts = starts_of(program)
        return self._options.kernels == "fused" and len(starts) > 1 and starts == pipeline_blocks(program).starts

    @functools.cached_property
    def has_equal_layers(self) -> bool:
        """Whether a rank's problem is the same wherever its layers start."""
        blocks = self._structure.blocks
        is_one_stack = self._short.has_one_kind and len(set(self._structure.kinds)) == 1
        return is_one_stack and blocks.opens and blocks.closes and len(set(self._skeleton(1, True).blocks[1:-1])) == 1

    def _key(self, ranks: int, microbatches: int) -> tuple[int, bool]:
        return microbatches, ranks > 1 or self._stages_change_nothing

    def _short_step(self, graph: Graph, microbatches: int, has_stages: bool, recompute: Recompute) -> Schedule:
        options = replace(self._options, microbatches=microbatches, interleave=1, stages=None, recompute=recompute)
        return build_schedule(build_program(graph, self._devices, options, 1 + has_stages, uncut=True))

    def _on_one_axis(self, step: Schedule, size: int) -> Problem:
        options = replace(self._options, pins=[], tie_layers=False, pipeline=None, interleave=1, stages=None)
        return problem_on(step, router_for(Mesh(x=size), self._hardware, options), options)

    def _build_skeleton(self, microbatches: int, has_stages: bool) -> Skeleton:
        graph = self._short.graph
        problem = self._on_one_axis(self._short_step(graph, microbatches, has_stages, self._options.recompute), 1)
        if self._options.pins:  # One may make any input partial.
            problem.reductions.update(dict.fromkeys(problem.schedule.program.types, ("sum",)))
        whole = self._structure.graph
        words = frozenset(whole.types[name].shape[dim] for name, dim in vocabularies(whole))
        return skeleton_of(problem, self._short, Splittable(self._devices, self._options.pad, words))

    def even_memory(self, ranks: int, microbatches: int) -> float:
        """Of the weights, their gradients and the optimizer's state, if all devices share them."""
        skeleton = self._skeleton(*self._key(ranks, microbatches))
        return float(np.array([even_memory(kind, self._devices) for kind in skeleton.kinds])[skeleton.blocks].sum())

    def floors(self, ranks: int, microbatches: int) -> KnownUsage:
        """For any mesh: every op is split evenly, and nothing moves."""
        return self._floors(ranks, microbatches)

    def _even_passes(self, ranks: int, microbatches: int) -> KnownUsage:
        skeleton, costs = self._skeleton(*self._key(ranks, microbatches)), self.costs_on(Mesh([1]), None)
        usage = np.array([even_times(kind, costs, self._devices // ranks) for kind in skeleton.kinds])[skeleton.blocks]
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
        inner = max(0, len(self._skeleton(*self._key(ranks, count)).blocks) - 2)
        return Load(inner, True, True, ranks * interleave, Repeats(count, count, 1), 1, limit and limit * ranks)

    def of(self, candidates: Iterable[Candidate]) -> Iterator[tuple[Candidate, Relaxation]]:
        """For candidates that differ in their meshes alone."""
        alike: dict[int, list[Candidate]] = defaultdict(list)
        for each in candidates:
            alike[len(each.stage.splitting_axes)].append(each)
        for axes, group in alike.items():
            solver = self._solver(self._key(group[0].ranks, group[0].microbatches), axes)
            setting = Setting(solver, self._options.overlap, min(max(self._options.gap / 10, _FINEST), _COARSEST))
            pieces = subset_sizes([[size for size in each.stage.sizes if size > 1] for each in group])
            values = node_values(networks := solver.networks, self.costs_on(group[0].mesh, group[0].axis), pieces)
            for candidate, own, least in zip(group, values, least_usage(networks, values), strict=True):
                tables = functools.partial(self._tables, networks, self.costs_on(candidate.mesh, candidate.axis))
                yield candidate, Relaxation(setting, own, least[networks.skeleton.blocks], tables)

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

    def templates(
        self, ranks: int, microbatches: int, recompute: Recompute, primes: tuple[int, ...]
    ) -> tuple[Templates, list[int]]:
        """On a model that is padded for meshes with these primes, the innermost last. With its blocks' stand-ins."""
        return self._templates(self._padded(primes), *self._key(ranks, microbatches), recompute)

    def queue_excess(self, few: int, many: int) -> float:
        """At most so many times as long are the experts' queues over a step of few microbatches as over many."""
        return max((own / other for own, other in zip(self._queues(few), self._queues(many), strict=True)), default=1)

    def _queue_elements(self, microbatches: int) -> list[int]:
        graph = microbatch_of(self._short.graph, microbatches).graph if microbatches > 1 else self._short.graph
        nodes = (step.node for step in forward_pass(graph, self._devices, self._options).steps)
        return [node.signature.results[0].elements * microbatches for node in nodes if node.op == "dispatch"]

    def _pad(self, primes: tuple[int, ...]) -> Graph:
        graph = self._structure.graph
        for mesh in (primes[-1:], primes) if self._options.pad and primes else ():
            longer, paddings = padded(graph, Mesh(mesh))
            graph = longer if paddings else graph
        return graph

    def _build_templates(
        self, graph: Graph, microbatches: int, has_stages: bool, recompute: Recompute
    ) -> tuple[Templates, list[int]]:
        short = self._short if graph is self._structure.graph else self._shortened(graph)
        step = self._short_step(short.graph, microbatches, has_stages, recompute)
        words = {graph.types[name].shape[dim] for name, dim in vocabularies(graph) if self._options.pad}
        templates = Templates(
            functools.partial(self._on_one_axis, step), short.graph, self._moves, self._options.pad, words
        )
        return templates, short.stand_ins(step.program, templates.parts.starts)
