"""ONNX's own cases for its operators, imported and evaluated: do the results agree with the expected ones?

Each case is tried as it is. If a shape then depends on an input's values, the small inputs after its first become
constants, as they are in exported models.
"""

import argparse
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import shardsat
from shardsat.runtime.evaluate import evaluate_op
from shardsat.runtime.kernels.library import Library
from shardsat.step.program import forward_program

FAULTS = ("wrong", "traceback")
_SMALL = 16


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_constants(model, given: dict):
    model, fixed = onnx.ModelProto.FromString(model.SerializeToString()), []
    for at, (name, value) in enumerate(given.items()):
        if at and value.size <= _SMALL:
            model.graph.node.insert(
                0, onnx.helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
            )
            fixed.append(name)
    for each in [each for each in model.graph.input if each.name in fixed]:
        model.graph.input.remove(each)
    return model


def evaluated(graph, arrays: dict, floats: str) -> dict:
    """A result that is rounded to a whole number can turn on the floats' width, so either width may be right."""
    library = Library(floats)
    values = {name: library.cast(arrays[name], graph.types[name].dtype) for name in graph.inputs + graph.parameters}
    for node, _, _ in forward_program(graph).steps:
        results = evaluate_op(node, [values[name] for name in node.inputs], library=library)
        values.update(zip(node.outputs, results, strict=True))
    return values


def judge_model(model, given: dict, expected: list, case, path: Path) -> tuple[str, str]:
    onnx.save(model, path)
    try:
        graph = shardsat.load_model(path)
        if unknown := [node.attrs["function"] for node in graph.nodes if node.op == "custom"]:
            return "unknown op", unknown[0]
        if any(node.op.startswith("random") for node in graph.nodes):
            return "not a case", ""
        arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer} | given
        results = [evaluated(graph, arrays, floats) for floats in ("f64", "f32")]
    except shardsat.InputError as error:
        return "refused", str(error).partition(": ")[2]
    except Exception:
        return "traceback", traceback.format_exc(-2)
    for name, theirs in zip(graph.returns, expected, strict=True):
        # Narrower floats differ by their own rounding.
        rounding = {1: 0.13, 2: 0.02}.get(theirs.dtype.itemsize, 0) * graph.types[name].is_float
        ours, theirs = [each[name].astype(np.float64) for each in results], theirs.astype(np.float64)
        tolerance = {"rtol": max(case.rtol, rounding), "atol": max(case.atol, 1e-5, rounding / 10), "equal_nan": True}
        if ours[0].shape != theirs.shape or not any(np.allclose(each, theirs, **tolerance) for each in ours):
            at = ~np.isclose(ours[0], theirs, **tolerance) if ours[0].shape == theirs.shape else ...
            return "wrong", f"{ours[0][at].ravel()[:8]}, not {theirs[at].ravel()[:8]}"
    return "right", ""


def judge(case, path: Path) -> tuple[str, str]:
    inputs, expected = ([as_array(each) for each in side] for side in case.data_sets[0])
    if not all(isinstance(each, np.ndarray | np.generic) for each in inputs + expected):
        return "refused", "it has sequences or optional values"
    given = dict(zip((each.name for each in case.model.graph.input), map(np.asarray, inputs), strict=True))
    verdict = judge_model(case.model, given, expected, case, path)
    if verdict[0] in ("unknown op", "refused"):
        again = judge_model(with_constants(case.model, given), given, expected, case, path)
        return again if again[0] != "refused" else verdict
    return verdict


def verdicts(wanted=lambda _: True) -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = [each for each in collect_testcases() if wanted(each.name)]
        found = [(each.name, *judge(each, Path(folder, "case.onnx"))) for each in cases]
    return [each for each in found if each[1] != "not a case"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--all", action="store_true", help="list the unknown and the refused too")
    args = parser.parse_args()
    found = verdicts(lambda name: not args.words or any(word in name for word in args.words))
    for name, verdict, detail in found:
        if verdict in FAULTS or (args.all and verdict != "right"):
            print(f"{name}: {verdict}: {' '.join(detail.split())}")
    print(
        f"{len(found)} cases:",
        ", ".join(f"{count} {each}" for each, count in Counter(each[1] for each in found).most_common()),
    )
    raise SystemExit(any(each[1] in FAULTS for each in found))


if __name__ == "__main__":
    main()
