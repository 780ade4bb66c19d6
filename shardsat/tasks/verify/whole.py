"""A whole step on the simulator, against the same step unsharded."""

import math

import numpy as np

from shardsat.planning.reopen import op_label
from shardsat.runtime.batches import over_microbatches, whole_type
from shardsat.runtime.evaluate import evaluate
from shardsat.runtime.instructions import Compute
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script
from shardsat.runtime.simulator import Simulator
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.tasks.verify.samples import Mismatch, compare_blocks, index_range, sample, weight_scale

# About ten seconds and a gigabyte each.
_MAX_ELEMENTS = 6 * 10**7
_MAX_FLOPS = 5 * 10**10
_MAX_KERNEL_CALLS = 60_000
_ONE_DEVICE = Mesh(all=1)


def is_small_enough(script: Script) -> bool:
    mesh, elements, flops, calls = script.mesh, 0, 0, 0
    for op in script.instructions:
        if isinstance(op, Compute):
            signature = op.node.signature
            tensors = zip(signature.operands + signature.results, op.layouts, strict=True)
            elements += sum(each.elements * mesh.devices // mesh.pieces(layout.split_axes) for each, layout in tensors)
            flops += signature.flops * mesh.devices // mesh.pieces({a for each in op.layouts for a in each.split_axes})
            calls += mesh.devices
    sources = sum(each.tensor.elements for each in script.sources.values())
    shares = (max(elements, sources) / _MAX_ELEMENTS, flops / _MAX_FLOPS, calls / _MAX_KERNEL_CALLS)
    return max(shares) * script.program.microbatches <= 1


def check_whole_step(script: Script, rng: np.random.Generator) -> Simulator:
    """Raises Mismatch at the first op whose blocks are wrong. Returns the simulator, with its measurements."""
    program, mesh = script.program, script.mesh
    indices, parameters = index_range(step.node for step in program.steps), set(program.graph.parameters)
    by_draw: dict[int, dict[str, Array]] = {}

    def unsharded(own: dict[str, Array], draw: int) -> dict[str, Array]:
        by_draw[draw] = evaluate(program, own, draw)
        return {name: by_draw[draw][name] for name in script.results}

    for positive in (False, True):
        arrays = {
            name: sample(
                whole_type(program, name), rng, indices, positive, weight_scale(tensor) if name in parameters else 1
            )
            for name, (_, tensor, _) in script.given.items()
        }
        expected = over_microbatches(program, arrays, 0, unsharded)
        if all(np.isfinite(each).all() for each in expected.values()):
            break

    def watch(op: Compute, results: list[list[Array]]) -> None:
        step = program.steps[op.step]
        for blocks, name, layout in zip(results, op.node.outputs, op.layouts[len(op.reads) :], strict=True):
            whole = expected[op.node.inputs[0]] if step.phase == "update" else by_draw[simulator.draw][name]
            compare_blocks(blocks, whole, layout, mesh, op_label(op.step, step))

    simulator = Simulator(mesh, watch)
    for name, array in simulator.run(script, arrays).items():
        compare_blocks([array], expected[name], Layout.replicated(array.ndim), _ONE_DEVICE, f"the result {name!r}")
    for move, hop, sent in simulator.sent:
        if math.ceil(sent) != hop.traffic.bytes_sent:
            raise Mismatch(f"the {hop.collective} of {move.name!r} sends {sent} bytes, not {hop.traffic.bytes_sent}.")
    return simulator
