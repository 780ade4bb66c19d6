"""What a step achieves, however it is sharded: its tokens, and the FLOPs that count towards MFU."""

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Trait
from shardsat.step.experts import filled_share, queue_sources


def model_flops(graph: Graph, train: bool) -> int:
    """By the usual convention: products alone, all of attention's scores, and a backward pass of twice the forward."""
    counted = Trait.PRODUCT | Trait.ATTENTION | Trait.LINEAR_ATTENTION | Trait.EXPERTS
    shares = {name: filled_share(start) for name, start in queue_sources(graph).items()}
    forward = sum(node.signature.flops * shares.get(node.outputs[0], 1) for node in graph.nodes if node.has(counted))
    return int(forward) * (3 if train else 1)


def tokens(graph: Graph) -> int | None:
    """The ids in the first input that is looked up in a table."""
    ids, parameters = {name for name in graph.inputs if not graph.types[name].is_float}, set(graph.parameters)
    for node in graph.nodes:
        given = next((name for name in node.inputs if name in ids), None)
        if given and node.has(Trait.LOOKUP) and not parameters.isdisjoint(node.inputs):
            return graph.types[given].elements
        if given:
            ids.update(name for name in node.outputs if not graph.types[name].is_float)
    return None
