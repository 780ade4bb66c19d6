"""Lookups, and the scatters that are their gradients.

A lookup gives zero for an index outside the device's block. So the looked-up dim may be split, which
leaves the result partial: that is vocabulary parallelism.
"""

from shardsat.base.errors import InputError, whole_number
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Backward, Indices, Outcome, Trait, dim_index, op, replaced
from shardsat.sharding.tensor import TensorType


def check_indices(indices: TensorType, what: str = "indices") -> None:
    if indices.is_float or indices.dtype == "bool":
        raise InputError(f"its {what} are {indices.dtype}. Give them an integer dtype, such as i64.")


@op("embedding", Trait.LOOKUP)
def embedding(
    ids: Indices, table: TensorType, *, padding_idx: int = -1, zero_padding: bool = True, sparse: bool = False
) -> Outcome:
    """Row `padding_idx` gets no gradient, and with `zero_padding` reads as zeros. `sparse` changes nothing."""
    check_indices(ids)
    rule = bind("..., row width -> ... width", [ids.shape, table.shape], linear=[[1]])
    return Outcome(rule, table.dtype, index_range=table.shape[0])


@embedding.differentiated_by
def _of_embedding(at: Backward) -> str:
    skipped = at.node.attrs["padding_idx"]
    return at.emit("scatter_add", at.grad, at.node.inputs[0], axis=0, size=at.operand.shape[0], skipped=skipped)


@op("gather", Trait.LOOKUP)
def gather(x: TensorType, index: Indices, *, axis: int = 0) -> Outcome:
    check_indices(index)
    dims, picks = dim_names(x.rank), dim_names(index.rank, "i")
    notation = line([dims, picks], [replaced(dims, dim_index(axis, x.rank), *picks)])
    return Outcome(bind(notation, [x.shape, index.shape], linear=[[0]]), x.dtype, index_range=x.shape[axis])


@op("scatter_add", Trait.SCATTER)
def scatter_add(grad: TensorType, index: Indices, *, axis: int, size: int, skipped: int = -1) -> Outcome:
    """The transpose of gather: zeros with this size along the axis, plus the slices that `index` places there."""
    check_indices(index)
    dims, picks = dim_names(grad.rank - index.rank + 1), dim_names(index.rank, "i")
    dim = dim_index(axis, len(dims))
    notation = line([replaced(dims, dim, *picks), picks], [dims])
    rule = bind(notation, [grad.shape, index.shape], sizes={dims[dim]: whole_number(size, "size")}, linear=[[0]])
    return Outcome(rule, grad.dtype, flops=grad.elements, index_range=size)


@op("take_along_axis", Trait.FUSES | Trait.LOOKUP)
def take_along_axis(x: TensorType, index: Indices, *, axis: int) -> Outcome:
    check_indices(index)
    dims = dim_names(x.rank)
    picked = replaced(dims, dim_index(axis, x.rank), "pick")
    return Outcome(
        bind(line([dims, picked], [picked]), [x.shape, index.shape], linear=[[0]]), x.dtype, index_range=x.shape[axis]
    )


@op("scatter_along_axis", Trait.FUSES | Trait.SCATTER)
def scatter_along_axis(grad: TensorType, index: Indices, *, axis: int, size: int) -> Outcome:
    check_indices(index)
    dims = dim_names(grad.rank)
    dim = dim_index(axis, grad.rank)
    picked = replaced(dims, dim, "pick")
    sizes = {dims[dim]: whole_number(size, "size")}
    rule = bind(line([picked, picked], [dims]), [grad.shape, index.shape], sizes=sizes, linear=[[0]])
    return Outcome(rule, grad.dtype, flops=grad.elements, index_range=size)


@gather.differentiated_by
@take_along_axis.differentiated_by
def _scatter_back(at: Backward) -> str:
    axis = at.node.attrs["axis"]
    scatter = "scatter_add" if at.node.op == "gather" else "scatter_along_axis"
    return at.emit(scatter, at.grad, at.node.inputs[1], axis=axis, size=at.operand.shape[axis])


@scatter_add.differentiated_by
@scatter_along_axis.differentiated_by
def _gather_back(at: Backward) -> str:
    index, attrs = at.node.inputs[1], at.node.attrs
    if attrs.get("skipped", -1) >= 0:
        raise InputError("it skips an index, and then has no gradient. Mask its operand instead.")
    return at.emit("gather" if at.node.op == "scatter_add" else "take_along_axis", at.grad, index, axis=attrs["axis"])
