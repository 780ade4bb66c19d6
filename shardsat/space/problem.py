"""A planning problem, in the terms that both encodings read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.base.jit import Ints
from shardsat.cost.model import CostModel, Strategy, Traffic
from shardsat.cost.routes import Cargo, MoveTable, Router
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import ABSENT, REDUCTIONS, Layout, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.space.memory import Holding
from shardsat.space.options import Objective, Overlap
from shardsat.space.overlap import Charge, Window, charge_in_windows, windows_of
from shardsat.space.paths import Part, Stream, TimedPath
from shardsat.space.pins import Fixed
from shardsat.space.ranks import Rank, pipeline_of, ranks_of
from shardsat.space.ties import copy_ties, cut_ties, layer_ties
from shardsat.space.timeline import Move, Schedule
from shardsat.step.program import Pass

Reductions = tuple[str, ...]


class Tie(NamedTuple):
    """Two ports that must lie alike. With `reduced`, the second is split as the first is, and is not partial."""

    first: int
    second: int
    reduced: bool = False

    def wanted(self, first: Layout) -> Layout:
        return Layout(first.dims) if self.reduced else first


@dataclass(frozen=True)
class Problem:
    schedule: Schedule
    holdings: list[Holding]
    costs: CostModel
    router: Router
    fixed: dict[int, Fixed]
    co_shard: bool
    objective: Objective
    memory_limit: int | None
    byte_weight: int | None = None
    """If given, the cost is the time plus this many nanoseconds for each byte sent."""
    overlap: Overlap = 0.0
    tie_layers: bool = False
    paths: tuple[TimedPath, ...] = ()
    """With a pipeline, those by which a search over all of its ranks judges a plan's time."""

    @property
    def mesh(self) -> Mesh:
        return self.costs.mesh

    @property
    def weights(self) -> tuple[int, int]:
        """What a nanosecond and a byte sent each add to the cost. Both are zero when memory is the objective."""
        if self.byte_weight is not None:
            return 1, self.byte_weight
        return int(self.objective == "time"), int(self.objective == "bytes")

    @cached_property
    def pipeline(self) -> PipelineSchedule:
        return pipeline_of(self.schedule.program)

    @cached_property
    def ranks(self) -> list[Rank]:
        return ranks_of(self.schedule, self.holdings)

    @cached_property
    def windows(self) -> list[Window]:
        program = self.schedule.program
        phases = list(dict.fromkeys(step.phase for step in program.steps if step.phase != "update"))
        return windows_of(phases, program.microbatches) if self.overlap == "auto" else []

    @property
    def minimised_windows(self) -> list[Window]:
        """Those that the objective sees."""
        return self.windows if self.weights[0] else []

    def exposed_charge(self, phase: Pass) -> Charge:
        """For a time that nothing hides, and behind which nothing hides."""
        return self._exposed[phase]

    def charge(self, move: Move) -> Charge:
        name, role, _ = self.schedule.ports[move.target]
        if name not in self.weights_and_gradients:
            return self._exposed[move.phase]
        if self.overlap != "auto":
            return self._exposed[move.phase]._replace(hidden=self.overlap)
        if move.phase != "update":
            return self._in_windows[move.phase, False]
        # A gradient leaves for the optimizer during the last backward pass. The change returns during the next forward.
        return self._in_windows["forward" if role == "held" else "backward", True]

    def part_of(self, move: Move) -> Part:
        chunk, charge = self.schedule.chunks[move.target], self.charge(move)
        if not charge.windows:
            return Part(chunk, move.phase, Stream.EXPOSED)
        return Part(
            chunk, self.windows[charge.windows[0][0]].phase, Stream.ONCE if move.phase == "update" else Stream.TRAFFIC
        )

    def chunk_on(self, rank: Rank, step: int) -> int:
        """In which the rank runs that step. A send has two."""
        first, last = (self.schedule.chunks[self.schedule.slots[step].ports[at]] for at in (0, -1))
        return first if self.pipeline.owner(first) == rank.number else last

    def op_charge(self, phase: Pass) -> Charge:
        return self._in_windows[phase, False] if self.overlap == "auto" and phase != "update" else self._exposed[phase]

    @cached_property
    def _exposed(self) -> dict[Pass, Charge]:
        each_microbatch = Charge(self.schedule.program.microbatches)
        return {"forward": each_microbatch, "backward": each_microbatch, "update": Charge()}

    @cached_property
    def _in_windows(self) -> dict[tuple[Pass, bool], Charge]:
        return {
            (phase, once): charge_in_windows(self.windows, phase, self._exposed["update" if once else phase], once)
            for phase, _, _ in self.windows
            for once in (False, True)
        }

    @cached_property
    def weights_and_gradients(self) -> set[str]:
        """Their traffic goes in buckets, and can run beside compute."""
        return self.schedule.program.weight_like() | self.schedule.program.gradient_like()

    def cargo(self, name: str) -> Cargo:
        program = self.schedule.program
        bucketed = self.costs.has_buckets and name in self.weights_and_gradients
        return Cargo(program.types[name], bucketed, name in program.unwritten)

    def cargo_at(self, port: int) -> Cargo:
        return self.cargo(self.schedule.ports[port].tensor)

    def op_cost(self, strategy: Strategy, phase: Pass) -> int:
        """What it adds to the objective, outside any window."""
        cost: int = self.op_charge(phase).exposed(strategy.nanoseconds) * self.weights[0]
        return cost

    def sent_by(self, node: Node, strategy: Strategy) -> Traffic:
        """Between stages, for one microbatch."""
        local = local_elements(node.signature.operands[0], strategy.layouts[0], self.mesh)
        return self.costs.between_stages(node, local * node.signature.operands[0].item_bytes)

    def move_costs(self, move: MoveTable, charge: Charge) -> Ints:
        per_nanosecond, per_byte = self.weights
        if charge.repeats * int(max(move.nanoseconds.max(initial=0), move.bytes_sent.max(initial=0))) >= 2**59:
            raise InputError(
                f"a move repeated {charge.repeats} times costs too much to add up. Use fewer microbatches."
            )
        costs: Ints = charge.exposed(move.nanoseconds) * per_nanosecond + move.bytes_sent * charge.repeats * per_byte
        return costs

    def type_at(self, port: int) -> TensorType:
        return self.schedule.program.types[self.schedule.ports[port].tensor]

    @cached_property
    def reductions(self) -> dict[str, Reductions]:
        """The reductions by which each tensor could be partial. No move makes one partial, so the list is short."""
        program = self.schedule.program
        found: dict[str, set[str]] = {name: set() for name in program.types}
        for port, fixed in self.fixed.items():
            if fixed.layout.partial:
                found[self.schedule.ports[port].tensor].add(fixed.layout.reduction)
        for node, _, _ in program.steps:
            rule = node.signature.rule
            passed = [set(rule.passes).intersection(*(found[node.inputs[i]] for i in group)) for group in rule.linear]
            for name, reduces in zip(node.outputs, rule.reduces, strict=True):
                found[name].update(*passed, [rule.reduction] * reduces)
        return {name: tuple(sorted(kinds, key=REDUCTIONS.index)) for name, kinds in found.items()}

    def arriving(self, node: Node) -> tuple[Reductions, ...]:
        """For each of an op's operands, the reductions by which it could be partial."""
        return tuple(self.reductions[name] for name in node.inputs)

    @cached_property
    def seed_tie(self) -> tuple[int, int] | None:
        """The held ports of the first output and of its gradient from outside, which is split alike and not partial."""
        program, stages = self.schedule.program, self.schedule.stages
        return (stages[program.outputs[0], "held"], stages[program.seed, "held"]) if program.seed else None

    @cached_property
    def ties(self) -> list[Tie]:
        layers = [Tie(*pair) for pair in layer_ties(self.schedule)] if self.tie_layers else []
        if self.schedule.program.pipeline.ranks > 1:
            layers += [Tie(*pair) for pair in copy_ties(self.schedule)]
            layers += [Tie(*pair, reduced=True) for pair in cut_ties(self.schedule)]
        return layers + ([Tie(*self.seed_tie, reduced=True)] if self.seed_tie else [])

    def port_layouts(self, port: int, deadline: Deadline) -> tuple[Layout, ...]:
        """What a port may choose from, before any op's rule has its say."""
        return (self.fixed[port].layout,) if port in self.fixed else self.unpinned_layouts(port, deadline)

    def unpinned_layouts(self, port: int, deadline: Deadline) -> tuple[Layout, ...]:
        name = self.schedule.ports[port].tensor
        key = (self.type_at(port), () if port in self._boundary_ports else self.reductions[name], self.may_lack(port))
        if key not in self._layout_lists:
            deadline.check()
            self._layout_lists[key] = (
                tuple(
                    layout._replace(reduction=reduction)
                    for layout in self.router.listed(key[0]).layouts
                    if self.co_shard or not layout.is_co_sharded
                    for reduction in (key[1] if layout.partial else ("sum",))
                )
                + (ABSENT,) * key[2]
            )
        return self._layout_lists[key]

    def widening_pins(self) -> list[Fixed]:
        """Those that ask for a partial layout which the search would not try."""
        partial = {port: each for port, each in self.fixed.items() if each.layout.partial}
        unpinned = replace(self, fixed={}).reductions if partial else {}
        return [
            each
            for port, each in partial.items()
            if port in self._boundary_ports or each.layout.reduction not in unpinned[self.schedule.ports[port].tensor]
        ]

    def may_lack(self, port: int) -> bool:
        """Whether the tensor may be absent here, because what reads it may be."""
        (name, role, _), optional = self.schedule.ports[port], self.schedule.program.optional
        return name in optional or (role in ("saved", "backward") and name in self._read_only_if_chosen)

    @cached_property
    def _read_only_if_chosen(self) -> set[str]:
        program = self.schedule.program
        read: dict[bool, set[str]] = {True: set(), False: set()}
        for node, phase, _ in program.steps:
            if phase == "backward":
                read[node.outputs[0] in program.optional].update(node.inputs)
        return read[True] - read[False]

    @cached_property
    def _boundary_ports(self) -> set[int]:
        """Unless pinned, what enters or leaves the step is not partial."""
        program = self.schedule.program
        ends = [*program.graph.inputs, *program.graph.parameters, *program.outputs]
        return {self.schedule.stages[name, "held"] for name in ends + ([program.seed] if program.seed else [])}

    @cached_property
    def _layout_lists(self) -> dict[tuple[TensorType, Reductions, bool], tuple[Layout, ...]]:
        return {}
