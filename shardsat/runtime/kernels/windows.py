"""Kernels that slide a window over an image. They take one cell of the window, a tap, at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from shardsat.graph.ops.convolution import pair
from shardsat.runtime.kernels.call import Call, in_wide_floats, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.structural import added_along, padded

Tap = tuple[int, ...]


def _taps(window: Sequence[int]) -> list[Tap]:
    return list(itertools.product(*map(range, window)))


def _met(call: Call, tap: Tap, extent: Sequence[int]) -> list[slice]:
    """The rows and columns of the padded image that a tap meets, for an output of this height and width."""
    strides = pair(call.attrs["strides"], "strides", 1)
    return [
        slice(first, first + (count - 1) * stride + 1, stride)
        for first, count, stride in zip(tap, extent, strides, strict=True)
    ]


def _cells(call: Call, image: Array, window: Sequence[int], extent: Sequence[int]) -> Iterator[tuple[Tap, Array]]:
    image = padded(
        call, image, [(0, 0), (0, 0), *((size, size) for size in pair(call.attrs["paddings"], "paddings", 0))]
    )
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


@kernel_of("conv2d")
@in_wide_floats
def _conv2d(call: Call, image: Array, weights: Array) -> Array:
    cells = _cells(call, image, weights.shape[2:], call.shape[2:])
    return sum(call.library.einsum("nchw,oc->nohw", values, weights[(..., *tap)]) for tap, values in cells)


@kernel_of("conv2d_image_grad")
@in_wide_floats
def _conv2d_image_grad(call: Call, grad: Array, weights: Array) -> Array:
    taps = _taps(weights.shape[2:])
    return _spread(call, ((tap, call.library.einsum("nohw,oc->nchw", grad, weights[(..., *tap)])) for tap in taps))


@kernel_of("conv2d_filter_grad")
@in_wide_floats
def _conv2d_filter_grad(call: Call, grad: Array, image: Array) -> Array:
    cells = _cells(call, image, call.shape[2:], grad.shape[2:])
    per_tap = [call.library.einsum("nohw,nchw->oc", grad, values) for _, values in cells]
    return call.xp.stack(per_tap, axis=-1).reshape(call.shape)
