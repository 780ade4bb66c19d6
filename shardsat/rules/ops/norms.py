"""Layer norm and RMS norm. The normalised dims are whole, except in the scale's gradient."""

import math

from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Backward, Outcome, Trait, backward_op, dim_index, op
from shardsat.sharding.tensor import TensorType, floating, widened


def _terms(x: TensorType, kept: int) -> tuple[list[str], list[str], list[str]]:
    """The dims of the input, of a statistic, and of the flat scale."""
    dims = dim_names(x.rank)
    return dims, dims[:kept], [f"({' '.join(dims[kept:])})"]


def _norm(x: TensorType, kept: int, weights: list[TensorType], statistics: int) -> Outcome:
    dims, statistic, flat = _terms(x, kept)
    notation = line([dims, *[flat] * len(weights)], [dims, *[statistic] * statistics])
    rule = bind(notation, [x.shape, *(weight.shape for weight in weights)], whole=dims[kept:])
    return Outcome(rule, (floating(x.dtype), *[widened(x.dtype)] * statistics), flops=4 * statistics * x.elements)


@op("layer_norm", Trait.FUSES, statistics=True)
def layer_norm(
    x: TensorType,
    scale: TensorType | None = None,
    bias: TensorType | None = None,
    *,
    begin_norm_axis: int | None = None,
    epsilon: float = 1e-5,
) -> Outcome:
    """Results: the output, the mean and the variance. By default it normalises the dims that the scale covers."""
    if begin_norm_axis is None:
        covered = [dim for dim in range(x.rank) if scale and math.prod(x.shape[dim:]) == scale.elements]
        begin_norm_axis = max(covered, default=-1)
    kept = dim_index(begin_norm_axis, x.rank, "begin_norm_axis")
    return _norm(x, kept, [weight for weight in (scale, bias) if weight], statistics=2)


@op("rms_norm", Trait.FUSES, statistics=True)
def rms_norm(x: TensorType, scale: TensorType | None = None, *, epsilon: float = 1e-6) -> Outcome:
    """Results: the output and the inverse root mean square."""
    return _norm(x, dim_index(-1, x.rank), [scale] if scale else [], statistics=1)


@layer_norm.differentiated_by
@rms_norm.differentiated_by
def _gradient(at: Backward) -> str:
    x, statistics = at.node.inputs[0], at.node.outputs[1:]
    attrs = {"centred": at.node.op == "layer_norm", "epsilon": at.node.attrs["epsilon"]}
    if at.position == 0:
        return at.emit("norm_grad", at.grad, x, *statistics, *at.node.inputs[1:2], **attrs)
    if at.position == 1:
        return at.emit("norm_scale_grad", at.grad, x, *statistics, **attrs)
    kept = at.node.signature.results[1].rank
    total = at.emit("sum", at.grad, axis=list(range(kept))) if kept else at.grad
    return total if at.node.signature.results[0].rank == kept + 1 else at.emit("flatten", total)


@backward_op("norm_grad", Trait.FUSES)
def norm_grad(grad: TensorType, x: TensorType, *rest: TensorType, centred: bool, epsilon: float) -> Outcome:
    """`rest` is the norm's statistics, and then its scale if it has one."""
    kept = rest[0].rank
    dims, statistic, flat = _terms(x, kept)
    terms = [dims, dims, *(statistic if index <= centred else flat for index in range(len(rest)))]
    shapes = [operand.shape for operand in (grad, x, *rest)]
    return Outcome(bind(line(terms, [dims]), shapes, whole=dims[kept:], linear=[[0]]), grad.dtype, 8 * x.elements)


@backward_op("norm_scale_grad", Trait.FUSES)
def norm_scale_grad(grad: TensorType, x: TensorType, *statistics: TensorType, centred: bool, epsilon: float) -> Outcome:
    dims, statistic, flat = _terms(x, statistics[0].rank)
    notation = line([dims, dims, *[statistic] * len(statistics)], [flat])
    shapes = [operand.shape for operand in (grad, x, *statistics)]
    return Outcome(bind(notation, shapes, linear=[[0]]), grad.dtype, flops=4 * x.elements)
