"""Describing a feed-forward sublayer: one MLP, or a mixture of experts."""

import math
from collections.abc import Iterator

from shardsat.rules.ops.definition import Node
from shardsat.step.transformer.flow import REGROUPING, Flow, Unusual
from shardsat.step.transformer.parts import Activation, Mixture, Mlp, Router

_GELU_CUBIC, _QUICK_GELU_SLOPE = 0.044715, 1.702
_CLAMPING = {"where", "greater_than", "less_than", "clip", "minimum", "maximum"}
_OF_EXPERTS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu", "relu": "relu"}


def feed_forward_of(flow: Flow, output: str, normed: str) -> Mlp | Mixture:
    terms = list(_terms(flow, output))
    mixtures = {term: found for term in terms if (found := _routed(flow, term, normed))}
    dense = [term for term in terms if term not in mixtures]
    if not mixtures and len(dense) == 1:
        return _mlp(flow, output, normed)
    if len(mixtures) != 1 or len(dense) > 1:
        raise Unusual("several feed-forward blocks side by side")
    (router, expert), gated = *mixtures.values(), dense and _under_gate(flow, dense[0], normed)
    return Mixture(router, expert, _mlp(flow, gated or dense[0], normed) if dense else None, bool(gated))


def _terms(flow: Flow, name: str) -> Iterator[str]:
    if (node := flow.made_by(name, "add")) and flow.activations.issuperset(node.inputs):
        yield from (term for each in node.inputs for term in _terms(flow, each))
    else:
        yield name


def _under_gate(flow: Flow, name: str, normed: str) -> str | None:
    """What is multiplied by the sigmoid of one number for each token."""
    product = flow.made_by(name, "multiply")
    for gate, gated in (product.inputs, product.inputs[::-1]) if product else ():
        sigmoid = flow.made_by(gate, "sigmoid")
        if (linear := sigmoid and flow.linear(sigmoid.inputs[0])) and (linear.input, linear.outputs) == (normed, 1):
            return gated
    return None


def _mlp(flow: Flow, output: str, normed: str) -> Mlp:
    down = flow.linear(output)
    nodes, ends = flow.back_from([down.input] if down else [], flow.linear)
    ups = [linear for each in ends if (linear := flow.linear(each)) and linear.input == normed]
    widened = sum(each.outputs for each in ups)
    if not down or len(ups) != len(ends) or widened not in (down.inputs, 2 * down.inputs):
        raise Unusual("a feed-forward block other than two linear layers with an activation between them")
    if any(each.has_bias != down.has_bias for each in ups):
        raise Unusual("biases on only some of an MLP's linear layers")
    is_gated = widened > down.inputs
    mlp = Mlp(down.inputs, _activation(nodes, is_gated), is_gated, down.has_bias)
    if mlp.activation != "quick_gelu":
        return mlp
    limits = [
        abs(constant.attrs["value"])
        for node in nodes
        for name in node.inputs
        if node.op in _CLAMPING and (constant := flow.made_by(name, "full"))
    ]
    offset = sum(node.attrs["bias"] for node in nodes if node.op == "scale")
    return mlp._replace(clamp=max(limits, default=None), offset=offset)


def _activation(nodes: list[Node], is_gated: bool) -> Activation:
    ops = {each.op for each in nodes}.difference(REGROUPING, ["multiply"])
    factors = [each.attrs["scale"] for each in nodes if each.op == "scale"]
    squares = any(each.op == "square" or each.attrs.get("exponent") == 2 for each in nodes)
    has_product = sum(each.op == "multiply" for each in nodes) > is_gated
    if ops == {"silu"} or (ops == {"sigmoid"} and has_product):
        return "silu"
    if ops == {"gelu"} or (ops <= {"scale", "pow", "add", "tanh"} and _GELU_CUBIC in factors):
        return "gelu"
    if ops <= {"scale", "add", "erf"} and "erf" in ops:
        return "gelu"
    if ops - _CLAMPING == {"scale", "sigmoid"} and _QUICK_GELU_SLOPE in factors:
        return "quick_gelu"
    if ops - {"pow", "square"} == {"relu"} and (squares or len(ops) == 1):
        return "squared_relu" if squares or has_product else "relu"
    raise Unusual(f"an activation made of {', '.join(sorted(ops)) or 'no op'}")


def _routed(flow: Flow, name: str, normed: str) -> tuple[Router, Mlp] | None:
    if node := flow.made_by(name, "experts"):
        tokens, choice, share, up, _ = node.inputs
        _, halves, width, _ = flow.graph.types[up].shape
        expert = Mlp(width, _OF_EXPERTS[node.attrs["activation"]], gated=halves == 2)
    elif (total := flow.made_by(name, "sum")) and (product := flow.made_by(total.inputs[0], "multiply")):
        collected, share = sorted(product.inputs, key=lambda each: not flow.made_by(each, "collect"))
        if not (collecting := flow.made_by(collected, "collect")):
            return None
        queues = flow.back_from(collecting.inputs[:1], lambda each: flow.made_by(each, "dispatch"))[1][0]
        if not (dispatch := flow.made_by(queues, "dispatch")):
            return None
        (tokens, choice), expert = dispatch.inputs, _mlp(flow, collecting.inputs[0], queues)
    else:
        return None
    if flow.source(tokens) != normed:
        raise Unusual("experts that read something other than their layer's input")
    return _router(flow, choice, share, normed), expert


def _router(flow: Flow, choice: str, share: str, normed: str) -> Router:
    nodes, ends = flow.back_from([choice, share], flow.linear)
    linear = flow.linear(ends[0])
    weighing = flow.back_from([share], lambda each: flow.made_by(each, "take_along_axis"))[0]
    ops, sorts = {each.op for each in nodes}, [each for each in nodes if each.op == "argsort"]
    is_plain = {each.op for each in weighing} <= {"softmax", "sum", "divide", "scale"}
    if not (len(ends) == 1 and linear and linear.input == normed and sorts and is_plain):
        raise Unusual("a router other than one linear layer whose best scores weigh the experts")
    if len(ops & {"softmax", "sigmoid"}) != 1:
        raise Unusual("a router that scores by neither softmax nor sigmoid alone")
    # Where there are groups, the sort before the last one chooses among them.
    groups = flow.width(sorts[-2].inputs[0]) if sorts[1:] else 1
    chosen_groups = flow.width(sorts[-2].outputs[0]) if sorts[1:] else 1
    return Router(
        experts=linear.outputs,
        routes=flow.width(choice),
        score="sigmoid" if "sigmoid" in ops else "softmax",
        normalises=any(each.op in ("softmax", "divide") for each in weighing),
        factor=math.prod(each.attrs["scale"] for each in weighing if each.op == "scale"),
        groups=groups if chosen_groups < groups else 1,
        chosen_groups=chosen_groups if chosen_groups < groups else 1,
        has_bias=linear.has_bias,
        has_balancing_bias=any(flow.with_constant(each.outputs[0], "add") for each in nodes),
    )
