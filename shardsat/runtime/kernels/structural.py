"""Kernels of the ops that rearrange, reduce and look up."""

import itertools
import math
from collections.abc import Sequence

from shardsat.rules.ops.einsum import equation_of
from shardsat.rules.ops.pieces import slice_bounds
from shardsat.rules.ops.reductions import reduced_dims
from shardsat.rules.ops.views import permutation
from shardsat.runtime.blocks import Span, whole_region
from shardsat.runtime.kernels.call import KERNELS, Call, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.tensor import promote

KERNELS["transpose"] = lambda call, x: call.xp.permute_dims(x, permutation(call.attrs["perm"], x.ndim))
KERNELS["send"] = KERNELS["either"] = lambda call, x, *_: x
KERNELS["expand"] = lambda call, x: call.xp.broadcast_to(x, call.shape)
KERNELS["tile"] = lambda call, x: call.xp.tile(x, call.attrs["repeat_times"])
KERNELS["pad"] = lambda call, x: padded(call, x, call.attrs["paddings"], call.attrs["value"])


@kernel_of("unpad", "unpad_grad")
def _reblocked(call: Call, x: Array) -> Array:
    dim, stored, kept = call.attrs["axis"] % x.ndim, call.attrs["stored"], call.attrs["kept"]
    before = stored if call.node.op == "unpad" else kept
    blocks = x.reshape((math.prod(x.shape[:dim]), -1, before, math.prod(x.shape[dim + 1 :])))
    if call.node.op == "unpad":
        return blocks[:, :, :kept].reshape(call.shape)
    return padded(call, blocks, [(0, 0), (0, 0), (0, stored - kept)]).reshape(call.shape)


def padded(call: Call, x: Array, paddings: Sequence[tuple[int, int]], value: float = 0) -> Array:
    for dim, margins in enumerate(paddings):
        if any(margins):
            before, after = (
                call.library.full((*x.shape[:dim], n, *x.shape[dim + 1 :]), value, x.dtype) for n in margins
            )
            x = call.xp.concat([before, x, after], axis=dim)
    return x


@kernel_of("concat", "stack")
def _join(call: Call, *pieces: Array) -> Array:
    return getattr(call.xp, call.node.op)([call.promoted(piece) for piece in pieces], axis=call.attrs["axis"])


@kernel_of("identity", "stop_gradient", "reshape", "squeeze", "unsqueeze", "flatten")
def _reshape(call: Call, x: Array) -> Array:
    return x.reshape(call.shape)


@kernel_of("einsum", "matmul")
def _einsum(call: Call, *operands: Array) -> Array:
    terms, result = equation_of(call.node)
    labels = "".join(dict.fromkeys(result))
    # A dim of size 1 is dropped, since the libraries differ in how they broadcast one.
    stretched = {label for term, x in zip(terms, operands, strict=True) for label in _long_labels(term, x)}
    dtype = promote(*call.node.signature.operands)
    squeezed = [call.library.cast(x, dtype).reshape(tuple(size for size in x.shape if size > 1)) for x in operands]
    left = ",".join(_long_labels(term, x) for term, x in zip(terms, operands, strict=True))
    product = call.library.einsum(f"{left}->{''.join(label for label in labels if label in stretched)}", *squeezed)
    first = [result.index(label) for label in result]
    product = product.reshape(tuple(size if first[dim] == dim else 1 for dim, size in enumerate(call.shape)))
    for dim in range(len(result)):
        if first[dim] != dim:  # A repeated label fills a diagonal.
            positions = call.positions(call.results[0])
            product = call.or_zero(positions[dim] == positions[first[dim]], product)
    return product


def _long_labels(term: str, x: Array) -> str:
    return "".join(label for label, size in zip(term, x.shape, strict=True) if size > 1)


@kernel_of("slice")
def _slice(call: Call, x: Array) -> Array:
    # A dim that keeps its length may be split, and its block then has another length.
    bounds = slice_bounds(call.node.signature.operands[0].shape, call.attrs)
    whole = call.node.signature.operands[0].shape
    kept = (slice(None) if pair == (0, size) else slice(*pair) for pair, size in zip(bounds, whole, strict=True))
    return x[tuple(kept)].reshape(call.shape)


@kernel_of("split", "split_with_num")
def _split(call: Call, x: Array) -> list[Array]:
    dim = call.attrs["axis"] % x.ndim
    cuts = itertools.accumulate((part[dim].size for part in call.results), initial=0)
    return [x[(*[slice(None)] * dim, slice(start, end))] for start, end in itertools.pairwise(cuts)]


@kernel_of("sum", "mean", "max", "min")
def _reduce(call: Call, x: Array) -> Array:
    dims, x = reduced_dims(call.attrs["axis"], x.ndim), call.promoted(x)
    return getattr(call.xp, call.node.op)(x, axis=dims, keepdims=call.attrs["keepdim"]) if dims else x


@kernel_of("argmax")
def _argmax(call: Call, x: Array) -> Array:
    comparable = call.library.cast(x, "i32") if call.node.signature.operands[0].dtype == "bool" else x
    return call.xp.argmax(comparable, axis=call.attrs["axis"]).reshape(call.shape)


@kernel_of("argsort")
def _argsort(call: Call, x: Array) -> Array:
    dim = call.attrs["axis"] % x.ndim
    if call.attrs["descending"]:  # From the far end, so that equal elements stay in order.
        backwards = call.xp.argsort(call.xp.flip(x, axis=dim), axis=dim, stable=True)
        order = x.shape[dim] - 1 - call.xp.flip(backwards, axis=dim)
    else:
        order = call.xp.argsort(x, axis=dim, stable=True)
    return order[(*[slice(None)] * dim, slice(call.shape[dim]))]


@kernel_of("cumsum")
def _cumsum(call: Call, x: Array) -> Array:
    xp, x = call.xp, call.promoted(x)
    x, axis = (x.reshape(-1), 0) if call.attrs["flatten"] else (x, call.attrs["axis"])
    if call.attrs["reverse"]:
        return xp.flip(xp.cumulative_sum(xp.flip(x, axis=axis), axis=axis), axis=axis)
    return xp.cumulative_sum(x, axis=axis)


def _in_block(call: Call, index: Array, span: Span, skipped: int = -1) -> tuple[Array, Array]:
    """The indices counted from the block's start, made safe to use, and which of them lie in it."""
    index = call.library.cast(index, "i64")
    inside = (index >= span.start) & (index < span.start + span.size) & (index != skipped)
    return call.or_zero(inside, index - span.start), inside


def _lookup(call: Call, x: Array, index: Array, dim: int, span: Span, skipped: int = -1) -> Array:
    local, inside = _in_block(call, index, span, skipped)
    taken = call.xp.take(x, local.reshape(-1), axis=dim).reshape(call.shape)
    return call.or_zero(inside.reshape((*inside.shape, *[1] * (x.ndim - 1 - dim))), taken)


@kernel_of("gather")
def _gather(call: Call, x: Array, index: Array) -> Array:
    dim = call.attrs["axis"] % x.ndim
    return _lookup(call, x, index, dim, call.operands[0][dim])


@kernel_of("embedding")
def _embedding(call: Call, ids: Array, table: Array) -> Array:
    skipped = call.attrs["padding_idx"] if call.attrs["zero_padding"] else -1
    return _lookup(call, table, ids, 0, call.operands[1][0], skipped)


def added_along(call: Call, values: Array, index: Array, dim: int, size: int) -> Array:
    """The transpose of taking the 1-D `index` along a dim of this size."""
    rows = call.xp.moveaxis(values, dim, 0)
    return call.xp.moveaxis(call.library.add_at((size, *rows.shape[1:]), [index], rows), 0, dim)


@kernel_of("scatter_add")
def _scatter_add(call: Call, grad: Array, index: Array) -> Array:
    shape = call.shape
    dim = call.attrs["axis"] % len(shape)
    local, inside = _in_block(call, index.reshape(-1), call.results[0][dim], call.attrs["skipped"])
    rows = call.promoted(grad).reshape((*shape[:dim], -1, *shape[dim + 1 :]))
    kept = call.or_zero(inside.reshape((-1, *[1] * (len(shape) - 1 - dim))), rows)
    return added_along(call, kept, local, dim, shape[dim])


@kernel_of("take_along_axis")
def _take_along_axis(call: Call, x: Array, index: Array) -> Array:
    local, inside = _in_block(call, index, call.operands[0][call.attrs["axis"]])
    return call.or_zero(inside, call.xp.take_along_axis(x, local, axis=call.attrs["axis"]))


@kernel_of("scatter_along_axis")
def _scatter_along_axis(call: Call, grad: Array, index: Array) -> Array:
    if index.shape[axis := call.attrs["axis"]] == 1:  # A compiler can fuse a comparison, but must write a scatter.
        is_chosen = call.positions(call.results[0])[axis] == call.library.cast(index, "i64")
        return call.or_zero(is_chosen, call.promoted(grad))
    where = call.positions(whole_region(tuple(index.shape)))
    where[call.attrs["axis"]], inside = _in_block(call, index, call.results[0][call.attrs["axis"]])
    return call.library.add_at(call.shape, where, call.or_zero(inside, call.promoted(grad)))


@kernel_of("dequantise")
def _dequantised(call: Call, stored: Array) -> Array:
    """It stands in for a library's codebook, to check layouts: each code is scaled by its block's last byte."""
    block, values = call.attrs["block"], call.library.cast(stored, call.attrs["dtype"])
    codes = [at * (stored.shape[-1] - 1) // block for at in range(block)]
    return ((values[..., codes] - 0.5) * (1 + values[..., -1:]) / block).reshape(call.shape)
