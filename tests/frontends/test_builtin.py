"""Built-in models, and Hugging Face configs through torch.export."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import shardsat
from shardsat import InputError, Notice
from shardsat.frontends import builtin
from shardsat.frontends.sizes import Sizes
from shardsat.runtime.evaluate import evaluate
from shardsat.step.training import training_program
from tests.support.plans import arrays_for

DATA = Path(__file__).parents[1] / "data"
TINY = {
    "llama3-8b": {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 16, "n_head": 4, "n_positions": 8, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
}
TINY_BUILT_IN = {
    "llama3-8b": (builtin.llama, builtin.LlamaShape(2, 16, 24, 4, key_heads=2, vocabulary=20)),
    "gpt2": (builtin.gpt2, builtin.Gpt2Shape(2, 16, 4, vocabulary=20, positions=8, dropout=0)),
}


def shapes(graph):
    return {name: graph.types[name] for name in graph.parameters}


def matrix_flops(graph):
    steps = training_program(graph, "adam").steps
    ops = ("matmul", "einsum", "flash_attention", "attention_grad")
    return sum(step.node.signature.flops for step in steps if step.node.op in ops)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gpt2", 124_439_808),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
    ],
)
def test_built_in_models_have_their_true_sizes(name, count):
    assert sum(math.prod(tensor.shape) for tensor in shapes(shardsat.load_model(name)).values()) == count


@pytest.mark.filterwarnings("ignore::shardsat.Notice")
@pytest.mark.parametrize("name", TINY)
def test_an_imported_model_matches_the_built_in_one_and_is_planned(name):
    sizes = {"train": True, "batch": 32, "seq": 4096}
    imported, built_in = shardsat.load_model(DATA / name, **sizes), shardsat.load_model(name, **sizes)
    assert shapes(imported) == shapes(built_in)
    assert matrix_flops(imported) == pytest.approx(matrix_flops(built_in), rel=0.01)
    # Batch and sequence reach every product apart, so that both can be split.
    assert {node.signature.operands[0].rank for node in imported.nodes if node.op == "matmul"} == {3}
    for graph in (imported, built_in):
        plan = shardsat.plan(graph, "dp=8,tp=8", train=True, memory="40GiB", time_limit=None)
        assert plan.gap <= 0.001
        assert plan.peak_memory_bytes <= 40 * 2**30


@pytest.mark.parametrize("name", TINY)
def test_a_built_in_models_loss_and_gradients_equal_those_of_transformers(name):
    config = json.loads((DATA / name / "config.json").read_text()) | TINY[name] | {"vocab_size": 20}
    config |= {"bos_token_id": 0, "eos_token_id": 0, "n_layer" if name == "gpt2" else "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=torch.float64
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ids, labels = torch.randint(20, (2, 2, 6))
    build, shape = TINY_BUILT_IN[name]
    graph = build(shape, name, Sizes.checked(2, 6, None, "f64", train=True))
    loss = torch.nn.functional.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), labels.flatten())
    loss.backward()
    tensors = {"input_ids": ids, "labels": labels, **dict(model.named_parameters()), **dict(model.named_buffers())}
    given = {each: tensors[each].detach().numpy() for each in graph.inputs + graph.parameters}
    values = evaluate(training_program(graph, "adam"), given)
    assert values[graph.outputs[0]] == pytest.approx(loss.item(), rel=1e-5)
    for each, parameter in model.named_parameters():
        np.testing.assert_allclose(values[f"{each}:grad"], parameter.grad.numpy(), atol=1e-5, err_msg=each)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model_type": "lama"}, "Did you mean 'llama'"), ({"model_type": "gpt2", "n_head": 7}, "Correct the config")],
)
def test_a_bad_config_is_explained(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        shardsat.load_model(tmp_path)


def test_default_sizes_and_a_sequence_past_the_models_own():
    assert shardsat.load_model("gpt2").types["input_ids"].shape == (32, 1024)
    assert shardsat.load_model("llama3-8b", layers=1).types["input_ids"].shape == (32, 2048)
    with pytest.warns(Notice, match="1024 positions"):
        assert shardsat.load_model("gpt2", seq=4096).types["transformer.wpe.weight"].shape == (4096, 768)


@pytest.mark.parametrize(
    ("package", "extra", "command"),
    [
        ("onnx", "onnx", "plan model.onnx --mesh 2"),
        ("torch", "torch", "plan model.pt2 --mesh 2"),
        ("transformers", "torch", "plan hf:some/name --mesh 2"),
        ("distributed", "dask", "sweep mlp --devices 2 --scheduler tcp://127.0.0.1:1"),
    ],
)
def test_a_missing_extra_exits_2_and_names_itself(package, extra, command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    for name in ("model.onnx", "model.pt2"):
        Path(name).touch()
    status, _, err = cli(*command.split())
    assert (status, f"pip install '.[{extra}]'" in err) == (2, True)


def test_dims_make_another_model_of_the_family():
    dims = {"hidden": 64, "heads": 4, "key_heads": 2, "feed_forward": 96, "vocabulary": 50, "tied": 1}
    graph = shardsat.load_model("llama3-8b", layers=1, seq=8, dims=dims)
    shapes = {name.removeprefix("model.layers.0."): graph.types[name].shape for name in graph.parameters}
    assert (shapes["self_attn.k_proj.weight"], shapes["mlp.down_proj.weight"]) == ((32, 64), (64, 96))
    assert shapes["model.embed_tokens.weight"] == (50, 64) and "lm_head.weight" not in shapes


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"heads": 5}, "5 heads do not divide hidden, 4096"),
        ({"key_heads": 5}, "5"),
        ({"tied": 2}, "tied"),
        ({"hidden": 0}, "hidden"),
    ],
)
def test_dims_that_make_no_model_are_refused(dims, message):
    with pytest.raises(InputError, match=message):
        shardsat.load_model("llama3-8b", layers=1, dims=dims)


@pytest.mark.parametrize("model", ["gpt2", "mlp"])
def test_a_dim_that_the_model_lacks_gets_a_note(model):
    with pytest.warns(Notice, match="dim.* ignored"):
        shardsat.load_model(model, layers=1, dims={"key_heads": 2})


@pytest.mark.parametrize("switch", ["flash", "fused_norm"])
def test_a_kernel_that_is_spelled_out_gives_the_same_loss_and_gradients(switch):
    dims = {"hidden": 16, "heads": 4, "key_heads": 2, "feed_forward": 24, "vocabulary": 24}
    sizes = {"train": True, "layers": 1, "batch": 2, "seq": 4, "dtype": "f64"}
    one, other = (shardsat.load_model("llama3-8b", dims=dims | {switch: on}, **sizes) for on in (1, 0))
    expected, found = (evaluate(training_program(graph, "sgd"), arrays_for(one)) for graph in (one, other))
    assert len(other.nodes) > len(one.nodes)
    for name in ("loss", *(f"{each}:grad" for each in one.parameters)):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-9)
