"""Torch's own samples of its ops, imported and evaluated: do the values and the gradients agree with torch's?

Elementwise ops are also tried at the edges: zeros, bounds, large numbers and infinities.
"""

import argparse
import itertools
import multiprocessing
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree

import shardsat
from shardsat.runtime.evaluate import evaluate
from shardsat.step.program import forward_program
from shardsat.step.training import training_program

EDGES = [-np.inf, -1000, -30, -6, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6, 30, 1000, np.inf]
FAULTS = ("wrong value", "wrong gradient", "traceback")


class Sample(torch.nn.Module):
    def __init__(self, function, leaves, form):
        super().__init__()
        self.call = lambda tensors: function(
            *form.unflatten([next(tensors) if each is ... else each for each in leaves])
        )

    def forward(self, *tensors):
        return [
            each for each in _pytree.tree_leaves(self.call(iter(tensors))) if torch.is_tensor(each) and each.numel()
        ]


def samples_of(op, count: int) -> Iterator[SampleInput]:
    dtypes = [
        each for each in (torch.float64, torch.float32, torch.int64, torch.bool) if op.supports_dtype(each, "cpu")
    ]
    if not dtypes:
        return
    trains = op.supports_autograd and dtypes[0] in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    found = list(itertools.islice(op.sample_inputs("cpu", dtypes[0], requires_grad=trains), 100))
    yield from (found[at] for at in sorted({*np.linspace(0, len(found) - 1, count).astype(int)}) if found)
    if found and dtypes[0] == torch.float64 and isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        edges = torch.tensor(EDGES, dtype=torch.float64)
        x, y = (each.clone().requires_grad_(trains) for each in torch.meshgrid(edges, edges, indexing="ij"))
        if isinstance(op, BinaryUfuncInfo):
            yield SampleInput(x, args=(y,), name="edges")
        elif not any(map(torch.is_tensor, found[0].args)):
            yield SampleInput(edges.requires_grad_(trains), args=found[0].args, kwargs=found[0].kwargs, name="edges")


def differs(ours, theirs, where=True, rtol=1e-4) -> bool:
    theirs = theirs.detach().double().numpy(force=True)
    is_close = np.isclose(np.asarray(ours, np.float64), theirs, rtol=rtol, atol=1e-6, equal_nan=True)
    return ours.shape != theirs.shape or not (is_close | ~np.asarray(where)).all()


def judge(op, sample: SampleInput) -> tuple[str, str]:
    leaves, form = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [each.detach().clone().requires_grad_(each.requires_grad) for each in leaves if torch.is_tensor(each)]
    if any(each.layout != torch.strided for each in tensors):
        return "not a case", ""
    module = Sample(
        lambda x, args, kwargs: op(x, *args, **kwargs),
        [... if torch.is_tensor(each) else each for each in leaves],
        form,
    )
    given = [each.detach().clone() for each in tensors if each.numel()]
    try:
        expected = module(*tensors)
    except Exception:
        expected = []
    if not expected:
        return "not a case", ""
    try:
        graph = shardsat.from_torch(module, tensors)
        if any(node.op == "custom" for node in graph.nodes):
            return "unknown op", next(node.attrs["function"] for node in graph.nodes if node.op == "custom")
        if "empty" in op.name or any(node.op.startswith("random") or node.attrs.get("dropout") for node in graph.nodes):
            return "not a case", ""
        trains = expected[0].requires_grad and graph.outputs[0] in forward_program(graph).needing_gradients()
        program = training_program(graph, "sgd") if trains else forward_program(graph)
        seed = torch.rand(expected[0].shape, dtype=torch.float64) + 0.5 if program.seed else torch.ones(())
        arrays = dict(zip(graph.inputs, (each.numpy() for each in given), strict=True))
        values = evaluate(program, arrays | ({program.seed: seed.numpy()} if program.seed else {}))
    except shardsat.InputError as error:
        return "refused", str(error)
    rtol = 0.01 if expected[0].dtype in (torch.float16, torch.bfloat16) else 1e-4  # We do not round.
    for name, theirs in zip(graph.returns, expected, strict=True):
        is_whole = sample.name == "edges" and not theirs.is_floating_point() and theirs.dtype != torch.bool
        if differs(values[name], theirs, tensors[0].isfinite() if is_whole else True, rtol):
            return "wrong value", f"{values[name].ravel()[:17]}, not {theirs.detach().double().ravel()[:17]}"
    inputs = {
        name: each
        for name, each in zip(graph.inputs, [t for t in tensors if t.numel()], strict=True)
        if each.requires_grad
    }
    try:
        gradients = torch.autograd.grad(
            expected[0], [*inputs.values()], seed.expand_as(expected[0]).to(expected[0].dtype), materialize_grads=True
        )
    except RuntimeError:  # It has no gradient in torch.
        return "right", ""
    for (name, tensor), theirs in zip(inputs.items(), gradients, strict=True):
        ours = values.get(f"{name}:grad", np.zeros(theirs.shape))
        # Where torch's own gradient or result is not finite, or an operand is not, no answer is right.
        defined = theirs.to_dense().isfinite() & tensor.isfinite()
        if sample.name == "edges" and expected[0].shape == theirs.shape:
            defined &= torch.stack(
                [each.isfinite() for each in (expected[0], *tensors) if each.shape == theirs.shape]
            ).all(0)
        if differs(ours, theirs := theirs.to_dense(), defined, rtol):
            at = ~np.isclose(ours, theirs := theirs.numpy(force=True), rtol=rtol, atol=1e-6) & defined.numpy()
            return "wrong gradient", f"at {tensor.detach().numpy()[at][:6]}: {ours[at][:6]}, not {theirs[at][:6]}"
    return "right", ""


def judged(op, sample: SampleInput) -> tuple[str, str]:
    try:
        return judge(op, sample)
    except Exception:
        return "traceback", traceback.format_exc(-2)


def verdicts(number: int, count: int) -> list[tuple[str, str, str]]:
    op = op_db[number]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [
            (f"{op.full_name} {each.name or at}", *judged(op, each)) for at, each in enumerate(samples_of(op, count))
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="by default, all of them")
    parser.add_argument("--samples", type=int, default=3, help="of each op, from its first to its last")
    parser.add_argument("--all", action="store_true", help="list the unknown and the refused too")
    args = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [(at, args.samples) for at, op in enumerate(op_db) if not args.ops or op.full_name in args.ops]
    with multiprocessing.Pool() as pool:
        found = [each for own in pool.starmap(verdicts, chosen, chunksize=4) for each in own if each[1] != "not a case"]
    for name, verdict, detail in found:
        if verdict in FAULTS or (args.all and verdict != "right"):
            print(f"{name}: {verdict}: {' '.join(detail.split())}")
    print(
        f"{len(found)} samples:",
        ", ".join(f"{count} {each}" for each, count in Counter(each[1] for each in found).most_common()),
    )
    raise SystemExit(any(each[1] in FAULTS for each in found))


if __name__ == "__main__":
    main()
