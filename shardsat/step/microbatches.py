"""A graph for one microbatch. The batch is dim 0 of the first input, and the ops' rules say where it goes."""

import copy
import math
import warnings
from collections import defaultdict
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice, located
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.rules.rule import Term
from shardsat.sharding.tensor import TensorType
from shardsat.step.resize import resized


class BatchDim(NamedTuple):
    """Seen as [outer, microbatches, rest], this dim holds the microbatches in its middle."""

    dim: int
    outer: int = 1


class Microbatch(NamedTuple):
    graph: Graph
    batch_dims: dict[str, BatchDim]
    summed: set[str]
    """Of the tensors with no batch dim, those that add up over the microbatches. The others are averaged."""


def microbatch_of(graph: Graph, count: int) -> Microbatch:
    with located(f"cannot cut the batch into {count} microbatches"):
        dims = _trace_batch(graph, count)
        small = copy.copy(graph)
        small.types = {name: _cut(tensor, dims.get(name), count) for name, tensor in graph.types.items()}
        small.nodes = []
        for node in graph.nodes:
            names = node.inputs + node.outputs
            with located(f"the {node.op} that makes {node.outputs[0]!r}"):
                is_cut = not dims.keys().isdisjoint(names)
                small.nodes.append(resized(node, [small.types[name].shape for name in names]) if is_cut else node)
        return Microbatch(small, dims, _summed(graph, dims))


def _cut(tensor: TensorType, batch: BatchDim | None, count: int) -> TensorType:
    shape = tuple(size // count if batch and dim == batch.dim else size for dim, size in enumerate(tensor.shape))
    return tensor._replace(shape=shape)


def _trace_batch(graph: Graph, count: int) -> dict[str, BatchDim]:
    """Both ways through the ops, so that labels, masks and constants of the batch's size are found too."""
    first = next((name for name in graph.inputs if graph.types[name].rank), None)
    if first is None or graph.types[first].shape[0] % count:
        size = f"{first!r} has {graph.types[first].shape[0]} examples" if first else "no input has a batch"
        raise InputError(f"{size}. Choose a number of microbatches that divides the batch.")
    touching: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for position, name in enumerate(node.inputs + node.outputs):
            touching[name].append((node, position))
    dims, pending, parameters = {first: BatchDim(0)}, [first], set(graph.parameters)
    while pending:
        for node, position in touching[name := pending.pop()]:
            for other, batch in _carried(node, position, dims[name], count):
                if other in parameters or dims.get(other, batch) != batch:
                    raise InputError(f"the examples meet each other, or a weight, in {other!r}. Use one microbatch.")
                if other not in dims:
                    dims[other] = batch
                    pending.append(other)
    return dims


def _carried(node: Node, position: int, batch: BatchDim, count: int) -> list[tuple[str, BatchDim]]:
    rule, names = node.signature.rule, node.inputs + node.outputs
    terms: tuple[Term, ...] = rule.operands + rule.results
    sizes, outer, found = dict(rule.factors), batch.outer, None
    for factor in terms[position][batch.dim]:
        if outer % sizes[factor]:
            found = factor if sizes[factor] % (outer * count) == 0 else None
            break
        outer //= sizes[factor]
    # An index may point at any example, or send to any.
    with_batch = [any(found in factors for factors in term) for term in terms]
    indexed = node.has(Trait.LOOKUP) and not with_batch[-1]
    scattered = node.has(Trait.SCATTER) and not with_batch[0]
    if found is None or found in rule.whole or indexed or scattered:
        raise InputError(f"the {node.op} that makes {node.outputs[0]!r} needs all of the batch. Use one microbatch.")
    return [
        (other, BatchDim(dim, outer * math.prod(sizes[major] for major in factors[: factors.index(found)])))
        for other, term in zip(names, terms, strict=True)
        for dim, factors in enumerate(term)
        if found in factors
    ]


def _summed(graph: Graph, dims: dict[str, BatchDim]) -> set[str]:
    """Follows how each tensor grows with the batch: a sum has power 1, and a mean or a ratio of sums has power 0."""
    powers: dict[str, float] = {}
    coupled = []
    for node in graph.nodes:
        pools = not dims.keys().isdisjoint(node.inputs)
        given = [powers.get(name, 0) for name in node.inputs]
        for name in node.outputs:
            if name in dims:
                coupled += [name] * any(each in powers for each in node.inputs)
            elif pools:
                powers[name] = {"sum": 1, "avg": 0}.get(node.signature.rule.reduction, math.nan) + sum(given)
            elif any(each in powers for each in node.inputs):
                powers[name] = _power(node, given)
    if coupled:
        message = f"{coupled[0]!r} depends on statistics of the batch. Each microbatch will use its own."
        warnings.warn(message, Notice, stacklevel=2)
    for name in graph.outputs:
        if powers.get(name, 0) not in (0, 1):
            raise InputError(f"the output {name!r} is neither a sum nor a mean over the examples. Make it one.")
    return {name for name in graph.outputs if powers.get(name)}


def _power(node: Node, given: list[float]) -> float:
    if node.op == "divide":
        return given[0] - given[1]
    for group in node.signature.rule.linear:
        if len(group) > 1:  # The terms of a sum must grow alike.
            return given[group[0]] if len({given[index] for index in group}) == 1 else math.nan
    return sum(given) if node.signature.rule.linear or not any(given) else math.nan
