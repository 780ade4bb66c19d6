"""2-D convolution in NCHW. Image dims are whole: splitting them would need a halo exchange inside the op."""

from shardsat.errors import InputError, whole_number
from shardsat.graph.ops.definition import Backward, Ints, Outcome, backward_op, op
from shardsat.rules.notation import bind
from shardsat.tensor import TensorType, promote

IMAGE = "batch channel height width"
FILTER = "feature channel filter_height filter_width"
OUTPUT = "batch feature out_height out_width"


def pair(value: int | Ints, attr: str, least: int) -> tuple[int, int]:
    """One number for both image dims, or one each."""
    values = (value,) if isinstance(value, int) else value
    if len(values) not in (1, 2):
        raise InputError(f"{attr} has {len(values)} entries. Give two: one for height and one for width.")
    return whole_number(values[0], attr, least), whole_number(values[-1], attr, least)


def _convolution(x: TensorType, y: TensorType, operands: str, result: str, extent: Ints) -> Outcome:
    spatial = [name for term in (IMAGE, FILTER, OUTPUT) for name in term.split()[2:]]
    sizes = dict(zip(result.split()[2:], pair(extent, "size", 1), strict=True))
    rule = bind(f"{operands} -> {result}", [x.shape, y.shape], sizes=sizes, whole=spatial, linear=[[0], [1]])
    factors = dict(rule.factors)
    return Outcome(rule, promote(x, y), flops=2 * rule.volume // (factors.get("height", 1) * factors.get("width", 1)))


@op("conv2d")
def conv2d(image: TensorType, weights: TensorType, *, strides: int | Ints = 1, paddings: int | Ints = 0) -> Outcome:
    if (image.rank, weights.rank) != (4, 4):
        raise InputError(
            f"its operands have ranks {image.rank} and {weights.rank}. Give both rank 4, as NCHW and OIHW."
        )
    extent = []
    for size, window, stride, padding in zip(
        image.shape[2:], weights.shape[2:], pair(strides, "strides", 1), pair(paddings, "paddings", 0), strict=True
    ):
        if size + 2 * padding < window:
            raise InputError(f"a filter of {window} does not fit a padded image of {size + 2 * padding}. Pad more.")
        extent.append((size + 2 * padding - window) // stride + 1)
    return _convolution(image, weights, f"{IMAGE}, {FILTER}", OUTPUT, tuple(extent))


@conv2d.differentiated_by
def _gradient(at: Backward) -> str:
    name = "conv2d_filter_grad" if at.position else "conv2d_image_grad"
    return at.emit(name, at.grad, at.node.inputs[1 - at.position], size=at.operand.shape[2:], **at.node.attrs)


@backward_op("conv2d_image_grad")
def image_grad(
    grad: TensorType, weights: TensorType, *, size: Ints, strides: int | Ints, paddings: int | Ints
) -> Outcome:
    return _convolution(grad, weights, f"{OUTPUT}, {FILTER}", IMAGE, size)


@backward_op("conv2d_filter_grad")
def filter_grad(
    grad: TensorType, image: TensorType, *, size: Ints, strides: int | Ints, paddings: int | Ints
) -> Outcome:
    return _convolution(grad, image, f"{OUTPUT}, {IMAGE}", FILTER, size)
