"""A pipelined plan's step as one node of torch's autograd graph.

A schedule mixes the two passes, so both run in the forward call. The backward call hands out the gradients.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardsat.base.errors import InputError
from shardsat.runtime.kernels.library import Array
from shardsat.step.program import Program
from shardsat.torch.step import Trainer, gathered


def pipelined_step(
    trainer: Trainer, given: Mapping[str, Array], write: Callable[[str, Array], None]
) -> dict[str, Array | None]:
    """The scalar outputs of the whole batch, on every rank. `write` is given the new values of its buffers."""
    script, rank, stages = trainer.script, trainer.rank, trainer.stages
    assert stages is not None
    program, written = script.program, {value: name for name, value in script.program.graph.writes.items()}
    totals = {
        name: rank.library.widened(rank.library.cast(0, program.types[name].dtype))
        for name in program.graph.outputs
        if not program.types[name].rank
    }

    def load(name: str, microbatch: int) -> Array:
        return trainer.block(_microbatch(program, name, given[script.original(name)], microbatch), script.sources[name])

    def keep(name: str, _: int, block: Array) -> None:
        if name in totals or name in written:
            whole = gathered(rank.as_dtensor(block, script.outputs[name]))
            if name in written:
                write(written[name], whole)
            else:
                totals[name] += whole / (program.microbatches if name in program.averaged else 1)

    weights = [given[name] for name in trainer.updates]
    registers = stages.step(load, keep, trainer.next_draw(), torch.is_grad_enabled())
    scalars = {
        name: rank.library.cast(stages.from_rank(stages.owner(name), each), program.types[name].dtype)
        for name, each in totals.items()
    }
    loss = program.graph.outputs[0]
    # A rank may have no weight to train, and its loss must take a backward call all the same.
    scalars[loss] = _Loss.apply(trainer, registers, scalars[loss].requires_grad_(), *weights)
    return dict.fromkeys(program.graph.outputs) | scalars


def _microbatch(program: Program, name: str, tensor: Array, number: int) -> Array:
    if name not in program.batch_dims:
        return tensor
    dim, outer = program.batch_dims[name]
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.unflatten(dim, (outer, program.microbatches, -1)).select(dim + 1, number).flatten(dim, dim + 1)


class _Loss(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, trainer: Trainer, registers: dict[int, Array], loss: Array, *_: Array) -> Array:
        context.trainer, context.registers = trainer, registers
        return loss.clone()

    @staticmethod
    def backward(context: Any, seed: Array) -> tuple[Array | None, ...]:
        trainer, registers, context.registers = context.trainer, context.registers, None
        if registers is None:
            raise InputError("the backward pass has run, and freed what it needs. Run the forward pass again.")
        gradients = [
            trainer.deliver(name, registers.pop(each.state.register) * seed) for name, each in trainer.updates.items()
        ]
        return (
            None,
            None,
            None,
            *(each if needed else None for each, needed in zip(gradients, context.needs_input_grad[3:], strict=True)),
        )
