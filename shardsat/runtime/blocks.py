"""Which device holds which block of a tensor. Devices are numbered in the mesh's row-major order."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape

Place = Mapping[str, Any]
"""A device's coordinate on each mesh axis. Under JAX the coordinates are traced values."""

_COMBINE: dict[str, Any] = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}


class Span(NamedTuple):
    start: Any
    size: int


Region = tuple[Span, ...]


@functools.lru_cache(maxsize=64)
def places(mesh: Mesh) -> list[Place]:
    return [dict(zip(mesh.names, place, strict=True)) for place in itertools.product(*map(range, mesh.sizes))]


def index_along(axes: Axes, mesh: Mesh, place: Place) -> Any:
    """A device's number within its group over `axes`, of which the first is major."""
    index = 0
    for axis in axes:
        index = index * mesh.size(axis) + place[axis]
    return index


def region(shape: Shape, layout: Layout, mesh: Mesh, place: Place) -> Region:
    sizes = [size // mesh.pieces(axes) for size, axes in zip(shape, layout.dims, strict=True)]
    return tuple(
        Span(index_along(axes, mesh, place) * size, size) for size, axes in zip(sizes, layout.dims, strict=True)
    )


def whole_region(shape: Shape) -> Region:
    return tuple(Span(0, size) for size in shape)


def sliced_region(shape: Shape, before: Layout, after: Layout, mesh: Mesh, place: Place) -> Region:
    """Where the block after a slice lies within the block before it, which has this shape."""
    added = tuple(fine[len(coarse) :] for coarse, fine in zip(before.dims, after.dims, strict=True))
    return region(shape, Layout(added), mesh, place)


def as_index(part: Region) -> tuple[Any, ...]:
    # The ellipsis keeps a 0-d result an array.
    return (*(slice(start, start + size) for start, size in part), ...)


@functools.lru_cache(maxsize=256)
def groups(axes: Axes, mesh: Mesh) -> list[list[int]]:
    """The devices that differ only along `axes`, each group in the order of `index_along`."""
    last = [mesh.names.index(axis) for axis in axes]
    first = [dim for dim in range(len(mesh.names)) if dim not in last]
    grid = np.arange(mesh.devices).reshape(mesh.sizes).transpose(first + last)
    found: list[list[int]] = grid.reshape(-1, mesh.pieces(axes)).tolist()
    return found


def changed_dims(before: Layout, after: Layout) -> tuple[int, int]:
    """The dim that loses axes in a hop, and the one that gains some. Either is -1 if there is none."""
    change = [len(new) - len(old) for old, new in zip(before.dims, after.dims, strict=True)]
    return (
        next((dim for dim, count in enumerate(change) if count < 0), -1),
        next((dim for dim, count in enumerate(change) if count > 0), -1),
    )


def with_groups_in_a_row(block: Any, before: Layout, after: Layout, mesh: Mesh) -> Any:
    """Ahead of an all-to-all that cuts the first two dims at once: the block, with its pieces along the first."""
    if not (counts := _gained_pieces(before, after, mesh)):
        return block
    (rows, columns), (first, second, *rest) = counts, block.shape
    pieces = block.reshape(rows, first // rows, columns, -1).swapaxes(1, 2)
    return pieces.reshape(first * columns, second // columns, *rest)


def with_groups_in_place(block: Any, before: Layout, after: Layout, mesh: Mesh) -> Any:
    """The reverse, after one that joins both."""
    if not (counts := _gained_pieces(after, before, mesh)):
        return block
    (rows, columns), (first, second, *rest) = counts, block.shape
    pieces = block.reshape(rows, columns, first // (rows * columns), -1).swapaxes(1, 2)
    return pieces.reshape(first // columns, second * columns, *rest)


def _gained_pieces(before: Layout, after: Layout, mesh: Mesh) -> tuple[int, ...]:
    """Of the first two dims, if both gain axes."""
    gained = [new[len(old) :] for old, new in zip(before.dims[:2], after.dims[:2], strict=True)]
    return tuple(map(mesh.pieces, gained)) if len(gained) == 2 and all(gained) else ()


@functools.lru_cache(maxsize=256)
def permute_pairs(before: Layout, after: Layout, axes: Axes, mesh: Mesh) -> list[tuple[int, int]]:
    """Sender and receiver, by their numbers within a group over `axes`. Who has the right block already keeps it."""
    members = [places(mesh)[device] for device in groups(axes, mesh)[0]]
    has, needs = (
        [tuple(index_along(on_dim, mesh, place) for on_dim in layout.dims) for place in members]
        for layout in (before, after)
    )
    spare = defaultdict(list)
    for member, block in enumerate(has):
        if block != needs[member]:
            spare[block].append(member)
    return [(member if block == has[member] else spare[block].pop(), member) for member, block in enumerate(needs)]


def holds_zeros(layout: Layout, mesh: Mesh, place: Place) -> Any:
    """A whole value becomes a partial sum by staying on the first device of each group."""
    return layout.reduction == "sum" and index_along(layout.partial, mesh, place) != 0


def block_of(array: NDArray[Any], layout: Layout, mesh: Mesh, place: Place) -> NDArray[Any]:
    block: NDArray[Any] = array[as_index(region(array.shape, layout, mesh, place))]
    return np.zeros_like(block) if holds_zeros(layout, mesh, place) else block.copy()


def reduced_blocks(blocks: Sequence[NDArray[Any]], layout: Layout, mesh: Mesh) -> list[tuple[int, NDArray[Any]]]:
    """For each group over the partial axes, its first device and the block that its terms make up."""
    if not layout.partial:
        return list(enumerate(blocks))
    combine = _COMBINE[layout.reduction]
    return [(group[0], combine([blocks[each] for each in group], axis=0)) for group in groups(layout.partial, mesh)]


def assemble(blocks: Sequence[NDArray[Any]], shape: Shape, layout: Layout, mesh: Mesh) -> NDArray[Any]:
    """The whole tensor, from every device's block."""
    whole = np.empty(shape, blocks[0].dtype)
    for device, block in reduced_blocks(blocks, layout, mesh):
        whole[as_index(region(shape, layout, mesh, places(mesh)[device]))] = block
    return whole


def stride_of(axis: str, layout: Layout, mesh: Mesh) -> int:
    """DTensor's `split_factor`: the pieces made by the axes that are major to `axis` but later in the mesh."""
    axes = next(axes for axes in layout.dims if axis in axes)
    return mesh.pieces(major for major in axes[: axes.index(axis)] if mesh.names.index(major) > mesh.names.index(axis))
