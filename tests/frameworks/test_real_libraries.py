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
from tests.support import paddle_models
from tests.support.jobs import exported, random_jobs, runnable_recipes

HERE = Path(__file__).parent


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
    expected |= {
        "stages": list(plan.options.stages) if plan.pipeline else None,
        "micro_batch": sizes["batch"] // recipe.dp // plan.options.microbatches,
        "recompute": plan.options.recompute,
        "parameters": sum(plan.graph.types[name].elements for name in plan.graph.parameters),
    }
    assert found == {key: expected[key] for key in found}, plan.recipe


@pytest.mark.parametrize(
    ("library", "form"), [("megatron", None), ("torchtitan", "python"), ("deepspeed", None), ("transformers", None)]
)
def test_the_library_reads_the_same_job(library, form, tmp_path):
    sizes, plans = zip(*random_jobs(library, 32, experts=library == "megatron"), strict=True)
    assert len(plans) > 20
    texts = [exported(plan, library, form) for plan in plans]
    for found, plan, own in zip(parsed(library, plans, texts, tmp_path), plans, sizes, strict=True):
        assert_same_job(found, plan, own)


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
        each = {
            key: value for key, value in each.items() if key not in ("hidden", "heads", "key_heads", "feed_forward")
        }
        assert_same_job(each, plan, {"batch": batch, "seq": 8192, "layers": layers})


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
    ],
)
def test_a_tiny_llama_trains_as_in_one_process(library, recipe, tmp_path):
    dims = {"hidden": 32, "heads": 4, "key_heads": 2, "feed_forward": 64, "vocabulary": 64}
    graph = shardsat.load_model("llama3-8b", train=True, batch=8, seq=16, layers=2, dtype="f32", dims=dims)
    (tmp_path / "config.json").write_text(exported(shardsat.estimate(graph, recipe, train=True), library))
    run("train.py", library, tmp_path / "config.json")
