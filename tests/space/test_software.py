"""Each framework's copies and buffers, in bytes that can be worked out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import shardsat
from shardsat import InputError, Notice
from shardsat.planning.reopen import reopen
from tests.support.jobs import exported

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")
DIMS = {"hidden": 256, "heads": 4, "key_heads": 2, "feed_forward": 512, "vocabulary": 4096}
TOKENS, WORDS = 512, DIMS["vocabulary"]


def llama(batch=1, seq=TOKENS, layers=4, **dims):
    return shardsat.load_model("llama3-8b", train=True, layers=layers, batch=batch, seq=seq, dims=DIMS | dims)


def estimate(recipe="dp=1", graph=None, **options):
    return shardsat.estimate(graph or llama(), recipe, train=True, **options)


@pytest.mark.parametrize(
    ("software", "optimizer", "size"),
    [("shardsat", "adam", 12), ("transformers", "adam", 4), ("megatron", "sgd", 8), ("deepspeed", "sgd", 4)],
)
def test_the_optimizers_state(software, optimizer, size):
    plan = estimate(software=software, optimizer=optimizer)
    assert plan.memory["optimizer"] == size * plan.memory["weights"] // 2


def test_megatron_widens_narrow_gradients_for_the_update():
    narrow, wide = (
        estimate(graph=llama(seq=8, layers=32), target="megatron", reduce_dtype=each) for each in (None, "f32")
    )
    count = narrow.memory["weights"] // 2
    assert (narrow.peak_memory_bytes // count, wide.peak_memory_bytes // count) == (4 + 16, 6 + 12)


def test_the_loss_holds_its_logits_as_the_software_does():
    def bytes_a_logit(**options):
        few, many = (estimate(graph=llama(seq=8 * TOKENS, vocabulary=each * WORDS), **options) for each in (2, 3))
        return (many.memory["activations"] - few.memory["activations"]) / (8 * TOKENS * WORDS)

    assert [bytes_a_logit(target=each) for each in (None, "megatron", "transformers")] == [4, 6, 12]
    assert [bytes_a_logit(loss="chunked", target=each) for each in (None, "transformers")] == [2, 3]


def test_torchtitan_keeps_a_receive_buffer_for_every_microbatch():
    few, many = (estimate("pp=2,micro_batch=1", llama(batch), target="torchtitan") for batch in (4, 12))
    for before, after in zip(few.pipeline.stages, many.pipeline.stages, strict=True):
        assert after.peak_memory_bytes - before.peak_memory_bytes == 8 * TOKENS * DIMS["hidden"] * 2


def test_deepspeeds_buckets_are_those_of_its_file(tmp_path):
    def peak(elements):
        config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2, "reduce_bucket_size": elements}}
        (tmp_path / "ds.json").write_text(json.dumps(config))
        return estimate(tmp_path / "ds.json", llama(2), devices=2).peak_memory_bytes

    assert peak(5e8) - peak(1e8) == 2 * 2 * 4e8


def test_an_export_turns_on_what_its_price_assumes():
    assert "--compile.enable" in exported(estimate(target="torchtitan"), "torchtitan")
    assert "--compile.no_enable" in exported(estimate(target="torchtitan", kernels="eager"), "torchtitan")
    plan = estimate("dp=2,zero=3,micro_batch=1", llama(4), target="transformers", kernels="fused", loss="chunked")
    training = json.loads(exported(plan, "transformers"))["training_arguments"]
    assert training["torch_compile"] and training["use_liger_kernel"]
    assert training["accelerator_config"]["gradient_accumulation_kwargs"]["sync_each_batch"]


@pytest.mark.parametrize(
    ("target", "option", "lack"),
    [
        ("megatron", {"loss": "chunked"}, "chunked loss"),
        ("deepspeed", {"kernels": "fused"}, "fused kernels"),
        ("torchtitan", {"reduce_dtype": "bf16"}, "gradients of under 32 bits"),
    ],
)
def test_what_an_export_cannot_turn_on_is_refused(target, option, lack):
    with pytest.raises(InputError, match=f"It has no {lack}"):
        estimate(target=target, **option)


def test_a_plan_for_our_back_end_is_priced_again_when_it_is_exported():
    ours, theirs = estimate(), estimate(target="deepspeed")
    with pytest.warns(Notice, match="kernels and copies of its own"):
        assert json.loads(shardsat.export(ours, "deepspeed"))["shardsat"]["modelled_step_seconds"] == theirs.cost
    tight = shardsat.plan(llama(), "dp=1", train=True, memory=ours.peak_memory_bytes)
    with pytest.raises(InputError, match=r"(?s)no room for it.*--target deepspeed"):
        shardsat.export(tight, "deepspeed")


def test_our_back_ends_refuse_a_chunked_loss_but_its_numbers_verify():
    plan = estimate(graph=llama(seq=8, layers=1), loss="chunked")
    assert shardsat.verify(plan).failure is None
    with pytest.raises(InputError, match="--loss plain"):
        shardsat.jax.parallelize(plan)


@pytest.mark.parametrize("target", ["megatron", "torchtitan", "deepspeed", "transformers"])
def test_a_targets_plan_is_stored_verified_and_reported(target, cli, tmp_path):
    estimate("dp=2,zero=3", llama(2, seq=16, layers=2), target=target).save(tmp_path / "plan.json")
    assert [cli(command, tmp_path / "plan.json")[0] for command in ("verify", "report")] == [0, 0]


def test_only_the_first_layers_of_each_chunk_are_recomputed():
    graph = llama(2, layers=6)
    plan = estimate("pp=2,micro_batch=1,stages=4/2,recompute=full,recompute_layers=3", graph)
    layers = {int(name.split(".")[1]) for name in plan.recomputed if name.endswith(".wide")}
    assert layers == {0, 1, 2, 4, 5}
    assert shardsat.verify(shardsat.Plan.from_json(plan.to_json())).failure is None
    assert "--recompute-method block\n--recompute-num-layers 3\n" in exported(plan, "megatron")


def test_megatrons_plan_recomputes_no_more_layers_than_it_must():
    graph, recipe = llama(seq=8 * TOKENS, layers=8), "recompute=block,recompute_layers=3"
    memory = estimate(recipe, graph, target="megatron").peak_memory_bytes
    assert shardsat.plan(graph, devices=1, train=True, target="megatron", memory=memory).recipe == recipe


def test_the_peak_is_that_of_transformers_under_fsdp():
    script = Path(__file__).parents[2] / "experiments" / "framework_memory.py"
    *_, row = subprocess.check_output([sys.executable, script, "--quick"], text=True).splitlines()
    assert 1 <= float(row.split("|")[-2].split()[0]) <= 1.1


@pytest.mark.parametrize(
    ("model", "dims", "widths"),
    [("llama3-8b", {}, set()), ("llama3-8b", {"flash": 0}, {1000}), ("mixtral-8x7b", {}, {14336})],
)
def test_megatron_recomputes_only_the_scores_and_the_experts_activations(model, dims, widths):
    graph = shardsat.load_model(model, train=True, batch=32, seq=1000, layers=2, dims=dims)
    job = {"train": True, "software": "megatron", "optimizer": "none", "kernels": "eager"}
    kept, made_again = (shardsat.estimate(graph, f"recompute={each}", **job) for each in ("none", "selective"))
    types = reopen(made_again)[0].schedule.program.types
    assert {types[name].shape[-1] for name in made_again.recomputed} == widths
    assert (made_again.peak_memory_bytes < kept.peak_memory_bytes) == bool(widths)
