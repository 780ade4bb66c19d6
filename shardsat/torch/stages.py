"""A pipelined plan's step. Each process runs the passes of its chunks, in the order of the plan's schedule.

All processes post their sends and receives in one order, in which each follows the pass that makes its message. So
the earliest that is unfinished always has both of its ends ready, and no schedule can deadlock.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from shardsat.pipeline.schedule import Action
from shardsat.runtime.blocks import region
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal, Update
from shardsat.torch.cluster import Cluster
from shardsat.torch.collectives import Journey, along
from shardsat.torch.rank import Rank
from shardsat.torch.streams import Pass, Registers, in_buckets

_ALIGNMENT = 8

Load = Callable[[str, int], Array]
Keep = Callable[[str, int, Array], None]
"""Both are given a tensor's name and a microbatch."""


class Stages:
    """This process's chunks."""

    def __init__(self, script: Script, cluster: Cluster, floats: str | None) -> None:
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
        self._sharing = {name: cluster.across(map(script.rank_of, own)) for name, own in script.holders.items()}
        self._pipeline = pipeline = script.program.pipeline
        self._passes = {
            (chunk, phase): Pass(script, self.rank, script.legs[chunk, phase].instructions)
            for chunk, phase in itertools.product(pipeline.chunks_of(cluster.stage), pipeline.phases)
        }
        self._sources, self._outputs = (
            {
                chunk: {name: each for name, each in ends.items() if script.chunk_of[name] == chunk}
                for chunk, _ in self._passes
            }
            for ends in (script.sources, script.outputs)
        )
        self._order = [
            each
            for each in pipeline.in_running_order()
            if each[:2] in self._passes or (script.legs[each[:2]].leaving and _reader(each)[:2] in self._passes)
        ]
        """Its own passes, and those of others that send to it."""
        self._sums: dict[str, Array] = {}

    def has(self, name: str) -> bool:
        return self.script.rank_of(name) == self.cluster.stage

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def step(self, load: Load, keep: Keep, draw: int, trains: bool = True) -> Registers:
        """Returns the gradients of `updates`, over all microbatches and copies, in their states' registers."""
        self._sums = {}
        post, waiting = _Post(self.rank), dict[tuple[int, int], Registers]()
        for action in (each for each in self._order if trains or each.phase == "forward"):
            leg, key = self.script.legs[action[:2]], (action.chunk, action.microbatch)
            if action[:2] not in self._passes:
                post.expect(_reader(action), leg.leaving, self._pipeline.owner(action.chunk))
                continue
            self.rank.draw = draw * self._pipeline.microbatches + action.microbatch
            waiting.setdefault(key, {}).update(post.collect(action, leg.arriving))
            self._run(action, waiting[key], load, keep)
            if leg.leaving:
                post.send(reader := _reader(action), leg.leaving, waiting[key], self._pipeline.owner(reader.chunk))
            if not trains or action.phase == self._pipeline.phases[-1]:
                del waiting[key]
        post.finish()
        return self._gradients() if trains else {}

    def _run(self, action: Action, registers: Registers, load: Load, keep: Keep) -> None:
        script, (chunk, phase, microbatch) = self.script, action
        if phase == "forward":
            registers.update((each.register, load(name, microbatch)) for name, each in self._sources[chunk].items())
        elif phase == "backward" and script.seed and (seed := script.program.seed) and script.chunk_of[seed] == chunk:
            registers[script.seed.register] = load(seed, microbatch)
        self._passes[chunk, phase].run(registers, self._add_up)
        for name, terminal in self._outputs[chunk].items():
            if phase == ("forward" if name in script.program.graph.outputs else self._pipeline.phases[-1]):
                keep(name, microbatch, registers[terminal.register])

    def _add_up(self, name: str, term: Array) -> Journey:
        self._sums[name] = self._sums[name] + term if name in self._sums else term
        return (yield from along([], None))

    def _gradients(self) -> Registers:
        sums, self._sums = self._sums, {}
        own = [name for name in self.script.updates if self.has(name)]
        journeys = [(along(self.script.updates[name].inbound.hops, sums[name]), sums[name].nbytes) for name in own]
        sums.clear()
        states = dict(zip(own, in_buckets(self.cluster, journeys), strict=True))
        return {update.state.register: self._total(name, states) for name, update in self.updates.items()}

    def _total(self, name: str, states: dict[str, Array]) -> Array:
        first, *others = (states.pop(holder) for holder in self.script.holders[name] if self.has(holder))
        total = sum(others, first)
        if self._sharing[name] is not None:
            distributed.all_reduce(total := total.clone(), group=self._sharing[name])
        return total


def _reader(action: Action) -> Action:
    return action._replace(chunk=action.chunk + (1 if action.phase == "forward" else -1))


class _Post:
    """One step's messages. All that crosses a cut travels as the bytes of one."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._group = rank, rank.cluster.across_stages
        self._arriving: dict[Action, tuple[Array, Any]] = {}
        """By the pass that reads it, with its work unless it comes from this process."""
        self._leaving: dict[str, tuple[Array, Any]] = {}
        """The latest in each direction."""

    def expect(self, reader: Action, terminals: list[Terminal], stage: int) -> None:
        message = self._blank(terminals)
        self._arriving[reader] = message, distributed.irecv(message, group=self._group, group_src=stage)

    def collect(self, reader: Action, terminals: list[Terminal]) -> Registers:
        if not terminals:
            return {}
        message, work = self._arriving.pop(reader)
        if work is not None:
            work.wait()
        return dict(zip((each.register for each in terminals), self._parts(message, terminals), strict=True))

    def send(self, reader: Action, terminals: list[Terminal], registers: Registers, stage: int) -> None:
        if reader.phase in self._leaving:
            self._leaving.pop(reader.phase)[1].wait()
        message = self._blank(terminals)
        for terminal, part in zip(terminals, self._parts(message, terminals), strict=True):
            part.copy_(registers.pop(terminal.register))
        if stage == self._rank.cluster.stage:
            self._arriving[reader] = message, None
        else:
            self._leaving[reader.phase] = message, distributed.isend(message, group=self._group, group_dst=stage)

    def finish(self) -> None:
        for _, work in self._leaving.values():
            work.wait()

    def _blank(self, terminals: list[Terminal]) -> Array:
        return torch.empty(self._offsets(terminals)[-1], dtype=torch.uint8, device=self._rank.library.device)

    def _parts(self, message: Array, terminals: list[Terminal]) -> list[Array]:
        return [
            message[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for start, (shape, dtype) in zip(self._offsets(terminals), map(self._form, terminals), strict=False)
        ]

    def _form(self, terminal: Terminal) -> tuple[list[int], Any]:
        rank = self._rank
        part = region(terminal.tensor.shape, terminal.layout, rank.cluster.mesh, rank.cluster.place)
        return [span.size for span in part], rank.library.dtype(terminal.tensor.dtype)

    def _offsets(self, terminals: list[Terminal]) -> list[int]:
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in map(self._form, terminals))
        return list(itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))
