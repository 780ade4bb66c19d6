"""Scenarios about what the back end holds, and about the calls that NCCL would not forgive."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardsat
from shardsat import InputError
from shardsat.torch import cluster, collectives, shard_optimizer, slabs
from tests.support.plans import plan_of
from tests.torch.everyday import SPLIT, Net, assert_same_weights, batch, follower, planned, whole
from tests.torch.ranks import MESH, Scenarios

scenario = Scenarios()


def assert_same_gradients(ours, theirs):
    for name, each in ours.named_parameters():
        if (expected := theirs.get_parameter(name).grad) is not None:
            torch.testing.assert_close(whole(each.grad), whole(expected), msg=name)


@scenario
def a_checkpoint_around_the_module_replays_its_masks():
    model, (x, y) = Net(0.5), batch()
    plan = plan_of(shardsat.from_torch(model, (x.requires_grad_(), y)), MESH, train=True, pins=SPLIT)

    def run(_):
        found = {}
        for reentrant in (None, False, True):
            ours = found[reentrant] = follower(model, plan)
            torch.manual_seed(1)
            for _ in range(2):
                (ours(x, y) if reentrant is None else checkpoint(ours, x, y, use_reentrant=reentrant)).backward()
            assert_same_gradients(ours, found[None])

    return run


@scenario
def a_graph_from_elsewhere_is_only_for_a_module_with_no_forward():
    graph, layer, x = shardsat.Graph(), nn.Linear(4, 4, bias=False), batch()[0]
    graph.output(graph.op("matmul", graph.input("x", [8, 4], "f32"), graph.parameter("weight", [4, 4], "f32")))
    plan = plan_of(graph, MESH, train=True)

    def run(_):
        with pytest.raises(InputError, match=r"something else than Linear's forward.*from_torch"):
            follower(layer, plan)
        (holder := nn.Module()).weight = layer.weight
        torch.testing.assert_close(follower(holder, plan)(x), x @ layer.weight)

    return run


@scenario
def an_optimizer_takes_weights_in_pieces_and_calls_its_hooks_once():
    plan = planned(model := Net(), pins=SPLIT | {"up.weight:optimizer": "[tp*dp, -]"})

    def run(_):
        for kind in (functools.partial(torch.optim.AdamW, fused=True), torch.optim.NAdam, torch.optim.Adagrad):
            with mock.patch.object(cluster, "BUCKET_BYTES", 12):
                ours, plain, calls = follower(model, plan), copy.deepcopy(model), []
            own, theirs = shard_optimizer(ours, kind, lr=0.01), kind(plain.parameters(), lr=0.01)
            own.register_step_post_hook(lambda *_, calls=calls: calls.append(None))
            for seed, (each, optimizer) in itertools.product(range(3), ((ours, own), (plain, theirs))):
                each(*batch(seed)).backward()
                optimizer.step(), optimizer.zero_grad()
            assert_same_weights(ours, plain)
            assert len(calls) == 3 and own.state[ours.head.weight]["step"] == 3

    return run


@scenario
def gradients_add_up_in_place_unless_hooks_must_see_them():
    plan = planned(model := Net(), size=32, microbatches=4, pins=SPLIT)

    def run(_):
        ours, plain, terms, places = follower(model, plan), copy.deepcopy(model), [], set()
        ours.down.weight.register_hook(terms.append)
        for seed in range(3):
            ours(*batch(seed)).backward(), plain(*batch(seed)).backward()
            places.add(ours.up.weight.grad.to_local().data_ptr())
        assert_same_gradients(ours, plain)
        assert len(places) == 1 and len(terms) == 3
        torch.testing.assert_close(sum(map(whole, terms)), plain.down.weight.grad)

    return run


@scenario
def only_one_group_has_collectives_under_way():
    plan = planned(model := Net(), pins={"x": "[dp, -]", "up.weight": "[tp, dp]", "down.weight": "[dp, tp]"})

    def run(_):
        with mock.patch.object(cluster, "BUCKET_BYTES", 12):
            ours, waiting, groups = follower(model, plan), {}, set()

        def watched(collective):
            def start(*args, group, async_op):
                assert set(waiting.values()) <= {group}
                work, stand_in = collective(*args, group=group, async_op=async_op), mock.Mock()
                stand_in.wait = lambda: (waiting.pop(stand_in), work.wait())
                waiting[stand_in] = group
                groups.add(group)
                return stand_in

            return start

        names = ("all_gather_single", "reduce_scatter_single", "all_reduce", "all_to_all_single")
        watching = mock.Mock(ReduceOp=distributed.ReduceOp, **{k: watched(getattr(distributed, k)) for k in names})
        with mock.patch.object(collectives, "distributed", watching):
            ours(*batch()).backward()
        assert len(groups) > 1 and not waiting

    return run


class Shared(nn.Module):
    """Four layers, of which the third reads the weights of the first two as well. The last has nothing to train."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.layers[3].requires_grad_(False)
        self.extra = nn.ParameterList(torch.randn(4) for _ in range(2))
        self.frozen = nn.ParameterList(nn.Parameter(torch.randn(4), requires_grad=False) for _ in range(2))

    def forward(self, x, y):
        (first, second), (third, fourth) = self.extra, self.frozen
        for layer, (scale, shift) in zip(
            self.layers, [(first, third), (second, third), (first, second), (third, fourth)], strict=True
        ):
            x = (layer(x) * scale + shift).tanh()
        return functional.cross_entropy(x, y)


@scenario
def stages_share_weights_unevenly_and_one_has_no_gradients():
    torch.manual_seed(0)
    model = Shared()
    plan = plan_of(shardsat.from_torch(model, batch()), "pp=4", train=True, pipeline="pp", microbatches=4)

    def run(_):
        with mock.patch.object(distributed, "new_group", wraps=distributed.new_group) as new_group:
            ours, plain = follower(model, plan), copy.deepcopy(model)
        made = [(each.args[0], each.kwargs["use_local_synchronization"]) for each in new_group.call_args_list]
        assert sorted(made) == [([0, 2], False), ([1, 2], False)]
        for each in (ours, plain):
            each(*batch()).backward()
        assert any(each.grad is not None for each in ours.parameters()) == (distributed.get_rank() < 3)
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01).item() for each in (ours, plain)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-5)
        assert_same_gradients(ours, plain)

    return run


class Attending(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.project, self.bias, self.dropout = nn.Linear(4, 28), nn.Parameter(torch.randn(14, 14)), dropout

    def forward(self, x):
        query, key, value = self.project(x).split([16, 8, 4], -1)
        heads = (each.unflatten(-1, (count, -1)).transpose(1, 2) for each, count in ((query, 4), (key, 2), (value, 2)))
        return functional.scaled_dot_product_attention(*heads, self.bias, self.dropout, enable_gqa=True).square().sum()


@scenario
def attention_with_no_fused_kernel_runs_in_slabs_and_grouped_keys_are_repeated():
    torch.manual_seed(0)
    models, x = [Attending(0.0), Attending(0.5)], torch.randn(4, 14, 4)
    plans = [plan_of(shardsat.from_torch(each, [x]), MESH, train=True, pins={"x": "[dp, -, -]"}) for each in models]

    def run(_):
        ours, plain = follower(models[0], plans[0]), copy.deepcopy(models[0])
        ours(x), plain(x).backward()
        attend = functional.scaled_dot_product_attention
        with mock.patch.object(functional, "scaled_dot_product_attention", wraps=attend) as public:
            ours(x).backward()
        assert_same_gradients(ours, plain)
        assert public.called and all(each.args[0].shape[1] == each.args[1].shape[1] for each in public.call_args_list)
        whole_scores, in_slabs = (follower(models[1], plans[1]) for _ in range(2))
        for each, elements in ((whole_scores, 2**20), (in_slabs, 1)):
            with mock.patch.object(slabs, "CPU_ELEMENTS", elements):
                torch.manual_seed(0)
                each(x).backward()
        assert_same_gradients(in_slabs, whole_scores)

    return run
