"""A transformer's sizes, as frameworks ask for them, read off its graph's structure."""

from typing import NamedTuple

from shardsat.baselines.anatomy import batched_inputs
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.program import forward_program


class Transformer(NamedTuple):
    layers: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    feed_forward: int
    """One expert's, where there are experts."""
    vocabulary: int
    positions: int
    """The rows of its table of positions, and 0 if it has none."""
    gated: bool
    tied: bool
    has_layer_norm: bool
    has_biases: bool
    experts: int
    routes: int
    dtype: str


def transformer_of(graph: Graph) -> Transformer | None:
    """None unless it is a stack of equal layers with causal, fused attention, after a table of tokens."""
    attending = [at for at, node in enumerate(graph.nodes) if node.has(Trait.ATTENTION)]
    parameters = set(graph.parameters)
    tables = [node.inputs[1] for node in graph.nodes if node.op == "embedding" and node.inputs[1] in parameters]
    kinds = {graph.nodes[at].signature.operands[:3] for at in attending}
    if len(kinds) != 1 or not tables or not batched_inputs(graph):
        return None
    (query, key, _), table = kinds.pop(), max(tables, key=lambda name: graph.types[name].elements)
    layer = graph.nodes[attending[0] + 1 : attending[1] if attending[1:] else None]
    weights, (vocabulary, hidden) = forward_program(graph).weight_like(), graph.types[table].shape
    if (mlp := _feed_forward(graph, layer, weights, hidden)) is None:
        return None
    added = (node for node in layer if node.op == "add")
    return Transformer(
        layers=len(attending),
        hidden=hidden,
        heads=query.shape[2],
        key_heads=key.shape[2],
        head_width=query.shape[3],
        vocabulary=vocabulary,
        positions=next((graph.types[name].shape[0] for name in tables if name != table), 0),
        tied=any(node.has(Trait.PRODUCT) and table in node.inputs for node in graph.nodes),
        has_layer_norm=any(node.op == "layer_norm" for node in graph.nodes),
        has_biases=any(not parameters.isdisjoint(node.inputs) for node in added),
        dtype=graph.types[table].dtype,
        **mlp._asdict(),
    )


class _FeedForward(NamedTuple):
    feed_forward: int
    gated: bool
    experts: int = 0
    routes: int = 0


def _feed_forward(graph: Graph, layer: list[Node], weights: set[str], hidden: int) -> _FeedForward | None:
    """`layer` starts after an attention. The first product is that one's, and the next that narrows ends the MLP."""
    experts = routes = widened = 0
    products = [node for node in layer if node.has(Trait.PRODUCT | Trait.EXPERTS | Trait.ROUTES)]
    for node in [node for node in products if node.op == "dispatch" or not weights.isdisjoint(node.inputs)][1:]:
        given, made = node.signature.operands, node.signature.results[0].shape[-1]
        if node.op == "experts":
            return _FeedForward(given[3].shape[2], given[3].shape[1] == 2, given[3].shape[0], given[1].shape[-1])
        if node.op == "dispatch":
            experts, routes, widened = node.attrs["shape"][2], given[1].shape[-1], 0
        elif widened and made == hidden and widened in ((width := given[0].shape[-1]), 2 * width):
            return _FeedForward(width, widened > width, experts, routes)
        else:
            widened += made
    return None
