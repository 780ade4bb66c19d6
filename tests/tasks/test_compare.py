"""`shardsat compare`, as a user meets it."""

import doctest
import json
import re
from pathlib import Path

import pytest

import shardsat
from shardsat import Graph, InputError
from shardsat.planning.mesh.solving import Found
from shardsat.planning.reopen import reopen
from shardsat.space.price import price
from shardsat.tasks.compare.losses import Accountant
from shardsat.tasks.infer import inference

MLP = Path(__file__).parents[1] / "data" / "mlp.json"
LLAMA = ["llama3-8b", "--layers", 2, "--train", "--mesh", "dp=8,tp=8", "--memory", "6GiB", "--costs", "peak"]


def test_the_comparison_fits_one_screen(cli):
    status, out, err = cli("compare", *LLAMA)
    lines = out.splitlines()
    assert (status, err) == (0, "")
    assert len(lines) <= 48 and max(map(len, lines)) <= 120
    assert re.fullmatch(r"The best baseline that fits costs 1\.\d\dx the plan: .*parallel \(tp\)\.", lines[6])
    for part in ("  NO\n", "the plan's inputs and weights", "(dp*tp)", "loses most", "chose  [", "better  ["):
        assert part in out
    assert "--full" in out and "--full" not in cli("compare", *LLAMA, "--full")[1]


def test_json_has_the_plan_and_every_baseline(cli, tmp_path):
    status, out, _ = cli("compare", *LLAMA, "--json", "-o", tmp_path / "plan.json")
    report = json.loads(out)
    plan, baselines = report["plan"], report["baselines"]
    assert (status, plan) == (0, json.loads((tmp_path / "plan.json").read_text()))
    assert all(
        {"name", "cost", "bytes_sent", "peak_memory_bytes", "fits", "repairs"} <= set(each) for each in baselines
    )
    assert all(each["fits"] == (each["peak_memory_bytes"] <= 6 * 2**30) for each in baselines)
    best = min(
        (each for each in baselines if each["fits"] and each["source"] == "unaided"), key=lambda each: each["cost"]
    )
    assert (report["best"], report["ratio"]) == (best["name"], best["cost"] / plan["cost"])
    assert sum(loss["loss"] for loss in best["losses"]) >= best["cost"] - plan["cost"] > 0
    assert {"*" in each["name"] for each in baselines} == {False}
    assert {"*" in each["name"] for each in report["apart"]} == {True}


def test_a_loss_names_the_op_both_choices_and_the_difference():
    graph = Graph()
    x, w = graph.input("x", [8, 4096]), graph.parameter("w", [4096, 8192])
    graph.output(graph.op("einsum", x, w, equation="mk,kn->mn", name="y"))
    comparison = shardsat.compare(graph, "a=4", pins={"x": "[a, -]", "w": "[-, a]"}, objective="bytes")
    (loss,) = next(each for each in comparison.baselines if each.name == "pins").losses
    assert (loss.op, loss.tensors) == ("einsum", ["y"])
    assert (loss.chosen.strategy, loss.better.strategy) == ("[a, -], [-, -] -> [a, -]", "[-, -], [-, a] -> [-, a]")
    assert loss.loss == (graph.types[w].nbytes - graph.types[x].nbytes) * 3 // 4


@pytest.mark.parametrize("objective", ["time", "bytes", "memory"])
def test_the_ops_shares_add_up_to_the_cost(objective):
    graph = shardsat.load_model("gpt2", train=True, layers=1)
    problem, layouts = reopen(shardsat.plan(graph, "2x4", train=True, objective=objective, memory="8GB", time_limit=0))
    found = Found(layouts, price(problem, layouts))
    accounts = Accountant(problem, found).accounts(found)
    assert sum(each.cost for each in accounts.values()) == found.price.cost(objective) > 0


def test_the_docstring_of_infer_runs():
    assert doctest.testmod(inference) == (0, 2)


def test_a_recipe_that_is_optimal_is_called_so(cli):
    assert "The baseline 'data parallel (dp)' is already optimal." in cli("compare", MLP, "--mesh", "dp=4")[1]
    assert "already optimal" not in cli("compare", MLP, "--mesh", "dp=4", "--time-limit", 0)[1]


def test_the_merge_alone_loses_little_on_a_data_parallel_plan():
    """The plan looks up every token in a slice of the table, which must not leave the merge with a whole batch."""
    comparison = shardsat.compare(shardsat.load_model("gpt2", train=True, layers=2), "8", train=True)
    (merged,) = (each for each in comparison.baselines if each.source == "plan")
    assert comparison.plan.cost <= merged.cost < 1.05 * comparison.plan.cost


def test_a_hint_when_co_sharding_would_win(cli):
    job = ["compare", "gpt2", "--layers", 2, "--train", "--mesh", "dp=2,tp=4"]
    assert "Add --co-shard: with it, 'ZeRO-2 (dp*tp)'" in cli(*job)[1]
    assert "--co-shard" not in cli(*job, "--co-shard")[1]


def test_with_no_plan_the_baselines_are_still_shown(cli):
    status, out, err = cli("compare", MLP, "--mesh", "4", "--memory", "1MiB", "--json")
    assert (status, json.loads(out)["ratio"]) == (3, None)
    assert "infeasible" in err and "  NO\n" in err


def test_a_given_plan_is_priced_on_this_hardware_and_adopted_if_better():
    graph = shardsat.load_model("llama3-8b", train=True, layers=1)
    good = shardsat.plan(graph, "8x8", train=True, gap=0.02)
    hurried = shardsat.compare(graph, "8x8", train=True, time_limit=0, against=good)
    assert hurried.plan.cost == hurried.baselines[0].cost == good.cost < hurried.best.cost
    assert shardsat.verify(hurried.plan).passed
    slower = shardsat.compare(graph, "8x8", train=True, time_limit=0, against=good, hardware="a100")
    given = next(each for each in slower.baselines if each.source == "given")
    assert given.cost > 1.5 * good.cost


def test_a_given_plan_that_breaks_a_pin_is_shown_apart():
    graph = Graph.load(MLP)
    comparison = shardsat.compare(graph, "a=4", pins={"w1": "[a, -]"}, against=shardsat.plan(graph, "a=4"))
    (given,) = comparison.apart
    assert given.cost < comparison.plan.cost
    assert str(comparison.plan.tensors["w1"]) == "[a, -]"


@pytest.mark.parametrize(
    ("job", "parts"),
    [
        (["mlp", "--mesh", "a=2"], ["mesh a=4, not a=2"]),
        (["mlp", "--mesh", "a=4", "--train"], ["forward pass", "Leave out --train"]),
        (["mlp", "--mesh", "a=4", "--batch", 8], ["sizes", "--batch"]),
        (["mlp", "--mesh", "a=4", "-o", "mine.json"], ["also the input"]),
    ],
)
def test_a_given_plan_for_another_problem_is_refused(job, parts, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("plan", "mlp", "--mesh", "a=4", "-o", "mine.json")
    status, out, err = cli("compare", *job, "--against", "mine.json")
    assert (status, out) == (2, "")
    assert [part for part in ["mine.json", *parts] if part not in err] == []


def test_a_given_plan_with_an_illegal_strategy_is_refused():
    graph = Graph.load(MLP)
    data = shardsat.plan(graph, "a=4").to_json()
    data["ops"][1]["results"] = ["[-, -, -] sum(a)"]
    with pytest.raises(InputError, match=r"the given plan: op 1 .* does not allow"):
        shardsat.compare(graph, "a=4", against=shardsat.Plan.from_json(data))


def test_a_plan_of_format_1_is_compared_under_the_default_costs():
    stored = shardsat.Plan.load(MLP.with_name("plan-format-1.json"))
    job = {"train": True, "microbatches": 2, "reduce_dtype": "f32"}
    comparison = shardsat.compare(stored.graph, stored.mesh, against=stored, **job)
    [given] = [each for each in comparison.baselines if each.source == "given"]
    assert (comparison.plan.options.costs, comparison.plan.options.kernels) == ("measured", "eager")
    assert stored.cost != given.cost >= comparison.plan.cost


def test_a_bound_of_zero_is_not_shown_as_one():
    plan = shardsat.plan(shardsat.load_model("mlp"), "dp=4", train=True, time_limit=0)
    text = shardsat.describe(plan)
    assert plan.lower_bound == 0 and "with no bound yet" in text and "100%" not in text
