"""Scenarios of the everyday training loop, each against plain PyTorch in one process."""

import copy
import itertools
import os
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional

import shardsat
from shardsat import InputError, Notice
from shardsat.torch import parallelize, shard_optimizer
from tests.support.plans import plan_of
from tests.torch.job import Recorder, from_module, llama, tiny
from tests.torch.ranks import MESH, Scenarios

scenario = Scenarios()
SPLIT = {"up.weight": "[tp, -]", "down.weight": "[-, tp]", "x": "[dp, -]"}
STAGED = {"mesh": "pp=2,dp=2", "pipeline": "pp", "microbatches": 2}


class Net(nn.Module):
    def __init__(self, dropout=0.0, classes=4):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, classes)
        self.dropout, self.temperature = nn.Dropout(dropout), 1.0
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x, y, count=None):
        logits = self.head(self.down(self.dropout(self.up(x + self.shift).tanh()))) / self.temperature
        return functional.cross_entropy(logits, y, reduction="sum" if count else "mean") / (count or 1)


def batch(seed=0, size=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 4, generator=generator).to(dtype), torch.randint(4, (size,), generator=generator)


def planned(model, mesh=MESH, size=8, **options):
    return plan_of(shardsat.from_torch(model, batch(0, size, model.up.weight.dtype)), mesh, train=True, **options)


def follower(model, plan, **options):
    device_mesh = init_device_mesh("cpu", plan.mesh.sizes, mesh_dim_names=plan.mesh.names)
    with warnings.catch_warnings(action="ignore", category=Notice):
        return parallelize(copy.deepcopy(model), plan, device_mesh, **options)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same_weights(ours, theirs, tolerance=1e-5):
    expected = theirs.state_dict()
    for name, found in ours.state_dict().items():
        torch.testing.assert_close(whole(found), whole(expected[name]), atol=tolerance, rtol=0, msg=name)


def train(model, optimizer, seeds):
    for seed in seeds:
        model(*batch(seed, dtype=next(model.parameters()).dtype)).backward()
        optimizer.step()
        optimizer.zero_grad()


def resuming(name, model, plan, later_plan, tolerance):
    def run(_):
        first, folder = follower(model, plan), f"{sys.argv[1]}/{name}"
        optimizer = shard_optimizer(first, torch.optim.AdamW, lr=0.003)
        train(first, optimizer, range(3))
        dcp.save(dict(zip("mo", get_state_dict(first, optimizer), strict=True)), checkpoint_id=folder)
        saved = copy.deepcopy((first.state_dict(), optimizer.state_dict()))
        train(first, optimizer, range(3, 9))
        for way in ("checkpoint", "in place", "weights first", "optimizer first"):
            again = follower(type(model)(classes=model.head.out_features).to(model.up.weight.dtype), later_plan)
            if way == "weights first":
                again.load_state_dict(saved[0])
            optimizer = shard_optimizer(again, torch.optim.AdamW, lr=0.003)
            if way == "checkpoint":
                dcp.load(state := dict(zip("mo", get_state_dict(again, optimizer), strict=True)), checkpoint_id=folder)
                set_state_dict(again, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
            else:
                optimizer.load_state_dict(copy.deepcopy(saved[1]))
            if way == "in place":
                dcp.load({"m": again.state_dict()}, checkpoint_id=folder)
            if way == "optimizer first":
                again.load_state_dict(saved[0])
            train(again, optimizer, range(3, 9))
            assert_same_weights(again, first, tolerance)

    return run


@scenario
def a_resumed_run_in_bf16_equals_an_unbroken_one():
    plan = planned(model := Net().bfloat16(), pins=SPLIT | {"up.weight:optimizer": "[tp*dp, -]"})
    return resuming("bf16", model, plan, plan, 0)


@scenario
def a_run_resumes_under_another_plan_with_other_padding():
    model = Net(classes=7)
    plans = planned(model, pins=SPLIT | {"down.weight:optimizer": "[dp, tp]"}), planned(model, "x=4", pad=True)
    return resuming("other", model, *plans, 1e-5)


@scenario
def weights_that_change_between_steps_are_kept():
    plan = planned(model := Net().bfloat16(), pins=SPLIT | {"up.weight:optimizer": "[dp, tp]"})

    def run(_):
        ours = follower(model, plan)
        optimizer = shard_optimizer(ours, torch.optim.SGD, lr=0.0)
        train(ours, optimizer, [0])
        ours.load_state_dict(other := {name: each * 0 + 0.5 for name, each in model.state_dict().items()})
        ours.head.bias.data.fill_(2)
        train(ours, optimizer, [1])
        assert whole(ours.up.weight).equal(other["up.weight"]) and (whole(ours.head.bias) == 2).all()

    return run


@scenario
def clipping_and_zero_grad_work_in_any_window():
    model = Net()
    pins = SPLIT | {"up.weight:grad": "[tp, -] sum(dp)", "up.weight:optimizer": "[tp*dp, -]"}
    plan = planned(model, size=16, microbatches=2, pins=pins)

    def run(_):
        for is_sharded in (True, False):
            ours, plain = follower(model, plan), copy.deepcopy(model)
            own = shard_optimizer(ours, torch.optim.SGD, lr=1) if is_sharded else torch.optim.SGD(ours.parameters(), 1)
            seeds = itertools.count()
            for given_up, passes, to_none in [(1, 2, True), (0, 1, True), (1, 3, False), (0, 2, False), (0, 2, True)]:
                norms, drawn = [], [next(seeds) for _ in range(given_up + passes)]
                for each, optimizer in ((ours, own), (plain, torch.optim.SGD(plain.parameters(), 1))):
                    for at, seed in enumerate(drawn):
                        if at == given_up:
                            optimizer.zero_grad(to_none)
                        each(*batch(seed)).backward()
                    norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1).item())
                    optimizer.step()
                assert norms[0] == pytest.approx(norms[1], rel=1e-5) and norms[1] > 0.1
                assert_same_weights(ours, plain)

    return run


@scenario
def other_calls_use_the_same_layouts():
    plan = planned(model := Net(0.5), pins=SPLIT)

    def run(_):
        (plain := copy.deepcopy(model)).shift += 1
        (different := copy.deepcopy(plain)).shift += distributed.get_rank()
        ours = follower(different, plan)
        state, losses = torch.get_rng_state(), [ours(*batch()).item(), ours(*batch()).item()]
        torch.set_rng_state(state)
        assert ours(*batch()).item() == losses[0] != losses[1]
        ours.eval(), plain.eval()
        with torch.inference_mode():
            torch.testing.assert_close(ours(*batch(1, 6)), plain(*batch(1, 6)))
        for size, more, temperature in ((3, {}, 1.0), (8, {"count": 32}, 1.0), (8, {"count": 32}, 0.5)):
            for each in (ours, plain):
                each.temperature = temperature
                each(*batch(2, size), **more).backward()
            torch.testing.assert_close(whole(ours.up.weight.grad), plain.up.weight.grad)
        assert ours.up.weight.grad.placements == (Replicate(), Shard(0))
        with pytest.warns(Notice, match="torch.compile leaves"):
            torch.testing.assert_close(torch.compile(ours, backend="eager")(*batch(), 32), plain(*batch(), 32))

    return run


@scenario
def each_rank_may_load_its_share_and_no_other_may_differ():
    model, layer = Net(), nn.Linear(4, 4)
    plan, layer_plan = planned(model, pins=SPLIT), plan_of(shardsat.from_torch(layer, batch()[:1]), MESH, train=True)

    def run(device_mesh):
        rank, (x, y), ours = distributed.get_rank(), batch(), follower(model, plan)
        with pytest.raises(InputError, match="ranks 0 and 3 gave different values for 'y'"):
            ours(x, y.flip(0) if rank == 3 else y)
        with pytest.raises(InputError, match="call the module in different ways"):
            ours(*batch(0, 8 - rank))
        with pytest.raises(InputError, match="ranks 0 and 1 gave different values for 'x'"):
            ours(DTensor.from_local(x[:4] + rank, device_mesh, [Shard(0), Replicate()]), y)
        half = DTensor.from_local(x.chunk(2)[rank // 2], device_mesh["dp"], [Shard(0)])
        torch.testing.assert_close(ours(half, y), model(x, y))
        torch.testing.assert_close(
            follower(model, plan, own_share=True)(x.chunk(4)[rank], y.chunk(4)[rank]), model(x, y)
        )
        ours = follower(layer, layer_plan, own_share=True)
        ours(x.chunk(4)[rank]).square().mean().backward(), layer(x).square().mean().backward()
        torch.testing.assert_close(whole(ours.weight.grad), layer.weight.grad)
        with pytest.raises(InputError, match="meta device"):
            follower(Net().to("meta"), plan)(x, y)

    return run


def assert_same_step(ours, plain, **inputs):
    found, expected = ours(**inputs).loss, plain(**inputs).loss
    found.backward(), expected.backward()
    torch.testing.assert_close(found, expected)
    for name, each in ours.named_parameters():
        gradient = plain.get_parameter(name).grad
        torch.testing.assert_close(whole(each.grad)[: len(gradient)], gradient, atol=2e-5, rtol=1e-4, msg=name)


@scenario
def masks_packing_and_the_balance_loss_are_followed():
    model, (ids, _) = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    model.model.layers = model.model.layers[:1]
    plan = plan_of(from_module(model, ids), MESH, train=True, pins={"input_ids": "[dp, -]"})
    with pytest.warns(Notice, match="Each microbatch will use its own"):
        shardsat.estimate(plan.graph, "dp=2,micro_batch=1", train=True)

    def run(_):
        ours, plain = follower(model, plan), copy.deepcopy(model)
        assert_same_step(ours, plain, input_ids=ids, labels=ids)
        mask = (torch.arange(6) < torch.tensor([6, 3, 5])[:, None]).long()
        assert_same_step(
            ours, plain, input_ids=ids[:3, :6], attention_mask=mask, labels=ids[:3, :6] * mask - 100 * (1 - mask)
        )
        assert_same_step(ours, plain, input_ids=ids, position_ids=torch.arange(4).repeat(4, 2), labels=ids)
        with pytest.raises(InputError, match="cannot generate"):
            ours.generate(ids)

    return run


@scenario
def attention_split_by_queries_stays_fused():
    model, (ids, *_) = llama()
    plan = shardsat.estimate(from_module(model, ids), "dp=2,cp=2,cp_by=keys", train=True)
    assert {op.results[0] for op in plan.ops if op.op in ("flash_attention", "attention_grad")} == {"[dp, cp, -, -]"}

    def run(_):
        assert_same_step(ours := follower(model, plan), copy.deepcopy(model), input_ids=ids, labels=ids)
        with Recorder() as recorder:
            ours(input_ids=ids, labels=ids).loss.backward()
        assert sum("flash_attention" in op for op in recorder.ops) == 2 and not recorder.has_attention_mask

    return run


@scenario
def a_pipeline_counts_labels_clips_and_takes_other_batches():
    model, (ids, *_) = llama(tie_word_embeddings=True, vocab_size=33)
    plan = plan_of(from_module(model, ids), train=True, pad=True, **STAGED)

    def run(_):
        ours, plain, labels = follower(model, plan), copy.deepcopy(model), ids.clone()
        labels[:2], labels[2, :3] = -100, -100
        assert_same_step(ours, plain, input_ids=ids, labels=labels)
        assert_same_step(ours, plain, input_ids=ids[:3, :5], labels=ids[:3, :5])
        for order in (2, torch.inf):
            norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01, order).item() for each in (ours, plain)]
            assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        ours.load_state_dict(llama(tie_word_embeddings=True, vocab_size=33)[0].state_dict())
        with mock.patch.object(distributed, "recv", wraps=distributed.recv) as receiving:
            ours.save_pretrained(folder := f"{sys.argv[1]}/stages")
        assert (receiving.call_count > 1) == (distributed.get_rank() == 0)  # A GPU need not hold a whole stage.
        assert_same_weights(transformers.LlamaForCausalLM.from_pretrained(folder), plain)

    return run


@scenario
def a_llama_trains_under_the_trainer_of_transformers():
    model, batches = llama()
    ids, labels = batches.flatten(0, 1)[:8], batches.flatten(0, 1)[:8].clone()
    labels[0, 2:], labels[5, :6] = -100, -100
    plan = plan_of(from_module(model, ids), MESH, train=True, microbatches=2)

    def run(_):
        rank = str(distributed.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        ours, plain = follower(model, plan, own_share=True), copy.deepcopy(model)
        settings = transformers.TrainingArguments(
            f"{sys.argv[1]}/trainer", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=1, report_to=[],
            gradient_accumulation_steps=2, max_steps=3, lr_scheduler_type="constant", max_grad_norm=0.1,
            save_only_model=True, per_device_eval_batch_size=1, disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)]
        optimizers = shard_optimizer(ours, torch.optim.SGD, lr=1.0), None
        trainer = transformers.Trainer(ours, settings, train_dataset=data, optimizers=optimizers)
        trainer.train()
        optimizer = torch.optim.SGD(plain.parameters(), lr=1.0)
        for _ in range(3):
            plain(input_ids=ids, labels=labels).loss.backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            optimizer.step(), optimizer.zero_grad()
        assert_same_weights(ours, plain)
        assert_same_weights(type(plain).from_pretrained(f"{sys.argv[1]}/trainer/checkpoint-3"), plain)
        torch.testing.assert_close(torch.tensor(trainer.predict(data).predictions), plain(ids).logits.detach())

    return run
