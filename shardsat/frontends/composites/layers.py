"""Linear layers, norms, convolution and pooling."""

import math
from collections.abc import Sequence

from shardsat.frontends.composites.places import Pads, pad, padded_along, windows
from shardsat.frontends.lowering import Lowerer, Ref, need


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


def _windows_along(
    to: Lowerer, x: Ref, dim: int, cells: int, stride: int, margins: tuple[int, int], dilation: int, outside: float
) -> Ref:
    count = (to.shape(x)[dim] + sum(margins) - (cells - 1) * dilation - 1) // stride + 1
    return windows(to, padded_along(to, x, dim, margins, outside), dim, count, cells, stride, dilation)


def convolution(
    to: Lowerer, x: Ref, weight: Ref, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int
) -> Ref:
    """In 1 to 3 dims, channels first."""
    if to.rank(x) == 5:  # The windows along the depth join the channels, and their places join the batch.
        (batch, channels, _, *plane), (features, _, cells, *rest) = to.shape(x), to.shape(weight)
        deep = _windows_along(to, x, 2, cells, strides[0], pads[0], dilations[0], 0)
        flat = to.reshape(to.transpose(deep, (0, 2, 1, 3, 4, 5)), (batch * to.shape(deep)[2], channels * cells, *plane))
        filters = to.reshape(weight, (features, channels // groups * cells, *rest))
        result = convolution(to, flat, filters, strides[1:], pads[1:], dilations[1:], groups)
        return to.transpose(to.reshape(result, (batch, to.shape(deep)[2], *to.shape(result)[1:])), (0, 2, 1, 3, 4))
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
    dilations: Sequence[int] = (),
) -> Ref:
    outside, dilations = 0 if mean else -math.inf, dilations or [1] * len(window)
    if len(window) <= 2 and set(dilations) == {1}:
        image, paddings = _evenly_padded(to, x, pads, outside)
        steps = {"window": _two(window, 1), "strides": _two(strides, 1), "paddings": paddings}
        result = _like(to, to.op("avg_pool2d" if mean else "max_pool2d", image, **steps), x)
    else:
        result = x
        for dim, along in enumerate(zip(window, strides, pads, dilations, strict=True), 2):
            result = to.op("mean" if mean else "max", _windows_along(to, result, dim, *along, outside), axis=dim + 1)
    if mean and not counts_padding and any(map(any, pads)):
        ones = to.full((1, 1, *to.shape(x)[2:]), 1, to.dtype(x))
        return to.op("divide", result, pooling(to, ones, mean, window, strides, pads, True, dilations))
    return result


def batch_norm(
    to: Lowerer, x: Ref, weight: Ref | None, bias: Ref | None, epsilon: float, running: Sequence[Ref] = ()
) -> tuple[Ref, Ref, Ref]:
    """With the `running` mean and variance, or else with those of the whole batch. Returns those that it used too."""
    if running:
        mean, variance = (per_channel(to, each, x) for each in running)
        centred = to.op("subtract", x, to.cast(mean, to.dtype(x)))
    else:
        centred, mean, variance = standardised(to, x, [0, *range(2, to.rank(x))])
    return rescaled(to, centred, variance, epsilon, weight, bias), mean, variance


def moving_average(to: Lowerer, old: Ref, new: Ref, kept: float) -> Ref:
    return to.op("add", to.scale(old, kept), to.scale(to.reshape(new, to.shape(old)), 1 - kept))
