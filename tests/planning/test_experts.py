"""Experts lie on a stage's devices apart from attention, and the summary and the exports say how."""

import json
import warnings

import pytest

import shardsat
from shardsat import InputError
from shardsat.report.strategy import strategy_lines
from tests.support.jobs import exported
from tests.support.plans import arrays_for, assert_unsharded_results, small_model
from tests.support.tiny_models import TINY


def estimate(graph, recipe, **options):
    with warnings.catch_warnings(action="error"):  # A note would mean that an op does not run as the recipe has it.
        return shardsat.estimate(graph, recipe, train=True, **options)


def imported(kind, folder, **changes):
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **TINY[kind], **changes}))
    with warnings.catch_warnings(action="ignore"):
        return shardsat.load_model(folder, train=True, batch=4, seq=8)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("dp=4,ep=4,zero=1", "expert parallel over 4, data parallel over 4 with ZeRO-1"),
        ("dp=2,tp=2", "tensor parallel over 2, data parallel over 2"),
        ("dp=2,tp=2,sp,etp=1", "tensor and sequence parallel over 2, each expert whole, data parallel over 2"),
        ("dp=2,tp=2,sp,ep=2", "sequence parallel over 2, expert parallel over 2, each expert split over 2, data"),
        (
            "dp=2,tp=2,sp,ep=2,etp=1,zero=1",
            "expert parallel over 2, each expert whole, data parallel over 2 with ZeRO-1",
        ),
        ("dp=2,cp=2,ep=4,zero=3", "expert parallel over 4, context parallel over 2 by heads"),
    ],
)
def test_a_layout_of_experts_gives_the_unsharded_results_and_is_named(recipe, words):
    graph = small_model("mixtral", "f64", layers=1)
    plan, arrays = estimate(graph, recipe), arrays_for(graph)
    assert words in strategy_lines(plan)[-1]
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays).outputs)


def test_the_experts_optimizer_state_is_shared_by_the_devices_that_hold_the_same_experts():
    plan = estimate(small_model("mixtral", layers=1), "dp=2,tp=2,sp,ep=2,etp=1,zero=1")
    experts = [name for name in plan.graph.parameters if plan.graph.types[name].rank > 2]
    pieces = {
        tuple(plan.mesh.pieces(plan.tensors[name + role].split_axes) for role in ("", ":optimizer")) for name in experts
    }
    assert pieces == {(2, 4)}


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe"])
def test_tokens_reach_their_experts_in_one_exchange_and_are_never_gathered(kind, tmp_path):
    plan = estimate(imported(kind, tmp_path, num_hidden_layers=1, first_k_dense_replace=0), "dp=2,tp=2,sp,ep=4")
    forward = [each for each in plan.collectives if each.phase == "forward"]
    assert [len(each.axes) for each in forward if each.kind == "all_to_all" and "ep" in each.axes] == [2, 2]
    assert not [each for each in forward if each.kind == "all_gather" and "ep" in each.axes]


def test_latent_attention_is_split_by_heads(tmp_path):
    plan = estimate(imported("deepseek_v3", tmp_path, first_k_dense_replace=2), "tp=2")
    split = {name.split(".")[-2] for name in plan.graph.parameters if "attn" in name and plan.tensors[name].split_axes}
    assert split == {"q_b_proj", "kv_b_proj", "o_proj"}
    assert {op.operands[0] for op in plan.ops if op.op == "flash_attention"} == {"[-, -, tp, -]"}


def test_only_megatron_has_a_degree_of_the_experts_own(tmp_path):
    graph = shardsat.load_model("mixtral-8x7b", train=True, layers=1, batch=8, seq=512)
    plan = estimate(graph, "dp=2,tp=4,sp,ep=2,etp=2,zero=1", target="megatron")
    (script := tmp_path / "launch.sh").write_text(exported(plan, "megatron"))
    assert "--expert-tensor-parallel-size 2" in script.read_text()
    assert shardsat.estimate(graph, script, train=True).cost == plan.cost
    with pytest.raises(InputError, match="etp=1"):
        shardsat.estimate(graph, "dp=2,tp=4,sp,etp=1,zero=3", train=True, target="torchtitan")


@pytest.mark.parametrize("recipe", ["dp=512,ep=64,zero=1", "dp=64,cp=8,ep=64,zero=1,micro_batch=4"])
def test_queues_at_a_real_batch_are_verified_at_a_small_one(recipe):
    graph = shardsat.load_model("mixtral-8x7b", train=True, layers=1, batch=4096, seq=4096, dims={"experts": 128})
    verdict = shardsat.verify(estimate(graph, recipe, memory=None))
    assert verdict.passed and not any("too large even" in line for line in verdict.not_checked)


@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
def test_a_pipeline_can_cut_between_any_layers_with_experts(kind, tmp_path):
    graph = imported(kind, tmp_path, num_hidden_layers=4)
    with warnings.catch_warnings(action="ignore"):
        plan = shardsat.estimate(graph, "pp=4,micro_batch=1", train=True)
    assert [stage.layers for stage in plan.pipeline.stages] == [1] * 4
