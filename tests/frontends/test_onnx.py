"""ONNX files, against ONNX's reference evaluator and torch."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import parser
from onnx.reference import ReferenceEvaluator

import shardsat
from shardsat import InputError, Notice
from shardsat.runtime.evaluate import evaluate
from shardsat.step.program import forward_program
from tests.support.plans import plan_of
from tests.support.tiny_models import TINY

pytestmark = pytest.mark.filterwarnings("error::shardsat.Notice")


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids).logits


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Exporting")
@pytest.mark.parametrize("opset", [14, 18])
def test_a_transformer_with_symbolic_dims_and_absent_weights(opset, tmp_path):
    torch.manual_seed(0)
    module = Logits(transformers.BertForMaskedLM(transformers.BertConfig(**TINY["bert"]))).eval()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    path, symbols = tmp_path / "model.onnx", {"ids": {0: "n", 1: "tokens"}}
    names = {"input_names": ["ids"], "output_names": ["logits"]}
    torch.onnx.export(
        module, (torch.ones(2, 3).long(),), path, dynamo=False, opset_version=opset, dynamic_axes=symbols, **names
    )
    model = onnx.load(path)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    (tmp_path / "weights.bin").unlink()

    with pytest.raises(InputError, match="--dim 'tokens=SIZE'"):
        shardsat.load_model(path, batch=4)
    graph = shardsat.load_model(path, batch=4, dims={"tokens": 6})
    assert graph.to_json() == shardsat.load_model(path, batch=4, seq=6).to_json()
    ids = torch.randint(20, (4, 6))
    given = {"ids": ids.numpy()} | {name: weights[name] for name in graph.parameters}
    plan = plan_of(graph, "dp=2,tp=2", gap=0, time_limit=None, pins={"ids": "[dp, -]"})
    assert plan.status == "optimal"
    for found in (evaluate(forward_program(graph), given), shardsat.run(plan, given).outputs):
        np.testing.assert_allclose(found["logits"], module(ids).detach(), atol=1e-5)


def saved(folder, body, opset=23, extra=""):
    """Each line of `body` makes one output from `x`, `ids` and any integer lists, which are written in braces."""
    lines, constants = [], []
    for index, line in enumerate(body):
        while "{" in line:
            before, _, rest = line.partition("{")
            numbers, _, after = rest.partition("}")
            shape = "" if numbers.endswith("!") else f"[{numbers.count(',') + 1}]"
            constants.append(f"int64{shape} c{len(constants)} = {{{numbers.rstrip('!')}}}")
            line = f"{before}c{len(constants) - 1}{after}"
        lines.append(line.replace("$", f"y{index}"))
    outputs = ", ".join(f"y{index}" for index, line in enumerate(body) if "$" in line)
    head = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    inputs = "float[2, 4, 4, 6] x, int64[2, 3] ids, float[4] v, float[4, 2, 2, 3] w"
    model = parser.parse_model(
        f"{head} g ({inputs}) => ({outputs}) <{', '.join(constants)}{extra}> {{ {' '.join(lines)} }}"
    )
    onnx.save(model, folder / "model.onnx")
    return model


BODIES = {
    "elementwise": [
        *(
            f"$ = {op}(x)"
            for op in ("Gelu", "Softplus", "Elu", "Selu", "LeakyRelu", "HardSwish", "Mish", "Reciprocal", "Softsign")
        ),
        *(
            "$ = Div(ids, {-2})",
            "$ = Mod(ids, {-2})",
            "$ = Pow(x, {2!})",
            "$ = Mean(x, x, x)",
            "$ = Clip(ids, {1!}, {2!})",
        ),
    ],
    "shapes": [
        *("$ = Slice(x, {-1, 1}, {-9, 9}, {3, 1}, {-2, 2})", "$ = Reshape(x, {0, -1, 3})", "$ = Flatten<axis=2>(x)"),
        *(
            '$ = Pad<mode="reflect">(x, {0, 0, 1, 2, 0, 0, 0, 1})',
            "$ = Tile(ids, {2, 2})",
            "$ = Trilu<upper=0>(x, {1!})",
        ),
        *(
            "a, $, b = Split<axis=3, num_outputs=3>(x)",
            "s = Shape<start=2>(x)  $ = ConstantOfShape(s)",
            "$ = Expand(v, {3, 1})",
        ),
        *("$ = Gather<axis=1>(x, ids)", "$ = Gather<axis=3>(x, {-1!})", "$ = GatherElements(v, {3, -1})"),
        "t = Slice(ids, {1}, {3}, {1})  $ = GatherND<batch_dims=1>(x, t)",
    ],
    "reductions": [
        *(f"$ = Reduce{op}<keepdims=0>(x, {{1, -1}})" for op in ("Mean", "Max", "L2", "LogSumExp", "SumSquare")),
        *("$ = ArgMin<axis=2>(x)", "$ = CumSum<exclusive=1, reverse=1>(x, {2!})", "$, i = TopK<axis=1>(x, {2})"),
        *(
            "$ = LogSoftmax<axis=1>(x)",
            '$ = Einsum<equation="abcd,b->ad">(x, v)',
            "m = Flatten(x)  $ = Gemm<transB=1, alpha=2.0>(m, m)",
        ),
    ],
    "layers": [
        *("$ = Conv<group=2, strides=[2, 1], pads=[1, 0, 0, 2]>(x, w, v)", "$ = ConvTranspose<strides=[2, 2]>(x, w)"),
        *("$ = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)", "$ = GlobalAveragePool(x)"),
        *("$ = AveragePool<kernel_shape=[2, 3], pads=[1, 1, 1, 1]>(x)", "$ = InstanceNormalization(x, v, v)"),
        *("u = Abs(v)  $ = BatchNormalization(x, v, v, v, u)", "$ = Attention<is_causal=1>(x, x, x)"),
        "r = ReduceMean<keepdims=0>(x, {0, 1, 2})  $ = RMSNormalization(x, r)",
    ],
}


@pytest.mark.parametrize("kind", BODIES)
def test_operators_keep_their_values(kind, tmp_path):
    model, rng = saved(tmp_path, BODIES[kind]), np.random.default_rng(0)
    given = {
        name: rng.normal(size=shape).astype("f4")
        for name, shape in {"x": (2, 4, 4, 6), "v": 4, "w": (4, 2, 2, 3)}.items()
    }
    given["ids"] = np.array([[1, 0, 3], [2, 2, 1]])
    graph = shardsat.load_model(tmp_path / "model.onnx")
    values = evaluate(forward_program(graph), given)
    for line, name, expected in zip(
        BODIES[kind], graph.returns, ReferenceEvaluator(model).run(None, given), strict=True
    ):
        assert values[name].shape == expected.shape, line
        np.testing.assert_allclose(values[name], expected, atol=1e-4, rtol=1e-4, err_msg=line)


def test_unknown_and_data_dependent_operators(tmp_path):
    saved(
        tmp_path, ["h = own.Fancy(x)  g = own.Plain(h)  $ = Relu(g)"], extra="float[2, 4, 4, 6] h, float[2, 4, 4, 6] g"
    )
    with pytest.warns(Notice, match=r"no sharding rule for own.Fancy \(1 op\), own.Plain"):
        shardsat.load_model(tmp_path / "model.onnx")
    saved(tmp_path, ["$ = NonZero(x)"])
    with pytest.raises(InputError, match=r"NonZero.*known only from the data"):
        shardsat.load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 and then nothing", b"\x08\x07:\x05ab"])
def test_a_corrupt_file_exits_2_with_a_remedy(name, content, cli, tmp_path):
    (tmp_path / name).write_bytes(content)
    status, _, err = cli("plan", tmp_path / name, "--mesh", "2")
    assert (status, "again" in err, "Traceback" in err) == (2, True, False)


def test_an_attribute_that_no_lowering_reads_is_an_error(tmp_path):
    text = """<ir_version: 3, opset_import: ["" : 6]> g (float[2, 3] x, float[2] y) => (float[2, 3] z)
        { z = Add <broadcast = 1, axis = 0> (x, x) }"""
    onnx.save(parser.parse_model(text), tmp_path / "old.onnx")
    with pytest.raises(InputError, match="its attribute 'axis' is not supported"):
        shardsat.load_model(tmp_path / "old.onnx")


def test_weights_that_are_written_as_constants_are_parameters(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[4, 2] x) => (float[4, 2] z) {
        w = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
        b = Constant <value = float[2] {0, 0}> ()
        y = MatMul (x, w)
        z = Add (y, b) }"""
    onnx.save(parser.parse_model(text), tmp_path / "constants.onnx")
    assert shardsat.load_model(tmp_path / "constants.onnx").parameters == ["w", "b"]
