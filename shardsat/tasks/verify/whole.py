"""A whole step on the simulator, against the same step unsharded."""

import math
from typing import NamedTuple

import numpy as np

from shardsat.planning.reopen import op_label
from shardsat.runtime.batches import over_microbatches, whole_type
from shardsat.runtime.evaluate import counts_of, evaluate
from shardsat.runtime.instructions import Compute
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.pipeline import Simulated, simulate
from shardsat.runtime.script import Script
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


class Measured(NamedTuple):
    simulated: Simulated
    is_as_priced: bool
    """False if the data gave some expert more tokens than were priced. Its queues then send and hold more."""


def check_whole_step(script: Script, rng: np.random.Generator) -> Measured:
    """Raises Mismatch at the first op whose blocks are wrong."""
    program, mesh = script.program, script.mesh
    indices, parameters = index_range(step.node for step in program.steps), set(program.graph.parameters)
    by_draw: dict[int, dict[str, Array]] = {}

    def unsharded(own: dict[str, Array], draw: int) -> dict[str, Array]:
        values = by_draw[draw] = evaluate(program, own, draw, counts_of(program, arrays.__getitem__))
        gradients = {
            f"{name}:grad": sum(values[f"{each}:grad"] for each in own) for name, own in script.holders.items()
        }
        return {name: values[name] for name in script.outputs} | gradients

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

    def watch(op: Compute, draw: int, results: list[list[Array]]) -> None:
        step = program.steps[op.step]
        for blocks, name, layout in zip(results, op.node.outputs, op.layouts[len(op.reads) :], strict=True):
            weight = program.trained.get(op.node.inputs[0]) if step.phase == "update" else None
            whole = np.asarray(expected[f"{script.original(weight)}:grad"]) if weight else by_draw[draw][name]
            compare_blocks(blocks, whole, layout, mesh, op_label(op.step, step))

    simulated = simulate(script, arrays, watch=watch)
    for name, array in simulated.results.items():
        compare_blocks([array], expected[name], Layout.replicated(array.ndim), _ONE_DEVICE, f"the result {name!r}")
    longer = {
        name for values in by_draw.values() for name, each in values.items() if each.shape != program.types[name].shape
    }
    for move, hop, sent in (each for rank in simulated.ranks for each in rank.sent):
        if math.ceil(sent) != hop.traffic.bytes_sent and move.name not in longer:
            raise Mismatch(f"the {hop.collective} of {move.name!r} sends {sent} bytes, not {hop.traffic.bytes_sent}.")
    return Measured(simulated, not longer)
