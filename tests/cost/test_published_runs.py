"""Some step times that others measured and published. No change may predict them worse."""

import functools
from dataclasses import replace

import pytest

import shardsat

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")


def gpt(hidden, heads, vocabulary, **sizes):
    dims = {"hidden": hidden, "heads": heads, "feed_forward": 4 * hidden, "vocabulary": vocabulary}
    return "gpt2", sizes | {"dims": dims | {"positions": sizes["seq"], "flash": 0, "joined_qkv": 0, "dropout": 1}}


GPT_15B = gpt(5120, 40, 32_000, layers=46, batch=144, seq=1024)
GPT_22B = gpt(6144, 64, 51_200, layers=48, batch=4, seq=2048)
LLAMA_8B, LLAMA_70B = ("llama3-8b", {"batch": 8, "seq": 8192}), ("llama3-70b", {"batch": 128, "seq": 8192})
MIXTRAL = (
    "mixtral-8x7b",
    {"layers": 56, "batch": 256, "seq": 4096, "dims": {"hidden": 6144, "heads": 48, "feed_forward": 16_384}},
)
MEGATRON, ON_A100 = {"software": "megatron"}, {"hardware": "a100"}
# With slower memory, a limit of 500 W and FlashAttention-2.
_SLOWER = {"memory_bandwidth": 2.4e12, "sustained_share": 0.67, "attention_efficiency": 0.35}
TORCHAO = {"hardware": replace(shardsat.Hardware.load("h100"), **_SLOWER), "reduce_dtype": "f32"}

# The model, the recipe, the options, the measured seconds, and our error.
RUNS = {
    # Korthikanti et al., arXiv 2205.05198.
    "selective": (GPT_22B, "tp=8,sp,recompute=selective", ON_A100, 1.1, 0.17),
    # Qi et al., arXiv 2401.10241.
    "1f1b": (GPT_15B, "pp=24,micro_batch=2", MEGATRON | ON_A100, 3.947, 0.14),
    "zero-bubble": (GPT_15B, "pp=24,micro_batch=2,schedule=zero-bubble", MEGATRON | ON_A100, 3.488, 0.12),
    "zb-v": (GPT_15B, "pp=24,micro_batch=2,schedule=zb-v", MEGATRON | ON_A100, 3.243, 0.09),
    # The training benchmarks of pytorch/ao.
    "bf16": (LLAMA_8B, "dp=8,zero=3,recompute=cheap", TORCHAO, 1.332, 0.05),
    "fp8": (LLAMA_8B, "dp=8,zero=3,recompute=cheap", TORCHAO | {"precision": "fp8"}, 1.065, 0.07),
    # The performance summary of NVIDIA's NeMo 2.1.
    "overlapped": (
        LLAMA_70B,
        "dp=2,tp=4,pp=4,cp=2,zero=1,sp,micro_batch=1,interleave=5,cp_by=ring,tp_overlap",
        MEGATRON | {"precision": "fp8"},
        10.75,
        0.01,
    ),
    # Liu et al., arXiv 2504.14960.
    "experts": (
        MIXTRAL,
        "dp=8,tp=2,pp=8,ep=4,etp=2,zero=1,sp,micro_batch=1,interleave=7",
        MEGATRON | {"reduce_dtype": "f32"},
        4.48,
        0.03,
    ),
}


@functools.cache
def predicted_over_measured(name):
    (model, sizes), recipe, options, measured, _ = RUNS[name]
    graph = shardsat.load_model(model, train=True, **sizes)
    return shardsat.estimate(graph, recipe, train=True, **options).step_seconds / measured


@pytest.mark.parametrize("name", RUNS)
def test_the_error_has_not_grown(name):
    assert abs(predicted_over_measured(name) - 1) < RUNS[name][-1] + 0.005


@pytest.mark.parametrize(("slower", "faster"), [("1f1b", "zero-bubble"), ("1f1b", "zb-v"), ("bf16", "fp8")])
def test_a_speed_up_is_worth_about_what_was_measured(slower, faster):
    assert predicted_over_measured(faster) == pytest.approx(predicted_over_measured(slower), rel=0.05)
