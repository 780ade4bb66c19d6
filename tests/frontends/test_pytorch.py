"""Torch modules, `.pt2` files and Python files, against eager torch."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardsat
from shardsat import InputError, Notice
from shardsat.runtime.evaluate import evaluate
from shardsat.step.training import training_program
from tests.support.plans import plan_of

pytestmark = pytest.mark.filterwarnings("error::shardsat.Notice")


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids):
        return self.function(x, ids)


def assert_imports(module, *inputs, graph=None):
    """Each output's value, and the gradients of the first."""
    graph = graph or shardsat.from_torch(module, inputs)
    named = (
        dict(zip(graph.inputs, inputs, strict=False)) | dict(module.named_buffers()) | dict(module.named_parameters())
    )
    given = {name: named[name].detach().numpy().copy() for name in graph.inputs + graph.parameters}
    results = torch.utils._pytree.tree_leaves(module(*inputs))
    program = training_program(graph, "sgd")
    seed = torch.rand(results[0].shape, dtype=torch.float64) if program.seed else torch.tensor(1.0)
    values = evaluate(program, given | ({program.seed: seed.numpy()} if program.seed else {}))
    results[0].backward(seed)
    for index, (name, result) in enumerate(zip(torch.utils._pytree.tree_leaves(graph.returns), results, strict=True)):
        np.testing.assert_allclose(values[name], result.detach().numpy(), atol=1e-6, err_msg=f"result {index}")
    for name in graph.requires_grad:
        np.testing.assert_allclose(
            values.get(f"{name}:grad", 0), 0 if named[name].grad is None else named[name].grad, atol=1e-6
        )
    for name, value in graph.writes.items():
        np.testing.assert_allclose(values[value], module.get_buffer(name), atol=1e-6)
    return graph


def in_place(x, ids):
    y = x * 2
    row, turned = y[1], y.transpose(1, 2)
    y[:, 1:3] += 1
    y[0, :, ::2] = x[1, :, :3].sin()
    turned.mul_(x.mT)
    y.view(-1)[3:7].zero_()
    y.narrow(2, 3, 3).neg_()
    y[y > 1] = 0.5
    copy = y.transpose(0, 1).reshape(-1)
    copy.add_(5)
    y.masked_fill_(x > 1, -1)
    return [y, (x + 1).unsqueeze_(0), row, turned, copy]


def without_gradient(x, ids):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return [x / scale, x.detach() * x]


def scattering(x, ids):
    base, places = x * 1, torch.tensor([3, 0])
    return [
        *(base.index_put((places % 2, places), x[0, :2], adds) for adds in (False, True)),
        base.index_add(1, ids[0], x[:, :3]),
        base.index_copy(1, places, x[:, :2]),
        base.index_fill(1, places, 2),
        base.scatter(1, x.argsort(1)[:, :2], x[:, :2]),
        base.scatter(2, x.argmax(2, keepdim=True), 1.0),
        base.scatter_add(1, ids[..., None], x[:, :3, :1]),
        base.select_scatter(x[0], 0, 1),
    ]


FUNCTIONS = {
    "in place": in_place,
    "without gradient": without_gradient,
    "scattering": scattering,
    "activations": lambda x, ids: [
        *(f(x) for f in (F.gelu, F.elu, F.selu, F.leaky_relu, F.mish, F.softplus, F.hardswish, F.relu6, F.logsigmoid)),
        *(f(x) for f in (F.glu, F.softsign, F.hardtanh, F.normalize, torch.erfc, torch.sinh, torch.tan, torch.exp2)),
    ],
    "arithmetic": lambda x, ids: [
        *(1 - x / 3, x.sub(x[0], alpha=2), 2**x, x.abs() ** x, x**3, x.square(), x.reciprocal(), x.clamp(-0.5, 0.5)),
        *(x % 0.7, x.fmod(0.7), x.lerp(x.flip(0), 0.3), x.addcmul(x, x, value=2), torch.where(x > 0, x, 0.5)),
        *(
            ids // 2,
            (ids - 3).div(2, rounding_mode="trunc"),
            ids / 2,
            (ids > 1) & ~(ids == 3),
            x.abs().log2(),
            x.round(),
        ),
        x * torch.tensor([1.0, 2, 3, 4, 5, 6]),
    ],
    "reductions": lambda x, ids: [
        *(x.sum((0, 2)), x.mean(), x.var(1), x.std(unbiased=False), x.logsumexp(-1), x.norm(dim=1), x.cumsum(1)),
        *(*x.max(1), *x.min(-1, True), x.max(), *x.topk(2), *x.sort(1), x.argmin(), (x > 0).all(1), (x > 0).any()),
        *(x.softmax(1), x.log_softmax(-1), F.cosine_similarity(x, x.flip(2))),
    ],
    "shapes": lambda x, ids: [
        *(
            x.permute(2, 0, 1),
            x[..., ::2],
            x[-1, 1:],
            x.roll((3, -1), (1, 2)),
            x.repeat(1, 2, 1),
            x.repeat_interleave(2, 1),
        ),
        *(
            *x.unbind(1),
            *x.split([2, 0, 4], 2)[::2],
            torch.cat([x, x[:, :0], x], 1),
            torch.stack([x, x], -1),
            x.movedim(0, -1),
        ),
        *(x.triu(1), x.tril(), x.unfold(2, 3, 2), x[:, None].expand(2, 3, 4, 6), x.diff(), x.narrow(2, 1, 2)),
        *(F.pad(x, (1, -2, 0, 1), value=3), *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular"))),
    ],
    "lookups": lambda x, ids: [
        *(x[:, ids], x[:, -ids - 1, ids], x[ids % 2, :, ids], x.gather(1, ids[..., None]), x.index_select(2, ids[0])),
        *(F.embedding(ids, x[0], padding_idx=1), F.one_hot(ids, 5), x.take_along_dim(ids[:, None], 2)),
    ],
    "products": lambda x, ids: [
        *(x @ x.mT, x.reshape(8, 6).mm(x[0].T), torch.einsum("abc,adc->bd", x, x), x[0, 0].outer(x[1, 1]), x @ x[0, 0]),
        *(torch.baddbmm(x[..., :4], x, x.mT, beta=2, alpha=3), torch.addmm(x[0, 0, :4], x[0], x[1].T, alpha=2)),
        F.scaled_dot_product_attention(x, x, x, x[0, :, :4]),
    ],
    "norms": lambda x, ids: [
        *(F.layer_norm(x, [4, 6], x[0], x[1]), F.rms_norm(x, [6]), F.group_norm(x, 2, x[0, :, 0], x[1, :, 0])),
        *(F.instance_norm(x), F.batch_norm(x, None, None, training=True)),
    ],
    "windows": lambda x, ids: [
        *(
            F.conv1d(x, x[:, :2, :3], x[0, 0, :2], 2, 1, groups=2),
            F.conv2d(x[None], x[None, :, :2, :2], padding="same"),
        ),
        *(F.conv_transpose2d(x[None], x[:, None, :3, :3], stride=2, padding=1, output_padding=1), F.max_pool1d(x, 2)),
        *(F.max_pool2d(x[None], 3, 2, ceil_mode=True), F.avg_pool2d(x[None], 3, 2, 1, count_include_pad=False)),
        *(
            F.adaptive_avg_pool2d(x[None], 1),
            F.adaptive_avg_pool2d(x[None], (2, 3)),
            F.pixel_shuffle(x[None].mT.transpose(1, 3), 2),
        ),
        *(F.interpolate(x[None], scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
    ],
    "losses": lambda x, ids: [
        *(F.cross_entropy(x[..., :3], ids), F.cross_entropy(x[0, :3], ids[0], label_smoothing=0.1, ignore_index=1)),
        *(
            F.cross_entropy(x[0], x[1].softmax(1)),
            F.nll_loss(x[0, :3], ids[0], x[1, 0].detach().abs()),
            F.mse_loss(x[0], x[1]),
        ),
        *(
            F.binary_cross_entropy_with_logits(x[0], x[1].sigmoid()),
            F.smooth_l1_loss(x[0], x[1]),
            F.l1_loss(x[0], x[1]),
        ),
    ],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_keep_their_values_and_gradients(kind):
    def with_total(x, ids):
        results = FUNCTIONS[kind](x, ids)
        return sum((each * (each.detach() + 1).cos()).sum() for each in results if each.requires_grad), results

    torch.manual_seed(0)
    x = torch.randn(2, 4, 6, dtype=torch.float64, requires_grad=True)
    assert_imports(Applying(with_total), x, torch.tensor([[1, 0, 3], [2, 2, 1]]))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen = (nn.Linear(6, 6) for _ in range(3))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("shift", torch.arange(6.0))
        self.plain = torch.linspace(1, 2, 6)

    def forward(self, x):
        return {"y": self.second(self.norm(self.frozen(self.first(x) + self.shift))) * self.plain}


@pytest.mark.parametrize(
    "make",
    [
        Stateful,
        lambda: Stateful().eval(),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True),
        lambda: nn.LSTM(6, 4, batch_first=True),
    ],
)
def test_modules_keep_their_values_gradients_and_running_statistics(make):
    torch.manual_seed(0)
    assert_imports(make().double(), torch.randn(2, 4, 6, dtype=torch.float64))


def assert_is_stateful(graph):
    assert [name for name in graph.parameters if name.endswith("weight")] == [
        "first.weight",
        "frozen.weight",
        "norm.weight",
    ]
    assert "frozen.weight" not in graph.requires_grad
    assert (graph.inputs[0], "plain" in graph.inputs, graph.returns) == ("x", False, {"y": "y"})
    assert set(graph.writes) == {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}
    assert shardsat.Graph.from_json(json.loads(json.dumps(graph.to_json()))).to_json() == graph.to_json()


def test_a_pt2_file_keeps_ties_and_says_that_it_is_trusted(tmp_path):
    module, x = Stateful().double(), torch.randn(2, 4, 6, dtype=torch.float64)
    dynamic = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=dynamic), tmp_path / "model.pt2")
    with pytest.warns(Notice, match="can run code"):
        graph = shardsat.load_model(tmp_path / "model.pt2")
    assert_is_stateful(assert_imports(module, x, graph=graph))


def test_a_pt2_files_pickles_are_never_loaded(tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.export.save(torch.export.export(nn.Linear(4, 4), (torch.ones(2, 4),)), tmp_path / "clean.pt2")
    with zipfile.ZipFile(tmp_path / "clean.pt2") as clean, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as odd:
        for name in clean.namelist():
            odd.writestr(name, pickle.dumps(Marks()) if name.endswith(".pt") else clean.read(name))
    with pytest.warns(Notice):
        assert shardsat.load_model(tmp_path / "odd.pt2").parameters == ["weight", "bias"]
    assert not (tmp_path / "ran").exists()


def test_a_python_file_needs_no_weights(tmp_path, capsys):
    (tmp_path / "model.py").write_text(
        "import torch\nfrom tests.frontends.test_pytorch import Stateful\n"
        "def small(batch=2):\n    print('chatter')\n    return Stateful(), (torch.ones(batch, 4, 6),)\n"
        "def huge(n=2**14):\n"
        "    return torch.nn.Sequential(*[torch.nn.Linear(n, n) for _ in range(200)]), torch.ones(1, n)\n"
        "def broken():\n    return 1 / 0\n"
    )
    graph = shardsat.load_model(f"{tmp_path}/model.py:small", batch=8)
    assert_is_stateful(graph)
    assert (graph.types["x"].shape, capsys.readouterr().out) == ((8, 4, 6), "")
    assert len(shardsat.load_model(f"{tmp_path}/model.py:huge").parameters) == 400
    for name, message in {
        ":broken": "line 9 .ZeroDivisionError",
        ":smal": "Did you mean 'small'",
        "": "name the function",
    }.items():
        with pytest.raises(InputError, match=message):
            shardsat.load_model(f"{tmp_path}/model.py{name}")


@pytest.mark.parametrize(
    "function", [lambda x, _: x[x > 0], lambda x, _: x.nonzero(), lambda x, _: x if x.sum() > 0 else -x]
)
def test_a_data_dependent_model_is_refused_with_a_remedy(function, capsys):
    with pytest.raises(InputError, match=r"(data|values)"):
        shardsat.from_torch(Applying(function), (torch.ones(4), None))
    assert capsys.readouterr().err == ""


@torch.library.custom_op("tests::peak", mutates_args=())
def peak(x: torch.Tensor) -> torch.Tensor:
    return x.amax(-1)


peak.register_fake(lambda x: x.new_empty(x.shape[:-1]))


def test_an_unknown_op_runs_replicated_until_it_has_a_rule():
    module = Applying(lambda x, _: peak(x) + peak(x.sin()) + x.logcumsumexp(1).sum(1))
    inputs = (torch.ones(8, 4, requires_grad=True), None)
    with pytest.warns(Notice, match=r"no sharding rule for tests.peak \(2 ops\), aten.logcumsumexp \(1 op\)") as caught:
        graph = shardsat.from_torch(module, inputs)
    plan = plan_of(graph, "a=2", train=True)
    assert len(caught) == 1
    assert {op.operands[-1] for op in plan.ops if op.op.startswith("custom")} == {"[-, -]"}
    assert any("no kernel" in line for line in shardsat.verify(plan).not_checked)
    with pytest.raises(InputError, match="no sharding rule"):
        shardsat.from_torch(module, inputs, strict=True)
    rules = {"tests::peak": "b d -> b; reduce max", "logcumsumexp": "b d -> b d; whole d"}
    plan = plan_of(shardsat.from_torch(module, inputs, rules=rules, strict=True), "a=2", train=True)
    assert {op.operands[-1] for op in plan.ops if op.op.startswith("custom")} == {"[a, -]"}
    with pytest.raises(InputError, match=r"rule for 'peek'.*tests.peak"):
        shardsat.from_torch(module, inputs, rules={"peek": "b d -> b"})


def test_a_pt2_file_of_a_meta_module_keeps_equal_weights_apart_and_tied_ones_together(tmp_path):
    with torch.device("meta"):
        torch.export.save(torch.export.export(Stateful(), (torch.ones(2, 4, 6),)), tmp_path / "model.pt2")
    with pytest.warns(Notice):
        graph = shardsat.load_model(tmp_path / "model.pt2")
    read = [node.inputs[1] for node in graph.nodes if node.op == "matmul"]
    assert read == ["first.weight", "frozen.weight", "first.weight"]
    assert [name for name in graph.parameters if "bias" in name] == [
        "first.bias",
        "second.bias",
        "frozen.bias",
        "norm.bias",
    ]


def sample(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()


def own_gradient(backward):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x, limit):
            context.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(context, grad):
            return backward(grad, *context.saved_tensors), None

    return Applying(lambda x, _: Own.apply(x.sin() * 3, 1.0))


@pytest.mark.parametrize(
    "backward", [lambda grad, x: grad, lambda grad, x: -grad / 2, lambda grad, x: grad * (x.abs() < 1)]
)
def test_a_backward_pass_that_scales_is_carried_over(backward):
    assert_imports(own_gradient(backward), sample(3, 4), torch.tensor([1]))


class Hooked(nn.Module):
    def __init__(self, register):
        super().__init__()
        self.inner = nn.Tanh()
        getattr(self.inner, register)(lambda *_: None)

    def forward(self, x, _):
        return self.inner(x)


class Remembering(nn.Module):
    def forward(self, x, _):
        self.last = x.sum()
        return x * 2


@pytest.mark.parametrize(
    ("module", "note"),
    [
        (own_gradient(lambda grad, x: grad.clamp(-1, 1)), "Own has a backward pass of its own"),
        (Remembering(), "leaves a value on 'last'"),
        (Applying(lambda x, _: x * np.random.rand()), "draws numbers from Python or NumPy"),
        (Applying(lambda x, _: ((y := x * 2).register_hook(torch.neg), y)[1]), "hook on a tensor's gradient"),
        (Hooked("register_forward_hook"), "forward hooks, such as that of 'inner'"),
        (Hooked("register_full_backward_hook"), "backward hooks, such as that of 'inner'"),
    ],
)
def test_what_tracing_loses_gets_a_note(module, note):
    with pytest.warns(Notice, match=note):
        shardsat.from_torch(module, (sample(3, 4), torch.tensor([1])))


def rotated(x, _):
    angles = torch.arange(3.0, dtype=torch.float64)[:, None] * torch.tensor([1.0, 0.1], dtype=torch.float64)
    return torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2)) * torch.polar(torch.ones_like(angles), angles))


@pytest.mark.parametrize(
    "function",
    [
        rotated,
        lambda x, ids: F.embedding_bag(ids.view(2, 3), x, mode="max"),
        lambda x, ids: F.embedding_bag(ids.view(2, 3), x, mode="mean", padding_idx=1),
        lambda x, ids: F.embedding_bag(
            ids, x, torch.tensor([0, 1, 1, 4]), mode="sum", per_sample_weights=x.flatten()[:6]
        ),
        lambda x, ids: x.masked_scatter((ids[:3, None] != 1).expand_as(x), x[1:].cos()),
        lambda x, ids: x.masked_scatter(x > 0, x.cos()),
        lambda x, ids: F.normalize(x * (ids[:3, None] == 1)) + (x * 0).std() + torch.dist(x, x),
    ],
)
def test_bags_scatters_rotations_and_norms_at_zero(function):
    assert_imports(Applying(function), sample(3, 4), torch.tensor([2, 1, 0, 0, 2, 1]))


SATURATED = torch.tensor([[0.0, 1.0, 0.25], [1.0, 0.0, 0.0]], dtype=torch.float64)
HIDDEN = torch.tensor([[-torch.inf, -torch.inf], [0.0, -torch.inf]], dtype=torch.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: F.binary_cross_entropy(x, SATURATED.round()),
        lambda x, ids: F.binary_cross_entropy(x, SATURATED.flip(0), SATURATED[0] + 1, reduction="sum") / 1e12,
        lambda x, ids: F.binary_cross_entropy(x / 2 + 0.25, x.flip(0), reduction="none"),
        lambda x, ids: torch.ops.aten._safe_softmax(x[:, :2] + HIDDEN, 1),
        lambda x, ids: F.scaled_dot_product_attention(x, x, x, HIDDEN),
        lambda x, ids: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
        lambda x, ids: F.lp_pool1d(x[None, :, 1:], 2, 2),
        lambda x, ids: (x - 0.5).clamp(min=0).sqrt(),
    ],
)
def test_gradients_are_finite_at_saturated_values_where_torchs_are(function):
    assert_imports(Applying(function), x := SATURATED.clone().requires_grad_(), torch.tensor([0]))
    assert x.grad.isfinite().all()


def test_tracing_leaves_no_value_of_its_own_on_the_module():
    class Keeping(torch.nn.Linear):
        extra = 0.0

        def forward(self, x):
            self.extra = (y := super().forward(x)).sum()
            self.history.append(y)
            return y

    module = Keeping(4, 4)
    module.history = []
    with pytest.warns(Notice, match="leaves a value"):
        shardsat.from_torch(module, [torch.ones(2, 4)])
    assert (module.extra, module.history) == (0.0, [])
