"""Ops that give a tensor another shape or name without copying it."""

import math
from collections.abc import Sequence

from shardsat.base.errors import InputError, whole_number
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import (
    Backward,
    Ints,
    Outcome,
    Trait,
    backward_op,
    dim_index,
    dim_indices,
    op,
    replaced,
)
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


def _in_blocks(x: TensorType, axis: int, before: int, after: int, is_view: bool) -> Outcome:
    dims, dim = dim_names(x.rank), dim_index(axis, x.rank)
    if x.shape[dim] % whole_number(before, "a block's length"):
        raise InputError(f"dim {dim}, of size {x.shape[dim]}, does not divide into blocks of {before}. Change either.")
    notation = line([replaced(dims, dim, "(block before)")], [replaced(dims, dim, "(block after)")])
    sizes = {"block": x.shape[dim] // before, "before": before, "after": whole_number(after, "a block's length")}
    rule = bind(notation, [x.shape], sizes=sizes, whole=["before", "after"], linear=[[0]])
    return Outcome(rule, x.dtype, is_view=is_view)


@op("unpad")
def unpad(x: TensorType, *, axis: int, stored: int, kept: int) -> Outcome:
    """A dim is stored as blocks of `stored` entries. This keeps the first `kept` of each."""
    if kept > stored:
        raise InputError(f"it keeps {kept} of each {stored} entries. Keep no more than are stored.")
    return _in_blocks(x, axis, stored, kept, is_view=True)


unpad.differentiated_by(lambda at: at.emit("unpad_grad", at.grad, **at.node.attrs))


@backward_op("unpad_grad", Trait.FUSES | Trait.GATHERS_TERMS)
def unpad_grad(grad: TensorType, *, axis: int, stored: int, kept: int) -> Outcome:
    return _in_blocks(grad, axis, kept, stored, is_view=False)
