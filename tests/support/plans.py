"""Small models and plans for the tests that run them."""

import warnings

import numpy as np

import shardsat
from shardsat.frontends import builtin
from shardsat.frontends.sizes import Sizes
from shardsat.runtime.evaluate import evaluate
from shardsat.step.program import forward_program
from shardsat.step.training import training_program
from tests.oracles import costs
from tests.support.problems import TOY


def small_model(name, dtype="f32", train=True, layers=2):
    sizes = Sizes.checked(4, 8, layers, dtype, train)
    if name == "mlp":
        return builtin.mlp(name, sizes, hidden=8, feed_forward=16)
    if name == "gpt2":
        return builtin.gpt2(builtin.Gpt2Shape(2, 16, 4, vocabulary=24, positions=8), name, sizes)
    experts = {"experts": 4} if name == "mixtral" else {}
    return builtin.llama(builtin.LlamaShape(2, 16, 24, 4, key_heads=2, vocabulary=24, **experts), name, sizes)


def plan_of(graph, mesh=None, **options):
    with warnings.catch_warnings(action="ignore", category=shardsat.Notice):
        return shardsat.plan(graph, mesh, **{"hardware": TOY, "threads": 1, "gap": 0.05} | options)


def arrays_for(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(size=tensor.shape) / 3 if tensor.is_float else rng.integers(24, size=tensor.shape)
        for name in graph.inputs + graph.parameters
        for tensor in [graph.types[name]]
    }


def assert_unsharded_results(plan, arrays, outputs, tolerance=1e-9):
    program = training_program(plan.graph, "sgd") if plan.options.train else forward_program(plan.graph)
    expected = evaluate(program, arrays)
    assert set(outputs) == {*program.outputs, *program.trained}
    for name, found in outputs.items():
        np.testing.assert_allclose(found, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def tour(mesh, shape, stops, seed=0, costs_name="measured"):
    """A plan that takes tensors between random layouts, partial ones too, and so uses every kind of collective."""
    rng, graph, pins = np.random.default_rng(seed), shardsat.Graph(), {}
    mesh = shardsat.Mesh(mesh)
    whole = costs.layouts(shape, mesh, True, ())
    for stop in range(stops):
        partial = costs.layouts(shape, mesh, True, (("sum", "avg", "max", "min")[stop // 2 % 4],))
        graph.output(graph.op("identity", graph.input(f"x{stop}", shape, "f64"), name=f"y{stop}"))
        for name, choices in ((f"x{stop}", partial if stop % 2 else whole), (f"y{stop}", whole)):
            pins[name] = choices[rng.integers(len(choices))]
    return plan_of(graph, mesh, pins=pins, co_shard=True, costs=costs_name)
