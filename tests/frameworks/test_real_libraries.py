"""Each export in the real library. `make frameworks` installs them and runs this."""

import inspect
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import shardsat
from shardsat.frameworks.megatron.flags import FP8_RECIPES
from shardsat.space.options import SPEED_UPS
from tests.support import paddle_models
from tests.support.jobs import SPED_UP, exported, random_jobs, runnable_recipes, sped_up_jobs
from tests.tasks.test_fine_tuning_settings import GRAPH, JOBS

HERE = Path(__file__).parent
_SIZES = ("hidden", "heads", "key_heads", "feed_forward")
pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")


def run(script, library, path):
    folder = Path(os.environ["FRAMEWORKS"], library)
    environment = os.environ | {"PYTHONPATH": str(folder), "DS_ACCELERATOR": "cpu", "WANDB_MODE": "disabled"}
    done = subprocess.run(
        [sys.executable, HERE / script, library, path], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]


def parsed(library, plans, texts, folder):
    path = folder / "exports.json"
    path.write_text(json.dumps([(text, plan.mesh.devices) for plan, text in zip(plans, texts, strict=True)]))
    run("parse.py", library, path)
    return json.loads(path.read_text())


def assert_same_job(found, plan, sizes):
    recipe = shardsat.Recipe(plan.recipe)
    expected = sizes | {key: getattr(recipe, key) for key in ("dp", "tp", "pp", "cp", "ep", "sp", "zero")}
    expected |= {key: getattr(plan.options, key) for key in (*SPEED_UPS, "schedule")}
    expected |= {
        "stages": list(plan.options.stages) if plan.pipeline else None,
        "micro_batch": sizes["batch"] // recipe.dp // plan.options.microbatches,
        "recompute": plan.options.recompute,
        "recompute_layers": recipe.recompute_layers,
        "parameters": sum(plan.graph.types[name].elements for name in plan.graph.requires_grad),
    }
    assert found == {key: expected[key] for key in found}, plan.recipe


@pytest.mark.parametrize(
    ("library", "form"), [("megatron", None), ("torchtitan", "python"), ("deepspeed", None), ("transformers", None)]
)
def test_the_library_reads_the_same_job(library, form, tmp_path):
    sizes, plans = zip(*random_jobs(library, 32, experts=library != "torchtitan"), strict=True)
    assert len(plans) > 20
    texts = [exported(plan, library, form) for plan in plans]
    for found, plan, own in zip(parsed(library, plans, texts, tmp_path), plans, sizes, strict=True):
        assert_same_job(found, plan, own)
        assert_read_back_alike(plan, library, tmp_path)


@pytest.mark.parametrize("library", SPED_UP)
def test_the_library_takes_each_schedule_and_switch(library, tmp_path):
    sizes, plans = zip(*sped_up_jobs(library), strict=True)
    texts = [exported(plan, library, "python" if library == "torchtitan" else None) for plan in plans]
    for found, plan, own in zip(parsed(library, plans, texts, tmp_path), plans, sizes, strict=True):
        assert_same_job(found, plan, own)


def assert_read_back_alike(plan, library, folder):
    (folder / "job").write_text(exported(plan, library))
    again = shardsat.estimate(plan.graph, folder / "job")
    assert (again.cost, again.peak_memory_bytes) == (plan.cost, plan.peak_memory_bytes), (plan.recipe, again.recipe)


@pytest.fixture(scope="module")
def real_models(tmp_path_factory):
    """At full width and four layers: the configs in the folder that MODELS names, or else a few of our own."""
    if not (folder := os.environ.get("MODELS")):
        for kind in ("mistral", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_moe", "gpt2"):
            folder = folder or tmp_path_factory.mktemp("models")
            Path(folder, f"{kind}.json").write_text(json.dumps({"model_type": kind}))
    paths = sorted(Path(folder).glob("*.json"))
    return {path.stem: shardsat.load_model(path, train=True, layers=4, batch=8, seq=512) for path in paths}


@pytest.mark.parametrize("library", ["megatron", "deepspeed", "transformers"])
def test_real_models_are_exported_as_they_are_or_refused(library, real_models, tmp_path):
    plans = []
    for name, graph in real_models.items():
        for recipe in ("dp=4,ep=4,zero=2", "dp=4,ep=4,zero=3", "dp=4,zero=3"):
            try:
                plans.append(shardsat.estimate(graph, recipe, train=True, target=library))
            except shardsat.InputError as error:
                refusal = error
            else:
                assert_read_back_alike(plans[-1], library, tmp_path)
                break
        else:
            print(f"{name}: {refusal}")
    assert len(plans) > len(real_models) / 2
    found = parsed(library, plans, [exported(plan, library) for plan in plans], tmp_path)
    for each, plan in zip(found, plans, strict=True):
        kept = {key: value for key, value in each.items() if key not in _SIZES}
        assert_same_job(kept, plan, {"batch": 8, "seq": 512, "layers": 4})


@pytest.mark.parametrize("library", ["megatron", "torchtitan"])
def test_the_flags_of_full_sized_models(library, tmp_path):
    jobs = [("llama3-8b", 64, 32), ("llama3-70b", 512, 80)]
    graphs = [shardsat.load_model(name, train=True, batch=devices, seq=8192) for name, devices, _ in jobs]
    plans = [
        shardsat.plan(graph, devices=job[1], train=True, target=library)
        for graph, job in zip(graphs, jobs, strict=True)
    ]
    plans.append(
        shardsat.estimate(graphs[0], "dp=4,pp=4,tp=2,cp=2,cp_by=keys,zero=1,micro_batch=1,interleave=2", train=True)
    )
    found = parsed(library, plans, [exported(plan, library) for plan in plans], tmp_path)
    for each, plan, (_, batch, layers) in zip(found, plans, [*jobs, jobs[0]], strict=True):
        each = {key: value for key, value in each.items() if key not in _SIZES}
        assert_same_job(each, plan, {"batch": batch, "seq": 8192, "layers": layers})


def test_megatron_takes_each_8_bit_precision(tmp_path):
    """Its check of the 4-bit flags needs Transformer Engine."""
    graph = shardsat.load_model("llama3-8b", train=True, layers=4, batch=8, seq=512)
    job = {"train": True, "target": "megatron", "hardware": "b200"}
    plans = [shardsat.estimate(graph, "dp=8,zero=1", precision=each, **job) for each in FP8_RECIPES]
    assert len(parsed("megatron", plans, [exported(plan, "megatron") for plan in plans], tmp_path)) == len(plans)


def test_paddle_places_the_weights_as_the_plan_does(tmp_path):
    plans, texts = [], []
    for seed in range(8):
        draw = random.Random(seed)
        layers, devices = draw.choice([3, 4]), draw.choice([2, 4, 8])
        graph = shardsat.from_paddle(paddle_models.Gpt(layers), paddle_models.tokens(16))
        recipe = draw.choice(list(runnable_recipes(graph, devices, "paddle-parallelize")))
        plans.append(shardsat.estimate(graph, recipe, train=True))
        maker = f"{inspect.getsource(paddle_models)}\ndef make_model():\n    return Gpt({layers})\n"
        texts.append(exported(plans[-1], "paddle-parallelize") + maker)
    assert any(plan.pipeline for plan in plans)
    found = parsed("paddle", plans, texts, tmp_path)
    assert any(each["split"] for each in found)
    for each, plan in zip(found, plans, strict=True):
        layouts = {name: plan.tensors[name].dims for name in plan.graph.parameters}
        split = {name: at for name, dims in layouts.items() for at, axes in enumerate(dims) if "tp" in axes}
        assert_same_job(each, plan, {"batch": 16, "split": split})


@pytest.mark.parametrize(
    ("library", "recipe"),
    [
        ("deepspeed", "dp=2,micro_batch=2"),
        ("deepspeed", "dp=2,zero=2,micro_batch=1"),
        ("deepspeed", "dp=2,zero=3,micro_batch=2,recompute=full"),
        ("deepspeed", "dp=2,tp=2,zero=1,whole_vocab"),
        ("transformers", "dp=2,tp=2,zero=3,whole_vocab,micro_batch=2"),
        ("transformers", "dp=4,zero=3,zero_group=2,recompute=full"),
        ("transformers", "dp=2"),
        ("deepspeed", "dp=2,tp=2,zero=3,whole_vocab"),
        ("deepspeed", "dp=2,ep=2,zero=1"),
        ("transformers", "dp=4,ep=2,zero=3"),
    ],
)
def test_a_tiny_llama_trains_as_in_one_process(library, recipe, tmp_path):
    dims = {"hidden": 32, "heads": 4, "key_heads": 2, "feed_forward": 64, "vocabulary": 64}
    dims |= {"experts": 4} if "ep" in recipe else {}
    graph = shardsat.load_model("llama3-8b", train=True, batch=8, seq=16, layers=2, dtype="f32", dims=dims)
    (tmp_path / "config.json").write_text(exported(shardsat.estimate(graph, recipe, train=True), library))
    run("train.py", library, tmp_path / "config.json")


@pytest.mark.parametrize("library", ["deepspeed", "transformers"])
def test_a_tiny_llama_trains_its_adapters_as_in_one_process(library, tmp_path):
    sizes = {"hidden": 32, "heads": 4, "key_heads": 2, "feed_forward": 64, "vocabulary": 64}
    graph = shardsat.load_model("llama3-8b", train=True, batch=8, seq=16, layers=2, dtype="f32", dims=sizes)
    config = json.loads(exported(shardsat.estimate(graph, "dp=2,zero=3,micro_batch=2", train=True, lora=4), library))
    config["shardsat"]["model"] = sizes | {"layers": 2, "experts": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("train.py", library, tmp_path / "config.json")


@pytest.mark.parametrize("library", ["deepspeed", "transformers"])
def test_the_library_takes_the_settings_of_fine_tuning(library, tmp_path):
    jobs = [(recipe, options) for target, recipe, options, _ in JOBS if target == library]
    plans = [shardsat.estimate(GRAPH, recipe, train=True, target=library, **options) for recipe, options in jobs]
    found = parsed(library, plans, [exported(plan, library) for plan in plans], tmp_path)
    assert [each["zero"] for each in found] == [shardsat.Recipe(plan.recipe).zero for plan in plans]
