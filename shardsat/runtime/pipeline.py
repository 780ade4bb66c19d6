"""A whole step on the simulator, which has one set of devices for each rank of a pipeline."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardsat.pipeline.schedule import Action
from shardsat.runtime.batches import microbatches_of, put_together
from shardsat.runtime.evaluate import counts_of
from shardsat.runtime.instructions import execute
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script
from shardsat.runtime.simulator import Sharded, Simulator, Watcher


class Simulated(NamedTuple):
    results: dict[str, Array]
    ranks: list[Simulator]
    """With what each has sent and held."""

    @property
    def bytes_sent(self) -> int:
        return max(each.bytes_sent for each in self.ranks)

    @property
    def peak_bytes(self) -> int:
        return max(each.peak_bytes for each in self.ranks)


def simulate(script: Script, arrays: Mapping[str, Array], draw: int = 0, watch: Watcher | None = None) -> Simulated:
    ranks = [Simulator(script.mesh, watch) for _ in range(script.program.pipeline.ranks)]
    counts = counts_of(script.program, arrays.__getitem__)
    for rank in ranks:
        rank.counts = counts
    if len(ranks) == 1:
        return Simulated(ranks[0].run(script, arrays, draw), ranks)
    return Simulated(_Step(script, ranks, arrays, draw).run(), ranks)


class _Step:
    """Each rank runs its passes in the order of its schedule. What is on its way between two counts for neither."""

    def __init__(self, script: Script, ranks: list[Simulator], arrays: Mapping[str, Array], draw: int) -> None:
        self._script = script
        self._ranks = ranks
        self._arrays = microbatches_of(script.program, arrays)
        self._first_draw = draw * len(self._arrays)
        self._waiting: dict[tuple[int, int], tuple[dict[int, Sharded], list[Sharded]]] = {}
        """By chunk and microbatch, between two of its passes: the registers, and the inputs."""
        self._on_the_way: dict[int, list[list[Array]]] = defaultdict(list)
        """By microbatch."""
        self._lasting: dict[int, Sharded] = {}
        """The weights, and the gradients so far."""
        self._outputs: list[dict[str, Array]] = [{} for _ in self._arrays]

    def _rank_of(self, name: str) -> Simulator:
        return self._ranks[self._script.rank_of(name)]

    def run(self) -> dict[str, Array]:
        script = self._script
        for name in script.program.graph.parameters:
            terminal = script.sources[name]
            self._lasting[terminal.register] = self._rank_of(name).load(name, terminal, self._arrays[0][name])
        for name, update in script.updates.items():
            self._rank_of(name).reserve({name: update})
        for action in script.program.pipeline.in_running_order():
            self._run_pass(action)
        return put_together(script.program, self._outputs) | self._update()

    def _run_pass(self, action: Action) -> None:
        script, (chunk, phase, microbatch) = self._script, action
        leg, rank = script.legs[chunk, phase], self._ranks[script.program.pipeline.owner(chunk)]
        rank.draw = self._first_draw + microbatch
        registers, inputs = self._waiting.pop((chunk, microbatch), ({}, []))
        for name, terminal in script.entering.items():
            if script.chunk_of[name] == chunk and phase == ("backward" if name == script.program.seed else "forward"):
                if terminal.register not in self._lasting:
                    inputs.append(rank.load(None, terminal, self._arrays[microbatch][name]))
                registers[terminal.register] = self._lasting.get(terminal.register) or inputs[-1]
        sums = [each.gradient.register for name, each in script.updates.items() if script.chunk_of[name] == chunk]
        sums = sums if phase != "forward" else []
        registers |= {register: self._lasting[register] for register in sums if register in self._lasting}
        for terminal, blocks in zip(
            leg.arriving, self._on_the_way.pop(microbatch) if leg.arriving else [], strict=True
        ):
            registers[terminal.register] = rank.hold(blocks, terminal.tensor.item_bytes)
        execute(leg.instructions, rank, registers)
        for terminal in leg.leaving:
            self._on_the_way[microbatch].append(blocks := registers.pop(terminal.register).blocks)
            rank.bytes_to_other_stages += blocks[0].size * terminal.tensor.item_bytes
        self._lasting |= {register: registers.pop(register) for register in sums if register in registers}
        if phase != script.program.pipeline.phases[-1]:
            self._waiting[chunk, microbatch] = registers, inputs
            return
        for name, terminal in script.outputs.items():
            if script.chunk_of[name] == chunk:
                self._outputs[microbatch][name] = rank.fetch(registers[terminal.register], terminal)

    def _update(self) -> dict[str, Array]:
        """A weight's copies first add up their gradients, each in its optimizer's layout."""
        script, registers, found = self._script, self._lasting, {}
        for name, holders in script.holders.items():
            for holder in holders:
                execute([script.updates[holder].inbound], self._rank_of(holder), registers)
            terms = [registers[script.updates[holder].state.register].blocks for holder in holders]
            total = [np.asarray(functools.reduce(np.add, own)) for own in zip(*terms, strict=True)]
            for holder in holders:
                rank, (_, step, outbound, _, state, arrival, _) = self._rank_of(holder), script.updates[holder]
                rank.bytes_to_other_stages += (len(holders) - 1) * total[0].size * state.tensor.item_bytes
                registers[state.register] = registers[state.register]._replace(blocks=total)
                execute([step, outbound], rank, registers)
                found[f"{name}:grad"] = rank.fetch(registers.pop(arrival.register), arrival)
        return found
