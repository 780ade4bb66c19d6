"""Steps of the shortened model, on which all bounds are proved. Most counts of microbatches share one."""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple

from shardsat.base.errors import InputError
from shardsat.cost.hardware import Hardware
from shardsat.cost.software import SOFTWARE, Recompute
from shardsat.graph.graph import Graph
from shardsat.pipeline.names import PLAIN
from shardsat.planning.building import build_program, forward_pass, problem_on, router_for
from shardsat.relaxation.parts import starts_of
from shardsat.relaxation.scaling import Scaling, marked_batch
from shardsat.relaxation.skeleton import Skeleton, skeleton_of
from shardsat.relaxation.states import Splittable
from shardsat.relaxation.templates import Templates
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.space.options import Options, without_speed_ups
from shardsat.space.overlap import Streams
from shardsat.space.problem import Problem
from shardsat.space.timeline import Schedule, build_schedule
from shardsat.step.layers import pipeline_blocks
from shardsat.step.microbatches import microbatch_of, with_batch
from shardsat.step.padding import padded, vocabularies
from shardsat.step.shortening import Shortened, shortened
from shardsat.step.structure import ModelStructure

_ADDED_UP = 2


class Form(NamedTuple):
    """What a step's ops depend on."""

    microbatches: int | None
    """None stands for all counts that add up gradients, and leave a microbatch more than one example."""
    has_stages: bool


class ShortSteps:
    def __init__(self, structure: ModelStructure, hardware: Hardware, options: Options, devices: int) -> None:
        self._structure, self._hardware, self._options, self._devices = structure, hardware, options, devices
        self.skeleton = functools.cache(self._build_skeleton)
        self._step = functools.cache(self._build_step)
        self._padded = functools.cache(self._pad)
        self._shortened = functools.cache(shortened)
        self._templates = functools.cache(self._build_templates)
        self._scales = functools.cache(self._can_scale)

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
        return (
            is_one_stack and blocks.opens and blocks.closes and len(set(self.skeleton(Form(1, True)).blocks[1:-1])) == 1
        )

    def form(self, ranks: int, microbatches: int) -> Form:
        has_stages = ranks > 1 or self._stages_change_nothing
        is_shared = 1 < microbatches < self._structure.batch and self._scales(has_stages)
        return Form(None if is_shared else microbatches, has_stages)

    def rough_form(self, ranks: int, microbatches: int) -> Form:
        """One microbatch takes no less than each of several would, but for what is done to the gradients alone."""
        has_stages = ranks > 1 or self._stages_change_nothing
        is_alike = microbatches == 1 and self._scales(has_stages) and self._only_adds_up
        return Form(None, has_stages) if is_alike else self.form(ranks, microbatches)

    @functools.cached_property
    def _only_adds_up(self) -> bool:
        graph = self._short.graph
        adds_no_op = len(microbatch_of(graph, self._structure.batch).graph.nodes) == len(graph.nodes)
        return adds_no_op and not SOFTWARE[self._options.software].frees_gradients

    def _can_scale(self, has_stages: bool) -> bool:
        if self._options.microbatches != "auto" or len(batches := divisors(self._structure.batch)[1:]) < 2:
            return False
        with contextlib.suppress(InputError):  # The marked batch may be too large, or the batch not to be cut.
            scaling = self._step(self._short.graph, Form(None, has_stages), self._options.recompute)[1]
            return scaling.fuses_alike((batches[0], batches[-1]), self._devices)
        return False

    def _build_step(self, graph: Graph, form: Form, recompute: Recompute) -> tuple[Schedule, Scaling]:
        marker, count, batch = None, form.microbatches or _ADDED_UP, self._structure.batch
        if form.microbatches is None:
            marker, size = marked_batch(graph, batch, self._devices)
            graph = with_batch(graph, batch := size * count)
        options = replace(self._options, microbatches=count, interleave=1, stages=None, recompute=recompute)
        program = build_program(graph, self._devices, options, 1 + form.has_stages, uncut=True)
        return build_schedule(program), Scaling(program, batch // count, marker, options.expert_load)

    def _on_one_axis(self, step: Schedule, size: int) -> Problem:
        options = replace(
            self._options, pins=[], tie_layers=False, pipeline=None, interleave=1, schedule=PLAIN, stages=None
        )
        # An overlap's buffers are left out, since a search may switch it off.
        router = router_for(Mesh(x=size), self._hardware, options)
        problem = problem_on(step, router, without_speed_ups(options), self._devices)
        return replace(problem, streams=Streams.of(options, self._hardware, step.program))

    def _build_skeleton(self, form: Form) -> Skeleton:
        step, scaling = self._step(self._short.graph, form, self._options.recompute)
        problem, whole = self._on_one_axis(step, 1), self._structure.graph
        if self._options.pins:  # One may make any input partial.
            problem.reductions.update(dict.fromkeys(step.program.types, ("sum",)))
        words = frozenset(whole.types[name].shape[dim] for name, dim in vocabularies(whole))
        return skeleton_of(problem, self._short, Splittable(self._devices, self._options.pad, words), scaling)

    def templates(self, form: Form, recompute: Recompute, primes: tuple[int, ...]) -> tuple[Templates, list[int]]:
        """On a model that is padded for meshes with these primes, the innermost last. With its blocks' stand-ins."""
        return self._templates(self._padded(primes), form, recompute)

    def _pad(self, primes: tuple[int, ...]) -> Graph:
        graph = self._structure.graph
        for mesh in (primes[-1:], primes) if self._options.pad and primes else ():
            longer, paddings = padded(graph, Mesh(mesh))
            graph = longer if paddings else graph
        return graph

    def _build_templates(self, graph: Graph, form: Form, recompute: Recompute) -> tuple[Templates, list[int]]:
        short = self._short if graph is self._structure.graph else self._shortened(graph)
        step, scaling = self._step(short.graph, form, recompute)
        words = {graph.types[name].shape[dim] for name, dim in vocabularies(graph) if self._options.pad}
        templates = Templates(functools.partial(self._on_one_axis, step), scaling, self._options.pad, words)
        return templates, short.stand_ins(step.program, templates.parts.starts)
