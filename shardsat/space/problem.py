"""A planning problem, in the terms that both encodings read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.base.jit import Ints
from shardsat.cost.model import CostModel, Strategy
from shardsat.cost.routes import MoveTable, Router
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import REDUCTIONS, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.space.memory import Holding
from shardsat.space.options import Objective
from shardsat.space.pins import Fixed
from shardsat.space.ties import layer_ties
from shardsat.space.timeline import Move, Schedule
from shardsat.step.program import Pass

Reductions = tuple[str, ...]
_SHARES = 10**6


class Charge(NamedTuple):
    """How a move's price counts: how often it runs in a step, and the share of its time that compute hides."""

    repeats: int = 1
    hidden: float = 0.0

    def exposed(self, nanoseconds: Any) -> Any:
        """Of one time or an array of them."""
        share = round(self.hidden * _SHARES)
        # In two parts, so that no product overflows.
        return (nanoseconds - nanoseconds // _SHARES * share - nanoseconds % _SHARES * share // _SHARES) * self.repeats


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
    overlap: float = 0.0
    tie_layers: bool = False

    @property
    def mesh(self) -> Mesh:
        return self.costs.mesh

    @property
    def weights(self) -> tuple[int, int]:
        """What a nanosecond and a byte sent each add to the cost. Both are zero when memory is the objective."""
        if self.byte_weight is not None:
            return 1, self.byte_weight
        return int(self.objective == "time"), int(self.objective == "bytes")

    def charge(self, move: Move) -> Charge:
        hides = self.overlap and (move.phase == "update" or self.schedule.ports[move.target].tensor in self._hideable)
        return Charge(self.schedule.program.repeats(move.phase), self.overlap if hides else 0.0)

    @cached_property
    def _hideable(self) -> set[str]:
        return self.schedule.program.weight_like() | self.schedule.program.gradient_like()

    def op_cost(self, strategy: Strategy, phase: Pass) -> int:
        return strategy.nanoseconds * self.schedule.program.repeats(phase) * self.weights[0]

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
        return layers + ([Tie(*self.seed_tie, reduced=True)] if self.seed_tie else [])

    def port_layouts(self, port: int, deadline: Deadline) -> tuple[Layout, ...]:
        """What a port may choose from, before any op's rule has its say."""
        return (self.fixed[port].layout,) if port in self.fixed else self.unpinned_layouts(port, deadline)

    def unpinned_layouts(self, port: int, deadline: Deadline) -> tuple[Layout, ...]:
        name = self.schedule.ports[port].tensor
        key = (self.type_at(port), () if port in self._boundary_ports else self.reductions[name])
        if key not in self._layout_lists:
            self._layout_lists[key] = tuple(
                layout._replace(reduction=reduction)
                for layout in self.router.layouts(key[0], deadline)
                if self.co_shard or not layout.is_co_sharded
                for reduction in (key[1] if layout.partial else ("sum",))
            )
        return self._layout_lists[key]

    @cached_property
    def _boundary_ports(self) -> set[int]:
        """Unless pinned, what enters or leaves the step is not partial."""
        program = self.schedule.program
        ends = [*program.graph.inputs, *program.graph.parameters, *program.outputs]
        return {self.schedule.stages[name, "held"] for name in ends + ([program.seed] if program.seed else [])}

    @cached_property
    def _layout_lists(self) -> dict[tuple[TensorType, Reductions], tuple[Layout, ...]]:
        return {}
