"""Scenarios in which plans of every kind train on four ranks."""

import copy
import json
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardsat
from shardsat import Graph, InputError, Notice
from shardsat.torch import parallelize, shard_optimizer
from tests.oracles import blocks, costs
from tests.support.plans import plan_of
from tests.support.tiny_models import TINY
from tests.torch.ranks import MESH, Scenarios

scenario = Scenarios()


class Recorder(TorchDispatchMode):
    """The collectives that reach torch's back end: how many, and by kind the bytes that a ring would send."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls, self.ops, self.has_attention_mask = Counter(), 0, set(), False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = str(function)
        self.ops.add(name)
        self.has_attention_mask |= "flash_attention" in name and (kwargs or {}).get("attn_mask") is not None
        if "c10d" in name:
            group = next((arg for arg in args if isinstance(arg, torch.ScriptObject)), None)
            size = distributed.ProcessGroup.unbox(group).size() if group is not None else 0
            self.calls += 1
            if "allreduce" in name:
                self.sent["all_reduce"] += 2 * args[0][0].nbytes * (size - 1) / size
            elif "allgather" in name:  # The ranks' check that they agree is no part of the plan.
                self.sent["all_gather"] += args[1].nbytes * (size - 1) * (args[1].dtype == torch.uint8)
            elif "reduce_scatter_base" in name:
                self.sent["reduce_scatter"] += args[0].nbytes * (size - 1)
            elif "alltoall" in name and args[3]:
                self.sent["permute"] += args[1].nbytes
            elif "alltoall" in name:
                self.sent["all_to_all"] += args[1].nbytes * (size - 1) // size
            else:
                self.sent[name] += 1
        return function(*args, **kwargs or {})


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**{"vocab_size": 32, "num_hidden_layers": 2} | sizes | changes, use_cache=False)
    return transformers.LlamaForCausalLM(config), torch.randint(32, (2, 4, 8))


def train_llama(planned, sharded_state, **options):
    model, batches = llama()
    plan = plan_of(planned(model, batches[0]), MESH, train=True, **options)
    assert plan.collectives
    attending = (shardsat.Layout.parse(op.results[0]) for op in plan.ops if op.op == "flash_attention")
    swaps_queries = any(layout.dims[1] for layout in attending)

    def run(device_mesh):
        plain, ours = copy.deepcopy(model), parallelize(copy.deepcopy(model), plan, device_mesh)
        assert [name for name, _ in ours.named_parameters()] == [name for name, _ in plain.named_parameters()]
        assert all(isinstance(each, DTensor) for each in ours.parameters())
        settings = {"lr": 0.01, "eps": 1e-5}
        theirs = torch.optim.AdamW(plain.parameters(), **settings)
        if sharded_state:
            optimizer = shard_optimizer(ours, torch.optim.AdamW, **settings)
        else:
            optimizer = torch.optim.AdamW(ours.parameters(), **settings)
        ours(batches[0], labels=batches[0])  # The first call is traced.
        planned = Counter()
        for each in plan.collectives:
            planned[each.kind] += each.bytes_sent
        for ids in batches:
            expected = plain(input_ids=ids, labels=ids).loss
            (expected / 2).backward()
            theirs.step()
            with Recorder() as recorder:
                loss = ours(ids, labels=ids).loss
                (loss / 2).backward()
                optimizer.step()
            ours.zero_grad(), plain.zero_grad()
            assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
            if swaps_queries:  # That traffic is the back end's own.
                assert recorder.sent["permute"] > planned["permute"]
                recorder.sent["permute"] = planned["permute"]
            assert +recorder.sent == planned and (swaps_queries or recorder.calls < len(plan.collectives))
            assert any("flash_attention" in op and "backward" in op for op in recorder.ops)
        for (name, found), expected in zip(ours.named_parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(found.full_tensor(), expected.detach(), atol=2e-5, rtol=0, msg=name)
        for name, held in zip(plan.graph.parameters, optimizer.param_groups[0]["params"], strict=True):
            layout = plan.tensors[f"{name}:optimizer" if sharded_state else name]
            assert optimizer.state[held]["exp_avg"].to_local().numel() * MESH.pieces(layout.split_axes) == held.numel()

    return run


def from_module(model, ids):
    return shardsat.from_torch(model, {"input_ids": ids, "labels": ids})


def from_config(model, ids):
    model.config.save_pretrained(sys.argv[1])
    return shardsat.load_model(sys.argv[1], train=True, batch=4, seq=8, dtype="f32")


@scenario
def llama_trains_with_an_ordinary_optimizer():
    return train_llama(from_module, sharded_state=False)


@scenario
def llama_trains_with_co_sharded_weights_and_state_of_its_own():
    pins = {"*_proj.weight": "[tp*dp, -]", "*_proj.weight:optimizer": "[tp*dp, -]", "input_ids": "[dp, tp]"}
    return train_llama(from_config, sharded_state=True, pins=pins)


class Tied(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second, self.frozen = (torch.nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.dropout(self.frozen(self.first(x)).tanh())
        return self.second(hidden), hidden


@scenario
def a_loss_outside_the_plan_reaches_tied_weights_and_inputs():
    torch.manual_seed(0)
    model, x = Tied(), torch.randn(8, 4, requires_grad=True)
    plan = plan_of(
        shardsat.from_torch(model, [x]),
        MESH,
        train=True,
        pins={"first.weight": "[tp, dp]", "linear_2.add": "[tp*dp, -]"},
    )

    def run(device_mesh):
        ours, own_x = copy.deepcopy(model), x.detach().clone().requires_grad_()
        ours.first.weight.data += distributed.get_rank()  # The first rank's values count.
        # The ranks transposed, so that a block's number and its rank's differ.
        ours = parallelize(ours, plan, DeviceMesh("cpu", [[0, 2], [1, 3]]))
        assert ours.first.weight is ours.second.weight
        (model(x)[0] ** 2).sum().backward()
        (ours(own_x)[0] ** 2).sum().backward()
        torch.testing.assert_close(own_x.grad, x.grad)
        torch.testing.assert_close(ours.first.weight.grad.full_tensor(), model.first.weight.grad)
        assert ours.frozen.weight.grad is None
        with pytest.raises(InputError, match="first output"):
            ours(own_x)[1].sum().backward()
        with pytest.raises(InputError, match="unexpected keyword argument 'mask'"):
            ours(own_x, mask=own_x)
        with pytest.raises(InputError, match="init_device_mesh"):
            parallelize(Tied(), plan, init_device_mesh("cpu", (4,)))
        with pytest.raises(InputError, match=r"no parameter 'first\.weight'"):
            parallelize(torch.nn.Linear(4, 4), plan, device_mesh)
        with pytest.warns(Notice, match="wider than planned"):
            assert parallelize(Tied().double(), plan, device_mesh)(x.double())[0].dtype == torch.float64

    return run


@scenario
def dropout_changes_each_step_and_the_gradient_follows_it():
    model, x = Tied(0.5), torch.randn(64, 4)
    plan = plan_of(shardsat.from_torch(model, [x]), MESH, train=True)

    def run(device_mesh):
        ours = parallelize(model, plan, device_mesh, gather_output=False)
        (first, kept), (_, later) = ours(x), ours(x)
        first.full_tensor().sum().backward()
        kept, later = kept.full_tensor().detach() != 0, later.full_tensor() != 0
        assert 0.35 < kept.float().mean() < 0.65 and 0.35 < (kept == later).float().mean() < 0.65
        weights = {name: each.detach().full_tensor().requires_grad_() for name, each in ours.named_parameters()}
        linear = torch.nn.functional.linear
        hidden = linear(x, weights["first.weight"], weights["first.bias"])
        hidden = linear(hidden, weights["frozen.weight"], weights["frozen.bias"]).tanh() * kept * 2
        linear(hidden, weights["first.weight"]).sum().backward()
        torch.testing.assert_close(ours.first.weight.grad.full_tensor(), weights["first.weight"].grad)
        assert (ours.eval()(x)[1].full_tensor() != 0).all()

    return run


@scenario
def microbatches_accumulate_and_running_statistics_are_kept():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 4))
    x = torch.randn(16, 4)
    plan = plan_of(
        shardsat.from_torch(model, [x]), MESH, train=True, microbatches=2, reduce_dtype="f64", pins={"input": "[dp, -]"}
    )

    def run(device_mesh):
        ours = parallelize(copy.deepcopy(model), plan, device_mesh)
        for half in x.chunk(2):
            (model(half) ** 2).sum().backward()
            (ours(half) ** 2).sum().backward()
        torch.testing.assert_close(ours[0].weight.grad.full_tensor(), model[0].weight.grad, atol=1e-4, rtol=0)
        torch.testing.assert_close(dict(ours.named_buffers()), dict(model.named_buffers()), atol=0.01, rtol=0)
        torch.testing.assert_close(ours.eval()(x), model.eval()(x), atol=0.01, rtol=0)

    return run


def train_in_stages(model, batches, mesh, sharded_state, verified=False, **options):
    graph = from_module(model, batches[0])
    with warnings.catch_warnings(action="ignore", category=Notice):
        if isinstance(mesh, shardsat.Recipe):
            plan = shardsat.estimate(graph, mesh, train=True)
        else:
            plan = plan_of(graph, mesh, train=True, **options)
    assert not verified or shardsat.verify(plan).failure is None

    def run(_):
        device_mesh = init_device_mesh("cpu", plan.mesh.sizes, mesh_dim_names=plan.mesh.names)
        with warnings.catch_warnings(action="ignore", category=Notice):
            plain, ours = copy.deepcopy(model), parallelize(copy.deepcopy(model), plan, device_mesh)
        theirs = torch.optim.SGD(plain.parameters(), lr=0.5)
        optimizer = (
            shard_optimizer(ours, torch.optim.SGD, lr=0.5)
            if sharded_state
            else torch.optim.SGD(ours.parameters(), lr=0.5)
        )
        assert (len(list(ours.parameters())) < len(list(plain.parameters()))) == bool(plan.pipeline)
        for ids in batches:
            expected = plain(input_ids=ids, labels=ids).loss
            with torch.no_grad():
                assert ours(ids, labels=ids).loss.item() == pytest.approx(expected.item(), rel=1e-5)
            loss = ours(ids, labels=ids).loss
            assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
            (expected / 2).backward(), (loss / 2).backward()
            theirs.step(), optimizer.step()
            ours.zero_grad(), plain.zero_grad()
        for name, found in ours.named_parameters():
            expected = plain.get_parameter(name).detach()
            torch.testing.assert_close(found.full_tensor()[: len(expected)], expected, atol=2e-5, rtol=0, msg=name)

    return run


@scenario
def a_pipeline_trains_as_one_process_does():
    return train_in_stages(*llama(), "pp=2,dp=2", False, pipeline="pp", microbatches=4, recompute="block")


@scenario
def an_interleaved_pipeline_trains_tied_embeddings():
    return train_in_stages(
        *llama(tie_word_embeddings=True), "tp=2,pp=2", True, pipeline="pp", microbatches=2, interleave=2
    )


@scenario
def a_pipeline_trains_with_fewer_microbatches_than_ranks():
    return train_in_stages(*llama(), "pp=4", False, pipeline="pp", microbatches=2)


def train_by_schedule(recipe, **changes):
    model, _ = llama(**{"num_hidden_layers": 4} | changes)
    return train_in_stages(model, torch.randint(32, (2, 8, 8)), shardsat.Recipe(recipe), True, verified=True)


@scenario
def zero_bubble_trains():
    return train_by_schedule("pp=4,micro_batch=1,schedule=zero-bubble")


@scenario
def interleaved_zero_bubble_trains_with_recomputation():
    return train_by_schedule("pp=2,tp=2,sp,micro_batch=2,interleave=2,recompute=block,schedule=zero-bubble")


@scenario
def zb_v_trains_tied_embeddings_under_zero_3():
    return train_by_schedule("dp=2,pp=2,zero=3,micro_batch=1,schedule=zb-v", tie_word_embeddings=True)


@scenario
def dualpipe_v_trains():
    return train_by_schedule("dp=2,pp=2,zero=1,micro_batch=1,recompute=cheap,schedule=dualpipe-v")


@scenario
def causal_attention_trains_on_queries_that_devices_swap():
    model, _ = llama()
    return train_in_stages(model, torch.randint(32, (2, 2, 12)), shardsat.Recipe("cp=4,cp_by=keys"), False)


@scenario
def chosen_recomputation_and_a_padded_vocabulary_train():
    model, batches = llama(vocab_size=33)
    return train_in_stages(model, batches, MESH, False, recompute="auto", objective="memory", pad=True, gap=0.3)


def tiny(kind, **changes):
    torch.manual_seed(0)
    settings = TINY[kind] | changes | {"use_cache": False, "experts_implementation": "eager"}
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for each in model.parameters():  # Biases start at zero, and routers so near it that choices tie.
        each.data.normal_(std=0.3)
    return model, torch.randint(1, config.vocab_size, (2, 4, 8))


@scenario
def experts_train_by_all_to_all_in_a_pipeline():
    return train_in_stages(*tiny("qwen3_moe"), shardsat.Recipe("dp=2,ep=2,pp=2,micro_batch=1"), True, verified=True)


@scenario
def experts_with_biases_and_an_unusual_gate_train():
    return train_in_stages(*tiny("gpt_oss"), shardsat.Recipe("dp=4,ep=4"), False, verified=True)


@scenario
def latent_attention_and_shared_experts_train():
    return train_in_stages(*tiny("deepseek_v3"), shardsat.Recipe("dp=4,ep=2,zero=1"), True, verified=True)


@scenario
def gated_delta_attention_and_experts_train():
    return train_in_stages(*tiny("qwen3_next"), shardsat.Recipe("dp=4,ep=4"), False, verified=True)


@scenario
def a_mamba_2_hybrid_trains_split_by_batch_and_heads():
    return train_in_stages(
        *tiny("nemotron_h"), MESH, False, verified=True, pins={"linear_attention": "[dp, -, tp, -]"}, gap=0.3
    )


@scenario
def the_dtensor_export_gives_each_rank_its_block():
    graph, layouts = Graph(), costs.layouts((4, 8), MESH, True, ())
    pins = {graph.parameter(f"w{index}", (4, 8), "f32"): layout for index, layout in enumerate(layouts)}
    graph.output(*pins)
    plan, whole = plan_of(graph, MESH, pins=pins), np.arange(32.0).reshape(4, 8)

    def run(device_mesh):
        exported, device = {}, blocks.devices(MESH)[distributed.get_rank()]
        exec(shardsat.export(plan, "dtensor", "python"), exported)
        for name, entries in json.loads(shardsat.export(plan, "dtensor"))["parameters"].items():
            placements = exported["PARAMETERS"][name]
            assert placements == [exported[each.pop("type")](**each) for each in entries]
            local = distribute_tensor(torch.tensor(whole), exported["make_mesh"]("cpu"), placements).to_local()
            np.testing.assert_array_equal(local, whole[blocks.region((4, 8), pins[name], MESH, device)])

    return run
