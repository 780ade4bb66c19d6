"""Answers cases with the installed Paddle's own rules: a case a line in, an answer a line out.

Run as a program, since Paddle can crash the process that calls it.
"""

import json
import sys

import numpy as np
from paddle.distributed import Partial, ProcessMesh, ReduceType, Replicate, Shard
from paddle.distributed.auto_parallel.placement_type import placemetns_to_dist_status
from paddle.distributed.auto_parallel.static.dist_attribute import DistTensorSpec, TensorDistAttr
from paddle.framework import core

ARGUMENTS = {"einsum": ["equation"], "matmul": ["trans_x", "trans_y"], "tile": ["repeat_times"]}


def read_placements(texts, rank):
    names = {"Partial": Partial, "Replicate": Replicate, "Shard": Shard, "SUM": ReduceType.kRedSum}
    placements = [eval(text, names) for text in texts]
    mapping, partial = placemetns_to_dist_status(placements, rank)
    return {"dims_mapping": mapping, "partial": sorted(partial), "printed": list(map(str, placements))}


def answer(case):
    if "placements" in case:
        return read_placements(case["placements"], case["rank"])
    mesh = ProcessMesh(np.arange(np.prod(case["mesh"])).reshape(case["mesh"]))

    def spec(tensor):
        attr = TensorDistAttr()
        attr.process_mesh = mesh
        attr.multi_dims_mapping = tensor["dims_mapping"]
        attr._set_partial_dims(tensor["partial"])
        return DistTensorSpec(tensor["shape"], attr)

    def described(attrs):
        flat = [attr for entry in attrs for attr in (entry if isinstance(entry, list) else [entry])]
        return [{"dims_mapping": attr.multi_dims_mapping, "partial": sorted(attr._partial_dims())} for attr in flat]

    inputs, outputs = ([spec(tensor) for tensor in case[side]] for side in ("inputs", "outputs"))
    if case["op"] == "einsum":  # It takes a list of operands, and for the gradient a list of cached tensors too.
        inputs = [inputs, inputs] if case["direction"] == "grad" else [inputs]
    rule = core.get_phi_spmd_rule(case["op"])
    call = rule.infer_forward if case["direction"] == "forward" else rule.infer_backward
    try:
        inferred = call(*inputs, *outputs, *(case["attrs"][name] for name in ARGUMENTS[case["op"]]))
    except Exception as error:
        return {"error": str(error)}
    return {"inputs": described(inferred[0]), "outputs": described(inferred[1])}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)
