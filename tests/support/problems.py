"""Small random planning problems."""

import contextlib
import warnings

from hypothesis import strategies as st

from shardsat import Graph, Hardware, InputError, Mesh
from shardsat.planning.building import build_problem
from shardsat.space.options import Options
from shardsat.space.pins import pinnable
from tests.oracles import costs

# So slow that, on tensors of a few elements, computing and communicating both matter.
_QUICK = dict.fromkeys(("kernel_latency", "attention_latency", "collective_latency", "node_ramp"), 3e-8)
_QUICK |= {"host_latency": 1e-6, "step_latency": 1e-7, "peer_latency": 3e-8}
TOY = Hardware("toy", 1e7, 2**30, 6e7, 2, 1e8, 2e-8, 3e7, 1e-7, measured=True, **_QUICK)
DEFAULTS = {"memory": None, "time_limit": None, "gap": 0, "threads": 1, "costs": "peak"}


def problem_of(graph, mesh, pins=(), hardware=TOY, **options):
    with warnings.catch_warnings(action="ignore"):
        return build_problem(graph, mesh, hardware, Options.checked(hardware, pins=pins, **DEFAULTS | options))


@st.composite
def graphs(draw, most_ops, most_rank=2, scale=1):
    sizes = st.sampled_from([size * scale for size in (4, 2, 6, 3, 1)])
    graph = Graph()

    def source(shape):
        name, dtype = f"t{len(graph.types)}", draw(st.sampled_from(["bf16", "f32"]))
        if graph.types and draw(st.booleans()):
            return graph.input(name, shape, dtype, requires_grad=draw(st.booleans()))
        return graph.parameter(name, shape, dtype)

    x = source(draw(st.lists(sizes, min_size=1, max_size=most_rank)))
    for _ in range(draw(st.integers(1, most_ops))):
        shape = graph.types[x].shape
        op = draw(
            st.sampled_from(
                ["matmul", "add", "multiply", "relu", "sum", "mean", "max", "softmax", "transpose", "flatten"]
            )
        )
        operands, attrs = [x], {}
        if op == "matmul":
            operands.append(source([*shape[-1:], *draw(st.lists(sizes, max_size=1))]))
        elif op in ("add", "multiply"):
            alike = [name for name, tensor in graph.types.items() if tensor.shape == shape]
            operands.append(draw(st.sampled_from(alike)) if draw(st.booleans()) else source(shape[-1:]))
        elif op in ("sum", "mean", "max"):
            attrs = {"axis": draw(st.sampled_from([[0], [-1], []]))}
        with contextlib.suppress(InputError):  # The op does not take a 0-d operand.
            x = graph.op(op, *operands, **attrs)
    graph.output(x, *draw(st.lists(st.sampled_from(list(graph.types)), max_size=1)))
    return graph


@st.composite
def questions(draw, most_ops, meshes, most_pins=3, train=None, most_rank=2, scale=1):
    """A graph, a mesh, and keyword arguments for `plan`."""
    graph, mesh = draw(graphs(most_ops, most_rank, scale)), Mesh(draw(st.sampled_from(meshes)))
    options = {
        "train": draw(st.booleans()) if train is None else train,
        "optimizer": draw(st.sampled_from(["adam", "sgd", "none"])),
        "objective": draw(st.sampled_from(["time", "bytes", "memory"])),
        "co_shard": draw(st.booleans()),
        "costs": draw(st.sampled_from(["measured", "peak"])),
    }
    problem, pins = problem_of(graph, mesh, **options), {}
    ports = pinnable(problem.schedule)
    for name in draw(st.lists(st.sampled_from(list(ports)), max_size=most_pins, unique=True)):
        partial = ("sum",) if not name.endswith(":optimizer") and draw(st.integers(0, 4)) == 4 else ()
        pins[name] = draw(
            st.sampled_from(costs.layouts(problem.type_at(ports[name]).shape, mesh, options["co_shard"], partial))
        )
    return graph, mesh, options | {"pins": pins}


@st.composite
def layered_questions(draw, layers):
    """Equal layers over a batch, under the options that repeat, hide or tie their costs."""
    train = draw(st.sampled_from([True, True, False]))
    graph, mesh = Graph(), Mesh("2")
    width = draw(st.sampled_from([1, 2])) if layers == 1 or not train else 1
    x = graph.input("h0", [4, width], "f32", requires_grad=layers > 1)
    for layer in range(1, layers + 1):
        x = graph.op("multiply", x, graph.parameter(f"w{layer}", [width], "f32"), name=f"h{layer}")
    graph.output(x)
    options = {
        "train": train,
        "optimizer": draw(st.sampled_from(["adam", "sgd"])),
        "objective": draw(st.sampled_from(["time", "time", "bytes", "memory"])),
        "microbatches": draw(st.sampled_from([2, 4, 1])) if train else 1,
        "overlap": draw(st.sampled_from(["auto", "auto", 0.3, 1, 0])),
        "costs": draw(st.sampled_from(["measured", "peak"])),
        "tp_overlap": draw(st.booleans()),
    }
    problem, pins = problem_of(graph, mesh, **options), {}
    for name, port in pinnable(problem.schedule).items():
        if draw(st.integers(0, 3)) == 3:
            pins[name] = draw(st.sampled_from(costs.layouts(problem.type_at(port).shape, mesh, False, ())))
    return graph, mesh, options | {"pins": pins}


@st.composite
def chains(draw, layers, most_ops=2, widths=(1, 2), batch=4, ops=("multiply", "tanh", "matmul", "residual")):
    """Layers that may be equal, each with a weight. The first and the last may share theirs."""
    graph, width = Graph(), draw(st.sampled_from(widths))
    x = graph.input("x", [batch, width], "f32")
    forms = st.lists(st.sampled_from(ops), max_size=most_ops - 1)
    usual, is_tied = draw(forms), draw(st.booleans())
    for layer in range(count := draw(layers)):
        entering, tied = x, is_tied and 0 < layer == count - 1
        x = graph.op("matmul", x, "w0" if tied else graph.parameter(f"w{layer}", [width, width], "f32"))
        for op in draw(st.one_of(st.just(usual), st.just(usual), forms)):
            if op in ("multiply", "matmul"):
                x = graph.op(op, x, graph.parameter(f"p{len(graph.types)}", [width] * (1 + (op == "matmul")), "f32"))
            else:
                x = graph.op("add", x, entering) if op == "residual" else graph.op(op, x)
    graph.output(graph.op("mean", x) if draw(st.booleans()) else x)
    return graph
