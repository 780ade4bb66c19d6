"""A pipelined plan's step on `torch.distributed.pipelining`: each chunk is a stage, and the schedule is torch's own."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from shardsat.runtime.blocks import region
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal, Update
from shardsat.torch.cluster import Cluster
from shardsat.torch.collectives import Journey, along
from shardsat.torch.rank import Rank
from shardsat.torch.streams import Pass, Registers, in_buckets

_ALIGNMENT = 8


class Stages:
    """This process's chunks. `load` and `keep` are given a tensor's name and a microbatch."""

    def __init__(self, script: Script, cluster: Cluster, floats: str | None) -> None:
        ranks, interleave, _ = script.program.pipeline
        self.script = script
        self.cluster = cluster
        self.rank = Rank(script, cluster, floats)
        self.updates: dict[str, Update] = {
            name: script.updates[own]
            for name, holders in script.holders.items()
            for own in holders[::-1]
            if self.has(own)
        }
        """By the names of the weights that are trained here."""
        self._sharing = {name: cluster.across(map(self.owner, holders)) for name, holders in script.holders.items()}
        self._chunks = [_Chunk(self, chunk) for chunk in range(cluster.stage, ranks * interleave, ranks)]
        self._sends: list[Any] | None = [] if interleave > 1 else None
        stages = [self._stage(each) for each in self._chunks]
        settings = {
            "n_microbatches": script.program.microbatches,
            "loss_fn": lambda end, _: end.sum(),
            "scale_grads": False,
        }
        self._schedule = (
            ScheduleInterleaved1F1B(stages, **settings) if interleave > 1 else _Alternating(stages[0], **settings)
        )
        self.sums: dict[str, Array] = {}
        self.load: Callable[[str, int], Array]
        self.keep: Callable[[str, int, Array], None]
        self.first_draw = 0

    def has(self, name: str) -> bool:
        return self.owner(name) == self.cluster.stage

    def owner(self, name: str) -> int:
        return self.script.chunk_of[name] % self.script.program.pipeline.ranks

    def _stage(self, chunk: "_Chunk") -> Any:
        device, (ranks, interleave, _) = self.rank.library.device, self.script.program.pipeline
        given, made = (torch.empty(size, device=device, requires_grad=True) for size in chunk.message_sizes)
        given = given if chunk.number else given.detach()
        stage = _Stage(chunk, chunk.number, ranks * interleave, device, given, made, group=self.cluster.across_stages)
        stage.sends = self._sends
        return stage

    def step(
        self, load: Callable[[str, int], Array], keep: Callable[[str, int, Array], None], draw: int, trains: bool = True
    ) -> Registers:
        """Returns the gradients of `updates`, over all microbatches and copies, in their states' registers."""
        count = self.script.program.microbatches
        self.load, self.keep, self.first_draw, self.sums = load, keep, draw * count, {}
        for chunk in self._chunks:
            chunk.start(trains)
        # The schedule cuts its arguments into microbatches. The real inputs go to whichever chunks read them.
        tickets = torch.zeros(count, device=self.rank.library.device)
        with torch.set_grad_enabled(trains):
            run = self._schedule.step if trains else self._schedule.eval
            run(*([tickets] if self.cluster.stage == 0 else []), target=tickets)
        while self._sends:
            self._sends.pop()[0].wait()
        registers, self.sums = self.sums, {}
        own = [name for name in self.script.updates if self.has(name)] if trains else []
        journeys = [
            (along(self.script.updates[name].inbound.hops, registers[name]), registers[name].nbytes) for name in own
        ]
        registers.clear()
        states = dict(zip(own, in_buckets(self.cluster, journeys), strict=True))
        return {update.state.register: self._total(name, states) for name, update in self.updates.items() if trains}

    def _total(self, name: str, states: dict[str, Array]) -> Array:
        first, *others = (states.pop(holder) for holder in self.script.holders[name] if self.has(holder))
        total = sum(others, first)
        if self._sharing[name] is not None:
            distributed.all_reduce(total := total.clone(), group=self._sharing[name])
        return total

    def add_up(self, name: str, term: Array) -> Journey:
        self.sums[name] = self.sums[name] + term if name in self.sums else term
        return (yield from along([], None))


class _Stage(PipelineStage):  # type: ignore[misc]
    """Torch would keep each message for long. Here one lasts until it is sent, and from its receive to its pass."""

    sends: list[Any] | None = None
    """Those under way, each with its ops. The interleaved schedule would keep them all until the step ends."""

    def get_fwd_send_ops(self, microbatch: int) -> Any:
        ops = super().get_fwd_send_ops(microbatch)
        for output in self.fwd_cache[microbatch][0] if ops else ():  # Autograd needs only its shape.
            output.data = output.new_empty(1).expand_as(output)
        return self._left_to_the_schedule(ops)

    def get_bwd_send_ops(self, microbatch: int) -> Any:
        return self._left_to_the_schedule(super().get_bwd_send_ops(microbatch))

    def _left_to_the_schedule(self, ops: list[Any]) -> list[Any]:
        if self.sends is None or not ops:
            return ops
        self.sends[:] = [each for each in self.sends if not each[0].is_completed()]
        self.sends += [(work, ops) for work in distributed.batch_isend_irecv(ops)]
        return []

    def _setup_forward_recv_info(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_forward_recv_info(*args, **kwargs)
        _release(*self.args_recv_info.values())

    def _create_grad_recv_info(self, *args: Any, **kwargs: Any) -> Any:
        _release(receives := super()._create_grad_recv_info(*args, **kwargs))
        return receives

    def _get_recv_ops(self, receives: Any) -> Any:
        for each in receives:
            if each.buffer is not None:
                each.buffer = each.buffer.new_empty(each.tensor_meta.shape)
        return super()._get_recv_ops(receives)

    def _retrieve_recv_activations(self, microbatch: int) -> Any:
        arrived = super()._retrieve_recv_activations(microbatch)
        _release(self.args_recv_info[microbatch])
        return arrived

    def _retrieve_recv_grads(self, microbatch: int) -> Any:
        arrived = super()._retrieve_recv_grads(microbatch)
        _release(self.grad_recv_info[microbatch])
        return arrived


def _release(*microbatches: Any) -> None:
    for each in itertools.chain(*microbatches):
        if each.buffer is not None:  # Torch takes None to mean that nothing arrives.
            each.buffer = each.buffer.new_empty(0)


class _Alternating(Schedule1F1B):  # type: ignore[misc]
    """1F1B, without torch's refusal of fewer microbatches than ranks. Its passes need no such thing."""

    __init__ = PipelineScheduleSingle.__init__


class _Chunk(torch.nn.Module):  # type: ignore[misc]
    """All that crosses a cut travels as the bytes of one message, so torch needs to know none of its dtypes."""

    def __init__(self, stages: Stages, number: int) -> None:
        super().__init__()
        script = stages.script
        self.number = number
        self._stages = stages
        self._legs = forward, backward = script.legs[number, "forward"], script.legs[number, "backward"]
        cuts = ((forward.arriving, backward.leaving), (forward.leaving, backward.arriving))
        self.message_sizes = [max(1, *(self._offsets(each)[-1] // 4 for each in cut)) for cut in cuts]
        """In floats, at the cut before it and at the one after. A gradient must have its tensor's size."""
        self._sources, self._outputs = (
            {name: each for name, each in terminals.items() if script.chunk_of[name] == number}
            for terminals in (script.sources, script.outputs)
        )
        self._passes = [Pass(script, stages.rank, each.instructions) for each in self._legs]
        self.start(trains=True)

    def start(self, trains: bool) -> None:
        self._microbatches, self._trains = itertools.count(), trains

    def forward(self, message: Array) -> Array:
        anchor = torch.zeros((), requires_grad=self._trains)  # So that autograd visits even the first chunk.
        return _Pass.apply(self, next(self._microbatches), anchor, message)

    def run_forward(self, microbatch: int, message: Array) -> tuple[Registers, Array]:
        sources, outputs = self._sources, self._outputs
        registers = {each.register: self._stages.load(name, microbatch) for name, each in sources.items()}
        leaving = self._run(False, microbatch, registers, message)
        for name in filter(outputs.__contains__, self._stages.script.program.graph.outputs):
            self._stages.keep(name, microbatch, registers[outputs[name].register])
        return registers, leaving

    def run_backward(self, microbatch: int, registers: Registers, message: Array) -> Array:
        stages, script, outputs = self._stages, self._stages.script, self._outputs
        if script.seed and (seed := script.program.seed) and script.chunk_of[seed] == self.number:
            registers[script.seed.register] = stages.load(seed, microbatch)
        leaving = self._run(True, microbatch, registers, message)
        for name in itertools.filterfalse(script.program.graph.outputs.__contains__, outputs):
            stages.keep(name, microbatch, registers[outputs[name].register])
        return leaving

    def _run(self, is_backward: bool, microbatch: int, registers: Registers, message: Array) -> Array:
        rank, leg, size = self._stages.rank, self._legs[is_backward], self.message_sizes[not is_backward]
        rank.draw = self._stages.first_draw + microbatch
        registers.update(zip((each.register for each in leg.arriving), self._parts(message, leg.arriving), strict=True))
        self._passes[is_backward].run(registers, self._stages.add_up)
        leaving = torch.zeros(size, device=rank.library.device)
        for terminal, part in zip(leg.leaving, self._parts(leaving, leg.leaving), strict=True):
            part.copy_(registers.pop(terminal.register))
        return leaving

    def _parts(self, message: Array, terminals: list[Terminal]) -> list[Array]:
        if not terminals:  # The loss hands down a gradient of its own making, which means nothing.
            return []
        raw, forms = message.detach().contiguous().view(torch.uint8), map(self._form, terminals)
        return [
            raw[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for start, (shape, dtype) in zip(self._offsets(terminals), forms, strict=False)
        ]

    def _form(self, terminal: Terminal) -> tuple[list[int], Any]:
        rank = self._stages.rank
        part = region(terminal.tensor.shape, terminal.layout, rank.cluster.mesh, rank.cluster.place)
        return [span.size for span in part], rank.library.dtype(terminal.tensor.dtype)

    def _offsets(self, terminals: list[Terminal]) -> list[int]:
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in map(self._form, terminals))
        return list(itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))


class _Pass(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, chunk: _Chunk, microbatch: int, _: Array, message: Array) -> Array:
        context.chunk, context.microbatch = chunk, microbatch
        context.registers, leaving = chunk.run_forward(microbatch, message)
        return leaving

    @staticmethod
    def backward(context: Any, message: Array) -> tuple[Array | None, ...]:
        registers, context.registers = context.registers, None
        leaving = context.chunk.run_backward(context.microbatch, registers, message)
        return None, None, None, leaving if context.chunk.number else None
