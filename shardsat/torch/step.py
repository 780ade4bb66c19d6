"""A script's step as one node of torch's autograd graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardsat.base.errors import InputError
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script
from shardsat.torch.cluster import whole
from shardsat.torch.collectives import Journey, along
from shardsat.torch.padding import padded, unpadded
from shardsat.torch.rank import Rank
from shardsat.torch.stages import Stages
from shardsat.torch.streams import Pass, Registers
from shardsat.torch.weights import Weights

_DRAWS = 2**30


class Step:
    def __init__(self, script: Script, weights: Weights, floats: str | None, gathers_output: bool) -> None:
        self.script = script
        self.weights = weights
        self.gathers_output = gathers_output
        self.stages = Stages(script, weights.cluster, floats) if script.pipeline else None
        self.rank = self.stages.rank if self.stages else Rank(script, weights.cluster, floats)
        self._floats = floats
        self.is_random = any(node.attrs.get("dropout", "seed" in node.attrs) for node in script.program.graph.nodes)
        self._forward = Pass(script, self.rank, script.forward)
        # With a scalar loss the pass starts by making a 1, whose place is taken by what autograd hands down.
        self._backward = Pass(script, self.rank, script.backward[0 if script.seed else 1 :])

    def like(self, script: Script) -> "Step":
        return Step(script, self.weights, self._floats, self.gathers_output)

    def parameters(self) -> dict[str, Array]:
        """As this script wants them."""
        weights, found = self.weights, {}
        for name in weights.shapes:
            if name in weights.here and not weights.is_stored_as_in(self.script, name):
                found[name] = padded(self.script.program, name, unpadded(weights.program, name, whole(weights[name])))
            elif name in weights.here:
                found[name] = weights[name]
        return found

    def draw(self) -> int:
        """The masks follow the first rank's random state, and every rank's state moves on alike."""
        return (
            int(self.weights.cluster.from_first_rank(torch.randint(_DRAWS, (), device="cpu"))) if self.is_random else 0
        )

    def __call__(self, given: Mapping[str, Array]) -> dict[str, Array]:
        results = _Node.apply(self, *(given[name] for name in self.script.sources))
        return dict(zip(self.script.program.graph.outputs, results, strict=True))

    def forward(self, tensors: tuple[Array, ...]) -> tuple[Registers, int]:
        sources = zip(self.script.sources.values(), tensors, strict=True)
        registers = {terminal.register: self.rank.block_of(tensor, terminal) for terminal, tensor in sources}
        self.rank.draw = self.draw()
        self._forward.run(registers)
        return registers, self.rank.draw

    def backward(self, registers: Registers, draw: int, seed: Array, wanted: set[str]) -> dict[str, Any]:
        """The gradients, as DTensors, of the `wanted` inputs and parameters."""
        script, weights, cluster = self.script, self.weights, self.weights.cluster
        self.rank.draw, closes = draw, weights.closes_window()
        if script.seed:
            seed = padded(script.program, script.program.outputs[0], seed)
            registers[script.seed.register] = self.rank.block_of(seed, script.seed)
        else:
            registers[script.backward[0].writes[0]] = whole(seed)

        def onward(name: str, term: Array) -> Journey:
            update = script.updates[name]
            if name not in wanted:
                return None
            if weights.is_stored_as_in(script, name):
                return (yield from weights.receive(name, update, term, closes))
            return cluster.as_dtensor((yield from along(update.inbound.hops, term)), update.state)

        gradients = self._backward.run(registers, onward)
        for name in script.program.graph.inputs:
            if terminal := script.outputs.get(f"{name}:grad"):
                gradients[name] = cluster.as_dtensor(registers[terminal.register], terminal)
        return gradients


def gathered(tensor: Any) -> Array:
    """A copy, since callers often change outputs in place, and the backward pass may need them as they were."""
    is_replicated = all(placement.is_replicate() for placement in tensor.placements)
    return (tensor.to_local() if is_replicated else tensor.full_tensor()).clone()


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: Step, *tensors: Array) -> tuple[Array, ...]:
        script, context.step = step.script, step
        context.registers, context.draw = step.forward(tensors)
        context.save_for_backward(*tensors)  # So that autograd notices if one changes before the backward pass.
        context.set_materialize_grads(False)
        outputs: list[Array] = []
        for name in script.program.graph.outputs:
            terminal = script.outputs[name]
            block = context.registers[terminal.register].detach()
            output = step.weights.cluster.as_dtensor(block, terminal)
            is_whole = not block.ndim or (step.gathers_output and not outputs) or name in script.program.padded
            outputs.append(unpadded(script.program, name, gathered(output)) if is_whole else output)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, seed: Array | None, *others: Array | None) -> tuple[Array | None, ...]:
        step, tensors = context.step, context.saved_tensors
        script = step.script
        if not script.backward and not script.seed:
            raise InputError("the plan has no backward pass. Plan with train=True.")
        if seed is None or any(other is not None for other in others):
            first = script.program.graph.outputs[0]
            raise InputError(f"the plan differentiates its first output, {first!r}, alone. Return the loss first.")
        if context.registers is None:
            raise InputError("the backward pass has run, and freed what it needs. Run the forward pass again.")
        if torch.is_grad_enabled():
            raise InputError("a plan has no second derivatives. Call backward without create_graph.")
        wanted = {name for name, needed in zip(script.sources, context.needs_input_grad[1:], strict=True) if needed}
        for name in wanted - script.program.graph.requires_grad:
            raise InputError(f"{name!r} needs a gradient, and the plan has none. Plan it with requires_grad.")
        registers, context.registers = context.registers, None
        gradients = step.backward(registers, context.draw, seed, wanted)
        found: list[Array | None] = []
        for name, tensor in zip(script.sources, tensors, strict=True):
            gradient = gradients.get(name) if name in wanted else None
            is_alike = isinstance(tensor, DTensor) and tensor.device_mesh == step.weights.cluster.device_mesh
            if gradient is not None and not is_alike:
                gradient = whole(gradient).to(tensor.device)
                gradient = DTensor.from_local(gradient, tensor.device_mesh) if isinstance(tensor, DTensor) else gradient
            found.append(gradient)
        return (None, *found)
