"""One question for `infer`: an op, a direction, and the layouts that its tensors have."""

from typing import Any, Literal, NamedTuple, cast, get_args

import msgspec

from shardsat.base.errors import InputError, located, one_of
from shardsat.base.files import convert
from shardsat.greedy.paddle.forms import from_dims_mapping, from_placements
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.tasks.strategies import lone_node

Direction = Literal["forward", "reverse", "grad"]


class _TensorRecord(msgspec.Struct, forbid_unknown_fields=True):
    shape: list[int]
    dims_mapping: list[int | list[int]] | None = None
    partial: list[int] = []
    reduce: str = "sum"
    placements: list[str] | None = None
    dtype: str | None = None


class _CaseRecord(msgspec.Struct):
    """Other keys, such as a recorded answer, are left alone."""

    op: str
    mesh: list[int]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]] = []
    direction: str = "forward"
    attrs: dict[str, Any] = {}


class Case(NamedTuple):
    node: Node
    direction: Direction
    mesh: Mesh
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    """None forward, the results as wanted in reverse, and the first result's gradient for a gradient."""
    uses_placements: bool


def read_case(data: object) -> Case:
    record = convert(data, _CaseRecord)
    mesh, direction = Mesh(record.mesh), cast(Direction, one_of(record.direction, get_args(Direction), "direction"))
    inputs, operands = _read_tensors(record.inputs, "input", mesh)
    outputs, results = _read_tensors(record.outputs, "output", mesh)
    node = lone_node(record.op, [each.shape for each in inputs], [each.dtype for each in inputs], record.attrs)
    needed = node.signature.results[: {"forward": 0, "grad": 1}.get(direction)]
    if [each.shape for each in outputs] != [list(tensor.shape) for tensor in needed]:
        raise InputError(
            f"the outputs have shapes {[each.shape for each in outputs]}. For this {node.op} in the direction "
            f"{direction!r}, give {[list(tensor.shape) for tensor in needed]}."
        )
    return Case(node, direction, mesh, operands, results, any(each.placements for each in inputs + outputs))


def _read_tensors(given: list[dict[str, Any]], side: str, mesh: Mesh) -> tuple[list[_TensorRecord], tuple[Layout, ...]]:
    records, layouts = [], []
    for index, data in enumerate(given):
        with located(f"{side} {index}"):
            records.append(convert(data, _TensorRecord))
            layouts.append(_layout(records[-1], mesh))
    return records, tuple(layouts)


def _layout(tensor: _TensorRecord, mesh: Mesh) -> Layout:
    rank = len(tensor.shape)
    if tensor.placements is not None:
        if tensor.dims_mapping is not None or tensor.partial:
            raise InputError("it has placements, and a dims_mapping or partial dims too. Give one form or the other.")
        return from_placements(tensor.placements, mesh, rank)
    mapping = [-1] * rank if tensor.dims_mapping is None else tensor.dims_mapping
    if len(mapping) != rank:
        raise InputError(f"its dims_mapping has {len(mapping)} entries and its shape {rank}. Give one for each dim.")
    return from_dims_mapping(mapping, mesh, tensor.partial, tensor.reduce)
