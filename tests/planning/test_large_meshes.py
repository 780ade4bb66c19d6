"""What stands in for a mesh's whole tables, against brute force and against those tables."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import shardsat
from shardsat import Hardware, Mesh
from shardsat.base.deadline import Deadline
from shardsat.cost.routes import Cargo
from shardsat.cost.symmetry import Symmetry
from shardsat.encodings.table import TableEncoding
from shardsat.planning.building import build_problem
from shardsat.planning.mesh.joining import plan_joined
from shardsat.planning.mesh.search import even_compute, solve_again
from shardsat.sharding.tensor import TensorType
from shardsat.solver.search import search
from shardsat.solver.settings import Settings
from tests.oracles import costs
from tests.oracles.brute_force import TooMany, every_plan
from tests.support.plans import plan_of, small_model
from tests.support.problems import TOY, problem_of, questions

ONE_NODE = dataclasses.replace(TOY, devices_per_node=8)


@pytest.mark.parametrize(
    ("mesh", "per_node", "named", "groups"),
    [
        ("a=2,b=2,c=2", 8, (), [("a", "b", "c")]),
        ("a=2,b=2,c=2", 8, ("b",), [("a", "c")]),
        ("a=2,b=2,c=2,d=2", 4, (), [("a", "b"), ("c", "d")]),
        ("a=2,b=4", 8, (), []),
        ("a=2,b=2", 2, (), []),
    ],
)
def test_only_axes_of_one_size_on_the_same_links_swap(mesh, per_node, named, groups):
    problem = problem_of(small_model("mlp"), Mesh(mesh), hardware=dataclasses.replace(TOY, devices_per_node=per_node))
    assert Symmetry.of(problem.costs, named).groups == groups


@given(data=st.data())
def test_no_plan_is_below_the_bounds_that_need_no_whole_tables(data):
    graph, mesh, options = data.draw(questions(2, ["2x2"], most_pins=0, train=False))
    try:
        plans = every_plan(problem_of(graph, mesh, hardware=ONE_NODE, **options))
    except TooMany:
        reject()
    limit = data.draw(st.sampled_from(np.unique(plans["memory"]).tolist()))
    least = plans[options["objective"]][plans["memory"] <= limit].min()
    problem = problem_of(graph, mesh, hardware=ONE_NODE, memory=limit, **options)
    symmetry = Symmetry.of(problem.costs)
    outcome = search(TableEncoding(problem, Deadline(), symmetry=symmetry).network, Settings(), Deadline())
    assert symmetry.order == 2 and not outcome.infeasible
    assert outcome.bound <= least and even_compute(problem) <= least


@given(data=st.data())
def test_going_through_orbits_keeps_the_optimum(data):
    graph, mesh, options = data.draw(questions(2, ["2x2", "2x2x2"], most_pins=1, most_rank=1))
    options |= {"hardware": ONE_NODE, "gap": 0}
    plain = plan_of(graph, mesh, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardsat.planning.mesh.search._MANY_CELLS", 0)
        patch.setattr("shardsat.planning.mesh.search._MANY_AXES", 3)
        other = plan_of(graph, mesh, **options)
    assert (other.status, other.cost) == (plain.status, plain.cost)


@given(data=st.data())
def test_a_route_that_stops_at_its_target_is_the_cheapest(data):
    tensor, mesh = TensorType((8, 4), "f32"), Mesh("2x2x2")
    source = data.draw(st.sampled_from(costs.layouts(tensor.shape, mesh)))
    target, expected = data.draw(st.sampled_from(sorted(costs.moves_from(tensor, source, mesh, TOY, False).items())))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardsat.cost.routes._FEW_LAYOUTS", 0)
        route = problem_of(small_model("mlp"), mesh).router.route(Cargo(tensor), source, target)
    assert route[1:] == expected


def test_joined_axes_lie_together_and_a_pin_that_parts_them_leaves_no_such_plan():
    graph, mesh = small_model("mlp", layers=1), Mesh(a=2, b=2, c=2)
    found = plan_joined(problem_of(graph, mesh, train=True, co_shard=True), 2, Settings(), Deadline(), solve_again)
    used = {frozenset(layout.split_axes) & {"a", "b"} for layout in found.layouts}
    assert used <= {frozenset(), frozenset("ab")} and frozenset("ab") in used
    pinned = problem_of(graph, mesh, {graph.parameters[0]: "[a, -]"}, train=True, co_shard=True)
    assert plan_joined(pinned, 2, Settings(), Deadline(), solve_again) is None


def test_tables_that_would_not_fit_narrow_the_space_and_keep_a_true_bound(monkeypatch):
    graph, job = small_model("mlp"), {"train": True, "co_shard": True, "gap": 0, "threads": 1, "hardware": TOY}
    best = shardsat.plan(graph, "2x2", **job)
    monkeypatch.setattr("shardsat.encodings.table.MOST_CELLS", 0)
    with pytest.warns(shardsat.Notice, match="too many for memory"):
        narrowed = shardsat.plan(graph, "2x2", **job)
    assert 0 < narrowed.lower_bound <= best.cost <= narrowed.cost
    assert shardsat.verify(narrowed)


@pytest.mark.parametrize(("mesh", "share"), [("2x2x2", 1), ("2x2x2", 0.8), ("2x4", 0.8)])
def test_a_warm_start_keeps_the_optimum_within_its_bound(mesh, share, monkeypatch):
    graph, job = small_model("mlp", layers=1), {"train": True, "co_shard": True, "overlap": 0}
    least, most = (plan_of(graph, mesh, objective=each, **job).peak_memory_bytes for each in ("memory", "time"))
    job["memory"] = int(least + share * (most - least))
    plain = plan_of(graph, mesh, **job)
    monkeypatch.setattr("shardsat.planning.planner._MANY_PORTS", 0)
    monkeypatch.setattr("shardsat.planning.planner._MANY_BLOCKS", 0)
    started = plan_of(graph, mesh, **job)
    assert started.lower_bound <= plain.cost and plain.lower_bound <= started.cost
    assert started.fits and started.gap <= started.options.gap


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"overlap": 0}, {"kernels": "eager"}], ids=str)
def test_the_compute_bound_knows_that_small_kernels_wait_for_the_host(options):
    graph, hardware = small_model("gpt2", layers=1), Hardware.load("h100")
    plan = plan_of(graph, "a=2", train=True, hardware=hardware, **options)
    bound = even_compute(build_problem(graph, plan.mesh, hardware, plan.options))
    assert plan.host_seconds and 0.8 * plan.cost < bound / 1e9 <= plan.cost
