"""Pricing the job that a framework's settings describe."""

import json

import pytest

import shardsat
from shardsat import InputError, Notice, Recipe

SMALL = ["llama3-8b", "--layers", "4"]
pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")


@pytest.fixture(scope="module")
def llama():
    return shardsat.load_model("llama3-8b", train=True, layers=4, batch=16, seq=2048)


SCRIPT = """#!/bin/bash
GPUS_PER_NODE=4; NNODES=${NNODES:-2}
TP=2  # --tensor-model-parallel-size 8 is too slow
export WORLD_SIZE=$(($GPUS_PER_NODE * NNODES))
ARGS=(--tensor-model-parallel-size ${TP} --sequence-parallel
    --pipeline-model-parallel-size=2 --micro-batch-size 1 --global-batch-size "16"
    --pipeline-model-parallel-layout 'Et|(t|)*2,tL' --seq-length 1024)
MORE="--use-distributed-optimizer --bf16 --fp8-format hybrid \\
    --lr 3e-4 --hidden-size 8192"
python pretrain_gpt.py ${ARGS[@]} $MORE
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_a_megatron_script_is_priced_as_it_stands(encoding, newline, cli, tmp_path):
    (tmp_path / "run.sh").write_text(SCRIPT, encoding, newline=newline)
    status, out, err = cli("estimate", *SMALL, "--recipe", tmp_path / "run.sh", "--json")
    plan = shardsat.Plan.from_json(json.loads(out))
    assert (status, Recipe(plan.recipe)) == (0, Recipe("dp=2,tp=2,pp=2,sp,zero=1,micro_batch=1,stages=1/1/1/1"))
    assert (plan.graph.types["input_ids"].shape, plan.options.overlap, plan.options.reduce_dtype) == (
        (16, 1024),
        0,
        "f32",
    )
    assert plan.options.precision == "fp8" and "not modelled" not in err
    assert "--hidden-size is 8192 there and 4096 here" in err


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("--num-layers 8 --num-layers-per-virtual-pipeline-stage 2", (2, 2, 2, 2)),
        ("--num-layers 8 --decoder-last-pipeline-num-layers 3", (5, 3)),
        ("--num-layers 8 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split", (4, 4)),
    ],
)
def test_megatrons_other_ways_to_give_stages(flags, stages, tmp_path):
    (tmp_path / "flags").write_text(f"--pipeline-model-parallel-size 2 --micro-batch-size 1 {flags}")
    graph = shardsat.load_model("llama3-8b", train=True, layers=8, batch=4, seq=256)
    assert shardsat.estimate(graph, tmp_path / "flags", devices=2).options.stages == stages


def test_a_deepspeed_config_with_auto_values(llama, tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "reduce_bucket_size": "auto"}
    config = {"train_batch_size": "auto", "gradient_accumulation_steps": "2", "zero_optimization": zero}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.warns(Notice, match="settings mean --offload optimizer,"):
        assert shardsat.estimate(llama, tmp_path / "ds.json", devices=4).recipe == "dp=4,zero=3,micro_batch=2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--micro-batch-size 1", "Add --devices"),
        ("--micro-batch-size $SIZE", r"depends on \$SIZE"),
        ("--micro-batch-size two", "is two, and must be a count"),
        ("WORLD_SIZE=6 python train.py --tensor-model-parallel-size 4", "does not divide 6 devices"),
        (
            "--nproc-per-node 2 --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout (t*999)*999",
            "cannot read the layout",
        ),
        (
            '{"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}',
            "no multiple",
        ),
        ('{"model_type": "llama"}', "Give a DeepSpeed config"),
        ("hello", "neither"),
    ],
)
def test_bad_settings_name_their_cause(text, message, llama, tmp_path):
    (tmp_path / "settings").write_text(text)
    with pytest.raises(InputError, match=message):
        shardsat.estimate(llama, tmp_path / "settings")


BRIDGE = """
model: {tensor_model_parallel_size: 2, pipeline_model_parallel_size: 2, sequence_parallel: true, fp8: null}
train:
  micro_batch_size: 1
optimizer: {use_distributed_optimizer: true, lr: 3.0e-4}
mixed_precision: bf16_mixed
"""
ACCELERATE = """
distributed_type: FSDP
num_processes: 8
num_machines: 2
mixed_precision: bf16
fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD, fsdp_activation_checkpointing: true}
"""
TITAN = """
[training]
local_batch_size = 2
[parallelism]
data_parallel_shard_degree = -1
tensor_parallel_degree = 2
[activation_checkpoint]
mode = "full"
"""


@pytest.mark.parametrize(
    ("name", "text", "recipe"),
    [
        ("bridge.yaml", BRIDGE, "dp=2,tp=2,pp=2,sp,zero=1,micro_batch=1,stages=2/2"),
        ("accelerate.YML", ACCELERATE, "dp=8,zero=3,zero_group=4,recompute=full"),
        ("titan.toml", TITAN, "dp=4,tp=2,sp,zero=3,micro_batch=2,recompute=full"),
    ],
)
def test_yaml_and_toml_settings(name, text, recipe, llama, tmp_path):
    (tmp_path / name).write_text(text)
    assert Recipe(shardsat.estimate(llama, tmp_path / name, devices=8).recipe) == Recipe(recipe)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "model: [", "not valid YAML"),
        ("a.toml", "[training", "not valid TOML"),
        ("a.yaml", "- 1", "holds no keys"),
        ("a.yaml", "model: !!python/name:os.system", "not valid YAML"),
        ("a.yaml", "model: &loop {again: *loop}", "nests too deeply"),
        ("a.yaml", "model: {tensor_model_parallel_size: '${tp}'}", "must be a count"),
        ("a.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}", "in ds.json"),
    ],
)
def test_bad_yaml_and_toml(name, text, message, llama, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        shardsat.estimate(llama, tmp_path / name, devices=8)


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--pipeline-model-parallel-size 8 --num-layers 4", "4 layers do not divide among 8"),
        ("--bf16 --fp16", "exclude each other"),
        ("--tensor-model-parallel-size 2 --tp-comm-overlap", "needs --sequence-parallel"),
        ("--optimizer sgd --use-distributed-optimizer", "takes no SGD"),
        ("--seq-length 2048 --max-position-embeddings 1024", "at least --seq-length"),
    ],
)
def test_a_job_that_megatron_would_reject_is_refused_with_its_rule(flags, rule, llama, tmp_path):
    (tmp_path / "flags").write_text(f"--micro-batch-size 1 {flags}")
    with pytest.raises(InputError, match=f"Megatron-LM would reject this job: .*{rule}"):
        shardsat.estimate(llama, tmp_path / "flags", devices=8)


def test_a_file_that_turns_on_no_16_bit_dtype_is_priced_in_32_bits(cli, tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8, "zero_optimization": {"stage": 2}}')
    _, out, err = cli("estimate", *SMALL, "--recipe", tmp_path / "ds.json", "--devices", "8", "--json")
    assert shardsat.Plan.from_json(json.loads(out)).graph.types["lm_head.weight"].dtype == "f32"
    assert "priced in f32" in err
    assert "priced for --seq" in err
