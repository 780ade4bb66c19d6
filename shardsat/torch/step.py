"""A plan's step as one node of torch's autograd graph."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardsat.base.errors import InputError
from shardsat.runtime.instructions import execute
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal
from shardsat.torch.padding import padded, unpadded
from shardsat.torch.rank import Rank, placements
from shardsat.torch.stages import Registers, Stages

_DRAWS = 2**30


class Trainer:
    def __init__(self, script: Script, rank: Rank, gathers_output: bool, stages: Stages | None = None) -> None:
        self.gathers_output = gathers_output
        self.script = script
        self.rank = rank
        self.stages = stages
        self.updates = stages.updates if stages else script.updates
        """Those of this process, by the weights' names."""
        self.masters: dict[str, Any] = {}
        """Copies of the weights in the optimizer's layouts. Where there is one, it gets the gradient."""
        self._sums: Registers = {}
        """The gradients of the microbatches so far."""
        self._microbatches = 0
        self._draw = int(self.from_first_rank(torch.randint(_DRAWS, ())))

    def from_first_rank(self, tensor: Array) -> Array:
        own = self.rank.from_first_rank(tensor)
        return self.stages.from_rank(0, own) if self.stages else own

    def next_draw(self) -> int:
        self._draw = (self._draw + 1) % _DRAWS
        return self._draw

    def forward(self, tensors: tuple[Array, ...]) -> tuple[Registers, int]:
        sources = zip(self.script.sources.values(), tensors, strict=True)
        registers = {terminal.register: self.block(tensor, terminal) for terminal, tensor in sources}
        self.rank.draw = self.next_draw()
        execute(self.script.forward, self.rank, registers)
        return registers, self._draw

    def backward(self, registers: Registers, draw: int, seed: Array) -> dict[str, Any]:
        """The gradients, as DTensors, of the inputs and of the parameters that have no master copy."""
        script, rank = self.script, self.rank
        rank.draw, instructions = draw, script.backward
        if script.seed:
            registers[script.seed.register] = self.block(
                padded(script.program, script.program.outputs[0], seed), script.seed
            )
        else:  # The pass starts by making a 1, whose place is taken by what autograd hands down.
            start, *instructions = instructions
            registers[start.writes[0]] = seed.full_tensor() if isinstance(seed, DTensor) else seed
        registers |= self._sums
        execute(instructions, rank, registers)
        gradients = {
            name: rank.as_dtensor(registers[terminal.register], terminal)
            for name in script.program.graph.inputs
            if (terminal := script.outputs.get(f"{name}:grad"))
        }
        self._microbatches = (self._microbatches + 1) % script.program.microbatches
        held = [update.gradient.register for update in script.updates.values()]
        self._sums = {register: registers[register] for register in held if self._microbatches}
        for name, update in () if self._microbatches else script.updates.items():
            execute([update.inbound], rank, registers)
            gradients[name] = self.deliver(name, registers.pop(update.state.register))
        return gradients

    def deliver(self, name: str, block: Array) -> Any:
        """A gradient in its state's layout goes to the master copy. With none, it is returned as its weight lies."""
        rank, update = self.rank, self.updates[name]
        if (master := self.masters.get(name)) is None:
            execute([update.step, update.outbound], rank, registers := {update.state.register: block})
            return rank.as_dtensor(registers[update.arrival.register].clone(), update.arrival)
        term = rank.as_dtensor(block.to(master.dtype, copy=True), update.state)
        master.grad = term if master.grad is None else master.grad.add_(term)
        return None

    def block(self, tensor: Array, terminal: Terminal) -> Array:
        if isinstance(tensor, DTensor):
            wanted = tuple(placements(terminal.layout, self.rank.mesh))
            if tensor.device_mesh == self.rank.device_mesh and tuple(tensor.placements) == wanted:
                return self.rank.library.cast(tensor.to_local().detach(), terminal.tensor.dtype)
            tensor = tensor.full_tensor()
        return self.rank.block_of(tensor.detach(), terminal)


def gathered(tensor: Any) -> Array:
    is_replicated = all(placement.is_replicate() for placement in tensor.placements)
    return (tensor.to_local() if is_replicated else tensor.full_tensor()).clone()


class PlannedStep(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, trainer: Trainer, *tensors: Array) -> tuple[Array, ...]:
        script = trainer.script
        context.trainer = trainer
        context.registers, context.draw = trainer.forward(tensors)
        context.save_for_backward(*tensors)  # So that autograd notices if one changes before the backward pass.
        context.set_materialize_grads(False)
        outputs: list[Array] = []
        for name in script.program.graph.outputs:
            terminal = script.outputs[name]
            block = context.registers[terminal.register].detach()
            output = trainer.rank.as_dtensor(block, terminal)
            # A copy, since callers often change these in place, and the backward pass may need them as they were.
            is_whole = not block.ndim or (trainer.gathers_output and not outputs)
            is_whole |= name in script.program.padded
            outputs.append(unpadded(script.program, name, gathered(output)) if is_whole else output)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, seed: Array | None, *others: Array | None) -> tuple[Array | None, ...]:
        trainer, tensors = context.trainer, context.saved_tensors
        script = trainer.script
        if not script.backward and not script.seed:
            raise InputError("the plan has no backward pass. Plan with train=True.")
        if seed is None or any(other is not None for other in others):
            first = script.program.graph.outputs[0]
            raise InputError(f"the plan differentiates its first output, {first!r}, alone. Return the loss first.")
        if context.registers is None:
            raise InputError("the backward pass has run, and freed what it needs. Run the forward pass again.")
        registers, context.registers = context.registers, None
        gradients = trainer.backward(registers, context.draw, seed)
        found: list[Array | None] = []
        for name, tensor, needed in zip(script.sources, tensors, context.needs_input_grad[1:], strict=True):
            if needed and name not in script.program.graph.requires_grad:
                raise InputError(f"{name!r} needs a gradient, and the plan has none. Plan it with requires_grad.")
            gradient = gradients.get(name) if needed else None
            found.append(gradient if gradient is None or isinstance(tensor, DTensor) else gradient.full_tensor())
        return (None, *found)
