"""Operators that the standard defines by simpler ones."""

from collections.abc import Mapping
from typing import Any

import onnx


def function_body(
    schema: Any, node: Any, input_types: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any] | None:
    """The nodes that stand for this one, with its own names and attributes filled in."""
    version = opsets.get(node.domain, 1)
    if fixed := [each for each in schema.function_opset_versions if each <= version]:
        text = schema.get_function_with_opset_version(max(fixed))
    elif varying := [each for each in schema.context_dependent_function_opset_versions if each <= version]:
        types = [input_types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        text = schema.get_context_dependent_function_with_opset_version(max(varying), node.SerializeToString(), types)
    else:
        return None
    function = onnx.FunctionProto.FromString(text)
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    attributes = defaults | {each.name: each for each in node.attribute}
    outer = dict.fromkeys(function.input, "") | dict(zip(function.input, node.input, strict=False))
    outer |= {inner: name for inner, name in zip(function.output, node.output, strict=False) if name} | {"": ""}

    def renamed(name: str) -> str:
        return str(outer.get(name, f"{node.output[0]}/{name}"))

    def fill_in(nodes: Any) -> None:
        for inner in nodes:
            for names in (inner.input, inner.output):
                names[:] = map(renamed, list(names))
            for each in [each for each in inner.attribute if each.ref_attr_name]:
                name, given = each.name, attributes.get(each.ref_attr_name)
                inner.attribute.remove(each)
                if given is not None:
                    inner.attribute.append(given)
                    inner.attribute[-1].name = name
            for branch in (each.g for each in inner.attribute if each.g.node):
                fill_in(branch.node)
                for value in (*branch.input, *branch.output, *branch.initializer):
                    value.name = renamed(value.name)

    fill_in(function.node)
    return list(function.node)
