"""Why a given mesh lost: what the plan's file says of it, and how the page finds and words that."""

import re
from dataclasses import replace

import pytest
from msgspec import structs

import shardsat
from shardsat.base.units import format_seconds
from shardsat.plans.records import Rival
from tests.report.reading import rows
from tests.support.plans import plan_of, small_model

pytestmark = pytest.mark.xdist_group("browser")


def bounds_of(plan):
    return [each for each in plan.searched.rivals if each.peak_memory_bytes is None]


def test_every_mesh_has_one_bound_and_no_plan_on_it_is_lower():
    graph, job = small_model("mlp"), {"train": True, "recompute": "none", "microbatches": "auto"}
    plan = plan_of(graph, devices=4, **job)
    for mesh, ranks, stage in (("dp=4", 1, (4,)), ("dp=2,tp=2", 1, (2, 2)), ("pp=2,dp=2", 2, (2,))):
        (bound,) = (each for each in bounds_of(plan) if each.ranks == ranks and each.stage in (stage, None))
        on_it = plan_of(graph, mesh, interleave="auto", schedule="auto", co_shard=True, **job)
        assert plan.lower_bound <= bound.cost <= on_it.cost
        counts = {each.name: each.cost for each in bounds_of(on_it)}
        assert set(counts) == {f"{mesh}, 1 microbatch", f"{mesh}, 2 microbatches", f"{mesh}, 4 microbatches"}
        assert min(*counts.values(), on_it.cost) == on_it.lower_bound
    assert not any(re.search(r"\bm\d=", each.name) for each in plan.searched.rivals)


def test_a_mesh_on_which_nothing_fits_has_no_cost_in_the_file():
    plan = plan_of(small_model("mlp"), devices=4, train=True, pipeline="none", memory=1, diagnose=False)
    assert shardsat.Plan.from_json(plan.to_json()).searched.rivals == [
        Rival("no pipeline, on any mesh", None, fits=False)
    ]


def test_the_table_has_each_candidate_of_the_file_with_its_figure(cases, visit):
    page, file = visit(cases["pipelined"].page), cases["pipelined"].file
    listed, rivals = rows(page, "#candidates"), file["searched"]["rivals"]
    assert listed[0][1::2] == [format_seconds(file["cost"]), "this plan"]
    assert {row[0].removeprefix("recipe "): row[1] for row in listed} == {
        each["name"]: "at least " * (each["peak_memory_bytes"] is None) + format_seconds(each["cost"])
        for each in rivals
    }
    page.fill("#find-candidate", "tp=2, pp=2")
    assert "2 pipeline stages, each on 2 devices" in [row[0] for row in rows(page, "#candidates")]


def test_only_a_bound_above_the_plan_rules_out_and_any_spelling_finds_its_mesh(cases, show):
    plan = cases["pipelined"].plan  # It is on 4 devices, and was asked for a gap of 5%.
    rivals = [
        Rival("dp=2,pp=2,zero=1", plan.cost / 2, 2**40, is_recipe=True, fits=False, ranks=2, stage=(2,)),
        Rival("unseen", 0, ranks=1, stage=(4,)),
        Rival("low", plan.cost * 0.8, ranks=1, stage=(2, 2)),
        Rival("near", plan.cost * 0.96, ranks=2, stage=(2,)),
        Rival("high", plan.cost * 1.5, ranks=4),
        Rival("full", None, fits=False, ranks=3, stage=(5,)),
    ]
    page = show(replace(plan, searched=structs.replace(plan.searched, rivals=rivals)), baselines=False)
    assert [row[-1] for row in rows(page, "#candidates")] == [
        "does not fit",
        "open: the search ended before it had a bound",
        "open: could save up to 20%",
        "within the gap: could save up to 4%",
        "ruled out: costs at least 1.50x the plan",
        "ruled out: no plan fits",
    ]
    recipe = "recipe dp=2,pp=2,zero=1"
    for query, found in {
        "dp=4": ["unseen"],
        "TP = 2, dp = 2": ["low"],
        "2x2": ["low"],
        "dp=4,ep=2,zero=3": ["low"],
        "pp=2,dp=2,tp=1": [recipe, "near"],
        "pp=1": ["unseen", "low"],
        "pp=4": ["high"],
        "ruled out": ["high", "full"],
        "pp=4,tp=2": [],
    }.items():
        page.fill("#find-candidate", query)
        assert [row[0] for row in rows(page, "#candidates")] == found, query
    assert "estimate --recipe" in page.inner_text("#candidates-found")
