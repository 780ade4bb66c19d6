"""What the outer search chooses among: a pipeline's depth, a stage's mesh, the microbatches and the interleaving."""

import warnings
from dataclasses import replace
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice, located, whole_number
from shardsat.base.units import parse_count
from shardsat.graph.graph import Graph
from shardsat.pipeline.passes import can_interleave
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.space.options import MAX_MICROBATCHES, Options
from shardsat.step.microbatches import microbatch_of

PIPELINE_AXIS = "pp"

Schedules = dict[tuple[int, int], list[int]]
"""For each depth of pipeline and count of microbatches that can be run, the interleavings."""


class Candidate(NamedTuple):
    mesh: Mesh
    """With the pipeline's axis, if there is one."""
    pipeline: str | None
    microbatches: int
    interleave: int = 1

    @property
    def ranks(self) -> int:
        return self.mesh.size(self.pipeline) if self.pipeline else 1

    @property
    def stage(self) -> Mesh:
        return self.mesh.without(self.pipeline)

    def __str__(self) -> str:
        counts = {"microbatches": self.microbatches, "chunks a rank": self.interleave}
        return ", ".join([str(self.mesh), *(f"{count} {noun}" for noun, count in counts.items() if count > 1)])

    def options(self, asked: Options) -> Options:
        stages = asked.stages if self.ranks > 1 else None
        chosen = {"pipeline": self.pipeline, "microbatches": self.microbatches, "interleave": self.interleave}
        return replace(asked, stages=stages, **chosen)  # type: ignore[arg-type]


def mesh_shapes(devices: int, max_axes: int) -> list[tuple[int, ...]]:
    """In every order, since the last axes are the ones inside a node. Those with fewer axes come first."""
    shapes: list[tuple[int, ...]] = [(devices,)]
    for first in reversed(divisors(devices)[1:-1]) if max_axes > 1 else ():
        shapes += [(first, *rest) for rest in mesh_shapes(devices // first, max_axes - 1)]
    return sorted(shapes, key=len)


def meshes_of(devices: int, ranks: int, max_axes: int, axis: str = PIPELINE_AXIS) -> list[Mesh]:
    """The pipeline's axis is outermost, and the others are named m0, m1 and so on."""
    shapes = mesh_shapes(devices // ranks, max_axes)
    return [Mesh({**({axis: ranks} if ranks > 1 else {}), **Mesh(shape).to_json()}) for shape in shapes]


def depths(devices: int, blocks: int, options: Options) -> tuple[str, list[int]]:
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


def microbatch_counts(graph: Graph, options: Options) -> list[int]:
    if options.microbatches != "auto":
        return [options.microbatches]
    batch = next((graph.types[name].shape[0] for name in graph.inputs if graph.types[name].rank), 1)
    counts = [count for count in divisors(batch) if count <= MAX_MICROBATCHES]
    if len(counts) == 1:
        return counts
    try:
        coupled = microbatch_of(graph, counts[-1]).coupled
        cause = coupled and f"{coupled[0]!r} depends on statistics of the batch. Give --microbatches to cut it anyway."
    except InputError as error:
        cause = str(error)
    if cause:
        warnings.warn(f"the batch stays whole: {cause}", Notice, stacklevel=3)
    return [1] if cause else counts


def schedules_of(depths: list[int], counts: list[int], blocks: int, options: Options) -> Schedules:
    found = {(ranks, count): _interleavings(blocks, ranks, count, options) for ranks in depths for count in counts}
    return {key: own for key, own in found.items() if own}


def _interleavings(blocks: int, ranks: int, microbatches: int, options: Options) -> list[int]:
    """Those that can be run, of the ones that were asked for."""
    most = blocks // ranks if ranks > 1 and can_interleave(ranks, microbatches) else int(ranks <= blocks)
    wanted = range(1, most + 1)
    if options.stages:
        return [each for each in wanted if each * ranks == len(options.stages)]
    return [each for each in wanted if options.interleave in (each, "auto")]
