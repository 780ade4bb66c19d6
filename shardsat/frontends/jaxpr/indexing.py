"""XLA's general gather and scatter, as lookups along one merged dim."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Operand, Ref, need

Ints = Sequence[int]


def _components(to: Lowerer, indices: Ref, dims: Ints, batching: Ints, batching_at: Ints) -> dict[int, Ref]:
    """For each operand dim that is indexed or batched, its index, shaped like the index array less its last dim."""
    *batch, count = to.shape(indices)
    columns = (to.reshape(composites.take_range(to, indices, -1, range(at, at + 1)), batch) for at in range(count))
    counted = (composites.positions(to, batch, at) for at in batching_at)
    return dict(zip((*dims, *batching), (*columns, *counted), strict=True))


def _merged(to: Lowerer, x: Ref, components: dict[int, Ref], batch: Ints) -> tuple[Ref, Ref, list[int]]:
    """`x` with the indexed dims merged into its first, the index into that, and the order that its dims took."""
    dims = sorted(components)
    order = [*dims, *(dim for dim in range(to.rank(x)) if dim not in components)]
    sizes = [to.shape(x)[dim] for dim in order]
    index = composites.joint_index(to, [components[dim] for dim in dims], sizes[: len(dims)], wrap=False)
    merged = to.reshape(to.transpose(x, order), (math.prod(sizes[: len(dims)]), *sizes[len(dims) :]))
    return merged, to.expand(index, batch), order


def gather(to: Lowerer, x: Ref, indices: Ref, dimension_numbers: Any, slice_sizes: Ints, mode: Any, **_: Any) -> Ref:
    """Unless the mode is to clip, an index out of range gives 0."""
    offsets, _collapsed, indexed, batching, batching_at = dimension_numbers
    need(indexed and all(slice_sizes[dim] == 1 for dim in indexed))
    for dim, size in enumerate(slice_sizes):
        if dim not in (*indexed, *batching):
            x = composites.take_range(to, x, dim, range(size))
    batch, components = to.shape(indices)[:-1], _components(to, indices, indexed, batching, batching_at)
    if mode.name == "CLIP":
        components |= {dim: composites.clip(to, components[dim], 0, to.shape(x)[dim] - 1) for dim in indexed}
    if batching and len(indexed) == 1 and to.rank(x) == len(batching) + 1 and list(batching_at) == sorted(batching_at):
        # Merging the batch with the classes would keep one of them from being split.
        order = [*batching_at, *(dim for dim in range(len(batch)) if dim not in batching_at)]
        index = to.transpose(components[indexed[0]], order)
        flat = to.reshape(index, (*to.shape(index)[: len(batching)], math.prod(to.shape(index)[len(batching) :])))
        taken = to.op("take_along_axis", to.transpose(x, [*batching, *indexed]), flat, axis=-1)
        found = to.transpose(to.reshape(taken, to.shape(index)), np.argsort(order).tolist())
    else:
        found = to.op("gather", *_merged(to, x, components, batch)[:2], axis=0)
    order = [*(dim for dim in range(to.expected.rank) if dim not in offsets), *offsets]
    return to.transpose(to.reshape(found, [to.expected.shape[dim] for dim in order]), np.argsort(order).tolist())


def scatter(adds: bool, to: Lowerer, x: Ref, indices: Ref, updates: Operand, dimension_numbers: Any, **_: Any) -> Ref:
    windows, _inserted, indexed, batching, batching_at = dimension_numbers
    updates, batch = to.tensor(updates), to.shape(indices)[:-1]
    merged, index, order = _merged(to, x, _components(to, indices, indexed, batching, batching_at), batch)
    shape = (*batch, *to.shape(merged)[1:])
    updates = to.transpose(updates, [*(dim for dim in range(to.rank(updates)) if dim not in windows), *windows])
    need([size for size in to.shape(updates) if size > 1] == [size for size in shape if size > 1])
    updates = to.reshape(updates, shape)
    if adds:
        merged = to.op("add", merged, to.op("scatter_add", updates, index, axis=0, size=to.shape(merged)[0]))
    else:
        merged = composites.overwrite(to, merged, updates, index, 0, "scatter_add")
    return to.transpose(to.reshape(merged, [to.shape(x)[dim] for dim in order]), np.argsort(order).tolist())


def _window(to: Lowerer, start: Operand, size: int, length: int) -> Ref:
    """XLA moves a window back inside rather than let it overhang."""
    return to.op("add", composites.clip(to, to.tensor(start), 0, length - size), to.op("arange", size=size))


def dynamic_slice(to: Lowerer, x: Ref, *starts: Operand, slice_sizes: Ints) -> Ref:
    for dim, (start, size, length) in enumerate(zip(starts, slice_sizes, to.shape(x), strict=True)):
        if size < length:
            x = to.op("gather", x, _window(to, start, size, length), axis=dim)
    return x


def dynamic_update_slice(to: Lowerer, x: Ref, update: Ref, *starts: Operand) -> Ref:
    covered = to.full(to.shape(update), 1, "i32")
    for dim, (start, size, length) in enumerate(zip(starts, to.shape(update), to.shape(x), strict=True)):
        if size < length:
            index = _window(to, start, size, length)
            update, covered = (to.op("scatter_add", each, index, axis=dim, size=length) for each in (update, covered))
    return to.op("where", covered, update, x)
