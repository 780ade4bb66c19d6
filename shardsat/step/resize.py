"""The same op at other sizes."""

from collections.abc import Sequence

from shardsat.base.errors import InputError
from shardsat.graph.builder import make_node
from shardsat.rules.ops.definition import Node
from shardsat.sharding.tensor import Shape, TensorType


def resized(node: Node, shapes: Sequence[Shape]) -> Node:
    """`shapes` has the operands' and then the results'. Raises InputError if the op's attributes do not allow them."""
    attrs, count = dict(node.attrs), len(node.inputs)
    if "shape" in attrs:
        attrs["shape"] = shapes[count]
    if attrs.get("shapes"):
        attrs["shapes"] = tuple(shapes[: attrs["results"]] if "results" in attrs else shapes[count:])
    if isinstance(attrs.get("size"), int):
        attrs["size"] = shapes[count][attrs.get("axis", 0)]
    operands = zip(shapes, node.signature.operands, strict=False)
    types = {str(index): TensorType(shape, old.dtype) for index, (shape, old) in enumerate(operands)}
    made = make_node(types, node.op, list(types), attrs, node.outputs)
    if (found := [each.shape for each in made.signature.results]) != list(shapes[count:]):
        raise InputError(f"its attributes make the results {found}, not {list(shapes[count:])}.")
    return made._replace(inputs=node.inputs)
