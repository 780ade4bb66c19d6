"""2-D convolution and pooling in NCHW. Image dims are whole: to split them an op would have to exchange halos."""

from collections.abc import Sequence

from shardsat.base.errors import InputError, whole_number
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Backward, Ints, Outcome, Trait, backward_op, op
from shardsat.sharding.tensor import TensorType, floating, promote

IMAGE = "batch (group channel) height width"
FILTER = "(group feature) channel filter_height filter_width"
OUTPUT = "batch (group feature) out_height out_width"
_SPATIAL = [name for term in (IMAGE, FILTER, OUTPUT) for name in term.split()[-2:]]

Pair = int | Ints


def pair(value: Pair, attr: str, least: int) -> tuple[int, int]:
    """One number for both image dims, or one each."""
    values = (value,) if isinstance(value, int) else value
    if len(values) not in (1, 2):
        raise InputError(f"{attr} has {len(values)} entries. Give two: one for height and one for width.")
    return whole_number(values[0], attr, least), whole_number(values[-1], attr, least)


def _extent(image: Sequence[int], window: Sequence[int], strides: Pair, paddings: Pair, dilations: Pair = 1) -> Ints:
    extent = []
    steps = pair(strides, "strides", 1), pair(paddings, "paddings", 0), pair(dilations, "dilations", 1)
    for size, cells, stride, padding, dilation in zip(image, window, *steps, strict=True):
        reach = (cells - 1) * dilation + 1
        if size + 2 * padding < reach:
            raise InputError(f"a window of {reach} does not fit a padded image of {size + 2 * padding}. Pad more.")
        extent.append((size + 2 * padding - reach) // stride + 1)
    return tuple(extent)


def _check_ranks(*operands: TensorType) -> None:
    if any(operand.rank != 4 for operand in operands):
        ranks = " and ".join(str(operand.rank) for operand in operands)
        raise InputError(f"its operands have rank {ranks}. Give them rank 4: images as NCHW, and filters as OIHW.")


def _check_extent(grad: TensorType, extent: Ints) -> None:
    if grad.shape[2:] != extent:
        raise InputError(
            f"operand 0 is {list(grad.shape[2:])} in size, and the window gives {list(extent)}. Resize it."
        )


def _convolution(operands: dict[str, TensorType], result: str, extent: Ints, groups: int) -> Outcome:
    sizes = {"group": whole_number(groups, "groups"), **dict(zip(result.split()[-2:], extent, strict=True))}
    for term, factor, dim in ((IMAGE, "channel", 1), (FILTER, "feature", 0), (OUTPUT, "feature", 1)):
        if term in operands:
            sizes[factor], left = divmod(operands[term].shape[dim], groups)
            if left:
                raise InputError(
                    f"{operands[term].shape[dim]} {factor}s do not divide into {groups} groups. Make them."
                )
    shapes = [operand.shape for operand in operands.values()]
    rule = bind(f"{', '.join(operands)} -> {result}", shapes, sizes=sizes, whole=_SPATIAL, linear=[[0], [1]])
    factors = dict(rule.factors)
    flops = 2 * rule.volume // (factors.get("height", 1) * factors.get("width", 1))
    return Outcome(rule, promote(*operands.values()), flops)


@op("conv2d", Trait.PRODUCT | Trait.CONVOLVES)
def conv2d(
    image: TensorType,
    weights: TensorType,
    *,
    strides: Pair = 1,
    paddings: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
) -> Outcome:
    _check_ranks(image, weights)
    extent = _extent(image.shape[2:], weights.shape[2:], strides, paddings, dilations)
    return _convolution({IMAGE: image, FILTER: weights}, OUTPUT, extent, groups)


@conv2d.differentiated_by
def _of_conv2d(at: Backward) -> str:
    name = "conv2d_filter_grad" if at.position else "conv2d_image_grad"
    return at.emit(name, at.grad, at.node.inputs[1 - at.position], size=at.operand.shape[2:], **at.node.attrs)


@op("conv2d_image_grad", Trait.CONVOLVES)
def image_grad(
    grad: TensorType,
    weights: TensorType,
    *,
    size: Ints,
    strides: Pair = 1,
    paddings: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
) -> Outcome:
    """Also the transposed convolution, to an image of this height and width."""
    _check_ranks(grad, weights)
    size = pair(size, "size", 1)
    _check_extent(grad, _extent(size, weights.shape[2:], strides, paddings, dilations))
    return _convolution({OUTPUT: grad, FILTER: weights}, IMAGE, size, groups)


@image_grad.differentiated_by
def _of_image_grad(at: Backward) -> str:
    window = {key: value for key, value in at.node.attrs.items() if key != "size"}
    if at.position:
        return at.emit("conv2d_filter_grad", at.node.inputs[0], at.grad, size=at.operand.shape[2:], **window)
    return at.emit("conv2d", at.grad, at.node.inputs[1], **window)


@backward_op("conv2d_filter_grad", Trait.CONVOLVES)
def filter_grad(
    grad: TensorType, image: TensorType, *, size: Ints, strides: Pair, paddings: Pair, dilations: Pair, groups: int
) -> Outcome:
    _check_ranks(grad, image)
    _check_extent(grad, _extent(image.shape[2:], pair(size, "size", 1), strides, paddings, dilations))
    return _convolution({OUTPUT: grad, IMAGE: image}, FILTER, pair(size, "size", 1), groups)


_PLANES, _POOLED = "batch channel height width", "batch channel out_height out_width"


def _pooling(name: str, linear: bool) -> None:
    @op(name)
    def definition(image: TensorType, *, window: Pair, strides: Pair = 1, paddings: Pair = 0) -> Outcome:
        """Padding counts as zeros in a mean, and not at all in a maximum."""
        _check_ranks(image)
        cells = pair(window, "window", 1)
        sizes = dict(zip(_POOLED.split()[2:], _extent(image.shape[2:], cells, strides, paddings), strict=True))
        rule = bind(f"{_PLANES} -> {_POOLED}", [image.shape], sizes=sizes, whole=_SPATIAL, linear=[[0]] * linear)
        return Outcome(rule, floating(image.dtype), flops=image.elements)

    definition.gradient = lambda at: at.emit("pool2d_grad", at.grad, at.node.inputs[0], mean=linear, **at.node.attrs)


_pooling("max_pool2d", linear=False)
_pooling("avg_pool2d", linear=True)


@backward_op("pool2d_grad")
def pool_grad(
    grad: TensorType, image: TensorType, *, mean: bool, window: Pair, strides: Pair, paddings: Pair
) -> Outcome:
    _check_ranks(grad, image)
    _check_extent(grad, _extent(image.shape[2:], pair(window, "window", 1), strides, paddings))
    rule = bind(f"{_POOLED}, {_PLANES} -> {_PLANES}", [grad.shape, image.shape], whole=_SPATIAL, linear=[[0]])
    return Outcome(rule, grad.dtype, flops=2 * image.elements)
