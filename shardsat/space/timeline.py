"""One fixed order for a step's ops and moves, and every place where a plan chooses a layout.

A tensor passes through these ports, with a move between each two:

    result -> held -> forward -> operands of forward ops
                         \\-> saved -> backward -> operands of backward ops

`forward` and `backward` let the uses in a pass share one move, and exist only where there is something to
share. An op's strategy sets the layouts of its operands and results; the other ports are free.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from shardsat.step.program import Pass, Program, Step

Role = Literal["operand", "result", "held", "forward", "saved", "backward", "update"]


class Port(NamedTuple):
    tensor: str
    role: Role
    origin: int
    """The forward step that it belongs with."""


class Move(NamedTuple):
    source: int
    target: int
    phase: Pass
    point: int


class Slot(NamedTuple):
    """A step's place in the schedule."""

    operands: tuple[int, ...]
    results: tuple[int, ...]
    point: int

    @property
    def ports(self) -> tuple[int, ...]:
        return self.operands + self.results


@dataclass
class Schedule:
    """Each op and each move has a point of its own, from 0 to `horizon` - 1. Point 0 is the start of the step."""

    program: Program
    ports: list[Port] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    stages: dict[tuple[str, Role], int] = field(default_factory=dict)
    """The free ports, by tensor and role."""
    state_ports: dict[str, int] = field(default_factory=dict)
    """For each trained parameter, the port whose layout its optimizer state has."""
    seed_point: int = 0
    update_point: int = 0
    horizon: int = 1

    @cached_property
    def chunks(self) -> list[int]:
        """For each port, the chunk of the pipeline that it is in."""
        if self.program.pipeline.ranks == 1:
            return [0] * len(self.ports)
        chunks = self.program.chunks()
        return [chunks[port.tensor] for port in self.ports]


def build_schedule(program: Program) -> Schedule:
    return _Scheduler(program).run()


class _Scheduler:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._schedule = Schedule(program)
        self._uses = Counter((name, step.phase) for step in program.steps for name in step.node.inputs)
        self._uses_left = self._uses.copy()
        self._sources = program.graph.parameters + program.graph.inputs
        made_forward = [name for step in program.steps if step.phase == "forward" for name in step.node.outputs]
        self._saved = {name for name in self._sources + made_forward if self._uses[name, "backward"]}

    def run(self) -> Schedule:
        program, schedule = self._program, self._schedule
        first_use = {name: step.origin for step in reversed(program.steps) for name in step.node.inputs}
        for name in self._sources + ([program.seed] if program.seed else []):
            schedule.stages[name, "held"] = self._port(name, "held", first_use.get(name, 0))
        for step in program.steps:
            self._add(step)
            if step.phase == "forward":
                schedule.seed_point = schedule.horizon
            if step.phase != "update":
                schedule.update_point = schedule.horizon
        return schedule

    def _add(self, step: Step) -> None:
        node, phase, origin = step
        schedule = self._schedule
        operands = tuple(self._onward(self._shared(name, step), "operand", phase, origin) for name in node.inputs)
        results = tuple(self._port(name, "result", origin) for name in node.outputs)
        schedule.slots.append(Slot(operands, results, self._tick()))
        if phase == "update":
            parameter = self._program.trained[node.inputs[0]]
            schedule.state_ports[parameter] = operands[0]
            schedule.moves.append(Move(results[0], schedule.stages[parameter, "held"], phase, self._tick()))
            return
        for name, result in zip(node.outputs, results, strict=True):
            schedule.stages[name, "held"] = self._onward(result, "held", phase, origin)
        if phase == "forward":
            for name in node.inputs:
                self._uses_left[name, phase] -= 1
            for name in dict.fromkeys(node.inputs + node.outputs):
                if name in self._saved and not self._uses_left[name, phase]:
                    last_copy = schedule.stages.get((name, "forward"), schedule.stages[name, "held"])
                    schedule.stages[name, "saved"] = self._onward(last_copy, "saved", phase, origin)

    def _shared(self, name: str, step: Step) -> int:
        """The port that this pass's uses of a tensor start from."""
        stages, phase = self._schedule.stages, step.phase
        if (name, phase) not in stages:
            saved = name in self._saved
            start = stages[name, "saved" if saved and phase == "backward" else "held"]
            # Saving counts as a forward use: what a forward op gathered can be kept without a second gather.
            if self._uses[name, phase] + (saved and phase == "forward") < 2:
                return start
            stages[name, phase] = self._onward(start, phase, phase, step.origin)
        return stages[name, phase]

    def _onward(self, source: int, role: Role, phase: Pass, origin: int) -> int:
        target = self._port(self._schedule.ports[source].tensor, role, origin)
        self._schedule.moves.append(Move(source, target, phase, self._tick()))
        return target

    def _port(self, tensor: str, role: Role, origin: int) -> int:
        self._schedule.ports.append(Port(tensor, role, origin))
        return len(self._schedule.ports) - 1

    def _tick(self) -> int:
        self._schedule.horizon += 1
        return self._schedule.horizon - 1
