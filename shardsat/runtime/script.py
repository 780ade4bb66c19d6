"""A plan as straight-line code that every device runs. Values live in registers, one for each port."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from shardsat.cost.routes import Hop
from shardsat.errors import InputError
from shardsat.graph.ops.definition import Node
from shardsat.graph.program import Pass, Program
from shardsat.layout import Layout
from shardsat.mesh import Mesh
from shardsat.planning.reopen import Reopened, Unsound, reopen
from shardsat.planning.result import Plan
from shardsat.runtime.batches import over_microbatches
from shardsat.runtime.blocks import Place, region
from shardsat.runtime.kernels import run_kernel
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array, Library
from shardsat.tensor import TensorType

Value = TypeVar("Value")


@dataclass(eq=False)
class Compute:
    step: int
    node: Node
    layouts: tuple[Layout, ...]
    """Of the operands, and then of the results."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    into: tuple[str | None, ...] = ()
    """For each result, the lasting buffer that it is written straight into, if any."""
    frees: tuple[int, ...] = ()

    def on_device(
        self, blocks: Sequence[Array], mesh: Mesh, place: Place, library: Library, draw: Array
    ) -> list[Array]:
        tensors, count = self.node.signature.operands + self.node.signature.results, len(blocks)
        regions = [region(each.shape, layout, mesh, place) for each, layout in zip(tensors, self.layouts, strict=True)]
        return run_kernel(Call(self.node, regions[:count], regions[count:], library, draw), blocks)


@dataclass(eq=False)
class Transfer:
    name: str
    tensor: TensorType
    hops: Sequence[Hop]
    phase: Pass = "forward"
    reads: tuple[int, ...] = ()
    """The source; and then, if the target is just a lasting buffer again, that buffer."""
    writes: tuple[int, ...] = ()
    into: str | None = None
    """The lasting buffer that the last hop writes into, if any."""
    adds: bool = False
    """Whether the value joins those of earlier microbatches, rather than replace them."""
    frees: tuple[int, ...] = ()


Instruction = Compute | Transfer


class Devices(Protocol[Value]):
    """Whatever runs a script. A value is a tensor as these devices hold it: one block, or all of them."""

    draw: Any

    def compute(self, op: Compute, operands: Sequence[Value]) -> list[Value]: ...

    def transfer(self, move: Transfer, value: Value) -> Value: ...

    def add(self, total: Value, term: Value) -> Value: ...


def execute(instructions: Iterable[Instruction], devices: Devices[Value], registers: dict[int, Value]) -> None:
    for each in instructions:
        if isinstance(each, Compute):
            registers.update(zip(each.writes, devices.compute(each, [registers[at] for at in each.reads]), strict=True))
        else:
            registers[each.writes[0]] = _arriving(each, devices, registers)
        for register in each.frees:
            del registers[register]


def _arriving(move: Transfer, devices: Devices[Value], registers: dict[int, Value]) -> Value:
    value = devices.transfer(move, registers[move.reads[0]])
    if move.adds and move.writes[0] in registers:
        return devices.add(registers[move.writes[0]], value)
    return registers[move.reads[1]] if len(move.reads) > 1 else value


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


def script_of(plan: Plan) -> Script:
    try:
        return write_script(reopen(plan))
    except Unsound as error:
        raise InputError(f"the plan is not sound: {error} Plan again, and change layouts with pins.") from None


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
    route = cache(problem.router.route)
    at_point: dict[int, tuple[Pass, Instruction]] = {}
    unmoved_into = {}
    for source, target, phase, point in schedule.moves:
        (name, role, _), tensor = schedule.ports[target], problem.type_at(target)
        held = schedule.stages[name, "held"]
        hops = route(tensor, layouts[source], layouts[target]) if layouts[source] != layouts[target] else []
        is_held_again = role == "saved" and name in lasting and layouts[target] == layouts[held]
        reads = (source, held) if is_held_again else (source,)
        adds = program.microbatches > 1 and target == held and name in program.trained
        at_point[point] = phase, Transfer(name, tensor, hops, phase, reads, (target,), buffers.get(target), adds)
        if target in buffers and not hops:
            unmoved_into[source] = buffers[target]
    for index, ((node, phase, _), slot) in enumerate(zip(program.steps, schedule.slots, strict=True)):
        strategy, into = tuple(layouts[port] for port in slot.ports), tuple(map(unmoved_into.get, slot.results))
        at_point[slot.point] = phase, Compute(index, node, strategy, slot.operands, slot.results, into)
    return [at_point[point] for point in sorted(at_point)]


def _free_after_last_use(script: Script) -> None:
    needed = {each.register for each in script.results.values()}
    for instruction in reversed(script.instructions):
        touched = dict.fromkeys(instruction.reads + instruction.writes)
        instruction.frees = tuple(register for register in touched if register not in needed)
        needed.update(touched)
