"""Graph files, plan files and dumped networks."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import referencing
from hypothesis import given
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, InputError, Plan
from shardsat.base.files import write_whole
from tests.support.op_cases import CASES

DATA = Path(__file__).parents[1] / "data"
SCHEMAS = DATA.parent.parent / "docs" / "schemas"
MLP = (DATA / "mlp.json").read_text()


@given(st.one_of(CASES.values()))
def test_graphs_round_trip(case):
    data = case.build()[0].to_json()
    assert data["format"] == "shardsat.graph/1"
    assert Graph.from_json(json.loads(json.dumps(data))).to_json() == data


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


def holds(found, stored):
    """Later versions may add keys, and must keep every value."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (Graph, "graph-format-1.json"),
        (Plan, "plan-format-1.json"),
        (Plan, "plan-format-2.json"),
        (shardsat.Sweep, "sweep-format-1"),
    ],
)
def test_stored_files_of_every_format_open_whole(kind, path):
    stored = json.loads((DATA / path / "sweep.json" if kind is shardsat.Sweep else DATA / path).read_text())
    del stored["format"]  # It is written again in the latest.
    assert holds(kind.load(DATA / path).to_json(), stored)


@pytest.mark.parametrize(("path", "costs"), [("plan-format-1.json", "peak"), ("plan-format-2.json", "measured")])
def test_a_stored_plan_keeps_its_costs_and_meets_the_schema(path, costs):
    assert Plan.load(DATA / path).options.costs == costs
    validator("plan").validate(json.loads((DATA / path).read_text()))


@pytest.mark.parametrize(("kind", "name"), [(Graph, "graph"), (Plan, "plan")])
def test_a_newer_format_is_refused(kind, name):
    newer = json.loads((DATA / f"{name}-format-1.json").read_text()) | {"format": f"shardsat.{name}/9", "novelty": 1}
    with pytest.raises(InputError, match=f"'shardsat.{name}/9'.*upgrade"):
        kind.from_json(newer)


def validator(name):
    schemas = {path.name: json.loads(path.read_text()) for path in SCHEMAS.glob("*.json")}
    registry = referencing.Registry().with_contents(schemas.items())
    return jsonschema.Draft202012Validator(schemas[f"{name}.schema.json"], registry=registry)


def test_the_schemas_accept_our_files_and_know_all_their_keys():
    graph, stored = json.loads(MLP), Plan.load(DATA / "plan-format-1.json")
    infeasible = shardsat.plan(stored.graph, "2", train=True, memory=1000)
    for each in (graph, stored.graph.to_json(), json.loads((DATA / "graph-format-1.json").read_text())):
        validator("graph").validate(each)
    chosen = shardsat.plan(stored.graph, devices=4, train=True, pipeline=2)
    assert Plan.from_json(chosen.to_json()).to_json() == chosen.to_json()
    for each in (stored, infeasible, chosen):
        validator("plan").validate(each.to_json())
    assert not validator("graph").is_valid(graph | {"output": []})
    assert not validator("plan").is_valid(stored.to_json() | {"graph": graph | {"outputs": "y"}})
    assert not validator("plan").is_valid(stored.to_json() | {"status": "great"})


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
        graph,
        "tp=4",
        pins={"x": "[-, -, -]", "w1": "[tp, -]"},
        memory=None,
        overlap=0,
        dump_network=tmp_path / "n.json",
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


def test_a_name_may_be_used_with_its_accents_apart():
    data = json.loads(MLP.replace('"w1"', '"gr\u00f6\u00dfe"', 1).replace('"w1"', '"gro\u0308\u00dfe"'))
    assert Graph.from_json(data).nodes[0].inputs == ("x", "gr\u00f6\u00dfe")
