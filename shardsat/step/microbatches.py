"""A graph for one microbatch. The ops' rules say where the batch goes."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from shardsat.base.errors import InputError, located
from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.rules.rule import Term
from shardsat.sharding.tensor import TensorType
from shardsat.step.batch import batch_size, leading_input
from shardsat.step.resize import resized

_GUARDS_AGAINST_ZERO = ("maximum", "where", "scale")
"""A count that is kept above zero by one of these is still a count."""


class BatchDim(NamedTuple):
    """Seen as [outer, microbatches, rest], this dim holds the microbatches in its middle."""

    dim: int
    outer: int = 1


class Counts(NamedTuple):
    """Numbers that the inputs alone decide and that sums are divided by, such as how many labels count.

    They are taken over the whole batch, so that microbatches with unequal counts add up to the whole batch's mean.
    """

    shares: Mapping[str, float] = {}
    """For each, what part of the whole batch's value stands for it in a microbatch."""
    nodes: Sequence[Node] = ()
    """The ops that make them, at the whole batch's sizes."""


class Microbatch(NamedTuple):
    graph: Graph
    batch_dims: dict[str, BatchDim]
    summed: set[str]
    """Of the tensors with no batch dim, those that add up over the microbatches. The others are averaged."""
    counts: Counts
    coupled: list[str]
    """The tensors of single examples that depend on statistics of the batch, as after a batch norm."""
    compounded: list[str]
    """The products of several statistics, such as the balance loss of experts."""


def microbatch_of(graph: Graph, count: int) -> Microbatch:
    with located(f"cannot cut the batch into {count} microbatches"):
        dims = _trace_batch(graph, count)
        return _with_statistics(_scaled(graph, dims, 1, count), graph, dims, count)


def with_batch(graph: Graph, size: int) -> Graph:
    """The same model for so many examples."""
    return _scaled(graph, _trace_batch(graph, own := batch_size(graph)), size, own)


def _scaled(graph: Graph, dims: dict[str, BatchDim], times: int, count: int) -> Graph:
    @functools.cache
    def scaled(tensor: TensorType, dim: int) -> TensorType:
        shape = tensor.shape
        return tensor._replace(shape=(*shape[:dim], shape[dim] * times // count, *shape[dim + 1 :]))

    result = graph.without_ops()
    result.types.update({name: scaled(graph.types[name], dim) for name, (dim, _) in dims.items()})
    for node in graph.nodes:
        names = node.inputs + node.outputs
        try:
            is_cut = not dims.keys().isdisjoint(names)
            result.nodes.append(resized(node, [result.types[name].shape for name in names]) if is_cut else node)
        except InputError as error:
            raise InputError(f"the {node.op} that makes {node.outputs[0]!r}: {error}") from None
    return result


def _trace_batch(graph: Graph, count: int) -> dict[str, BatchDim]:
    """Both ways through the ops, so that labels, masks and constants of the batch's size are found too."""
    first = leading_input(graph)
    if first is None or graph.types[first].shape[0] % count:
        size = f"{first!r} has {graph.types[first].shape[0]} examples" if first else "no input has a batch"
        raise InputError(f"{size}. Choose a number of microbatches that divides the batch.")
    touching: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for position, name in enumerate(node.inputs + node.outputs):
            touching[name].append((node, position))
    dims, pending, parameters = {first: BatchDim(0)}, [first], set(graph.parameters)
    carried: dict[Hashable, list[tuple[int, BatchDim]]] = {}
    while pending:
        for node, position in touching[name := pending.pop()]:
            if (key := (node.signature, position, dims[name])) not in carried:
                carried[key] = _carried(node, position, dims[name], count)
            for place, batch in carried[key]:
                other = (node.inputs + node.outputs)[place]
                if other in parameters or dims.get(other, batch) != batch:
                    raise InputError(f"the examples meet each other, or a weight, in {other!r}. Use one microbatch.")
                if other not in dims:
                    dims[other] = batch
                    pending.append(other)
    return dims


def _carried(node: Node, position: int, batch: BatchDim, count: int) -> list[tuple[int, BatchDim]]:
    """The places among the op's operands and results that have the batch too."""
    rule = node.signature.rule
    terms: tuple[Term, ...] = rule.operands + rule.results
    sizes, outer, found = dict(rule.factors), batch.outer, None
    for factor in terms[position][batch.dim]:
        if outer % sizes[factor]:
            found = factor if sizes[factor] % (outer * count) == 0 else None
            break
        outer //= sizes[factor]
    # An index may point at any example, or send to any.
    has_batch = [any(found in factors for factors in term) for term in terms]
    indexed = node.has(Trait.LOOKUP) and not has_batch[-1]
    scattered = node.has(Trait.SCATTER) and not has_batch[0]
    if found is None or found in rule.whole or indexed or scattered:
        raise InputError(f"the {node.op} that makes {node.outputs[0]!r} needs all of the batch. Use one microbatch.")
    return [
        (place, BatchDim(dim, outer * math.prod(sizes[major] for major in factors[: factors.index(found)])))
        for place, term in enumerate(terms)
        for dim, factors in enumerate(term)
        if found in factors
    ]


def _with_statistics(small: Graph, graph: Graph, dims: dict[str, BatchDim], count: int) -> Microbatch:
    """Follows how each tensor grows with the batch: a sum has power 1, and a mean or a ratio of sums has power 0."""
    powers: dict[str, float] = {}
    coupled, compounded, shares, fixed = [], [], dict[str, float](), _fixed_by_inputs(graph)
    small.nodes, cut_nodes = [], small.nodes
    for node, cut in zip(graph.nodes, cut_nodes, strict=True):
        pools = not dims.keys().isdisjoint(node.inputs)
        given, pooled = [powers.get(name, 0) for name in node.inputs], [name in powers for name in node.inputs]
        if not (pools or node.outputs[0] in dims or node.outputs[0] in fixed) and _mixes_powers(node, given):
            cut, given = cut._replace(inputs=_as_means(small, node.inputs, given, count)), [0] * len(given)
        small.nodes.append(cut)
        for name in node.outputs:
            if name in dims:
                coupled += [name] * any(pooled)
            elif pools:
                powers[name] = {"sum": 1, "avg": 0}.get(node.signature.rule.reduction, math.nan) + sum(given)
            elif any(pooled):
                powers[name] = _power(node, given)
                if name in fixed and math.isnan(powers[name]) and node.op in _GUARDS_AGAINST_ZERO:
                    powers[name] = max((each for each in given if not math.isnan(each)), default=math.nan)
                divisor = node.inputs[-1]
                if node.op == "divide" and given[1] in (0, 1) and divisor in fixed and not graph.types[divisor].rank:
                    shares |= {divisor: 1 / count ** given[1]} if pooled[1] else {}
                elif not _is_linear_in(node, pooled):
                    compounded += [name] * (name not in fixed)
    for name in graph.outputs:
        if powers.get(name, 0) not in (0, 1):
            raise InputError(f"the output {name!r} is neither a sum nor a mean over the examples. Make it one.")
    summed = {name for name in graph.outputs if powers.get(name)}
    return Microbatch(small, dims, summed, Counts(shares, graph.making(shares)), coupled, compounded)


def _mixes_powers(node: Node, given: list[float]) -> bool:
    """Whether it adds a sum to a mean, or multiplies two sums."""
    return (node.op in ("add", "subtract") and sorted(given) == [0, 1]) or (node.op == "multiply" and given == [1, 1])


def _as_means(small: Graph, names: tuple[str, ...], powers: list[float], count: int) -> tuple[str, ...]:
    """Times their number, the microbatches' sums average to the whole batch's."""
    return tuple(
        small.op("scale", name, scale=count, name=unused_name(f"{name}.whole", small.types)) if power else name
        for name, power in zip(names, powers, strict=True)
    )


def _fixed_by_inputs(graph: Graph) -> set[str]:
    """The tensors that depend on no weight, and on nothing that is random or has a gradient."""
    fixed = set(graph.inputs) - graph.requires_grad
    for node in graph.nodes:
        if fixed.issuperset(node.inputs) and "seed" not in node.attrs:
            fixed.update(node.outputs)
    return fixed


def _is_linear_in(node: Node, operands: list[bool]) -> bool:
    wanted = {at for at, is_wanted in enumerate(operands) if is_wanted}
    return (len(wanted) == 1 and node.op == "scale") or any(wanted <= set(each) for each in node.signature.rule.linear)


def _power(node: Node, given: list[float]) -> float:
    if node.op == "divide":
        return given[0] - given[1]
    for group in node.signature.rule.linear:
        if len(group) > 1:  # The terms of a sum must grow alike.
            return given[group[0]] if len({given[index] for index in group}) == 1 else math.nan
    return sum(given) if node.signature.rule.linear or not any(given) else math.nan
