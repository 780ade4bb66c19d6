"""Padding where frameworks pad: a vocabulary that does not divide, and weights that are stored in shards."""

import itertools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

from shardsat.base.errors import InputError
from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape
from shardsat.step.resize import resized

_VOCABULARY_GROWTH = 1.01
_MOST_GROWTH = 2
_LOSS = "cross_entropy_with_softmax"


class Padding(NamedTuple):
    """Dim `axis` is cut into blocks of `kept` entries, and each is filled up with zeros to `stored`."""

    axis: int
    kept: int
    stored: int


Paddings = dict[str, list[Padding]]


def padded(graph: Graph, mesh: Mesh) -> tuple[Graph, Paddings]:
    """The graph computes what it did. Also returns what was done to its parameters and its outputs."""
    graph, longer = _with_even_vocabularies(graph, mesh)
    shards = {name: each for name in graph.parameters if (each := _for_even_shards(graph.types[name].shape, mesh))}
    paddings: Paddings = defaultdict(list)
    for name, padding in (*longer.items(), *shards.items()):
        if name in graph.parameters or name in graph.outputs:
            paddings[name].append(padding)
    return (_storing_padded(graph, shards) if shards else graph), dict(paddings)


def _for_even_shards(shape: Shape, mesh: Mesh) -> Padding | None:
    """None if all devices can share it evenly as it is, or if it is too small for them.

    Each block is padded on its own, so that every split which divided the dim still does.
    """
    sizes = [mesh.size(axis) for axis in mesh.splitting_axes]
    if not shape or _can_split(shape, sizes):
        return None
    options = []
    for axis, size in enumerate(shape):
        blocks = math.gcd(size, mesh.devices)
        options.append(Padding(axis, size // blocks, _rounded_up(size // blocks, mesh.devices // blocks)))
    least = min(options, key=lambda each: each.stored / each.kept)
    return least if least.stored < _MOST_GROWTH * least.kept else None


def _can_split(shape: Shape, sizes: list[int]) -> bool:
    if not sizes:
        return True
    return any(
        _can_split((*shape[:dim], length // sizes[0], *shape[dim + 1 :]), sizes[1:])
        for dim, length in enumerate(shape)
        if length % sizes[0] == 0
    )


def _storing_padded(graph: Graph, shards: dict[str, Padding]) -> Graph:
    """Ops read a view without the padding, which is taken just before the first of them."""
    result, views = graph.without_ops(), dict[str, str]()
    for name, (axis, kept, stored) in shards.items():
        result.types[name] = graph.types[name]._replace(shape=_longer(graph.types[name].shape, axis, kept, stored))
    for node in graph.nodes:
        for name in node.inputs:
            if name in shards and name not in views:
                view = unused_name(f"{name}.unpadded", result.types)
                views[name] = result.op("unpad", name, name=view, **shards[name]._asdict())
        result.nodes.append(node._replace(inputs=tuple(views.get(name, name) for name in node.inputs)))
    return result


def vocabularies(graph: Graph) -> list[tuple[str, int]]:
    """Tensors and dims: the classes of a loss, and the rows of a table in which an input looks up."""
    found = [(node.inputs[0], node.attrs["axis"]) for node in graph.nodes if node.op == _LOSS]
    return found + [
        (node.inputs[1], 0) for node in graph.nodes if node.op == "embedding" and node.inputs[0] in graph.inputs
    ]


def _with_even_vocabularies(graph: Graph, mesh: Mesh) -> tuple[Graph, dict[str, Padding]]:
    paddings: dict[str, Padding] = {}
    for name, axis in vocabularies(graph):
        axis %= graph.types[name].rank
        size = graph.types[name].shape[axis]
        if name not in paddings and (stored := _even_vocabulary(size, mesh)) > size:
            dims = _same_dims(graph, name, axis)
            if paddings.keys().isdisjoint(dims):
                paddings |= {tensor: Padding(dim, size, stored) for tensor, dim in dims.items()}
    if not paddings:
        return graph, {}
    try:
        return _with_longer_dims(graph, paddings), paddings
    except InputError:  # Some op's attributes fix the size.
        return graph, {}


def _even_vocabulary(size: int, mesh: Mesh) -> int:
    """The innermost mesh axis is the likeliest to split it. If that takes padding, further axes are served too."""
    multiples = list(itertools.accumulate(map(mesh.size, reversed(mesh.splitting_axes)), operator.mul))
    if not multiples or size % multiples[0] == 0 or multiples[0] > size:
        return size
    first, *further = (_rounded_up(size, multiple) for multiple in multiples)
    return max([first, *(each for each in further if each <= _VOCABULARY_GROWTH * size)])


def _same_dims(graph: Graph, start: str, axis: int) -> dict[str, int]:
    """The tensors that share this dim, by the ops' rules. There are none if more entries would change some value."""
    touching: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs + node.outputs:
            touching[name].append(node)
    dims, pending = {start: axis}, [start]
    while pending:
        for node in touching[name := pending.pop()]:
            rule = node.signature.rule
            terms = dict(zip(node.inputs + node.outputs, rule.operands + rule.results, strict=True))
            dim = terms[name][dims[name]]
            passes_through = len(dim) == 1 and dim[0] not in rule.whole and all(dim in term for term in rule.results)
            if not (passes_through or (node.op == _LOSS and not node.attrs["soft_label"]) or node.has(Trait.LOOKUP)):
                return {}
            for other, term in terms.items():
                if dim in term and other not in dims:
                    dims[other] = term.index(dim)
                    pending.append(other)
    return dims if dims.keys().isdisjoint(graph.inputs) else {}


def _with_longer_dims(graph: Graph, paddings: dict[str, Padding]) -> Graph:
    result = graph.without_ops()
    for name, padding in paddings.items():
        result.types[name] = graph.types[name]._replace(shape=_longer(graph.types[name].shape, *padding))
    for node in graph.nodes:
        names = node.inputs + node.outputs
        if not paddings.keys().isdisjoint(names):
            node = resized(node, [result.types[name].shape for name in names])
        if node.op == _LOSS and node.inputs[0] in paddings:
            node = node._replace(inputs=(_without_added_classes(result, node.inputs[0], paddings), node.inputs[1]))
        result.nodes.append(node)
    return result


def _without_added_classes(graph: Graph, logits: str, paddings: dict[str, Padding]) -> str:
    (axis, kept, stored), tensor = paddings[logits], graph.types[logits]
    is_real = graph.op(
        "less_than", graph.op("arange", size=stored), graph.op("full", shape=(), value=kept, dtype="i64")
    )
    is_real = graph.op("reshape", is_real, shape=[stored, *[1] * (tensor.rank - 1 - axis)])
    return graph.op("where", is_real, logits, graph.op("full", shape=(), value=-math.inf, dtype=tensor.dtype))


def _longer(shape: Shape, axis: int, kept: int, stored: int) -> Shape:
    return (*shape[:axis], shape[axis] // kept * stored, *shape[axis + 1 :])


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
