"""The legal mappings of one op."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, located, one_of
from shardsat.encodings.strategies import legal_layouts
from shardsat.graph.builder import make_node
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import REDUCTIONS, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType


class OpStrategy(NamedTuple):
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in self)


def strategies(
    op: str,
    shapes: Sequence[Sequence[int]],
    mesh: Mesh | str | Mapping[str, int] | Sequence[int],
    *,
    attrs: Mapping[str, Any] | None = None,
    dtypes: Sequence[str] | None = None,
    co_shard: bool = False,
    partial: Sequence[str] = (),
    **more_attrs: Any,
) -> list[OpStrategy]:
    """Every way to run an op with no communication, as CP-SAT enumerates them from its constraints.

    Attributes go in `attrs` or as keywords. `partial` names the reductions by which operands may be partial.

    >>> len(strategies("matmul", [[8, 4], [4, 6]], "tp=2"))
    4
    """
    rule = lone_node(op, shapes, dtypes or [None] * len(shapes), {**(attrs or {}), **more_attrs}).signature.rule
    arriving = (tuple(one_of(word, REDUCTIONS, "reduction") for word in partial),) * len(shapes)
    found = legal_layouts(rule, Mesh(mesh), co_shard, arriving, Deadline())
    return [OpStrategy(each[: len(shapes)], each[len(shapes) :]) for each in found]


def lone_node(op: str, shapes: Sequence[Sequence[int]], dtypes: Sequence[str | None], attrs: Mapping[str, Any]) -> Node:
    """An op outside any graph. An operand with no dtype is f32, or i64 if it holds indices."""
    if len(dtypes) != len(shapes):
        raise InputError(f"there are {len(dtypes)} dtypes for {len(shapes)} shapes. Give one for each.")
    indices = OPS[op].index_operands if op in OPS and not attrs.get("soft_label") else set()
    types = {}
    for index, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
        with located(f"operand {index}"):
            types[f"operand {index}"] = TensorType.checked(shape, dtype or ("i64" if index in indices else "f32"))
    return make_node(types, op, list(types), attrs)
