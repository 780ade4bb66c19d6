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
