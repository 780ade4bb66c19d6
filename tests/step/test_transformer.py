"""A model is described exactly, or the part that cannot be described is named."""

import json
import shlex

import pytest

import shardsat
from shardsat import InputError
from shardsat.step.structure import ModelStructure
from tests.support.jobs import exported
from tests.support.plans import small_model
from tests.support.tiny_models import TINY

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 8}
DEEPSEEK = TINY["llama"] | LATENT | ROUTED | {"head_dim": 2, "v_head_dim": 6, "first_k_dense_replace": 1}


def graph_of(kind, config, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **config}))
    return shardsat.load_model(folder, train=True, batch=2, seq=8)


def count_of(graph):
    return sum(graph.types[name].elements for name in graph.parameters if name in graph.requires_grad)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_the_sizes_of_a_built_in_model(name):
    model = ModelStructure(graph := small_model(name)).transformer
    expected = (2, 16, 4, 4, 4, 64, 24) if name == "gpt2" else (2, 16, 4, 2, 4, 24, 24)
    routed = (4, 2) if name == "mixtral" else (0, 0)
    assert tuple(model.sizes().values()) == (*expected, *routed, count_of(graph))


@pytest.mark.parametrize(
    ("kind", "config", "flags"),
    [
        ("mistral", TINY["mistral"], ["--window-size 3,0", "--swiglu", "--num-query-groups 2"]),
        ("qwen3", TINY["llama"], ["--qk-layernorm"]),
        ("gpt_oss", TINY["gpt_oss"], ["--softmax-type learnable", "--window-attn-skip-freq ([1]*1+[0]*1)"]),
        (
            "deepseek_v3",
            DEEPSEEK,
            [
                "--multi-latent-attention",
                "--q-lora-rank 8 --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 2 --v-head-dim 6",
                "--moe-layer-freq ([0]*1+[1]*1) --moe-ffn-hidden-size 8 --moe-shared-expert-intermediate-size 8",
                "--ffn-hidden-size 24",
            ],
        ),
    ],
)
def test_megatrons_flags_describe_the_plans_own_model(kind, config, flags, tmp_path):
    graph = graph_of(kind, config, tmp_path)
    assert ModelStructure(graph).transformer.parameters == count_of(graph)
    text = " ".join(shlex.split(exported(shardsat.estimate(graph, "dp=2", train=True), "megatron"), comments=True))
    assert [each for each in flags if f"{each} " not in text] == []


@pytest.mark.parametrize(
    ("kind", "config", "part"),
    [
        ("bert", TINY["bert"], "attention that is not plainly causal"),
        ("gemma", TINY["gemma"], "embeddings that are scaled"),
        ("llama", TINY["llama"] | {"hidden_act": "gelu"}, "a gate by gelu"),
        ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None}, "queries with no latent"),
    ],
)
def test_a_model_that_megatron_cannot_build_is_refused(kind, config, part, tmp_path):
    graph = graph_of(kind, config, tmp_path)
    with pytest.raises(InputError, match=part):
        shardsat.export(shardsat.estimate(graph, "dp=2", train=True), "megatron")
    with pytest.raises(InputError, match=part):
        shardsat.plan(graph, devices=2, train=True, target="megatron")
