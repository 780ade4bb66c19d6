"""Ops that give a tensor another shape or name without copying it."""

import math
from collections.abc import Sequence

from shardsat.base.errors import InputError
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Backward, Ints, Outcome, dim_index, dim_indices, op
from shardsat.rules.reshape import reshape_rule
from shardsat.sharding.layout import REDUCTIONS
from shardsat.sharding.tensor import TensorType


def _reshaped(x: TensorType, shape: Sequence[int]) -> Outcome:
    return Outcome(reshape_rule(x.shape, tuple(shape)), x.dtype, is_view=True)


@op("identity")
def identity(x: TensorType) -> Outcome:
    return _reshaped(x, x.shape)


identity.differentiated_by(lambda at: at.grad)


@op("stop_gradient", differentiable=False)
def stop_gradient(x: TensorType) -> Outcome:
    return _reshaped(x, x.shape)


@op("reshape")
def reshape(x: TensorType, *, shape: Ints) -> Outcome:
    """In `shape`, 0 copies the operand's size and -1 takes what is left."""
    sizes = [x.shape[dim] if size == 0 and dim < x.rank else size for dim, size in enumerate(shape)]
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise InputError(f"cannot read the shape {list(shape)}. Use sizes above 0, and -1 at most once.")
    given = math.prod(size for size in sizes if size > 0)
    sizes = [x.elements // given if size == -1 else size for size in sizes]
    if math.prod(sizes) != x.elements:
        held = f"a multiple of {given}" if -1 in shape else given
        raise InputError(
            f"the operand has {x.elements} elements and shape {list(shape)} holds {held}. Make them equal."
        )
    return _reshaped(x, sizes)


@op("squeeze")
def squeeze(x: TensorType, *, axis: int | Ints = ()) -> Outcome:
    listed = {dim_index(each, max(x.rank, 1)) for each in ([axis] if isinstance(axis, int) else axis)}
    return _reshaped(x, [size for dim, size in enumerate(x.shape) if size > 1 or (listed and dim not in listed)])


@op("unsqueeze")
def unsqueeze(x: TensorType, *, axis: int | Ints) -> Outcome:
    shape = list(x.shape)
    for each in [axis] if isinstance(axis, int) else axis:
        shape.insert(dim_index(each, len(shape) + 1), 1)
    return _reshaped(x, shape)


@op("flatten")
def flatten(x: TensorType, *, start_axis: int = 0, stop_axis: int = -1) -> Outcome:
    start = dim_index(start_axis, max(x.rank, 1), "start_axis")
    stop = dim_index(stop_axis, max(x.rank, 1), "stop_axis") + 1
    if start >= stop:
        raise InputError(f"start_axis {start_axis} lies after stop_axis {stop_axis}. Swap them.")
    return _reshaped(x, [*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


for _definition in (reshape, squeeze, unsqueeze, flatten):
    _definition.differentiated_by(lambda at: at.emit("reshape", at.grad, shape=at.operand.shape))


def permutation(perm: Ints | None, rank: int) -> Ints:
    order = tuple(reversed(range(rank))) if perm is None else dim_indices(perm, rank, "perm")
    if len(order) != rank:
        raise InputError(f"perm has {len(order)} entries and the operand has rank {rank}. List every dim once.")
    return order


@op("transpose")
def transpose(x: TensorType, *, perm: Ints | None = None) -> Outcome:
    dims = dim_names(x.rank)
    notation = line([dims], [[dims[dim] for dim in permutation(perm, x.rank)]])
    return Outcome(bind(notation, [x.shape], linear=[[0]], passes=REDUCTIONS), x.dtype, is_view=True)


@transpose.differentiated_by
def _of_transpose(at: Backward) -> str:
    order = permutation(at.node.attrs["perm"], at.operand.rank)
    return at.emit("transpose", at.grad, perm=[order.index(dim) for dim in range(len(order))])
