"""Every bound that a search proves is at most the price of every plan that it covers. An inflated one is caught."""

import contextlib
import functools
import json
import math
import random
import warnings

import pytest

import shardsat
from shardsat import InputError, Mesh
from shardsat.planning.job.bounds import Argument
from shardsat.planning.job.crew import Crew, Figure
from shardsat.planning.job.job import Job
from shardsat.planning.job.recipe_screen import Way
from shardsat.planning.job.recipe_search import RecipeSearch
from shardsat.planning.job.recipe_sets import recipe_roots
from shardsat.planning.job.split_nodes import OpenSplits
from shardsat.recipes.space import storages
from shardsat.relaxation.overlay import Overlay
from shardsat.step.structure import ModelStructure
from tests.support import audit
from tests.support.patterns import patterned
from tests.support.plans import plan_of, small_model
from tests.support.problems import TOY
from tests.support.tiny_models import TINY

NARROW = {"hidden": 512, "heads": 4, "key_heads": 2, "feed_forward": 1536, "vocabulary": 2001}
JOBS = {
    "llama": ("llama3-8b", {"layers": 4, "batch": 8, "seq": 1024, "dims": NARROW}, 8, {"memory": "600MiB"}),
    "odd sizes": (
        "llama3-8b",
        {"layers": 2, "batch": 6, "seq": 384, "dims": NARROW | {"tied": 1}},
        6,
        {"costs": "peak"},
    ),
    "gpt2": ("gpt2", {"layers": 4, "batch": 4, "seq": 512}, 4, {"overlap": 0.5, "hardware": "a100"}),
    "experts": ("mixtral-8x7b", {"layers": 2, "batch": 4, "seq": 512, "dims": NARROW | {"experts": 4}}, 4, {}),
    "fine-tuning": (
        "llama3-8b",
        {"layers": 4, "batch": 4, "seq": 512, "dims": NARROW},
        4,
        {"lora": 8, "base_dtype": "nf4", "optimizer": "muon", "offload": "optimizer,parameters,activations"},
    ),
}


@functools.cache
def job_of(name):
    model, sizes, devices, options = JOBS[name]
    graph, options = shardsat.load_model(model, train=True, **sizes), {"hardware": "h100"} | options
    count = 16 if name == "experts" else 11  # Enough for some pipeline to be among them.
    return graph, devices, options, audit.random_estimates(graph, devices, count, **options)


def bounds_of_all_recipes(name, patch):
    """With no cutoff, the search opens every node that leads to one of the recipes. None is priced."""
    graph, devices, options, recipes = job_of(name)
    wanted = {shardsat.Recipe(each.recipe).changed(stages=None, interleave=1) for each in recipes}
    wanted = {each.changed(micro_batch=None, recompute=None, recompute_layers=None) for each in wanted}
    patch.setattr(RecipeSearch, "cutoff", lambda _: float("inf"))
    patch.setattr("shardsat.planning.job.recipe_nodes.OneRecipe.refined", lambda *_: [])
    patch.setattr("shardsat.planning.job.recipe_search.storages", keeping(wanted))
    patch.setattr("shardsat.planning.job.search.AllMeshes.refined", lambda *_: [])
    refined, blocks = OpenSplits.refined, ModelStructure(graph).blocks

    def refined_if_it_has_one(node, *given):
        return refined(node, *given) if any(audit.covers(node.bound.covers, each, blocks) for each in recipes) else []

    patch.setattr(OpenSplits, "refined", refined_if_it_has_one)
    used = {shardsat.Recipe(each.recipe).pipeline(JOBS[name][1]["batch"]) for each in recipes}

    def roots_of_those(search, schedules):
        kept = {key: tuple(filter(used.__contains__, own)) for key, own in schedules.items()}
        return recipe_roots(search, {key: own for key, own in kept.items() if own})

    patch.setattr("shardsat.planning.job.recipe_queue.recipe_roots", roots_of_those)
    return audit.audited(graph, devices, time_limit=None, **options).bounds, recipes


def test_microbatches_also_cut_what_is_made_of_constants():
    graph = shardsat.Graph()
    x, table = graph.input("x", [16, 512, 256]), graph.parameter("table", [2, 256])
    kinds = graph.op("embedding", graph.op("full", shape=[16, 512], value=0, dtype="i64"), table)
    hidden = graph.op("matmul", graph.op("multiply", x, graph.op("softmax", kinds)), graph.parameter("w", [256, 256]))
    graph.output(graph.op("mean", hidden))
    recipe = shardsat.estimate(graph, "dp=1,micro_batch=2", train=True)
    found, bounds = audit.audited(graph, 1, "h100", microbatches=8, memory=recipe.peak_memory_bytes)
    assert Argument.TEMPLATES in audit.check(bounds, [recipe]) and found.searched.best_recipe.proved


@pytest.mark.parametrize(
    ("kind", "recipe"), [("gpt_oss", "dp=2,cp=2,ep=4,zero=3"), ("llama4_text", "dp=2,cp=2,zero=1")]
)
def test_a_recipe_that_just_fits_is_found_where_a_model_flattens_its_tokens(kind, recipe, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **TINY[kind]}))
    graph = shardsat.load_model(tmp_path, train=True, batch=8, seq=128)
    with warnings.catch_warnings(action="ignore"):
        priced = shardsat.estimate(graph, recipe, train=True)
    monkeypatch.setattr("shardsat.planning.job.recipe_search.storages", keeping({shardsat.Recipe(recipe)}))
    monkeypatch.setattr("shardsat.planning.job.search.AllMeshes.refined", lambda *_: [])
    found, bounds = audit.audited(graph, 4, "h100", memory=priced.peak_memory_bytes, microbatches=1, pipeline=1)
    assert found.cost == priced.cost and Argument.TEMPLATES in audit.check(bounds, [priced])


@pytest.mark.parametrize("recipe", ["dp=2,recompute_layers=5", "pp=2,micro_batch=1,recompute_layers=3"])
def test_a_recipe_that_just_fits_is_found_whatever_number_of_layers_it_recomputes(recipe, monkeypatch):
    graph = shardsat.load_model("llama3-8b", train=True, layers=8, batch=2, seq=2048, dims=NARROW)
    with warnings.catch_warnings(action="ignore"):
        priced = shardsat.estimate(graph, f"{recipe},recompute=block", train=True)
    wanted = shardsat.Recipe(priced.recipe).changed(micro_batch=None, recompute=None, recompute_layers=None)
    monkeypatch.setattr("shardsat.planning.job.recipe_search.storages", keeping({wanted}))
    monkeypatch.setattr("shardsat.planning.job.recipe_sets._FURTHER_WAYS", [Way("block", 1)])
    monkeypatch.setattr("shardsat.planning.job.search.AllMeshes.refined", lambda *_: [])
    asked = {"microbatches": priced.options.microbatches, "pipeline": wanted.pp, "schedule": "1f1b", "interleave": 1}
    found = audit.audited(graph, 2, "h100", memory=priced.peak_memory_bytes, gap=0, **asked).plan
    assert found.fits and found.cost <= priced.cost


def test_a_pipelines_bound_holds_on_the_meshes_made_by_joining_its_axes(monkeypatch):
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, batch=8, seq=1024, dims=NARROW)
    asked = {"microbatches": 2, "schedule": "1f1b", "interleave": 1, "recompute": "none"}
    plan = plan_of(graph, "pp=2,a=4", hardware="h100", train=True, co_shard=True, pad=True, gap=0.01, **asked)
    monkeypatch.setattr(Crew, "least", lambda _, figure: 0 if figure is Figure.MESH_COST else math.inf)
    bounds = audit.audited(graph, 8, "h100", time_limit=4, pipeline=2, gap=0.1, **asked).bounds
    assert Argument.SCHEDULE in audit.check([each for each in bounds if each.covers.joined], [plan])


def test_templates_stay_tight_where_weights_are_stored_padded(monkeypatch):
    graph, recipe = shardsat.load_model("llama3-8b", train=True, layers=2, batch=6, seq=4096), "dp=3,tp=8,zero=1,sp"
    with warnings.catch_warnings(action="ignore"):
        priced = shardsat.estimate(graph, recipe, train=True)
    monkeypatch.setattr("shardsat.planning.job.recipe_search.storages", keeping({shardsat.Recipe(recipe)}))
    monkeypatch.setattr("shardsat.planning.job.search.AllMeshes.refined", lambda *_: [])
    bounds = audit.audited(graph, 24, "h100", microbatches=1, pipeline=1).bounds
    covering = [each for each in bounds if audit.covers(each.covers, priced, None)]
    highest = max(each.value for each in covering if each.argument is Argument.TEMPLATES) / 1e9
    assert 0.95 * priced.cost < highest <= priced.cost


def test_a_target_whose_only_recipe_leaves_some_weights_whole_has_a_plan():
    sizes = NARROW | {"hidden": 384, "heads": 6, "key_heads": 6, "feed_forward": 1000}
    graph = shardsat.load_model("llama3-8b", train=True, layers=1, batch=1, seq=96, dims=sizes)
    with warnings.catch_warnings(action="ignore"):
        only = shardsat.estimate(graph, "tp=6,whole_vocab", train=True, target="deepspeed")
    assert plan_of(graph, devices=6, train=True, target="deepspeed", hardware="h100").cost == only.cost


def test_no_uneven_pipeline_that_must_recompute_is_below_the_bound_of_its_schedule():
    graph = shardsat.load_model("llama3-8b", train=True, layers=6, batch=12, seq=2048, dims=NARROW)
    options = {"memory": "420MiB", "microbatches": 3, "interleave": 2, "recompute": "auto", "pipeline": "pp"}
    plans = [
        plan_of(graph, "pp=2,a=2", hardware="h100", train=True, stages=stages, gap=0.05, **options)
        for stages in ((0, 1, 3, 2), (1, 2, 2, 1))
    ]
    bounds = audit.audited(graph, shardsat.Mesh("pp=2,a=2"), "h100", time_limit=7, gap=0.05, **options).bounds
    assert all(each.recomputed for each in plans) and Argument.SCHEDULE in audit.check(bounds, plans)


@pytest.mark.parametrize("pattern", ["ABABABAB", "AAABBBBB"])
def test_no_split_of_layers_of_several_kinds_is_below_a_bound(pattern):
    graph, asked = patterned(pattern), {"pipeline": 2, "microbatches": 4, "schedule": "1f1b", "interleave": 2}
    splits = random.Random(0).sample([each for each in audit.every_split(graph, 4) if all(each)], 12)
    recipes = (shardsat.Recipe(pp=2, micro_batch=1, interleave=2, stages=each) for each in splits)
    plans = [shardsat.estimate(graph, each, train=True, hardware=TOY) for each in recipes]
    found, bounds = audit.audited(graph, 2, TOY, gap=0, recompute="none", **asked)
    by_kinds = [
        each for each in bounds if each.covers.splits and any(len(own.blocks) < 8 for own in each.covers.splits.tallies)
    ]
    assert Argument.SCHEDULE in audit.check(by_kinds, [found, *plans]) & audit.check(bounds, [found, *plans])
    assert found.status == "optimal" and found.cost <= min(each.cost for each in plans)


def keeping(wanted):
    """The search asks for the storages of a split of the tokens too, whatever its experts do."""
    splits = {each.changed(ep=1, etp=None) for each in wanted}
    return lambda widest, train: (each for each in storages(widest, train) if each in wanted | splits)


@pytest.mark.xdist_group("audit")
@pytest.mark.parametrize("name", JOBS)
def test_no_recipe_is_below_a_bound_of_its_templates(name, monkeypatch):
    assert {Argument.COMPUTE, Argument.TEMPLATES, Argument.SCHEDULE} <= audit.check(
        *bounds_of_all_recipes(name, monkeypatch)
    )


@pytest.mark.xdist_group("audit")
@pytest.mark.parametrize("name", ["llama", "odd sizes"])
def test_no_recipe_and_no_narrower_search_is_below_a_bound_of_the_search(name):
    (graph, devices, options, recipes), draw = job_of(name), random.Random(0)
    found, bounds = audit.audited(graph, devices, time_limit=60, gap=0.15, **options)
    plans = [found, *recipes, *([shardsat.estimate(graph, found.searched.best_recipe.recipe, train=True, **options)])]
    for covered in draw.sample(
        sorted({each.covers[:3] for each in bounds if each.covers.mesh and not each.covers.recipes}, key=str), 2
    ):
        asked = {"microbatches": covered[1][0], "recompute": "auto", "co_shard": True, "pad": True, "time_limit": 2}
        plans.append(plan_of(graph, covered[2], train=True, **asked, **options))
    assert {Argument.COMPUTE, Argument.RELAXATION, Argument.PRICE} <= audit.check(bounds, plans)
    assert found.lower_bound <= min(each.cost for each in plans if each.fits)
    best = found.searched.best_recipe
    assert not best.proved or 0.995 * best.step_seconds <= min(each.cost for each in recipes if each.fits)


@functools.cache
def optimal_splits(objective, interleave, schedule):
    """Of a small pipeline, each split's proved best plan."""
    graph, found = small_model("mlp", layers=4), []
    options = {"train": True, "microbatches": 4, "interleave": interleave, "recompute": "none", "objective": objective}
    options |= {"schedule": schedule}
    for stages in audit.every_split(graph, 2 * interleave):
        with contextlib.suppress(InputError):
            found.append(
                plan_of(graph, "pp=2,a=2", stages=stages, gap=0, co_shard=True, pad=True, memory=None, **options)
            )
    return graph, options, found


def bounds_of_a_pipeline(objective, interleave=1, schedule="1f1b"):
    graph, options, plans = optimal_splits(objective, interleave, schedule)
    options = {key: value for key, value in options.items() if key != "train"}
    return audit.audited(graph, Mesh("pp=2,a=2"), TOY, gap=0, pipeline="pp", memory=None, **options).bounds, plans


@pytest.mark.xdist_group("audit")
@pytest.mark.parametrize(
    "job", [("time", 1), ("time", 2), ("time", 1, "zero-bubble"), ("bytes", 1), ("memory", 1)], ids=str
)
def test_no_splits_optimum_is_below_a_bound(job):
    assert (Argument.JOINT if job[0] == "time" else Argument.RANK) in audit.check(*bounds_of_a_pipeline(*job))


def bounds_of_one_device():
    graph = small_model("mlp")
    found, bounds = audit.audited(graph, 1, TOY, gap=0, optimizer="none")
    return bounds, [
        found,
        shardsat.estimate(graph, found.searched.best_recipe.recipe, train=True, hardware=TOY, optimizer="none"),
    ]


def bounds_of_one_mesh():
    found, bounds = audit.audited(small_model("mlp"), Mesh("a=2"), TOY, gap=0, microbatches=1)
    return bounds, [found]


@pytest.mark.xdist_group("audit")
@pytest.mark.parametrize(
    "argument", [each for each in Argument if each is not Argument.NONE], ids=lambda each: each.name
)
def test_inflating_any_kind_of_bound_by_a_tenth_is_caught(argument, monkeypatch):
    objective, raised = "memory" if argument is Argument.RANK else "time", Job.raised
    optimal_splits(objective, 1, "1f1b")
    monkeypatch.setattr(
        Job,
        "raised",
        lambda job, known, value, own, *rest: raised(job, known, value * (1.1 if own is argument else 1), own, *rest),
    )
    where_tight = dict.fromkeys((Argument.COMPUTE, Argument.TEMPLATES, Argument.PRICE), bounds_of_one_device)
    where_tight[Argument.RELAXATION] = bounds_of_one_mesh
    with warnings.catch_warnings(action="ignore"), pytest.raises(AssertionError, match=f"{argument.name}.* cuts off"):
        bounds, plans = where_tight.get(argument, functools.partial(bounds_of_a_pipeline, objective))()
        audit.check([each for each in bounds if each.argument is argument], plans)


def test_templates_that_overstate_a_price_are_trusted_no_further(monkeypatch):
    graph, raised = small_model("mlp"), Job.raised
    true = plan_of(graph, devices=2, train=True, target="deepspeed")
    monkeypatch.setattr(
        Job,
        "raised",
        lambda job, known, value, own, *rest: raised(
            job, known, value * (2 if own is Argument.TEMPLATES else 1), own, *rest
        ),
    )
    assert 0 < plan_of(graph, devices=2, train=True, target="deepspeed").lower_bound < true.lower_bound


def test_a_recipe_that_fits_is_found_at_once_where_templates_count_too_little_memory(monkeypatch):
    graph = shardsat.load_model("gpt2", train=True, layers=6, batch=2, seq=1024, dims={"flash": 0, "vocabulary": 512})
    lean = shardsat.estimate(graph, "dp=2,recompute=block", train=True)
    for name, counted in (("lasting", Overlay.lasting), ("working", Overlay.working)):
        monkeypatch.setattr(Overlay, name, lambda *given, counted=counted: 0 * counted(*given))
    monkeypatch.setattr("shardsat.planning.job.recipe_queue._MOST_MISFITS", 1)
    found = shardsat.plan(graph, devices=2, train=True, pipeline=1, memory=lean.peak_memory_bytes, time_limit=0)
    assert found.fits and found.options.recompute != "none"
