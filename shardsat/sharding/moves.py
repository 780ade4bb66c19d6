"""Which moves exist: the slices and collectives that lead from one layout to another, and what each sends."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.sharding.layout import Axes, Layout, all_layouts
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape

MAX_LAYOUTS = 20_000


class Collective(StrEnum):
    """One hop of a move. A slice is the trivial one: each device drops a part of its block."""

    SLICE = "slice"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_REDUCE = "all_reduce"
    ALL_TO_ALL = "all_to_all"
    PERMUTE = "permute"


class Ring(NamedTuple):
    """A collective as a ring of devices runs it. `bytes_sent` is by each device."""

    steps: int
    bytes_sent: int


def on_a_ring(collective: Collective, devices: int, local_bytes: int) -> Ring:
    """`local_bytes` is what each device holds beforehand."""
    match collective:
        case Collective.SLICE:
            steps, chunks = 0, 1
        case Collective.ALL_GATHER:
            steps, chunks = devices - 1, 1
        case Collective.REDUCE_SCATTER | Collective.ALL_TO_ALL:
            steps, chunks = devices - 1, devices
        case Collective.ALL_REDUCE:
            steps, chunks = 2 * (devices - 1), devices
        case Collective.PERMUTE:
            steps, chunks = 1, 1
        case _:
            assert_never(collective)
    return Ring(steps, -(-local_bytes * steps // chunks))


def reachable(source: Layout, target: Layout) -> bool:
    """Whether some hops lead from one layout to the other. They can split a tensor any way, but not make it partial."""
    if source.is_absent or target.is_absent:
        return target.is_absent
    return not target.partial or (target.reduction == source.reduction and set(target.partial) <= set(source.partial))


def reachable_pairs(sources: Sequence[Layout], targets: Sequence[Layout]) -> NDArray[np.bool_]:
    """By source and target. Splits play no part, so each way of being partial is asked about once."""
    kinds: dict[Layout, int] = {}
    rows, columns = (
        np.array([kinds.setdefault(Layout((), *layout[1:]), len(kinds)) for layout in side], dtype=np.int64)
        for side in (sources, targets)
    )
    answers = np.array([[reachable(source, target) for target in kinds] for source in kinds], dtype=np.bool_)
    return answers.reshape(len(kinds), len(kinds))[np.ix_(rows, columns)]


class HopKind(NamedTuple):
    """All that a hop's price depends on, besides the tensor's size."""

    collective: Collective
    axes: Axes
    pieces_before: int


class HopGraph:
    """Hops in compressed rows, by source. Every reduction moves alike, so only sums are listed.

    With `merges_axes`, one gather or scatter may run over several mesh axes of a dim.
    """

    def __init__(self, shape: Shape, mesh: Mesh, deadline: Deadline, merges_axes: bool = False) -> None:
        self._most_axes = len(mesh.names) if merges_axes else 1
        self.layouts = list(itertools.islice(all_layouts(shape, mesh, ("sum",)), MAX_LAYOUTS + 1))
        if len(self.layouts) > MAX_LAYOUTS:
            raise InputError(
                f"a tensor of rank {len(shape)} has more than {MAX_LAYOUTS} layouts on the "
                f"{len(mesh.splitting_axes)} axes of mesh {mesh}, too many to search. Merge some mesh axes."
            )
        self._mesh = mesh
        self._numbers = {layout: number for number, layout in enumerate(self.layouts)}
        self._alike: dict[tuple[Shape, Axes], list[Layout]] = defaultdict(list)
        for layout in self.layouts:
            self._alike[self._block(layout)].append(layout)
        pieces = [mesh.pieces(layout.split_axes) for layout in self.layouts]
        kinds: dict[HopKind, int] = {}
        hops = []
        for source, layout in enumerate(self.layouts):
            deadline.check()
            for collective, axes, after in self._collectives(layout):
                if (target := self._numbers.get(after)) is not None:
                    kind = kinds.setdefault(HopKind(collective, axes, pieces[source]), len(kinds))
                    hops.append((source, target, kind))
            hops += [(coarse, source, -1) for coarse in self._sliced_from(layout)]
        self.kinds = [*kinds, HopKind(Collective.SLICE, (), 1)]
        self.pieces = np.array(pieces, dtype=np.int64)
        columns = np.array(sorted(hops), dtype=np.int64).reshape(-1, 3).T
        self.sources, self.targets, self.kind_of = (np.ascontiguousarray(column) for column in columns)
        self.row_starts = np.searchsorted(self.sources, np.arange(len(self.layouts) + 1))

    def number(self, layout: Layout) -> int:
        """An absent tensor is on no path, so any number will do for it."""
        return 0 if layout.is_absent else self._numbers[Layout(layout.dims, layout.partial)]

    def _block(self, layout: Layout) -> tuple[Shape, Axes]:
        return tuple(self._mesh.pieces(axes) for axes in layout.dims), layout.partial

    def _sliced_from(self, layout: Layout) -> list[int]:
        """One slice may add minor axes to any number of dims."""
        prefixes = [[axes[:count] for count in range(len(axes) + 1)] for axes in layout.dims]
        coarser = (Layout(dims, layout.partial) for dims in itertools.product(*prefixes))
        return [self._numbers[other] for other in coarser if other != layout]

    def _collectives(self, layout: Layout) -> Iterator[tuple[Collective, Axes, Layout]]:
        """Blocks stay contiguous only if axes leave and join a dim at its minor end."""
        for dim, axes in enumerate(layout.dims):
            for count in range(1, min(len(axes), self._most_axes) + 1):
                yield Collective.ALL_GATHER, axes[-count:], layout.with_dim(dim, axes[:-count])
            for kept in range(len(axes)):
                emptied = layout.with_dim(dim, axes[:kept])
                for other, present in enumerate(layout.dims):
                    if other != dim:
                        yield Collective.ALL_TO_ALL, axes[kept:], emptied.with_dim(other, present + axes[kept:])
            for count in range(1, self._most_axes + 1):
                for group in itertools.permutations(layout.partial, count):
                    yield Collective.REDUCE_SCATTER, group, layout.reduced(group).with_dim(dim, axes + group)
        for count in range(1, len(layout.partial) + 1):
            for group in itertools.combinations(layout.partial, count):
                yield Collective.ALL_REDUCE, group, layout.reduced(group)
        before = self._places(layout)
        for after in self._alike[self._block(layout)]:
            if after != layout:
                places = self._places(after)
                changed = tuple(axis for axis in self._mesh.names if places.get(axis) != before.get(axis))
                yield Collective.PERMUTE, changed, after

    def _places(self, layout: Layout) -> dict[str, tuple[int, int]]:
        """For each splitting axis, its dim and its stride in blocks. A permute runs over those that change."""
        return {
            axis: (dim, self._mesh.pieces(axes[position + 1 :]))
            for dim, axes in enumerate(layout.dims)
            for position, axis in enumerate(axes)
        }


def divisible_part(shape: Shape, mesh: Mesh) -> Shape:
    """Shapes that agree in this have the same layouts."""
    return tuple(math.gcd(size, mesh.devices) for size in shape)
