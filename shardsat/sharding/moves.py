"""The layouts of a shape, and the single slices and collectives that lead from one to another."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.sharding.layout import Axes, Layout, all_layouts
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape

MAX_LAYOUTS = 20_000


class HopKind(NamedTuple):
    """All that a hop's price depends on, besides the tensor's size."""

    collective: str
    axes: Axes
    pieces_before: int


class HopGraph:
    """Hops in compressed rows, by source. Every reduction moves alike, so only sums are listed."""

    def __init__(self, shape: Shape, mesh: Mesh, deadline: Deadline) -> None:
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
        self.kinds = [*kinds, HopKind("slice", (), 1)]
        self.pieces = np.array(pieces, dtype=np.int64)
        columns = np.array(sorted(hops), dtype=np.int64).reshape(-1, 3).T
        self.sources, self.targets, self.kind_of = (np.ascontiguousarray(column) for column in columns)
        self.row_starts = np.searchsorted(self.sources, np.arange(len(self.layouts) + 1))

    def number(self, layout: Layout) -> int:
        return self._numbers[Layout(layout.dims, layout.partial)]

    def _block(self, layout: Layout) -> tuple[Shape, Axes]:
        return tuple(self._mesh.pieces(axes) for axes in layout.dims), layout.partial

    def _sliced_from(self, layout: Layout) -> list[int]:
        """One slice may add minor axes to any number of dims."""
        prefixes = [[axes[:count] for count in range(len(axes) + 1)] for axes in layout.dims]
        coarser = (Layout(dims, layout.partial) for dims in itertools.product(*prefixes))
        return [self._numbers[other] for other in coarser if other != layout]

    def _collectives(self, layout: Layout) -> Iterator[tuple[str, Axes, Layout]]:
        """Blocks stay contiguous only if axes leave and join a dim at its minor end."""
        for dim, axes in enumerate(layout.dims):
            if axes:
                yield "all_gather", axes[-1:], layout.with_dim(dim, axes[:-1])
            for kept in range(len(axes)):
                emptied = layout.with_dim(dim, axes[:kept])
                for other, present in enumerate(layout.dims):
                    if other != dim:
                        yield "all_to_all", axes[kept:], emptied.with_dim(other, present + axes[kept:])
            for axis in layout.partial:
                yield "reduce_scatter", (axis,), layout.reduced((axis,)).with_dim(dim, (*axes, axis))
        for count in range(1, len(layout.partial) + 1):
            for group in itertools.combinations(layout.partial, count):
                yield "all_reduce", group, layout.reduced(group)
        before = self._places(layout)
        for after in self._alike[self._block(layout)]:
            if after != layout:
                places = self._places(after)
                yield "permute", tuple(axis for axis in self._mesh.names if places.get(axis) != before.get(axis)), after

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
