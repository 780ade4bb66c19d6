"""Hugging Face configs: values against transformers, the choice of class, and the hub."""

import json
import math
import warnings

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import shardsat
from shardsat import InputError, Notice
from shardsat.runtime.evaluate import evaluate
from shardsat.step.experts import with_queues
from shardsat.step.training import training_program
from tests.support.plans import plan_of
from tests.support.tiny_models import TINY

pytestmark = pytest.mark.filterwarnings("error::shardsat.Notice")


def load(folder, kind, settings=None, **options):
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **TINY.get(kind, {}), **(settings or {})}))
    is_image = kind in ("vit", "resnet")
    return shardsat.load_model(folder, **{"train": True, "batch": 4, "seq": None if is_image else 6} | options)


TRAINED_ON_RANKS = ("deepseek_v3", "qwen3_moe", "gpt_oss", "nemotron_h", "qwen3_next")
"""In tests/torch/job.py, which also verifies their plans."""
NOT_PLANNED = ("kimi_linear", "minimax")
"""They have no op that the others lack."""


@pytest.mark.parametrize("kind", [kind for kind in TINY if kind not in TRAINED_ON_RANKS])
def test_loss_and_gradients_equal_transformers_unsharded_and_under_a_plan(kind, tmp_path):
    graph = load(tmp_path, kind, dtype="f64")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY[kind], experts_implementation="eager")
    model = getattr(transformers, graph.name)(config).double().train()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    inputs = {
        name: torch.randn(tensor.shape, dtype=torch.float64) if tensor.is_float else torch.randint(6, tensor.shape)
        for name in graph.inputs
        if name not in buffers
        for tensor in [graph.types[name]]
    }
    inputs["labels"].view(-1)[3] = -100
    loss = model(**inputs).loss
    loss.backward()
    assert graph.parameters == [name for name, _ in model.named_parameters()]
    given = {name: each.detach().numpy() for name, each in (inputs | buffers | dict(model.named_parameters())).items()}
    given = {name: given[name] for name in graph.inputs + graph.parameters}
    expected = {"loss": loss.item()} | {f"{name}:grad": each.grad for name, each in model.named_parameters()}
    expected |= {graph.writes[name]: each for name, each in model.named_buffers() if not each.equal(buffers[name])}

    results = [evaluate(training_program(graph, "adam"), given)]
    if kind not in NOT_PLANNED:
        plan = plan_of(graph, "dp=2,tp=2", train=True, gap=0, time_limit=None)
        assert plan.status == "optimal" and plan.collectives and shardsat.verify(plan).failure is None
        results.append(shardsat.run(plan, given).outputs)
    for found in results:
        for name, value in expected.items():  # Transformers takes some steps in 32 bits, whatever the model's dtype.
            np.testing.assert_allclose(found[name], value, atol=2e-5, rtol=1e-4, err_msg=name)


def test_experts_split_over_a_mesh_axis(tmp_path):
    graph = load(tmp_path, "mixtral", layers=1)
    plan = plan_of(
        graph, "dp=2,ep=2", train=True, pins={"*.experts.*": "[ep, -, -]"}, objective="bytes", experts="gather"
    )
    assert [op.operands[3][:4] for op in plan.ops if op.op == "experts"] == ["[ep,"]
    assert shardsat.verify(plan).failure is None


@pytest.mark.parametrize(
    ("kind", "settings", "train", "name", "inputs"),
    [
        (
            "bert",
            {"architectures": ["BertForSequenceClassification"]},
            True,
            "BertForSequenceClassification",
            {"labels": (4,)},
        ),
        (
            "bert",
            {"architectures": ["BertForQuestionAnswering"]},
            True,
            "BertForQuestionAnswering",
            {"end_positions": (4,)},
        ),
        ("bert", {"architectures": ["BertModel"]}, True, "BertModel", {"input_ids": (4, 6)}),
        ("t5", {"architectures": ["Gone"]}, False, "T5ForConditionalGeneration", {"decoder_input_ids": (4, 6)}),
    ],
)
def test_the_class_and_its_inputs_follow_from_the_config(kind, settings, train, name, inputs, tmp_path):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        graph = load(tmp_path, kind, settings, train=train, layers=1)
    notes = " ".join(str(each.message) for each in seen)
    assert ("Gone" in notes, "without a loss" in notes) == (kind == "t5", name == "BertModel")
    assert (graph.name, {each: graph.types[each].shape for each in inputs}) == (name, inputs)


def test_a_hub_name_fetches_the_config_alone(tmp_path, monkeypatch):
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        if repository == "absent":
            raise OSError("404")
        return tmp_path / "config.json"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **TINY["llama"]}))
    assert shardsat.load_model("hf:org/tiny@v2", layers=1, seq=4).name == "LlamaForCausalLM"
    assert asked == [("org/tiny", "config.json", "v2")]
    with pytest.raises(InputError, match=r"hf:absent: cannot fetch.*404"):
        shardsat.load_model("hf:absent")


def test_a_configs_own_code_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(InputError, match="never run"):
        load(tmp_path, "homemade", remote)
    with pytest.warns(Notice, match="code of its own"):
        assert load(tmp_path, "llama", remote, layers=1).name == "LlamaForCausalLM"
    assert not (tmp_path / "ran").exists()


def test_a_sliding_window_stays_fused_and_costs_less_than_full_attention(tmp_path):
    def attention_seconds(window):
        graph = load(tmp_path, "mistral", {"sliding_window": window, "head_dim": 128}, seq=16_384, layers=1)
        [op] = [op for op in graph.nodes if op.op == "flash_attention"]
        assert (op.attrs.get("window"), op.attrs["causal"], len(op.inputs)) == (window, True, 3)
        return plan_of(graph, "1", train=True, costs="measured", memory=None).compute_seconds

    assert attention_seconds(1024) < attention_seconds(None) / 2


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_stay_fused(kind, tmp_path):
    attending = [node.attrs for node in load(tmp_path, kind).nodes if node.op == "flash_attention"]
    assert [(each["window"], bool(each["soft_cap"] or each["has_sinks"])) for each in attending] == [
        (4, True),
        (None, True),
    ]


@pytest.mark.parametrize("kind", ["mamba", "nemotron_h", "qwen3_next", "minimax"])
def test_a_scan_is_one_op_at_any_length(kind, tmp_path):
    settings = {"num_hidden_layers": 1, "max_position_embeddings": 4096}
    settings |= {} if kind == "mamba" else {"layer_types": ["linear_attention"]}
    short, long = ([node.op for node in load(tmp_path, kind, settings, seq=seq).nodes] for seq in (8, 4096))
    assert short == long and sum(op in ("selective_scan", "linear_attention") for op in long) == 1


_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "llava",
            {
                "text_config": TINY["llama"] | {"model_type": "llama"},
                "vision_config": _TOWER,
                "image_token_index": 7,
                "vision_feature_layer": -1,
            },
        ),
        (
            "llama4",
            {
                "text_config": TINY["llama4_text"],
                "image_token_index": 7,
                "vision_config": _TOWER
                | {
                    "intermediate_size": 32,
                    "projector_input_dim": 8,
                    "projector_output_dim": 8,
                    "vision_output_dim": 8,
                },
            },
        ),
    ],
)
def test_a_vision_tower_runs_and_is_trained(kind, settings, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        graph = load(tmp_path, kind, settings | {"architectures": [f"{kind.capitalize()}ForConditionalGeneration"]})
    trained = training_program(graph, "sgd").trained.values()
    assert "pixel_values" in graph.inputs and any("patch_embedding" in name for name in trained)


@pytest.mark.parametrize(
    ("kind", "settings", "note"),
    [
        ("llama", {"quantization_config": {"quant_method": "fp8"}, "limit": [0, math.inf]}, r"quantised \(fp8\)"),
        ("llama", {"attn_implementation": "eager"}, "holds every score"),
        (
            "mistral",
            {"layer_types": ["sliding_attention", "full_attention"], "architectures": ["MistralForCausalLM"]},
            "built as transformers' Ministral",
        ),
        ("opt", TINY["llama"] | {"layerdrop": 0.1, "ffn_dim": 8, "word_embed_proj_dim": 16}, "runs every layer"),
    ],
)
def test_a_note_says_what_differs_from_the_config(kind, settings, note, tmp_path):
    with pytest.warns(Notice, match=note):
        load(tmp_path, kind, settings)


def test_speech_recognition_trains_and_diffusers_is_refused(tmp_path):
    sizes = {"conv_dim": [4, 4], "conv_kernel": [4, 2], "conv_stride": [2, 2], "num_conv_pos_embedding_groups": 2}
    with pytest.warns(Notice) as seen:
        graph = load(tmp_path, "wav2vec2", TINY["bert"] | sizes | {"architectures": ["Wav2Vec2ForCTC"]}, seq=64)
    assert graph.name == "Wav2Vec2ForCTC" and any("never read" in str(each.message) for each in seen)
    assert plan_of(graph, "dp=2", train=True).fits
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    with pytest.raises(InputError, match="config of diffusers"):
        shardsat.load_model(tmp_path)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_queues_have_room_for_the_load_and_not_for_every_token_at_every_expert(kind, tmp_path):
    graph = load(tmp_path, kind, {"num_local_experts": 256}, layers=1, batch=2**24, seq=4096)
    [queues] = [node.attrs["shape"] for node in with_queues(graph, 1, 1, lower=True).nodes if node.op == "dispatch"]
    assert math.prod(queues[:4]) == 2**24 * 4096 * 2
