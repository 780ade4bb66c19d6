"""Random applications of every forward op, each with the same computation written in torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from shardsat import Graph, register_kernel
from shardsat.rules.ops import OPS
from shardsat.runtime.evaluate import evaluate
from shardsat.step.program import forward_program
from shardsat.step.training import training_program

SIZES = st.sampled_from([1, 2, 3, 4, 4, 6])
CASES = {}
POSITIVE = ("log", "log1p", "sqrt", "rsqrt", "pow", "power", "acosh")
RANGES = {**dict.fromkeys(("asin", "acos", "atanh", "tan"), (0.2, 0.8)), "acosh": (1.5, 3)}


@dataclass
class Case:
    op: str
    operands: list
    """A shape for a float operand, or Ints."""
    reference: Callable
    attrs: dict = field(default_factory=dict)
    result: int = 0
    frozen: tuple = ()

    def build(self):
        graph, values, rng = Graph(), {}, np.random.default_rng(0)
        for index, operand in enumerate(self.operands):
            name = f"x{index}"
            if isinstance(operand, Ints):
                graph.input(name, operand.shape, operand.dtype)
                values[name] = np.asarray(rng.integers(operand.below, size=operand.shape)).astype(operand.dtype_numpy)
            else:
                graph.input(name, operand, "f64", requires_grad=index not in self.frozen)
                signs = 1 if self.op in POSITIVE else rng.choice([-1, 1], size=tuple(operand))
                values[name] = np.asarray(signs * rng.uniform(*RANGES.get(self.op, (0.5, 1.5)), size=tuple(operand)))
        graph.output(graph.multi_op(self.op, list(values), self.attrs)[self.result])
        return graph, values


@dataclass
class Ints:
    shape: list
    below: int
    dtype: str = "i64"

    @property
    def dtype_numpy(self):
        return bool if self.dtype == "bool" else np.int64


def program_of(graph):
    trainable = graph.requires_grad and graph.types[graph.outputs[0]].is_float and OPS[graph.nodes[0].op].differentiable
    return training_program(graph, "sgd") if trainable else forward_program(graph)


def case(*ops):
    def register(function):
        CASES.update({op: st.composite(function)(op) for op in ops})
        return function

    return register


def shapes(least=0, most=3):
    return st.lists(SIZES, min_size=least, max_size=most)


def stretched(draw, shape):
    """A shape that broadcasts to `shape`."""
    return [size if draw(st.integers(0, 3)) else 1 for size in shape[draw(st.integers(0, len(shape))) :]]


def shape_and_axis(draw):
    shape = draw(shapes(1))
    return shape, draw(st.integers(-len(shape), len(shape) - 1))


def with_size(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


RENAMED = {
    "silu": F.silu,
    "softplus": F.softplus,
    "power": torch.pow,
    "identity": lambda x: x,
    "stop_gradient": torch.detach,
    "floor_divide": lambda x, y: x.detach() // y.detach(),
    "equal": torch.eq,
    "less_than": torch.lt,
    "greater_than": torch.gt,
}


@case("exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt", "sin", "cos", "silu", "relu", "abs", "negative")
@case("logical_not", "identity", "stop_gradient", "erf", "log1p", "expm1", "atan")
@case("softplus", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")
@case("floor", "ceil", "round", "trunc", "sign")
def unary(draw, op):
    function = RENAMED.get(op) or getattr(torch, op)
    return Case(op, [draw(shapes())], function if OPS[op].differentiable else lambda x: function(x.detach()))


@case("add", "subtract", "multiply", "divide", "maximum", "minimum", "logical_and", "logical_or", "power", "remainder")
@case("floor_divide", "equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
def binary(draw, op):
    shape = draw(shapes())
    return Case(op, draw(st.permutations([shape, stretched(draw, shape)])), RENAMED.get(op) or getattr(torch, op))


@case("gelu", "scale", "pow", "cast")
def with_attrs(draw, op):
    flag, power = draw(st.booleans()), draw(st.sampled_from([0.0, 1.0, 2.0, 3.0, -0.5]))
    attrs, reference = {
        "gelu": ({"approximate": flag}, lambda x: F.gelu(x, approximate="tanh" if flag else "none")),
        "scale": ({"scale": power, "bias": 2.0 * flag}, lambda x: power * x + 2 * flag),
        "pow": ({"exponent": power}, lambda x: x**power),
        "cast": ({"dtype": "f32" if flag else "i64"}, lambda x: x if flag else x.long()),
    }[op]
    return Case(op, [draw(shapes())], reference, attrs)


@case("where", "masked")
def selecting(draw, op):
    shape = draw(shapes())
    mask = Ints(stretched(draw, shape), 2, "bool")
    if op == "where":
        return Case(op, [mask, stretched(draw, shape), shape], torch.where)
    return Case(op, [shape, mask], lambda x, keep: 3 * x * keep, {"scale": 3.0})


@case("with_slope")
def with_slope(draw, op):
    shape = draw(shapes())
    return Case(op, [shape] * 3, lambda value, x, slope: value + slope.detach() * (x - x.detach()), frozen=(2,))


@case("selective_scan")
def selective_scan(draw, op):
    batch, time, channels, states = (draw(SIZES) for _ in range(4))

    def reference(x, step, rate, write, read):
        state, found = 0, []
        for at in range(time):
            state = (step[:, at, :, None] * rate).exp() * state + (step * x)[:, at, :, None] * write[:, at, None]
            found.append((state * read[:, at, None]).sum(-1))
        return torch.stack(found, 1)

    return Case(op, [*[[batch, time, channels]] * 2, [channels, states], *[[batch, time, states]] * 2], reference)


@case("linear_attention")
def linear_attention(draw, op):
    batch, time, groups, members, width, values = (draw(st.sampled_from([1, 2, 2, 3])) for _ in range(6))
    delta, by_row, heads = draw(st.booleans()), draw(st.booleans()), [batch, time, groups * members]

    def reference(query, key, value, decay, strength):
        query, key = (each.repeat_interleave(members, 2)[..., None] for each in (query, key))
        state, found = torch.zeros(batch, groups * members, width, values, dtype=value.dtype), []
        for at in range(time):
            state = decay[:, at].reshape(batch, groups * members, -1, 1).exp() * state
            news = value[:, at, :, None] - delta * key[:, at].mT @ state
            state = state + strength[:, at, :, None, None] * key[:, at] @ news
            found.append((query[:, at] * state).sum(2))
        return torch.stack(found, 1)

    shapes = [*[[batch, time, groups, width]] * 2, [*heads, values], heads + [width] * by_row, heads]
    return Case(op, shapes, reference, {"delta": delta, "chunk": draw(st.sampled_from([1, 2, 64]))})


@case("einsum")
def einsum(draw, op):
    sizes = {label: draw(SIZES) for label in "ijkL"}
    batch = draw(shapes(0, 2)) if draw(st.booleans()) else None
    terms, operands = [], []
    for _ in range(draw(st.integers(1, 3))):
        term = draw(st.text("ijkL", max_size=3))
        own = {label: sizes[label] if draw(st.integers(0, 4)) else 1 for label in term}
        leading = [] if batch is None else stretched(draw, batch)
        terms.append(("" if batch is None else "...") + term)
        operands.append(leading + [own[label] for label in term])
    equation = " , ".join(terms)
    if draw(st.booleans()):
        labels = draw(st.permutations(sorted(set(equation) & set(sizes))))
        equation += f" -> {'...' * draw(st.booleans())}{''.join(labels[: draw(st.integers(0, 3))])}"
    return Case(op, operands, lambda *xs: torch.einsum(equation, *xs), {"equation": equation})


@case("matmul")
def matmul(draw, op):
    batch, (m, k, n) = draw(shapes(0, 2)), draw(shapes(3))
    flips = draw(st.booleans()), draw(st.booleans())
    operands = [
        stretched(draw, batch) + (core[::-1] if flip else core) if draw(st.integers(0, 3)) else [k]
        for core, flip in zip(([m, k], [k, n]), flips, strict=True)
    ]

    def reference(*xs):
        return torch.matmul(*(x.mT if flip and x.ndim > 1 else x for x, flip in zip(xs, flips, strict=True)))

    return Case(op, operands, reference, dict(zip(("trans_x", "trans_y"), flips, strict=True)))


@case("tile")
def tile(draw, op):
    repeats = draw(st.lists(st.integers(1, 3), max_size=4))
    return Case(op, [draw(shapes())], lambda x: x.tile(repeats), {"repeat_times": repeats})


@case("sum", "mean", "max", "min")
def reduction(draw, op):
    shape, keep = draw(shapes(1)), draw(st.booleans())
    axes = draw(st.lists(st.integers(-len(shape), -1), unique=True))
    function = getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))
    return Case(op, [shape], lambda x: function(x, axes or list(range(x.ndim)), keep), {"axis": axes, "keepdim": keep})


@case("softmax", "argmax", "cumsum")
def along_axis(draw, op):
    shape, axis = shape_and_axis(draw)
    if op == "cumsum" and draw(st.booleans()):
        return Case(op, [shape], lambda x: x.flatten().cumsum(0), {"flatten": True})
    return Case(op, [shape], lambda x: getattr(torch, op)(x, axis), {"axis": axis})


@case("reshape")
def reshape(draw, op):
    factors = draw(st.lists(st.sampled_from([1, 2, 2, 3, 4]), max_size=5))

    def grouped(order):
        cuts = sorted(draw(st.lists(st.integers(0, len(order)), max_size=2)))
        return [math.prod(order[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    target = grouped(draw(st.permutations(factors)))
    return Case(op, [grouped(factors)], lambda x: x.reshape(target), {"shape": [-1, *target[1:]]})


@case("squeeze", "unsqueeze", "flatten")
def reshaping(draw, op):
    shape, axis = shape_and_axis(draw)
    attrs = {"start_axis": axis} if op == "flatten" else {"axis": [axis]}
    return Case(op, [shape], lambda x: getattr(torch, op)(x, axis), attrs)


@case("transpose")
def transpose(draw, op):
    shape = draw(shapes())
    perm = draw(st.permutations(range(len(shape))))
    return Case(op, [shape], lambda x: x.permute(perm), {"perm": perm})


@case("expand")
def expand(draw, op):
    shape = draw(shapes())
    return Case(op, [stretched(draw, shape)], lambda x: x.expand(shape), {"shape": shape})


@case("slice")
def slicing(draw, op):
    shape, axis = shape_and_axis(draw)
    start = draw(st.integers(-shape[axis], shape[axis] - 1))
    if draw(st.booleans()):
        attrs = {"axes": [axis], "starts": [start], "ends": [start + 1 or 99], "decrease_axis": [axis]}
        return Case(op, [shape], lambda x: x.select(axis, start), attrs)
    length = shape[axis] - start % shape[axis]
    return Case(op, [shape], lambda x: x.narrow(axis, start, length), {"axes": [axis], "starts": [start], "ends": [99]})


@case("pad")
def pad(draw, op):
    shape, value = draw(shapes(1)), draw(st.sampled_from([0.0, 5.0]))
    pairs = [draw(st.sampled_from([(0, 0), (0, 0), (1, 1), (0, 2)])) for _ in shape]
    return Case(op, [shape], lambda x: F.pad(x, sum(pairs[::-1], ()), value=value), {"paddings": pairs, "value": value})


@case("dequantise")
def dequantise(draw, op):
    """In 8 bits each element has a byte, and the block's last is their scale."""
    rows, blocks, block = draw(SIZES), draw(SIZES), draw(SIZES)

    def expanded(stored):
        return ((stored[..., :-1].double() - 0.5) * (1 + stored[..., -1:]) / block).reshape(rows, -1)

    attrs = {"codes": "int8", "block": block, "dtype": "f64"}
    return Case(op, [Ints((rows, blocks, block + 1), 5)], expanded, attrs)


@case("unpad")
def unpad(draw, op):
    (shape, axis), blocks, kept, extra = shape_and_axis(draw), draw(SIZES), draw(SIZES), draw(st.integers(0, 2))
    places = [block * (kept + extra) + at for block in range(blocks) for at in range(kept)]
    attrs = {"axis": axis, "stored": kept + extra, "kept": kept}
    operand = with_size(shape, axis, blocks * (kept + extra))
    return Case(op, [operand], lambda x: x.index_select(axis, torch.tensor(places)), attrs)


@case("concat", "stack")
def joining(draw, op):
    shape, axis = shape_and_axis(draw)
    operands = [with_size(shape, axis, size) if op == "concat" else shape for size in draw(shapes(1))]
    return Case(op, operands, lambda *xs: getattr(torch, op)(xs, axis), {"axis": axis})


@case("split", "split_with_num")
def splitting(draw, op):
    (shape, axis), sections = shape_and_axis(draw), draw(shapes(1))
    sections = sections if op == "split" else sections[:1] * len(sections)
    attrs = {"sections": [-1, *sections[1:]]} if op == "split" else {"num": len(sections)}
    result = draw(st.integers(0, len(sections) - 1))
    operand = with_size(shape, axis, sum(sections))
    return Case(op, [operand], lambda x: x.split(sections, axis)[result], {"axis": axis, **attrs}, result)


@case("embedding")
def embedding(draw, op):
    rows, padding = draw(SIZES), draw(st.sampled_from([-1, 0]))

    def reference(ids, table):
        return table[ids] * (ids != padding)[..., None]

    return Case(op, [Ints(draw(shapes(0, 2)), rows), [rows, draw(SIZES)]], reference, {"padding_idx": padding})


@case("gather", "take_along_axis")
def gathering(draw, op):
    shape, axis = shape_and_axis(draw)
    if op == "gather":
        index, before = Ints(draw(shapes(0, 2)), shape[axis]), (slice(None),) * (axis % len(shape))
        return Case(op, [shape, index], lambda x, picks: x[(*before, picks)], {"axis": axis})
    index = Ints(with_size(shape, axis, draw(SIZES)), shape[axis])
    return Case(op, [shape, index], lambda x, picks: x.gather(axis, picks), {"axis": axis})


@case("cross_entropy_with_softmax")
def cross_entropy(draw, op):
    (shape, axis), soft, result = shape_and_axis(draw), draw(st.booleans()), draw(st.integers(0, 1))

    def reference(logits, label):
        logs = logits.log_softmax(axis)
        loss = -(logs * label).sum(axis, keepdim=True) if soft else -logs.gather(axis, label) * (label != 1)
        return (logs.exp(), loss)[result]

    label = shape if soft else Ints(with_size(shape, axis, 1), shape[axis])
    return Case(op, [shape, label], reference, {"axis": axis, "soft_label": soft, "ignore_index": 1}, result)


@case("layer_norm", "rms_norm")
def norm(draw, op):
    shape, axis = shape_and_axis(draw)
    normed = shape[axis:] if op == "layer_norm" else shape[-1:]
    weights = [[math.prod(normed)]] * draw(st.integers(0, 2 if op == "layer_norm" else 1))

    def reference(x, *flat):
        return getattr(F, op)(x, normed, *(weight.reshape(normed) for weight in flat), eps=0.01)

    return Case(
        op, [shape, *weights], reference, {"epsilon": 0.01} | ({"begin_norm_axis": axis} if op == "layer_norm" else {})
    )


@case("flash_attention")
def attention(draw, op):
    batch, queries, keys, groups, members, width = (draw(st.sampled_from([1, 2, 4])) for _ in range(6))
    heads, values = groups * members, draw(st.sampled_from([width, 2]))
    operands = [[batch, queries, heads, width], [batch, keys, groups, width], [batch, keys, groups, values]]
    causal, has_sinks, cap = draw(st.booleans()), draw(st.booleans()), draw(st.sampled_from([None, None, 0.7]))
    window = draw(st.sampled_from([None, 2, 1])) if causal and queries <= keys else None
    has_mask = not causal and draw(st.booleans())
    operands += [stretched(draw, [batch, heads, queries, keys])] * has_mask + [[heads]] * has_sinks

    def reference(query, key, value, *others):
        key, value = (each.repeat_interleave(members, 2) for each in (key, value))
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(width)
        scores = (cap * (scores / cap).tanh() if cap else scores) + (others[0] if has_mask else 0)
        if causal:
            scores = scores.masked_fill(torch.ones(queries, keys).tril().triu(1 - (window or 99)) == 0, -math.inf)
        if has_sinks:
            scores = torch.cat([scores, others[-1][:, None, None].expand(batch, heads, queries, 1)], -1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :keys], value)

    attrs = {"causal": causal, "window": window, "soft_cap": cap, "has_sinks": has_sinks}
    return Case(op, operands, reference, attrs, frozen=draw(st.sampled_from([(), (3,)])))


@case("rotary")
def rotary(draw, op):
    shape = draw(shapes(0, 2))
    table = [*stretched(draw, shape), 4]

    def reference(x, cos, sin):
        return x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin

    return Case(op, [[*shape, 4], table, table], reference, frozen=(1, 2))


@case("conv2d", "conv2d_image_grad")
def conv2d(draw, op):
    (batch, channels, features), groups = draw(shapes(3)), draw(st.sampled_from([1, 1, 2, 4]))
    strides, paddings, window, dilations = ([draw(st.integers(least, 2)) for _ in range(2)] for least in (1, 0, 1, 1))
    image, weights = [batch, groups * channels, 4, 5], [groups * features, channels, *window]
    attrs = {"strides": strides, "paddings": paddings, "dilations": dilations, "groups": groups}
    if op == "conv2d":
        return Case(op, [image, weights], lambda x, w: F.conv2d(x, w, None, *attrs.values()), attrs)
    output = list(F.conv2d(torch.zeros(image), torch.zeros(weights), None, *attrs.values()).shape)

    def transposed(y, w):
        return torch.nn.grad.conv2d_input(image, w, y, *attrs.values())

    return Case(op, [output, weights], transposed, attrs | {"size": image[2:]})


@case("max_pool2d", "avg_pool2d")
def pooling(draw, op):
    window, strides = ([draw(st.integers(least, 3)) for _ in range(2)] for least in (2, 1))
    attrs = {"window": window, "strides": strides, "paddings": draw(st.integers(0, 1))}
    return Case(op, [[*draw(shapes(2, 2)), 4, 5]], lambda x: getattr(F, op)(x, *attrs.values()), attrs)


@case("argsort")
def argsort(draw, op):
    (shape, axis), descending = shape_and_axis(draw), draw(st.booleans())
    attrs = {"axis": axis, "descending": descending, "keep": draw(st.integers(1, shape[axis]))}
    return Case(op, [shape], lambda x: x.argsort(axis, descending).narrow(axis, 0, attrs["keep"]), attrs)


@case("scatter_add", "scatter_along_axis")
def scattering(draw, op):
    (shape, axis), size = shape_and_axis(draw), draw(SIZES)
    zeros = torch.zeros(with_size(shape, axis, size), dtype=torch.float64)
    index, function = (
        (Ints([shape[axis]], size), zeros.index_add) if op == "scatter_add" else (Ints(shape, size), zeros.scatter_add)
    )
    return Case(op, [shape, index], lambda x, places: function(axis, places, x), {"axis": axis, "size": size})


@case("experts")
def experts(draw, op):
    tokens, (count, hidden), halves = draw(shapes(1, 2)), draw(shapes(2, 2)), draw(st.integers(1, 2))
    activation = draw(st.sampled_from(["silu", "gelu", "relu"]))

    def reference(x, choice, share, up, down):
        wide = torch.einsum("...d,...khfd->h...kf", x, up[choice])
        active = getattr(F, activation)(wide[0]) * (wide[1] if halves == 2 else 1)
        return torch.einsum("...kf,...kdf,...k->...d", active, down[choice], share)

    routes = [*tokens, 2]
    operands = [[*tokens, 3], Ints(routes, count), routes, [count, halves, hidden, 3], [count, 3, hidden]]
    return Case(op, operands, reference, {"activation": activation})


@case("dispatch", "collect", "longest_queue")
def routing(draw, op):
    """Each queue has a slot for all that its group could send, so none grows."""
    (outer, inner), rows, routes, experts = (
        draw(shapes(2, 2)),
        draw(st.integers(1, 2)),
        draw(st.integers(1, 2)),
        draw(SIZES),
    )
    tokens, queues = [outer * rows, inner, routes], [outer, inner, experts, rows * routes, 2]

    def seats(choice):
        taken = {}
        for at in np.ndindex(*tokens):
            queue = (at[0] // rows, at[1], int(choice[at]))
            taken[queue] = taken.get(queue, -1) + 1
            yield at, (*queue, taken[queue])

    def dispatch(x, choice):
        found = x.new_zeros(queues)
        for token, seat in seats(choice):
            found[seat] = x[token]
        return found

    def collect(served, choice):
        return torch.stack([served[seat] for _, seat in seats(choice)]).view(*tokens, 2)

    def longest(choice):
        return torch.tensor(1 + max(seat[-1] for _, seat in seats(choice)))

    choice = Ints(tokens, experts)
    if op == "dispatch":
        return Case(op, [[*tokens, 2], choice], dispatch, {"shape": queues})
    return Case(op, [queues, choice], collect) if op == "collect" else Case(op, [choice], longest, {"queues": queues})


@case("send")
def send(draw, op):
    return Case(op, [draw(shapes(0))], lambda x: x + 0)


register_kernel("gated_sum", lambda x, y: (x * y).sum(-1), lambda g, x, y: (g[..., None] * y, g[..., None] * x))


@case("custom")
def custom(draw, op):
    shape = draw(shapes(1))
    attrs = {"function": "gated_sum", "rule": "... d, ... d -> ...; linear 0 1"}
    return Case(op, [shape, shape], lambda x, y: (x * y).sum(-1), attrs)


@case("random_uniform")
def uniform(draw, op):
    """No other library has these numbers, so the reference is our unsharded kernel. test_ops checks their spread."""
    case = Case(op, [], None, {"shape": draw(shapes(1)), "seed": draw(st.integers(0, 9))})
    graph = case.build()[0]
    case.reference = lambda: torch.tensor(evaluate(forward_program(graph), {})[graph.outputs[0]])
    return case


@case("full", "arange", "random_mask", "constant")
def constant(draw, op):
    shape = draw(shapes(1))
    attrs, values = {
        "full": ({"shape": shape, "value": 2.5}, torch.full(shape, 2.5)),
        "constant": (
            {"shape": shape, "values": list(range(math.prod(shape)))},
            torch.arange(math.prod(shape)).view(shape),
        ),
        "arange": ({"size": shape[0], "start": 3, "step": 2}, torch.arange(3, 3 + 2 * shape[0], 2)),
        "random_mask": ({"shape": shape, "keep": 1.0}, torch.ones(shape, dtype=torch.bool)),
    }[op]
    return Case(op, [], lambda: values, attrs)
