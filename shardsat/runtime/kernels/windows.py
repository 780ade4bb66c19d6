"""Kernels that slide a window over an image. They take one cell of the window, a tap, at a time."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from shardsat.rules.ops.convolution import pair
from shardsat.runtime.kernels.call import Call, in_wide_floats, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.structural import added_along, padded

Tap = tuple[int, ...]


def _taps(window: Sequence[int]) -> list[Tap]:
    return list(itertools.product(*map(range, window)))


def _met(call: Call, tap: Tap, extent: Sequence[int]) -> list[slice]:
    """The rows and columns of the padded image that a tap meets, for an output of this height and width."""
    strides, dilations = pair(call.attrs["strides"], "strides", 1), pair(call.attrs.get("dilations", 1), "dilations", 1)
    return [
        slice(cell * dilation, cell * dilation + (count - 1) * stride + 1, stride)
        for cell, count, stride, dilation in zip(tap, extent, strides, dilations, strict=True)
    ]


def _cells(
    call: Call, image: Array, window: Sequence[int], extent: Sequence[int], outside: float = 0
) -> Iterator[tuple[Tap, Array]]:
    margins = [(0, 0), (0, 0), *((size, size) for size in pair(call.attrs["paddings"], "paddings", 0))]
    image = padded(call, image, margins, outside)
    return ((tap, image[(..., *_met(call, tap, extent))]) for tap in _taps(window))


def _spread(call: Call, cells: Iterable[tuple[Tap, Array]]) -> Array:
    """The transpose of `_cells`: an image of the result's shape."""
    (top, left), (height, width) = pair(call.attrs["paddings"], "paddings", 0), call.shape[2:]
    total: Array = 0
    for tap, values in cells:
        rows, columns = _met(call, tap, values.shape[2:])
        values = added_along(call, values, call.library.arange(height + 2 * top)[rows], 2, height + 2 * top)
        total = total + added_along(call, values, call.library.arange(width + 2 * left)[columns], 3, width + 2 * left)
    return total[..., top : top + height, left : left + width]


def local_groups(call: Call) -> int:
    """A block holds whole groups, or a part of one."""
    tensors = call.node.signature.operands + call.node.signature.results
    dim = 1 if call.node.op != "conv2d_filter_grad" else 0
    pieces = tensors[2].shape[dim] // call.shape[dim]
    groups: int = call.attrs["groups"]
    return groups // math.gcd(groups, pieces)


def _by_group(call: Call, x: Array, dim: int) -> Array:
    return x.reshape((*x.shape[:dim], local_groups(call), -1, *x.shape[dim + 1 :]))


@kernel_of("conv2d")
@in_wide_floats
def _conv2d(call: Call, image: Array, weights: Array) -> Array:
    filters = _by_group(call, weights, 0)
    total: Array = sum(
        call.library.einsum("ngchw,goc->ngohw", _by_group(call, values, 1), filters[(..., *tap)])
        for tap, values in _cells(call, image, weights.shape[2:], call.shape[2:])
    )
    return total.reshape(call.shape)


@kernel_of("conv2d_image_grad")
@in_wide_floats
def _conv2d_image_grad(call: Call, grad: Array, weights: Array) -> Array:
    def through(tap: Tap) -> Array:
        filters = _by_group(call, weights[(..., *tap)], 0)
        values = call.library.einsum("ngohw,goc->ngchw", _by_group(call, grad, 1), filters)
        return values.reshape((*call.shape[:2], *grad.shape[2:]))

    return _spread(call, ((tap, through(tap)) for tap in _taps(weights.shape[2:])))


@kernel_of("conv2d_filter_grad")
@in_wide_floats
def _conv2d_filter_grad(call: Call, grad: Array, image: Array) -> Array:
    per_tap = [
        call.library.einsum("ngohw,ngchw->goc", _by_group(call, grad, 1), _by_group(call, values, 1))
        for _, values in _cells(call, image, call.shape[2:], grad.shape[2:])
    ]
    return call.xp.stack(per_tap, axis=-1).reshape(call.shape)


def _window(call: Call) -> tuple[int, int]:
    return pair(call.attrs["window"], "window", 1)


def _maxima(call: Call, image: Array, extent: Sequence[int]) -> Array:
    cells = _cells(call, image, _window(call), extent, -math.inf)
    return functools.reduce(call.xp.maximum, (values for _, values in cells))


@kernel_of("max_pool2d", "avg_pool2d")
@in_wide_floats
def _pool(call: Call, image: Array) -> Array:
    if call.node.op == "max_pool2d":
        return _maxima(call, image, call.shape[2:])
    return sum(values for _, values in _cells(call, image, _window(call), call.shape[2:])) / math.prod(_window(call))


@kernel_of("pool2d_grad")
@in_wide_floats
def _pool_grad(call: Call, grad: Array, image: Array) -> Array:
    if call.attrs["mean"]:
        return _spread(call, ((tap, grad / math.prod(_window(call))) for tap in _taps(_window(call))))
    maxima, routed = _maxima(call, image, grad.shape[2:]), []
    for tap, values in _cells(call, image, _window(call), grad.shape[2:], -math.inf):
        # The first of equal cells takes it all, as in torch.
        routed.append((tap, call.or_zero(values == maxima, grad)))
        grad = call.or_zero(values != maxima, grad)
    return _spread(call, routed)
