"""How ONNX's products, norms, windows and attention lower to our ops."""

import functools
import math
from collections.abc import Sequence

from shardsat.frontends import composites
from shardsat.frontends.lowering import Ref, need
from shardsat.frontends.onnx_model.operator import Lowering, Operator


def _gemm(at: Operator) -> Ref:
    to, bias = at.to, at.optional(2)
    x = to.transpose(at.x, (1, 0)) if at.attrs.get("transA") else at.x
    bias = bias and to.scale(bias, at.attrs.get("beta", 1))
    return composites.product(
        to, to.scale(x, at.attrs.get("alpha", 1)), at.tensor(1), bias, bool(at.attrs.get("transB"))
    )


def _layer_norm(ours: str, at: Operator) -> Ref:
    to, axis = at.to, at.attrs.get("axis", -1) % len(at.shape)
    need(ours == "layer_norm" or axis == len(at.shape) - 1)
    weights = [
        to.reshape(to.expand(each, at.shape[axis:]), [math.prod(at.shape[axis:])]) for each in at.operands[1:] if each
    ]
    begin = {"begin_norm_axis": axis} if ours == "layer_norm" else {}
    return to.op(ours, at.x, *weights, epsilon=at.attrs.get("epsilon", 1e-5), **begin)


def _batch_norm(at: Operator) -> list[Ref]:
    running = [at.tensor(3), at.tensor(4)]
    trains, kept = at.attrs.get("training_mode"), at.attrs.get("momentum", 0.9)
    y, *used = composites.batch_norm(
        at.to, at.x, at.tensor(1), at.tensor(2), at.attrs.get("epsilon", 1e-5), () if trains else running
    )
    return [y, *(composites.moving_average(at.to, *pair, kept) for pair in zip(running, used, strict=True) if trains)]


def _unit_length(at: Operator) -> Ref:
    length = composites.norm(at.to, at.x, at.attrs.get("p", 2), [at.attrs.get("axis", -1)], keepdim=True)
    return at.to.op("divide", at.x, at.to.elementwise("where", at.to.elementwise("equal", length, 0), 1, length))


def _local_response(at: Operator) -> Ref:
    to, size = at.to, at.attrs["size"]
    squares = composites.padded_along(to, composites.power(to, at.x, 2), 1, ((size - 1) // 2, size // 2))
    mean = to.op("mean", composites.windows(to, squares, 1, at.shape[1], size, 1), axis=2)
    damping = to.scale(mean, at.attrs.get("alpha", 1e-4), at.attrs.get("bias", 1.0))
    return to.op("multiply", at.x, composites.power(to, damping, -at.attrs.get("beta", 0.75)))


def _windows(at: Operator, window: Sequence[int]) -> tuple[list[int], list[tuple[int, int]], list[int]]:
    """Strides, pads and dilations. The pads after the image are those that the result's size calls for."""
    count, mode = len(window), at.word("auto_pad", "NOTSET")
    strides, dilations = at.attrs.get("strides", [1] * count), at.attrs.get("dilations", [1] * count)
    given, pads = at.attrs.get("pads", [0] * 2 * count), []
    for dim, (size, out) in enumerate(zip(at.to.shape(at.x)[2:], at.shape[2:], strict=True)):
        total = max(0, (out - 1) * strides[dim] + (window[dim] - 1) * dilations[dim] + 1 - size)
        before = (total + (mode == "SAME_LOWER")) // 2 if mode.startswith("SAME") else given[dim]
        pads.append((before, max(given[count + dim], total - before)))
    return strides, pads, dilations


def _with_bias(at: Operator, result: Ref) -> Ref:
    return at.to.op("add", result, composites.per_channel(at.to, bias, result)) if (bias := at.optional(2)) else result


def _convolution(at: Operator) -> Ref:
    strides, pads, dilations = _windows(at, at.to.shape(at.tensor(1))[2:])
    groups = at.attrs.get("group", 1)
    return _with_bias(at, composites.convolution(at.to, at.x, at.tensor(1), strides, pads, dilations, groups))


def _transposed_convolution(at: Operator) -> Ref:
    """With no padding at first. The margins are then cut off."""
    to, window, mode = at.to, at.to.shape(at.tensor(1))[2:], at.word("auto_pad", "NOTSET")
    count = len(window)
    strides, dilations = at.attrs.get("strides", [1] * count), at.attrs.get("dilations", [1] * count)
    given, extra = at.attrs.get("pads", [0] * 2 * count), at.attrs.get("output_padding", [0] * count)
    is_sized = mode.startswith("SAME") or "output_shape" in at.attrs
    whole, margins = [], [(0, 0), (0, 0)]
    for dim, (size, out) in enumerate(zip(to.shape(at.x)[2:], at.shape[2:], strict=True)):
        whole.append((size - 1) * strides[dim] + (window[dim] - 1) * dilations[dim] + 1)
        total = max(0, whole[dim] + extra[dim] - out)
        before = (total + (mode != "SAME_UPPER")) // 2 if is_sized else given[dim]
        margins.append((-before, out - whole[dim] + before))
    groups = at.attrs.get("group", 1)
    result = composites.transposed_convolution(to, at.x, at.tensor(1), whole, strides, [0] * count, dilations, groups)
    return _with_bias(at, composites.pad(to, result, margins))


def _pool(mean: bool, at: Operator) -> Ref:
    to, window, counts_padding = at.to, at.attrs["kernel_shape"], bool(at.attrs.get("count_include_pad"))
    strides, pads, dilations = _windows(at, window)
    x, given = at.x, at.attrs.get("pads", [0] * 2 * len(window))
    if counts_padding and at.attrs.get("ceil_mode"):  # The padding counts, and what overhangs it does not.
        need(set(dilations) == {1})  # With dilations, the standard's own cases count otherwise.
        x = composites.pad(to, x, [(0, 0), (0, 0), *zip(given[: len(window)], given[len(window) :], strict=True)])
        pads, counts_padding = [(0, after - given[len(window) + dim]) for dim, (_, after) in enumerate(pads)], False
    return composites.pooling(to, x, mean, window, strides, pads, counts_padding, dilations)


def _norm_pool(at: Operator) -> Ref:
    to, window, order = at.to, at.attrs["kernel_shape"], at.attrs.get("p", 2)
    strides, pads, dilations = _windows(at, window)
    mean = composites.pooling(
        to, composites.power(to, to.op("abs", at.x), order), True, window, strides, pads, True, dilations
    )
    return composites.root(to, to.scale(mean, math.prod(window)), order)


def _attention(at: Operator) -> Ref:
    """In its plain form. The standard's own definition covers caches, and windows that reach ahead."""
    to, swap = at.to, (0, 2, 1, 3)
    need(not any(at.operands[4:]) and len(at.results) == 1)
    causal, behind = bool(at.attrs.get("is_causal")), at.attrs.get("left_window_size", -1)
    need(causal or behind < 0)
    operands = [at.tensor(position) for position in range(3)]
    if to.rank(at.x) == 4:
        operands = [to.transpose(each, swap) for each in operands]
    else:
        heads = (at.attrs["q_num_heads"], at.attrs["kv_num_heads"], at.attrs["kv_num_heads"])
        operands = [
            to.op("reshape", each, shape=(0, 0, count, -1)) for each, count in zip(operands, heads, strict=True)
        ]
    mask = [to.unexpanded(each) for each in at.operands[3:4] if each]
    need(all(to.shape(each)[-1] in (1, to.shape(operands[1])[1]) for each in mask))
    scores = {"scale": at.attrs.get("scale"), "soft_cap": at.attrs.get("softcap") or None}
    output = to.op("flash_attention", *operands, *mask, causal=causal, window=behind + 1 or None, **scores)
    return to.transpose(output, swap) if to.rank(at.x) == 4 else to.reshape(output, at.shape)


LAYERS: dict[str, Lowering] = {
    "MatMul": lambda at: composites.product(at.to, at.x, at.tensor(1)),
    "Gemm": _gemm,
    "Einsum": lambda at: at.to.op("einsum", *filter(None, at.operands), equation=at.word("equation", "")),
    "LayerNormalization": functools.partial(_layer_norm, "layer_norm"),
    "RMSNormalization": functools.partial(_layer_norm, "rms_norm"),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda at: composites.group_norm(
        at.to, at.x, at.shape[1], at.attrs.get("epsilon", 1e-5), at.tensor(1), at.tensor(2)
    ),
    "LpNormalization": _unit_length,
    "LRN": _local_response,
    "Attention": _attention,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": functools.partial(_pool, False),
    "AveragePool": functools.partial(_pool, True),
    "LpPool": _norm_pool,
    "GlobalAveragePool": lambda at: at.to.op("mean", at.x, axis=tuple(range(2, len(at.shape))), keepdim=True),
    "GlobalMaxPool": lambda at: at.to.op("max", at.x, axis=tuple(range(2, len(at.shape))), keepdim=True),
    "GlobalLpPool": lambda at: composites.norm(at.to, at.x, at.attrs.get("p", 2), range(2, len(at.shape)), True),
}
