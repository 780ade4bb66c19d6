"""Lookups and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Operand, Ref, need
from shardsat.frontends.pytorch.aten.registry import lowers

Indices = Sequence[Ref | None]


@lowers("embedding")
def _embedding(
    to: Lowerer,
    weight: Ref,
    indices: Ref,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Ref:
    need(not scale_grad_by_freq)
    return to.op("embedding", indices, weight, padding_idx=padding_idx, zero_padding=False)


@lowers("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    to: Lowerer,
    weight: Ref,
    indices: Ref,
    offsets: Ref,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Ref | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Ref:
    """`mode` is 0 for a bag's sum, 1 for its mean and 2 for its maximum."""
    need(not scale_grad_by_freq)
    bags, count = to.expected.shape[0], math.prod(to.shape(indices))
    is_table = to.known_step(offsets) == count / bags  # The bags are then rows, and stay a dim that can be split.
    indices = to.reshape(indices, (bags, count // bags) if is_table else (count,))
    rows = to.op("embedding", indices, weight)
    column = (*to.shape(indices), 1)
    rows = to.op("multiply", rows, to.reshape(per_sample_weights, column)) if per_sample_weights else rows
    skipped = -1 if padding_idx in (None, -1) else (padding_idx or 0) % to.shape(weight)[0]
    counts = to.reshape(to.elementwise("not_equal", indices, skipped), column)

    def total(terms: Ref) -> Ref:
        if is_table:
            return to.op("sum", terms, axis=1)
        starts = to.op("scatter_add", to.full(to.shape(offsets), 1, "i64"), offsets, axis=0, size=count)
        return to.op("scatter_add", terms, to.scale(to.op("cumsum", starts), 1, -1), axis=0, size=bags)

    if mode == 2:
        need(is_table)
        candidates = to.elementwise("where", counts, rows, -math.inf)
        rows = to.op(
            "take_along_axis", to.op("masked", rows, counts), to.op("argmax", candidates, axis=1, keepdim=True), axis=1
        )
        return to.reshape(rows, to.expected.shape)
    summed = total(to.op("masked", rows, counts) if skipped >= 0 else rows)
    return to.op("divide", summed, to.elementwise("maximum", total(to.cast(counts, "i32")), 1)) if mode else summed


@lowers("masked_scatter")
def _masked_scatter(to: Lowerer, x: Ref, mask: Ref, source: Ref) -> Ref:
    """The n-th true place looks up the n-th element. A mask of whole rows, as of image tokens, looks up rows."""
    shape, mask = to.expected.shape, to.unexpanded(mask)
    is_of_rows = to.shape(mask)[-1:] == (1,) and math.prod(to.shape(source)) % shape[-1] == 0
    places, width = (shape[:-1], shape[-1:]) if is_of_rows else (shape, ())
    chosen = to.expand(mask, (*places, *[1] * len(width)))
    numbers = to.reshape(to.scale(to.op("cumsum", chosen, flatten=True), 1, -1), places)
    table = to.reshape(source, (math.prod(to.shape(source)) // math.prod(width), *width))
    return to.elementwise("where", chosen, to.op("gather", table, numbers, axis=0), x)


@lowers("index_fill")
def _index_fill(to: Lowerer, x: Ref, dim: int, index: Ref, value: Operand) -> Ref:
    size, ones = to.shape(x)[dim], to.full(to.shape(index), 1, "i32")
    hits = to.op("scatter_add", ones, composites.wrapped(to, index, size), axis=0, size=size)
    return to.elementwise("where", composites.broadcast_in_dims(to, hits, to.shape(x), [dim % to.rank(x)]), value, x)


@lowers("histc")
def _histogram(to: Lowerer, x: Ref, bins: int = 100, min: float = 0, max: float = 0) -> Ref:
    """Between bounds that are given, as where a router counts each expert's tokens. The last bin is closed."""
    need(min < max)
    place = to.cast(to.op("floor", to.scale(to.scale(x, 1, -min), bins / (max - min))), "i64")
    place = to.elementwise("where", to.elementwise("equal", x, max), bins - 1, place)
    return to.op("scatter_add", to.full(to.shape(x), 1, to.expected.dtype), place, axis=0, size=bins)


@lowers("index_select")
def _index_select(to: Lowerer, x: Ref, dim: int, index: Ref) -> Ref:
    return to.reshape(to.op("gather", x, index, axis=dim), to.expected.shape)


@lowers("one_hot")
def _one_hot(to: Lowerer, x: Ref, num_classes: int = -1) -> Ref:
    return to.op("equal", to.reshape(x, (*to.shape(x), 1)), to.op("arange", size=to.expected.shape[-1]))


def _cropped(to: Lowerer, x: Ref, shape: Sequence[int], but: int | None = None) -> Ref:
    """Torch lets an index be shorter than what it indexes, in any dim."""
    for dim, size in enumerate(shape):
        if but is None or dim != but % len(shape):
            x = composites.take_range(to, x, dim, range(size))
    return x


@lowers("gather")
def _gather(to: Lowerer, x: Ref, dim: int, index: Ref, sparse_grad: bool = False) -> Ref:
    return to.op("take_along_axis", _cropped(to, x, to.shape(index), but=dim), index, axis=dim)


def _scattered(to: Lowerer, src: Operand, index: Ref) -> Ref:
    return (
        _cropped(to, src, to.shape(index)) if isinstance(src, Ref) else to.full(to.shape(index), src, to.expected.dtype)
    )


@lowers("scatter")
def _scatter(to: Lowerer, x: Ref, dim: int, index: Ref, src: Operand) -> Ref:
    dim %= to.rank(x)
    part = _cropped(to, x, to.shape(index), but=dim)
    need(to.shape(part) == to.shape(x))
    return composites.overwrite(to, x, _scattered(to, src, index), index, dim, "scatter_along_axis")


@lowers("scatter_add")
def _scatter_add(to: Lowerer, x: Ref, dim: int, index: Ref, src: Ref) -> Ref:
    terms = to.op("scatter_along_axis", _scattered(to, src, index), index, axis=dim, size=to.shape(x)[dim])
    margins = [(0, whole - part) for whole, part in zip(to.shape(x), to.shape(terms), strict=True)]
    return to.op("add", x, composites.pad(to, terms, margins))


def _merged(to: Lowerer, x: Ref, indices: Indices) -> tuple[Ref, Ref, int, list[int]]:
    """`x` with its indexed dims as one, the index into that, that dim, and the order in which the dims were put."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = list(filter(None, indices))
    need(all(to.dtype(index) != "bool" for index in given))
    # As in NumPy, indices that are not side by side put their dims first.
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    others = [dim for dim in range(to.rank(x)) if dim not in dims]
    order = [*others[:at], *dims, *others[at:]]
    sizes = [to.shape(x)[dim] for dim in dims]
    rest = [to.shape(x)[dim] for dim in others]
    merged = to.reshape(to.transpose(x, order), (*rest[:at], math.prod(sizes), *rest[at:]))
    return merged, composites.joint_index(to, given, sizes), at, order


@lowers("index", "_unsafe_index")
def _index(to: Lowerer, x: Ref, indices: Indices) -> Ref:
    merged, index, dim, _ = _merged(to, x, indices)
    return to.op("gather", merged, index, axis=dim)


@lowers("index_put", "_unsafe_index_put")
def _index_put(to: Lowerer, x: Ref, indices: Indices, values: Ref, accumulate: bool = False, **_: Any) -> Ref:
    *skipped, last = indices
    if last and to.dtype(last) == "bool":  # With one value for all, a mask needs no count of its true elements.
        trailing = to.rank(x) - len(skipped) - to.rank(last)
        need(not any(skipped) and (to.rank(values) <= trailing or math.prod(to.shape(values)) == 1))
        mask = to.reshape(last, (*to.shape(last), *[1] * trailing))
        return to.elementwise("where", mask, to.op("add", x, values) if accumulate else values, x)
    merged, index, dim, order = _merged(to, x, indices)
    shape = to.shape(merged)
    values = to.expand(to.cast(values, to.dtype(x)), (*shape[:dim], *to.shape(index), *shape[dim + 1 :]))
    if accumulate:
        merged = to.op("add", merged, to.op("scatter_add", values, index, axis=dim, size=shape[dim]))
    else:
        merged = composites.overwrite(to, merged, values, index, dim, "scatter_add")
    return to.transpose(to.reshape(merged, [to.shape(x)[dim] for dim in order]), np.argsort(order).tolist())
