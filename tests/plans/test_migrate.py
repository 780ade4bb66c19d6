"""Plans that earlier releases wrote. Each keeps its price, and no output claims its bound."""

import gzip
import json
import warnings
from pathlib import Path

import pytest

import shardsat
from shardsat import Plan
from shardsat.base.units import format_seconds

DATA = Path(__file__).parents[1] / "data"
PATHS = sorted(DATA.glob("plan-format-*"))


def stored(path):
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_it_opens_verifies_reports_and_exports(path):
    file = stored(path)
    plan = Plan.from_json(json.loads(json.dumps(Plan.from_json(file).to_json())))
    assert (plan.step_seconds, plan.lower_bound, plan.is_current) == (file["step_seconds"], file["lower_bound"], False)
    verdict = shardsat.verify(plan)
    assert verdict.failure is None and f"price: {format_seconds(plan.step_seconds)} a step" in str(verdict)
    for text in (shardsat.describe(plan), shardsat.html_report(plan, baselines=path.suffix != ".gz")):
        assert format_seconds(plan.step_seconds) in text
        assert not any(claim in text for claim in ("best possible", "proved", "optimal<", "gap ", "the best recipe"))
    if not plan.options.pad or plan.recipe is None:
        assert list(json.loads(shardsat.export(plan, "dtensor"))["parameters"]) == plan.graph.parameters


def test_a_pipeline_is_shown_at_both_prices():
    plan = Plan.from_json(stored(DATA / "plan-format-2-target.json.gz"))
    today = shardsat.estimate(plan.graph, plan.recipe, train=True, hardware=plan.hardware)
    assert today.step_seconds != plan.step_seconds and f"{format_seconds(today.step_seconds)} a step" in str(
        shardsat.verify(plan)
    )
    with warnings.catch_warnings(action="ignore"):
        today = shardsat.estimate(plan.graph, plan.recipe, train=True, hardware=plan.hardware, target="megatron")
        assert f"Modelled step: {today.step_seconds:.4g} s" in shardsat.export(plan, "megatron")


def test_a_plan_of_this_revision_with_another_price_fails():
    file = Plan.from_json(stored(DATA / "plan-format-2-pipeline.json.gz")).to_json()
    assert "the plan's" in shardsat.verify(Plan.from_json(file | {"cost_revision": Plan.cost_revision})).failure


def test_an_axis_called_pp_that_held_no_pipeline_still_holds_none():
    plan = Plan.from_json(stored(DATA / "plan-format-2-axis-pp.json.gz"))
    assert shardsat.explain(plan, plan.graph.parameters[0], "[-, -]").instead.pipeline is None
