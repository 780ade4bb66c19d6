"""What a step achieves, however it is sharded: its tokens, and the FLOPs that count towards MFU."""

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Trait
from shardsat.step.experts import filled_share, queue_sources
from shardsat.step.program import needing_gradients


def model_flops(graph: Graph, train: bool) -> int:
    """By the usual convention: products alone, with no causal discount, and as much again for each of two gradients.

    A frozen weight has no gradient, and a query has no scores outside its window.
    """
    counted = Trait.PRODUCT | Trait.ATTENTION | Trait.LINEAR_ATTENTION | Trait.EXPERTS
    shares = {name: filled_share(start) for name, start in queue_sources(graph).items()}
    needing, total = needing_gradients(graph.nodes, graph.types, graph.requires_grad if train else ()), 0.0
    for node in (each for each in graph.nodes if each.has(counted)):
        scores, gradients = node.signature.scores, sum(name in needing for name in node.inputs)
        share = min(1, scores.window / scores.keys) if scores and scores.window else shares.get(node.outputs[0], 1)
        total += node.signature.flops * share * (1 + min(2, gradients))
    return int(total)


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
