"""Kernels of the ops that rearrange, reduce and look up."""

from typing import Any

import numpy as np

from shardsat.graph.ops.einsum import equation_of
from shardsat.graph.ops.pieces import slice_bounds
from shardsat.graph.ops.reductions import reduced_dims
from shardsat.graph.ops.views import permutation
from shardsat.runtime.call import KERNELS, Array, Call, kernel_of

KERNELS["transpose"] = lambda call, x: x.transpose(permutation(call.attrs["perm"], x.ndim))
KERNELS["expand"] = lambda call, x: np.broadcast_to(x, call.shape)
KERNELS["tile"] = lambda call, x: np.tile(x, call.attrs["repeat_times"])
KERNELS["concat"] = lambda call, *pieces: np.concatenate(pieces, call.attrs["axis"])
KERNELS["stack"] = lambda call, *pieces: np.stack(pieces, call.attrs["axis"])
KERNELS["argmax"] = lambda call, x: x.argmax(call.attrs["axis"], keepdims=call.attrs["keepdim"])


@kernel_of("identity", "stop_gradient", "reshape", "squeeze", "unsqueeze", "flatten")
def _reshape(call: Call, x: Array) -> Array:
    return x.reshape(call.shape)


@kernel_of("einsum", "matmul")
def _einsum(call: Call, *operands: Array) -> Any:
    terms, result = equation_of(call.node)
    labels = "".join(dict.fromkeys(result))
    product = np.einsum(f"{','.join(terms)}->{labels}", *operands)
    if labels == result:
        return product
    filled = np.zeros(call.shape, dtype=product.dtype)
    np.einsum(f"{result}->{labels}", filled)[...] = product
    return filled


@kernel_of("slice")
def _slice(call: Call, x: Array) -> Array:
    # A dim that keeps its length may be split, and its block is then shorter than the end given here.
    bounds = slice_bounds(call.node.signature.operands[0].shape, call.attrs)
    return np.reshape(x[tuple(slice(start, end) for start, end in bounds)], call.shape)


@kernel_of("pad")
def _pad(call: Call, x: Array) -> Array:
    return np.pad(x, call.attrs["paddings"], constant_values=call.attrs["value"]) if x.ndim else x


@kernel_of("split", "split_with_num")
def _split(call: Call, x: Array) -> list[Array]:
    axis = call.attrs["axis"]
    return np.split(
        x, np.cumsum([region[axis].stop - region[axis].start for region in call.results[:-1]], dtype=int), axis
    )


@kernel_of("sum", "mean", "max", "min")
def _reduce(call: Call, x: Array) -> Any:
    return getattr(np, call.node.op)(x, reduced_dims(call.attrs["axis"], x.ndim), keepdims=call.attrs["keepdim"])


@kernel_of("cumsum")
def _cumsum(call: Call, x: Array) -> Array:
    x, axis = (x.ravel(), 0) if call.attrs["flatten"] else (x, call.attrs["axis"])
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if call.attrs["reverse"] else x.cumsum(axis)


def _in_block(index: Array, part: slice) -> tuple[Array, Array]:
    """The indices counted from the block's start, made safe to use, and which of them lie in it."""
    inside = (index >= part.start) & (index < part.stop)
    return np.where(inside, index - part.start, 0), inside


def _lookup(x: Array, index: Array, axis: int, part: slice) -> Array:
    local, inside = _in_block(index, part)
    return np.where(inside.reshape(inside.shape + (1,) * (x.ndim - 1 - axis % x.ndim)), x.take(local, axis), 0)


@kernel_of("gather")
def _gather(call: Call, x: Array, index: Array) -> Array:
    return _lookup(x, index, call.attrs["axis"], call.operands[0][call.attrs["axis"]])


@kernel_of("embedding")
def _embedding(call: Call, ids: Array, table: Array) -> Array:
    if call.attrs["zero_padding"]:
        ids = np.where(ids == call.attrs["padding_idx"], -1, ids)
    return _lookup(table, ids, 0, call.operands[1][0])


@kernel_of("scatter_add")
def _scatter_add(call: Call, grad: Array, index: Array) -> Array:
    total = np.zeros(call.shape)
    axis = call.attrs["axis"] % total.ndim
    local, inside = _in_block(np.where(index == call.attrs["skipped"], -1, index), call.results[0][axis])
    kept = grad * inside.reshape(inside.shape + (1,) * (total.ndim - 1 - axis))
    np.add.at(total, (*[slice(None)] * axis, local), kept)  # type: ignore[arg-type]
    return total


@kernel_of("take_along_axis")
def _take_along_axis(call: Call, x: Array, index: Array) -> Array:
    local, inside = _in_block(index, call.operands[0][call.attrs["axis"]])
    return np.where(inside, np.take_along_axis(x, local, call.attrs["axis"]), 0)


@kernel_of("scatter_along_axis")
def _scatter_along_axis(call: Call, grad: Array, index: Array) -> Array:
    total, places = np.zeros(call.shape), list(np.indices(index.shape))
    places[call.attrs["axis"]], inside = _in_block(index, call.results[0][call.attrs["axis"]])
    np.add.at(total, tuple(places), grad * inside)
    return total
