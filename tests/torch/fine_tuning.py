"""Scenarios in which LoRA plans train on four ranks, beside PEFT in one process."""

import copy

import peft
import pytest
import torch
import transformers

import shardsat
from shardsat import InputError
from shardsat.torch import parallelize, shard_optimizer
from tests.support.plans import plan_of
from tests.torch.job import from_config, from_module, llama
from tests.torch.ranks import MESH, Scenarios

scenario = Scenarios()
_DECODER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
_GPT2 = {"n_embd": 16, "n_head": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}


def model_of(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **sizes, **(_GPT2 if kind == "gpt2" else _DECODER))
    return transformers.AutoModelForCausalLM.from_config(config), torch.randint(32, (3, 4, 8))


def wrapped(model):
    settings = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2"}
    return peft.get_peft_model(model, peft.LoraConfig(**settings, task_type="CAUSAL_LM"))


def same_losses(model, batches, plan, make=torch.optim.AdamW, trains=lambda _: True, **settings):
    def run(device_mesh):
        plain, ours = copy.deepcopy(model), parallelize(copy.deepcopy(model), plan, device_mesh)
        theirs, groups = (
            [{"params": [p for p in each.parameters() if p.requires_grad and trains(p)]}] for each in (plain, ours)
        )
        optimizers, losses = (make(theirs, **settings), shard_optimizer(ours, make, groups, **settings)), []
        for ids in (batches[0], *batches, batches[0]):
            for each, optimizer in zip((plain, ours), optimizers, strict=True):
                (loss := each(input_ids=ids, labels=ids).loss).backward()
                optimizer.step()
                each.zero_grad()
                losses.append(loss.item())
        assert losses[1::2] == pytest.approx(losses[::2], rel=2e-3 if make is torch.optim.Muon else 1e-4)
        assert losses[2] < 0.995 * losses[0]

    return run


def with_the_option(kind, recipe=None):
    model, batches = model_of(kind)
    graph, job = from_config(model, batches[0]), {"train": True, "lora": 4}
    plan = shardsat.estimate(graph, recipe, **job) if recipe else plan_of(graph, MESH, **job)
    assert plan.collectives
    return same_losses(wrapped(model), batches, plan, lr=0.03, eps=1e-5)


@scenario
def llama_with_lora_under_a_recipe():
    return with_the_option("llama", "dp=2,tp=2,sp,zero=3,recompute=full")


@scenario
def gpt2_with_lora():
    return with_the_option("gpt2")


@scenario
def qwen2_as_peft_has_wrapped_it():
    model, batches = model_of("qwen2")
    plan = plan_of(from_module(model := wrapped(model), batches[0]), MESH, train=True)
    return same_losses(model, batches, plan, lr=0.03, eps=1e-5)


@scenario
def muon_sees_whole_matrices():
    model, batches = llama()
    plan = shardsat.estimate(from_module(model, batches[0]), "dp=2,tp=2,zero=1", train=True, optimizer="muon")
    return same_losses(model, batches, plan, torch.optim.Muon, trains=lambda weight: weight.ndim == 2, lr=0.01)


@scenario
def without_master_weights_the_state_is_narrow():
    model, batches = llama()
    graph = from_module(model := model.bfloat16(), batches[0])
    plan = shardsat.estimate(graph, "dp=2,tp=2,zero=1", train=True, master_weights=False)

    def run(device_mesh):
        optimizer = shard_optimizer(ours := parallelize(model, plan, device_mesh), torch.optim.AdamW)
        ours(input_ids=batches[0], labels=batches[0]).loss.backward()
        optimizer.step()
        held = [each for state in optimizer.state.values() for key, each in state.items() if key != "step"]
        assert sum(each.to_local().nbytes for each in held) == plan.memory["optimizer"]

    return run


@scenario
def what_the_back_end_lacks_is_refused():
    model, batches = llama()
    graph = from_module(model, batches[0])
    refusals = {
        "weights in nf4": {"lora": 4, "base_dtype": "nf4"},
        "offloading": {"offload": "optimizer"},
        "8-bit state": {"optimizer": "adam8bit"},
        "Adafactor": {"optimizer": "adafactor"},
        "get_peft_model first": {"lora": 4},
    }
    plans = {words: shardsat.estimate(graph, "dp=2,tp=2", train=True, **each) for words, each in refusals.items()}

    def run(device_mesh):
        for words, plan in plans.items():
            with pytest.raises(InputError, match=words):
                parallelize(model, plan, device_mesh)

    return run
