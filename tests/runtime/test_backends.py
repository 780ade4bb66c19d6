"""The shared kernels on torch and JAX, the compiled JAX step, and the `run` command."""

import re
from collections import Counter

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, InputError, Mesh
from shardsat.base.deadline import Deadline
from shardsat.encodings.strategies import legal_layouts
from shardsat.jax.shard import JaxLibrary
from shardsat.runtime.evaluate import evaluate
from shardsat.runtime.instructions import Compute
from shardsat.runtime.kernels.library import NUMPY
from shardsat.step.training import training_program
from shardsat.torch.library import TorchLibrary
from tests.oracles import blocks
from tests.support.op_cases import CASES, program_of
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of, small_model


@pytest.mark.parametrize("op", CASES)
@settings(max_examples=settings.default.max_examples // 10)
@given(data=st.data())
def test_torch_and_jax_compute_numpys_blocks(op, data):
    graph, given_values = data.draw(CASES[op]).build()
    program, mesh, rng = program_of(graph), Mesh(a=2, b=2), np.random.default_rng(0)
    values, last = evaluate(program, given_values), {"a": 1, "b": 1}
    ops = []
    for node, _, _ in program.steps:
        legal = legal_layouts(node.signature.rule, mesh, True, ((),) * len(node.inputs), Deadline())
        ops.append(Compute(0, node, legal[rng.integers(len(legal))]))
    cut = [
        [blocks.scatter(values[name], at, mesh, rng)[-1] for name, at in zip(op.node.inputs, op.layouts, strict=False)]
        for op in ops
    ]

    def first_results(library, operands, place):
        """Attention's second result, on torch, may be only a placeholder."""
        found = [op.on_device(own, mesh, place, library, 5) for op, own in zip(ops, operands, strict=True)]
        return [
            x for op, own in zip(ops, found, strict=True) for x in own[: 1 if op.node.op == "flash_attention" else 9]
        ]

    expected = first_results(NUMPY, cut, last)
    on_torch = first_results(
        TorchLibrary(program, "cpu", "f64"), [[torch.tensor(x.copy()) for x in own] for own in cut], last
    )
    with jax.enable_x64():
        on_jax = jax.jit(lambda *traced: first_results(JaxLibrary("f64"), *traced))(cut, last)
    for found in (on_torch, on_jax):
        for ours, numpys in zip(found, expected, strict=True):
            np.testing.assert_allclose(np.asarray(ours), numpys, atol=1e-9, strict=True)


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("gpt2", "f64", 1e-9), ("llama", "bf16", 0.05)])
def test_a_training_step_in_its_own_dtype(name, dtype, tolerance):
    graph = small_model(name, dtype, layers=1)
    plan, arrays = plan_of(graph, "dp=2,tp=2", train=True, co_shard=True), arrays_for(graph)
    for backend in ("torch", "jax"):
        assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, backend).outputs, tolerance)


def compiled_collectives(function, shapes):
    """Each collective of the optimised program as its kind and its result's elements. XLA merges some into tuples."""
    found = Counter()
    pattern = r"= (\(.*?\)|\S+) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("
    # On the CPU alone, XLA drops barriers early, and then merges a weight's second gather with its first.
    compiled = function.lower(shapes, 0).compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
    for results, kind in re.findall(pattern, compiled.as_text()):
        sizes = [int(np.prod([int(n) for n in dims.split(",") if n])) for dims in re.findall(r"\[([\d,]*)\]", results)]
        kind = kind.replace("collective-", "").replace("-", "_")
        found.update((kind, size) for size in ([sum(sizes)] if kind == "all_to_all" else sizes))
    return found


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mlp", {"x": "[dp*tp, -, -]", "*.weight": "[dp, tp]", "*.weight:saved": "[dp, tp]"}),
    ],
)
def test_the_compiled_jax_program_has_the_plans_collectives(name, pins):
    graph = small_model(name)
    plan = plan_of(graph, "dp=2,tp=2", train=True, pins=pins)
    step, types = shardsat.jax.parallelize(plan), training_program(graph, "adam").types
    shapes = {
        each: jax.ShapeDtypeStruct(types[each].shape, "float32" if types[each].is_float else "int32")
        for each in step.shardings
    }
    found = compiled_collectives(step.function, shapes)
    found += compiled_collectives(step.to_weights, {each: shapes[each] for each in graph.parameters})
    pieces = [plan.mesh.pieces(shardsat.Layout.parse(each.after).split_axes) for each in plan.collectives]
    assert found == Counter(
        (each.kind, types[each.tensor].elements // count) for each, count in zip(plan.collectives, pieces, strict=True)
    )


def test_jax_trains_with_its_state_in_the_planned_layout():
    graph = small_model("llama", layers=1)
    plan = plan_of(graph, "dp=2,tp=2", train=True, pins={"lm_head.weight:optimizer": "[-, tp*dp]"})
    step, arrays = shardsat.jax.parallelize(plan, jax.make_mesh((2, 2), ("dp", "tp"))), arrays_for(graph)
    first, expected = step(arrays), evaluate(program_of(graph), arrays)
    assert first["lm_head.weight:grad"].sharding.spec == jax.P(None, ("tp", "dp"))
    stepped = step.apply(arrays, {name: -0.1 * first[f"{name}:grad"] for name in graph.parameters})
    for name in graph.parameters:
        np.testing.assert_allclose(stepped[name], arrays[name] - 0.1 * expected[f"{name}:grad"], atol=1e-5)
    assert step(stepped)["loss"] < first["loss"]
    with pytest.raises(InputError, match=r"make_mesh\(\(2, 2\)"):
        shardsat.jax.parallelize(plan, jax.make_mesh((4,), ("dp",)))


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = Graph()
    rows = graph.op("embedding", graph.input("ids", [4], "i32"), graph.parameter("table", [6, 2]))
    graph.output(graph.op("relu", rows, name="file"))
    plan_of(graph, "a=2", train=True).save("plan.json")
    return {"ids": np.array([0, 5, 5, 2]), "table": np.arange(-4.0, 8).reshape(6, 2)}


def test_run_writes_outputs_and_gradients(job, cli):
    np.savez_compressed("in.npz", **job, ignored=1)
    status, out, _ = cli("run", "plan.json", "--inputs", "in.npz", "--outputs", "out")
    found = dict(np.load("out"))
    assert (status, "measured" in out, sorted(found)) == (0, True, ["file", "table:grad"])
    np.testing.assert_array_equal(found["file"], np.array([[0, 0], [6, 7], [6, 7], [0, 1]], "f4"), strict=True)
    assert found["table:grad"].tolist() == [[0, 0], [0, 0], [0, 1], [0, 0], [0, 0], [2, 2]]


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (lambda job: {"ids": job["ids"], "tabel": job["table"]}, [], "no array for 'table'.*named 'tabel'"),
        (lambda job: job | {"ids": [1, 2]}, [], r"'ids' has shape \[2\].*i32\[4\]"),
        (lambda job: job | {"ids": [0.5] * 4}, [], "cannot be read as i32"),
        (lambda job: job | {"table": np.full((6, 2), "a")}, [], "cannot be read as bf16"),
        (lambda job: job | {"ids": np.array([None] * 4)}, [], "not an archive of numeric arrays"),
        (dict, ["--inputs", "plan.json"], "not an archive"),
        (dict, ["--inputs", "absent.npz"], "cannot read"),
        (dict, ["--backend", "troch"], "Did you mean 'torch'"),
        (dict, ["--dtype", "bf16"], "cannot compute in bf16"),
        (dict, ["--outputs", "in.npz"], "also the input"),
    ],
)
def test_run_explains_bad_input(job, cli, edit, flags, message, tmp_path):
    np.savez("in.npz", **edit(job))
    status, _, err = cli("run", "plan.json", "--inputs", "in.npz", "--outputs", "out.npz", *flags)
    assert (status, (tmp_path / "out.npz").exists()) == (2, False)
    assert re.search(message, err)


@pytest.mark.parametrize(
    ("backend", "options"),
    [("simulate", {"recompute": "block"}), ("simulate", {"pipeline": "a"}), ("jax", {}), ("torch", {})],
)
def test_microbatches_with_unequal_counts_of_labels_give_the_whole_batchs_loss(backend, options):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (torch.nn.Parameter(torch.randn(4, 4).double()) for _ in range(2))

        def forward(self, x, labels):
            return torch.nn.functional.cross_entropy((x @ self.first).tanh() @ self.second, labels)

    module, x, labels = Model(), torch.randn(8, 4).double(), torch.tensor([-100, -100, 1, -100, 2, 3, 0, 1])
    plan = plan_of(shardsat.from_torch(module, (x, labels)), "a=2", train=True, microbatches=4, **options)
    arrays = {name: each.detach().numpy() for name, each in module.named_parameters()} | {"x": x, "labels": labels}
    found = shardsat.run(plan, arrays, backend).outputs
    (loss := module(x, labels)).backward()
    np.testing.assert_allclose(found[plan.graph.outputs[0]], loss.item())
    np.testing.assert_allclose(found["first:grad"], module.first.grad)
    assert shardsat.verify(plan).failure is None
