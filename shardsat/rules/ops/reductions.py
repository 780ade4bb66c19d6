"""Reductions, and the ops that need one dim whole: softmax, cumsum and argmax."""

import math

from shardsat.base.errors import whole_number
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
from shardsat.rules.rule import ADDITIVE
from shardsat.sharding.tensor import TensorType, floating


def reduced_dims(axis: int | Ints | None, rank: int) -> Ints:
    """No axis means all of them."""
    return tuple(range(rank)) if axis is None or axis == () else dim_indices(axis, rank)


def _notation(rank: int, reduced: Ints, keepdim: bool) -> str:
    dims = dim_names(rank)
    return line([dims], [[name if dim not in reduced else "1" * keepdim for dim, name in enumerate(dims)]])


def _counted(dtype: str) -> str:
    return "i64" if dtype == "bool" else dtype


def _with_kept_dims(at: Backward, tensor: str) -> str:
    """A result or its gradient, reshaped to broadcast against the operand."""
    if at.node.attrs["keepdim"]:
        return tensor
    reduced = reduced_dims(at.node.attrs["axis"], at.operand.rank)
    return at.emit("reshape", tensor, shape=[1 if dim in reduced else n for dim, n in enumerate(at.operand.shape)])


def _spread(at: Backward) -> str:
    grad = _with_kept_dims(at, at.grad)
    if at.node.op == "mean":
        grad = at.emit("scale", grad, scale=at.node.signature.results[0].elements / at.operand.elements)
    return at.emit("expand", grad, shape=at.operand.shape)


def _shared_by_winners(at: Backward) -> str:
    winners = at.emit("equal", at.node.inputs[0], _with_kept_dims(at, at.node.outputs[0]))
    count = at.emit("sum", winners, axis=at.node.attrs["axis"], keepdim=True)
    return at.emit("multiply", at.emit("divide", _with_kept_dims(at, at.grad), count), winners)


def _reduction(name: str, reduction: str) -> None:
    additive = reduction in ADDITIVE

    @op(name, Trait.FUSES)
    def definition(x: TensorType, *, axis: int | Ints | None = (), keepdim: bool = False) -> Outcome:
        notation = _notation(x.rank, reduced_dims(axis, x.rank), keepdim)
        rule = bind(notation, [x.shape], reduction=reduction, linear=[[0]], passes=ADDITIVE if additive else (name,))
        dtype = {"sum": _counted(x.dtype), "avg": floating(x.dtype)}.get(reduction, x.dtype)
        return Outcome(rule, dtype, flops=x.elements)

    definition.gradient = _spread if additive else _shared_by_winners


_reduction("sum", "sum")
_reduction("mean", "avg")
_reduction("max", "max")
_reduction("min", "min")


@op("argmax", differentiable=False)
def argmax(x: TensorType, *, axis: int | None = None, keepdim: bool = False) -> Outcome:
    reduced = reduced_dims(axis, x.rank)
    rule = bind(_notation(x.rank, reduced, keepdim), [x.shape], whole=[dim_names(x.rank)[dim] for dim in reduced])
    return Outcome(rule, "i64", flops=x.elements)


@op("argsort", differentiable=False)
def argsort(x: TensorType, *, axis: int = -1, descending: bool = False, keep: int | None = None) -> Outcome:
    """The indices that sort a dim, or the first `keep` of them. Equal elements stay in order."""
    dims, dim = dim_names(x.rank), dim_index(axis, x.rank)
    sizes = {"kept": whole_number(x.shape[dim] if keep is None else keep, "keep", most=x.shape[dim])}
    rule = bind(line([dims], [replaced(dims, dim, "kept")]), [x.shape], sizes=sizes, whole=[dims[dim], "kept"])
    return Outcome(rule, "i64", flops=x.elements * x.shape[dim].bit_length())


@op("softmax", Trait.FUSES)
def softmax(x: TensorType, *, axis: int = -1) -> Outcome:
    dims = dim_names(x.rank)
    rule = bind(line([dims], [dims]), [x.shape], whole=[dims[dim_index(axis, x.rank)]])
    return Outcome(rule, floating(x.dtype), flops=5 * x.elements)


softmax.differentiated_by(lambda at: at.emit("softmax_grad", at.grad, at.node.outputs[0], **at.node.attrs))


@backward_op("softmax_grad", Trait.FUSES)
def softmax_grad(grad: TensorType, result: TensorType, *, axis: int) -> Outcome:
    dims = dim_names(grad.rank)
    whole = [dims[dim_index(axis, grad.rank)]]
    rule = bind(line([dims, dims], [dims]), [grad.shape, result.shape], whole=whole, linear=[[0]])
    return Outcome(rule, grad.dtype, flops=4 * grad.elements)


@op("cumsum")
def cumsum(x: TensorType, *, axis: int = -1, flatten: bool = False, reverse: bool = False) -> Outcome:
    dims = dim_names(x.rank)
    whole = [*dims, "flat"] if flatten else [dims[dim_index(axis, x.rank)]]
    notation = line([dims], [["flat"] if flatten else dims])
    rule = bind(notation, [x.shape], sizes={"flat": math.prod(x.shape)}, whole=whole, linear=[[0]])
    return Outcome(rule, _counted(x.dtype), flops=x.elements)


@cumsum.differentiated_by
def _of_cumsum(at: Backward) -> str:
    attrs = at.node.attrs
    grad = at.emit("cumsum", at.grad, axis=0 if attrs["flatten"] else attrs["axis"], reverse=not attrs["reverse"])
    return at.emit("reshape", grad, shape=at.operand.shape) if attrs["flatten"] else grad
