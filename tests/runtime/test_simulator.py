"""The simulator's moves, bytes and memory, and the completeness of the rules."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardsat
from shardsat import Layout, Mesh
from shardsat.cost.peak import PeakCosts
from shardsat.cost.routes import Cargo, Router
from shardsat.runtime.instructions import Transfer
from shardsat.runtime.simulator import Simulator
from shardsat.sharding.tensor import TensorType
from tests.oracles import blocks, costs
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of, small_model
from tests.support.problems import TOY, questions


@pytest.mark.parametrize(
    ("mesh", "shape", "reduction"),
    [
        ("2x2x2", (8, 8), "sum"),
        ("2x2x2", (2,), "max"),
        ("3x2", (6, 3), "avg"),
        ("4x3", (), "sum"),
        ("4x2", (8,), "min"),
    ],
)
def test_every_pair_of_layouts_moves_correctly_and_sends_the_priced_bytes(mesh, shape, reduction):
    mesh, tensor, rng = Mesh(mesh), TensorType(shape, "bf16"), np.random.default_rng(0)
    router, whole = Router(PeakCosts(mesh, TOY), by_bytes=False), np.asarray(rng.normal(size=shape))
    layouts = costs.layouts(shape, mesh, True, (reduction,))
    for source in layouts:
        start, prices = blocks.scatter(whole, source, mesh, rng), costs.moves_from(tensor, source, mesh, TOY, False)
        for target in layouts:
            if not set(target.partial) <= set(source.partial):
                assert target not in prices
                continue
            simulator = Simulator(mesh)
            moved = simulator.transfer(
                Transfer("x", tensor, router.route(Cargo(tensor), source, target).hops), simulator.hold(start, 2)
            )
            assert blocks.holds(moved.blocks, whole, target, mesh), (str(source), str(target))
            assert simulator.bytes_sent == prices[target][1]


@pytest.mark.parametrize("objective", ["time", "memory"])
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["mlp", "gpt2", "llama"])
def test_built_in_models_compute_their_values_within_the_planned_memory(name, train, objective):
    graph = small_model(name, "bf16", train)
    # The simulator runs collectives in order, so it holds nothing that is in flight beside compute.
    plan, arrays = plan_of(graph, "dp=2,tp=2", train=train, objective=objective, overlap=0, gap=0.2), arrays_for(graph)
    measured = shardsat.run(plan, arrays, dtype="f64")
    assert_unsharded_results(plan, arrays, measured.outputs)
    assert measured.bytes_sent == plan.bytes_sent
    assert measured.peak_memory_bytes <= plan.peak_memory_bytes <= 1.1 * measured.peak_memory_bytes


@given(questions(5, ["2", "2x2", "3x2", "2x1"]))
def test_any_plan_computes_its_graph_within_its_figures(question):
    graph, mesh, options = question
    plan = plan_of(graph, mesh, **options)
    assume(plan.status != "infeasible")
    arrays = arrays_for(graph)
    measured = shardsat.run(plan, arrays, dtype="f64")
    assert_unsharded_results(plan, arrays, measured.outputs)
    assert measured.bytes_sent == plan.bytes_sent
    assert measured.peak_memory_bytes <= plan.peak_memory_bytes
    assert shardsat.verify(shardsat.Plan.from_json(plan.to_json())).failure is None


@st.composite
def small_products(draw):
    """An op, its attributes, its operands' shapes, and the same op in NumPy."""
    op, sizes = draw(st.sampled_from(["einsum", "matmul", "tile"])), st.sampled_from([4, 8])
    if op == "tile":
        repeats = draw(st.lists(st.sampled_from([1, 1, 2, 4]), max_size=2))
        shape = draw(st.lists(sizes, min_size=len(repeats), max_size=2))
        return op, {"repeat_times": repeats}, [shape], lambda x: np.tile(x, repeats)
    if op == "matmul":
        (m, k, n), flip = draw(st.tuples(sizes, sizes, sizes)), draw(st.booleans())
        shapes = [draw(st.sampled_from([[k], [m, k], [4, m, k]])), [n, k] if flip else [k, n]]
        return op, {"trans_y": flip}, shapes, lambda x, y: x @ (y.T if flip else y)
    terms = draw(st.lists(st.text("ijk", min_size=1, max_size=2), min_size=1, max_size=2))
    labels = draw(st.permutations(sorted(set("".join(terms)))))
    equation = f"{','.join(terms)}->{''.join(labels[: draw(st.integers(0, 2))])}"
    return op, {"equation": equation}, [[4] * len(term) for term in terms], lambda *xs: np.einsum(equation, *xs)


@given(small_products(), st.sampled_from(["2", "2x2"]))
def test_every_layout_that_computes_the_op_is_admitted(product, mesh):
    """Except the one kind that the manual lists: a replicated result, called partial by avg, max or min."""
    (op, attrs, shapes, function), mesh, rng = product, Mesh(mesh), np.random.default_rng(0)
    operands = [rng.normal(size=shape) for shape in shapes]
    expected = np.asarray(function(*operands))
    choices = [
        [(at, blocks.scatter(x, at, mesh, rng)) for at in costs.layouts(x.shape, mesh, True, ())] for x in operands
    ]
    results = costs.layouts(expected.shape, mesh, True, ("sum", "avg", "max", "min"))
    working = set()
    for chosen in itertools.product(*choices):
        try:
            found = [np.asarray(function(*own)) for own in zip(*(cut for _, cut in chosen), strict=True)]
        except ValueError:
            continue
        inputs = tuple(layout for layout, _ in chosen)
        for result in results:
            fits = found[0].size * math.prod(map(mesh.pieces, result.dims)) == expected.size
            if fits and blocks.holds(found, expected, result, mesh):
                left_out = result.reduction != "sum" and blocks.holds(found, expected, Layout(result.dims), mesh)
                working |= set() if left_out else {(inputs, (result,))}
    assert working == set(shardsat.strategies(op, shapes, mesh, attrs=attrs, co_shard=True))
