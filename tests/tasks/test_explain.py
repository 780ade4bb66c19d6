"""`explain` and `diff`."""

import json

import pytest

import shardsat
from shardsat import InputError, Layout
from tests.support.plans import plan_of, small_model

UP = "layers.0.up.weight"


@pytest.fixture(scope="module")
def plan():
    return plan_of(small_model("mlp"), "dp=2,tp=2", train=True, pins={"x": "[dp, -, -]"}, gap=0)


def test_no_single_change_improves_an_optimal_plan(plan):
    explained = {name: shardsat.explain(plan, name) for name in plan.tensors}
    assert any(found.alternatives and not found.pin for found in explained.values())
    for name, found in explained.items():
        assert found.layout == plan.tensors[name]
        assert found.pin or all(each.extra_cost >= 0 for each in found.alternatives)
        assert shardsat.describe_explanation(found).startswith(f"{name} {found.type} lies as {found.layout}")


@pytest.mark.parametrize("name", [UP, f"{UP}:optimizer", "block.0.active"])
def test_instead_gives_the_true_extra_cost_which_is_at_most_the_local_one(plan, name):
    local = shardsat.explain(plan, name).alternatives[-1]
    found = shardsat.explain(plan, name, local.layout)
    pinned = plan_of(plan.graph, plan.mesh, train=True, pins={"x": "[dp, -, -]", name: local.layout}, gap=0)
    assert found.extra_cost == (pinned.cost - plan.cost,) * 3
    assert 0 <= found.extra_cost[0] <= local.extra_cost + 1e-12
    assert found.difference.tensors[name] == (str(plan.tensors[name]), local.layout)


def test_the_reason_names_a_pin_or_the_memory_limit():
    graph = shardsat.load_model("mlp", batch=8)
    job = {"pins": {"x": "[dp, -, -]"}, "gap": 0}
    roomy = shardsat.plan(graph, "dp=8", **job)
    tight = shardsat.plan(graph, "dp=8", memory=roomy.peak_memory_bytes - 1, **job)
    split = next(name for name in graph.parameters if tight.tensors[name].split_axes)
    assert "because the pin 'x=[dp, -, -]'" in shardsat.describe_explanation(shardsat.explain(tight, "x"))
    assert "break the memory limit" in shardsat.describe_explanation(shardsat.explain(tight, split))
    with pytest.raises(InputError, match="Did you mean"):
        shardsat.explain(tight, "layers.0.up.wieght")


def test_the_commands(plan, cli, tmp_path):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    plan.save(first)
    status, out, _ = cli("explain", first, UP, "--instead", "[dp, tp]", "-o", second, "--json")
    assert (status, shardsat.Plan.load(second).tensors[UP]) == (0, Layout.parse("[dp, tp]"))
    changes = json.loads(cli("diff", first, second, "--json")[1])
    assert changes == json.loads(out)["instead"]["changes"]
    assert changes["asked"]["pins"][1][-1] == f"{UP}=[dp, tp]"
    assert "[dp, tp]" in cli("diff", first, second)[1]
    assert "No tensor is held otherwise, and 0 ops" in cli("diff", first, first)[1]
    status, out, _ = cli("explain", first, "block.0.active", "--instead", "[-, -, -] max(tp)", "--time-limit", "3")
    assert (status, "infeasible" in out) == (3, True)
    for layout, message in {"[dp*tp, -]": "--co-shard", "[zz, -]": "no axis 'zz'", "[-]": "rank"}.items():
        status, _, err = cli("explain", first, UP, "--instead", layout)
        assert (status, message in err) == (2, True)
