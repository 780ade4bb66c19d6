"""Graph files, plan files and dumped networks."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import CASES

import shardsat
from shardsat import Graph, InputError, Plan
from shardsat.files import write_whole

DATA = Path(__file__).parent / "data"
MLP = (DATA / "mlp.json").read_text()

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 5) | st.sampled_from([2**70, 1.5, "", "x", "ij->i", "f32"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["shape", "axis", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.one_of(CASES.values()))
def test_graphs_round_trip(case):
    data = case.build()[0].to_json()
    assert data["format"] == "shardsat.graph/1"
    assert Graph.from_json(json.loads(json.dumps(data))).to_json() == data


@settings(max_examples=settings.default.max_examples * 15)
@given(st.one_of(CASES.values()), json_values, st.randoms(use_true_random=True))
def test_a_damaged_graph_is_planned_or_raises_an_input_error(case, value, random):
    data = parent = case.build()[0].to_json()
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(parent[key], dict | list) or not parent[key] or random.random() < 0.1:
            break
        parent = parent[key]
    parent[key] = value
    with contextlib.suppress(InputError):
        assert shardsat.plan(Graph.from_json(data), "2", train=random.random() < 0.5, memory=None).gap <= 0.001


def test_infinite_attributes_survive_the_file(tmp_path):
    graph = Graph()
    graph.output(graph.op("full", shape=[2], value=float("-inf")))
    graph.save(tmp_path / "graph.json")
    assert Graph.load(tmp_path / "graph.json").nodes[0].attrs["value"] == float("-inf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_graph_file_as_people_write_it(encoding, tmp_path):
    data = json.loads(MLP.replace("bf16", "torch.bfloat16").replace("gelu", "GELU").replace("2048", "2048.0"))
    data["ops"].reverse()
    (tmp_path / "graph.json").write_text(json.dumps(data, indent=1), encoding=encoding, newline="\r\n")
    assert Graph.load(tmp_path / "graph.json").to_json() == Graph.load(DATA / "mlp.json").to_json()


@pytest.mark.parametrize("memory", [None, 1000])
def test_plans_round_trip(memory, tmp_path):
    plan = shardsat.plan(Graph.load(DATA / "mlp.json"), "dp=2,tp=4", train=True, memory=memory)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded.to_json() == plan.to_json() == json.loads((tmp_path / "plan.json").read_text())
    assert (loaded.tensors, loaded.collectives, loaded.reason) == (plan.tensors, plan.collectives, plan.reason)


def test_a_stored_plan_of_format_1_opens_whole():
    stored = json.loads((DATA / "plan-format-1.json").read_text())
    assert Plan.load(DATA / "plan-format-1.json").to_json() == stored


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    def chunks():
        yield b"half"
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text("old")
    with pytest.raises(InputError, match="No space left"):
        write_whole(tmp_path / "plan.json", chunks())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("plan.json", "old")]


def test_a_dumped_network_has_the_plans_optimum(tmp_path):
    graph = Graph.load(DATA / "mlp.json")
    plan = shardsat.plan(
        graph, "tp=4", pins={"x": "[-, -, -]", "w1": "[tp, -]"}, memory=None, dump_network=tmp_path / "n.json"
    )
    problem = json.loads((tmp_path / "n.json").read_text())["problem"]
    sizes = [len(costs) for costs in problem["nodes"]["costs"]]
    choices = np.indices(sizes, sparse=True)
    total = sum(np.array(costs, dtype=float)[choices[node]] for node, costs in enumerate(problem["nodes"]["costs"]))
    for (first, second), costs in zip(problem["edges"]["nodes"], problem["edges"]["costs"], strict=True):
        total += np.array(costs, dtype=float)[choices[first] * sizes[second] + choices[second]]
    assert total.min() == round(plan.cost * 1e9)
    assert "usage_limit" not in problem
    assert [len(usages) for usages in problem["nodes"]["usages"]] == sizes
