"""Pins, limits, ties and statuses, through the Python API."""

import fnmatch
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, InputError, Layout, Notice
from shardsat.base.deadline import Deadline
from shardsat.planning import planner
from shardsat.planning.mesh.search import solve_mesh
from shardsat.solver.settings import Settings
from shardsat.space.pins import Pin, saved_by
from tests.support.problems import problem_of

MLP = Graph.load(Path(__file__).parents[1] / "data" / "mlp.json")


def test_the_later_pin_wins_and_a_glob_stays_in_its_role():
    plan = shardsat.plan(MLP, "tp=4", train=True, pins=["w*=[tp, -]", "w1=[-, tp]", "*2:grad=[-, -]"])
    assert [str(plan.tensors[name]) for name in ("w1", "w2", "w2:grad")] == ["[-, tp]", "[tp, -]", "[-, -]"]


def test_a_co_sharded_pin_turns_co_sharding_on():
    with pytest.warns(Notice, match="co-sharding is on"):
        plan = shardsat.plan(MLP, "a=2,b=2", pins={"x": "[b*a, -, -]"})
    assert plan.options.co_shard
    assert not any(layout.is_co_sharded for layout in shardsat.plan(MLP, "a=2,b=2", train=True).tensors.values())


def test_a_pin_may_name_an_axis_of_size_one():
    plan = shardsat.plan(MLP, "dp=1,tp=4", pins={"x": "[dp*tp, -, -]"})
    assert plan.tensors["x"] == Layout.parse("[dp*tp, -, -]")
    assert not plan.options.co_shard


def test_a_bias_is_added_after_the_reduction():
    graph = Graph()
    product = graph.op("matmul", graph.input("x", [1, 2]), graph.parameter("w", [2, 1]), name="product")
    graph.output(graph.op("add", product, graph.parameter("bias", [1]), name="y"))
    plan = shardsat.plan(graph, "a=2", pins={"product": "[-, -] sum(a)"})
    assert [(each.kind, each.tensor) for each in plan.collectives] == [("all_reduce", "product")]
    assert shardsat.plan(graph, "a=2", pins={"y": "[-, -] sum(a)"}).reason.conflict == ["y=[-, -] sum(a)"]


def test_a_huge_vocabulary_is_split_through_the_lookup_and_the_loss():
    graph = shardsat.load_model("llama3-8b", train=True, layers=1, batch=1, seq=4096)
    plan = shardsat.plan(
        graph, "tp=8", train=True, pins={"model.embed_tokens.weight": "[tp, -]", "lm_head.weight": "[tp, -]"}
    )
    assert plan.tensors["logits"] == Layout.parse("[-, -, tp]")
    assert max(each.bytes_sent for each in plan.collectives) < graph.types["logits"].nbytes // 8


def test_a_conflict_names_the_pin_and_the_limit_and_no_other_pin():
    graph = Graph()
    graph.output(graph.parameter("big", [280], "f32"), graph.parameter("small", [8], "f32"))
    reason = shardsat.plan(graph, "8x8", memory=500, pins=["small=[-]", "big=[-]"]).reason
    assert (reason.conflict, reason.least_memory_bytes) == (["big=[-]", "memory=500"], 4 * 288)
    reason = shardsat.plan(graph, "8x8", memory=17, pins=["small=[m0]"]).reason
    assert (reason.conflict, reason.least_memory_bytes) == (["memory=17"], 144)
    assert (reason.largest_tensors[0].name, reason.largest_tensors[0].bytes) == ("big", 140)


@pytest.mark.parametrize("encoding", ["table", "direct"])
def test_ties_go_to_less_time_and_then_less_memory(encoding):
    fastest = shardsat.plan(MLP, "4", gap=0)
    quietest = shardsat.plan(MLP, "4", objective="bytes", encoding=encoding, gap=0)
    assert (quietest.cost, quietest.step_seconds) == (0, fastest.step_seconds)
    assert shardsat.plan(MLP, "4", encoding=encoding, gap=0).tensors["x"] != Layout.replicated(3)


@pytest.mark.parametrize(("costs", "gib"), [("peak", 20), ("measured", 16)])
def test_a_binding_limit_is_met_within_the_gap_and_the_same_plan_comes_twice(costs, gib):
    graph = shardsat.load_model("llama3-8b", train=True, seq=4096)
    options = {"train": True, "costs": costs, "co_shard": True, "threads": 1, "time_limit": None}
    free = shardsat.plan(graph, "dp=8,tp=8", memory=None, **options)
    first, second = (shardsat.plan(graph, "dp=8,tp=8", memory=gib * 2**30, **options) for _ in range(2))
    assert free.gap <= 0.001
    assert first.peak_memory_bytes <= gib * 2**30 < free.peak_memory_bytes
    assert free.cost < first.lower_bound <= first.cost <= first.lower_bound / 0.999
    assert (first.stages, first.ops) == (second.stages, second.ops)


def test_only_as_many_layers_as_the_limit_needs_take_the_lean_strategy():
    """Here the fast plan and the lean one differ in every layer, and the lean one needs half the limit."""
    graph = Graph()
    x = graph.input("x", [512, 1024])
    for layer in range(100):
        x = graph.op("add", x, graph.op("relu", graph.op("matmul", x, graph.parameter(f"w{layer}", [1024, 1024]))))
    graph.output(x)
    problem = problem_of(
        graph, shardsat.Mesh("2x4"), hardware=shardsat.Hardware.load("h100"), train=True, memory="500MB"
    )
    solved = solve_mesh(problem, Settings(gap=0.009, rounds=1), Deadline())
    assert 480e6 < solved.found.price.peak <= 500e6
    assert solved.found.price.time < 1.01 * solved.bound


def test_the_price_of_memory_is_found_where_the_free_optimum_sends_nothing():
    graph, hardware = shardsat.load_model("llama3-8b", train=True, seq=4096), shardsat.Hardware.load("h100")
    job = {"train": True, "objective": "bytes", "memory": "72GiB", "costs": "measured"}
    problem = problem_of(graph, shardsat.Mesh("8x8"), hardware=hardware, **job)
    solved = solve_mesh(problem, Settings(gap=0.2, rounds=0), Deadline())
    assert 2**30 < solved.found.price.bytes_sent <= solved.bound / 0.8


@pytest.mark.parametrize("encoding", ["table", "direct"])
def test_time_may_run_out_anywhere_and_is_never_called_infeasible(encoding, monkeypatch):
    graph = shardsat.load_model("mlp", layers=2)
    options = {"train": True, "memory": "4.5GiB", "gap": 0, "encoding": encoding, "threads": 1}
    comparison = shardsat.compare(graph, "4", **options)
    optimum, baseline = comparison.plan.cost, comparison.best.cost
    statuses = set()
    for looks in (int(1.4**power) for power in range(1, 40, 2)):
        left = iter(range(looks))

        class RunningOut(Deadline):
            remaining = property(lambda _, left=left: 60.0 * (next(left, None) is not None))

        monkeypatch.setattr(planner, "Deadline", RunningOut)
        plan = shardsat.plan(graph, "4", **options)
        statuses.add(plan.status)
        assert plan.lower_bound <= optimum <= plan.cost <= baseline
    assert statuses == {"feasible", "optimal"}


def test_ctrl_c_returns_the_best_plan_so_far():
    graph, sent = shardsat.load_model("llama3-8b", train=True, seq=4096), []

    def interrupt_at_first_plan(cost, bound):
        if cost and not sent:
            sent.append(cost)
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    plan = shardsat.plan(
        graph, "8x8", train=True, memory="20GiB", gap=0, time_limit=None, progress=interrupt_at_first_plan
    )
    assert (plan.status, plan.interrupted, plan.cost) == ("feasible", True, sent[0])
    assert signal.getsignal(signal.SIGINT) is handler


def test_strategies_of_one_op():
    found = shardsat.strategies("matmul", [[8, 4], [4, 3]], "tp=2")
    assert {str(each) for each in found} == {
        "[-, -], [-, -] -> [-, -]",
        "[tp, -], [-, -] -> [tp, -]",
        "[-, tp], [tp, -] -> [-, -] sum(tp)",
    }
    assert len(shardsat.strategies("relu", [[4]], "2x2")) == 3
    assert len(shardsat.strategies("relu", [[4]], "2x2", co_shard=True, partial=["sum"])) == 5
    assert len(shardsat.strategies("multiply", [[1], [1]], "2", partial=["sum"])) == 3


def test_hopeless_sizes_are_refused():
    graph = Graph()
    graph.output(graph.op("relu", graph.input("x", [256] * 5)))
    with pytest.raises(InputError, match="Merge some mesh axes"):
        shardsat.plan(graph, [2] * 8)
    with pytest.raises(InputError, match="Check the shapes and the hardware's rates"):
        shardsat.plan(graph, "2", hardware=shardsat.Hardware.from_json({"base": "h100", "flops": 1}))


@given(st.lists(st.text("ab.*?[]!", min_size=1, max_size=5), min_size=1, unique=True), st.text("ab.*?[]!", max_size=6))
def test_a_glob_matches_the_names_that_fnmatch_does(names, pattern):
    expected = {pattern} if pattern in names else {name for name in names if fnmatch.fnmatchcase(name, pattern)}
    assert saved_by([Pin(f"{pattern}:saved", shardsat.Layout(()))], names) == [expected]


def test_many_operands_that_lie_alike_are_one_choice():
    few, many = (shardsat.strategies("concat", [[4, 6]] * count, "2x2", axis=1) for count in (2, 300))
    assert [(*each.inputs[-2:], *each.outputs) for each in many] == [(*each.inputs, *each.outputs) for each in few]
