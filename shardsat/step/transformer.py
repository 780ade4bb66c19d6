"""A transformer's sizes, as frameworks ask for them, read off its graph's structure."""

from typing import NamedTuple

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.batch import batched_inputs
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
    has_qkv_biases: bool
    experts: int
    routes: int
    dtype: str

    @property
    def parameters(self) -> int:
        """Of the plainest model with these sizes."""
        qkv, wide = (self.heads + 2 * self.key_heads) * self.head_width, self.feed_forward * (1 + self.gated)
        attention = qkv * (self.hidden + self.has_qkv_biases) + self.hidden * (self.heads * self.head_width)
        mlp = (wide + self.feed_forward) * self.hidden + self.has_biases * (wide + self.hidden)
        norm = self.hidden * (1 + self.has_layer_norm)
        layer = attention + max(1, self.experts) * mlp + self.hidden * (self.experts + self.has_biases) + 2 * norm
        return self.layers * layer + norm + self.hidden * (self.vocabulary * (2 - self.tied) + self.positions)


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
    if (mlp := _feed_forward(layer, weights)) is None:
        return None
    biases = [at for at, node in enumerate(graph.nodes) if node.op == "add" and not parameters.isdisjoint(node.inputs)]
    qkv_biases = sum(at < attending[0] for at in biases)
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
        has_biases=len(biases) > qkv_biases * len(attending),
        has_qkv_biases=qkv_biases > 0,
        dtype=graph.types[table].dtype,
        **mlp._asdict(),
    )


class _FeedForward(NamedTuple):
    feed_forward: int
    gated: bool
    experts: int = 0
    routes: int = 0


def _feed_forward(layer: list[Node], weights: set[str]) -> _FeedForward | None:
    """`layer` starts after an attention, whose product comes first. The MLP ends where one product feeds another."""
    experts = routes = widened = 0
    wide: set[str] = set()
    applying = [node.has(Trait.PRODUCT | Trait.EXPERTS) and not weights.isdisjoint(node.inputs) for node in layer]
    first = applying.index(True) + 1 if True in applying else len(layer)
    for node, applies_weight in zip(layer[first:], applying[first:], strict=True):
        given, reads_wide = node.signature.operands, not wide.isdisjoint(node.inputs)
        if node.op == "experts":
            return _FeedForward(given[3].shape[2], given[3].shape[1] == 2, given[3].shape[0], given[1].shape[-1])
        if node.op == "dispatch":
            experts, routes, widened, wide = node.attrs["shape"][2], given[1].shape[-1], 0, set()
        elif applies_weight and reads_wide:
            width = given[0].shape[-1]
            return _FeedForward(width, widened > width, experts, routes) if widened in (width, 2 * width) else None
        elif applies_weight or reads_wide:
            wide.update(node.outputs)
            widened += applies_weight and node.signature.results[0].shape[-1]
    return None
