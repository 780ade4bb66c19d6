"""Giving the parameters' gradients a dtype of their own."""

import functools
from dataclasses import replace

from shardsat.graph.builder import make_node
from shardsat.rules.ops.definition import Signature
from shardsat.step.program import Program


def retype_gradients(program: Program, dtype: str) -> None:
    """From the op that first makes each term on. After a mere cast, a plan could still reduce in the old dtype."""
    terms, types = program.gradient_like(), program.types
    for index, step in enumerate(program.steps):
        node = step.node
        if terms.isdisjoint(node.outputs):
            continue
        op, attrs = (
            ("identity", {}) if node.op == "cast" and types[node.inputs[0]].dtype == dtype else (node.op, node.attrs)
        )
        node = make_node(types, op, node.inputs, attrs, node.outputs)
        if not node.signature.is_view:
            node = node._replace(
                signature=_giving(node.signature, tuple(name in terms for name in node.outputs), dtype)
            )
        types.update(zip(node.outputs, node.signature.results, strict=True))
        program.steps[index] = step._replace(node=node)


@functools.lru_cache(maxsize=4096)
def _giving(signature: Signature, changed: tuple[bool, ...], dtype: str) -> Signature:
    results = tuple(
        each._replace(dtype=dtype) if changes else each
        for each, changes in zip(signature.results, changed, strict=True)
    )
    if results == signature.results:
        return signature
    traffic = signature.traffic[: len(signature.operands)] + tuple(each.item_bytes for each in results)
    return replace(signature, results=results, traffic=traffic)
