"""The same op at other sizes."""

import functools
from collections.abc import Sequence
from typing import Any

from shardsat.base.errors import InputError
from shardsat.graph.builder import make_node
from shardsat.rules.ops.definition import Node, Signature
from shardsat.rules.ops.routing import grouped
from shardsat.sharding.tensor import Shape, TensorType


def resized(node: Node, shapes: Sequence[Shape]) -> Node:
    """`shapes` has the operands' and then the results'. Raises InputError if the op's attributes do not allow them."""
    made = _resized(node.op, tuple(node.attrs.items()), node.signature, tuple(shapes))
    return Node(made.op, node.inputs, node.outputs, made.attrs, made.signature)


@functools.lru_cache(maxsize=4096)
def _resized(op: str, given: tuple[tuple[str, Any], ...], signature: Signature, shapes: tuple[Shape, ...]) -> Node:
    attrs, count = dict(given), len(signature.operands)
    if "shape" in attrs:
        attrs["shape"] = shapes[count]
    if attrs.get("shapes"):
        attrs["shapes"] = tuple(shapes[: attrs["results"]] if "results" in attrs else shapes[count:])
    if isinstance(attrs.get("size"), int):
        attrs["size"] = shapes[count][attrs.get("axis", 0)]
    if "queues" in attrs:
        attrs["queues"] = (*_groups(attrs["queues"], signature.operands[0].shape, shapes[0]), *attrs["queues"][2:])
    operands = zip(shapes, signature.operands, strict=False)
    types = {str(index): TensorType(shape, old.dtype) for index, (shape, old) in enumerate(operands)}
    made = make_node(types, op, list(types), attrs)
    if (found := [each.shape for each in made.signature.results]) != list(shapes[count:]):
        raise InputError(f"its attributes make the results {found}, not {list(shapes[count:])}.")
    return made


def _groups(queues: Shape, old: Shape, new: Shape) -> Shape:
    """For the experts' queues. A group that had several sequences or positions has two of them."""
    _, rows, _, columns = grouped(old, queues)
    outer, inner = max(1, new[0] // min(2, rows)), max(1, new[1] // min(2, columns))
    return (outer * inner, 1) if queues[0] > old[0] else (outer, inner if queues[1] > 1 else 1)
