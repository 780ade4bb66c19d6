"""A torch module's forward pass, captured by torch.export and lowered to our ops."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from shardsat.errors import InputError, located
from shardsat.extras import in_brief
from shardsat.frontends.aten import LOWERINGS
from shardsat.frontends.lowering import Lowerer, Ref
from shardsat.graph.graph import Graph, Returned, unused_name
from shardsat.tensor import TensorType


def import_module(module: Any, inputs: Sequence[Any] | Mapping[str, Any], first_output_only: bool = False) -> Graph:
    """Tied weights are one parameter, under the name that `named_parameters` gives. Buffers become inputs."""
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    try:
        exported = torch.export.export(module, args, kwargs, strict=False)
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise InputError(
            f"torch.export cannot capture the model ({in_brief(error)}). "
            "Check the inputs' sizes, and that no shape or branch depends on a tensor's values."
        ) from None
    graph = Graph(type(module).__name__)
    values = _declare_sources(graph, module, exported)
    lowerer = Lowerer(graph)
    for node in exported.graph.nodes:
        if node.op == "output":
            results = [str(values[result]) for result in node.args[0] if isinstance(result, torch.fx.Node)]
            graph.output(*(results[:1] if first_output_only else results))
            leaves = [values.get(result) if isinstance(result, torch.fx.Node) else None for result in node.args[0]]
            graph.returns = _returned(_pytree.tree_unflatten(leaves, exported.call_spec.out_spec), graph)
        elif node.op != "placeholder":
            with located(f"cannot import {node.name!r} ({node.target})"):
                values[node] = _lower(lowerer, node, values)
    lowerer.drop_unused()
    return graph


def _returned(form: object, graph: Graph) -> Returned:
    if isinstance(form, Mapping):
        parts = {str(key): _returned(part, graph) for key, part in form.items()}
        return {key: part for key, part in parts.items() if part is not None}
    if isinstance(form, list | tuple):
        return [_returned(part, graph) for part in form]
    return str(form) if form in graph.outputs else None


def _declare_sources(graph: Graph, module: Any, exported: Any) -> dict[Any, Any]:
    names = {}
    for name, parameter in module.named_parameters():
        names[id(parameter)] = graph.parameter(name, parameter.shape, str(parameter.dtype), parameter.requires_grad)
    parameters = exported.graph_signature.inputs_to_parameters
    targets = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
    values: dict[Any, Any] = {}
    for node in exported.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        if node.name in parameters:
            values[node] = Ref(names[id(module.get_parameter(parameters[node.name]))])
        elif not isinstance(example, torch.Tensor):
            values[node] = example
        elif node.users or not targets[node.name]:
            name = unused_name(targets[node.name] or node.name, graph.types)
            values[node] = Ref(graph.input(name, example.shape, str(example.dtype), example.requires_grad))
    return values


def _lower(lowerer: Lowerer, node: Any, values: dict[Any, Any]) -> Any:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", str(node.target))
    if name.startswith("_assert"):
        return None
    if name not in LOWERINGS:
        raise InputError("shardsat has no lowering for this op. Express it with others, or write the model as a Graph.")
    example = node.meta["val"]
    expected = TensorType.checked(example.shape, example.dtype) if isinstance(example, torch.Tensor) else None
    lowerer.begin(node.name, expected)
    try:
        result = LOWERINGS[name](lowerer, *args, **kwargs)
    except TypeError as error:
        raise InputError(f"this form of the op is not supported ({error}). Use its plain form.") from None
    return lowerer.conform(result) if expected else result
