"""Describing a whole decoder, from its loss back to its table of tokens."""

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Trait
from shardsat.step.transformer.attention import attention_of
from shardsat.step.transformer.feed_forward import feed_forward_of
from shardsat.step.transformer.flow import Flow, Linear, Normed, Unusual
from shardsat.step.transformer.parts import Layer, Transformer

_OTHER_LAYERS = "layers other than a norm, attention, a norm and a feed-forward block in turn"


def transformer_of(graph: Graph) -> Transformer:
    """Raises `Unusual` unless every part is accounted for."""
    attentions = [node for node in graph.nodes if node.has(Trait.ATTENTION)]
    if not attentions:
        raise Unusual("no fused attention")
    if not all(node.attrs["causal"] for node in attentions):
        raise Unusual("attention that is not plainly causal")
    head = _output_layer(flow := Flow(graph))
    if not (last := flow.norm(head.input)):
        raise Unusual("no norm before its output layer")
    stream, layers, norms = last.input, list[Layer](), {last.norm}
    while len(layers) < len(attentions):
        second, feed_forward = _sublayer(flow, stream)
        first, attention = _sublayer(flow, second.input)
        layers.append(Layer(attention_of(flow, *attention), feed_forward_of(flow, *feed_forward)))
        stream, norms = first.input, norms | {first.norm, second.norm}
    if len(norms) > 1:
        raise Unusual("norms of several kinds")
    table, positions = _tables(flow, stream)
    keeps = [node.attrs["keep"] for node in graph.nodes if node.op == "random_mask"]
    dropout, is_tied = round(1 - keeps[-1], 9) if keeps else 0.0, head.weight == table
    model = Transformer(tuple(layers[::-1]), last.norm, graph.types[table].shape[0], positions, is_tied, dropout)
    if (own := sum(graph.types[name].elements for name in graph.parameters)) != model.parameters:
        raise Unusual(f"{own:,} parameters, where the parts that were recognised have {model.parameters:,}")
    return model


def _output_layer(flow: Flow) -> Linear:
    losses = [node for node in flow.graph.nodes if node.op == "cross_entropy_with_softmax"]
    if len(losses) > 1:
        raise Unusual("several losses")
    logits = losses[0].inputs[0] if losses else flow.graph.outputs[0]
    shifted = flow.made_by(logits, "slice")
    if not (head := flow.linear(shifted.inputs[0] if shifted else logits)) or head.has_bias:
        raise Unusual("logits that are scaled, capped or given a bias" if losses else "no cross-entropy over tokens")
    return head


def _sublayer(flow: Flow, stream: str) -> tuple[Normed, tuple[str, str]]:
    """The one that was last added to the stream: its norm, and then its output and its normed input."""
    if not (added := flow.made_by(stream, "add")):
        raise Unusual(_OTHER_LAYERS)
    before, output = sorted(map(flow.source, added.inputs), key=flow.place)
    if flow.norm(output):
        raise Unusual("norms after its sublayers")
    if flow.made_by(output, "scale"):
        raise Unusual("sublayers whose results are scaled")

    def is_first(name: str) -> bool:
        normed = flow.norm(name)
        return flow.place(name) <= flow.place(before) or bool(normed and normed.input == before)

    ends = flow.back_from([output], is_first)[1]
    if len(ends) != 1 or not (normed := flow.norm(ends[0])) or normed.input != before:
        raise Unusual(_OTHER_LAYERS)
    return normed, (output, ends[0])


def _tables(flow: Flow, stream: str) -> tuple[str, int]:
    """That of the tokens, and the rows of that of the positions."""
    tokens, positions = flow.with_constant(stream, "add") or (stream, None)
    lookups = [flow.made_by(each, "embedding") for each in filter(None, (tokens, positions))]
    tables = [flow.source(each.inputs[1]) for each in lookups if each and flow.is_weight(each.inputs[1])]
    if len(tables) < len(lookups):
        raise Unusual("embeddings that are scaled, or other than tables of tokens and positions")
    return tables[0], flow.graph.types[tables[1]].shape[0] if positions else 0
