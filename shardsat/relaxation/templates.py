"""The least that a recipe uses, for any degrees, in a fraction of a millisecond.

Under a recipe each mesh axis does its job whatever the others do. So the merge runs once for each job, on one axis, and
those templates are laid over each other. Microbatches are one more axis that splits the batch. docs/bounds.md says
what is left out, so that no figure is above the recipe's price.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats, Ints
from shardsat.cost.model import CostModel, Work
from shardsat.graph.graph import Graph
from shardsat.greedy.plans import Baselines
from shardsat.greedy.roles import Roles, Storage
from shardsat.recipes.recipe import STAGE_AXES
from shardsat.relaxation import resources
from shardsat.relaxation.moves import PARTIAL, WHOLE, Digits, MoveTimes
from shardsat.relaxation.parts import BlockParts
from shardsat.relaxation.pricing import subset_sizes
from shardsat.rules.ops.definition import Signature, Trait
from shardsat.rules.ops.routing import QUEUE_DIMS
from shardsat.sharding.layout import Layout
from shardsat.space.memory import ALWAYS, memory_terms
from shardsat.space.problem import Problem

AXES = ("microbatches", *STAGE_AXES, "slots")
"""The columns of all arrays of sizes and of digits. The last makes up for how the experts' queues are rounded."""
_CP, _TP, _STAGE = AXES.index("cp"), AXES.index("tp"), slice(1, -1)
_COST_OF_LOST_SPLITS = 0.3
_BITS = 1 << np.arange(len(AXES))
_SOMEWHERE = 99
"""The digit of an axis that shrinks a tensor, and never moves it. It is no dim's number."""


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


class _Kernels(NamedTuple):
    """Some ops of a step, in the order of their signatures."""

    signatures: dict[Signature, slice]
    ports: Ints
    """Of one op after the other."""
    starts: Ints
    """By op, the place of its first port."""
    touched: Floats
    """By port, the bytes that the op reads or writes there if nothing is split."""
    queries: Ints
    """By op, the port of its queries, if it is attention."""
    cells: Floats
    """By op, 1 at its block and its resource."""


class Templates:
    """Of one step of the shortened model, which is `whole` before microbatches. `problem_on` gives it on one axis."""

    def __init__(
        self, problem_on: Callable[[int], Problem], whole: Graph, moves: MoveTimes, pads: bool, vocabularies: set[int]
    ) -> None:
        self.problem, self.moves, self.pads = problem_on(1), moves, pads
        self.vocabularies = vocabularies
        """The sizes that would be padded to divide."""
        self._baselines = functools.cache(lambda size: Baselines(problem_on(size), Deadline(0)))
        self._walked = functools.cache(self._walk)
        self.overlay = functools.cache(self._overlay)
        schedule, self.parts = self.problem.schedule, BlockParts(self.problem)
        self.block_of, types = np.array(self.parts.of_ports), schedule.program.types
        self.is_weight = np.array([port.tensor in self.problem.weights_and_gradients for port in schedule.ports])
        self.is_loose = np.array([port.tensor in self.parts.loose for port in schedule.ports])
        self.elements = np.array([types[port.tensor].elements for port in schedule.ports])
        self.padded = {node.signature.operands[0].shape for node, _, _ in schedule.program.steps if node.op == "unpad"}
        """The shapes of the weights that are stored padded."""
        queues = {
            node.signature.results[0].shape[:QUEUE_DIMS]
            for node, _, _ in schedule.program.steps
            if node.op == "dispatch"
        }
        self._is_queue = [types[port.tensor].shape[:QUEUE_DIMS] in queues for port in schedule.ports]
        cut = {
            types[name].shape: dim
            for name in whole.types.keys() & types.keys()
            for dim, (own, before) in enumerate(zip(types[name].shape, whole.types[name].shape, strict=False))
            if own < before
        }
        self._batch_dims = np.array([cut.get(types[port.tensor].shape, WHOLE) for port in schedule.ports])
        """Microbatches also cut what is made of constants, such as a mask, which data parallelism leaves whole."""
        self.ends = np.array([move[:2] for move in schedule.moves], dtype=np.int64).reshape(-1, 2).T
        points: list[tuple[list[int], list[int]]] = [([], []) for _ in self.parts.starts]
        for step, slot in zip(schedule.program.steps, schedule.slots, strict=True):
            points[self.block_of[slot.ports[-1]]][step.phase == "backward"].extend(
                [slot.point] * (step.phase != "update")
            )
        self.points = [np.array(forward + backward, dtype=np.int64) for forward, backward in points]
        """By block, those of its ops in both passes."""
        self.spans = np.array([[(min(each, default=0), max(each, default=-1) + 1) for each in own] for own in points])
        """By block and pass, from its first point to the one after its last."""
        self.holdings = functools.cache(self._holdings)
        self.kernels = functools.cache(self._kernels)

    def _kernels(self, is_cut: bool, once_a_step: bool) -> _Kernels:
        """Of the two passes, or else of the update."""
        schedule, free = self.problem.schedule, self.parts.free if is_cut else ()
        alike: dict[Signature, list[tuple[Sequence[int], int]]] = defaultdict(list)
        for (node, phase, _), slot in zip(schedule.program.steps, schedule.slots, strict=True):
            if (phase == "update") == once_a_step and not node.signature.is_view and node.outputs[0] not in free:
                alike[node.signature].append((slot.ports, resources.COMPUTE[phase]))
        ops = [(signature, *each) for signature, own in alike.items() for each in own]
        ends = np.cumsum([0, *map(len, alike.values())])
        ports = np.array([port for _, own, _ in ops for port in own], dtype=np.int64)
        cells = [self.block_of[own[-1]] * resources.COUNT + resource for _, own, resource in ops]
        return _Kernels(
            dict(zip(alike, map(slice, ends, ends[1:]), strict=True)),
            ports,
            np.cumsum([0, *(len(own) for _, own, _ in ops)])[:-1],
            self.elements[ports] * np.array([float(each) for signature, _, _ in ops for each in signature.traffic]),
            np.array([own[each.scores.query_operand if each.scores else 0] for each, own, _ in ops], dtype=np.int64),
            np.eye(len(self.parts.starts) * resources.COUNT)[cells],
        )

    def _holdings(self, is_cut: bool) -> Ints:
        """In columns. No weight is fetched ahead across a cut."""
        terms = memory_terms(self.problem.schedule) if is_cut else self.problem.holdings
        rows = [(*each[:4], each.item_bytes, each.is_resident) for each in terms]
        return np.array(rows, dtype=np.int64).reshape(-1, 6).T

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
        digits[0] = np.where((digits[0] == WHOLE) & ~self.is_weight, self._batch_dims, digits[0])
        return Overlay(self, np.column_stack([*digits, np.where(self._is_queue, _SOMEWHERE, WHOLE)]), is_cut)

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
        baselines, digit = self._baselines(duty.size), functools.cache(_digit)
        walks = [np.array(list(map(digit, plan.layouts))) for plan in baselines.from_roles(roles, storages)]
        if duty.splits == "tensor":
            return walks
        is_unsure = self._after_lost_splits(walks[0].tolist(), baselines.starts.start(roles).before)
        return [np.where(is_unsure, _SOMEWHERE, each) for each in walks]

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
        self._masks = (digits >= 0) @ _BITS
        """By port, the axes that split it."""
        self._blocks, self._is_cut = len(step.parts.starts), is_cut

    def _divides(self, port: int, digits: Digits, sizes: Sequence[float]) -> bool:
        """Whether the axes can split the tensor as their templates do. A vocabulary that may be padded divides."""
        lengths = self._step.problem.type_at(port).shape
        pieces = (
            math.prod(size for size, own in zip(sizes, digits, strict=True) if own == dim)
            for dim in range(len(lengths))
        )
        return all(
            length % count == 0 or length in self._step.vocabularies
            for length, count in zip(lengths, pieces, strict=True)
        )

    def _can_split_weights(self, tp: int) -> bool:
        return all(length % tp == 0 or length in self._step.vocabularies for length in self._split_lengths)

    @functools.cached_property
    def _split_lengths(self) -> set[int]:
        """Of the weights' dims that the tensor axis splits. What divides one unpadded also divides it as stored."""
        ports = np.flatnonzero(self._step.is_weight & (self._digits[:, _TP] >= 0)).tolist()
        shapes = {port: self._step.problem.type_at(port).shape for port in ports}
        return {shape[self._digits[port, _TP]] for port, shape in shapes.items() if shape not in self._step.padded}

    @functools.cached_property
    def _partial_at_cuts(self) -> Flags:
        """By axis. Such a tensor is reduced to be sent, which may spare the next block some moves."""
        crossing = [port for ports in self._step.crossing for port in ports if self._is_cut]
        found: Flags = np.logical_or.reduce(self._digits[crossing] == PARTIAL)
        return found

    def compute(self, sizes: Floats, once_a_step: bool) -> Floats:
        """For each row of sizes: of the two passes, or else of the update."""
        kernels, pieces = self._step.kernels(self._is_cut, once_a_step), subset_sizes(sizes)
        masks, times = self._masks[kernels.ports], np.zeros((len(kernels.starts), len(sizes)))
        work = (
            pieces.T[np.bitwise_or.reduceat(masks, kernels.starts)],
            np.add.reduceat(kernels.touched[:, None] / pieces.T[masks], kernels.starts),
            pieces.T[(self._digits[kernels.queries] == 1) @ _BITS],
        )
        for signature, own in kernels.signatures.items():
            times[own] = self._step.problem.costs.kernel_time(signature, Work(work[0][own], work[1][own], work[2][own]))
        # Floats may round a time up to the next nanosecond.
        usage = np.maximum(0, times.T - 1) @ kernels.cells / self._doubt(sizes)[:, None]
        return usage.reshape(len(sizes), self._blocks, resources.COUNT)

    def _doubt(self, sizes: Floats) -> Floats:
        """Where the tensor axis cannot split the weights, it may split anything else. That gains at most its size."""
        return np.array([1 if self._can_split_weights(int(each)) else each for each in sizes[:, _TP]])

    def optimism(self, sizes: Floats) -> float:
        """A guess at how many times its bound a recipe costs, where the templates have to assume the best.

        A tensor axis that cannot split the weights more likely loses its size than gains it. And attention that is
        written out op by op gathers what a split of the sequence would spare.
        """
        is_unsure = sizes[_CP] > 1 and self._loses_sequence_split
        return float(self._doubt(sizes[None])[0] ** 2 * (1 + _COST_OF_LOST_SPLITS * is_unsure))

    @functools.cached_property
    def _loses_sequence_split(self) -> bool:
        return bool((self._digits[:, _CP] == _SOMEWHERE).any())

    @functools.cached_property
    def _moves(self) -> list[list[_Move]]:
        """Of activations, and of weights and gradients."""
        step, found = self._step, dict[object, _Move]()
        schedule, (before, after) = step.problem.schedule, self._digits[step.ends]
        for at in np.flatnonzero((before != after)[:, 1:].any(axis=1) & self._counts[step.ends[1]]):
            _, target, phase, _ = schedule.moves[at]
            resource = resources.of_move(step.is_weight[target], phase, schedule.ports[target].role)
            own = (tuple(before[at].tolist()), tuple(after[at].tolist()), resource)
            move = found.setdefault((step.problem.cargo_at(target), own), _Move(target, *own, np.zeros(self._blocks)))
            move.counts[step.block_of[target]] += 1
        return [[each for each in found.values() if step.is_weight[each.port] == wanted] for wanted in (False, True)]

    def traffic(self, sizes: Floats, costs: CostModel, of_weights: bool) -> Floats:
        """Moves that the recipe might not make are left out: where a size does not divide, or a cut interferes."""
        step, usage, each_size = self._step, np.zeros((self._blocks, resources.COUNT)), sizes.tolist()
        doubted = {axis for axis in range(1, len(AXES)) if self._partial_at_cuts[axis] and sizes[axis] > 1}
        doubted |= set() if self._can_split_weights(int(sizes[_TP])) else {_TP}
        # A family's recipes factor the data axis in several ways, and a move over it may be quicker in two stages.
        doubted |= set() if of_weights else {AXES.index("replica"), AXES.index("dp")}
        for port, before, after, resource, counts in self._moves[of_weights]:
            cargo, devices = step.problem.cargo_at(port), costs.mesh.devices
            if of_weights:
                is_shared = any(size >= devices if step.pads else size % devices == 0 for size in cargo.tensor.shape)
                is_sure = is_shared or max(*before[1:_TP], *after[1:_TP]) < 0
            else:
                is_sure = self._divides(port, before, each_size) and self._divides(port, after, each_size)
            if is_sure and all(before[axis] == after[axis] for axis in doubted):
                nbytes = int(cargo.tensor.nbytes / math.prod(each_size[axis] for axis in (0, -1) if before[axis] >= 0))
                usage[:, resource] += counts * step.moves.time(costs, cargo, nbytes, before[_STAGE], after[_STAGE])
        return usage

    def cut(self, sizes: Floats, costs: CostModel) -> Floats:
        """The least that one adds at either of its ends, by resource. Each device of the tensor axis sends a part."""
        problem, program, usage = self._step.problem, self._step.problem.schedule.program, np.zeros(resources.COUNT)
        buffers = sizes[0] * program.microbatches * program.software.keeps_receive_buffers

        def sending(port: int) -> Floats:
            pieces = sizes.prod(where=(self._digits[port] >= 0) | (np.arange(len(AXES)) == _TP))
            has_gradient = f"{problem.schedule.ports[port].tensor}:grad" in program.types
            time = self._step.moves.half_send(costs, size := int(problem.type_at(port).nbytes // pieces))
            return np.array([time, time * has_gradient, size * buffers * has_gradient])

        usage[[*resources.MOVES, resources.RESIDENT]] = np.min(
            [sum(map(sending, ports), np.zeros(3)) for ports in self._step.crossing], axis=0
        )
        return usage

    def memory(self, sizes: Floats) -> Floats:
        """Three rows, by block: what is always held, what a microbatch saves, and the most beyond those."""
        masks, differs, by_kind = self._holdings
        held = (differs @ (sizes > 1) | ~differs.any(axis=1)) / subset_sizes(sizes[None])[0, masks]
        resident, saved, live = np.split(held @ by_kind / self._doubt(sizes[None]), [self._blocks, 2 * self._blocks])
        most = np.array([live[points].max(initial=0) for points in self._step.points])
        return np.array([resident, saved, np.maximum(0, most - saved) if self._is_cut else most - saved.cumsum()])

    @functools.cached_property
    def _holdings(self) -> tuple[Ints, Flags, Floats]:
        """For each kind of them: the axes that split it, and those on which it has to differ from its twin to count.

        And its whole bytes: by block those that are resident, then those that are saved, and then by point all others.
        In a pipeline, a block's neighbours may be on other ranks, so each holding counts only during its own block.
        """
        step, schedule = self._step, self._step.problem.schedule
        holdings = step.holdings(self._is_cut)
        port, twin = holdings[:2]
        differs = (self._digits[port] != self._digits[twin]) & (twin != ALWAYS)[:, None] & (np.arange(len(AXES)) > 0)
        counts = self._counts[port] & ((twin == ALWAYS) | differs.any(axis=1))
        port, _, start, end, item_bytes, is_resident = holdings[:, counts]
        masks, differs = self._masks[port], differs[counts]
        _, first, kind_of = np.unique(masks << len(AXES) | differs @ _BITS, return_index=True, return_inverse=True)
        size, by_block = step.elements[port] * item_bytes.astype(float), np.zeros((2, len(first), self._blocks))
        passing, changes = size * (1 - is_resident), np.zeros((len(first), schedule.horizon + 1))
        is_saved = (start <= schedule.seed_point) & (schedule.seed_point < end) & bool(schedule.program.trained)
        for row, amounts in zip(by_block, (size - passing, passing * is_saved), strict=True):
            np.add.at(row, (kind_of, step.block_of[port]), amounts)
        for first_point, stop in (
            step.spans[step.block_of[port]].transpose(1, 2, 0) if self._is_cut else [(0, schedule.horizon)]
        ):
            np.add.at(changes, (kind_of, np.clip(start, first_point, stop)), passing)
            np.add.at(changes, (kind_of, np.clip(end, first_point, stop)), -passing)
        return masks[first], differs[first], np.hstack([*by_block, changes.cumsum(axis=1)])
