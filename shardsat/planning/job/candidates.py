"""What the outer search chooses among: a pipeline's depth, a stage's mesh, the microbatches and the schedule."""

import itertools
import math
import operator
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice, located, whole_number
from shardsat.base.units import parse_count
from shardsat.cost.software import SOFTWARE, kernels_for
from shardsat.pipeline.names import PLAIN
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.schedules import SCHEDULES
from shardsat.planning.building import checked_schedule, pipeline_axis
from shardsat.relaxation.states import MOST_AXES
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.space.options import MAX_MICROBATCHES, Options
from shardsat.step.microbatches import microbatch_of
from shardsat.step.partition import check_depth
from shardsat.step.structure import ModelStructure

PIPELINE_AXIS = "pp"
_LOSS_OF_AN_AXIS = 0.003

Schedules = dict[tuple[int, int], tuple[PipelineSchedule, ...]]
"""For each depth of pipeline and count of microbatches, those that can be run."""


class Candidate(NamedTuple):
    mesh: Mesh
    """With the pipeline's axis, if there is one."""
    pipeline: str | None
    microbatches: int
    interleave: int = 1
    order: str = PLAIN
    """Its schedule's name."""

    def under(self, schedule: PipelineSchedule) -> "Candidate":
        return self._replace(interleave=schedule.interleave, order=schedule.name)

    @property
    def ranks(self) -> int:
        return self.mesh.size(self.pipeline) if self.pipeline else 1

    @property
    def axis(self) -> str | None:
        """The pipeline's, unless it has one rank."""
        return self.pipeline if self.ranks > 1 else None

    @property
    def schedule(self) -> PipelineSchedule:
        return SCHEDULES[self.order](self.ranks, self.interleave, self.microbatches)

    @property
    def stage(self) -> Mesh:
        return self.mesh.without(self.pipeline)

    @property
    def borders(self) -> frozenset[int]:
        """Between the mesh's axes, as counts of devices. To join two axes takes one away."""
        return frozenset(itertools.accumulate(self.mesh.sizes, operator.mul))

    @property
    def handicap(self) -> float:
        """Plans on more axes take longer to find, and tend to end further above their bounds."""
        return 1 + _LOSS_OF_AN_AXIS * len(self.stage.splitting_axes)

    def __str__(self) -> str:
        counts = {"microbatches": self.microbatches, "chunks a rank": self.interleave}
        words = [str(self.mesh), *(f"{count} {noun}" for noun, count in counts.items() if count > 1)]
        return ", ".join(words + [self.order] * (self.order != PLAIN))

    def options(self, asked: Options) -> Options:
        stages = asked.stages if self.ranks > 1 else None
        chosen = {"pipeline": self.pipeline, "microbatches": self.microbatches, "interleave": self.interleave}
        return replace(asked, stages=stages, schedule=self.order, **chosen)  # type: ignore[arg-type]


class Candidates:
    """All of one job, on a mesh or on a number of devices."""

    def __init__(
        self, structure: ModelStructure, where: Mesh | int, options: Options, most_axes: int = MOST_AXES
    ) -> None:
        self._structure, self._options = structure, options
        if isinstance(where, Mesh):
            self.axis = pipeline_axis(where, options)
            self.meshes = {where.size(self.axis) if self.axis else 1: [where]}
        else:
            self.axis, sizes = _depths(where, len(structure.blocks.starts), options)
            self.meshes = {ranks: _meshes_of(where, ranks, most_axes, self.axis) for ranks in sizes}
        self.schedules = self._all_schedules()

    @property
    def count(self) -> int:
        return sum(len(self.meshes[ranks]) * len(own) for (ranks, _), own in self.schedules.items())

    def groups(self) -> Iterator[tuple[list[Candidate], tuple[PipelineSchedule, ...]]]:
        """Those that differ in their meshes alone, with the schedules that each can have."""
        for (ranks, count), schedules in self.schedules.items():
            yield [self._on(mesh, count) for mesh in self.meshes[ranks]], schedules

    def leanest(self) -> Candidate:
        """Likely to be so: the shallowest pipeline, with the most microbatches that its devices can share."""

        def waste(ranks: int, count: int) -> tuple[int, ...]:
            return ranks, -math.gcd(self._structure.batch // count, self.meshes[ranks][0].devices // ranks), -count

        ranks, count = min(self.schedules, key=lambda key: waste(*key))
        return self._on(self.meshes[ranks][0], count).under(self.schedules[ranks, count][0])

    def _on(self, mesh: Mesh, microbatches: int) -> Candidate:
        return Candidate(mesh, self.axis if self.axis in mesh.names else None, microbatches)

    def _all_schedules(self) -> Schedules:
        options, blocks = self._options, self._structure.blocks
        counts = _microbatch_counts(self._structure, options)
        found = {
            (ranks, count): own
            for ranks in self.meshes
            for count in counts
            if (own := _schedules(len(blocks.starts), ranks, count, options))
        }
        if found:
            return found
        ranks, chunks = max(self.meshes), 1 if options.interleave == "auto" else options.interleave
        if len(self.meshes) == 1 and ranks > 1:
            check_depth(blocks, ranks, chunks)
            checked_schedule(_names(options)[0], ranks, chunks, counts[-1])
        asked = f"--stages with {len(options.stages)} chunks" if options.stages else f"--interleave {chunks}"
        asked = (
            f"--schedule {options.schedule}"
            if options.schedule not in (PLAIN, "auto") and not options.stages
            else asked
        )
        raise InputError(
            f"{asked} suits no pipeline of {' or '.join(map(str, self.meshes))} ranks. Leave it out, or change it."
        )


def mesh_shapes(devices: int, max_axes: int) -> list[tuple[int, ...]]:
    """In every order, since the last axes are the ones inside a node. Those with fewer axes come first."""
    shapes: list[tuple[int, ...]] = [(devices,)]
    for first in reversed(divisors(devices)[1:-1]) if max_axes > 1 else ():
        shapes += [(first, *rest) for rest in mesh_shapes(devices // first, max_axes - 1)]
    return sorted(shapes, key=len)


def _meshes_of(devices: int, ranks: int, max_axes: int, axis: str) -> list[Mesh]:
    """The pipeline's axis is outermost, and the others are named m0, m1 and so on."""
    shapes = mesh_shapes(devices // ranks, max_axes)
    return [Mesh({**({axis: ranks} if ranks > 1 else {}), **Mesh(shape).to_json()}) for shape in shapes]


def _depths(devices: int, blocks: int, options: Options) -> tuple[str, list[int]]:
    """The pipeline's axis and its sizes. Where no mesh is given, the option is a name for it, or a number of ranks."""
    given = PIPELINE_AXIS if str(options.pipeline or "auto").lower() == "auto" else str(options.pipeline)
    if not given.isidentifier() or given.lower() == "none":
        with located("--pipeline"):
            ranks = 1 if given.lower() == "none" else whole_number(parse_count(given), "its number of ranks")
            if devices % ranks:
                nearest = min(divisors(devices), key=lambda each: abs(each - ranks))
                raise InputError(f"{ranks} ranks do not divide {devices} devices. Use {nearest}.")
        return PIPELINE_AXIS, [ranks]
    return given, [ranks for ranks in divisors(devices) if ranks == 1 or (options.train and ranks <= blocks)]


def _microbatch_counts(structure: ModelStructure, options: Options) -> list[int]:
    if options.microbatches != "auto":
        return [options.microbatches]
    counts = [count for count in divisors(structure.batch) if count <= MAX_MICROBATCHES]
    if len(counts) == 1:
        return counts
    try:
        coupled = microbatch_of(structure.graph, counts[-1]).coupled
        cause = coupled and f"{coupled[0]!r} depends on statistics of the batch. Give --microbatches to cut it anyway."
    except InputError as error:
        cause = str(error)
    if cause:
        warnings.warn(f"the batch stays whole: {cause}", Notice, stacklevel=3)
    return [1] if cause else counts


def _names(options: Options) -> list[str]:
    """The schedule that was asked for, or else all that the software runs with these kernels."""
    if options.schedule != "auto":
        return [options.schedule]
    software = SOFTWARE[options.software]
    return [each for each in software.schedules if kernels_for(each, software) in (None, options.kernels)]


def _schedules(blocks: int, ranks: int, microbatches: int, options: Options) -> tuple[PipelineSchedule, ...]:
    """Those that can be run, of the ones that were asked for."""
    names = [each for each in _names(options) if ranks > 1 or each == PLAIN]
    possible = range(1, 1 + (blocks // ranks if ranks > 1 else 1))
    if options.stages:
        wanted = [each for each in possible if each * ranks == len(options.stages)]
    else:
        wanted = [each for each in possible if options.interleave in (each, "auto")]
    found = (SCHEDULES[name](ranks, each, microbatches) for name in names for each in wanted)
    return tuple(each for each in found if not each.fault)


def note_uneven_batch(batch: int, devices: int) -> None:
    if batch % devices and devices % batch:
        fewer = batch // devices * devices or max(each for each in divisors(devices) if each <= batch)
        warnings.warn(
            f"a batch of {batch} cannot be divided among {devices} devices: data parallelism reaches "
            f"{math.gcd(batch, devices)} at most. A batch of {fewer} or {-(-batch // devices) * devices} would leave "
            "more choice.",
            Notice,
            stacklevel=5,
        )
