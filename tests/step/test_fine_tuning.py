"""LoRA, quantised weights and the optimizers, against PEFT and against sizes that are worked out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import shardsat
from shardsat import InputError, Notice, Plan
from tests.support.plans import plan_of, small_model

DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 96}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 3, "vocab_size": 96, "bos_token_id": 0, "eos_token_id": 0},
    "qwen2": DECODER,
    "qwen2_moe": DECODER | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
}


def estimate(model="llama3-8b", recipe="dp=1", layers=2, batch=1, **options):
    graph = shardsat.load_model(model, train=True, batch=batch, seq=512, layers=layers)
    return shardsat.estimate(graph, recipe, train=True, **options)


def trained(plan):
    return {name: plan.graph.types[name] for name in plan.graph.requires_grad}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", None), ("llama", "q_proj,lm_head"), ("gpt2", None), ("qwen2", r".*\.1\.mlp\..*"), ("qwen2_moe", None)],
)
def test_peft_makes_the_same_parameters_from_the_export(kind, targets, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    config.save_pretrained(tmp_path)
    graph = shardsat.load_model(tmp_path, train=True, batch=2, seq=8)
    plan = shardsat.estimate(graph, "dp=1", train=True, lora=4, lora_targets=targets, target="transformers")
    settings = json.loads(shardsat.export(plan, "transformers"))["peft_config"]
    assert (settings["target_modules"] == "all-linear") == (targets is None and kind != "qwen2_moe")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
    theirs = {name: (tuple(each.shape), str(each.dtype), each.requires_grad) for name, each in model.named_parameters()}
    dtypes = {"f32": "torch.float32", "bf16": "torch.bfloat16"}
    types = {name: plan.graph.types[name] for name in plan.graph.parameters}
    assert {name: (shape, dtypes[dtype], name in trained(plan)) for name, (shape, dtype) in types.items()} == theirs
    assert plan.to_json()["trainable_parameters"] == wrapped.get_nb_trainable_parameters()[0]


@pytest.mark.filterwarnings("ignore")
def test_a_module_that_peft_has_wrapped_costs_what_the_option_does():
    config = transformers.AutoConfig.for_model("llama", **CONFIGS["llama"], use_cache=False)
    model, ids = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), torch.zeros(4, 8).long()
    job = {"recipe": "dp=2,tp=2,zero=3", "train": True, "cuda_graphs": True}
    ours = shardsat.estimate(shardsat.from_torch(model, {"input_ids": ids, "labels": ids}), lora=4, **job)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    graph = shardsat.from_torch(wrapped, {"input_ids": ids, "labels": ids})
    theirs = shardsat.estimate(graph, **job)
    assert (theirs.trainable_parameters, theirs.bytes_sent) == (ours.trainable_parameters, ours.bytes_sent)
    assert theirs.peak_memory_bytes == pytest.approx(ours.peak_memory_bytes, rel=0.02)
    with pytest.raises(InputError, match="already has adapters of rank 4, not 8"):
        shardsat.estimate(graph, lora=8, **job)


def test_the_peak_is_at_most_a_tenth_above_that_of_peft():
    command = ["framework_memory.py", "--quick", "--set", "lora=8", "--models", "llama"]
    folder = Path(__file__).parents[2] / "experiments"
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    ratios = [float(line.split("|")[4].split()[0]) for line in done.stdout.splitlines() if "MiB" in line]
    assert len(ratios) == 1 and 1 <= ratios[0] <= 1.1, done.stdout + done.stderr


def test_tensor_parallelism_splits_the_adapter_that_has_the_split_dim():
    plan = estimate(recipe="tp=2", lora=16)
    layouts = {
        name: str(plan.tensors[f"model.layers.1.mlp.{name}.default.weight"])
        for name in ("up_proj.lora_A", "up_proj.lora_B", "down_proj.lora_A", "down_proj.lora_B")
    }
    assert list(layouts.values()) == ["[-, -]", "[tp, -]", "[-, tp]", "[-, -]"]
    assert plan.bytes_sent < 1.1 * estimate(recipe="tp=2").bytes_sent * 2  # The sums have 32 bits.


@pytest.mark.parametrize(("codes", "bytes_for_64"), [("nf4", 33), ("int8", 65)])
def test_only_the_layers_linear_weights_are_quantised_and_none_is_kept_expanded(codes, bytes_for_64):
    linear, tables, norms = 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 128256 * 4096, 5 * 4096
    adapters = 2 * 16 * (4 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    plan, plain = estimate(lora=16, base_dtype=codes), estimate(lora=16)
    assert plan.memory["weights"] == linear // 64 * bytes_for_64 + 2 * (tables + norms) + 4 * adapters
    assert (plan.trainable_parameters, plan.memory["optimizer"]) == (adapters, 8 * adapters)
    assert plan.memory["activations"] <= plain.memory["activations"] + 2 * 4096 * 14336
    assert plan.step_seconds > plain.step_seconds and plan.mfu < plain.mfu


def test_bitsandbytes_leaves_the_experts_as_they_are():
    with pytest.warns(Notice, match="get no adapters"):
        own = estimate("mixtral-8x7b", lora=4, base_dtype="nf4")
    with pytest.warns(Notice, match="get no adapters"), pytest.warns(Notice, match="experts stay as they are"):
        theirs = estimate("mixtral-8x7b", lora=4, base_dtype="nf4", software="transformers")
    experts = 2 * 8 * 3 * 4096 * 14336
    assert theirs.memory["weights"] - own.memory["weights"] == 2 * experts - experts // 64 * 33


@pytest.mark.parametrize(
    ("options", "bytes_each"),
    [
        ({}, 12),
        ({"master_weights": False}, 4),
        ({"master_weights": False, "software": "deepspeed"}, 6),
        ({"master_weights": True, "software": "transformers"}, 12),
        ({"optimizer": "adam8bit"}, 4 + 2 + 8 / 256),
        ({"optimizer": "AdamW_bnb_8bit", "master_weights": False}, 2 + 8 / 256),
        ({"optimizer": "muon"}, 8),
        ({"optimizer": "adafactor"}, 4 + 4 / 4096 + 4 / 16384),
    ],
    ids=str,
)
def test_the_optimizers_state(options, bytes_each):
    plan = estimate("mlp", **options)
    assert 0 <= plan.memory["optimizer"] - bytes_each * plan.trainable_parameters < 2**12


def test_muon_gathers_its_matrices_and_leaves_the_rest_to_adam():
    whole, sharded = (estimate(recipe=f"dp=8,zero={zero}", batch=8, optimizer="muon") for zero in (0, 1))
    optimizers = {op.inputs[0]: op.attrs["optimizer"] for op in sharded.ops if op.op == "update"}
    assert {name for name, own in optimizers.items() if own == "muon"} == {
        name for name in optimizers if "proj" in name
    }
    adam = estimate(recipe="dp=8,zero=1", batch=8)
    assert adam.compute_seconds < sharded.compute_seconds < whole.compute_seconds
    lean = estimate("mlp", "dp=8,zero=3", batch=8, optimizer="muon", overlap=0)
    assert lean.memory["temporaries"] >= 12 * 4096 * 16384


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "mlp"])
def test_fine_tuning_plans_verify_and_their_files_ask_the_same_again(name):
    options = {"lora": 2, "base_dtype": "nf4", "optimizer": "muon", "recompute": "auto", "gap": 0.3}
    plan = plan_of(small_model(name), "dp=2,tp=2", train=True, **options)
    plan = Plan.from_json(plan.to_json())
    assert shardsat.verify(plan).failure is None
    again = plan_of(plan.graph, plan.mesh, **plan.options.keywords())
    assert again.graph.to_json() == plan.graph.to_json() and again.lower_bound <= plan.cost


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 8, "lora_targets": "qproj"}, "no linear layer is called 'qproj'. Did you mean 'q_proj'"),
        ({"lora_targets": "q_proj"}, "Add --lora RANK"),
        ({"base_dtype": "nf4"}, "is for frozen linear weights.*Add --lora"),
        ({"lora": 0}, "rank must be a whole number of at least 1"),
        ({"lora": 8, "lora_targets": "q_(proj"}, "neither a name nor a regular expression"),
        ({"lora": 8, "lora_targets": "q_proj,up_proj", "model": "mixtral-8x7b"}, "for the experts too"),
        ({"lora": 8, "target": "megatron"}, "no export of LoRA"),
        ({"optimizer": "muon", "target": "transformers"}, "no setting for the optimizer muon"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        estimate(**options)


@pytest.mark.parametrize("typed", ["q_proj,v_proj", "q_proj v_proj", '["q_proj", "v_proj"]', ["q_proj", "v_proj"]])
def test_targets_as_people_type_them(typed):
    assert estimate(lora=8, lora_targets=typed).trainable_parameters == 2 * 8 * (3 * 4096 + 1024)


def test_deepspeed_saves_the_inputs_of_frozen_linear_layers():
    """Here those of the MLPs and of the output layer. The others are saved anyway."""
    job = {"layers": 4, "lora": 8, "lora_targets": "q_proj,v_proj", "master_weights": False}
    theirs, plain = (estimate(software=each, **job).memory["activations"] for each in ("deepspeed", "transformers"))
    assert theirs - plain == 512 * 2 * (4 * (4096 + 14336) + 4096)
