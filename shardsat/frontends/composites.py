"""Ops that several frameworks have, spelled in ours."""

import math
from collections.abc import Sequence

from shardsat.frontends.lowering import Lowerer, Operand, Ref, need
from shardsat.tensor import FLOATS

Pads = Sequence[tuple[int, int]]


def arithmetic(to: Lowerer, op: str, x: Operand, y: Operand) -> Ref:
    """Add, subtract, multiply or divide. With a plain number that is one `scale`, which saves no operand."""
    if isinstance(x, Ref) and not isinstance(y, Ref) and (y or op != "divide"):
        factor, bias = {"add": (1, y), "subtract": (1, -y), "multiply": (y, 0)}.get(op) or (1 / y, 0)
        return to.scale(x, factor, bias)
    if isinstance(y, Ref) and not isinstance(x, Ref) and op != "divide":
        return to.scale(y, *{"add": (1, x), "subtract": (-1, x), "multiply": (x, 0)}[op])
    return to.elementwise(op, x, y)


def power(to: Lowerer, base: Operand, exponent: Operand) -> Ref:
    if isinstance(exponent, Ref) and (known := to.known_number(exponent)) is not None and not to.rank(exponent):
        exponent = known
    if not isinstance(exponent, Ref):
        return to.op("pow", to.tensor(base), exponent=float(exponent))
    need(isinstance(base, Ref) or base > 0)  # A tensor's base is taken to be positive, as its gradient needs.
    logarithm = to.op("log", base) if isinstance(base, Ref) else math.log(base)
    return to.op("exp", arithmetic(to, "multiply", exponent, logarithm))


def clip(to: Lowerer, x: Ref, least: Operand | None, most: Operand | None) -> Ref:
    """An element on a bound keeps its whole gradient."""
    for bound, beyond in ((least, "less_than"), (most, "greater_than")):
        if bound is not None:
            x = to.elementwise("where", to.elementwise(beyond, x, bound), bound, x)
    return x


def truncated_quotient(to: Lowerer, x: Operand, y: Operand) -> Ref:
    x, y = to.tensor(x), to.tensor(y)
    if {to.dtype(x), to.dtype(y)} & FLOATS:
        return to.op("trunc", to.elementwise("divide", x, y))
    magnitude = to.elementwise("floor_divide", to.op("abs", x), to.op("abs", y))
    return to.elementwise("multiply", magnitude, to.elementwise("multiply", to.op("sign", x), to.op("sign", y)))


def remainder(to: Lowerer, x: Operand, y: Operand, floored: bool) -> Ref:
    quotient = to.elementwise("floor_divide", x, y) if floored else truncated_quotient(to, x, y)
    return arithmetic(to, "subtract", x, arithmetic(to, "multiply", quotient, y))


def log_softmax(to: Lowerer, x: Ref, dim: int) -> Ref:
    """As reductions, so that the dim can be split."""
    shifted = to.op("subtract", x, to.op("stop_gradient", to.op("max", x, axis=dim, keepdim=True)))
    return to.op("subtract", shifted, to.op("log", to.op("sum", to.op("exp", shifted), axis=dim, keepdim=True)))


def softplus(to: Lowerer, x: Ref) -> Ref:
    tail = to.op("log1p", to.op("exp", to.op("negative", to.op("abs", x))))
    return to.op("add", to.elementwise("maximum", x, 0), tail)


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
    """Values that share a place are averaged, where the frameworks leave it open which one wins."""
    size = to.shape(x)[dim]
    hits = to.op(scatter, to.full(to.shape(values), 1, "i32"), index, axis=dim, size=size)
    total = to.op(scatter, values if to.dtype(values) in FLOATS else to.cast(values, "i64"), index, axis=dim, size=size)
    mean = to.op("divide" if to.dtype(values) in FLOATS else "floor_divide", total, to.elementwise("maximum", hits, 1))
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
    """A negative margin crops. The other modes are reflect, edge and wrap."""
    for dim, (before, after) in enumerate(pads):
        size = to.shape(x)[dim]
        x = take_range(to, x, dim, range(max(0, -before), size - max(0, -after)))
        if mode != "constant" and max(before, after) > 0:
            need(min(before, after) >= 0 and mode in ("reflect", "edge", "wrap"))
            index = [
                {"reflect": size - 1 - abs(size - 1 - abs(at)), "edge": min(max(at, 0), size - 1), "wrap": at % size}[
                    mode
                ]
                for at in range(-before, size + after)
            ]
            x = to.op("gather", x, to.constant(index, "padding"), axis=dim)
    margins = [(max(0, before), max(0, after)) for before, after in pads]
    return to.op("pad", x, paddings=margins, value=float(value)) if mode == "constant" and any(map(any, margins)) else x


def top_k(to: Lowerer, x: Ref, count: int, dim: int, largest: bool) -> list[Ref]:
    index = to.op("argsort", x, axis=dim, descending=largest, keep=count)
    return [to.op("take_along_axis", x, index, axis=dim), index]


def product(to: Lowerer, x: Ref, weight: Ref, bias: Ref | None = None, trans_y: bool = False) -> Ref:
    """A linear layer, with batch and sequence apart even if the framework merged them."""
    rows = to.unflattened(x) if to.rank(weight) == 2 and (bias is None or to.rank(bias) <= 1) else x
    result = to.op("matmul", rows, weight, trans_y=trans_y)
    result = result if bias is None else to.op("add", result, bias)
    return result if rows == x else to.reshape(result, (*to.shape(x)[:-1], to.shape(result)[-1]))


def per_channel(to: Lowerer, vector: Ref, like: Ref) -> Ref:
    return to.reshape(vector, (math.prod(to.shape(vector)), *[1] * (to.rank(like) - 2)))


def standardised(to: Lowerer, x: Ref, dims: Sequence[int]) -> tuple[Ref, Ref, Ref]:
    """`x` less its mean, the mean, and the variance. They are reductions, so any dim can be split."""
    mean = to.op("mean", x, axis=tuple(dims), keepdim=True)
    centred = to.op("subtract", x, mean)
    return centred, mean, to.op("mean", to.op("pow", centred, exponent=2), axis=tuple(dims), keepdim=True)


def rescaled(to: Lowerer, centred: Ref, variance: Ref, epsilon: float, weight: Ref | None, bias: Ref | None) -> Ref:
    """The second half of a norm with a weight and a bias for each channel."""
    factor = to.op("rsqrt", to.scale(variance, 1, epsilon))
    factor = factor if weight is None else to.op("multiply", factor, per_channel(to, weight, centred))
    result = to.op("multiply", centred, to.cast(factor, to.dtype(centred)))
    return result if bias is None else to.op("add", result, to.cast(per_channel(to, bias, centred), to.dtype(centred)))


def group_norm(to: Lowerer, x: Ref, groups: int, epsilon: float, weight: Ref | None, bias: Ref | None) -> Ref:
    batch, channels, *rest = to.shape(x)
    grouped = to.reshape(x, (batch, groups, channels // groups, *rest))
    result = to.reshape(to.op("layer_norm", grouped, begin_norm_axis=2, epsilon=epsilon), to.shape(x))
    result = result if weight is None else to.op("multiply", result, per_channel(to, weight, x))
    return result if bias is None else to.op("add", result, per_channel(to, bias, x))


def _as_image(to: Lowerer, x: Ref) -> Ref:
    need(to.rank(x) in (3, 4))
    return x if to.rank(x) == 4 else to.reshape(x, (*to.shape(x)[:2], 1, to.shape(x)[2]))


def _like(to: Lowerer, image: Ref, x: Ref) -> Ref:
    return image if to.rank(x) == 4 else to.reshape(image, (*to.shape(image)[:2], to.shape(image)[3]))


def _two(values: Sequence[int], missing: int) -> tuple[int, ...]:
    return (missing, *values)[-2:]


def _evenly_padded(to: Lowerer, x: Ref, pads: Pads, value: float) -> tuple[Ref, tuple[int, ...]]:
    if all(0 <= before == after for before, after in pads):
        return _as_image(to, x), _two([before for before, _ in pads], 0)
    return _as_image(to, pad(to, x, [(0, 0), (0, 0), *pads], value)), (0, 0)


def convolution(
    to: Lowerer, x: Ref, weight: Ref, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int
) -> Ref:
    """In 1 or 2 dims, channels first."""
    image, paddings = _evenly_padded(to, x, pads, 0)
    steps = {"strides": _two(strides, 1), "paddings": paddings, "dilations": _two(dilations, 1)}
    return _like(to, to.op("conv2d", image, _as_image(to, weight), groups=groups, **steps), x)


def transposed_convolution(
    to: Lowerer,
    x: Ref,
    weight: Ref,
    size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Ref:
    steps = {"strides": _two(strides, 1), "paddings": _two(paddings, 0), "dilations": _two(dilations, 1)}
    operands = _as_image(to, x), _as_image(to, weight)
    return _like(to, to.op("conv2d_image_grad", *operands, size=_two(size, 1), groups=groups, **steps), x)


def pooling(
    to: Lowerer,
    x: Ref,
    mean: bool,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    counts_padding: bool = True,
) -> Ref:
    image, paddings = _evenly_padded(to, x, pads, 0 if mean else -math.inf)
    steps = {"window": _two(window, 1), "strides": _two(strides, 1), "paddings": paddings}
    result = _like(to, to.op("avg_pool2d" if mean else "max_pool2d", image, **steps), x)
    if mean and not counts_padding and any(map(any, pads)):
        ones = to.full((1, 1, *to.shape(x)[2:]), 1, to.dtype(x))
        return to.op("divide", result, pooling(to, ones, mean, window, strides, pads))
    return result
