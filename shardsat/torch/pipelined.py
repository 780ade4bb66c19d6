"""A pipelined plan's step as one node of torch's autograd graph.

A schedule mixes the two passes, so both run in the forward call. The backward call hands out the gradients.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardsat.base.errors import InputError
from shardsat.runtime.evaluate import counts_of
from shardsat.runtime.kernels.library import Array
from shardsat.step.program import Program
from shardsat.torch.cluster import whole
from shardsat.torch.step import Step, gathered


def pipelined_step(
    step: Step, given: Mapping[str, Array], write: Callable[[str, Array], None]
) -> dict[str, Array | None]:
    """The scalar outputs of the whole batch, on every rank. `write` is given the new values of its buffers."""
    script, rank, stages, cluster = step.script, step.rank, step.stages, step.weights.cluster
    assert stages is not None
    program, written = script.program, {value: name for name, value in script.program.graph.writes.items()}
    totals = {
        name: rank.library.widened(rank.library.cast(0, program.types[name].dtype))
        for name in program.graph.outputs
        if not program.types[name].rank
    }
    # Every stage takes part in this, although few read the inputs.
    inputs = {name: whole(given[name]) for name in program.graph.inputs if name in program.batch_dims and name in given}

    def load(name: str, microbatch: int) -> Array:
        original = script.original(name)
        tensor = _microbatch(program, name, inputs[original], microbatch) if original in inputs else given[original]
        return rank.block_of(tensor, script.sources[name])

    def keep(name: str, _: int, block: Array) -> None:
        if name in totals or name in written:
            value = gathered(cluster.as_dtensor(block, script.outputs[name]))
            if name in written:
                write(written[name], value)
            else:
                totals[name] += value / (program.microbatches if name in program.averaged else 1)

    rank.counts = counts_of(program, lambda name: inputs[name] if name in inputs else whole(given[name]), rank.library)
    registers = stages.step(load, keep, step.draw(), torch.is_grad_enabled())
    scalars = {
        name: rank.library.cast(cluster.from_stage(script.rank_of(name), each), program.types[name].dtype)
        for name, each in totals.items()
    }
    loss = program.graph.outputs[0]
    # A rank may have no weight to train, and its loss must take a backward call all the same.
    scalars[loss] = _Loss.apply(step, registers, scalars[loss].requires_grad_(), *map(given.get, stages.updates))
    return dict.fromkeys(program.graph.outputs) | scalars


def _microbatch(program: Program, name: str, tensor: Array, number: int) -> Array:
    dim, outer = program.batch_dims[name]
    return tensor.unflatten(dim, (outer, program.microbatches, -1)).select(dim + 1, number).flatten(dim, dim + 1)


class _Loss(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: Step, registers: dict[int, Array], loss: Array, *_: Array) -> Array:
        context.step, context.registers = step, registers
        return loss.clone()

    @staticmethod
    def backward(context: Any, seed: Array) -> tuple[Array | None, ...]:
        step, registers, context.registers = context.step, context.registers, None
        if registers is None:
            raise InputError("the backward pass has run, and freed what it needs. Run the forward pass again.")
        weights, updates = step.weights, step.stages.updates
        wanted = [name for name, needed in zip(updates, context.needs_input_grad[3:], strict=True) if needed]
        blocks = {name: registers.pop(updates[name].state.register) * seed for name in wanted}
        stored = {name: each for name, each in blocks.items() if weights.is_stored_as_in(step.script, name)}
        gradients = weights.carry_out({name: weights.from_state(name, each) for name, each in stored.items()})
        for name in sorted(blocks.keys() - stored.keys()):
            gradients[name] = whole(weights.cluster.as_dtensor(blocks[name], updates[name].state))
        return (None, None, None, *map(gradients.get, updates))
