"""The batch. It is the first dim of the first input to meet a parameter."""

import itertools
from collections.abc import Iterator, Sequence

from shardsat.graph.graph import Graph


def leading_input(graph: Graph) -> str | None:
    """The one that sets the batch. None if no input has a dim."""
    names = itertools.chain(_meeting_parameters(graph), graph.inputs)
    return next((name for name in names if graph.types[name].rank), None)


def batch_size(graph: Graph) -> int:
    name = leading_input(graph)
    return 1 if name is None else graph.types[name].shape[0]


def batched_inputs(graph: Graph) -> dict[str, Sequence[int]]:
    """The inputs that are as long as the leading one, each with the dims that count its examples. That one is first."""
    if (leader := leading_input(graph)) is None:
        return {}
    lead, inputs = graph.types[leader], {name: graph.types[name] for name in (leader, *graph.inputs)}
    return {
        name: range(max(1, tensor.rank - tensor.is_float))
        for name, tensor in inputs.items()
        if tensor.shape[:1] == lead.shape[:1] and (not tensor.is_float or tensor.rank >= min(2, lead.rank))
    }


def _meeting_parameters(graph: Graph) -> Iterator[str]:
    """Inputs, in the order in which something computed from them meets something computed from a parameter."""
    roots, weighted = {name: name for name in graph.inputs}, set(graph.parameters)
    for node in graph.nodes:
        root = next((roots[name] for name in node.inputs if name in roots), None)
        if not weighted.isdisjoint(node.inputs):
            weighted.update(node.outputs)
            yield from [root] if root else []
        if root:
            roots.update(dict.fromkeys(node.outputs, root))
