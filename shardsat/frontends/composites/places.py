"""Taking, putting and padding by position or by index."""

from collections.abc import Callable, Sequence

from shardsat.frontends.lowering import Lowerer, Ref, need
from shardsat.sharding.tensor import FLOATS

Pads = Sequence[tuple[int, int]]


def positions(to: Lowerer, shape: Sequence[int], dim: int, dtype: str = "i64") -> Ref:
    """Each element's index along a dim, shaped to broadcast."""
    dim %= len(shape)
    return to.reshape(to.op("arange", size=shape[dim], dtype=dtype), (shape[dim], *[1] * (len(shape) - 1 - dim)))


def broadcast_in_dims(to: Lowerer, x: Ref, shape: Sequence[int], dims: Sequence[int]) -> Ref:
    """`dims` says where in `shape` each of the operand's goes."""
    sizes = dict(zip(dims, to.shape(x), strict=True))
    first = min(dims, default=len(shape))
    return to.expand(to.reshape(x, [sizes.get(dim, 1) for dim in range(first, len(shape))]), shape)


def triangle(to: Lowerer, x: Ref, diagonal: int, upper: bool) -> Ref:
    above = to.op("subtract", positions(to, to.shape(x), -1), positions(to, to.shape(x), -2))
    return to.op("masked", x, to.elementwise("greater_equal" if upper else "less_equal", above, diagonal))


def take_range(to: Lowerer, x: Ref, dim: int, kept: range) -> Ref:
    if kept == range(to.shape(x)[dim]):
        return x
    # A tensor that is filled piece by piece then becomes one concat, and no device makes the blank that it starts as.
    if (value := to.known_number(x)) is not None:
        shape = list(to.shape(x))
        shape[dim] = len(kept)
        return to.full(shape, value, to.dtype(x))
    if piece := to.piece(x, dim, kept):
        return piece
    if kept.step == 1 or len(kept) == 1:
        return to.op("slice", x, axes=[dim], starts=[kept[0]], ends=[kept[-1] + 1])
    return to.op("gather", x, to.op("arange", size=len(kept), start=kept.start, step=kept.step), axis=dim)


def flip(to: Lowerer, x: Ref, dims: Sequence[int]) -> Ref:
    for dim in dims:
        x = take_range(to, x, dim, range(to.shape(x)[dim])[::-1])
    return x


def put_range(to: Lowerer, x: Ref, values: Ref, dim: int, places: range) -> Ref:
    """`x` with `values` at these places along a dim."""
    dim, size = dim % to.rank(x), to.shape(x)[dim]
    if places.step == 1:
        before, after = (
            take_range(to, x, dim, part) if part else None for part in (range(places.start), range(places.stop, size))
        )
        return to.op("concat", *filter(None, (before, values, after)), axis=dim) if before or after else values
    index = to.op("arange", size=len(places), start=places.start, step=places.step)
    return overwrite(to, x, values, index, dim, "scatter_add")


def overwrite(to: Lowerer, x: Ref, values: Ref, index: Ref, dim: int, scatter: str) -> Ref:
    """Values that share a place are averaged, where the frameworks leave it open which one wins.

    As in torch, each of them gets the place's whole gradient.
    """
    size = to.shape(x)[dim]
    hits = to.op(scatter, to.full(to.shape(values), 1, "i32"), index, axis=dim, size=size)
    total = to.op(scatter, values if to.dtype(values) in FLOATS else to.cast(values, "i64"), index, axis=dim, size=size)
    if to.dtype(values) in FLOATS:
        mean = to.op("stop_gradient", to.op("divide", total, to.elementwise("maximum", hits, 1)))
        mean = to.op("with_slope", mean, total, to.tensor(1))
    else:
        mean = to.op("floor_divide", total, to.elementwise("maximum", hits, 1))
    return to.op("where", to.elementwise("greater_than", hits, 0), to.cast(mean, to.dtype(x)), x)


def wrapped(to: Lowerer, index: Ref, size: int) -> Ref:
    """A negative index counts from the end."""
    return to.op("where", to.elementwise("less_than", index, 0), to.scale(index, 1, size), index)


def joint_index(to: Lowerer, indices: Sequence[Ref], sizes: Sequence[int], wrap: bool = True) -> Ref:
    """One index into several dims, once they are merged."""
    total = None
    for index, size in zip(indices, sizes, strict=True):
        index = wrapped(to, index, size) if wrap else index
        total = to.op("add", to.scale(to.cast(total, "i64"), size), index) if total else index
    return Ref(total)


def pad(to: Lowerer, x: Ref, pads: Pads, value: float = 0, mode: str = "constant") -> Ref:
    """A negative margin crops. The other modes are reflect, edge and wrap, which see the dim before it is cropped."""
    sizes = to.shape(x)
    if mode != "constant":
        need(mode in _OUTSIDE)
        for dim, (size, (before, after)) in enumerate(zip(sizes, pads, strict=True)):
            if before or after:
                index = [_OUTSIDE[mode](at, size) for at in range(-before, size + after)]
                x = to.op("gather", x, to.constant(index, "padding"), axis=dim)
        return x
    kept = [range(max(0, -before), size - max(0, -after)) for size, (before, after) in zip(sizes, pads, strict=True)]
    if not all(kept):
        return to.full([size + sum(margins) for size, margins in zip(sizes, pads, strict=True)], value, to.dtype(x))
    for dim, part in enumerate(kept):
        x = take_range(to, x, dim, part)
    margins = [(max(0, before), max(0, after)) for before, after in pads]
    return to.op("pad", x, paddings=margins, value=float(value)) if any(map(any, margins)) else x


def _reflected(at: int, size: int) -> int:
    return size - 1 - abs(size - 1 - at % max(1, 2 * size - 2))


_OUTSIDE: dict[str, Callable[[int, int], int]] = {
    "reflect": _reflected,
    "edge": lambda at, size: min(max(at, 0), size - 1),
    "wrap": lambda at, size: at % size,
}


def padded_along(to: Lowerer, x: Ref, dim: int, margins: tuple[int, int], value: float = 0) -> Ref:
    return pad(to, x, [margins if each == dim % to.rank(x) else (0, 0) for each in range(to.rank(x))], value)


def product_over(to: Lowerer, x: Ref, dims: Sequence[int]) -> Ref:
    """By halves, which is exact at zeros too. It keeps its dims."""
    for dim in dims:
        while (size := to.shape(x)[dim]) > 1:
            halves = to.multi_op("split_with_num", padded_along(to, x, dim, (0, size % 2), 1), num=2, axis=dim)
            x = to.op("multiply", *halves)
    return x


def cumulative_product(to: Lowerer, x: Ref, dim: int) -> Ref:
    reach = 1
    while reach < to.shape(x)[dim]:
        x, reach = to.op("multiply", x, padded_along(to, x, dim, (reach, -reach), 1)), 2 * reach
    return x


def windows(to: Lowerer, x: Ref, dim: int, count: int, size: int, stride: int, dilation: int = 1) -> Ref:
    """The dim becomes two: `count` windows, and the `size` elements of each."""
    starts = to.scale(positions(to, (count, size), 0), stride)
    return to.op("gather", x, to.op("add", starts, to.op("arange", size=size, step=dilation)), axis=dim)


def top_k(to: Lowerer, x: Ref, count: int, dim: int, largest: bool) -> list[Ref]:
    index = to.op("argsort", x, axis=dim, descending=largest, keep=count)
    return [to.op("take_along_axis", x, index, axis=dim), index]
