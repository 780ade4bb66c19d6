"""Products, norms, attention, convolution, pooling and losses."""

import math
from collections.abc import Sequence
from typing import Any

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Ref, need
from shardsat.frontends.pytorch.aten.registry import Updated, lowers

Ints = Sequence[int]
_SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)

lowers("linear")(lambda to, x, weight, bias=None: composites.product(to, x, weight, bias, trans_y=True))
lowers("mm", "bmm", "matmul", "mv", "dot")(lambda to, x, weight: composites.product(to, x, weight))
lowers("addmm")(lambda to, bias, x, weight: composites.product(to, x, weight, bias))
lowers("einsum")(lambda to, equation, operands, path=None: to.op("einsum", *operands, equation=equation))


@lowers("layer_norm", "native_layer_norm")
def _layer_norm(
    to: Lowerer, x: Ref, shape: Ints, weight: Ref | None = None, bias: Ref | None = None, eps: float = 1e-5, *_: Any
) -> Ref:
    weights = [to.reshape(each, [math.prod(shape)]) for each in (weight, bias) if weight and each]
    normed = to.op("layer_norm", x, *weights, begin_norm_axis=-len(shape), epsilon=eps)
    return to.op("add", normed, bias) if bias and not weight else normed


@lowers("rms_norm")
def _rms_norm(to: Lowerer, x: Ref, shape: Ints, weight: Ref | None = None, eps: float | None = None) -> Ref:
    need(len(shape) == 1 and eps is not None)
    return to.op("rms_norm", x, *filter(None, [weight]), epsilon=eps)


@lowers("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(
    to: Lowerer,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    running_mean: Ref | None,
    running_var: Ref | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Updated:
    """The statistics are those of the whole batch, however it is split."""
    running = [running_mean, running_var] if running_mean and running_var else []
    y, mean, variance = composites.batch_norm(to, x, weight, bias, eps, () if training else running)
    count = math.prod(to.shape(x)) // to.shape(x)[1]
    new = (mean, to.scale(variance, count / max(1, count - 1))) if training else ()
    moved = (composites.moving_average(to, *pair, 1 - momentum) for pair in zip(running, new, strict=False))
    return Updated(y, dict(enumerate(moved, 3)))


@lowers("group_norm")
def _group_norm(
    to: Lowerer, x: Ref, num_groups: int, weight: Ref | None = None, bias: Ref | None = None, eps: float = 1e-5, *_: Any
) -> Ref:
    return composites.group_norm(to, x, num_groups, eps, weight, bias)


@lowers("scaled_dot_product_attention", "shardsat.attention")
def _attention(
    to: Lowerer,
    query: Ref,
    key: Ref,
    value: Ref,
    attn_mask: Ref | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    soft_cap: float | None = None,
    sinks: Ref | None = None,
) -> Ref:
    if to.rank(query) == 3:
        query, key, value = (to.reshape(each, (1, *to.shape(each))) for each in (query, key, value))
    need(to.rank(query) == 4)
    operands = [to.transpose(each, _SWAP_HEADS_AND_SEQUENCE) for each in (query, key, value)]
    dropout = {"dropout": dropout_p, "seed": len(to.graph.nodes)} if dropout_p else {}
    mask = [to.unexpanded(attn_mask)] if attn_mask else []
    if window := to.windows.get(next(iter(mask), "")):
        mask, is_causal = [], True
    scores = {"causal": is_causal, "scale": scale, "window": window, "soft_cap": soft_cap, "has_sinks": bool(sinks)}
    output = to.op("flash_attention", *operands, *mask, *filter(None, [sinks]), **scores, **dropout)
    return to.reshape(to.transpose(output, _SWAP_HEADS_AND_SEQUENCE), to.expected.shape)


lowers("shardsat.selective_scan")(lambda to, *operands: to.op("selective_scan", *operands))


@lowers("shardsat.linear_attention")
def _linear_attention(
    to: Lowerer, query: Ref, key: Ref, value: Ref, decay: Ref, strength: Ref, delta: bool, chunk: int
) -> Ref:
    return to.op("linear_attention", query, key, value, decay, strength, delta=delta, chunk=chunk)


@lowers("shardsat.window_mask")
def _window_mask(to: Lowerer, positions: Ref, window: int) -> Ref:
    behind = to.elementwise("subtract", to.reshape(positions, (1, 1, *to.shape(positions), 1)), positions)
    mask = to.op("logical_and", to.elementwise("greater_equal", behind, 0), to.elementwise("less_than", behind, window))
    to.windows[mask] = window
    return mask


@lowers("shardsat.experts")
def _experts(to: Lowerer, x: Ref, choice: Ref, share: Ref, up: Ref, down: Ref, activation: str) -> Ref:
    x = to.unflattened(x)
    routes = [to.reshape(each, (*to.shape(x)[:-1], to.shape(each)[-1])) for each in (choice, share)]
    return to.reshape(to.op("experts", x, *routes, up, down, activation=activation), to.expected.shape)


@lowers("shardsat.dispatch")
def _dispatch(to: Lowerer, x: Ref, choice: Ref, queues: Ints) -> Ref:
    if to.rank(x) == 3:  # A value for each route, of the tokens that were dispatched before.
        choices = next(node.inputs[1] for node in reversed(to.graph.nodes) if node.op == "dispatch")
        return to.op("dispatch", to.reshape(x, (*to.shape(choices), to.shape(x)[2])), choices, shape=to.expected.shape)
    *leading, width = to.shape(x := to.unflattened(x))
    batch = queues[0] if leading[0] % queues[0] else leading[0]
    tokens = (batch, math.prod(leading) // batch)
    return to.op(
        "dispatch", to.reshape(x, (*tokens, 1, width)), to.reshape(choice, (*tokens, -1)), shape=to.expected.shape
    )


@lowers("shardsat.by_expert")
def _by_expert(to: Lowerer, queues: Ref, weight: Ref, transposed: bool) -> Ref:
    return to.op("einsum", queues, weight, equation=f"abesi,{'eio' if transposed else 'eoi'}->abeso")


@lowers("shardsat.collect")
def _collect(to: Lowerer, queues: Ref, choice: Ref) -> Ref:
    choices = next(node.inputs[1] for node in reversed(to.graph.nodes) if node.op == "dispatch")
    return to.reshape(to.op("collect", queues, choices), to.expected.shape)


def _per_dim(values: int | Ints, count: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


@lowers("convolution")
def _convolution(
    to: Lowerer,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Ref:
    count = to.rank(weight) - 2
    need(to.rank(x) == to.rank(weight))
    strides, dilations = _per_dim(stride, count), _per_dim(dilation, count)
    if isinstance(padding, str):
        reach = [
            step * (cells - 1) * (padding == "same")
            for step, cells in zip(dilations, to.shape(weight)[2:], strict=True)
        ]
        pads = [(total // 2, total - total // 2) for total in reach]
    else:
        pads = [(size, size) for size in _per_dim(padding, count)]
    if transposed:
        margins = [size for size, _ in pads]
        result = composites.transposed_convolution(
            to, x, weight, to.expected.shape[2:], strides, margins, dilations, groups
        )
    else:
        result = composites.convolution(to, x, weight, strides, pads, dilations, groups)
    return to.op("add", result, composites.per_channel(to, bias, result)) if bias else result


@lowers("conv1d", "conv2d", "conv3d")
def _conv(
    to: Lowerer,
    x: Ref,
    weight: Ref,
    bias: Ref | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Any:
    return _convolution(to, x, weight, bias, stride, padding, dilation, False, (), groups)


def _pool(to: Lowerer, x: Ref, mean: bool, window: Ints, stride: Ints, padding: Ints, counts_padding: bool) -> Ref:
    count = to.rank(x) - 2
    window = _per_dim(window, count)
    strides = _per_dim(stride or window, count)
    need(len(window) == count)
    # With ceil_mode, the last window may reach past the padding.
    sizes = zip(to.shape(x)[2:], to.expected.shape[2:], window, strides, _per_dim(padding, count), strict=True)
    pads = [(pad, max(pad, (out - 1) * step + cells - size - pad)) for size, out, cells, step, pad in sizes]
    overhangs = any(before != after for before, after in pads)
    need(not (mean and overhangs and counts_padding and any(padding)))
    return composites.pooling(to, x, mean, window, strides, pads, counts_padding and not overhangs)


@lowers("max_pool1d", "max_pool2d", "max_pool2d_with_indices")
def _max_pool(
    to: Lowerer,
    x: Ref,
    window: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Ref:
    need(set(dilation) == {1} and to.shape(x)[:2] == to.expected.shape[:2])
    return _pool(to, x, False, window, stride, padding, counts_padding=True)


@lowers("avg_pool1d", "avg_pool2d")
def _avg_pool(
    to: Lowerer,
    x: Ref,
    window: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Ref:
    need(to.shape(x)[:2] == to.expected.shape[:2])
    return _pool(to, x, True, window, stride, padding, count_include_pad)


@lowers("adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _adaptive_avg_pool(to: Lowerer, x: Ref, output_size: Ints) -> Ref:
    need(set(output_size) == {1})
    return to.op("mean", x, axis=tuple(range(-len(output_size), 0)), keepdim=True)


@lowers("binary_cross_entropy")
def _binary_cross_entropy(to: Lowerer, x: Ref, target: Ref, weight: Ref | None = None, reduction: int = 1) -> Ref:
    """Torch bounds the logarithms and, apart from them, the slope. So both are finite at 0 and at 1."""
    x, target = (to.cast(each, "f64" if to.expected.dtype == "f64" else "f32") for each in (x, target))
    fixed = to.op("stop_gradient", x)
    logs = to.op("log", fixed), to.op("log1p", to.scale(fixed, -1))
    hit, miss = (composites.clip(to, each, -100, None) for each in logs)
    losses = to.op("subtract", to.op("multiply", to.scale(target, 1, -1), miss), to.op("multiply", target, hit))
    variance = composites.clip(to, to.op("multiply", fixed, to.scale(fixed, -1, 1)), 1e-12, None)
    losses = to.op("with_slope", losses, x, to.op("divide", to.op("subtract", fixed, target), variance))
    losses = to.op("multiply", losses, weight) if weight else losses
    return to.op("mean" if reduction == 1 else "sum", losses) if reduction else losses


@lowers("cross_entropy_loss")
def _cross_entropy(
    to: Lowerer, logits: Ref, target: Ref, weight: Ref | None = None, reduction: int = 1, ignore_index: int = -100
) -> Ref:
    """`reduction` is 0 for none, 1 for the mean over the labels that count, and 2 for the sum."""
    need(not weight and to.rank(logits) > 1 and to.rank(target) == to.rank(logits) - 1)
    if to.rank(logits) == 2:
        logits = to.unflattened(logits)
        axis, shape = -1, (*to.shape(logits)[:-1], 1)
    else:
        axis, shape = 1, (to.shape(logits)[0], 1, *to.shape(logits)[2:])
    labels = to.reshape(target, shape)
    losses = to.multi_op("cross_entropy_with_softmax", logits, labels, axis=axis, ignore_index=ignore_index)[1]
    if reduction == 0:
        return to.reshape(losses, to.expected.shape)
    total = to.op("sum", losses)
    if reduction == 2:
        return total
    return to.op("divide", total, to.op("sum", to.op("not_equal", labels, to.tensor(ignore_index))))
