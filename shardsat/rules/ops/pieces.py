"""Ops that repeat, cut or join tensors. A dim whose length changes is whole on both sides."""

from collections.abc import Mapping, Sequence

from shardsat.base.errors import InputError, whole_number
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import (
    MAX_PIECES,
    Backward,
    Ints,
    Outcome,
    Trait,
    dim_index,
    dim_indices,
    op,
    replaced,
)
from shardsat.sharding.layout import REDUCTIONS
from shardsat.sharding.tensor import Shape, TensorType, promote


def _resized(
    x: TensorType, shape: Sequence[int], dropped: Ints = (), linear: bool = True, new_dims_whole: bool = True
) -> Outcome:
    """`shape` is aligned with the operand's on the right. Dims of unchanged size pass through."""
    before = dim_names(len(shape))
    padded = (1,) * (len(shape) - x.rank) + x.shape
    after = [name if old == new else f"new_{name}" for name, old, new in zip(before, padded, shape, strict=True)]
    sizes = {name: size for name, size in zip(after, shape, strict=True) if name not in before[len(shape) - x.rank :]}
    rule = bind(
        line([before[len(shape) - x.rank :]], [[name for dim, name in enumerate(after) if dim not in dropped]]),
        [x.shape],
        sizes=sizes,
        whole=set(before) ^ set(after) if new_dims_whole else (),
        linear=[[0]] if linear else (),
        passes=REDUCTIONS,
    )
    return Outcome(rule, x.dtype)


@op("expand", Trait.FUSES)
def expand(x: TensorType, *, shape: Ints) -> Outcome:
    """In `shape`, -1 keeps the operand's size. Each device can make its own block of a new dim."""
    extra = len(shape) - x.rank
    if extra < 0:
        raise InputError(f"shape {list(shape)} has rank {len(shape)}. Give it the operand's rank, {x.rank}, or more.")
    sizes = [x.shape[dim - extra] if size == -1 and dim >= extra else size for dim, size in enumerate(shape)]
    for dim, (old, new) in enumerate(zip((1,) * extra + x.shape, sizes, strict=True)):
        if whole_number(new, f"dim {dim} of the shape") != old and old != 1:
            raise InputError(f"cannot expand dim {dim - extra} from {old} to {new}. Only size 1 expands; use tile.")
    return _resized(x, sizes, new_dims_whole=False)


expand.differentiated_by(lambda at: at.grad)


def _aligned(shape: Shape, repeat_times: Ints) -> list[tuple[int, int]]:
    """The repeat and the size of each result dim."""
    rank = max(len(shape), len(repeat_times))
    repeats = [whole_number(times, "each of repeat_times") for times in repeat_times]
    return list(zip([1] * (rank - len(repeats)) + repeats, (1,) * (rank - len(shape)) + shape, strict=True))


@op("tile", Trait.FUSES)
def tile(x: TensorType, *, repeat_times: Ints = ()) -> Outcome:
    return _resized(x, [times * size for times, size in _aligned(x.shape, repeat_times)])


@tile.differentiated_by
def _of_tile(at: Backward) -> str:
    shape: list[int] = []
    copies = []
    for times, size in _aligned(at.operand.shape, at.node.attrs["repeat_times"]):
        if times > 1:
            copies.append(len(shape))
            shape.append(times)
        if size > 1:
            shape.append(size)
    grad = at.emit("sum", at.emit("reshape", at.grad, shape=shape), axis=copies) if copies else at.grad
    return at.emit("reshape", grad, shape=at.operand.shape)


def slice_bounds(shape: Shape, attrs: Mapping[str, Ints]) -> list[tuple[int, int]]:
    """Each dim's start and end, clipped as Python clips them."""
    axes, starts, ends = attrs["axes"], attrs["starts"], attrs["ends"]
    if not len(axes) == len(starts) == len(ends):
        raise InputError(f"it has {len(axes)} axes, {len(starts)} starts and {len(ends)} ends. Give as many of each.")
    bounds = [(0, size) for size in shape]
    for dim, start, end in zip(dim_indices(axes, len(shape), "axes"), starts, ends, strict=True):
        first, stop, _ = slice(start, end).indices(shape[dim])
        if first >= stop:
            raise InputError(f"{start}:{end} keeps nothing of dim {dim}, of size {shape[dim]}. Keep 1 or more.")
        bounds[dim] = (first, stop)
    return bounds


@op("slice", Trait.FUSES | Trait.REARRANGES)
def slice_(x: TensorType, *, axes: Ints, starts: Ints, ends: Ints, decrease_axis: Ints = ()) -> Outcome:
    shape = [end - start for start, end in slice_bounds(x.shape, {"axes": axes, "starts": starts, "ends": ends})]
    dropped = dim_indices(decrease_axis, x.rank, "decrease_axis")
    for dim in dropped:
        if shape[dim] != 1:
            raise InputError(f"cannot drop dim {dim}, which keeps {shape[dim]} elements. Slice it to 1.")
    return _resized(x, shape, dropped)


@slice_.differentiated_by
def _of_slice(at: Backward) -> str:
    bounds = slice_bounds(at.operand.shape, at.node.attrs)
    grad = at.grad
    if at.node.attrs["decrease_axis"]:
        grad = at.emit("reshape", grad, shape=[end - start for start, end in bounds])
    paddings = [(start, size - end) for (start, end), size in zip(bounds, at.operand.shape, strict=True)]
    return at.emit("pad", grad, paddings=paddings)


@op("pad", Trait.FUSES | Trait.GATHERS_TERMS)
def pad(x: TensorType, *, paddings: tuple[tuple[int, int], ...], value: float = 0.0) -> Outcome:
    if len(paddings) != x.rank or any(min(pair) < 0 for pair in paddings):
        raise InputError(f"paddings is {list(paddings)}. Give {x.rank} pairs [before, after], none below 0.")
    return _resized(x, [size + sum(pair) for size, pair in zip(x.shape, paddings, strict=True)], linear=value == 0)


@pad.differentiated_by
def _of_pad(at: Backward) -> str:
    starts = [before for before, _ in at.node.attrs["paddings"]]
    ends = [start + size for start, size in zip(starts, at.operand.shape, strict=True)]
    return at.emit("slice", at.grad, axes=list(range(len(starts))), starts=starts, ends=ends)


def _joined(operands: Sequence[TensorType], terms: list[list[str]], result: list[str], length: int) -> Outcome:
    rule = bind(
        line(terms, [result]),
        [operand.shape for operand in operands],
        sizes={"joined": length},
        whole=["joined", *dim_names(len(operands), "piece")],
        linear=[range(len(operands))],
        passes=REDUCTIONS,
    )
    return Outcome(rule, promote(*operands))


@op("concat", Trait.FUSES | Trait.REARRANGES | Trait.GATHERS_TERMS)
def concat(*operands: TensorType, axis: int = 0) -> Outcome:
    dims = dim_names(operands[0].rank)
    dim = dim_index(axis, len(dims))
    terms = [replaced(dims, dim, piece) for piece in dim_names(len(operands), "piece")]
    length = sum(sum(operand.shape[dim : dim + 1]) for operand in operands)
    return _joined(operands, terms, replaced(dims, dim, "joined"), length)


@concat.differentiated_by
def _of_concat(at: Backward) -> str:
    axis = at.node.attrs["axis"]
    sections = [operand.shape[axis] for operand in at.node.signature.operands]
    return at.emitter.emit_all("split", at.grad, sections=sections, axis=axis)[at.position]


@op("stack", Trait.FUSES)
def stack(*operands: TensorType, axis: int = 0) -> Outcome:
    dims = dim_names(operands[0].rank)
    dim = dim_index(axis, len(dims) + 1)
    return _joined(operands, [dims] * len(operands), [*dims[:dim], "joined", *dims[dim:]], len(operands))


@stack.differentiated_by
def _of_stack(at: Backward) -> str:
    pieces = at.emitter.emit_all("split_with_num", at.grad, num=len(at.node.inputs), axis=at.node.attrs["axis"])
    return at.emit("reshape", pieces[at.position], shape=at.operand.shape)


def _cut(x: TensorType, dim: int, sections: Sequence[int]) -> Outcome:
    dims, pieces = dim_names(x.rank), dim_names(len(sections), "piece")
    rule = bind(
        line([dims], [replaced(dims, dim, piece) for piece in pieces]),
        [x.shape],
        sizes=dict(zip(pieces, sections, strict=True)),
        whole=[dims[dim], *pieces],
        linear=[[0]],
        passes=REDUCTIONS,
    )
    return Outcome(rule, x.dtype)


@op("split", Trait.FUSES | Trait.REARRANGES)
def split(x: TensorType, *, sections: Ints, axis: int = 0) -> Outcome:
    """One of `sections` may be -1, for the rest."""
    dim = dim_index(axis, x.rank)
    rest = x.shape[dim] - sum(size for size in sections if size != -1)
    sizes = [rest if size == -1 else size for size in sections]
    if sum(sizes) != x.shape[dim] or min(sizes) < 1:
        raise InputError(f"sections {list(sections)} do not fill dim {dim}. Make them add up to {x.shape[dim]}.")
    return _cut(x, dim, sizes)


@op("split_with_num", Trait.FUSES | Trait.REARRANGES)
def split_with_num(x: TensorType, *, num: int, axis: int = 0) -> Outcome:
    dim = dim_index(axis, x.rank)
    if x.shape[dim] % whole_number(num, "num", most=MAX_PIECES):
        raise InputError(f"dim {dim}, of size {x.shape[dim]}, does not divide into {num}. Use split, with sections.")
    return _cut(x, dim, [x.shape[dim] // num] * num)


@split.differentiated_by
@split_with_num.differentiated_by
def _of_split(at: Backward) -> str:
    grads = [
        grad or at.emit("full", shape=piece.shape, value=0, dtype=piece.dtype)
        for grad, piece in zip(at.result_grads, at.node.signature.results, strict=True)
    ]
    return at.emit("concat", *grads, axis=at.node.attrs["axis"])
