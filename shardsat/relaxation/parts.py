"""Which block each part of a step belongs to, and what belongs to none.

Leaving a term out only lowers a bound. So whatever a cut of the pipeline could change, or move to another rank, is
left out: what is made of constants for other blocks, and tensors that do more than pass to the next block.
"""

import bisect
from collections import defaultdict

import numpy as np

from shardsat.rules.ops.definition import Trait
from shardsat.space.offload import HostWork
from shardsat.space.problem import Problem
from shardsat.space.timeline import Schedule
from shardsat.step.cutting import readers
from shardsat.step.layers import layer_borders
from shardsat.step.program import Program


def starts_of(program: Program) -> list[int]:
    """The forward steps at which the relaxation's blocks start."""
    forward = sum(step.phase == "forward" for step in program.steps)
    return sorted({*(program.borders or layer_borders(program))} - {forward} | {0})


class BlockParts:
    def __init__(self, problem: Problem) -> None:
        self.starts = starts_of(problem.schedule.program)
        self.of_ports = [self.block_at(port.origin) for port in problem.schedule.ports]
        self._leave_out(problem)
        self._offloads_activations = "activations" in problem.placed.kinds
        self.host_work = self._sure_work(problem)

    def _sure_work(self, problem: Problem) -> list[HostWork]:
        """A weight that several blocks read counts once in each pass, since a cut may put the others elsewhere."""
        own = {each[:2]: each for each in problem.placed.work if problem.schedule.names[each.port] not in self.loose}
        return list(own.values())

    def block_at(self, origin: int) -> int:
        return bisect.bisect(self.starts, origin) - 1

    def before_deferring(self, schedule: Schedule) -> int:
        """The last point up to which the last block runs alike, whether or not its backward pass is split."""
        is_deferred = schedule.wiring.making(schedule.program.deferred) & (schedule.wiring.origin >= self.starts[-1])
        return int(schedule.points[is_deferred].min(initial=schedule.horizon)) - 1

    def pending(self, schedule: Schedule) -> list[int]:
        """A port for each activation that a deferred half reads. It is held in that size, at least, until then.

        Those of the last block are left out, since its own working memory counts as held once.
        """
        if self._offloads_activations:
            return []
        program, deferred, (source, target, _, _) = schedule.program, schedule.deferred_ports, schedule.move
        makers = {node.outputs[0]: node for node, _, _ in program.steps if node.signature.is_view and program.deferred}
        is_kept = ~deferred[source] & deferred[target] & np.equal(*np.take(self.of_ports, [source, target]))
        unheld, found = schedule.weights | schedule.gradients | program.unwritten | self.loose, {}
        resized = {*program.held_bytes, *program.saved_bytes}
        resized |= {name for name, original in program.remade.items() if original in resized}
        for port in source[is_kept].tolist():
            name = base = schedule.names[port]
            while base in makers and not makers[base].has(Trait.CHOOSES):
                base = makers[base].inputs[0]
            is_whole = program.types[name].nbytes == program.types[base].nbytes
            is_own = self.of_ports[port] < len(self.starts) - 1 and base not in resized
            if is_whole and is_own and unheld.isdisjoint((name, base)) and base not in program.graph.inputs:
                found[base] = port
        return list(found.values())

    def _leave_out(self, problem: Problem) -> None:
        program, made, used = problem.schedule.program, dict[str, int](), defaultdict(set)
        for (name, role, _), block in zip(problem.schedule.ports, self.of_ports, strict=True):
            if role in ("result", "held"):
                made[name] = block
            else:
                used[name].add(block)
        local, weights = program.locally_made(), program.weight_like()
        forward = (step for step in program.steps if step.phase == "forward")
        running = zip(forward, readers(program, self.starts, local)[1], strict=True)
        self.free = {step.node.outputs[0] for step, blocks in running if blocks != {self.block_at(step.origin)}}
        """The first results of the ops whose time is left out."""
        self.loose = {name for name in local - weights if used[name] - {made[name]}}
        self.loose |= {name for node, _, _ in program.steps if node.outputs[0] in self.free for name in node.outputs}
        """The tensors whose moves and memory are."""
        if not program.has_stages:
            self.free, self.loose = self.free - weights, self.loose - weights
            return
        passing = {name for name, blocks in used.items() if blocks in ({made[name] - 1}, {made[name] + 1})}
        wandering = {name for name, blocks in used.items() if blocks != {made[name]} and blocks} - passing
        self.loose |= wandering - set(program.graph.parameters)
        self.loose |= {f"{name}:grad" for name in wandering - weights}
        for node, phase, _ in reversed(program.steps):
            is_shared_term = any(
                name in wandering or (name in passing and name in problem.weights_and_gradients) for name in node.inputs
            )
            gathers = node.has(Trait.GATHERS_TERMS) and (is_shared_term or node.outputs[0] in self.loose)
            if phase == "backward" and gathers:
                self.free.add(node.outputs[0])
                self.loose.update(node.inputs)
