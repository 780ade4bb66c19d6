"""`estimate`: recipes run as the frameworks run them, and are read as people type them."""

import json
from collections import Counter
from pathlib import Path

import pytest

import shardsat
from shardsat import InputError, Notice, Recipe
from tests.support.plans import arrays_for, assert_unsharded_results, small_model
from tests.support.problems import TOY

DATA = Path(__file__).parents[1] / "data"
JOB = ["llama3-8b", "--train", "--layers", "2", "--batch", "64", "--seq", "1024"]


def llama(model="llama3-8b", layers=2, **dims):
    return shardsat.load_model(model, train=True, layers=layers, batch=32, seq=1024, dims=dims)


def parameters(graph):
    return sum(graph.types[name].elements for name in graph.parameters)


@pytest.mark.parametrize(
    ("zero", "resident", "passes"), [(0, 16, 2), (1, 4 + 12 / 8, 2), (2, 2 + 14 / 8, 4 + 1), (3, 16 / 8, 4 * 3)]
)
def test_zero_holds_and_sends_what_its_paper_says_over_four_microbatches(zero, resident, passes):
    graph = shardsat.load_model("mlp", layers=2, batch=32, seq=8)
    plan = shardsat.estimate(graph, Recipe(dp=8, zero=zero, micro_batch=1), train=True)
    first_weight = 2 * 4 * 4096 * 16384 * (zero == 3)  # The first product's backward pass needs no weight.
    assert sum(plan.memory[part] for part in ("weights", "gradients", "optimizer")) == resident * parameters(graph)
    assert plan.bytes_sent == (passes * 2 * parameters(graph) - first_weight) * 7 // 8


def test_hybrid_sharding_crosses_nodes_once_a_step():
    graph = llama()
    plan = shardsat.estimate(graph, "dp=16,zero=3,zero_group=8,micro_batch=1", train=True)
    assert (str(plan.mesh), plan.memory["weights"]) == ("replica=2,dp=8", 2 * parameters(graph) // 8)
    assert {each.phase for each in plan.collectives if "replica" in each.axes and each.bytes_sent > 64} == {"update"}


def per_layer(model, recipe, **dims):
    plans = [shardsat.estimate(llama(model, layers, **dims), recipe, train=True) for layers in (2, 3)]
    fewer, more = (
        Counter((each.kind, each.phase) for each in plan.collectives if each.phase != "update") for plan in plans
    )
    return more - fewer


@pytest.mark.filterwarnings("error::shardsat.Notice")
@pytest.mark.parametrize("model", ["llama3-8b", DATA / "llama3-8b"], ids=["built-in", "imported"])
def test_each_layer_has_the_frameworks_collectives(model):
    assert per_layer(model, "tp=8") == {("all_reduce", "forward"): 2, ("all_reduce", "backward"): 2}
    assert per_layer(model, "tp=8,sp") == {
        ("all_gather", "forward"): 2,
        ("reduce_scatter", "forward"): 2,
        ("all_gather", "backward"): 4,
        ("reduce_scatter", "backward"): 2,
    }
    # A tensor is saved in one layout, and under its views, so the backward pass repeats some of the forward one's.
    by_heads = per_layer(model, "cp=4")
    assert by_heads.pop(("all_to_all", "forward")) == 4 <= by_heads.pop(("all_to_all", "backward")) <= 8
    assert not by_heads


def test_with_too_few_heads_context_parallelism_gathers_the_keys():
    found = per_layer("llama3-8b", "cp=4", key_heads=2)
    assert (found["all_gather", "forward"], found["reduce_scatter", "backward"], found["all_to_all", "forward"]) == (
        2,
        2,
        0,
    )


def test_attention_that_is_spelled_out_is_split_by_heads_and_holds_its_scores():
    assert per_layer("llama3-8b", "tp=8", flash=0) == {("all_reduce", "forward"): 2, ("all_reduce", "backward"): 2}
    flash, spelled = (shardsat.estimate(llama(flash=each), "dp=4", train=True).memory["activations"] for each in (1, 0))
    assert spelled - flash == pytest.approx(8 * 2 * 2 * 32 * 1024**2, rel=0.02)


@pytest.mark.parametrize(
    "recipe",
    ["dp=2,tp=2,zero=1,sp,micro_batch=1", "dp=4,zero=3,zero_group=2,recompute=selective", "dp=2,cp=2,zero=2", "cp=4"],
)
def test_a_recipe_computes_the_model(recipe):
    graph = small_model("llama")
    plan, arrays = shardsat.estimate(graph, recipe, train=True, hardware=TOY), arrays_for(graph)
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, dtype="f64").outputs)
    assert shardsat.verify(plan).failure is None


def test_mfu_and_tokens_follow_the_usual_formulas():
    graph = llama()
    plan = shardsat.estimate(graph, "dp=8,zero=1", train=True)
    in_products = parameters(graph) - 128_256 * 4096 - 5 * 4096
    assert plan.tokens_per_second == pytest.approx(32 * 1024 / plan.step_seconds)
    assert plan.mfu == pytest.approx((6 * in_products + 12 * 2 * 1024 * 4096) * plan.tokens_per_second / 8 / 989e12)
    assert shardsat.estimate(shardsat.load_model("mlp"), "dp=2").tokens_per_second is None


@pytest.mark.parametrize(
    "text",
    [
        "dp=16,tp=8,zero=1,sp",
        "TP=8 DP=16 sp=true zero=1",
        " dp = 16, tp: 8, pp=1, ep=1, zero=1, sp=1,",
        "dp=1_6,tp=8.0,zero=1,sp",
    ],
)
def test_spellings(text):
    assert str(Recipe(text)) == str(Recipe(dp=16, tp=8, zero=1, sp=True)) == "dp=16,tp=8,zero=1,sp"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("dp=4,tp=16", ["tp=16 does not divide the 8 key heads", "'dp=8,tp=8'"]),
        ("dp=128", ["dp=128 does not divide the batch of 64", "nearest that works is 'dp=64,"]),
        ("dp=8,micro_batch=3", ["micro_batch=3 does not divide a replica's 8", "'dp=8,micro_batch=4'"]),
        ("dp=8,tp=8 --devices 32", ["8 x 1 x 8 = 64, and there are 32 devices", "'dp=4,tp=8'"]),
        ("dp=2,cp=3", ["sequence of 1024", "None works"]),
        ("dp=12,zero=3,zero_group=5", ["zero_group is 5", "zero_group=6"]),
        ("dp=8,zero=4", ["zero is 4", "at most 3"]),
        ("dp=8,pp=64", ["pp x interleave is 64, and the model has only"]),
        ("dp=8,pp=2,stages=1/7", ["stages 1/7 has 8 layers, and the model", "Try"]),
        ("dp=8,interleave=2", ["interleave needs a pipeline"]),
        ("dp=8,ep=2", ["ep=2 splits experts, and the model has none"]),
        ("dp=8,zer=1", ["Did you mean 'zero'"]),
        ("dp=8,dp=4", ["twice"]),
        ("8x8", ["cannot read '8x8'"]),
        ("dp=8,micro_batch=2 --microbatches 2", ["--microbatches 4, and 2 was given"]),
        ("dp=8 --microbatches 16", ["replica's 8 sequences", "--microbatches 8"]),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_with_the_numbers(cli, flags, words):
    status, out, err = cli("estimate", *JOB, "--recipe", *flags.split())
    assert (status, out, [word for word in words if word not in err]) == (2, "", [])


def test_an_estimate_is_an_ordinary_plan_file_with_no_bound(cli, tmp_path):
    status, out, _ = cli("estimate", *JOB, "--recipe", "dp=8,tp=2,zero=1,sp", "-o", tmp_path / "plan.json")
    file = json.loads((tmp_path / "plan.json").read_text())
    assert (status, "MFU" in out, "tokens/s" in out) == (0, True, True)
    assert [file[key] for key in ("recipe", "lower_bound", "gap", "fits", "pipeline")] == [
        "dp=8,tp=2,zero=1,sp",
        None,
        None,
        True,
        None,
    ]
    assert [cli(*words, tmp_path / "plan.json")[0] for words in (["report"], ["export", "--to", "jax"])] == [0, 0]


def test_one_that_does_not_fit_prints_all_the_same_and_exits_3(cli):
    status, out, _ = cli("estimate", *JOB, "--recipe", "dp=8", "--memory", "10GiB")
    assert (status, "does not fit" in out, "all_reduce" in out) == (3, True, True)
    assert json.loads(cli("estimate", *JOB, "--recipe", "dp=8", "--memory", "10GiB", "--json")[1])["fits"] is False


def test_what_a_recipe_cannot_do_gets_a_note():
    with pytest.warns(Notice, match="does not divide 6 of the weights"):
        shardsat.estimate(llama(feed_forward=1001), "tp=2", train=True)
    with pytest.raises(InputError, match="no option 'mesh'"):
        shardsat.estimate(llama(), "tp=2", mesh="2")


def test_compare_prices_a_recipe_beside_the_plan(cli):
    flags = ["compare", *JOB, "--mesh", "dp=4,tp=2", "--recipe"]
    found = json.loads(cli(*flags, "dp=4,tp=2,zero=1,sp", "--json")[1])
    (own,) = [each for each in found["apart"] if each["source"] == "recipe"]
    (same,) = [
        each for each in found["baselines"] if each["name"] == "ZeRO-1 (dp) + tensor and sequence parallel (tp), lean"
    ]
    assert own["cost"] == same["cost"] >= found["plan"]["cost"] and own["mfu"] == pytest.approx(same["mfu"])
    assert "Your recipe, dp=8,zero=3,micro_batch=2, costs" in cli(*flags, "dp=8,zero=3,micro_batch=2")[1]
    assert cli(*flags, "dp=16")[0] == 2


def test_a_run_of_equal_chunks_is_written_short_and_read_back():
    graph = shardsat.load_model("gpt2", train=True, layers=6, batch=4, seq=64)
    plan = shardsat.estimate(graph, "pp=4,micro_batch=1,stages=0/1/1/1/1/1/1/0", train=True)
    assert "stages=0/1x6/0" in shardsat.describe(plan)
    assert shardsat.Recipe("pp=4,micro_batch=1,stages=0/1x6/0") == shardsat.Recipe(plan.recipe)
    with pytest.raises(shardsat.InputError, match="a run is 1048576"):
        shardsat.Recipe("pp=2,stages=1x1M")
