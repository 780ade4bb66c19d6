"""The greedy merge over whole graphs: its plans are real plans, its recipes are the published ones, and it seeds."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, Hardware, Layout, Mesh
from shardsat.base.deadline import Deadline
from shardsat.encodings import strategies
from shardsat.encodings.table import TableEncoding
from shardsat.greedy.plans import Baselines
from shardsat.planning.mesh.search import solve_mesh
from shardsat.planning.mesh.solving import best_baseline
from shardsat.planning.summary import in_units
from shardsat.sharding.layout import REDUCTIONS
from shardsat.solver.settings import Settings
from shardsat.space.pins import pinnable
from shardsat.space.price import price
from tests.oracles import costs
from tests.support.op_cases import CASES, program_of
from tests.support.problems import TOY, problem_of, questions

DATA = Path(__file__).parents[1] / "data"
H100 = Hardware.load("h100")


def baselines_of(problem, seconds=60):
    return {each.name: each for each in Baselines(problem, Deadline(seconds)).unaided()}


def collectives(problem, greedy, phase):
    hops = price(problem, greedy.layouts).slowest.hops
    return Counter((hop.collective, *hop.axes) for move, hop in hops if move.phase == phase)


@settings(max_examples=2 * settings().max_examples)
@given(st.one_of(questions(5, ["2", "4", "3x2", "2x1"], most_rank=3), questions(3, ["2x2"], scale=2)), st.data())
def test_the_optimum_costs_no_more_than_any_baseline_that_fits(question, data):
    graph, mesh, options = question
    free = problem_of(graph, mesh, **options)
    made = baselines_of(free).values()
    peaks = [price(free, each.layouts).peak for each in made]
    options |= {"memory": data.draw(st.sampled_from([None, *peaks]))}
    problem = problem_of(graph, mesh, **options)
    # With no baseline to start from, or this could not fail.
    optimum = solve_mesh(problem, Settings(gap=0, threads=1), Deadline()).found
    comparison = shardsat.compare(graph, mesh, hardware=TOY, time_limit=None, gap=0, threads=1, **options)
    least = optimum and in_units(optimum.price.cost(problem.objective), problem.objective)
    assert comparison.plan.cost == least
    assert all(least <= each.cost for each in comparison.baselines if each.fits)
    assert made or any(pin.partial or name.endswith(":grad") for name, pin in options["pins"].items())

    at_once = shardsat.plan(graph, mesh, hardware=TOY, time_limit=0, **options)
    assert at_once.cost == (comparison.best and comparison.best.cost)
    for greedy in made:
        assert greedy.least_cost <= price(problem, greedy.layouts).cost(problem.objective)
        TableEncoding(problem, Deadline()).choices(greedy.layouts)  # Raises unless it is in the plan space.
        assert all(greedy.layouts[port] == fixed.layout for port, fixed in problem.fixed.items())
        for step, slot in zip(problem.schedule.program.steps, problem.schedule.slots, strict=True):
            legal = costs.strategies(step.node.signature.rule, mesh, problem.co_shard, REDUCTIONS)
            assert tuple(greedy.layouts[port] for port in slot.ports) in legal


@settings(max_examples=2 * settings().max_examples)
@given(st.one_of(*CASES.values()), st.booleans(), st.data())
def test_every_op_gets_a_legal_strategy_from_any_layouts(case, co_shard, data):
    (graph, _), mesh = case.build(), Mesh(a=2, b=2)
    sources = graph.inputs + graph.parameters
    pins = {
        name: data.draw(st.sampled_from(costs.layouts(graph.types[name].shape, mesh, co_shard, ()))) for name in sources
    }
    train = any(step.phase == "backward" for step in program_of(graph).steps)
    problem = problem_of(graph, mesh, pins, train=train, co_shard=co_shard)
    encoding = TableEncoding(problem, Deadline())
    made = baselines_of(problem)
    assert ("pins" if pins else "replicated") in made
    assert all([*encoding.layouts(encoding.choices(each.layouts)).values()] == each.layouts for each in made.values())


def test_the_baselines_are_the_same_when_no_time_is_left_to_list_strategies(monkeypatch):
    job = {"graph": shardsat.load_model("llama3-8b", train=True, layers=1), "mesh": Mesh("2x16"), "train": True}
    pins = {"*.q_proj.weight": "[m1, -]"}  # More devices than key heads, so that attention needs a repair.
    unhurried = baselines_of(problem_of(**job, hardware=H100, pins=pins))
    monkeypatch.setattr(strategies, "_cache", {})
    assert baselines_of(problem_of(**job, hardware=H100, pins=pins), seconds=0) == unhurried
    assert any(each.repairs for each in unhurried.values())


@pytest.mark.parametrize("model", ["llama3-8b", "gpt2"])
def test_with_no_time_the_plan_is_a_baseline_that_computes_the_model(model):
    graph = shardsat.load_model(model, train=True, layers=1)
    plan = shardsat.plan(graph, "dp=2,tp=4", train=True, time_limit=0)
    assert (plan.status, plan.lower_bound) == ("feasible", 0)
    assert shardsat.verify(plan).passed


@pytest.mark.parametrize("model", ["llama3-8b", DATA / "llama3-8b"], ids=["built-in", "imported"])
def test_tensor_parallelism_is_megatrons(model):
    """Per layer, two all-reduces a pass; with the sequence split, as many gathers and scatters instead."""
    counts = []
    for layers in (1, 2):
        problem = problem_of(
            shardsat.load_model(model, train=True, layers=layers), Mesh(tp=8), hardware=H100, train=True
        )
        made = baselines_of(problem)
        styles = (
            "tensor parallel (tp)",
            "tensor and sequence parallel (tp)",
            "tensor and sequence parallel (tp), lean",
        )
        counts.append(
            [collectives(problem, made[style], phase) for style in styles for phase in ("forward", "backward")]
        )
    reduce, gather, scatter = (("all_reduce", "tp"), ("all_gather", "tp"), ("reduce_scatter", "tp"))
    assert [two - one for one, two in zip(*counts, strict=True)] == [
        {reduce: 2},
        {reduce: 2},
        {gather: 2, scatter: 2},
        {gather: 2, scatter: 2},
        {gather: 2, scatter: 2},
        {gather: 4, scatter: 2},
    ]
    held = {name: str(made[styles[0]].layouts[port]) for name, port in pinnable(problem.schedule).items()}
    split = {
        part: held[f"model.layers.1.{part}_proj.weight"]
        for part in ("self_attn.k", "self_attn.o", "mlp.up", "mlp.down")
    }
    assert list(split.values()) == ["[tp, -]", "[-, tp]", "[tp, -]", "[-, tp]"]


@pytest.mark.parametrize("model", ["gpt2", DATA / "gpt2"], ids=["built-in", "imported"])
def test_data_parallelism_sends_and_holds_what_zero_says(model):
    graph = shardsat.load_model(model, train=True, layers=2)
    problem, size = (
        problem_of(graph, Mesh(dp=4), hardware=H100, train=True),
        sum(graph.types[name].elements for name in graph.parameters),
    )
    made = baselines_of(problem)
    for style, passes, resident in (("data parallel", 2, 16), ("ZeRO-2", 2, 2 + 14 / 4), ("fully sharded", 3, 16 / 4)):
        priced = price(problem, made[f"{style} (dp)"].layouts)
        assert priced.bytes_sent == pytest.approx(passes * 2 * size * 3 / 4, rel=0.01)
        assert sum(priced.fullest.memory[part] for part in ("weights", "gradients", "optimizer")) == resident * size


def test_axes_that_split_one_dim_act_as_one():
    graph = shardsat.load_model("gpt2", train=True, layers=1)
    flat, grid = (problem_of(graph, Mesh(mesh), hardware=H100, train=True, co_shard=True) for mesh in ("8", "2x4"))
    one, two = baselines_of(flat)["data parallel (m0)"], baselines_of(grid)["data parallel (m0*m1)"]
    assert price(flat, one.layouts).slowest.compute == price(grid, two.layouts).slowest.compute


def test_the_gradient_of_a_product_keeps_its_co_shards():
    graph = Graph()
    graph.output(graph.op("matmul", graph.input("x", [8, 4]), graph.parameter("w", [4, 4])))
    problem = problem_of(graph, Mesh(a=2, b=2), pins={"x": "[a*b, -]"}, train=True)
    hops = price(problem, baselines_of(problem)["pins"].layouts).slowest.hops
    assert {problem.schedule.ports[move.target].tensor for move, _ in hops} == {"w:grad"}


def test_recipes_find_the_batch_and_see_weights_through_views():
    graph = Graph()
    table = graph.input("buffer", [8])
    x = graph.op("matmul", graph.input("x", [16, 8]), graph.op("transpose", graph.parameter("first", [32, 8])))
    graph.output(graph.op("add", graph.op("matmul", graph.op("relu", x), graph.parameter("second", [32, 8])), table))
    problem = problem_of(graph, Mesh(dp=2, tp=2))
    layouts = baselines_of(problem)["data parallel (dp) + tensor parallel (tp)"].layouts
    held = [str(layouts[pinnable(problem.schedule)[name]]) for name in ("buffer", "x", "first", "second")]
    assert held == ["[-]", "[dp, -]", "[tp, -]", "[tp, -]"]


@pytest.mark.parametrize(
    ("op", "shapes", "pins", "result"),
    [
        ("add", [[8], [8]], ["[a]", "[b]"], "[b]"),  # Paddle refuses. The finer split is the cheaper to keep.
        ("matmul", [[4, 8], [8, 4]], ["[-, a]", "[b, -]"], "[-, -] sum(b)"),  # Paddle co-shards, which is off.
        ("flash_attention", [[1, 8, 4, 2], *[[1, 8, 2, 2]] * 2], ["[-, -, b, -]"], "[-, -, -, -]"),  # Unsound.
    ],
)
def test_a_refused_or_illegal_answer_is_repaired_and_counted(op, shapes, pins, result):
    graph = Graph()
    names = [graph.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    graph.output(graph.op(op, *names))
    problem = problem_of(graph, Mesh(a=2, b=4), pins=dict(zip(names, pins, strict=False)))
    greedy = baselines_of(problem)["pins"]
    assert (greedy.repairs, greedy.layouts[problem.schedule.slots[0].results[0]]) == (1, Layout.parse(result))


def test_a_pin_that_is_partial_is_met():
    graph = Graph.load(DATA / "mlp.json")
    problem = problem_of(graph, Mesh(tp=4), hardware=H100, pins={"y": "[-, -, -] sum(tp)"})
    assert baselines_of(problem)["pins"].repairs == 1
    assert best_baseline(problem, Deadline()).price.bytes_sent == 0


def test_a_gradient_from_outside_is_never_gathered_where_the_output_is_a_copy():
    graph = Graph()
    product = graph.op("matmul", graph.input("x", [8, 16]), graph.parameter("w", [16, 16]))
    graph.output(graph.op("identity", product, name="y"))
    plan = shardsat.estimate(graph, "dp=4", train=True)
    assert {each.tensor for each in plan.collectives} == {"w:grad"}
