"""What each mesh axis of a recipe does to a step.

Under a recipe each axis does its job whatever the others do. So the merge runs once for each job, on one axis, and an
`Overlay` lays those templates over each other, for any degrees.
"""

import functools
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats, Ints
from shardsat.greedy.plans import Baselines
from shardsat.greedy.roles import Roles, Storage
from shardsat.relaxation import resources
from shardsat.relaxation.moves import PARTIAL, SOMEWHERE, WHOLE
from shardsat.relaxation.parts import BlockParts
from shardsat.relaxation.scaling import Scaling
from shardsat.rules.ops.definition import Scores, Trait
from shardsat.sharding.layout import Layout
from shardsat.space.problem import Problem

ANYHOW = "anyhow"
"""What an axis does in the experts, if it may do anything that a search tries."""
_IN_EXPERTS = ("", "ep", "etp")


class Duty(NamedTuple):
    """What one axis does under a recipe."""

    splits: str
    """`data`; for context parallelism `heads` or `keys`; for tensor parallelism `tensor` or `sequence`."""
    size: int
    """In its template: the least prime that divides its real size."""
    in_experts: str = ""
    regathers: bool = False
    whole_vocabulary: bool = False
    zero: int = 0

    @property
    def is_tensor(self) -> bool:
        return self.splits in ("tensor", "sequence")


class Ops(NamedTuple):
    """Some of a step's. All are by op, but for `ports` and `touched`, which have one op's ports after the other's."""

    ports: Ints
    touched: Floats
    """The bytes that the op reads or writes there if nothing is split."""
    starts: Ints
    signatures: Ints
    """Equal numbers for equal ones."""
    figures: Floats
    """Three rows: the FLOPs, how they grow, and the launches."""
    scores: list[Scores | None]
    cells: Ints
    """Its block times the count of resources, plus its resource."""
    only_weights: Flags


class Templates:
    """Of one step of the shortened model. `problem_on` gives it on one axis."""

    def __init__(
        self, problem_on: Callable[[int], Problem], scaling: Scaling, pads: bool, vocabularies: set[int]
    ) -> None:
        self.problem, self.scaling, self.pads = problem_on(1), scaling, pads
        self.vocabularies = vocabularies
        """The sizes that would be padded to divide."""
        self._baselines = functools.cache(lambda size: Baselines(problem_on(size), Deadline(0)))
        self._walked = functools.cache(self._walk)
        self.digits = functools.cache(self._digits)
        self.holdings = functools.cache(self._holdings)
        self.ops = functools.cache(self._ops)
        schedule, self.parts = self.problem.schedule, BlockParts(self.problem)
        self.blocks, self.block_of = len(self.parts.starts), np.array(self.parts.of_ports)
        numbers = {name: number for number, name in enumerate(schedule.program.types)}
        self._tensor_of = of_ports = np.array([numbers[port.tensor] for port in schedule.ports])
        tensors = schedule.program.types.values()
        self.is_weight = np.array([name in self.problem.weights_and_gradients for name in numbers])[of_ports]
        self.is_loose = np.array([name in self.parts.loose for name in numbers])[of_ports]
        self.purposes = schedule.purposes[schedule.port.tensor]
        self.elements = np.array([each.elements for each in tensors])[of_ports]
        self.growths = np.array([scaling.growth(each.shape) for each in tensors])[of_ports]
        cargoes = list(map(self.problem.cargo, numbers))
        kinds = {each: number for number, each in enumerate(dict.fromkeys(cargoes))}
        self.cargo_numbers = np.array([kinds[each] for each in cargoes])[of_ports]

    @functools.cached_property
    def moves(self) -> list[Ints]:
        """Of activations, and of weights and gradients. Each has three rows: sources, targets and resources."""
        ports, is_weight = self.problem.schedule.ports, self.is_weight.tolist()
        is_deferred = self.problem.schedule.deferred_ports.tolist()
        rows = [
            (source, target, resources.of_move(is_weight[target], phase, ports[target].role, is_deferred[target]))
            for source, target, phase, _ in self.problem.schedule.moves
        ]
        columns = np.array(rows, dtype=np.int64).reshape(-1, 3).T
        return [columns[:, self.is_weight[columns[1]] == wanted] for wanted in (False, True)]

    @functools.cached_property
    def points(self) -> list[tuple[list[int], list[int]]]:
        """By block, those of its ops in each of the two passes."""
        found: list[tuple[list[int], list[int]]] = [([], []) for _ in range(self.blocks)]
        for step, slot in zip(self.problem.schedule.program.steps, self.problem.schedule.slots, strict=True):
            if step.phase != "update":
                found[self.parts.of_ports[slot.ports[-1]]][step.phase == "backward"].append(slot.point)
        last_alike = self.parts.before_deferring(self.problem.schedule)
        found[-1][1][:] = [each for each in found[-1][1] if each <= last_alike]
        return found

    def _ops(self, is_cut: bool, once_a_step: bool) -> Ops:
        """Of the two passes, or else of the update."""
        schedule, free = self.problem.schedule, self.parts.free if is_cut else ()
        run = [
            (node.signature, slot.ports, resources.of_op(phase, node.outputs[0] in schedule.program.deferred))
            for (node, phase, _), slot in zip(schedule.program.steps, schedule.slots, strict=True)
            if (phase == "update") == once_a_step and not node.signature.is_view and node.outputs[0] not in free
        ]
        numbers = {each: number for number, each in enumerate(dict.fromkeys(signature for signature, _, _ in run))}
        figures = np.array(
            [(*self.scaling.flops(each), each.launches, each.arithmetic) for each in numbers], dtype=np.float64
        )
        signatures = np.array([numbers[each] for each, _, _ in run], dtype=np.int64)
        ports = np.array([port for _, own, _ in run for port in own], dtype=np.int64)
        starts = np.cumsum([0, *(len(own) for _, own, _ in run)])[:-1]
        return Ops(
            ports=ports,
            touched=self.elements[ports] * np.array([float(size) for each, _, _ in run for size in each.traffic]),
            starts=starts,
            signatures=signatures,
            figures=figures.reshape(-1, 4)[signatures].T,
            scores=[each.scores for each, _, _ in run],
            cells=np.array([self.block_of[own[-1]] * resources.COUNT + cell for _, own, cell in run], dtype=np.int64),
            only_weights=np.logical_and.reduceat(self.is_weight[ports], starts),
        )

    def _holdings(self, is_cut: bool) -> tuple[Ints, Ints]:
        """In columns: those that last beyond a pass, and all. No weight is fetched ahead across a cut."""
        schedule = self.problem.schedule
        terms = self.problem.placed.on_device if is_cut else self.problem.holdings
        rows = np.array(
            [(*each[:4], each.item_bytes, each.is_resident) for each in terms if each.per == 1], dtype=np.int64
        )
        columns = rows.reshape(-1, 6).T
        _, _, start, end, _, is_resident = columns = columns[:, ~(self.is_loose[columns[0]] & is_cut)]
        is_saved = (start <= schedule.seed_point) & (schedule.seed_point < end) & bool(schedule.program.trained)
        return columns[:, is_saved | (is_resident > 0)], columns[:, is_resident == 0]

    @functools.cached_property
    def pending(self) -> Ints:
        return np.array(self.parts.pending(self.problem.schedule), dtype=np.int64)

    @functools.cached_property
    def crossing(self) -> list[list[int]]:
        """For each border between two blocks, the ports of the tensors that a cut there sends on."""
        schedule, local = self.problem.schedule, self.problem.schedule.program.locally_made()
        by_border: list[dict[str, int]] = [{} for _ in self.parts.starts[1:]]
        for source, target, phase, _ in schedule.moves:
            if phase == "forward" and (name := schedule.ports[source].tensor) not in local:
                for border in range(self.parts.of_ports[source], self.parts.of_ports[target]):
                    by_border[border].setdefault(name, source)
        return [list(each.values()) for each in by_border]

    def _digits(self, duty: Duty) -> Ints:
        """By port, what the axis does there."""
        if duty.in_experts != ANYHOW:
            gathers = duty.splits != "data" or bool(duty.in_experts)
            return self._walked(duty._replace(zero=0, regathers=duty.regathers and gathers))[duty.zero]
        first, *others = (self.digits(duty._replace(in_experts=each)) for each in _IN_EXPERTS[: 2 + duty.is_tensor])
        differing = self._tensor_of[np.any([first != each for each in others], axis=0)]
        return np.where(np.isin(self._tensor_of, differing), SOMEWHERE, first)

    @functools.cached_property
    def unpadded_weights(self) -> Ints:
        """The ports of weights and gradients, but for those that are stored padded."""
        steps, ports = self.problem.schedule.program.steps, np.flatnonzero(self.is_weight)
        padded = {node.signature.operands[0].shape for node, _, _ in steps if node.op == "unpad"}
        return ports[[self.problem.type_at(port).shape not in padded for port in ports.tolist()]]

    def _walk(self, duty: Duty) -> list[Ints]:
        """By stage of ZeRO. A tensor axis shards only the experts that have copies along it."""
        axis = ("x",)
        roles = Roles(
            data=axis if duty.splits == "data" else (),
            tensor=axis if duty.is_tensor else (),
            sequence=duty.splits == "sequence",
            context=axis if duty.splits in ("heads", "keys") else (),
            experts=axis if duty.in_experts == "ep" else (),
            expert_tensor=axis if duty.in_experts == "etp" else (),
            gathers_keys=duty.splits == "keys",
            whole_vocabulary=duty.whole_vocabulary,
        )
        baselines, digit = self._baselines(duty.size), functools.cache(_digit)
        stages = range(1 if duty.is_tensor and duty.in_experts else 4)
        shards = () if duty.is_tensor else axis
        storages = [Storage(zero, shards, duty.regathers, axis) for zero in stages]
        walks = [np.array(list(map(digit, plan.layouts))) for plan in baselines.from_roles(roles, storages)]
        if duty.splits == "tensor":
            return walks
        is_unsure = self._after_lost_splits(walks[0].tolist(), baselines.starts.start(roles).before)
        return [np.where(is_unsure, SOMEWHERE, each) for each in walks]

    def _after_lost_splits(self, digits: list[int], annotated: Container[int]) -> Flags:
        """By port. An op may be unable to keep tokens split by one axis alone, and yet find a way beside other axes.

        That happens where a model flattens its tokens. It holds for all that follows, until the axis splits it again.
        """
        schedule, weights = self.problem.schedule, self.problem.weights_and_gradients
        lost, origins, steps = set[str](), set[int](), list(zip(schedule.program.steps, schedule.slots, strict=True))
        for (node, phase, origin), slot in steps:
            if phase == "forward" and any(
                name in lost
                or (0 <= digits[schedule.stages[name, "held"]] != digits[port] and not node.has(Trait.ATTENTION))
                for name, port in zip(node.inputs, slot.operands, strict=True)
                if name not in weights and (name in lost or port not in annotated)
            ):
                origins.add(origin)
                lost.update(name for name in node.outputs if digits[schedule.stages[name, "held"]] == WHOLE)
        unsure = {name for (node, _, origin), _ in steps if origin in origins for name in node.inputs + node.outputs}
        unsure -= schedule.program.stored()
        return np.array([port.tensor in unsure for port in schedule.ports])


def _digit(layout: Layout) -> int:
    return next((dim for dim, axes in enumerate(layout.dims) if axes), PARTIAL if layout.partial else WHOLE)
