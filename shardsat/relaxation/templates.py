"""The least that a recipe uses, for any degrees, in a fraction of a millisecond.

Under a recipe each mesh axis does its job whatever the others do. So the merge runs once for each job, on one axis, and
those templates are laid over each other. Microbatches are one more axis that splits the batch. docs/bounds.md says
what is left out, so that no figure is above the recipe's price.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats, Ints
from shardsat.cost.model import CostModel, Work
from shardsat.greedy.plans import Baselines
from shardsat.greedy.roles import Roles, Storage
from shardsat.recipes.recipe import STAGE_AXES
from shardsat.relaxation import resources
from shardsat.relaxation.moves import PARTIAL, WHOLE, Digits, MoveTimes
from shardsat.relaxation.parts import BlockParts
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Layout
from shardsat.space.memory import ALWAYS
from shardsat.space.problem import Problem
from shardsat.step.padding import vocabularies

AXES = ("microbatches", *STAGE_AXES)
"""The columns of all arrays of sizes and of digits."""
_TP = AXES.index("tp")


class Duty(NamedTuple):
    """What one axis does under a recipe."""

    splits: str
    """`data`; for context parallelism `heads` or `keys`; for tensor parallelism `tensor` or `sequence`."""
    size: int
    """In its template: the least prime that divides its real size, or 1 for an axis that the recipe lacks."""
    splits_experts: bool = False
    regathers: bool = False
    whole_vocabulary: bool = False
    zero: int = 0


class Templates:
    """Of one step of the shortened model. `problem_on` gives it on a mesh of one axis of some size."""

    def __init__(self, problem_on: Callable[[int], Problem], moves: MoveTimes, pads: bool) -> None:
        self.problem, self.moves, self.pads = problem_on(1), moves, pads
        self._baselines = functools.cache(lambda size: Baselines(problem_on(size), Deadline(0)))
        self._walked = functools.cache(self._walk)
        self.overlay = functools.cache(self._overlay)
        schedule, self.parts = self.problem.schedule, BlockParts(self.problem)
        self.block_of, types = np.array(self.parts.of_ports), schedule.program.types
        self.is_weight = np.array([port.tensor in self.problem.weights_and_gradients for port in schedule.ports])
        self.is_loose = np.array([port.tensor in self.parts.loose for port in schedule.ports])
        self.elements = np.array([types[port.tensor].elements for port in schedule.ports])
        self.ends = np.array([move[:2] for move in schedule.moves], dtype=np.int64).reshape(-1, 2).T
        resident = ("weights", "gradients", "optimizer")
        by_holding = [(*each[:4], each.item_bytes, each.category in resident) for each in self.problem.holdings]
        self.holdings = np.array(by_holding, dtype=np.int64).reshape(-1, 6).T
        points: list[list[int]] = [[] for _ in self.parts.starts]
        for step, slot in zip(schedule.program.steps, schedule.slots, strict=True):
            points[self.block_of[slot.ports[-1]]] += [slot.point] * (step.phase != "update")
        self.points = [np.array(each, dtype=np.int64) for each in points]
        """By block, those of its ops in both passes."""

    @functools.cached_property
    def crossing(self) -> list[list[int]]:
        """For each border between two blocks, the ports of the tensors that a cut there sends on."""
        schedule, local = self.problem.schedule, self.problem.schedule.program.locally_made()
        by_border: list[dict[str, int]] = [{} for _ in self.parts.starts[1:]]
        for source, target, phase, _ in schedule.moves:
            if phase == "forward" and (name := schedule.ports[source].tensor) not in local:
                for border in range(self.block_of[source], self.block_of[target]):
                    by_border[border].setdefault(name, source)
        return [list(each.values()) for each in by_border]

    def _overlay(self, duties: tuple[Duty, ...], is_cut: bool) -> "Overlay":
        walks = [self._walked(each._replace(zero=0))[each.zero] for each in duties]
        digits = np.array(
            [walk if duty.size > 1 else 0 * walk + WHOLE for duty, walk in zip(duties, walks, strict=True)]
        )
        return Overlay(self, digits.T, is_cut)

    def _walk(self, duty: Duty) -> list[Ints]:
        """By stage of ZeRO, what the axis does at each port."""
        if duty.size == 1:
            return [np.zeros(len(self.elements), dtype=np.int64)] * 4
        axis, is_tensor = ("x",), duty.splits in ("tensor", "sequence")
        roles = Roles(
            data=axis if duty.splits == "data" else (),
            tensor=axis if is_tensor else (),
            sequence=duty.splits == "sequence",
            context=axis if duty.splits in ("heads", "keys") else (),
            experts=axis if duty.splits_experts else (),
            gathers_keys=duty.splits == "keys",
            whole_vocabulary=duty.whole_vocabulary,
        )
        storages = [Storage(zero, axis, duty.regathers) for zero in range(1 if is_tensor else 4)]
        plans, digit = self._baselines(duty.size).from_roles(roles, storages), functools.cache(_digit)
        return [np.array([digit(layout) for layout in plan.layouts]) for plan in plans]


def _digit(layout: Layout) -> int:
    return next((dim for dim, axes in enumerate(layout.dims) if axes), PARTIAL if layout.partial else WHOLE)


class _Kernel(NamedTuple):
    signature: Signature
    splits: bytes
    """By port and axis."""
    queries: bytes
    resource: int


class _Move(NamedTuple):
    port: int
    """One that it leads to."""
    before: Digits
    after: Digits
    resource: int
    counts: Floats
    """By block."""


class Overlay:
    """The templates of a recipe's axes. Usages are by block of the shortened model, and by resource."""

    def __init__(self, step: Templates, digits: Ints, is_cut: bool) -> None:
        self._step = step
        self._digits = digits
        """By port and axis."""
        self._counts = ~(step.is_loose & is_cut)
        """By port, whether its moves and its memory count."""
        self._free = step.parts.free if is_cut else set()
        self._blocks = len(step.parts.starts)

    def divides(self, sizes: Floats) -> Flags:
        """For each row of sizes, whether the axes can split all that their templates do."""
        lengths, splitting = self._split_dims
        fits: Flags = (lengths % _pieces(sizes, splitting) == 0).all(axis=-1)
        return fits

    @functools.cached_property
    def _split_dims(self) -> tuple[Ints, Flags]:
        """Their lengths, and the axes on each. A vocabulary that may be padded always divides."""
        problem, graph = self._step.problem, self._step.problem.schedule.program.graph
        padded = {graph.types[name].shape[dim] for name, dim in vocabularies(graph) if self._step.pads}
        ports = {(problem.type_at(port).shape, tuple(row)) for port, row in enumerate(self._digits.tolist())}
        dims = {
            (shape[dim], *(each == dim for each in digits))
            for shape, digits in ports
            for dim in digits
            if dim >= 0 and shape[dim] not in padded
        }
        table = np.array(sorted(dims), dtype=np.int64).reshape(-1, 1 + len(AXES))
        return table[:, 0], table[:, 1:] > 0

    @functools.cached_property
    def _kernels(self) -> dict[_Kernel, Floats]:
        """Each with how often each block runs it."""
        schedule, splits = self._step.problem.schedule, self._digits >= 0
        found: dict[_Kernel, Floats] = defaultdict(lambda: np.zeros(self._blocks))
        for (node, phase, _), slot in zip(schedule.program.steps, schedule.slots, strict=True):
            signature, ports = node.signature, list(slot.ports)
            if not signature.is_view and node.outputs[0] not in self._free:
                queries = self._digits[ports[signature.scores.query_operand]] == 1 if signature.scores else np.zeros(0)
                kernel = _Kernel(signature, splits[ports].tobytes(), queries.tobytes(), resources.COMPUTE[phase])
                found[kernel][self._step.block_of[ports[-1]]] += 1
        return found

    def compute(self, sizes: Floats, once_a_step: bool) -> Floats:
        """For each row of sizes: of the two passes, or else of the update."""
        usage, costs = np.zeros((len(sizes), self._blocks, resources.COUNT)), self._step.problem.costs
        for (signature, by_port, queries, resource), counts in self._kernels.items():
            if (resource == resources.UPDATE) == once_a_step:
                splits = np.frombuffer(by_port, dtype=np.bool_).reshape(-1, len(AXES))
                tensors = zip(signature.operands + signature.results, signature.traffic, strict=True)
                touched = 1 / _pieces(sizes, splits) @ [float(tensor.elements * traffic) for tensor, traffic in tensors]
                work = Work(_pieces(sizes, np.logical_or.reduce(splits)[None])[:, 0], touched)
                if queries:
                    work = work._replace(
                        query_pieces=_pieces(sizes, np.frombuffer(queries, dtype=np.bool_)[None])[:, 0]
                    )
                # Floats may round a time up to the next nanosecond.
                usage[:, :, resource] += np.outer(
                    np.maximum(0, costs.kernel_time(signature, work).astype(np.float64) - 1), counts
                )
        return usage

    @functools.cached_property
    def _moves(self) -> list[_Move]:
        step, found = self._step, dict[object, _Move]()
        schedule, (before, after) = step.problem.schedule, self._digits[step.ends]
        for at in np.flatnonzero((before != after)[:, 1:].any(axis=1) & self._counts[step.ends[1]]):
            _, target, phase, _ = schedule.moves[at]
            resource = resources.of_move(step.is_weight[target], phase, schedule.ports[target].role)
            own = (tuple(before[at].tolist()), tuple(after[at].tolist()), resource)
            move = found.setdefault((step.problem.cargo_at(target), own), _Move(target, *own, np.zeros(self._blocks)))
            move.counts[step.block_of[target]] += 1
        return list(found.values())

    def traffic(self, sizes: Floats, costs: CostModel, of_weights: bool) -> Floats:
        """A weight that might be too small for all the devices to share is left out."""
        step, usage = self._step, np.zeros((self._blocks, resources.COUNT))
        for port, before, after, resource, counts in self._moves:
            if step.is_weight[port] == of_weights:
                cargo, devices = step.problem.cargo_at(port), costs.mesh.devices
                is_shared = any(size >= devices if step.pads else size % devices == 0 for size in cargo.tensor.shape)
                if is_shared or not of_weights or max(*before[1:_TP], *after[1:_TP]) < 0:
                    nbytes = cargo.tensor.nbytes // int(sizes[0] if before[0] >= 0 else 1)
                    usage[:, resource] += counts * step.moves.time(costs, cargo, nbytes, before[1:], after[1:])
        return usage

    def cut(self, sizes: Floats, costs: CostModel) -> Floats:
        """The least that one adds to the start and to the end of a chunk, by resource."""
        by_border = {tuple(self._sent(port) for port in ports): ports for ports in self._step.crossing}
        each = (
            sum((self._sending(port, sizes, costs) for port in ports), np.zeros((2, resources.COUNT)))
            for ports in by_border.values()
        )
        least: Floats = functools.reduce(np.minimum, each)
        return least

    def _sent(self, port: int) -> object:
        schedule = self._step.problem.schedule
        has_gradient = f"{schedule.ports[port].tensor}:grad" in schedule.program.types
        return self._step.problem.type_at(port), self._digits[port].tobytes(), has_gradient

    def _sending(self, port: int, sizes: Floats, costs: CostModel) -> Floats:
        """Each device of the tensor axis sends a part. If they held all of it, the receivers gather it again."""
        problem, held = self._step.problem, tuple(self._digits[port].tolist())
        cargo, usage = problem.cargo_at(port)._replace(unwritten=False), np.zeros((2, resources.COUNT))
        pieces = math.prod(size for axis, size in enumerate(sizes.tolist()) if held[axis] >= 0 or axis == _TP)
        half, gathering = self._step.moves.half_send(costs, int(cargo.tensor.nbytes // pieces)), 0.0
        if held[_TP] == WHOLE and held[0] >= 0 and cargo.tensor.shape[-1] % sizes[_TP] == 0:
            sent = (*held[1:_TP], cargo.tensor.rank - 1)
            gathering = self._step.moves.time(costs, cargo, cargo.tensor.nbytes // int(sizes[0]), sent, held[1:])
        usage[:, resources.FORWARD_MOVES] = half + gathering, half
        if f"{problem.schedule.ports[port].tensor}:grad" in problem.schedule.program.types:
            usage[:, resources.BACKWARD_MOVES] = half, half + gathering
        return usage

    def memory(self, sizes: Floats) -> Floats:
        """Three rows, by block: what is always held, what a microbatch saves, and the most beyond those."""
        splits, differs, by_kind = self._holdings
        held = (differs @ (sizes > 1) | ~differs.any(axis=1)) / _pieces(sizes[None], splits)[0]
        resident, saved, live = np.split(held @ by_kind, [self._blocks, 2 * self._blocks])
        return np.array(
            [resident, saved, [live[points].max(initial=0) for points in self._step.points] - saved.cumsum()]
        )

    @functools.cached_property
    def _holdings(self) -> tuple[Flags, Flags, Floats]:
        """For each kind of them: the axes that split it, and those on which it has to differ from its twin to count.

        And its whole bytes: by block those that are resident, then those that are saved, and then by point all others.
        """
        step, schedule = self._step, self._step.problem.schedule
        port, twin = step.holdings[:2]
        differs = (self._digits[port] != self._digits[twin]) & (twin != ALWAYS)[:, None] & (np.arange(len(AXES)) > 0)
        counts = self._counts[port] & ((twin == ALWAYS) | differs.any(axis=1))
        port, _, start, end, item_bytes, is_resident = step.holdings[:, counts]
        flags = np.hstack([self._digits[port] >= 0, differs[counts]])
        _, first, kind_of = np.unique(flags @ (1 << np.arange(flags.shape[1])), return_index=True, return_inverse=True)
        size, by_block = step.elements[port] * item_bytes.astype(float), np.zeros((2, len(first), self._blocks))
        passing, changes = size * (1 - is_resident), np.zeros((len(first), schedule.horizon + 1))
        is_saved = (start <= schedule.seed_point) & (schedule.seed_point < end) & bool(schedule.program.trained)
        for row, amounts in zip(by_block, (size - passing, passing * is_saved), strict=True):
            np.add.at(row, (kind_of, step.block_of[port]), amounts)
        np.add.at(changes, (kind_of, start), passing)
        np.add.at(changes, (kind_of, end), -passing)
        return flags[first, : len(AXES)], flags[first, len(AXES) :], np.hstack([*by_block, changes.cumsum(axis=1)])


def _pieces(sizes: Floats, splits: Flags) -> Floats:
    """By row of sizes and row of splits. The last dim of both is the axis."""
    pieces: Floats = np.where(splits, sizes[:, None, :], 1).prod(axis=-1)
    return pieces
