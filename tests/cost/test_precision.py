"""Products in other formats than 16 bits, and what else a preset or a count of FLOPs must get right."""

import json

import pytest

import shardsat
from shardsat import Graph, Hardware, InputError
from shardsat.cost.precision import NARROW
from shardsat.planning.reopen import reopen
from shardsat.rules.ops.definition import LINEAR, Arithmetic
from shardsat.runtime.script import check_software
from tests.support import audit

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")


def estimate(model="llama3-8b", recipe="dp=8,zero=3", sizes=None, **options):
    graph = shardsat.load_model(model, train=True, **{"layers": 2, "batch": 8, "seq": 1024} | (sizes or {}))
    return shardsat.estimate(graph, recipe, train=True, **options)


@pytest.mark.parametrize("costs", ["measured", "peak"])
@pytest.mark.parametrize(("precision", "peak"), [(None, 67), ("tf32", 494.5)])
def test_32_bit_products_run_at_their_own_rate(precision, peak, costs):
    def seconds(dtype, **options):
        graph = Graph()
        graph.output(graph.op("matmul", *(graph.input(name, [2**14, 2**14], dtype) for name in "xy")))
        return shardsat.plan(graph, "1", costs=costs, **options).step_seconds

    assert seconds("f32", precision=precision) / seconds("bf16") == pytest.approx(989 / peak, 0.02)


@pytest.mark.parametrize("experts", ["all-to-all", "gather"])
def test_only_the_layers_linear_layers_are_narrow(experts):
    plan = estimate("mixtral-8x7b", "dp=4,pp=2,micro_batch=1,recompute=block", precision="fp8", experts=experts)
    linear = [step.node for step in reopen(plan).problem.schedule.program.steps if step.node.has(LINEAR)]
    for node in (each for each in linear if each.signature.results[0].dtype == "bf16"):
        widths = {each.shape[-1] for each in node.signature.operands + node.signature.results}
        is_router_or_head = 32000 in widths or (8 in widths and not node.op.startswith("experts"))
        assert node.signature.arithmetic is (Arithmetic.USUAL if is_router_or_head else Arithmetic.FP8), node
    assert shardsat.verify(shardsat.Plan.from_json(json.loads(json.dumps(plan.to_json())))).passed


def test_no_bound_is_above_a_recipe_with_narrow_products():
    graph, options = shardsat.load_model("gpt2", train=True, layers=2, batch=4, seq=1024), {"precision": "fp8"}
    recipes = audit.random_estimates(graph, 2, 6, hardware="h100", **options)
    found, bounds = audit.audited(graph, 2, "h100", **options)
    assert audit.check(bounds, recipes) and found.gap <= 0.01


@pytest.mark.parametrize("precision", NARROW)
def test_megatrons_flags_carry_the_precision_and_its_copies_of_the_weights_count(precision, tmp_path):
    job = {"recipe": "dp=8,zero=1", "target": "megatron", "hardware": "b200"}
    plan, usual = estimate(precision=precision, **job), estimate(**job)
    (tmp_path / "job.sh").write_text(shardsat.export(plan, "megatron"))
    again = shardsat.estimate(plan.graph, tmp_path / "job.sh", hardware="b200")
    assert (again.options.precision, again.cost) == (precision, plan.cost)
    assert plan.memory["temporaries"] > usual.memory["temporaries"]
    assert plan.memory["activations"] < usual.memory["activations"]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: estimate(precision="mxfp8"), "h100 cannot run products in mxfp8. Choose from: fp8, fp8-block"),
        (lambda: estimate(precision="fp8", hardware="a100"), "Leave --precision out"),
        (lambda: estimate(precision="fp8", target="deepspeed"), "no setting for products in fp8"),
        (lambda: shardsat.export(estimate(precision="fp8"), "transformers"), "setting for products in fp8"),
        (lambda: estimate(sizes={"dtype": "fp8"}), "use --precision fp8"),
        (lambda: estimate(sizes={"dtype": "f32"}, precision="bf16"), "Use --dtype bf16"),
        (lambda: check_software(estimate(precision="fp8")), "ours does not run"),
    ],
)
def test_what_cannot_run_is_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()


def test_a_file_that_changes_the_peak_changes_the_other_rates_alike():
    slower = Hardware.from_json({"base": "h100", "flops": 494.5e12, "tf32_flops": 1e12})
    assert (slower.f32_flops, slower.tf32_flops, slower.fp8_flops) == (33.5e12, 1e12, 989.5e12)


# Published bus bandwidths of all-reduces on MI300X.
@pytest.mark.parametrize(("devices", "measured"), [(2, 48), (4, 132), (8, 313)])
def test_a_group_in_a_full_mesh_has_only_its_own_links(devices, measured):
    graph = Graph()
    graph.output(graph.op("identity", graph.input("x", [2**14, 2**14], "f32"), name="y"))
    plan = shardsat.plan(graph, {"m": devices}, hardware="mi300x", pins={"x": "[-,-] sum(m)", "y": "[-,-]"})
    assert plan.bytes_sent / plan.communication_seconds / 1e9 == pytest.approx(measured, 0.1)


def test_mfu_counts_no_gradient_of_a_frozen_weight_and_no_score_outside_a_window():
    graph = Graph()
    x = graph.op("matmul", graph.input("x", [1, 64, 1, 8]), graph.parameter("trained", [8, 8]))
    x = graph.op("matmul", x, graph.parameter("frozen", [8, 8], requires_grad=False))
    graph.output(graph.op("flash_attention", x, x, x, causal=True, window=16))
    plan, product, attention = shardsat.plan(graph, "1", train=True), 2 * 64 * 8 * 8, 4 * 64 * 16 * 8
    assert plan.mfu * plan.step_seconds * 989e12 == pytest.approx(4 * product + 3 * attention)


def test_deepspeed_waits_for_the_new_weights():
    def gathering(**options):
        plan = estimate(recipe="dp=8,zero=2", target="deepspeed", **options)
        return sum(each.seconds for each in plan.collectives if each.kind == "all_gather")

    assert gathering() == gathering(overlap=0) > 0
