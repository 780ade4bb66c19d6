"""From an exported program's signature to a graph's parameters, inputs and outputs."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree

from shardsat.base.errors import InputError, Notice, located
from shardsat.frontends.lowering import Lowerer, Ref
from shardsat.frontends.pytorch.complex_numbers import Complex, from_pairs
from shardsat.frontends.pytorch.walk import Walk, constant_of, example_type
from shardsat.graph.builder import Returned, unused_name
from shardsat.graph.graph import Graph


class Captured(NamedTuple):
    name: str
    module: Any
    signature: Any
    out_spec: Any
    first_names: Mapping[str, str]
    """For each name of a parameter, the first that it has."""
    trained: set[str]
    constants: Mapping[str, Any]


def import_program(captured: Captured, rules: Mapping[str, str], first_output_only: bool = False) -> Graph:
    to = Lowerer(Graph(captured.name), rules)
    graph, walk = to.graph, Walk(to)
    placeholders = {node.name: node for node in captured.module.graph.find_nodes(op="placeholder")}
    specs = [(spec, placeholders[spec.arg.name]) for spec in captured.signature.input_specs]
    parameters = {spec.target: node for spec, node in specs if spec.kind.name == "PARAMETER"}
    for target, name in captured.first_names.items():
        if target in parameters and name not in graph.types:
            with located(f"parameter {name!r}"):
                if (example := parameters[target].meta["val"]).is_complex():
                    raise InputError("it is complex. Keep its real and imaginary parts, and call view_as_complex.")
                tensor = example_type(example)
            graph.parameter(name, *tensor, requires_grad=tensor.is_float and name in captured.trained)
    sources = {}
    # The caller's inputs come first: the first of all is taken to have the batch.
    for spec, node in sorted(specs, key=lambda each: each[0].kind.name != "USER_INPUT"):
        with located(f"input {spec.target or node.name!r}"):
            sources[node] = _source(to, captured, spec, node)
    results = walk.run(captured.module, [sources[node] for node in placeholders.values()])

    by_kind = list(zip(captured.signature.output_specs, results, strict=True))
    returned = [result for spec, result in by_kind if spec.kind.name == "USER_OUTPUT"]
    graph.returns = _returned(to, _pytree.tree_unflatten(returned, captured.out_spec), None, first_output_only)
    written = {spec.target: result for spec, result in by_kind if spec.kind.name == "BUFFER_MUTATION"}
    for spec, node in specs:
        if isinstance(sources[node], Ref) and (value := walk.read(node)) != sources[node]:
            if spec.kind.name == "BUFFER":
                written[sources[node]] = value
            elif spec.kind.name == "PARAMETER":
                message = f"the forward pass changes the parameter {spec.target!r}. A plan does not keep that change."
                warnings.warn(message, Notice, stacklevel=4)
    for name, value in written.items():
        to.begin(f"{name}.next")
        graph.writes[str(name)] = to.output(to.op("stop_gradient", value), None)
    return to.finish()


def _source(to: Lowerer, captured: Captured, spec: Any, node: Any) -> Any:
    example = node.meta.get("val")
    if spec.kind.name == "PARAMETER":
        return Ref(captured.first_names[spec.target])
    if not isinstance(example, torch.Tensor):
        return getattr(spec.arg, "value", example)
    if not example.numel() or (spec.target and not node.users):
        return None
    name, value = spec.target or node.name, captured.constants.get(spec.target)
    if (
        spec.kind.name == "CONSTANT_TENSOR"
        and value is not None
        and not value.is_meta
        and not isinstance(value, FakeTensor)
    ):
        to.begin(node.name)
        return constant_of(to, value, name)
    (shape, dtype), needs_gradient = example_type(example), example.requires_grad and not spec.target
    if example.is_complex() and not spec.target:
        raise InputError("it is complex. Give its real and imaginary parts.")
    made = Ref(
        to.graph.input(unused_name(name, to.graph.types), shape + (2,) * example.is_complex(), dtype, needs_gradient)
    )
    to.begin(node.name)
    return from_pairs(to, made) if example.is_complex() else made


def _returned(to: Lowerer, form: object, key: str | None, first_only: bool) -> Returned:
    if isinstance(form, Complex):
        raise InputError("the model returns a complex tensor. Return view_as_real of it.")
    if isinstance(form, Mapping):
        parts = {str(name): _returned(to, part, str(name), first_only) for name, part in form.items()}
        return {name: part for name, part in parts.items() if part is not None}
    if isinstance(form, list | tuple):
        return [_returned(to, part, None, first_only) for part in form]
    if isinstance(form, Ref) and not (first_only and to.graph.outputs):
        return to.output(form, key)
    if leaves := [leaf for leaf in _pytree.tree_leaves(form) if leaf is not form]:
        return _returned(to, leaves, None, first_only)
    return None
