"""Experts as queues of tokens, cut into groups that a cluster's devices can share."""

import itertools
import math
from fractions import Fraction

from shardsat.base.errors import InputError, located
from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.rules.ops.routing import QUEUE_DIMS, even_slots
from shardsat.sharding.tensor import Shape
from shardsat.step.resize import resized
from shardsat.step.weights import EXPERTS_DIM

# Even where the batch alone has a group for each device, tensor or context parallelism may cut a sequence this often.
_LEAST_POSITION_GROUPS = 8


def with_queues(graph: Graph, devices: int, load: float, lower: bool, position_groups: int = 1) -> Graph:
    """Each expert is priced at `load` times an even share of the tokens. With `lower`, `experts` ops get queues too."""
    if lower and any(node.op == "experts" for node in graph.nodes):
        graph = _lowered(graph)
    sources = queue_sources(graph)
    if not sources:
        return graph
    result = graph.without_ops()
    longest: dict[str, str] = {}
    for name, start in sources.items():
        tensor = graph.types[name]
        choices, experts = start.signature.operands[1].shape, start.attrs["shape"][EXPERTS_DIM]
        leading = queue_dims(choices, experts, devices, load, position_groups)
        result.types[name] = tensor._replace(shape=leading + tensor.shape[QUEUE_DIMS:])
    for node in graph.nodes:
        names = node.inputs + node.outputs
        if queued := next((name for name in names if name in sources), None):
            first = sources[queued].outputs[0]
            if first not in longest:
                stem, queues = unused_name(f"{first}.longest", result.types), result.types[first].shape
                longest[first] = result.op("longest_queue", node.inputs[1], queues=queues, name=stem)
            if node.has(Trait.ROUTES):
                attrs = dict.fromkeys(node.attrs, result.types[node.outputs[0]].shape)
                del result.types[node.outputs[0]]
                result.op(node.op, *node.inputs[:2], longest[first], name=node.outputs[0], **attrs)
                continue
            with located(f"the experts' {node.op} that makes {node.outputs[0]!r} cannot take queues of another length"):
                node = resized(node, [result.types[name].shape for name in names])
        result.nodes.append(node)
    return result


def queue_sources(graph: Graph) -> dict[str, Node]:
    """For each tensor that is made of queues, the dispatch that filled them."""
    sources: dict[str, Node] = {}
    for node in graph.nodes:
        start = node if node.op == "dispatch" else next(filter(None, map(sources.get, node.inputs)), None)
        if start is None or node.op == "collect":
            continue
        for name in node.outputs:
            if name in graph.outputs or graph.types[name].shape[:QUEUE_DIMS] != start.attrs["shape"][:QUEUE_DIMS]:
                raise InputError(
                    f"{name!r} {graph.types[name]} is made of the queues {start.outputs[0]!r}. Until a collect, such a "
                    f"tensor must keep their first {QUEUE_DIMS} dims, and cannot be an output."
                )
            sources[name] = start
    return sources


def filled_share(start: Node) -> Fraction:
    """How many tokens a dispatch places for each slot in its shape."""
    return Fraction(start.signature.operands[1].elements, math.prod(start.attrs["shape"][:QUEUE_DIMS]))


def queue_dims(choices: Shape, experts: int, devices: int, load: float, position_groups: int) -> Shape:
    """Those before the width. A sequence makes a multiple of `position_groups`, if it can."""
    batch, positions, routes = choices
    outer = math.gcd(batch, devices)
    inner = math.gcd(positions, math.lcm(devices // outer, position_groups, math.gcd(devices, _LEAST_POSITION_GROUPS)))
    even = even_slots((batch // outer) * (positions // inner), routes, experts, load)
    # Queues grow when the step runs, so no plan may split their slots. No mesh axis divides this many.
    slots = next(count for count in itertools.count(even) if math.gcd(count, devices) == 1)
    return outer, inner, experts, slots


def _lowered(graph: Graph) -> Graph:
    result = graph.without_ops()
    for node in graph.nodes:
        if node.op == "experts":
            del result.types[node.outputs[0]]
            _lower(result, node)
        else:
            result.nodes.append(node)
    return result


def _lower(graph: Graph, node: Node) -> None:
    def op(op: str, *inputs: str, **attrs: object) -> str:
        return graph.op(op, *inputs, name=unused_name(f"{node.outputs[0]}.{op}", graph.types), **attrs)

    def shaped(name: str, *rest: int) -> str:
        return name if graph.types[name].shape == (*tokens, *rest) else op("reshape", name, shape=(*tokens, *rest))

    x, choice, share, up, down = node.inputs
    (*leading, width), (experts, halves, _, _) = graph.types[x].shape, graph.types[up].shape
    tokens, routes = (math.prod(leading[:1]), math.prod(leading[1:])), graph.types[choice].shape[-1]
    choice = shaped(choice, routes)
    slots = even_slots(tokens[1], routes, experts)
    queues = op("dispatch", shaped(x, 1, width), choice, shape=(tokens[0], 1, experts, slots, width))
    wide = op("einsum", queues, up, equation="abesd,ehfd->abeshf")
    gate, *others = (op("slice", wide, axes=[4], starts=[at], ends=[at + 1], decrease_axis=[4]) for at in range(halves))
    activation = node.attrs["activation"]
    active = op("gelu", gate, approximate=True) if activation == "gelu_tanh" else op(activation, gate)
    active = op("multiply", active, *others) if others else active
    served = op("collect", op("einsum", active, down, equation="abesf,edf->abesd"), choice)
    total = op("sum", op("multiply", served, shaped(share, routes, 1)), axis=2)
    (_, dtype), name = node.signature.results[0], node.outputs[0]
    total = total if graph.types[total].dtype == dtype else op("cast", total, dtype=dtype)
    graph.op("reshape", total, shape=(*leading, width), name=name)
