"""The graph file."""

import graphlib
import heapq
import math
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from shardsat.base.errors import InputError, located, suggest
from shardsat.base.files import Record, check_format, convert
from shardsat.graph.builder import GraphBuilder, check_op_count
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Node
from shardsat.rules.written import rule_for

FORMAT = "shardsat.graph/1"


class _Source(msgspec.Struct, forbid_unknown_fields=True):
    shape: list[Any]
    dtype: str = "bf16"
    requires_grad: bool | None = None


class _Op(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    outputs: list[str]
    inputs: list[str] = []
    attrs: dict[str, Any] = {}


class _File(msgspec.Struct, forbid_unknown_fields=True):
    outputs: list[str]
    ops: list[Any] = []
    inputs: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    rules: dict[str, str] = {}
    returns: Any = None
    writes: dict[str, str] = {}
    names_number_layers: bool = True
    name: str = "graph"
    format: str = FORMAT


def graph_to_json(graph: GraphBuilder) -> dict[str, Any]:
    def sources(names: list[str]) -> dict[str, Any]:
        return {
            name: {
                "shape": list(graph.types[name].shape),
                "dtype": graph.types[name].dtype,
                "requires_grad": name in graph.requires_grad,
            }
            for name in names
        }

    return {
        "format": FORMAT,
        "name": graph.name,
        "inputs": sources(graph.inputs),
        "parameters": sources(graph.parameters),
        "ops": [
            {"op": op, "inputs": list(inputs), "outputs": list(outputs), "attrs": attrs_to_json(attrs)}
            for op, inputs, outputs, attrs, _ in graph.nodes
        ],
        "outputs": list(graph.outputs),
        **({} if graph.returns is None else {"returns": graph.returns}),
        **({"writes": dict(graph.writes)} if graph.writes else {}),
        **({} if graph.names_number_layers else {"names_number_layers": False}),
    }


def attrs_to_json(attrs: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return {key: plain(value) for key, value in attrs.items()}


def fill_from_json(graph: GraphBuilder, data: object, rules: Mapping[str, str]) -> None:
    """Into an empty graph. `rules` wins over the file's own."""
    check_format(data, FORMAT)
    file = convert(data, _File)
    check_op_count(len(file.ops))
    graph.name, graph.names_number_layers = file.name, file.names_number_layers
    for name, entry in file.inputs.items():
        source = _read(entry, _Source, f"input {name!r}")
        graph.input(name, source.shape, source.dtype, bool(source.requires_grad))
    for name, entry in file.parameters.items():
        source = _read(entry, _Source, f"parameter {name!r}")
        graph.parameter(name, source.shape, source.dtype, source.requires_grad)
    ops = [_read(entry, _Op, f"op {index}") for index, entry in enumerate(file.ops)]
    spelled = _speller([*graph.types, *(name for entry in ops for name in entry.outputs)])
    for entry in ops:
        entry.inputs = list(map(spelled, entry.inputs))
    checked: dict[object, Node] = {}
    for index in _in_order(ops):
        entry = ops[index]
        kind = entry.op, repr(entry.attrs), len(entry.outputs), *map(graph.types.get, entry.inputs)
        if kind in checked:
            with located(f"op {index}, which makes {entry.outputs[0]!r}"):
                graph.repeat_op(checked[kind], entry.inputs, entry.outputs)
            continue
        node = _add_op(graph, entry, f"op {index}", rules, file.rules)
        if len(entry.outputs) == len(node.outputs) and _is_json(entry.attrs):
            checked[kind] = node
    graph.output(*map(spelled, file.outputs))
    _check_returns(file.returns, graph.outputs)
    for name, value in file.writes.items():
        if name not in graph.inputs or value not in graph.outputs or graph.types[name] != graph.types[value]:
            raise InputError(f"'writes' maps {name!r} to {value!r}. Map an input to an output of the same type.")
    graph.returns, graph.writes = file.returns, file.writes


def _add_op(graph: GraphBuilder, entry: _Op, place: str, rules: Mapping[str, str], own: Mapping[str, str]) -> Node:
    function = entry.attrs.get("function") if entry.op == "custom" else None if entry.op in OPS else entry.op
    rule = isinstance(function, str) and (rule_for(function, rules) or rule_for(function, own))
    attrs = entry.attrs | {"rule": rule} if rule else entry.attrs
    results = graph.multi_op(entry.op, entry.inputs, attrs, entry.outputs, place=place)
    if len(entry.outputs) < (1 if OPS[graph.nodes[-1].op].has_statistics else len(results)):
        raise InputError(
            f"{place}: {entry.op} has {len(results)} results and names {len(entry.outputs)}. Name them all."
        )
    return graph.nodes[-1]


def _is_json(value: object) -> bool:
    """Whether its repr says all there is to it, as that of an array does not."""
    if isinstance(value, list | dict):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float, str, bool, type(None))


def _speller(defined: list[str]) -> Callable[[str], str]:
    """An accent may be its letter's own or a character apart. A use means the definition that looks the same."""
    known = {unicodedata.normalize("NFC", name): name for name in defined} | {name: name for name in defined}
    return lambda name: known.get(name) or known.get(unicodedata.normalize("NFC", name), name)


def _check_returns(form: object, outputs: list[str]) -> None:
    pending = [form]
    while pending:
        part = pending.pop()
        if isinstance(part, list | dict):
            pending += part.values() if isinstance(part, dict) else part
        elif part is not None and part not in outputs:
            raise InputError(f"'returns' names {part!r}, which is no output. {suggest(str(part), outputs)}")


def _read(entry: object, kind: type[Record], place: str) -> Record:
    try:
        return convert(entry, kind)
    except InputError as error:  # As `located` does, which takes longer to enter than the entry does to read.
        raise InputError(f"{place}: {error}") from None


def _in_order(ops: list[_Op]) -> list[int]:
    """The file's own order, except that an op waits for those that make its inputs."""
    maker = {name: index for index, entry in reversed(list(enumerate(ops))) for name in entry.outputs}
    if all(maker.get(name, -1) < index for index, entry in enumerate(ops) for name in entry.inputs):
        return list(range(len(ops)))
    sorter = graphlib.TopologicalSorter(
        {index: [maker[name] for name in entry.inputs if name in maker] for index, entry in enumerate(ops)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(ops[index].outputs[0]) for index in error.args[1])
        raise InputError(f"the ops form a cycle: {cycle}. Give each result a new name.") from None
    order, ready = [], sorted(sorter.get_ready())
    while ready:
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
    return order
