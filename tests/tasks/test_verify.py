"""`verify` passes sound plans, and fails for every way of breaking one."""

import copy
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, Layout, Mesh, Plan
from shardsat.base.deadline import Deadline
from shardsat.encodings import constraints, strategies
from shardsat.runtime import exchange
from shardsat.tasks.verify import miniature
from shardsat.tasks.verify.samples import Mismatch
from tests.support.op_cases import CASES, program_of
from tests.support.plans import plan_of, small_model


@pytest.fixture(scope="module")
def megatron():
    pins = {"*.up.weight": "[tp, -]", "*.down.weight": "[-, tp]", "x": "[dp, -, -]"}
    return plan_of(small_model("mlp"), "dp=2,tp=2", train=True, pins=pins, memory=10**5, gap=0).to_json()


def drop_a_partial(plan):
    op = next(op for op in plan["ops"] if "sum" in op["results"][0])
    op["results"][0] = op["results"][0].partition(" sum")[0]


def put(*path):
    def edit(plan):
        for key in path[:-2]:
            plan = plan[key]
        plan[path[-2]] = path[-1](plan[path[-2]]) if callable(path[-1]) else path[-1]

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (drop_a_partial, r"op \d+ .*does not allow"),
        (put("ops", 0, "operands", 0, "[zz, -, -]"), "no axis 'zz'"),
        (put("ops", 1, "op", "relu"), "is not the graph's op 1"),
        (put("ops", 0, "attrs", "trans_y", False), "is not the graph's op 0"),
        (put("ops", lambda ops: ops[:-1]), "lists .* ops"),
        (put("graph", "inputs", "x", "shape", 0, 8), "cost is"),
        (put("stages", "x", {}), "no held layout for 'x'"),
        (put("stages", "block.0.wide", "held", "[-, -, -] sum(dp)"), "needs a pin|cannot move"),
        (put("stages", "block.0.output", "held", "[-, -, -] sum(dp, tp)"), "cannot move from"),
        (put("stages", "block.0.wide", "held", "[dp*tp, -, -]"), "needs --co-shard"),
        (put("options", "pins", lambda pins: [*pins, "x=[-, dp, -]"]), "pin .* does not hold"),
        (put("tensors", "x", "dims", [[], [], []]), "'tensors' says that 'x'"),
        (put("tensors", lambda tensors: {}), "lacks"),
        (put("options", "memory", 100), "above the limit of 100"),
        (put("hardware", "flops", 1e6), "cost is"),
        *[(put(key, lambda value: value * 2), f"{key} is") for key in ("cost", "bytes_sent", "peak_memory_bytes")],
        (put("memory", "weights", 0), "memory is"),
        (put("collectives", lambda listed: listed[1:]), "collective 0"),
        (put("lower_bound", lambda bound: bound * 2), "lower bound"),
        (put("lower_bound", lambda bound: bound / 2), "gap is given"),
        (lambda plan: plan.update(lower_bound=plan["cost"] / 2, gap=0.5), "called optimal"),
    ],
)
def test_an_edited_file_fails(megatron, edit, message):
    edited = copy.deepcopy(megatron)
    edit(edited)
    assert re.search(message, shardsat.verify(Plan.from_json(edited)).failure or "passed")


def test_the_command_says_what_it_checked_and_exits_1_on_failure(megatron, cli, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(megatron))
    status, out, _ = cli("verify", path)
    assert status == 0
    assert all(f"ok       {check}" in out for check in ("legality", "moves", "pins", "price", "memory", "whole step"))
    edited = copy.deepcopy(megatron)
    drop_a_partial(edited)
    path.write_text(json.dumps(edited))
    status, out, _ = cli("verify", path, "--json")
    assert (status, json.loads(out)["passed"]) == (1, False)
    assert cli("export", path, "--to", "jax")[0] == 2
    path.write_text("{}")
    assert cli("verify", path)[0] == 2


@pytest.mark.parametrize("rows", [4, 2**24])
@pytest.mark.parametrize("broken", ["partial", "whole"])
def test_a_broken_rule_is_caught_by_the_numbers_at_any_size(broken, rows, monkeypatch):
    monkeypatch.setattr(strategies, "_cache", {})
    if broken == "partial":
        monkeypatch.setattr(constraints.RuleVariables, "leaving_partial", lambda *_: [])
    else:
        monkeypatch.setattr(constraints, "whole_factors_stay_whole", lambda *_: None)
    graph = Graph()
    op = "sum" if broken == "partial" else "softmax"
    graph.output(graph.op(op, graph.op("relu", graph.input("x", [rows + 1, 64])), axis=1, name="y"))
    failure = shardsat.verify(plan_of(graph, "a=2", pins={"x": "[-, a]"}, memory=None)).failure
    assert re.match(rf"op 1 \(forward {op}, which makes 'y'\).*on device \(a=0\)", failure)


def test_a_broken_collective_is_caught(megatron, monkeypatch):
    monkeypatch.setitem(exchange._COMBINE, "sum", np.maximum)
    assert re.match("moving .* on device", shardsat.verify(Plan.from_json(megatron)).failure)


def test_the_whole_step_notices_a_wrong_register(megatron, monkeypatch):
    """No strategy or move is at fault here, so only running them together can tell."""
    from shardsat.tasks.verify import verdict

    def miswired(reopened, write=verdict.write_script):
        script = write(reopened)
        first, second = (script.sources[f"layers.{layer}.up.weight"] for layer in (0, 1))
        script.sources.update({"layers.0.up.weight": second, "layers.1.up.weight": first})
        return script

    monkeypatch.setattr(verdict, "write_script", miswired)
    assert re.match(r"op 0 .*on device \(dp=0, tp=0\)", shardsat.verify(Plan.from_json(megatron)).failure)


def test_a_full_size_plan_is_checked_in_miniature():
    graph = shardsat.load_model("llama3-8b", train=True, seq=4096, layers=2)
    verdict = shardsat.verify(shardsat.plan(graph, "dp=8,tp=8", train=True, co_shard=True, gap=0.05))
    assert verdict.passed
    assert [line.split(":")[0] for line in verdict.not_checked] == ["whole step", "lower bound"]


@pytest.mark.parametrize("op", CASES)
@settings(max_examples=settings.default.max_examples // 10)
@given(data=st.data())
def test_miniatures_pass_legal_strategies_and_fail_without_their_partials(op, data):
    mesh, rng = Mesh(a=2, b=2), np.random.default_rng(0)
    for node, _, _ in program_of(data.draw(CASES[op]).build()[0]).steps:
        arriving = tuple(("sum", "max") if each.is_float else () for each in node.signature.operands)
        legal = strategies.legal_layouts(node.signature.rule, mesh, True, arriving, Deadline())
        strategy = legal[rng.integers(len(legal))]
        with np.errstate(all="ignore"):
            assert miniature.check_strategy(node, strategy, mesh, rng, op)
            if node.op in ("einsum", "matmul", "sum", "add") and strategy[-1].partial:
                with pytest.raises(Mismatch):
                    miniature.check_strategy(node, (*strategy[:-1], Layout(strategy[-1].dims)), mesh, rng, op)


def test_a_plan_for_very_many_devices_is_checked_on_shorter_axes():
    graph = shardsat.load_model("gpt2", train=True, layers=1, batch=16384, seq=64)
    verdict = shardsat.verify(plan_of(graph, "16384x6", train=True, co_shard=True, hardware="h100"))
    assert verdict and sum("on a mesh with shorter axes" in line for line in verdict.checked) == 2
    assert not [line for line in verdict.not_checked if line.startswith("numbers")]
