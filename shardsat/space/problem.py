"""A planning problem, in the terms that both encodings read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import NONE, Kinds, ints, kinds_of, numbered
from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.base.jit import Flags, Ints
from shardsat.cost.model import LOOSE, CostModel, Packing, Strategy, Traffic
from shardsat.cost.routes import Cargo, MoveTable, Router
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.rules.ops.definition import Node, Signature, Trait
from shardsat.sharding.layout import ABSENT, REDUCTIONS, Layout, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape, TensorType
from shardsat.space.memory import Holdings
from shardsat.space.offload import HostWork, Placed
from shardsat.space.options import Objective, Overlap
from shardsat.space.overlap import WINDOWED_SHARE, Charge, Stream, Streams, Window, charge_in_windows, windows_of
from shardsat.space.paths import Part, TimedPath
from shardsat.space.pins import Fixed
from shardsat.space.ranks import Rank, ranks_of
from shardsat.space.ties import copy_ties, cut_ties, layer_ties
from shardsat.space.timeline import HELD, ROLES, SAVED, Move, Schedule
from shardsat.step.program import Pass
from shardsat.step.traffic import Purpose, routes_by_shape
from shardsat.step.weights import EXPERTS_DIM
from shardsat.step.wiring import BACKWARD, FORWARD, PASSES, STRETCHES, UPDATE

Reductions = tuple[str, ...]
_NO_STREAMS = Streams()


class Tie(NamedTuple):
    """Two ports that must lie alike. With `reduced`, the second is split as the first is, and is not partial."""

    first: int
    second: int
    reduced: bool = False

    def wanted(self, first: Layout) -> Layout:
        return Layout(first.dims) if self.reduced else first


def _in_order(*reductions: str) -> Reductions:
    return tuple(each for each in REDUCTIONS if each in reductions)


def _reductions_of_results(signature: Signature, *arriving: Reductions) -> list[Reductions]:
    rule = signature.rule
    passed = [each for each in rule.passes for group in rule.linear if all(each in arriving[at] for at in group)]
    return [_in_order(*passed, *[rule.reduction] * reduces) for reduces in rule.reduces]


@dataclass(frozen=True)
class Problem:
    schedule: Schedule
    holdings: Holdings
    """On the device, with the buffers."""
    placed: Placed
    costs: CostModel
    router: Router
    fixed: dict[int, Fixed]
    co_shard: bool
    objective: Objective
    memory_limit: int | None
    byte_weight: int | None = None
    """If given, the cost is the time plus this many nanoseconds for each byte sent."""
    overlap: Overlap = 0.0
    streams: Streams = _NO_STREAMS
    tie_layers: bool = False
    paths: tuple[TimedPath, ...] = ()
    """With a pipeline, those by which a search over all of its ranks judges a plan's time."""

    @property
    def mesh(self) -> Mesh:
        return self.costs.mesh

    @property
    def host_limit(self) -> int | None:
        """For each device. It is lifted with the device's own."""
        has_limit = self.placed.kinds and self.memory_limit is not None
        return self.costs.hardware.host_share(self.costs.cluster.devices) if has_limit else None

    @property
    def weights(self) -> tuple[int, int]:
        """What a nanosecond and a byte sent each add to the cost. Both are zero when memory is the objective."""
        if self.byte_weight is not None:
            return 1, self.byte_weight
        return int(self.objective == "time"), int(self.objective == "bytes")

    @property
    def pipeline(self) -> PipelineSchedule:
        return self.schedule.program.pipeline

    @cached_property
    def ranks(self) -> list[Rank]:
        return ranks_of(self.schedule, self.holdings, self.placed, in_pairs=bool(self._hidden[Purpose.EXPERTS]))

    def at_other_prices(self, router: Router, streams: Streams) -> "Problem":
        """Those of the host stay. What the ranks hold is not worked out again."""
        other = replace(self, costs=router.costs, router=router, streams=streams)
        vars(other)["ranks"] = self.ranks
        return other

    @cached_property
    def _hidden(self) -> tuple[float, ...]:
        """By purpose. The experts' traffic needs another microbatch to hide behind."""
        can_pair = self.schedule.program.microbatches > 1
        return tuple(share * (can_pair or at != Purpose.EXPERTS) for at, share in enumerate(self.streams.hidden))

    @cached_property
    def launch_time(self) -> int:
        """It is 0 if the host is ahead in every pass of every plan, since its stream then changes no price."""
        schedule, wiring, each = self.schedule, self.schedule.wiring, self.streams.launch_time
        signatures = [node.signature for node in wiring.forms] if each else []
        if not signatures:
            return 0
        least = np.array([self.costs.even_time(own, self.mesh.devices) for own in signatures], dtype=np.float64)
        lead = (WINDOWED_SHARE * least[wiring.form] - 1) * ~wiring.making(schedule.program.optional)
        lead -= each * ints(own.launches for own in signatures)[wiring.form]
        passes = schedule.step_chunks[0] * len(STRETCHES) + schedule.step_stretches
        return each * bool((np.bincount(passes, lead * (wiring.phase != UPDATE)) < 0).any())

    @cached_property
    def windows(self) -> list[Window]:
        phases = [PASSES[phase] for phase in (FORWARD, BACKWARD) if phase in self.schedule.wiring.phase]
        has_streams = self.overlap == "auto" or any(self._hidden) or self.launch_time
        return windows_of(phases, self.schedule.program.microbatches) if has_streams else []

    @property
    def minimised_windows(self) -> list[Window]:
        """Those that the objective sees."""
        return self.windows if self.weights[0] else []

    def exposed_charge(self, phase: Pass) -> Charge:
        """For a time that nothing hides, and behind which nothing hides."""
        return self._exposed[phase]

    def charge(self, move: Move) -> Charge:
        name, phase = self.schedule.names[move.target], move.phase
        if name not in self.weights_and_gradients:
            share = phase != "update" and self.hidden_share(name)
            return self._in_windows(phase, Stream.TRAFFIC, share) if share else self._exposed[phase]
        if self.overlap != "auto":
            return self._exposed[phase]._replace(hidden=self.overlap)
        if phase != "update":
            return self._in_windows(phase, Stream.TRAFFIC, WINDOWED_SHARE)
        # A gradient leaves for the optimizer during the last backward pass. The change returns during the next forward.
        if self.schedule.port.role[move.target] != HELD:
            return self._in_windows("backward", Stream.ONCE, WINDOWED_SHARE)
        waits = self.schedule.program.software.waits_for_weights
        return self._exposed["update"] if waits else self._in_windows("forward", Stream.ONCE, WINDOWED_SHARE)

    def offload_charge(self, work: HostWork) -> Charge:
        """A transfer shares the stream of the weights' traffic."""
        if work.can_hide and self.overlap == "auto":
            return self._in_windows(work.phase, Stream.TRAFFIC, WINDOWED_SHARE)
        return self._exposed[work.phase]._replace(hidden=float(self.overlap) if work.can_hide else 0.0)

    def hidden_share(self, name: str) -> float:
        """Of an activation's moves. It is 0 for a weight, which `overlap` decides."""
        schedule = self.schedule
        return self._hidden[schedule.purposes.item(schedule.wiring.numbers[name])] if any(self._hidden) else 0.0

    def part_of(self, move: Move) -> Part:
        chunk, charge = self.schedule.chunks[move.target], self.charge(move)
        if charge.stream is Stream.ONCE:
            return Part(chunk, self.windows[charge.windows[0][0]].phase)
        return Part(chunk, self.schedule.stretch(move.phase, move.point))

    def op_charge(self, phase: Pass) -> Charge:
        is_windowed = self.windows and phase != "update"
        return self._in_windows(phase, Stream.COMPUTE, WINDOWED_SHARE) if is_windowed else self._exposed[phase]

    def launching(self, signature: Signature, strategy: Strategy, phase: Pass) -> int:
        """The host's nanoseconds. An optimizer updates all weights in a few kernels."""
        return self.launch_time * signature.launches * (phase != "update" and not strategy.layouts[-1].is_absent)

    def host_charge(self, phase: Pass) -> Charge:
        return self._in_windows(phase, Stream.HOST, 1.0)

    @cached_property
    def _exposed(self) -> dict[Pass, Charge]:
        each_microbatch = Charge(self.schedule.program.microbatches)
        return {"forward": each_microbatch, "backward": each_microbatch, "update": Charge()}

    @cached_property
    def _in_windows(self) -> Callable[[Pass, Stream, float], Charge]:
        windows, count = self.windows, self.schedule.program.microbatches
        return functools.cache(lambda phase, stream, share: charge_in_windows(windows, phase, stream, share, count))

    @cached_property
    def weights_and_gradients(self) -> set[str]:
        """Their traffic goes in buckets, and can run beside compute."""
        return self.schedule.weights | self.schedule.gradients

    def cargo(self, name: str) -> Cargo:
        program, tensor = self.schedule.program, self.schedule.program.types[name]
        packing = (
            Packing(self.costs.has_buckets)
            if name in self.weights_and_gradients
            else self._packings.get(tensor.shape, LOOSE)
        )
        return Cargo(tensor, packing, name in program.unwritten)

    @cached_property
    def _packings(self) -> dict[Shape, Packing]:
        routes = routes_by_shape(self.schedule.wiring) if self.streams.sends_tokens_once else {}
        return {
            shape: Packing(False, min(count, shape[EXPERTS_DIM]), shape[EXPERTS_DIM]) for shape, count in routes.items()
        }

    def cargo_at(self, port: int) -> Cargo:
        return self.cargo(self.schedule.names[port])

    def op_cost(self, strategy: Strategy, phase: Pass) -> int:
        """What it adds to the objective, outside any window."""
        cost: int = self.op_charge(phase).exposed(strategy.nanoseconds) * self.weights[0]
        return cost

    def sent_by(self, node: Node, strategy: Strategy) -> Traffic:
        """Between stages, for one microbatch."""
        local = local_elements(node.signature.operands[0], strategy.layouts[0], self.mesh)
        time, sent = self.costs.between_stages(node, local * node.signature.operands[0].item_bytes)
        is_hidden = node.has(Trait.SENDS) and self.pipeline.interleave > 1
        return Traffic(Charge(hidden=self.schedule.program.software.hidden_sends * is_hidden).exposed(time), sent)

    def move_costs(self, move: MoveTable, charge: Charge) -> Ints:
        per_nanosecond, per_byte = self.weights
        if charge.repeats * int(max(move.nanoseconds.max(initial=0), move.bytes_sent.max(initial=0))) >= 2**59:
            raise InputError(
                f"a move repeated {charge.repeats} times costs too much to add up. Use fewer microbatches."
            )
        costs: Ints = charge.exposed(move.nanoseconds) * per_nanosecond + move.bytes_sent * charge.repeats * per_byte
        return costs

    def type_at(self, port: int) -> TensorType:
        return self.schedule.program.types[self.schedule.names[port]]

    @cached_property
    def reductions(self) -> dict[str, Reductions]:
        """The reductions by which each tensor could be partial. No move makes one partial, so the list is short."""
        program = self.schedule.program
        found: dict[str, Reductions] = dict.fromkeys(program.types, ())
        for port, fixed in self.fixed.items():
            if fixed.layout.partial:
                name = self.schedule.names[port]
                found[name] = _in_order(fixed.layout.reduction, *found[name])
        results_of = functools.cache(_reductions_of_results)
        for (_, inputs, outputs, _, signature), _, _ in program.steps:
            for name, own in zip(outputs, results_of(signature, *map(found.__getitem__, inputs)), strict=True):
                found[name] = _in_order(*own, *found[name]) if found[name] else own
        return found

    def arriving(self, node: Node) -> tuple[Reductions, ...]:
        """For each of an op's operands, the reductions by which it could be partial."""
        return tuple(self.reductions[name] for name in node.inputs)

    @cached_property
    def seed_tie(self) -> tuple[int, int] | None:
        """The held ports of the first output and of its gradient from outside, which is split alike and not partial."""
        program, held = self.schedule.program, self.schedule.held
        return (held(program.outputs[0]), held(program.seed)) if program.seed else None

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
        name = self.schedule.names[port]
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
            if port in self._boundary_ports or each.layout.reduction not in unpinned[self.schedule.names[port]]
        ]

    def may_lack(self, port: int) -> bool:
        """Whether the tensor may be absent here, because what reads it may be."""
        return bool(self._may_lack[port])

    @cached_property
    def _may_lack(self) -> Flags:
        wiring, (tensor, role, _), optional = self.schedule.wiring, self.schedule.port, self.schedule.program.optional
        if not optional:
            return np.zeros(len(tensor), dtype=np.bool_)
        read, step, _ = wiring.operands
        chosen, certain = (
            np.bincount(read[((wiring.phase == BACKWARD) & among)[step]], minlength=len(wiring.names)) > 0
            for is_optional in [wiring.making(optional)]
            for among in (is_optional, ~is_optional)
        )
        is_for_backward = (role == SAVED) | (role == ROLES.index("backward"))
        flags: Flags = wiring.among(optional)[tensor] | (is_for_backward & (chosen & ~certain)[tensor])
        return flags

    @cached_property
    def port_kinds(self) -> Ints:
        """Equal for ports that have the same type, reductions and layouts to choose from."""
        wiring, tensor = self.schedule.wiring, self.schedule.port.tensor
        special = np.zeros(len(tensor), dtype=np.int64)
        special[ints(self._boundary_ports)] = NONE
        special[ints(self.fixed)] = 1 + numbered(each.layout for each in self.fixed.values())[1]
        reductions = numbered(map(self.reductions.__getitem__, wiring.names))[1]
        return kinds_of(wiring.types[1][tensor], reductions[tensor], self._may_lack, special).of

    def move_kinds(self, moves: Ints, lying: Ints) -> Kinds:
        """Equal for those that take as long and count alike. `lying` is by port, and equal for equal layouts."""
        schedule = self.schedule
        source, target, phase, point = (each[moves] for each in schedule.move)
        cargo, returns = self.cargo_kinds[schedule.port.tensor[target]], schedule.port.role[target] == HELD
        when = schedule.stretches(phase, point), schedule.port_chunks[target]
        return kinds_of(lying[source], lying[target], cargo, returns, *when)

    @cached_property
    def cargo_kinds(self) -> Ints:
        """By tensor. Equal for those whose moves take as long."""
        wiring, unwritten = self.schedule.wiring, self.schedule.program.unwritten
        purposes = self.schedule.purposes if any(self._hidden) else wiring.among(self.weights_and_gradients)
        return kinds_of(wiring.types[1], purposes, wiring.among(unwritten)).of

    @cached_property
    def _boundary_ports(self) -> set[int]:
        """Unless pinned, what enters or leaves the step is not partial."""
        program = self.schedule.program
        ends = [*program.graph.inputs, *program.graph.parameters, *program.outputs]
        return {self.schedule.held(name) for name in ends + ([program.seed] if program.seed else [])}

    @cached_property
    def _layout_lists(self) -> dict[tuple[TensorType, Reductions, bool], tuple[Layout, ...]]:
        return {}
