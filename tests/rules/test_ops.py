"""Each op's shapes, values and gradients against torch, and its legal strategies against NumPy, block by block."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsat import Graph, Mesh
from shardsat.base.deadline import Deadline
from shardsat.encodings.strategies import legal_layouts
from shardsat.rules.ops import OPS
from shardsat.runtime.evaluate import evaluate
from shardsat.runtime.instructions import Compute
from shardsat.runtime.kernels.call import KERNELS
from shardsat.runtime.simulator import Simulator
from shardsat.sharding.layout import REDUCTIONS
from shardsat.step.program import forward_program
from shardsat.step.training import training_program
from tests.oracles import blocks
from tests.support.op_cases import CASES, program_of

BACKWARD_OPS = {
    "chain_rule",
    "update",
    "accumulate",
    "either",
    *(op for op in OPS if op.endswith("_grad") and op != "conv2d_image_grad"),
}
MESHES = [Mesh(a=2), Mesh(a=2, b=2), Mesh(a=3, b=2), Mesh(a=4, b=1)]


def test_no_op_lacks_a_part():
    assert set(OPS) == set(KERNELS)
    assert set(OPS) - set(CASES) == BACKWARD_OPS
    assert [name for name, op in OPS.items() if op.differentiable and not (op.gradient or op.lowering)] == []


@pytest.mark.parametrize("op", CASES)
@settings(max_examples=settings.default.max_examples // 2)
@given(data=st.data())
def test_values_and_gradients_equal_torchs(op, data):
    case = data.draw(CASES[op])
    graph, values = case.build()
    tensors = {name: torch.tensor(value, requires_grad=name in graph.requires_grad) for name, value in values.items()}
    expected = case.reference(*tensors.values())
    output, program = graph.outputs[0], program_of(graph)
    seed = np.random.default_rng(1).normal(size=tuple(expected.shape)) if program.seed else np.ones(())
    ours = evaluate(program, values | ({program.seed: seed} if program.seed else {}))

    assert graph.types[output].shape == tuple(expected.shape)
    np.testing.assert_allclose(ours[output], expected.detach().numpy(), atol=1e-9)
    assert {name: value.shape for name, value in ours.items()} == {name: program.types[name].shape for name in ours}
    if expected.requires_grad:
        expected.backward(torch.tensor(seed))
    for name, tensor in tensors.items():
        assert (f"{name}:grad" in ours) == (tensor.grad is not None)
        if tensor.grad is not None:
            np.testing.assert_allclose(ours[f"{name}:grad"], tensor.grad.numpy(), atol=1e-8)


def computes_the_op(node, strategy, values, mesh):
    rng, count, simulator = np.random.default_rng(2), len(node.inputs), Simulator(mesh)
    cut = [blocks.scatter(values[name], layout, mesh, rng) for name, layout in zip(node.inputs, strategy, strict=False)]
    op = Compute(0, node, strategy, into=(None,) * len(node.outputs))
    results = simulator.compute(op, [simulator.hold(each, 0) for each in cut])
    return all(
        blocks.holds(found.blocks, values[name], layout, mesh)
        for found, name, layout in zip(results, node.outputs, strategy[count:], strict=True)
    )


@pytest.mark.parametrize("op", CASES)
@settings(max_examples=settings.default.max_examples // 5)
@given(data=st.data())
def test_legal_strategies_compute_the_op_and_its_gradient(op, data):
    graph, given_values = data.draw(CASES[op]).build()
    mesh, program = data.draw(st.sampled_from(MESHES)), program_of(graph)
    values = evaluate(program, given_values)
    nodes = [
        node for node in [*graph.nodes, *(step.node for step in program.steps)] if set(node.outputs) <= set(values)
    ]
    assert nodes
    for node in {node.signature: node for node in nodes}.values():
        arriving = tuple(REDUCTIONS if operand.is_float else () for operand in node.signature.operands)
        strategies = legal_layouts(node.signature.rule, mesh, True, arriving, Deadline())
        assert len(set(strategies)) == len(strategies) > 0
        for index in np.random.default_rng(3).permutation(len(strategies))[:25]:
            assert computes_the_op(node, strategies[index], values, mesh), (node.op, *map(str, strategies[index]))


def test_the_block_oracle_notices_a_dropped_partial():
    graph, mesh = Graph(), Mesh(a=2)
    graph.output(graph.op("matmul", graph.input("x", [2, 4]), graph.input("y", [4, 2])))
    values = evaluate(forward_program(graph), {"x": np.ones((2, 4)), "y": np.ones((4, 2))})
    node = graph.nodes[0]
    (strategy,) = (s for s in legal_layouts(node.signature.rule, mesh, False, ((), ()), Deadline()) if s[2].partial)
    assert computes_the_op(node, strategy, values, mesh)
    assert not computes_the_op(node, (*strategy[:2], strategy[2].reduced(("a",))), values, mesh)


def one_op(op, shapes, **attrs):
    graph = Graph()
    names = [graph.input(f"x{index}", shape, "f64", requires_grad=True) for index, shape in enumerate(shapes)]
    graph.output(graph.op(op, *names, name="y", **attrs))
    return graph


def test_a_repeated_result_label_fills_a_diagonal():
    x, seed = np.arange(6.0).reshape(3, 2), np.arange(9.0).reshape(3, 3)
    values = evaluate(training_program(one_op("einsum", [[3, 2]], equation="ij->ii"), "sgd"), {"x0": x, "y:grad": seed})
    np.testing.assert_array_equal(values["y"], np.diag([1, 5, 9]))
    np.testing.assert_array_equal(values["x0:grad"], [[0, 0], [4, 4], [8, 8]])


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "rule"),
    [
        ("matmul", [[2, 3], [4, 3]], {"trans_y": True}, "m k, n k -> m n"),
        ("einsum", [[3, 3], [1, 4]], {"equation": "ii, ij"}, "i i, 1 j -> j; whole i"),
        ("reshape", [[8, 6]], {"shape": [2, 24]}, "(f0 f1) f2 -> f0 (f1 f2)"),
        ("reshape", [[6, 4]], {"shape": [4, 6]}, "(f0 f1) f4 -> (f0 f2) f3; whole f1 f2 f3 f4"),
        ("tile", [[4, 6]], {"repeat_times": [2]}, "d0 d1 -> d0 new_d1; whole d1 new_d1"),
    ],
)
def test_rules_print_as_one_line(op, shapes, attrs, rule):
    assert str(one_op(op, shapes, **attrs).nodes[0].signature.rule) == rule


def test_a_tied_weight_sums_its_gradients_and_a_frozen_one_has_none():
    graph = Graph()
    table, frozen = graph.parameter("table", [3, 2], "f64"), graph.parameter("frozen", [2], "f64", requires_grad=False)
    hidden = graph.op("multiply", graph.op("embedding", graph.input("ids", [1], "i64"), table), frozen)
    graph.output(graph.op("sum", graph.op("matmul", hidden, graph.op("transpose", table))))
    program = training_program(graph, "adam")
    values = evaluate(
        program, {"table": np.array([[1, 2], [3, 4], [5, 6]]), "frozen": np.ones(2), "ids": np.array([1])}
    )
    np.testing.assert_array_equal(values["table:grad"], [[3, 4], [3 + 9, 4 + 12], [3, 4]])
    assert program.trained == {"table:grad": "table"}
    assert not any(name.startswith("frozen:grad") for name in program.types)


def test_random_numbers_are_even_and_unrelated_across_places_seeds_and_draws():
    graph = Graph()
    graph.output(*(graph.op("random_uniform", shape=[300, 300], seed=seed) for seed in (0, 1)))
    now, later = (evaluate(forward_program(graph), {}, draw) for draw in (0, 1))
    first, second = (now[name] for name in graph.outputs)
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx([9000] * 10, rel=0.04)
    for other in (second, later[graph.outputs[0]], np.roll(first, 1, 0), np.roll(first, 1, 1), first.T):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


def test_attention_dropout_keeps_the_mean_and_has_the_gradient_of_its_own_mask():
    graph, rng = one_op("flash_attention", [[2, 32, 4, 2]] * 3, dropout=0.25, seed=7), np.random.default_rng(0)
    program, given_values = (
        training_program(graph, "sgd"),
        {name: rng.normal(size=(2, 32, 4, 2)) for name in graph.inputs},
    )
    averaged = evaluate(program, given_values | {"x2": np.ones((2, 32, 4, 2))})["y"]
    assert averaged.std() > 0.05 and averaged.mean() == pytest.approx(1, abs=0.03)
    for name in graph.inputs:
        nudge = 1e-6 * rng.normal(size=(2, 32, 4, 2))
        before, after = (evaluate(program, given_values | {name: given_values[name] + step}) for step in (0, nudge))
        assert (after["y"] - before["y"]).sum() == pytest.approx((before[f"{name}:grad"] * nudge).sum(), rel=1e-3)
