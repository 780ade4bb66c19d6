"""A default plan's groups of cheap ops run as kernels of torch.compile's, and hold what the plan says."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn

import shardsat
from shardsat.torch import compiled
from tests.torch.everyday import assert_same_step, follower
from tests.torch.job import from_module, tiny

# One after another, they share what the compiler finds out about the machine.
pytestmark = pytest.mark.xdist_group("compiled")


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setattr(compiled, "_COMPILED", {})
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def stack(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.5)) for _ in range(layers)))


def step(model, rows, kernels="fused"):
    """The output, and the gradients."""
    torch.manual_seed(0)
    x = torch.randn(rows, 8)
    ours = follower(model, shardsat.estimate(shardsat.from_torch(model, [x]), "dp=1", train=True, kernels=kernels))
    (output := ours(x)).square().mean().backward()
    return output, [each.grad.to_local() for each in ours.parameters()]


def test_compiled_groups_give_the_same_masks_and_gradients():
    rows = compiled.CPU_ELEMENTS // 8 + 3
    eager = step(stack(1), rows, "eager")
    assert not compiled._COMPILED
    torch.testing.assert_close(step(stack(1), rows), eager)
    assert compiled._COMPILED


def test_more_layers_compile_no_more_and_small_groups_not_at_all():
    counts = []
    with mock.patch.object(torch, "compile", side_effect=lambda traced, **_: traced) as compiling:
        for layers, rows in ((3, 16), (3, compiled.CPU_ELEMENTS // 8), (6, compiled.CPU_ELEMENTS // 8)):
            found = step(stack(layers), rows)
            counts.append(compiling.call_count)
    assert 0 == counts[0] < counts[1] == counts[2]
    torch.testing.assert_close(found, step(stack(layers), rows, "eager"))


def test_one_kernel_serves_experts_queues_of_any_length(monkeypatch):
    model, batches = tiny("mixtral")
    plan = shardsat.estimate(from_module(model, batches[0]), "dp=1", train=True, experts="all-to-all")
    ours, built = follower(model, plan), []
    monkeypatch.setattr(compiled, "CPU_ELEMENTS", 0)

    def counting(graph, _):
        built.append(shapes := set())
        return lambda *given: (shapes.add(tuple(getattr(each, "shape", ()) for each in given)), graph(*given))[1]

    def build_the_gates(traced, build=torch.compile, **_):
        return build(traced, dynamic=False, backend=counting) if "silu" in traced.__self__.code else traced

    monkeypatch.setattr(torch, "compile", build_the_gates)
    counts = []
    for ids in (batches[0], batches[0] * 0):  # Equal tokens all go to the same experts.
        assert_same_step(ours, model, input_ids=ids, labels=ids)
        counts.append(len(built))
    assert counts[0] == counts[1] and any(len(shapes) > 1 for shapes in built)


def test_without_a_compiler_the_error_has_the_remedy():
    from torch._inductor import config

    absent = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with absent, pytest.raises(shardsat.InputError, match=r"C\+\+ compiler.*--kernels eager"):
        step(stack(1), compiled.CPU_ELEMENTS // 8 + 1)


def test_a_whole_step_keeps_to_the_planned_peak():
    script = Path(__file__).parents[2] / "experiments" / "back_end_memory.py"
    done = subprocess.run([sys.executable, script, "--quick"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 1 <= float(done.stdout.split("|")[-2]) <= 1.1
