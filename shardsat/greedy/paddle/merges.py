"""The ways in which Paddle settles, from what each tensor has, which mesh axes split which label."""

import math
from collections.abc import Mapping, Sequence

from shardsat.base.errors import InputError
from shardsat.greedy.paddle.labels import Seen, Splits
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape

Sizes = Mapping[str, int]


class Refusal(InputError):
    """Paddle raises an error on these layouts."""


def merge_single(tensors: Sequence[Seen]) -> Splits:
    """Tensors that split a label must agree on how. A contested mesh axis stays with the label that met it first."""
    merged: Splits = {}
    for term, _, layout in tensors:
        for label, axes in zip(term, layout.dims, strict=True):
            if label and axes and merged.setdefault(label, axes) != axes:
                raise Refusal(
                    f"axis on two mesh dims: one dim is split over {'*'.join(merged[label])} in one place and over "
                    f"{'*'.join(axes)} in another, which Paddle refuses. Give both the same split."
                )
    taken: set[str] = set()
    for label, axes in merged.items():
        merged[label] = tuple(axis for axis in axes if axis not in taken)
        taken.update(axes)
    return merged


def merge_general(tensors: Sequence[Splits], sizes: Sizes, mesh: Mesh) -> Splits:
    """A label pools every tensor's axes, the finest split first. A contested axis goes to the largest label."""

    def fineness(axes: Axes) -> tuple[int, int, list[int]]:
        return -len(axes), -mesh.pieces(axes), [mesh.names.index(axis) for axis in axes]

    merged: Splits = {}
    for label in dict.fromkeys(label for splits in tensors for label in splits):
        offers = sorted((splits.get(label, ()) for splits in tensors), key=fineness)
        merged[label] = dividing(tuple(dict.fromkeys(sum(offers, ()))), sizes[label], mesh)
    owners = {axis: label for label in sorted(merged, key=sizes.__getitem__) for axis in merged[label]}
    return {label: tuple(axis for axis in axes if owners[axis] == label) for label, axes in merged.items()}


def merge_elementwise(tensors: Sequence[Splits], sizes: Sizes, mesh: Mesh) -> Splits:
    """Follow the more sharded of two tensors, and add to it whatever axes of the other are still free."""

    def co_shards(splits: Splits) -> int:
        return sum(len(axes) > 1 for axes in splits.values())

    def spread(splits: Splits) -> tuple[int, int]:
        return mesh.pieces({axis for axes in splits.values() for axis in axes}), len(splits)

    leader, other = tensors
    if co_shards(other) > co_shards(leader) or spread(other) > spread(leader):
        leader, other = other, leader
    merged = dict(leader)
    for label in max(tensors, key=len):
        taken = {axis for axes in merged.values() for axis in axes}
        free = tuple(axis for axis in other.get(label, ()) if axis not in taken)
        merged[label] = dividing(merged.get(label, ()) + free, sizes.get(label, 1), mesh)
    return merged


def merge_matmul(x: Splits, y: Splits, roles: str, sizes: Sizes, mesh: Mesh) -> Splits:
    """Batch dims choose first, then rows and columns, the larger first. The contracted dim gets what is left.

    `roles` has the labels of the rows, the contracted dim and the columns. All others are batch dims.
    """
    rows, inner, columns = tuple(roles)
    batches = [{label: axes for label, axes in splits.items() if label not in roles} for splits in (x, y)]
    merged = merge_elementwise(batches, sizes, mesh)

    def free(axes: Axes) -> Axes:
        return tuple(axis for axis in axes if all(axis not in taken for taken in merged.values()))

    for label, splits in sorted([(rows, x), (columns, y)], key=lambda pair: -sizes.get(pair[0], 0)):
        merged[label] = free(splits.get(label, ()))
    return merged | merge_elementwise([{inner: free(splits.get(inner, ()))} for splits in (x, y)], sizes, mesh)


def align(tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    """For tensors that are joined. A mesh axis on which they differ goes to the free dim that moves least data."""
    term, shape, _ = tensors[0]

    def placement(layout: Layout, axis: str) -> int | str | None:
        partial = layout.reduction if axis in layout.partial else None
        return next((dim for dim, axes in enumerate(layout.dims) if axis in axes), partial)

    def elements(tensor: Seen) -> int:
        """Paddle counts only the last mesh axis of a co-shard."""
        last = [max(axes, key=mesh.names.index) for axes in tensor.layout.dims if axes]
        return math.prod(local_shape(tensor.shape, tensor.layout.only_on(tuple(last)), mesh))

    def moved(dim: int) -> int:
        return sum(elements(tensor) for tensor in tensors if not tensor.layout.dims[dim])

    placements = {axis: {placement(tensor.layout, axis) for tensor in tensors} for axis in mesh.names}
    merged: Splits = {
        label: (axis,) for axis in mesh.names for dim, label in enumerate(term) if label and placements[axis] == {dim}
    }
    for axis in mesh.names:
        free = {label: dim for dim, label in enumerate(term) if label and label not in merged}
        costs = {label: moved(dim) for label, dim in free.items() if shape[dim] >= mesh.size(axis)}
        if len(placements[axis]) > 1 and costs:
            merged[min(costs, key=costs.__getitem__)] = (axis,)
    return merged


def dividing(axes: Axes, size: int, mesh: Mesh) -> Axes:
    """Drop minor axes until the rest divide the size."""
    while size % mesh.pieces(axes):
        axes = axes[:-1]
    return axes


def local_shape(shape: Shape, layout: Layout, mesh: Mesh) -> Shape:
    """The largest block. Paddle allows uneven splits."""
    return tuple(-(-size // mesh.pieces(axes)) for size, axes in zip(shape, layout.dims, strict=True))
