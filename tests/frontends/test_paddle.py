import json
import warnings

import numpy as np
import paddle
import pytest

import shardsat
from shardsat import InputError, Notice
from shardsat.runtime.evaluate import evaluate
from shardsat.step.training import training_program
from tests.support.paddle_models import SEQ, Gpt, tokens

nn, F, InputSpec = paddle.nn, paddle.nn.functional, paddle.static.InputSpec


def assert_matches(layer, inputs, graph=None, names=None, tolerance=2e-5):
    """The sum of the output, and its gradient by each parameter."""
    graph = graph or shardsat.from_paddle(layer, inputs, strict=True)
    weights = {(names or {}).get(name, name): each for name, each in layer.state_dict().items()}
    given = dict(zip(graph.inputs, inputs, strict=True)) | {name: weights[name].numpy() for name in graph.parameters}
    values = evaluate(training_program(graph, "sgd"), given)
    (output := layer(*map(paddle.to_tensor, inputs))).sum().backward()
    np.testing.assert_allclose(values[graph.outputs[0]], output.numpy(), atol=tolerance, rtol=tolerance)
    trained = {name: each for name, each in weights.items() if each.grad is not None}
    assert trained
    for name, weight in trained.items():
        np.testing.assert_allclose(values[f"{name}:grad"], weight.grad, atol=tolerance, rtol=tolerance, err_msg=name)
    return graph


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def test_a_gpt_matches_paddle_under_its_own_names():
    model = Gpt()
    graph = assert_matches(model, tokens(4))
    assert (graph.inputs, set(graph.parameters)) == (["ids", "labels"], set(dict(model.named_parameters())))


def test_the_transformer_encoder_matches_paddle():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, normalize_before=True), 2)
    assert_matches(encoder, [normal(3, 5, 8), np.triu(np.full((5, 5), -1e4, "f4"), 1)])
    with paddle.LazyGuard():
        dropping = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.25)
    graph = shardsat.from_paddle(dropping, [InputSpec([3, 5, 8])], strict=True)
    assert [node.attrs["keep"] for node in graph.nodes if node.op == "random_mask"] == [0.75] * 4


class Applying(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = self.create_parameter([2, 4, 6]), function

    def forward(self, x):
        return self.function(x * self.weight)


def elementwise(x):
    signed = [
        F.silu,
        F.relu,
        F.relu6,
        F.elu,
        F.leaky_relu,
        F.sigmoid,
        paddle.tanh,
        paddle.erf,
        paddle.square,
        paddle.abs,
    ]
    positive = [paddle.log, paddle.sqrt, paddle.rsqrt, paddle.reciprocal, paddle.log1p]
    mixed = x**2 + (2 - x) / 3 + x.clip(-0.2, 0.3) + paddle.maximum(x, x.sin()) + F.gelu(x, True) + x.detach() * x
    chosen = paddle.where(x > 0, x, x.cos()) + x.masked_fill(x < 0.1, 2.0) + x.exp() * paddle.to_tensor([1.0] * 6)
    return sum([each(x) for each in signed]) + sum([each(x * x + 1) for each in positive]) + mixed + chosen


def moving(x):
    first, second = x.chunk(2, -1)
    joined = paddle.concat([-second, first], -1) + x.flip([1]) + x[:, 1:2] + x[:, :, ::2].tile([1, 1, 2]) + x[0]
    stacked = paddle.stack(x.unbind(1), 2).transpose([0, 2, 1]) + x.unsqueeze(1).squeeze(1) + x.tril() + x.triu(1)
    return joined * stacked + x.split([1, 5], -1)[0].expand([2, 4, 6]) + F.swiglu(x, x)


def reducing(x):
    along = F.softmax(x, 1) * F.log_softmax(x) + x.cumsum(1) + x.mean(-1, keepdim=True) + x.max(0) + x.sum()
    products = paddle.einsum("bij,bkj->bik", x, x) + paddle.bmm(x, x.transpose([0, 2, 1])) + x.topk(4)[0]
    picked = x.take_along_axis(x.argmax(-1, keepdim=True), -1) + x.gather(paddle.to_tensor([1, 0]), 0)
    return (along + picked).sum(-1) * products.sum(-1)


@pytest.mark.parametrize("function", [elementwise, moving, reducing])
def test_ops_match_paddle(function):
    assert_matches(Applying(function), [normal(2, 4, 6)], tolerance=1e-4)


def test_a_convolutional_network_matches_paddle():
    pools = nn.MaxPool2D(2), nn.AvgPool2D(3, 1, 1), nn.AdaptiveAvgPool2D(2), nn.AdaptiveAvgPool2D(1)
    network = nn.Sequential(nn.Conv2D(2, 4, 3, padding=1), nn.BatchNorm2D(4), *pools, nn.Flatten(), nn.Linear(4, 3))
    assert_matches(network, [normal(3, 2, 8, 8)], tolerance=1e-4)


def test_an_op_or_a_form_that_has_no_lowering_gets_a_note():
    with pytest.warns(Notice, match=r"no sharding rule for lgamma \(1 op\), cumsum"):
        function = Applying(lambda x: paddle._C_ops.cumsum(x.lgamma(), 1, False, True, False))
        shardsat.from_paddle(function, [normal(2, 4, 6)])


def test_a_saved_program_needs_no_weights_and_takes_its_open_sizes(cli, tmp_path):
    model, path = Gpt(), tmp_path / "gpt.json"
    with warnings.catch_warnings(action="ignore"):
        specs = [InputSpec([None, None], "int64", name) for name in ("ids", "labels")]
        paddle.jit.save(model, str(tmp_path / "gpt"), specs)
    (tmp_path / "gpt.pdiparams").unlink()
    with pytest.warns(Notice, match="names that Paddle made up"):
        graph = shardsat.load_model(path, batch=4, seq=SEQ, strict=True)
    assert_matches(model, tokens(4), graph, {name: each.name for name, each in model.named_parameters()})
    with pytest.raises(InputError, match=r"dim 1 of the input 'ids' is open.*--seq"):
        shardsat.load_model(path, batch=4)
    data = json.loads(path.read_text())
    del data["program"]["regions"][0]["blocks"][0]["ops"][3]
    path.write_text(json.dumps(data))
    status, _, err = cli("plan", path, "--mesh", "2", "--batch", "4", "--seq", SEQ)
    assert (status, "Save it again" in err) == (2, True)


def test_compare_says_what_the_greedy_merge_costs_a_paddle_model(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "from tests.support.paddle_models import Gpt, tokens\ndef make(batch):\n    return Gpt(), tokens(batch)\n"
    )
    status, out, _ = cli("compare", f"{tmp_path}/own.py:make", "--train", "--mesh", "2", "--batch", "6", "--strict")
    assert (status, "the plan's inputs and weights" in out) == (0, True)
