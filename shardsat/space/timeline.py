"""One fixed order for a step's ops and moves, and every place where a plan chooses a layout.

A tensor passes through these ports, with a move between each two:

    result -> held -> forward -> operands of forward ops
                         \\-> saved -> backward -> operands of backward ops

`forward` and `backward` let the uses in a pass share one move, and exist only where there is something to
share. An op's strategy sets the layouts of its operands and results; the other ports are free.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from shardsat.base.arrays import NONE, borders_of, first_of_each, highest, picked, spans
from shardsat.base.jit import Flags, Ints
from shardsat.step.layers import block_starts
from shardsat.step.program import Pass, Program, Step, Stretch
from shardsat.step.traffic import purposes
from shardsat.step.wiring import BACKWARD, FORWARD, PASSES, UPDATE, WEIGHT, Wiring

Role = Literal["operand", "result", "held", "forward", "saved", "backward", "update"]
ROLES: tuple[Role, ...] = get_args(Role)
OPERAND, RESULT, HELD, SAVED = map(ROLES.index, ("operand", "result", "held", "saved"))
_SHARED = np.array([ROLES.index(phase) for phase in PASSES])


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


class PortColumns(NamedTuple):
    tensor: Ints
    role: Ints
    origin: Ints


class MoveColumns(NamedTuple):
    source: Ints
    target: Ints
    phase: Ints
    point: Ints


@dataclass(eq=False)
class Schedule:
    """Each op and each move has a point of its own, from 0 to `horizon` - 1. Point 0 is the start of the step.

    It is kept as arrays. The lists are made when they are first read, which takes long for a model of many layers.
    """

    program: Program
    wiring: Wiring
    port: PortColumns
    move: MoveColumns
    operand_ports: Ints
    result_ports: Ints
    """In the order of the wiring's operands and results."""
    points: Ints
    """By step."""
    free: Ints
    """By role and tensor, the free port, or NONE."""
    seed_point: int
    weight_point: int
    """Where the second halves of a split backward pass start."""
    update_point: int
    horizon: int

    @cached_property
    def names(self) -> list[str]:
        """By port, its tensor."""
        return picked(self.wiring.names, self.port.tensor)

    @cached_property
    def ports(self) -> list[Port]:
        return list(map(Port, self.names, picked(ROLES, self.port.role), self.port.origin.tolist()))

    @cached_property
    def moves(self) -> list[Move]:
        return self.moves_at(slice(None))

    def moves_at(self, chosen: Ints | Flags | slice) -> list[Move]:
        source, target, phase, point = (column[chosen] for column in self.move)
        return list(map(Move, source.tolist(), target.tolist(), picked(PASSES, phase), point.tolist()))

    @cached_property
    def slots(self) -> list[Slot]:
        return self._slots_at(np.arange(len(self.points)))

    def steps_at(self, chosen: Flags) -> Iterator[tuple[Step, Slot]]:
        steps = np.flatnonzero(chosen)
        return zip(picked(self.program.steps, steps), self._slots_at(steps), strict=True)

    def operand_port(self, step: int, place: int) -> int:
        return self.operand_ports.item(self.wiring.operands.borders.item(step) + place)

    def _slots_at(self, steps: Ints) -> list[Slot]:
        sides = []
        for ends, ports in ((self.wiring.operands, self.operand_ports), (self.wiring.results, self.result_ports)):
            own, borders = tuple(ports[ends.of(steps)].tolist()), borders_of(np.diff(ends.borders)[steps]).tolist()
            sides.append([own[start:stop] for start, stop in itertools.pairwise(borders)])
        return list(map(Slot, *sides, self.points[steps].tolist()))

    @cached_property
    def step_ports(self) -> tuple[Ints, Ints]:
        """The ports of all steps end to end, and where each step's start."""
        ports = np.flatnonzero((self.port.role == OPERAND) | (self.port.role == RESULT))
        return ports, self.wiring.operands.borders + self.wiring.results.borders

    @cached_property
    def free_ports(self) -> Ints:
        return np.flatnonzero((self.port.role != OPERAND) & (self.port.role != RESULT))

    @cached_property
    def stages(self) -> dict[tuple[str, Role], int]:
        """The free ports, by tensor and role."""
        ports = self.free_ports
        keys = zip(picked(self.names, ports), picked(ROLES, self.port.role[ports]), strict=True)
        return dict(zip(keys, ports.tolist(), strict=True))

    def stage(self, name: str, role: Role) -> int | None:
        """One of those, if there is such a port."""
        number = self.wiring.numbers.get(name)
        return None if number is None or (port := self.free.item(ROLES.index(role), number)) == NONE else port

    def held(self, name: str) -> int:
        return self.free.item(HELD, self.wiring.numbers[name])

    @cached_property
    def state_ports(self) -> dict[str, int]:
        """For each trained parameter, the port whose layout its optimizer state has."""
        ports = self.operand_ports[self.wiring.operands.firsts[self.wiring.phase == UPDATE]].tolist()
        return {self.program.trained[self.names[port]]: port for port in ports}

    @cached_property
    def port_chunks(self) -> Ints:
        """For each port, the chunk of the pipeline that it is in."""
        is_cut = self.program.pipeline.ranks > 1
        return self.wiring.chunks[self.port.tensor] if is_cut else np.zeros_like(self.port.tensor)

    @cached_property
    def chunks(self) -> list[int]:
        chunks: list[int] = self.port_chunks.tolist()
        return chunks

    @cached_property
    def step_chunks(self) -> tuple[Ints, Ints]:
        """By step, the chunks of its first port and of its last. Those of a send differ."""
        ports, borders = self.step_ports
        return self.port_chunks[ports[borders[:-1]]], self.port_chunks[ports[borders[1:] - 1]]

    @cached_property
    def blocks(self) -> Ints:
        """By step, how many blocks start at its origin or before."""
        return self.blocks_at(self.wiring.origin)

    def blocks_at(self, origins: Ints) -> Ints:
        return np.searchsorted(self._block_starts, origins, side="right")

    @cached_property
    def _block_starts(self) -> list[int]:
        return block_starts(self.program)

    @cached_property
    def weights(self) -> set[str]:
        return self.program.weight_like()

    @cached_property
    def gradients(self) -> set[str]:
        return self.program.gradient_like()

    @cached_property
    def purposes(self) -> Ints:
        """By tensor."""
        return purposes(self.program, self.wiring, self.weights | self.gradients)

    @cached_property
    def step_stretches(self) -> Ints:
        return self.stretches(self.wiring.phase, self.points)

    def stretches(self, phases: Ints, points: Ints) -> Ints:
        return np.where((phases == BACKWARD) & (points >= self.weight_point), WEIGHT, phases)

    def stretch(self, phase: Pass, point: int) -> Stretch:
        return "weight" if phase == "backward" and point >= self.weight_point else phase

    @cached_property
    def deferred_ports(self) -> Flags:
        """Those that only the ops of the second half need, also where the step keeps them in their usual places."""
        wiring, (tensor, role, _) = self.wiring, self.port
        is_deferred, flags = wiring.making(self.program.deferred), wiring.among(self.program.deferred)[tensor]
        flags[self.operand_ports] = is_deferred[wiring.operands.step]
        early = wiring.operands.tensor[((wiring.phase == BACKWARD) & ~is_deferred)[wiring.operands.step]]
        flags |= (role == _SHARED[BACKWARD]) & ~np.isin(tensor, early)
        return flags

    def moving(self, tensors: Flags) -> Flags:
        """By move, whether it moves one of them."""
        return tensors[self.port.tensor[self.move.target]]


def build_schedule(program: Program) -> Schedule:
    return _Scheduler(program).run()


class _Scheduler:
    """A step's ports are, in order: those of each operand, its results, where it holds them, and what it saves."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._wiring = wiring = Wiring(program)
        self._operands, self._results, tensors = wiring.operands, wiring.results, len(wiring.names)
        graph = program.graph
        self._sources = wiring.tensors(graph.parameters + graph.inputs + ([program.seed] if program.seed else []))
        use = wiring.phase[self._operands.step] * tensors + self._operands.tensor
        uses = np.bincount(use, minlength=len(PASSES) * tensors).reshape(len(PASSES), tensors)
        is_forward = np.append(wiring.phase == FORWARD, False)[wiring.maker]
        self._is_saved = (is_forward | wiring.among(graph.parameters + graph.inputs)) & (uses[BACKWARD] > 0)
        # Saving counts as a forward use: what a forward op gathered can be kept without a second gather.
        uses[FORWARD] += self._is_saved
        self._opens = (uses.ravel()[use] > 1) & (first_of_each(uses.size, use)[use] == np.arange(len(use)))
        """By operand, whether the port that its pass's uses share comes before it."""
        self._saved, self._saver = self._savings()

    def _savings(self) -> tuple[Ints, Ints]:
        """The saved tensors in order, and the last forward step that touches each."""
        wiring = self._wiring
        tensor, step = map(np.concatenate, zip(self._operands[:2], self._results[:2], strict=True))
        own = np.flatnonzero(self._is_saved[tensor] & (wiring.phase[step] == FORWARD))
        own = own[highest(len(wiring.names), tensor[own], step[own])[tensor[own]] == step[own]]
        own = own[first_of_each(len(wiring.names), tensor[own])[tensor[own]] == np.arange(len(own))]
        own = own[np.argsort(step[own], kind="stable")]
        return tensor[own], step[own]

    def run(self) -> Schedule:
        wiring, operands, results, saved = self._wiring, self._operands, self._results, self._saved
        phase, origin, is_update = wiring.phase, wiring.origin, wiring.phase == UPDATE
        before = borders_of(1 + self._opens)
        arriving, made = np.diff(before[operands.borders]), np.diff(results.borders)
        saving = np.bincount(self._saver, minlength=len(phase))
        starts = len(self._sources) + borders_of(arriving + made + made * ~is_update + saving)
        ticks = 1 + borders_of(arriving + 1 + made + saving)
        reading = (starts[:-1] - before[operands.firsts])[operands.step] + before[1:] - 1
        making = spans(starts[:-1] + arriving, made)
        keeping, stays = spans(starts[1:] - saving, saving), ~is_update[results.step]
        holding, sharing = (making + made[results.step])[stays], reading[self._opens] - 1

        port = PortColumns(*np.empty((3, starts[-1]), dtype=np.int64))
        free, read_in = np.full((len(ROLES), len(wiring.names)), NONE), phase[operands.step]
        for ports, tensors, role, step in (
            (np.arange(len(self._sources)), self._sources, HELD, wiring.first_reader[self._sources]),
            (reading, operands.tensor, OPERAND, operands.step),
            (sharing, operands.tensor[self._opens], _SHARED[read_in[self._opens]], operands.step[self._opens]),
            (making, results.tensor, RESULT, results.step),
            (holding, results.tensor[stays], HELD, results.step[stays]),
            (keeping, saved, SAVED, self._saver),
        ):
            port.tensor[ports], port.role[ports], port.origin[ports] = tensors, role, np.append(origin, 0)[step]
            free[role, tensors] = ports
        free[[OPERAND, RESULT]] = NONE

        source = np.full(starts[-1], NONE)
        is_from_saved = self._is_saved[operands.tensor] & (read_in == BACKWARD)
        start, shared = (
            free[np.where(is_from_saved, SAVED, HELD), operands.tensor],
            free[_SHARED[read_in], operands.tensor],
        )
        source[reading], source[sharing] = np.where(shared == NONE, start, shared), start[self._opens]
        source[holding], source[keeping] = making[stays], np.maximum(free[HELD, saved], free[_SHARED[FORWARD], saved])
        # An update's one result moves into its parameter, and every other move makes a port.
        changes = making[~stays]
        source[changes] = changes
        targets = np.flatnonzero(source != NONE)
        sources, counts, points = source[targets], arriving + made + saving, ticks[:-1] + arriving
        gradients = picked(wiring.names, operands.tensor[operands.firsts[is_update]])
        targets[sources == targets] = free[HELD, wiring.tensors(map(self._program.trained.__getitem__, gradients))]
        move = MoveColumns(sources, targets, np.repeat(phase, counts), np.delete(np.arange(1, ticks[-1]), points - 1))
        seed_point, update_point = (int(ticks[1:][each].max(initial=0)) for each in (phase == FORWARD, ~is_update))
        is_deferred = wiring.making(self._program.deferred) & self._program.pipeline.splits_backward
        marks = seed_point, int(ticks[:-1][is_deferred].min(initial=update_point)), update_point, int(ticks[-1])
        return Schedule(self._program, wiring, port, move, reading, making, points, free, *marks)
