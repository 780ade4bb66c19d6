"""Targets, exports and the way back. tests/frameworks gives the same exports to the real libraries."""

import json
import re
import shlex
import subprocess

import pytest

import shardsat
from shardsat import InputError, Notice
from tests.support.jobs import SPED_UP, exported, random_jobs, random_model, runnable_recipes, sped_up_jobs

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")


@pytest.fixture(scope="module")
def llama():
    return shardsat.load_model("llama3-8b", train=True, layers=4, batch=16, seq=2048)


@pytest.mark.parametrize(("target", "devices", "memory"), [("deepspeed", 4, "13GiB"), ("torchtitan", 2, "15GiB")])
def test_no_recipe_that_the_target_runs_beats_its_plan_or_its_bound(target, devices, memory):
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, batch=4, seq=2048)
    plan = shardsat.plan(graph, devices=devices, train=True, target=target, memory=memory, gap=0)
    priced = [
        shardsat.estimate(graph, each, train=True, memory=memory, target=target)
        for each in runnable_recipes(graph, devices, target)
    ]
    best = min(each.cost for each in priced if each.fits)
    assert plan.lower_bound <= plan.cost <= best
    assert not all(each.fits for each in priced)
    assert plan.searched.unrestricted_bound <= plan.cost
    assert shardsat.estimate(graph, plan.recipe, train=True, memory=memory, target=target).cost == plan.cost


@pytest.mark.parametrize("target", ["megatron", "torchtitan", "deepspeed", "transformers"])
def test_an_export_that_is_read_back_has_the_same_price(target, tmp_path):
    for _, plan in random_jobs(target, 4, experts=target == "megatron"):
        for form in ("flags", "shell") if target in ("megatron", "torchtitan") else ("json",):
            (tmp_path / "job").write_text(exported(plan, target, form))
            again = shardsat.estimate(plan.graph, tmp_path / "job")
            assert (again.cost, again.peak_memory_bytes) == (plan.cost, plan.peak_memory_bytes), plan.recipe


@pytest.mark.parametrize("target", SPED_UP)
def test_schedules_and_switches_are_exported_and_read_back(target, tmp_path):
    for _, plan in sped_up_jobs(target):
        (tmp_path / "job").write_text(exported(plan, target))
        again = shardsat.estimate(plan.graph, tmp_path / "job")
        assert (again.cost, again.peak_memory_bytes) == (plan.cost, plan.peak_memory_bytes), (plan.recipe, again.recipe)
        assert (again.options.schedule, again.options.cuda_graphs) == (plan.options.schedule, plan.options.cuda_graphs)
        assert shardsat.Recipe(again.recipe).speed_ups == shardsat.Recipe(plan.recipe).speed_ups


def test_only_a_target_that_has_a_switch_gets_it_and_the_summary_names_it_otherwise():
    graph = shardsat.load_model("llama3-70b", train=True, layers=4, batch=1, seq=8192)
    job = {"devices": 8, "train": True, "pipeline": 1, "gap": 0.05, "memory": "20GiB"}
    assert "tp_overlap" in shardsat.plan(graph, target="megatron", **job).recipe
    plain = shardsat.estimate(graph, "tp=8,sp", train=True)
    assert re.search("--target megatron.*tp_overlap could save", shardsat.describe(plain))
    saved = plain.cost - shardsat.estimate(graph, "tp=8,sp,tp_overlap", train=True).cost
    assert plain.speed_ups[0].seconds == pytest.approx(saved, rel=0.1)
    assert not shardsat.plan(graph, **job).options.tp_overlap


def test_zero_that_shards_only_the_experts_is_exported_or_refused(tmp_path):
    graph, job = random_model(0, experts=True)[0], {"train": True, "target": "megatron"}
    plan = shardsat.estimate(graph, "tp=2,sp,etp=1,zero=1", **job)
    (tmp_path / "job").write_text(exported(plan, "megatron"))
    assert shardsat.estimate(graph, tmp_path / "job").peak_memory_bytes == plan.peak_memory_bytes
    assert plan.peak_memory_bytes < shardsat.estimate(graph, "tp=2,sp,etp=1", **job).peak_memory_bytes
    with pytest.raises(InputError, match="zero=2 with pipelines"):
        shardsat.estimate(graph, "pp=2,tp=2,sp,etp=1,zero=2", **job)


def test_deepspeeds_bucket_is_the_priced_one_where_weights_are_padded(tmp_path):
    plan = shardsat.estimate(random_model(0)[0], "dp=3,zero=2", train=True, target="deepspeed")
    (tmp_path / "job").write_text(exported(plan, "deepspeed"))
    assert shardsat.estimate(plan.graph, tmp_path / "job").peak_memory_bytes == plan.peak_memory_bytes


def test_two_commands_give_a_launch_script(cli, tmp_path):
    job = ["llama3-8b", "--layers", "32", "--train", "--devices", "16", "--batch", "32", "--target", "megatron"]
    status, out, _ = cli("plan", *job, "-o", tmp_path / "plan.json")
    assert (status, "megatron" in out) == (0, True)
    assert cli("export", tmp_path / "plan.json", "--to", "megatron", "-o", tmp_path / "launch.sh")[0] == 0
    (tmp_path / "torchrun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    environment = {"PATH": str(tmp_path), "MASTER_ADDR": "first"}
    words = subprocess.check_output(
        ["/bin/sh", tmp_path / "launch.sh", "--lr", "1"], env=environment, text=True
    ).split()
    flags = shlex.split(cli("export", tmp_path / "plan.json", "--to", "megatron")[1], comments=True)
    assert words[:4] == ["--nnodes", "2", "--nproc-per-node", "8"]
    assert words[words.index("pretrain_gpt.py") + 1 :] == [*flags, "--lr", "1"]


@pytest.mark.parametrize(
    ("recipe", "target", "lack"),
    [
        ("dp=2,pp=2,micro_batch=1", "deepspeed", "no pipelines"),
        ("dp=2,pp=2,zero=3,micro_batch=1", "megatron", "no zero=3 with pipelines"),
        ("dp=2,tp=2,sp,whole_vocab", "transformers", "no sequence parallelism"),
        ("dp=4,zero=3,recompute=selective", "torchtitan", "no selective recomputation"),
        ("dp=2,pp=2,zero=1,micro_batch=1,schedule=zb-v", "megatron", "no schedule zb-v"),
        ("dp=2,tp=2,whole_vocab,tp_overlap", "deepspeed", "no tp_overlap"),
        ("dp=2,cp=2", "paddle-parallelize", "no context parallelism"),
    ],
)
def test_what_a_target_cannot_express_is_refused(recipe, target, lack, llama):
    command = f"shardsat plan llama3-8b --batch 16 --seq 2048 --layers 4 --devices 4 --train --target {target}"
    with pytest.raises(InputError, match=f"(?s){lack}.*{command}"):
        shardsat.export(shardsat.estimate(llama, recipe, train=True), target)
    with pytest.raises(InputError, match=lack):
        shardsat.estimate(llama, recipe, train=True, target=target)


def test_a_free_plan_is_exported_only_if_a_recipe_is_as_good(llama, cli, tmp_path):
    shardsat.plan(llama, "dp=4", train=True, recompute="auto", memory="17GiB").save(tmp_path / "plan.json")
    status, out, err = cli("export", tmp_path / "plan.json", "--to", "megatron")
    assert (status, out, "tensor by tensor" in err, "--target megatron" in err) == (2, "", True, True)
    alone = json.loads(shardsat.export(shardsat.plan(random_model(0)[0], "dp=1", train=True), "deepspeed"))
    assert alone["train_batch_size"] == alone["train_micro_batch_size_per_gpu"]


def test_names_stay_text_in_paddles_code():
    graph, name = shardsat.Graph("\nraise SystemExit"), 'a\'+b.("""'
    x = graph.input("x", [4, 8, 16])
    for layer in (name, "down"):
        x = graph.op("matmul", x, graph.parameter(f"{layer}.weight", [16, 16]))
    graph.output(graph.op("mean", x))
    code = shardsat.export(shardsat.estimate(graph, "tp=2", train=True), "paddle-parallelize")
    patterns = [each for each in compile(code, "", "exec").co_consts if isinstance(each, tuple) and "down" in each]
    assert re.fullmatch(patterns[0][0], name)
    assert "SystemExit" not in code


def test_a_recipe_that_does_not_fit_is_exported_with_a_note(llama):
    with pytest.warns(Notice, match="will run out of memory"):
        assert "--num-layers 4" in shardsat.export(
            shardsat.estimate(llama, "dp=2", train=True, memory="9GiB"), "megatron"
        )
