"""A plan as straight-line code that every device runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardsat.base.errors import InputError
from shardsat.planning.reopen import Reopened, Unsound, reopen
from shardsat.planning.result import Plan
from shardsat.runtime.batches import over_microbatches
from shardsat.runtime.instructions import Compute, Devices, Instruction, Transfer, Value, execute
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.step.program import Pass, Program


class Terminal(NamedTuple):
    """A tensor that enters or leaves the step."""

    register: int
    tensor: TensorType
    layout: Layout


class Update(NamedTuple):
    """A parameter's gradient goes to where the optimizer's state is, and the change comes back to the weight."""

    inbound: Transfer
    step: Compute
    outbound: Transfer
    gradient: Terminal
    state: Terminal
    arrival: Terminal

    @property
    def instructions(self) -> list[Instruction]:
        return [self.inbound, self.step, self.outbound]


@dataclass(frozen=True)
class Script:
    program: Program
    mesh: Mesh
    sources: dict[str, Terminal]
    """The inputs and the parameters."""
    seed: Terminal | None
    """The first output's gradient, if it comes from outside."""
    outputs: dict[str, Terminal]
    """The graph's outputs, and the gradients of its inputs."""
    forward: list[Instruction]
    backward: list[Instruction]
    updates: dict[str, Update]

    @cached_property
    def given(self) -> dict[str, Terminal]:
        """All that a whole step starts from."""
        return self.sources | ({self.program.seed: self.seed} if self.program.seed and self.seed else {})

    @cached_property
    def results(self) -> dict[str, Terminal]:
        """All that a whole step leaves. A parameter's gradient has then gone through the update's moves."""
        return self.outputs | {f"{name}:grad": update.arrival for name, update in self.updates.items()}

    @property
    def updating(self) -> list[Instruction]:
        return [each for update in self.updates.values() for each in update.instructions]

    @property
    def instructions(self) -> list[Instruction]:
        return self.forward + self.backward + self.updating

    def run(
        self,
        devices: Devices[Value],
        arrays: Mapping[str, Array],
        draw: int,
        load: Callable[[str, Terminal, Array], Value],
        fetch: Callable[[Value, Terminal], Array],
    ) -> dict[str, Array]:
        """A whole step, from whole NumPy arrays to whole ones. `load` cuts one into blocks, and `fetch` joins them."""
        registers: dict[int, Value] = {}

        def microbatch(own: dict[str, Array], own_draw: int) -> dict[str, Array]:
            devices.draw = own_draw
            registers.update((each.register, load(name, each, own[name])) for name, each in self.sources.items())
            execute(self.forward, devices, registers)
            if self.seed and (seed := self.program.seed):
                registers[self.seed.register] = load(seed, self.seed, own[seed])
            execute(self.backward, devices, registers)
            outputs = {name: fetch(registers[each.register], each) for name, each in self.outputs.items()}
            for each in self.outputs.values() if own_draw + 1 < (draw + 1) * self.program.microbatches else ():
                del registers[each.register]
            return outputs

        results = over_microbatches(self.program, arrays, draw, microbatch)
        execute(self.updating, devices, registers)
        return results | {
            f"{name}:grad": fetch(registers[each.arrival.register], each.arrival) for name, each in self.updates.items()
        }


def script_of(plan: Plan, takes_padding: bool = False) -> Script:
    try:
        script = write_script(reopen(plan))
    except Unsound as error:
        raise InputError(f"the plan is not sound: {error} Plan again, and change layouts with pins.") from None
    if script.program.padded and not takes_padding:
        raise InputError(
            f"the plan pads {next(iter(script.program.padded))!r}, so its layouts do not fit the model's own tensors. "
            "Only verify and run take such a plan. Plan again without --pad."
        )
    return script


def write_script(plan: Reopened) -> Script:
    problem, layouts = plan
    schedule, program = problem.schedule, problem.schedule.program
    graph = program.graph

    def terminal(port: int) -> Terminal:
        return Terminal(port, problem.type_at(port), layouts[port])

    def held(names: Iterable[str]) -> dict[str, Terminal]:
        return {name: terminal(schedule.stages[name, "held"]) for name in names}

    by_phase: dict[Pass, list[Instruction]] = {"forward": [], "backward": [], "update": []}
    for phase, instruction in _in_order(plan):
        by_phase[phase].append(instruction)
    updates: dict[str, Update] = {}
    listed = iter(by_phase["update"])
    for gradient, parameter in program.trained.items():
        inbound, step, outbound = next(listed), next(listed), next(listed)
        assert isinstance(inbound, Transfer) and isinstance(step, Compute) and isinstance(outbound, Transfer)
        arrival = terminal(outbound.writes[0])._replace(register=len(layouts) + len(updates))
        outbound.writes = (arrival.register,)
        ends = held([gradient])[gradient], terminal(step.reads[0]), arrival
        updates[parameter] = Update(inbound, step, outbound, *ends)
    script = Script(
        program,
        problem.mesh,
        held(graph.inputs + graph.parameters),
        held([program.seed])[program.seed] if program.seed else None,
        held(program.outputs),
        by_phase["forward"],
        by_phase["backward"],
        updates,
    )
    _free_after_last_use(script)
    return script


def _in_order(plan: Reopened) -> list[tuple[Pass, Instruction]]:
    problem, layouts = plan
    schedule, program = problem.schedule, problem.schedule.program
    buffers = {schedule.stages[name, "held"]: name for name in [*program.graph.parameters, *program.trained]}
    lasting = {*program.graph.inputs, *program.graph.parameters, *program.outputs}
    at_point: dict[int, tuple[Pass, Instruction]] = {}
    unmoved_into = {}
    for source, target, phase, point in schedule.moves:
        (name, role, _), tensor = schedule.ports[target], problem.type_at(target)
        held = schedule.stages[name, "held"]
        hops = (
            problem.router.route(problem.cargo(name), layouts[source], layouts[target]).hops
            if layouts[source] != layouts[target]
            else []
        )
        is_held_again = role == "saved" and name in lasting and layouts[target] == layouts[held]
        reads = (source, held) if is_held_again else (source,)
        adds = program.microbatches > 1 and target == held and name in program.trained
        at_point[point] = phase, Transfer(name, tensor, hops, phase, reads, (target,), buffers.get(target), adds)
        if target in buffers and not hops:
            unmoved_into[source] = buffers[target]
    for index, ((node, phase, _), slot) in enumerate(zip(program.steps, schedule.slots, strict=True)):
        strategy, into = tuple(layouts[port] for port in slot.ports), tuple(map(unmoved_into.get, slot.results))
        unwritten = tuple(name in program.unwritten for name in node.outputs)
        at_point[slot.point] = phase, Compute(index, node, strategy, slot.operands, slot.results, into, unwritten)
    return [at_point[point] for point in sorted(at_point)]


def _free_after_last_use(script: Script) -> None:
    needed = {each.register for each in script.results.values()}
    for instruction in reversed(script.instructions):
        touched = dict.fromkeys(instruction.reads + instruction.writes)
        instruction.frees = tuple(register for register in touched if register not in needed)
        needed.update(touched)
