"""Recomputation, microbatches, the gradients' dtype, overlap, tied layers, and users' own constraints and rules."""

import itertools

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, InputError, Mesh, Notice
from shardsat.step.layers import layer_stacks
from shardsat.step.program import forward_program
from tests.oracles import costs
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of, small_model
from tests.support.problems import questions

EVERYTHING = {"recompute": "block", "microbatches": 2, "reduce_dtype": "f64", "overlap": 0.3}


@pytest.mark.parametrize("name", ["mlp", "llama"])
@pytest.mark.parametrize("options", [*({key: value} for key, value in EVERYTHING.items()), EVERYTHING], ids=str)
def test_the_values_stay_those_of_the_plain_step_and_the_figures_are_measured(name, options):
    graph = small_model(name, layers=3)
    plan, arrays = plan_of(graph, "dp=2,tp=2", train=True, **options), arrays_for(graph)
    measured = shardsat.run(plan, arrays, dtype="f64")
    assert_unsharded_results(plan, arrays, measured.outputs)
    assert measured.bytes_sent == plan.bytes_sent == sum(each.bytes_sent for each in plan.collectives)
    assert measured.peak_memory_bytes <= plan.peak_memory_bytes <= 1.1 * measured.peak_memory_bytes
    assert shardsat.verify(shardsat.Plan.from_json(plan.to_json())).failure is None


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_the_back_ends_honour_them_with_dropout_too(backend):
    graph = small_model("gpt2", "f64")
    plan, arrays = plan_of(graph, "dp=2", train=True, pins={"input_ids": "[dp, -]"}, **EVERYTHING), arrays_for(graph)
    simulated = shardsat.run(plan, arrays, seed=3).outputs
    found = shardsat.run(plan, arrays, backend, seed=3).outputs
    assert found.keys() == simulated.keys() >= {f"{name}:grad" for name in graph.parameters}
    for name in found:
        np.testing.assert_allclose(found[name], simulated[name], atol=1e-9, err_msg=name)


@given(questions(3, ["2", "2x2"], most_pins=0, train=True), st.data())
@settings(max_examples=settings.default.max_examples // 2)
def test_both_encodings_agree_under_any_options(question, data):
    graph, mesh, options = question
    options |= {key: value for key, value in EVERYTHING.items() if data.draw(st.booleans())}
    try:
        table = plan_of(graph, mesh, gap=0, **options)
    except InputError as error:
        assert "microbatches" in str(error)
        reject()
    assert plan_of(graph, mesh, gap=0, encoding="direct", **options).cost == table.cost
    assert shardsat.verify(table).failure is None


@pytest.mark.parametrize(("name", "length"), [("mlp", 3), ("gpt2", 23), ("llama3-8b", 20)])
@pytest.mark.parametrize("layers", [2, 7])
def test_layers_are_found_from_structure(name, length, layers):
    program = forward_program(shardsat.load_model(name, train=True, layers=layers))
    (stack,) = layer_stacks(program)
    last = program.steps[stack.start + stack.length - 1].node.outputs[0]
    assert (stack.layers, stack.length, last) == (layers, length, "block.0.output")


def test_recomputing_costs_a_forward_pass_and_saves_activations():
    graph = shardsat.load_model("llama3-8b", train=True, layers=8, batch=4)
    plain, lean = (
        shardsat.compare(graph, "1", train=True, memory=None, recompute=each).plan for each in ("none", "block")
    )
    assert 1.15 < lean.compute_seconds / plain.compute_seconds < 4 / 3
    assert lean.memory["activations"] < plain.memory["activations"] * 0.75
    assert [name for name in lean.tensors if name.startswith("block.3.") and name.endswith(":saved")] == [
        "block.3.output:saved"
    ]


def test_microbatches_reduce_gradients_once_or_each_time_as_the_layout_demands():
    graph, job = (
        shardsat.load_model("mlp", batch=64),
        {"train": True, "optimizer": "sgd", "microbatches": 4, "overlap": 0},
    )
    weight_bytes, pins = 2 * 4096 * 16384 * 2, {"x": "[dp, -, -]", "*.weight": "[-, -]"}
    once = shardsat.plan(graph, "dp=8", pins=pins, **job)
    each_time = shardsat.plan(graph, "dp=8", pins=pins | {"*.weight:grad": "[dp, -]"}, **job)
    whole = shardsat.plan(graph, "dp=8", pins=pins, train=True, optimizer="sgd")
    assert once.bytes_sent == whole.bytes_sent == 2 * weight_bytes * 7 // 8
    assert each_time.bytes_sent == (4 + 1) * weight_bytes * 7 // 8
    assert once.memory["activations"] < whole.memory["activations"] / 3
    assert whole.compute_seconds < once.compute_seconds < 1.1 * whole.compute_seconds  # Adding up takes time too.


def loss_graph(*ops):
    graph = Graph()
    x = graph.op("matmul", graph.input("x", [8, 4], "f64"), graph.parameter("w", [4, 4], "f64"), name="h")
    for op, others, attrs in ops:
        x = graph.op(op, x, *others, **attrs)
    graph.output(x)
    return graph


@pytest.mark.parametrize(
    "ops",
    [
        [("sum", [], {})],
        [("sum", [], {}), ("scale", [], {"scale": 1 / 8})],
        [("mean", [], {"axis": 0})],
        [("transpose", [], {}), ("flatten", [], {})],
    ],
)
def test_sums_means_and_moved_batch_dims_come_out_as_for_the_whole_batch(ops):
    graph = loss_graph(*ops)
    plan, arrays = plan_of(graph, "a=2", train=True, microbatches=4), arrays_for(graph)
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays).outputs)


@pytest.mark.parametrize(
    ("ops", "count", "message"),
    [
        ([], 3, "'x' has 8 examples"),
        ([("softmax", [], {"axis": 0})], 2, "softmax .* needs all of the batch"),
        ([("matmul", ["h"], {"trans_y": True})], 2, "examples meet each other"),
        ([("max", [], {})], 2, "neither a sum nor a mean"),
    ],
)
def test_a_batch_that_cannot_be_cut_is_refused(ops, count, message):
    with pytest.raises(InputError, match=message):
        plan_of(loss_graph(*ops), "a=2", train=True, microbatches=count)


def test_gradients_are_reduced_in_their_own_dtype():
    graph = shardsat.load_model("gpt2", train=True, layers=1)
    pins = {name: shardsat.Layout.replicated(graph.types[name].rank) for name in graph.parameters}
    narrow, wide = (
        shardsat.plan(graph, "dp=8", train=True, pins=pins, reduce_dtype=each) for each in (None, "float32")
    )
    name = "transformer.h.0.mlp.c_fc.weight"
    types = shardsat.planning.reopen.reopen(wide).problem.schedule.program.types
    assert (types[f"{name}:grad"].dtype, types[f"{name}.update"].dtype) == ("f32", "bf16")
    reductions = [
        each for each in wide.collectives if "reduce" in each.kind and types[each.tensor].shape == types[name].shape
    ]
    assert {types[each.tensor].dtype for each in reductions} == {"f32"}
    assert wide.bytes_sent > narrow.bytes_sent


def test_overlap_hides_its_share_of_weight_traffic_and_no_other():
    graph = shardsat.load_model("mlp")
    sharded = {"x": "[dp, -, -]", "*.weight": "[dp, -]", "*.weight:saved": "[dp, -]", "*.wide": "[dp, -, -]"}
    plain, hidden = (
        shardsat.plan(graph, "dp=8", train=True, pins=sharded, overlap=share, gap=0) for share in (0, 0.75)
    )
    assert hidden.communication_seconds == pytest.approx(plain.communication_seconds / 4, rel=1e-4)
    assert hidden.hidden_seconds + hidden.communication_seconds == pytest.approx(plain.communication_seconds)
    megatron = {"x": "[-, -, -]", "*.up.weight": "[dp, -]", "*.output": "[-, -, -]"}
    assert shardsat.plan(graph, "dp=8", pins=megatron, overlap=1).communication_seconds > 0
    with pytest.warns(Notice, match="behind only"):
        shardsat.plan(
            shardsat.load_model("mlp", batch=1, seq=8),
            "dp=8",
            train=True,
            overlap=1,
            cuda_graphs=True,
            pins={"x": "[-, dp, -]"} | {"*.weight": "[-, -]"},
        )


def test_tied_layers_lie_alike_and_are_measured_against_the_untied_bound():
    graph = shardsat.load_model("llama3-8b", train=True, layers=6, seq=4096)
    job = {"train": True, "costs": "peak", "memory": "7GiB"}
    free, tied = shardsat.plan(graph, "8x8", **job), shardsat.plan(graph, "8x8", tie_layers=True, **job)

    def kinds(plan):
        return {tuple(layout for name, layout in plan.tensors.items() if f"layers.{n}." in name) for n in range(6)}

    assert len(kinds(tied)) == 1 < len(kinds(free))
    assert tied.lower_bound <= free.cost and max(free.lower_bound, tied.tied_lower_bound) <= tied.cost
    assert "tying costs at most" in shardsat.describe(tied)
    clash = {"model.layers.1.mlp.up_proj.weight": "[m0, -]", "model.layers.4.mlp.up_proj.weight": "[m1, -]"}
    reason = shardsat.plan(graph, "8x8", train=True, tie_layers=True, pins=clash).reason
    assert reason.conflict == [*map("=".join, clash.items()), "tie_layers"]


@pytest.mark.parametrize("encoding", ["direct", "table"])
def test_a_users_constraints_give_the_best_plan_that_meets_them(encoding):
    graph, mesh = small_model("mlp", layers=1), Mesh(a=2)
    names = graph.parameters

    def unlike(model, tensor):
        up, down = map(tensor, names)
        model.add(up.split_over("a", dim=0) + down.split_over("a") <= 1)
        model.add(up.local_bytes() + down.local_bytes() <= 800)
        model.add(down.lies_as("[a, -]") == 0)

    plan = plan_of(graph, mesh, train=True, constraints=unlike, encoding=encoding, gap=0)
    allowed = [
        (up, down)
        for up, down in itertools.product(costs.layouts((16, 8), mesh, False, ()), repeat=2)
        if not (up.dims[0] and down.split_axes) and (up.split_axes or down.split_axes) and not down.dims[0]
    ]
    best = min(
        plan_of(graph, mesh, train=True, gap=0, pins=dict(zip(names, pair, strict=True))).cost for pair in allowed
    )
    assert (plan.status, plan.cost, tuple(plan.tensors[name] for name in names) in allowed) == ("optimal", best, True)
    impossible = plan_of(
        graph, mesh, constraints=lambda model, tensor: model.add(tensor("x").local_bytes() <= 1), encoding=encoding
    )
    assert (impossible.status, impossible.reason.conflict[0]) == ("infeasible", "constraints")
    with pytest.raises(InputError, match="Did you mean 'x'"):
        plan_of(graph, mesh, constraints=lambda model, tensor: tensor("xx"), encoding=encoding)


@pytest.mark.parametrize(
    ("rule", "kernel", "failure"),
    [
        ("b d, d -> b d; whole d", lambda x, w: x / np.linalg.norm(x, axis=1, keepdims=True) * w, None),
        ("b d, d -> b d", lambda x, w: x / np.linalg.norm(x, axis=1, keepdims=True) * w, "on device"),
        ("b d, d -> b; linear 0 1", lambda x, w: x @ w, None),
        ("b d, d -> b; linear 0+1", lambda x, w: x @ w, "on device"),
        ("b d, d -> b; reduce max", lambda x, w: (x * w).max(1), None),
        ("b d, d -> b", lambda x, w: (x * w).max(1), "on device"),
        ("b (h e), (h e) -> b h; size e=2; whole e", lambda x, w: (x * w).reshape(len(x), -1, 2).prod(2), None),
        ("b d, d -> d b", lambda x, w: x * w, "not the rule's"),
    ],
)
def test_a_rule_is_checked_against_its_kernel(rule, kernel, failure):
    verdict = shardsat.check_rule(rule, kernel, [[4, 8], [8]])
    assert verdict.passed if failure is None else failure in verdict.failure


def test_an_op_of_ones_own_in_a_graph_file_is_planned_and_run():
    file = {
        "inputs": {"x": {"shape": [8, 4], "requires_grad": True}},
        "rules": {"cube_sum": "b d -> b"},
        "ops": [{"op": "cube_sum", "inputs": ["x"], "outputs": ["y"]}],
        "outputs": ["y"],
    }
    plan = shardsat.Plan.from_json(plan_of(Graph.from_json(file), "2x2", train=True, pins={"x": "[m0, m1]"}).to_json())
    x = np.arange(32.0).reshape(8, 4)
    with pytest.raises(InputError, match="register_kernel"):
        shardsat.run(plan, {"x": x})
    shardsat.register_kernel("cube_sum", lambda x: (x**3).sum(1), lambda grad, x: 3 * x**2 * grad[:, None])
    outputs = shardsat.run(plan, {"x": x}).outputs
    np.testing.assert_array_equal(outputs["y"], (x**3).sum(1))
    np.testing.assert_array_equal(outputs["x:grad"], 3 * x**2)
    assert plan.ops[0].results == ("[m0] sum(m1)",)


def test_a_factor_that_a_term_has_twice_is_whole():
    assert len(shardsat.strategies("own", [[4, 2]], "2", rule="(a b) a -> a")) == 1
