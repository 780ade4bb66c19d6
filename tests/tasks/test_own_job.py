"""`calibrate` on a job's own steps, and `advise`."""

import json
from dataclasses import replace

import pytest

import shardsat
from shardsat import Hardware, InputError, Notice
from shardsat.cost.model import ERROR_BETWEEN_RUNS

H100 = Hardware.load("h100")
GRAPH = shardsat.load_model("llama3-8b", train=True, layers=4, batch=32, seq=4096)
SLOW = "dp=4,tp=4,zero=1,micro_batch=1,recompute=full"


def estimate(recipe, **options):
    return shardsat.estimate(GRAPH, recipe, train=True, **options)


def test_one_run_is_met_with_one_constant(cli, tmp_path):
    (plan := estimate(SLOW)).save(mine := tmp_path / "mine.json")
    measured, lab = 1.2 * plan.step_seconds, tmp_path / "lab.json"
    status, out, _ = cli("calibrate", "--plan", mine, "--step-seconds", f"{measured * 1000}ms", "-o", lab)
    changed = [key for key, value in Hardware.load(lab).to_json().items() if value != H100.to_json()[key]]
    assert status == 0 and len(changed) == 2 and changed[0] == "name" and changed[1] in out
    assert estimate(SLOW, hardware=lab).step_seconds == pytest.approx(measured, rel=0.005)
    assert shardsat.calibrate(plan=plan, step_seconds=plan.step_seconds).fitted == []


@pytest.mark.parametrize(
    "truth",
    [{"network_bandwidth": 15e9}, {"sustained_share": 0.6}, {"network_bandwidth": 15e9, "sustained_share": 0.6}],
)
def test_several_runs_find_the_constants_that_differ(truth):
    recipes = ["dp=8,micro_batch=2", "dp=2,tp=8,sp", "dp=2,cp=2,tp=8,cp_by=keys", "dp=32,zero=3"]
    options = {"overlap": 0, "cuda_graphs": True}
    times = [estimate(each, hardware=replace(H100, **truth), **options).step_seconds for each in recipes]
    found = shardsat.calibrate(plan=[estimate(each, **options) for each in recipes], step_seconds=times)
    assert {name: getattr(found.hardware, name) for name in found.fitted} == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize(("factor", "words"), [(6, "likely a fault in the job"), (0.3, "the plan is another job")])
def test_a_factor_that_no_cluster_explains_is_a_fault_and_bends_no_constant(factor, words):
    plans = [estimate(SLOW), estimate("dp=8,micro_batch=2")]
    with pytest.warns(Notice, match=f"run 1 .*{words}"):
        found = shardsat.calibrate(plan=plans, step_seconds=[factor * plans[0].step_seconds, plans[1].step_seconds])
    assert found.fitted == [] and [each.is_faulty for each in found.runs] == [True, False]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "nothing to fit"),
        ({"plan": SLOW}, "1 plans and 0 times"),
        ({"plan": SLOW, "step_seconds": 0}, "--step-seconds is 0"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(InputError, match=message):
        shardsat.calibrate(**keywords | ({"plan": estimate(SLOW)} if keywords else {}))


def test_each_change_costs_what_its_estimate_does_and_names_its_flags(cli, tmp_path):
    job = {"target": "megatron", "overlap": 0}
    (plan := estimate(SLOW, **job)).save(tmp_path / "mine.json")
    changes = json.loads(cli("advise", tmp_path / "mine.json", "--json")[1])["changes"]
    times = [each["step_seconds"] for each in changes]
    assert times == sorted(times) and times[-1] <= (1 - ERROR_BETWEEN_RUNS) * plan.step_seconds
    for each in changes:
        option = dict([each["change"].removeprefix("--").split()]) if each["recipe"] is None else {}
        own = estimate(each["recipe"] or SLOW, **job | option)
        assert (own.step_seconds, own.peak_memory_bytes, True) == (
            each["step_seconds"],
            each["peak_memory_bytes"],
            each["fits"],
        )
    by_change = {each["change"]: each for each in changes}
    assert "--tensor-model-parallel-size 2" in by_change["tp=2, so dp=8"]["settings"]
    assert "remove --recompute-granularity" in by_change["recompute=none"]["settings"]
    assert not any(each["changes_results"] for each in changes)
    (narrow,) = (
        each for each in shardsat.advise(estimate("dp=8,micro_batch=2", **job)).changes if each.changes_results
    )
    assert (narrow.change, narrow.recipe, narrow.settings[0]) == ("--precision fp8", None, "--fp8-format hybrid")


def test_only_what_fits_and_what_the_framework_runs_is_advised():
    job = {"recipe": "dp=8,zero=3,micro_batch=4,recompute=full", "target": "deepspeed"}
    advice = shardsat.advise(estimate(**job, memory=estimate(**job).peak_memory_bytes))
    assert "recompute=none" in [each.change for each in advice.too_large]
    assert all(each.fits and not each.change.startswith(("--kernels", "--precision", "pp")) for each in advice.changes)


def test_a_job_that_does_not_fit_is_told_what_makes_room():
    advice = shardsat.advise(estimate("dp=8,zero=1", target="deepspeed", memory="32GiB"))
    settings = {each.change: each.settings for each in advice.changes}
    assert not advice.today.fits and all(each.fits for each in advice.changes)
    assert "train_micro_batch_size_per_gpu: 2" in settings["micro_batch=2"]
    assert "so it does not fit" in shardsat.describe_advice(advice)


def test_advice_is_for_the_given_hardware_and_needs_a_recipe():
    slow = replace(H100, name="lab", network_bandwidth=2e9)
    assert shardsat.advise(estimate(SLOW), slow).today.step_seconds == estimate(SLOW, hardware=slow).step_seconds
    with pytest.raises(InputError, match="Price your job first"):
        shardsat.advise(shardsat.plan(shardsat.load_model("mlp"), "2", train=True))
