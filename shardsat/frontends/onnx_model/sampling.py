"""ONNX's operators that read an image at other places than its own pixels."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardsat.frontends import composites
from shardsat.frontends.lowering import Ref, need
from shardsat.frontends.onnx_model.operator import Operator

_NEAREST: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(at: Operator) -> Ref:
    """One dim after another, each new pixel as a weighted sum of a few old ones."""
    to, x, is_old = at.to, at.x, at.opset < 11
    mode, rounding = at.word("mode", "nearest"), at.word("nearest_mode", "floor" if is_old else "round_prefer_floor")
    placing = at.word("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    bend, excludes = at.attrs.get("cubic_coeff_a", -0.75), at.attrs.get("exclude_outside")
    axes = [dim % to.rank(x) for dim in at.attrs.get("axes", range(to.rank(x)))]
    need(not at.attrs.get("antialias") and at.word("keep_aspect_ratio_policy", "stretch") == "stretch")
    scales = at.setting("scales", 1 if is_old else 2) or [at.shape[dim] / to.shape(x)[dim] for dim in axes]
    for dim, scale in zip(axes, scales, strict=True):
        size, count = to.shape(x)[dim], at.shape[dim]
        if scale == 1:
            continue
        places = _places(placing, size, count, scale)
        if mode == "nearest":
            x = to.op(
                "gather", x, to.constant(_NEAREST[rounding](places).clip(0, size - 1).astype(int), "places"), axis=dim
            )
            continue
        taps = np.floor(places)[:, None] + (np.arange(-1, 3) if mode == "cubic" else np.arange(2))
        weights = _weights(np.abs(taps - places[:, None]), bend if mode == "cubic" else None)
        if excludes:
            weights = weights * ((taps >= 0) & (taps < size))
            weights /= weights.sum(1, keepdims=True)
        near = to.op("gather", x, to.constant(taps.clip(0, size - 1).astype(int), "places"), axis=dim)
        weights = weights.reshape(*weights.shape, *[1] * (to.rank(x) - 1 - dim))
        x = to.op("sum", to.op("multiply", near, to.constant(weights, "weights", to.dtype(x))), axis=dim + 1)
    return x


def _places(placing: str, size: int, count: int, scale: float) -> Any:
    """Where in the old dim each new pixel lies."""
    new, exact = np.arange(count), size * scale
    centred = (new + 0.5) / scale - 0.5
    found = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - count / exact),
        "pytorch_half_pixel": centred * (count > 1),
        "align_corners": new * (size - 1) / max(1, count - 1),
        "asymmetric": new / scale,
    }
    need(placing in found)
    return found[placing].round(9)


def _weights(distance: Any, bend: float | None) -> Any:
    """Linear, or by Keys' cubic."""
    if bend is None:
        return 1 - distance
    inner = ((bend + 2) * distance - (bend + 3)) * distance**2 + 1
    return np.where(distance <= 1, inner, bend * (((distance - 5) * distance + 8) * distance - 4))


def grid_sample(at: Operator) -> Ref:
    to, (batch, channels, *sizes) = at.to, at.to.shape(at.x)
    mode, outside, aligned = at.word("mode", "linear"), at.word("padding_mode", "zeros"), at.attrs.get("align_corners")
    need(mode in ("linear", "bilinear", "nearest") and outside in ("zeros", "border"))
    pixels, points = to.reshape(at.x, (batch, channels, math.prod(sizes))), math.prod(at.shape[2:])
    neighbours = []
    for dim, size in enumerate(sizes):  # A grid lists the innermost dim first.
        column = composites.take_range(to, at.tensor(1), -1, range(len(sizes))[::-1][dim : dim + 1])
        place = to.scale(to.reshape(column, (batch, 1, points)), (size - bool(aligned)) / 2, (size - 1) / 2)
        place = composites.clip(to, place, 0, size - 1) if outside == "border" else place
        low = to.op("round" if mode == "nearest" else "floor", place)
        share = to.op("subtract", place, low)
        taps = (
            [(low, to.tensor(1))]
            if mode == "nearest"
            else [(low, to.scale(share, -1, 1)), (to.scale(low, 1, 1), share)]
        )
        safe = [composites.clip(to, tap, 0, size - 1) for tap, _ in taps]
        neighbours.append(
            [
                (to.cast(own, "i64"), to.elementwise("multiply", weight, to.op("equal", own, tap)))
                for own, (tap, weight) in zip(safe, taps, strict=True)
            ]
        )
    total = None
    for corner in itertools.product(*neighbours):
        index = composites.joint_index(to, [each for each, _ in corner], sizes, wrap=False)
        term = to.op("take_along_axis", pixels, to.expand(index, (batch, channels, points)), axis=2)
        for _, weight in corner:
            term = to.op("multiply", term, weight)
        total = to.op("add", total, term) if total else term
    return to.reshape(Ref(total), at.shape)
