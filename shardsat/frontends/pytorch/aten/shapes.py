"""Views, and the ops that cut, join and pad."""

from collections.abc import Sequence
from typing import Any

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Ref, need
from shardsat.frontends.pytorch.aten.registry import lowers


@lowers("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
@lowers("prims.reshape", "prims.squeeze", "prims.split_dim", "prims.collapse_view", "view_copy")
def _reshape(to: Lowerer, x: Ref, *_: Any) -> Ref:
    need(to.dtype(x) == to.expected.dtype)  # A view as another dtype reads the bits anew.
    return to.reshape(x, to.expected.shape)


@lowers("expand", "expand_as", "broadcast_to")
def _expand(to: Lowerer, x: Ref, *_: Any, **__: Any) -> Ref:
    return to.expand(x, to.expected.shape)


lowers("prims.broadcast_in_dim")(lambda to, x, shape, dims: composites.broadcast_in_dims(to, x, shape, dims))
lowers("repeat")(lambda to, x, repeats: to.op("tile", x, repeat_times=tuple(repeats)))
lowers("permute", "prims.transpose")(lambda to, x, dims: to.transpose(x, dims))
lowers("flip", "prims.rev")(lambda to, x, dims: composites.flip(to, x, dims))
lowers("triu")(lambda to, x, diagonal=0: composites.triangle(to, x, diagonal, upper=True))
lowers("tril")(lambda to, x, diagonal=0: composites.triangle(to, x, diagonal, upper=False))
lowers("stack")(lambda to, tensors, dim=0: to.op("stack", *tensors, axis=dim))


@lowers("transpose", "t")
def _transpose(to: Lowerer, x: Ref, dim0: int = 0, dim1: int = -1) -> Ref:
    perm = list(range(to.rank(x)))
    if perm:
        perm[dim0], perm[dim1] = perm[dim1], perm[dim0]
    return to.transpose(x, perm)


@lowers("slice")
def _slice(to: Lowerer, x: Ref, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Ref:
    return composites.take_range(to, x, dim, range(to.shape(x)[dim])[start:end:step])


@lowers("select")
def _select(to: Lowerer, x: Ref, dim: int, index: int) -> Ref:
    index %= to.shape(x)[dim]
    return to.op("slice", x, axes=[dim], starts=[index], ends=[index + 1], decrease_axis=[dim])


@lowers("slice_scatter")
def _slice_scatter(
    to: Lowerer, x: Ref, src: Ref | None, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Ref:
    return composites.put_range(to, x, src, dim, range(to.shape(x)[dim])[start:end:step]) if src else x


@lowers("split", "split_with_sizes", "unsafe_split")
def _split(to: Lowerer, x: Ref, size: int | Sequence[int], dim: int = 0) -> list[Ref | None]:
    length = to.shape(x)[dim]
    sections = [min(size, length - start) for start in range(0, length, size)] if isinstance(size, int) else size
    pieces = iter(to.multi_op("split", x, sections=tuple(filter(None, sections)), axis=dim))
    return [next(pieces) if section else None for section in sections]


@lowers("chunk")
def _chunk(to: Lowerer, x: Ref, chunks: int, dim: int = 0) -> Any:
    return _split(to, x, -(-to.shape(x)[dim] // chunks), dim)


@lowers("unbind")
def _unbind(to: Lowerer, x: Ref, dim: int = 0) -> list[Ref]:
    return [to.reshape(piece, to.expected.shape) for piece in _split(to, x, 1, dim)]


@lowers("cat", "concat", "concatenate", "prims.cat")
def _cat(to: Lowerer, tensors: Sequence[Ref | None], dim: int = 0) -> Ref:
    pieces = list(filter(None, tensors))
    return to.op("concat", *pieces, axis=dim) if len(pieces) > 1 else pieces[0]


@lowers("pad")
def _pad(to: Lowerer, x: Ref, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Ref:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    need(mode != "circular" or min(pad) >= 0)
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return composites.pad(to, x, [(0, 0)] * (to.rank(x) - len(pairs)) + pairs, value or 0, mode)


lowers("constant_pad_nd")(lambda to, x, pad, value=0: _pad(to, x, pad, value=value))


@lowers("roll")
def _roll(to: Lowerer, x: Ref, shifts: Sequence[int], dims: Sequence[int] = ()) -> Ref:
    need(dims)
    for shift, dim in zip(shifts, dims, strict=True):
        if moved := shift % to.shape(x)[dim]:
            x = to.op("concat", *to.multi_op("split", x, sections=(-1, moved), axis=dim)[::-1], axis=dim)
    return x


@lowers("unfold")
def _unfold(to: Lowerer, x: Ref, dimension: int, size: int, step: int) -> Ref:
    dim = dimension % to.rank(x)
    windows = composites.windows(to, x, dim, to.expected.shape[dim], size, step)
    return to.transpose(windows, [*(other for other in range(to.rank(windows)) if other != dim + 1), dim + 1])
