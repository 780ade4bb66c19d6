"""Hugging Face configs: values against transformers, the choice of class, and the hub."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import shardsat
from shardsat import InputError
from shardsat.runtime.evaluate import evaluate
from shardsat.step.training import training_program
from tests.support.plans import plan_of
from tests.support.tiny_models import TINY

pytestmark = pytest.mark.filterwarnings("error::shardsat.Notice")


def load(folder, kind, settings=None, **options):
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **TINY.get(kind, {}), **(settings or {})}))
    is_image = kind in ("vit", "resnet")
    return shardsat.load_model(folder, **{"train": True, "batch": 4, "seq": None if is_image else 6} | options)


@pytest.mark.parametrize("kind", TINY)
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

    plan = plan_of(graph, "dp=2,tp=2", train=True, gap=0, time_limit=None)
    assert plan.status == "optimal" and plan.collectives
    for found in (evaluate(training_program(graph, "adam"), given), shardsat.run(plan, given).outputs):
        for name, value in expected.items():  # Transformers takes some steps in 32 bits, whatever the model's dtype.
            np.testing.assert_allclose(found[name], value, atol=2e-5, rtol=1e-4, err_msg=name)
    assert shardsat.verify(plan).failure is None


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
    graph = load(tmp_path, kind, settings, train=train, layers=1)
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
    assert load(tmp_path, "llama", remote, layers=1).name == "LlamaForCausalLM"
    assert not (tmp_path / "ran").exists()


def test_a_sliding_window_stays_fused_and_costs_less_than_full_attention(tmp_path):
    def attention_seconds(window):
        graph = load(tmp_path, "mistral", {"sliding_window": window, "head_dim": 128}, seq=16_384, layers=1)
        [op] = [op for op in graph.nodes if op.op == "flash_attention"]
        assert (op.attrs.get("window"), op.attrs["causal"], len(op.inputs)) == (window, True, 3)
        return plan_of(graph, "1", train=True, costs="measured", memory=None).compute_seconds

    assert attention_seconds(1024) < attention_seconds(None) / 2
