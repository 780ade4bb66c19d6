"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from typing import Any

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Ref, need
from shardsat.frontends.pytorch.aten.registry import lowers

Dims = int | Sequence[int] | None


def _dims(to: Lowerer, x: Ref, dim: Dims) -> tuple[int, ...]:
    return () if dim is None or not to.rank(x) else (dim,) if isinstance(dim, int) else tuple(dim)


def _reduction(name: str, ours: str) -> None:
    @lowers(name, f"prims.{name}")
    def lowering(to: Lowerer, x: Ref, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Ref:
        return to.op(ours, to.cast(x, to.expected.dtype), axis=_dims(to, x, dim), keepdim=keepdim)


for _name, _ours in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min", "any": "max", "all": "min"}.items():
    _reduction(_name, _ours)


def _extreme(name: str) -> None:
    @lowers(name)
    def lowering(to: Lowerer, x: Ref, dim: int | Ref | None = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, Ref):
            return to.op(name, x) if dim is None else to.elementwise(f"{name}imum", x, dim)
        index = position(to, x, dim, keepdim=True)
        return [to.reshape(each, to.expected.shape) for each in (to.op("take_along_axis", x, index, axis=dim), index)]

    @lowers(f"arg{name}")
    def position(to: Lowerer, x: Ref, dim: int | None = None, keepdim: bool = False) -> Ref:
        return to.op("argmax", x if name == "max" else to.scale(x, -1), axis=dim, keepdim=keepdim)


_extreme("max")
_extreme("min")


@lowers("var_mean")
def _var_mean(
    to: Lowerer, x: Ref, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: float | None = None
) -> Any:
    if isinstance(dim, bool):
        return _var_mean(to, x, None, unbiased=dim)
    _, mean, variance = composites.standardised(to, x, _dims(to, x, dim))
    count = math.prod(to.shape(x)) // to.expected.elements
    freedom = count - (unbiased if correction is None else correction)
    need(freedom > 0)
    return [to.reshape(each, to.expected.shape) for each in (to.scale(variance, count / freedom), mean)]


lowers("var")(lambda to, *args, **kwargs: _var_mean(to, *args, **kwargs)[0])
lowers("std")(lambda to, *args, **kwargs: composites.root(to, _var_mean(to, *args, **kwargs)[0]))
lowers("cumsum")(
    lambda to, x, dim, dtype=None: to.op("cumsum", to.cast(x, to.expected.dtype), axis=dim) if to.rank(x) else x
)
lowers("topk")(lambda to, x, k, dim=-1, largest=True, sorted=True: composites.top_k(to, x, k, dim, largest))


@lowers("std_mean")
def _std_mean(to: Lowerer, *args: Any, **kwargs: Any) -> list[Ref]:
    variance, mean = _var_mean(to, *args, **kwargs)
    return [composites.root(to, variance), mean]


@lowers("linalg_vector_norm", "norm")
def _norm(
    to: Lowerer, x: Ref, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Ref:
    return composites.norm(to, to.cast(x, to.expected.dtype), 2 if ord is None else ord, _dims(to, x, dim), keepdim)


@lowers("logsumexp")
def _log_sum_exp(to: Lowerer, x: Ref, dim: Dims, keepdim: bool = False) -> Ref:
    return to.reshape(composites.log_sum_exp(to, to.cast(x, to.expected.dtype), _dims(to, x, dim)), to.expected.shape)


@lowers("prod", "prims.prod")
def _prod(to: Lowerer, x: Ref, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Ref:
    dims = _dims(to, x, dim) or range(to.rank(x))
    return to.reshape(composites.product_over(to, to.cast(x, to.expected.dtype), dims), to.expected.shape)


@lowers("cumprod")
def _cumprod(to: Lowerer, x: Ref, dim: int, dtype: Any = None) -> Ref:
    return composites.cumulative_product(to, to.cast(x, to.expected.dtype), dim) if to.rank(x) else x


@lowers("sort")
def _sort(to: Lowerer, x: Ref, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Ref]:
    return composites.top_k(to, x, to.shape(x)[dim], dim, descending)


@lowers("softmax", "_softmax")
def _softmax(to: Lowerer, x: Ref, dim: int, dtype: Any = None) -> Ref:
    return to.op("softmax", to.cast(x, to.expected.dtype), axis=dim)


@lowers("_safe_softmax")
def _safe_softmax(to: Lowerer, x: Ref, dim: int, dtype: Any = None) -> Ref:
    """A row of nothing but -inf gives zeros. The softmax must not see it, or the gradient would be NaN."""
    x = to.cast(x, to.expected.dtype)
    is_empty = to.elementwise("equal", to.op("max", x, axis=dim, keepdim=True), -math.inf)
    return to.op("masked", to.op("softmax", to.op("masked", x, is_empty, keep=False), axis=dim), is_empty, keep=False)


@lowers("_euclidean_dist")
def _euclidean_distances(to: Lowerer, x: Ref, y: Ref) -> Ref:
    """Between all rows of `x` and all of `y`."""
    own, other = (to.op("sum", composites.power(to, each, 2), axis=-1, keepdim=True) for each in (x, y))
    lengths = to.op("add", own, to.reshape(other, (*to.shape(y)[:-2], 1, to.shape(y)[-2])))
    squares = to.op("subtract", lengths, to.scale(to.op("matmul", x, y, trans_y=True), 2))
    return composites.root(to, to.op("relu", squares))


@lowers("log_softmax", "_log_softmax")
def _log_softmax(to: Lowerer, x: Ref, dim: int, dtype: Any = None) -> Ref:
    return composites.log_softmax(to, to.cast(x, to.expected.dtype), dim)
