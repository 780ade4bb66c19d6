"""Describing an attention sublayer."""

import math
from typing import NamedTuple

from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.transformer.flow import REGROUPING, Flow, Linear, Unusual
from shardsat.step.transformer.parts import Attention, Latent, Norm


class _Projection(NamedTuple):
    """The way from the sublayer's input to the queries, the keys or the values."""

    linears: list[Linear]
    norms: list[Norm]
    rotated: int
    scale: float

    @property
    def rank(self) -> int:
        """Of its latent vector, and 0 if it has none."""
        return self.linears[0].inputs if len(self.linears) > 1 else 0


def attention_of(flow: Flow, output: str, normed: str) -> Attention:
    last = flow.linear(output)
    node = last and flow.maker(last.input)
    if not (last and node and node.has(Trait.ATTENTION)):
        raise Unusual("attention that is not followed by one linear layer alone")
    if not node.attrs["causal"] or len(node.inputs) > 3 + node.attrs["has_sinks"]:
        raise Unusual("a mask or a bias of its own on attention's scores")
    queries, keys, values = (_projection(flow, name, normed) for name in node.inputs[:3])
    (_, _, heads, width), key, value = (each.shape for each in node.signature.operands[:3])
    biases = {linear.has_bias for each in (queries, keys, values) for linear in each.linears}
    is_latent = bool(keys.rank)
    if len(biases) > 1 or queries.rotated != keys.rotated or values.rotated or values.scale != 1:
        raise Unusual("queries, keys and values that are made in different ways")
    if not is_latent and (values.norms or len(queries.norms) != len(keys.norms) or value[3] != width):
        raise Unusual("queries, keys and values that are made in different ways")
    return Attention(
        heads=heads,
        key_heads=key[2],
        head_width=width,
        rotated=keys.rotated,
        scale=round((node.attrs["scale"] or width**-0.5) * queries.scale * keys.scale * width**0.5, 6),
        has_qkv_biases=True in biases,
        has_output_bias=last.has_bias,
        norms=(*queries.norms, *keys.norms),
        latent=Latent(queries.rank, keys.rank, value[3]) if is_latent else None,
        window=node.attrs["window"],
        soft_cap=node.attrs["soft_cap"],
        has_sinks=node.attrs["has_sinks"],
        dropout=node.attrs["dropout"],
    )


def _projection(flow: Flow, name: str, normed: str) -> _Projection:
    """Its linear layers are listed from the last."""
    linears, norms, nodes, pending = dict[int, Linear](), [], list[Node](), [name]
    while pending:
        passed, ends = flow.back_from(pending, lambda each: each == normed or flow.linear(each) or flow.norm(each))
        nodes, pending = nodes + passed, []
        for end in (each for each in ends if each != normed):
            if linear := flow.linear(end):
                linears[flow.place(end)] = linear
                pending.append(linear.input)
            elif (norm := flow.norm(end)) and flow.place(end) > flow.place(normed):
                norms.append(norm.norm)
                pending.append(norm.input)
            else:
                raise Unusual("attention that reads something other than its own layer's input")
    turning = [each for each in nodes if each.op == "rotary" or flow.with_constant(each.outputs[0], "multiply")]
    scaling = [each for each in nodes if each.op == "scale" and not each.attrs["bias"]]
    for node in nodes:
        if not (node.op in (*REGROUPING, "add", "subtract", "negative") or node in turning or node in scaling):
            raise Unusual(f"a further op, {node.op}, on its queries, keys or values")
    # A rotation that subtracts works on the two halves apart.
    halves = 1 + any(each.op == "subtract" for each in nodes)
    rotated = max((halves * flow.width(each.outputs[0]) for each in turning), default=0)
    scale = math.prod(each.attrs["scale"] for each in scaling)
    return _Projection([linears[at] for at in sorted(linears, reverse=True)], norms, rotated, scale)
