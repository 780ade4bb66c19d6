"""Pipelines, chosen recomputation and experts: their figures, their numbers, and how they read."""

import json
import re
import warnings

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardsat
from shardsat import InputError, Notice, Plan
from shardsat.pipeline.schedules import SCHEDULES
from shardsat.report.folding import ranges
from tests.oracles import schedules
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of, small_model
from tests.support.problems import TOY, chains


def estimate(graph, recipe, **options):
    with warnings.catch_warnings(action="ignore", category=Notice):
        return shardsat.estimate(graph, recipe, train=True, **options)


@pytest.mark.parametrize(
    "recipe",
    [
        "pp=4,micro_batch=1",
        "pp=2,stages=3/1/1/3,micro_batch=1",
        "dp=8,pp=2,zero=3,interleave=3,micro_batch=1",
        *(f"dp=4,pp=2,zero=1,micro_batch=1,schedule={name}" for name in ("zero-bubble", "zb-v", "dualpipe-v")),
    ],
)
def test_the_step_is_the_schedule_run_with_the_times_in_the_file(recipe):
    plan = estimate(shardsat.load_model("llama3-8b", train=True, layers=8, batch=32, seq=512), recipe).to_json()
    pipeline = plan["pipeline"]
    schedule = SCHEDULES[pipeline["schedule"]](pipeline["ranks"], pipeline["interleave"], pipeline["microbatches"])
    seconds = {
        (at, phase): chunk[f"{phase}_seconds"]
        for at, chunk in enumerate(pipeline["chunks"])
        for phase in schedule.phases
    }
    ends = schedules.finishing_times(schedule, lambda chunk, phase: seconds[chunk, phase])
    assert max(
        end + stage["update_seconds"] for end, stage in zip(ends, pipeline["stages"], strict=True)
    ) == pytest.approx(plan["step_seconds"])
    for rank, stage in enumerate(pipeline["stages"]):
        passes = sum(time for (at, _), time in seconds.items() if pipeline["chunks"][at]["rank"] == rank)
        assert pipeline["microbatches"] * passes + stage["update_seconds"] == pytest.approx(stage["seconds"])


def test_an_axis_called_pp_holds_a_pipeline_unless_told_otherwise():
    graph = small_model("mlp")
    assert plan_of(graph, "pp=2", train=True).pipeline.ranks == 2
    assert plan_of(graph, "pp=2", train=True, pipeline="none").pipeline is None
    with pytest.raises(InputError, match="Add --train, or rename it"):
        plan_of(graph, "pp=2")


def test_a_heavy_loss_leaves_its_rank_fewer_layers_and_the_first_rank_holds_most():
    graph = shardsat.load_model("llama3-8b", train=True, layers=12, batch=16, seq=2048)
    plan = shardsat.plan(graph, "pp=4", train=True, pipeline="pp", microbatches=16, gap=0.01)
    layers = [stage.layers for stage in plan.pipeline.stages]
    assert (
        sum(layers) == 12
        and layers[-1] < 3
        and plan.step_seconds < 0.9 * estimate(graph, "pp=4,micro_batch=1").step_seconds
    )
    assert plan.peak_memory_bytes == plan.pipeline.stages[0].peak_memory_bytes
    assert (
        f"\n4 pipeline stages ({', '.join(map(str, layers))} layers), 16 microbatches of 1 sequence\n"
        in shardsat.describe(plan)
    )


@settings(max_examples=settings.default.max_examples // 2)
@given(st.data(), chains(st.integers(2, 6), most_ops=3, widths=[2, 4], batch=8))
def test_any_pipeline_computes_the_unsharded_step_within_each_ranks_memory(data, graph):
    mesh = data.draw(st.sampled_from(["pp=2,a=2", "pp=3", "a=2,pp=2"]))
    options = {
        "microbatches": st.sampled_from([4, 2, 1, 8]),
        "interleave": st.sampled_from([1, 2, "auto"]),
        "recompute": st.sampled_from(["auto", "block", "none"]),
        "kernels": st.sampled_from(["eager", "fused"]),
        "objective": st.sampled_from(["time", "memory"]),
        "overlap": st.just(0),
    }
    try:
        plan = plan_of(graph, mesh, train=True, pipeline="pp", gap=0.3, **data.draw(st.fixed_dictionaries(options)))
    except InputError:
        assume(False)
    assert plan.gap <= 0.3
    arrays = arrays_for(graph)
    run = shardsat.run(Plan.from_json(json.loads(json.dumps(plan.to_json()))), arrays)
    assert_unsharded_results(plan, arrays, run.outputs, 1e-5)
    assert (
        run.bytes_sent == pytest.approx(plan.bytes_sent, rel=0.05) and run.peak_memory_bytes <= plan.peak_memory_bytes
    )
    assert shardsat.verify(plan).failure is None


RECIPES = [
    ("llama", "dp=2,pp=2,zero=3,micro_batch=1,recompute=block"),
    ("llama", "tp=2,pp=2,sp,interleave=2,micro_batch=1"),
    ("llama", "cp=2,pp=2,zero=1,cp_by=keys,stages=3/1"),
    ("llama", "cp=2,dp=2,zero=2,cp_by=heads"),
    ("gpt2", "tp=2,pp=3,micro_batch=2"),
    ("mixtral", "dp=2,ep=2,pp=2,zero=1,micro_batch=1"),
    ("mixtral", "dp=2,tp=2,ep=4,sp,recompute=selective"),
]


@pytest.mark.parametrize(("name", "recipe"), RECIPES)
def test_recipes_run_and_verify(name, recipe):
    graph = small_model(name, "f64", layers=4)
    plan = estimate(graph, recipe, hardware=TOY, overlap=0)
    assert shardsat.verify(plan).failure is None
    kinds = {each.kind for each in plan.collectives}
    assert ("send" in kinds) == ("pp" in recipe) and ("all_to_all" in kinds or not re.search("ep=|heads", recipe))
    if name != "gpt2":  # Its dropout differs from one microbatch to the next.
        run = shardsat.run(plan, arrays := arrays_for(graph))
        assert_unsharded_results(plan, arrays, run.outputs)
        assert name == "mixtral" or 0.9 * plan.peak_memory_bytes <= run.peak_memory_bytes <= plan.peak_memory_bytes


def test_no_token_is_dropped_when_all_choose_one_expert():
    graph = small_model("mixtral", "f64", layers=1)
    plan, arrays = estimate(graph, "dp=4,ep=4", hardware=TOY), arrays_for(graph)
    arrays["input_ids"][:] = 3
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays).outputs)
    assert estimate(graph, "dp=4,ep=4", hardware=TOY, expert_load=4).compute_seconds > plan.compute_seconds


@pytest.fixture(scope="module")
def recomputing():
    """Halfway between what saving everything and what recomputing every block needs."""
    graph = shardsat.load_model("llama3-8b", train=True, layers=8, batch=16, seq=8192)
    free = [shardsat.plan(graph, "dp=8", train=True, memory=None, recompute=each) for each in ("none", "block")]
    limit = sum(each.peak_memory_bytes for each in free) // 2
    return [
        shardsat.plan(graph, "dp=8", train=True, memory=limit, recompute=each, gap=0.01) for each in ("block", "auto")
    ]


@pytest.mark.xdist_group("recomputing")
def test_chosen_recomputation_beats_whole_blocks_and_lies_in_runs(recomputing):
    block, auto = recomputing
    assert auto.fits and auto.step_seconds <= 0.92 * block.step_seconds
    assert set(auto.recomputed) < set(block.recomputed)
    by_name = {}
    for layer, name in re.findall(r"block\.(\d+)\.(\S+)", " ".join(auto.recomputed)):
        by_name.setdefault(name, []).append(int(layer))
    assert max(ranges(layers).count(",") for layers in by_name.values()) <= 1
    assert re.search(r"recomputed in layers? \d", shardsat.describe(auto).splitlines()[1])


@pytest.mark.xdist_group("recomputing")
def test_diff_and_explain_speak_of_recomputation(recomputing):
    block, auto = recomputing
    difference = shardsat.diff(block, auto)
    assert set(difference.recomputed) == set(block.recomputed) - set(auto.recomputed)
    assert re.search(r"recomputed +first +second\n\S+ +yes +no", shardsat.describe_difference(difference))
    name = next(each for each in auto.recomputed if each.endswith("gated"))
    assert "makes it again" in shardsat.describe_explanation(shardsat.explain(auto, name))
    unsaved = shardsat.explain(auto, f"{name}:saved")
    assert unsaved.to_json()["layout"] is None and "is absent" in shardsat.describe_explanation(unsaved)


def test_the_other_commands_understand_stages(cli, tmp_path):
    job = ["gpt2", "--layers", 4, "--train", "--batch", 8, "--seq", 128, "--microbatches", 4, "--gap", 0.05]
    piped, plain = tmp_path / "piped.json", tmp_path / "plain.json"
    status, out, _ = cli(
        "compare", *job, "--mesh", "pp=2,dp=2", "--pipeline", "pp", "--recipe", "dp=2,pp=2", "-o", piped
    )
    assert (status, "2 pipeline stages" in out, "Your recipe, dp=2,pp=2" in out) == (0, True, True)
    assert cli("plan", *job, "--mesh", "dp=2", "-o", plain)[0] == 0
    assert re.search(r"bubble.*\n(.|\n)*\n1 +none +\d layers", cli("diff", plain, piped)[1])
    assert "on rank 1 of the pipeline" in cli("explain", piped, "transformer.ln_f.weight")[1]
    assert cli("explain", piped, "transformer.wte.weight", "--instead", "[-, dp]")[0] == 0
    plan = Plan.load(piped)
    assert "The pipeline's schedule" in shardsat.html_report(plan)
    assert json.loads(shardsat.export(plan, "dtensor"))["ranks"]["transformer.wte.weight"] == [0, 1]
    for refused in (lambda: shardsat.export(plan, "jax"), lambda: shardsat.jax.parallelize(plan)):
        with pytest.raises(InputError, match="--pipeline none"):
            refused()
    status, _, err = cli("plan", *job, "--mesh", "pp=2,dp=2", "--pipeline", "pp", "--memory", "300MiB")
    assert (status, bool(re.search(r"Largest at its peak, on rank \d", err))) == (3, True)
