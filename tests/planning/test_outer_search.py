"""The search over stages, microbatches, recomputation and meshes, against brute force and against every recipe."""

import contextlib
import itertools
import math
import signal
import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardsat
from shardsat import InputError, Mesh, Notice, Recipe
from shardsat.planning.job.bounds import Argument
from shardsat.planning.job.recipe_search import BEST_RECIPE_GAP, RecipeSearch
from tests.oracles import brute_force, schedules
from tests.support import audit
from tests.support.plans import plan_of, small_model
from tests.support.problems import TOY, chains, problem_of

FEW = settings(max_examples=settings.default.max_examples // 4)
FEWER = settings(max_examples=settings.default.max_examples // 5)
MODELS = st.fixed_dictionaries(
    {
        "costs": st.sampled_from(["measured", "peak"]),
        "overlap": st.sampled_from(["auto", "auto", 0, 0.5]),
        "schedule": st.sampled_from(["auto", "1f1b", "zero-bubble"]),
    }
)


def every_job(graph, mesh, interleave, counts, schedule="1f1b", **options):
    """The figures of all plans of all schedules, stages and microbatches. The product only says which it refuses."""
    found, chunks = [], mesh.size("pp") * interleave
    names = list(schedules.IN_TORCH)[: 4 if chunks > 1 else 1] if schedule == "auto" else [schedule]
    for name, count, stages in itertools.product(names, counts, audit.every_split(graph, chunks)):
        with contextlib.suppress(InputError):
            given = {"microbatches": count, "interleave": interleave, "stages": stages if chunks > 1 else None}
            problem = problem_of(graph, mesh, pipeline="pp", schedule=name, **given, **options)
            found.append(brute_force.every_plan(problem, most=300_000 if "a" in mesh.names else 40_000))
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]} if found else None


def check_against_brute_force(data, graph, mesh, counts, interleave=1, **options):
    try:
        figures = every_job(graph, mesh, interleave, counts, train=True, **options)
    except brute_force.TooMany:
        figures = None
    assume(figures)
    objective, peaks = options.get("objective", "time"), np.unique(figures["memory"])
    fastest_peak = figures["memory"][figures[objective] == figures[objective].min()].min()
    limit = int(data.draw(st.sampled_from([*peaks[peaks <= fastest_peak][:12], peaks[0] - 1, fastest_peak])))
    optimum = figures[objective][figures["memory"] <= limit].min(initial=2**62) / (1e9 if objective == "time" else 1)
    microbatches = "auto" if len(counts) > 1 else counts[0]
    asked = {
        "train": True,
        "pipeline": "pp",
        "microbatches": microbatches,
        "interleave": interleave,
        "memory": limit,
        "diagnose": False,
        **options,
    }
    exact, rough = (plan_of(graph, mesh, gap=gap, **asked) for gap in (0, 0.3))
    if limit < peaks[0]:
        assert (exact.status, rough.status) == ("infeasible", "infeasible")
    else:
        assert (exact.status, exact.cost) == ("optimal", optimum)
        assert rough.lower_bound <= optimum <= rough.cost and rough.peak_memory_bytes <= limit


@FEW
@given(st.data(), chains(st.integers(2, 4)), st.sampled_from([2, 2, 3, 1]), MODELS)
def test_stages_microbatches_and_recomputation_reach_the_optimum(data, graph, ranks, model):
    objective = data.draw(st.sampled_from(["time", "time", "time", "memory", "bytes"]))
    check_against_brute_force(data, graph, Mesh(pp=ranks), [1, 2, 4], recompute="auto", objective=objective, **model)


@FEWER
@given(st.data(), chains(st.integers(2, 3), most_ops=1, widths=[1]), MODELS)
def test_stages_and_layouts_reach_the_optimum_together(data, graph, model):
    mesh = Mesh(data.draw(st.sampled_from(["pp=2,a=2", "a=2,pp=2"])))
    check_against_brute_force(data, graph, mesh, [data.draw(st.sampled_from([1, 2]))], **model)


@FEW
@given(st.data(), chains(st.integers(4, 6), most_ops=1), st.sampled_from([[2], [4], [2, 4]]), MODELS)
def test_an_interleaved_pipeline_reaches_the_optimum_of_all_its_uneven_splits(data, graph, counts, model):
    recompute = data.draw(st.sampled_from(["none", "block", "auto"]))
    model |= {"schedule": data.draw(st.sampled_from([*schedules.IN_TORCH, "auto"]))}
    check_against_brute_force(data, graph, Mesh(pp=2), counts, interleave=2, recompute=recompute, **model)


@FEWER
@given(st.data(), chains(st.integers(2, 7), most_ops=3, widths=[4, 6], batch=8), MODELS)
def test_no_bound_is_above_a_plan_of_a_random_model(data, graph, model):
    mesh = Mesh(data.draw(st.sampled_from(["pp=1,a=4", "pp=1,a=2,b=2", "pp=2,a=2", "pp=2,a=3,b=2", "pp=3,a=2"])))
    options = {"pipeline": "pp", "co_shard": True, "pad": data.draw(st.booleans()), **model}
    options |= {
        "microbatches": data.draw(st.sampled_from([1, 2, 4])),
        "recompute": data.draw(st.sampled_from(["auto", "none"])),
    }
    options |= {"interleave": data.draw(st.sampled_from([1, "auto"])), "tp_overlap": data.draw(st.booleans())}
    try:
        free = plan_of(graph, mesh, train=True, memory=None, gap=0.02, time_limit=2, **options)
    except InputError:
        assume(False)
    limit = int(free.peak_memory_bytes * data.draw(st.sampled_from([1, 0.9, 0.75])))
    tight = plan_of(graph, mesh, train=True, memory=limit, gap=0.02, time_limit=2, diagnose=False, **options)
    for plan in (free, tight) if tight.cost else (free,):
        audit.check(
            audit.audited(graph, mesh, TOY, 2, memory=plan.peak_memory_bytes, gap=0.02, **options).bounds, [plan]
        )


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_the_relaxation_is_near_the_optimum_of_a_transformer_and_not_above_it(name):
    graph, options = small_model(name, layers=5), {"memory": None, "microbatches": 1, "recompute": "none", "pad": False}
    best = plan_of(graph, "2", train=True, gap=0, co_shard=True, **options)
    bounds = audit.audited(graph, Mesh("2"), TOY, gap=0.2, **options).bounds
    assert (
        0.9 * best.cost < max(each.value for each in bounds if each.argument is Argument.RELAXATION) / 1e9 <= best.cost
    )


@settings(max_examples=settings.default.max_examples // 8)
@given(chains(st.integers(2, 3), widths=[2, 4]), st.sampled_from([4, 3, 2]), MODELS)
def test_the_best_of_all_meshes_is_found(graph, devices, model):
    options = {"train": True, "gap": 0, "memory": None, "co_shard": True, "pad": True, "recompute": "none", **model}
    costs = []
    for mesh in {2: ["a=2", "pp=2"], 3: ["a=3", "pp=3"], 4: ["a=4", "a=2,b=2", "pp=2,a=2", "pp=4"]}[devices]:
        for count in (1, 2, 4):
            with contextlib.suppress(InputError):
                pipeline = {"pipeline": "pp", "interleave": "auto"} if "pp" in mesh else {}
                costs.append(plan_of(graph, mesh, microbatches=count, **pipeline, **options).cost)
    found = plan_of(graph, devices=devices, **options)
    assert (found.status, found.cost) == ("optimal", min(costs))


def recipes(devices, batch):
    for tp, cp, pp in itertools.product((1, 2), (1, 2), (1, 2, 4)):
        if (dp := devices // (tp * cp * pp)) and batch % dp == 0:
            for zero, recompute in itertools.product((0, 1, 3), ("none", "block")):
                yield Recipe(dp=dp, tp=tp, cp=cp, pp=pp, sp=tp > 1, zero=zero, recompute=recompute, micro_batch=1)


def test_no_recipe_that_fits_is_cheaper_than_the_plan_or_than_the_best_recipe():
    graph, job = small_model("llama", layers=4), {"train": True, "hardware": TOY, "memory": 70_000}
    found = plan_of(graph, devices=4, gap=0.03, **job)
    with warnings.catch_warnings(action="ignore", category=Notice):
        priced = [shardsat.estimate(graph, each, **job) for each in recipes(4, 4)]
        named = shardsat.estimate(graph, found.searched.best_recipe.recipe, **job)
    fitting = [each.cost for each in priced if each.fits]
    assert 0 < len(fitting) < len(priced)
    assert found.lower_bound <= found.cost <= named.cost == found.searched.best_recipe.step_seconds
    assert found.searched.best_recipe.proved and (1 - BEST_RECIPE_GAP) * named.cost <= min(fitting)
    assert named.fits and found.gap <= 0.03 and shardsat.verify(found).passed


def test_with_no_time_the_plan_is_the_best_recipe():
    found = plan_of(small_model("llama"), devices=4, train=True, time_limit=0)
    assert (found.status, found.recipe) == ("feasible", found.searched.best_recipe.recipe)
    assert 0 < found.lower_bound < found.cost
    assert plan_of(small_model("llama"), "pp=2,a=2", train=True, pipeline="pp", time_limit=0).status == "feasible"


def test_ctrl_c_ends_the_search_for_the_first_recipe(monkeypatch):
    splits = RecipeSearch.splits
    monkeypatch.setattr(RecipeSearch, "splits", lambda *given: signal.raise_signal(signal.SIGINT) or splits(*given))
    found = plan_of(small_model("llama"), devices=4, train=True, time_limit=0)
    assert (found.status, found.interrupted, found.searched.best_recipe) == ("unknown", True, None)


def test_ctrl_c_returns_the_best_plan_so_far():
    seen = []

    def interrupt(cost, bound):
        seen.append(cost)
        if len(seen) == 1:
            signal.raise_signal(signal.SIGINT)

    found = plan_of(small_model("llama"), devices=4, train=True, gap=0, progress=interrupt)
    assert (found.interrupted, found.cost) == (True, seen[0])


def test_a_batch_that_cannot_be_divided_gets_a_note_and_a_plan():
    with pytest.warns(Notice) as notes:
        found = shardsat.plan(small_model("mlp", layers=3), devices=6, train=True, hardware=TOY, gap=0.1)
    assert any("a batch of 4 cannot be divided among 6 devices" in str(each.message) for each in notes)
    assert found.mesh.devices == 6 and shardsat.verify(found).passed


def test_what_is_given_is_not_chosen():
    given = {"microbatches": 2, "recompute": "block", "interleave": 1}
    found = plan_of(small_model("llama"), devices=4, train=True, pipeline=2, **given)
    assert {name: getattr(found.options, name) for name in given} == given and found.pipeline.ranks == 2
    assert plan_of(small_model("llama"), devices=2, train=True, pipeline="none").pipeline is None
    assert math.isclose(plan_of(small_model("mlp", train=False), devices=1).gap, 0, abs_tol=0.05)


def test_a_model_that_fits_on_no_mesh_is_refused_at_once(cli):
    status, _, err = cli("plan", "llama3-8b", "--layers", 8, "--train", "--devices", 4, "--memory", "1GiB")
    assert (status, "limit  1.00 GiB per device" in err, "use more devices" in err) == (3, True, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "give --devices"),
        ("--devices 8 --mesh 2x2", "has 4 devices, and --devices says 8"),
        ("--devices 8 --pipeline 3", "3 ranks do not divide 8 devices"),
        ("--devices 8 --microbatches 5", "divides the batch"),
        ("--devices 8 --encoding direct", "needs one mesh with no pipeline"),
        ("--devices 8 --interleave 9", "--interleave 9 suits no pipeline"),
        ("--mesh pp=2,dp=2 --pipeline p", "Did you mean 'pp'"),
        ("--mesh pp=16 --pipeline pp", "can be cut into at most"),
        ("--mesh pp=2 --pipeline pp --interleave 2", "needs a multiple of pp=2 microbatches"),
        ("--mesh pp=2 --pipeline pp --stages 1/1", "has 2 layers, and the model 4"),
        ("--mesh a=2 --interleave 2", "needs a pipeline"),
        ("--mesh a=2 --schedule zb-v", "--schedule zb-v needs a pipeline"),
        ("--mesh pp=2 --schedule DualPipeV --microbatches 2", "needs 2 x pp = 4 microbatches or more"),
        ("--mesh pp=2 --pipeline pp --pin input_ids=[pp,-]", "holds the pipeline's stages"),
        ("--mesh 2 --recompute auto --encoding direct", "cannot choose what is recomputed"),
    ],
)
def test_bad_input(cli, flags, words):
    status, out, err = cli("plan", "gpt2", "--layers", 4, "--train", *flags.split())
    assert (status, out, words in err) == (2, "", True), err


def test_the_bound_lets_padding_split_an_update():
    graph = shardsat.Graph()
    x, weight = graph.input("x", [4, 2], "f32"), graph.parameter("w", [2, 2], "f32")
    for _ in range(2):
        x = graph.op("add", graph.op("matmul", x, weight), x)
    graph.output(graph.op("mean", x))
    padded = plan_of(graph, "a=3", train=True, gap=0, pad=True)
    assert plan_of(graph, devices=3, train=True, gap=0, recompute="none").lower_bound <= padded.cost


def test_meshes_are_searched_where_the_first_recipe_takes_too_long(monkeypatch):
    monkeypatch.setattr("shardsat.planning.job.recipe_queue._AT_LEAST", 0)
    monkeypatch.setattr("shardsat.planning.job.recipe_queue._PATIENCE", 0.001)
    monkeypatch.setattr(
        "shardsat.planning.job.recipe_nodes.ScreenedRecipe.refined",
        lambda node, _, deadline: deadline.check() or [node],
    )
    found = plan_of(small_model("mlp"), devices=2, train=True, gap=1)
    assert found.fits and found.recipe is None and found.lower_bound > 0
