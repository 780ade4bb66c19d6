"""A plan as straight-line code that every device runs."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice
from shardsat.cost.routes import Hop
from shardsat.cost.software import OWN
from shardsat.planning.reopen import Reopened, Unsound, reopen
from shardsat.plans.plan import Plan
from shardsat.rules.ops.definition import Trait
from shardsat.runtime.batches import over_microbatches
from shardsat.runtime.instructions import Compute, Devices, Instruction, Transfer, Value, execute
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.space.options import switched_on
from shardsat.step.fine_tuning import codes_of
from shardsat.step.program import Pass, Program, Stretch
from shardsat.step.wiring import Wiring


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
    from_weight: Sequence[Hop]
    """The way from the weight's layout to the state's. Mostly it is a slice."""

    @property
    def instructions(self) -> list[Instruction]:
        return [self.inbound, self.step, self.outbound]


class Leg(NamedTuple):
    """One pass of one chunk. What leaves it arrives, in the same order, at the next chunk in its direction."""

    arriving: list[Terminal]
    instructions: list[Instruction]
    leaving: list[Terminal]


@dataclass(frozen=True)
class Script:
    program: Program
    mesh: Mesh
    """Of one stage."""
    cluster: Mesh
    pipeline: str | None
    sources: dict[str, Terminal]
    """The inputs and the parameters, with the copies that later chunks have."""
    seed: Terminal | None
    """The first output's gradient, if it comes from outside."""
    outputs: dict[str, Terminal]
    """The graph's outputs, and the gradients of its inputs."""
    legs: dict[tuple[int, Stretch], Leg]
    """By chunk and pass, in the order in which a microbatch meets them."""
    updates: dict[str, Update]
    is_fused: bool
    """Whether a back end is to run its cheap ops together."""

    @cached_property
    def forward(self) -> list[Instruction]:
        return [each for (_, phase), leg in self.legs.items() if phase == "forward" for each in leg.instructions]

    @cached_property
    def backward(self) -> list[Instruction]:
        return [each for (_, phase), leg in self.legs.items() if phase != "forward" for each in leg.instructions]

    @cached_property
    def chunk_of(self) -> dict[str, int]:
        wiring = Wiring(self.program)
        return dict(zip(wiring.names, wiring.chunks.tolist(), strict=True))

    def rank_of(self, name: str) -> int:
        return self.program.pipeline.owner(self.chunk_of[name])

    def original(self, name: str) -> str:
        return self.program.copies.get(name, name)

    @cached_property
    def entering(self) -> dict[str, Terminal]:
        return self.sources | ({self.program.seed: self.seed} if self.program.seed and self.seed else {})

    @cached_property
    def given(self) -> dict[str, Terminal]:
        """All that a whole step starts from."""
        return {name: each for name, each in self.entering.items() if name not in self.program.copies}

    @cached_property
    def holders(self) -> dict[str, list[str]]:
        """For each trained parameter, those of it and its copies that get a gradient."""
        found: dict[str, list[str]] = {}
        for name in self.updates:
            found.setdefault(self.original(name), []).append(name)
        return found

    @cached_property
    def results(self) -> dict[str, Terminal]:
        """All that a whole step leaves. A parameter's gradient has then gone through the update's moves."""
        return self.outputs | {f"{name}:grad": self.updates[own[0]].arrival for name, own in self.holders.items()}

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
        """A step with no pipeline, on whole NumPy arrays. `load` cuts one into blocks, and `fetch` joins them."""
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


def sound(plan: Plan) -> Reopened:
    try:
        return reopen(plan)
    except Unsound as error:
        raise InputError(f"the plan is not sound: {error} Plan again, and change layouts with pins.") from None


def check_software(plan: Plan) -> None:
    """For a back end that trains, and so must keep to the plan's memory."""
    if plan.options.loss == "chunked":
        raise InputError("the plan counts on a chunked loss, and ours holds all the logits. Plan with --loss plain.")
    if (precision := plan.options.precision) not in (None, "bf16"):
        raise InputError(
            f"the plan counts on products in {precision}, which ours does not run. Plan without --precision."
        )
    if codes := codes_of(plan.graph):
        raise InputError(
            f"the plan counts on weights in {codes}, which ours does not hold. Export it --to transformers."
        )
    if plan.options.offload:
        raise InputError("the plan counts on offloading, which ours does not do. Export it, or plan without --offload.")
    if plan.options.optimizer == "adam8bit":
        raise InputError(
            "the plan counts on 8-bit state, which ours would widen. Export it, or plan another --optimizer."
        )
    states = (layout for name, layout in plan.tensors.items() if name.endswith(":optimizer"))
    if plan.options.optimizer == "adafactor" and any(layout.split_axes for layout in states):
        raise InputError("torch's Adafactor takes no weights that are split. Pin '*:optimizer' whole, or use another.")
    lacking = switched_on(plan.options) + ["cuda_graphs"] * plan.options.cuda_graphs
    if lacking:
        message = f"the plan is priced with {' and '.join(lacking)}, which this back end lacks. Here it takes longer."
        warnings.warn(message, Notice, stacklevel=3)
    if plan.options.software != OWN:
        message = f"the plan is priced for {plan.options.software}. Here it takes other time and memory."
        warnings.warn(message, Notice, stacklevel=3)


def script_of(plan: Plan, takes_padding: bool = False) -> Script:
    script = write_script(sound(plan), plan.options.kernels == "fused")
    if script.program.padded and not takes_padding:
        raise InputError(
            f"the plan pads {next(iter(script.program.padded))!r}, so its layouts do not fit the model's own tensors. "
            "Plan again with --no-pad."
        )
    return script


def write_script(plan: Reopened, is_fused: bool = False) -> Script:
    problem, layouts = plan
    schedule, program = problem.schedule, problem.schedule.program
    graph = program.graph

    def terminal(port: int) -> Terminal:
        return Terminal(port, problem.type_at(port), layouts[port])

    def held(names: Iterable[str]) -> dict[str, Terminal]:
        return {name: terminal(schedule.stages[name, "held"]) for name in names}

    chunks = range(len(program.chunk_starts))
    legs: dict[tuple[int, Stretch], Leg] = {
        (chunk, phase): Leg([], [], [])
        for phase in program.pipeline.phases
        for chunk in (chunks if phase == "forward" else reversed(chunks))
    }
    updating: list[Instruction] = []
    for phase, instruction in _in_order(plan):
        chunk = schedule.chunks[instruction.writes[0]]
        if isinstance(instruction, Compute) and instruction.node.has(Trait.SENDS):
            legs[schedule.chunks[instruction.reads[0]], phase].leaving.append(terminal(instruction.reads[0]))
            legs[chunk, phase].arriving.append(terminal(instruction.writes[0]))
        else:
            (updating if phase == "update" else legs[chunk, phase].instructions).append(instruction)
    updates: dict[str, Update] = {}
    listed = iter(updating)
    for gradient, parameter in program.trained.items():
        inbound, step, outbound = next(listed), next(listed), next(listed)
        assert isinstance(inbound, Transfer) and isinstance(step, Compute) and isinstance(outbound, Transfer)
        arrival = terminal(outbound.writes[0])._replace(register=len(layouts) + len(updates))
        outbound.writes = (arrival.register,)
        ends = held([gradient])[gradient], terminal(step.reads[0]), arrival
        updates[parameter] = Update(
            inbound,
            step,
            outbound,
            *ends,
            problem.router.route(problem.cargo(parameter), arrival.layout, ends[1].layout).hops,
        )
    script = Script(
        program,
        problem.mesh,
        problem.costs.cluster,
        problem.costs.pipeline,
        held(graph.inputs + graph.parameters),
        held([program.seed])[program.seed] if program.seed else None,
        held(program.outputs),
        legs,
        updates,
        is_fused,
    )
    _free_after_last_use(script)
    return script


def _in_order(plan: Reopened) -> list[tuple[Stretch, Instruction]]:
    problem, layouts = plan
    schedule, program = problem.schedule, problem.schedule.program
    buffers = {schedule.stages[name, "held"]: name for name in [*program.graph.parameters, *program.trained]}
    lasting = {*program.graph.inputs, *program.graph.parameters, *program.outputs}
    at_point: dict[int, tuple[Pass, Instruction]] = {}
    unmoved_into = {}
    for source, target, phase, point in schedule.moves:
        (name, role, _), tensor = schedule.ports[target], problem.type_at(target)
        held = schedule.stages[name, "held"]
        if layouts[target].is_absent:
            continue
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
        if strategy[-1].is_absent:
            continue
        if node.has(Trait.CHOOSES):
            present = tuple(port for port in slot.operands if not layouts[port].is_absent)
            at_point[slot.point] = (
                phase,
                Transfer(node.outputs[0], node.signature.results[0], [], phase, present, slot.results),
            )
        else:
            at_point[slot.point] = phase, Compute(index, node, strategy, slot.operands, slot.results, into, unwritten)
    return [(schedule.stretch(phase, point), each) for point, (phase, each) in sorted(at_point.items())]


def _free_after_last_use(script: Script) -> None:
    ends = [*script.outputs.values(), *(each.arrival for each in script.updates.values())]
    needed = {each.register for each in ends + [each for leg in script.legs.values() for each in leg.leaving]}
    for instruction in reversed(script.instructions):
        touched = dict.fromkeys(instruction.reads + instruction.writes)
        instruction.frees = tuple(register for register in touched if register not in needed)
        needed.update(touched)
