"""The search against brute force, and the two encodings against each other."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import shardsat
from shardsat import Mesh
from shardsat.base.deadline import Deadline
from shardsat.encodings.strategies import legal_layouts
from shardsat.encodings.table import TableEncoding
from shardsat.planning.mesh.search import solve_mesh
from shardsat.sharding.layout import REDUCTIONS
from shardsat.solver.network import FORBIDDEN
from shardsat.solver.settings import STEPS, Settings
from shardsat.space.price import price
from tests.oracles import costs
from tests.oracles.brute_force import TooMany, every_plan, ties_by_name
from tests.oracles.replay import replayed_peak
from tests.support.op_cases import CASES
from tests.support.plans import plan_of
from tests.support.problems import TOY, layered_questions, problem_of, questions

pytestmark = pytest.mark.filterwarnings("ignore:--overlap hides")


def planned(graph, mesh, options, **more):
    return shardsat.plan(graph, mesh, hardware=TOY, **{"gap": 0, "threads": 1, "time_limit": None} | options | more)


def whole(amount, options):
    return round(amount * 1e9) if options["objective"] == "time" else amount


def brute_force(problem, ties=()):
    try:
        return every_plan(problem, ties)
    except TooMany:
        reject()


def draw_limit(data, peaks):
    """None, or anything from just too little to plenty."""
    levels = np.unique(peaks).tolist() or [1]
    return data.draw(st.sampled_from([*levels[:12], max(1, levels[0] - 1), levels[len(levels) // 2], None]))


@pytest.mark.parametrize(
    "source",
    [
        questions(3, ["2", "3", "2x1"], train=False),
        questions(2, ["2x2", "3x2"], train=False),
        questions(2, ["2", "3"], most_pins=8, train=True),
        layered_questions(layers=1),
    ],
    ids=["forward", "two-axes", "training", "microbatches"],
)
@given(data=st.data())
def test_direct_equals_table_equals_brute_force(source, data):
    graph, mesh, options = data.draw(source)
    options = {"overlap": data.draw(st.sampled_from(["auto", "auto", 0, 0.3, 1]))} | options
    plans = brute_force(problem_of(graph, mesh, **options))
    limit = draw_limit(data, plans["memory"])
    fitting = plans[options["objective"]][plans["memory"] <= (limit or np.inf)]
    for encoding in ("table", "direct"):
        plan = planned(graph, mesh, options, memory=limit, encoding=encoding)
        if not len(fitting):
            assert plan.status == "infeasible"
            assert plan.reason.least_memory_bytes == (plans["memory"].min() if len(plans["memory"]) else None)
            continue
        assert plan.status == "optimal"
        assert whole(plan.cost, options) == whole(plan.lower_bound, options) == fitting.min()
        assert plan.peak_memory_bytes <= (limit or np.inf)
        assert {name: plan.tensors[name] for name in options["pins"]} == options["pins"]
        priced = {"time": round(plan.step_seconds * 1e9), "bytes": plan.bytes_sent, "memory": plan.peak_memory_bytes}
        assert np.all([plans[key] == value for key, value in priced.items()], axis=0).any()

    loose = planned(graph, mesh, options, memory=limit, gap=0.3)
    assert (loose.status == "infeasible") == (not len(fitting))
    if len(fitting):
        assert whole(loose.lower_bound, options) <= fitting.min() <= whole(loose.cost, options)
        assert loose.gap <= 0.3 + 1e-9
        assert (loose.status == "optimal") == (loose.cost == loose.lower_bound)


@given(layered_questions(layers=2), st.data())
def test_tied_layers_equal_brute_force(question, data):
    graph, mesh, options = question
    problem = problem_of(graph, mesh, **options)
    plans = brute_force(problem, ties_by_name(problem.schedule))
    limit = draw_limit(data, plans["memory"])
    fitting = plans[options["objective"]][plans["memory"] <= (limit or np.inf)]
    untied = planned(graph, mesh, options, memory=limit, diagnose=False)
    for encoding in ("table", "direct"):
        plan = planned(graph, mesh, options, memory=limit, encoding=encoding, tie_layers=True, diagnose=False)
        assert (plan.status == "infeasible") == (not len(fitting))
        if len(fitting):
            assert whole(plan.cost, options) == whole(plan.tied_lower_bound, options) == fitting.min()
            assert plan.lower_bound == untied.cost


@settings(max_examples=settings.default.max_examples // 2)
@given(
    st.sampled_from([1, 4099]).flatmap(lambda scale: questions(4, ["2", "2x2", "2x3"], scale=scale)),
    st.sampled_from([1, 0.9, 0.75, 0.6]),
)
def test_the_encodings_agree_on_larger_graphs_and_pins_never_help(question, share):
    graph, mesh, options = question
    free = planned(graph, mesh, options, pins={}, memory=None, objective="time")
    limit = max(1, int(share * free.peak_memory_bytes))
    table, direct = (planned(graph, mesh, options, memory=limit, encoding=each) for each in ("table", "direct"))
    assert (table.status, table.cost) == (direct.status, direct.cost)
    if table.status == "optimal" and not any(layout.partial for layout in options["pins"].values()):
        assert planned(graph, mesh, options, memory=limit, pins={}).cost <= table.cost


@given(questions(5, ["2", "2x2", "2x3"], most_pins=0, most_rank=3), st.randoms(use_true_random=True))
def test_any_plan_costs_the_same_in_the_network_and_never_needs_more_memory_than_priced(question, random):
    graph, mesh, options = question
    problem = problem_of(graph, mesh, **options)
    encoding = TableEncoding(problem, Deadline())
    network = encoding.network
    solution = np.zeros(len(network.sizes), dtype=np.int64)
    for count in range(600):  # A random walk from the replicated plan, over all that is allowed.
        step = solution.copy()
        node = random.randrange(len(step))
        step[node] = random.randrange(network.sizes[node])
        solution = step if network.cost(step) < FORBIDDEN else solution
        if count % 60 == 0:
            layouts = list(encoding.layouts(solution).values())
            priced = price(problem, layouts)
            profile = network.profile(network.values(network.usages, solution))
            maxima = sum(profile[each].max() for each in network.maxima)
            assert network.cost(solution) + maxima == priced.cost(problem.objective)
            assert profile[: network.horizon].max() == priced.peak >= replayed_peak(problem, layouts)


@settings(max_examples=settings.default.max_examples * 3)
@given(st.one_of(CASES.values()), st.sampled_from(["2", "2x2", "4x3", "2x1x2", "2x2x2"]), st.booleans())
def test_cp_sat_lists_the_strategies_that_the_rules_describe(case, mesh, co_shard):
    rule, mesh = case.build()[0].nodes[0].signature.rule, Mesh(mesh)
    found = legal_layouts(rule, mesh, co_shard, (REDUCTIONS,) * len(rule.operands), Deadline())
    assert list(found) == costs.strategies(rule, mesh, co_shard, REDUCTIONS)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("model", ["mlp", "gpt2", "llama3-8b"])
def test_the_memory_formula_is_tight_on_the_built_in_models(model, train):
    graph = shardsat.load_model(model, train=train, layers=2, batch=4, seq=256)
    problem = problem_of(graph, Mesh("2x2"), hardware=shardsat.Hardware.load("h100"), train=train)
    layouts, priced = solve_mesh(problem, Settings(gap=0.01), Deadline()).found
    assert 1 <= priced.peak / replayed_peak(problem, layouts) <= 1.02


@pytest.mark.parametrize("step", STEPS)
@settings(max_examples=settings.default.max_examples // 5)
@given(question=questions(5, ["2", "2x2"], scale=2), share=st.sampled_from([0.7, 0.9, 1]))
def test_with_a_step_switched_off_plans_and_bounds_stay_valid(step, question, share):
    graph, mesh, options = question
    limit = max(1, int(share * (plan_of(graph, mesh, memory=None, **options).peak_memory_bytes or 1)))
    full, cut = (planned(graph, mesh, options, memory=limit, diagnose=False, without=each) for each in ((), step))
    assert full.status in ("optimal", "infeasible")
    assert (cut.cost is None) == (full.cost is None)
    assert full.cost is None or cut.lower_bound <= full.cost <= cut.cost
