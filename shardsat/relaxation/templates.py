"""What a recipe uses, for any degrees, in a fraction of a millisecond.

Under a recipe each mesh axis does its job whatever the others do. So the merge runs once for each job, on one axis, and
those templates are laid over each other. Microbatches are one more axis that splits the batch. The figures are close
estimates: they rank recipes, and prove nothing.
"""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats, Ints
from shardsat.cost.model import CostModel, Work
from shardsat.greedy.plans import Baselines
from shardsat.greedy.roles import Roles, Storage
from shardsat.relaxation import resources
from shardsat.relaxation.pricing import HopPrices
from shardsat.relaxation.skeleton import starts_of
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.moves import Collective
from shardsat.space.memory import ALWAYS
from shardsat.space.problem import Problem
from shardsat.step.cutting import locally_made

AXES = ("microbatches", "replica", "dp", "ep", "cp", "tp")
"""The columns of all arrays of sizes."""

# What an axis does to a tensor, unless it splits a dim.
_WHOLE, _PARTIAL, _ABSENT = -1, -2, -3
_SHRINKING_FIRST = (
    Collective.SLICE,
    Collective.REDUCE_SCATTER,
    Collective.ALL_REDUCE,
    Collective.ALL_TO_ALL,
    Collective.ALL_GATHER,
)


class Manner(NamedTuple):
    """All of a recipe but its degrees."""

    sp: bool
    gathers_keys: bool
    experts: Axes
    recompute: str
    whole_vocab: bool = False
    zero: int = 0


class Templates:
    """For each job of an axis, `problem_for` gives the same shortened step, on a mesh of that one axis."""

    def __init__(self, problem_for: Callable[[str], Problem], hops: HopPrices) -> None:
        self._baselines = functools.cache(lambda job: Baselines(problem_for(job), Deadline(0)))
        self._problem_for = problem_for
        self._walked = functools.cache(self._walk)
        self._step = _Step(problem_for("data"), hops)
        self.overlay = functools.cache(self._overlay)

    def _overlay(self, manner: Manner) -> "Overlay":
        sp, gathers_keys, experts, recompute, whole_vocab, zero = manner
        jobs = {"cp": "keys" if gathers_keys else "heads", "tp": "sequence" if sp else "tensor"}
        walks = (
            self._walked(jobs.get(axis, "data"), axis in experts, recompute, sp, whole_vocab and axis == "tp")
            for axis in AXES
        )
        rows = [walk[zero if axis in AXES[2:5] else 0] for axis, walk in zip(AXES, walks, strict=True)]
        return Overlay(self._step, np.array(rows).T)

    def _walk(self, job: str, has_experts: bool, recompute: str, regathers: bool, whole_vocab: bool) -> list[Ints]:
        """By stage of ZeRO, what the axis does at each port."""
        problem = self._problem_for(job)
        axis, stages = problem.mesh.splitting_axes, range(1 if job in ("tensor", "sequence") else 4)
        roles = Roles(
            data=axis if job == "data" else (),
            tensor=axis if job in ("tensor", "sequence") else (),
            sequence=job == "sequence",
            context=axis if job in ("heads", "keys") else (),
            experts=axis if has_experts else (),
            gathers_keys=job == "keys",
            whole_vocabulary=whole_vocab,
        )
        storages = [Storage(zero, axis, regathers) for zero in stages]
        digit = functools.cache(_digit)
        plans = self._baselines(job).from_roles(roles, storages, recompute)
        found = [np.array([digit(layout) for layout in plan.layouts]) for plan in plans]
        return found if axis else found * len(stages)  # Where the job has nothing to split, all stages are one plan.


def _digit(layout: Layout) -> int:
    other = _ABSENT if layout.is_absent else _PARTIAL if layout.partial else _WHOLE
    return next((dim for dim, axes in enumerate(layout.dims) if axes), other)


class _Step:
    """What all overlays share."""

    def __init__(self, problem: Problem, hops: HopPrices) -> None:
        self.problem, self.hops = problem, hops
        schedule, program = problem.schedule, problem.schedule.program
        starts, local = starts_of(program), locally_made(program)
        self.blocks = len(starts)
        self.block_of = np.array([bisect.bisect(starts, port.origin) - 1 for port in schedule.ports])
        self.is_weight = np.array([port.tensor in problem.weights_and_gradients for port in schedule.ports])
        self.elements = np.array([program.types[port.tensor].elements for port in schedule.ports])
        self.nbytes = np.array([program.types[port.tensor].nbytes for port in schedule.ports])
        by_move = [
            (source, target, resources.of_weights_move(phase, schedule.ports[target].role))
            for source, target, phase, _ in schedule.moves
        ]
        self.moves = np.array(by_move, dtype=np.int64).reshape(-1, 3)
        self.moves[~self.is_weight[self.moves[:, 0]], 2] = resources.MOVES
        middle = self.blocks // 2
        self.sent = sorted({
            source
            for source, target, phase, _ in schedule.moves
            if phase == "forward" and self.block_of[source] < middle <= self.block_of[target]
            if schedule.ports[source].tensor not in local
        })  # fmt: skip
        resident = ("weights", "gradients", "optimizer")
        by_holding = [(*each[:4], each.item_bytes, each.category in resident) for each in problem.holdings]
        self.holdings = np.array(by_holding, dtype=np.int64).reshape(-1, 6).T
        self.points: list[list[int]] = [[] for _ in starts]
        """By block, those of its ops in both passes."""
        for step, slot in zip(program.steps, schedule.slots, strict=True):
            if step.phase != "update":
                self.points[self.block_of[slot.ports[-1]]].append(slot.point)


class _Kernel(NamedTuple):
    signature: Signature
    splits: bytes
    """By port and axis."""
    queries: bytes
    resource: int
    accumulates: bool


class Overlay:
    """A manner's templates. Usages are by block and resource."""

    def __init__(self, step: _Step, digits: Ints) -> None:
        self._step = step
        self._digits = digits
        """By port and axis."""
        self._splits = digits >= 0
        self._is_there = digits[:, 0] != _ABSENT

    @functools.cached_property
    def _kernels(self) -> dict[_Kernel, Floats]:
        """Each with how often each block runs it."""
        schedule, found = self._step.problem.schedule, dict[_Kernel, Floats]()
        for (node, phase, _), slot in zip(schedule.program.steps, schedule.slots, strict=True):
            signature, ports = node.signature, list(slot.ports)
            if self._is_there[ports[-1]] and not signature.is_view:
                queries = self._digits[ports[signature.scores.query_operand]] == 1 if signature.scores else np.zeros(0)
                own = (
                    self._splits[ports].tobytes(),
                    queries.tobytes(),
                    resources.COMPUTE[phase],
                    node.op == "accumulate",
                )
                found.setdefault(_Kernel(signature, *own), np.zeros(self._step.blocks))[
                    self._step.block_of[ports[-1]]
                ] += 1
        return found

    def compute(self, sizes: Floats, accumulates: Flags, once_a_step: bool) -> Floats:
        """For each row of sizes: of the two passes, or else of the update."""
        usage, costs = np.zeros((len(sizes), self._step.blocks, resources.COUNT)), self._step.problem.costs
        for (signature, by_port, queries, resource, only_then), counts in self._kernels.items():
            if (resource == resources.UPDATE) == once_a_step:
                splits = np.frombuffer(by_port, dtype=np.bool_).reshape(-1, len(AXES))
                tensors = zip(signature.operands + signature.results, signature.traffic, strict=True)
                touched = 1 / _pieces(sizes, splits) @ [float(tensor.elements * traffic) for tensor, traffic in tensors]
                work = Work(_pieces(sizes, np.logical_or.reduce(splits)), touched)
                if queries:
                    work = work._replace(query_pieces=_pieces(sizes, np.frombuffer(queries, dtype=np.bool_)).round())
                times = costs.kernel_time(signature, work).astype(np.float64) * (accumulates | (not only_then))
                usage[:, :, resource] += np.outer(times, counts)
        return usage

    @functools.cached_property
    def _moves(self) -> list[tuple[bool, int, tuple[int, ...], tuple[int, ...], int, Floats]]:
        step, counts = self._step, Counter[tuple[bool, int, tuple[int, ...], tuple[int, ...], int, int]]()
        before, after = (self._digits[step.moves[:, side]] for side in (0, 1))
        for at in np.flatnonzero((before != after)[:, 1:].any(axis=1) & self._is_there[step.moves[:, 1]]):
            _, target, resource = step.moves[at].tolist()
            ends = (tuple(before[at].tolist()), tuple(after[at].tolist()))
            counts[bool(step.is_weight[target]), int(step.nbytes[target]), *ends, resource, step.block_of[target]] += 1
        by_block: dict[tuple[bool, int, tuple[int, ...], tuple[int, ...], int], Floats] = {}
        for key, count in counts.items():
            by_block.setdefault(key[:-1], np.zeros(step.blocks))[key[-1]] = count
        return [(*key, each) for key, each in by_block.items()]

    def traffic(self, sizes: Floats, costs: CostModel, of_weights: bool) -> Floats:
        usage, known = np.zeros((self._step.blocks, resources.COUNT)), dict(zip(AXES, sizes.tolist(), strict=True))
        for is_weight, nbytes, before, after, resource, counts in self._moves:
            if is_weight == of_weights:
                usage[:, resource] += counts * self._move(nbytes, before, after, known, costs, is_weight)
        return usage

    def _move(
        self,
        nbytes: float,
        before: tuple[int, ...],
        after: tuple[int, ...],
        sizes: dict[str, float],
        costs: CostModel,
        is_weight: bool,
    ) -> int:
        """Each collective runs over all of its axes at once, or over the innermost apart, whichever is faster."""

        def hop(collective: Collective, axes: Axes, local: float) -> tuple[int, float]:
            pieces = math.prod(map(sizes.__getitem__, axes))
            time = self._step.hops.time(costs, collective, axes, int(local), is_weight and costs.has_buckets)
            shrinks = collective in (Collective.SLICE, Collective.REDUCE_SCATTER)
            return time, local / pieces if shrinks else local * pieces if collective is Collective.ALL_GATHER else local

        for axis, digit in zip(AXES, before, strict=True):
            nbytes /= sizes[axis] if digit >= 0 else 1
        total = 0
        for collective, moved in _collectives(before, after):
            if axes := tuple(axis for axis in moved if sizes[axis] > 1):
                time, ending = hop(collective, axes, nbytes)
                if len(axes) > 1:
                    first, second = (axes[:-1], axes[-1:])[:: 1 if collective is Collective.ALL_GATHER else -1]
                    opening, between = hop(collective, first, nbytes)
                    time = min(time, opening + hop(collective, second, between)[0])
                total, nbytes = total + time, ending
        return total

    def sending(self, sizes: Floats, costs: CostModel) -> int:
        """What crosses a cut in the middle of the model, one way. Each device of the tensor axis sends a part."""
        step, axis = self._step, (str(costs.pipeline),)
        splits = self._splits[step.sent] | (np.array(AXES) == "tp")
        local = (step.nbytes[step.sent] / _pieces(sizes, splits)).astype(np.int64).tolist()
        return sum(step.hops.time(costs, Collective.PERMUTE, axis, size, False) for size in local)

    def memory(self, sizes: Floats) -> Floats:
        """Three rows, by block: what is always held, what a microbatch saves, and the most beyond those."""
        step = self._step
        port, twin, start, end, item_bytes, is_resident = step.holdings
        splits, differs = self._holdings
        held = step.elements[port] * item_bytes / _pieces(sizes, splits) * ((twin == ALWAYS) | (differs @ (sizes > 1)))
        held *= self._is_there[port]
        schedule, passing = step.problem.schedule, held * (1 - is_resident)
        is_saved = (start <= schedule.seed_point) & (schedule.seed_point < end) & bool(schedule.program.trained)
        resident, saved = (
            np.bincount(step.block_of[port], each, step.blocks) for each in (held - passing, passing * is_saved)
        )
        live = np.cumsum(
            np.bincount(start, passing, schedule.horizon + 1) - np.bincount(end, passing, schedule.horizon + 1)
        )
        return np.array([resident, saved, [live[points].max(initial=0) for points in step.points] - np.cumsum(saved)])

    @functools.cached_property
    def _holdings(self) -> tuple[Flags, Flags]:
        """By holding and axis, whether it is split, and whether it lies otherwise than its twin."""
        port, twin = self._step.holdings[:2]
        differs = self._digits[port] != self._digits[twin]
        differs[:, 0] = False
        return self._splits[port], differs


def _pieces(sizes: Floats, splits: Flags) -> Floats:
    """The last dim of both is the axis."""
    pieces: Floats = np.exp2(np.log2(sizes) @ splits.T)
    return pieces


@functools.cache
def _collectives(before: tuple[int, ...], after: tuple[int, ...]) -> list[tuple[Collective, Axes]]:
    def needed(source: int, target: int) -> Collective:
        if source == _PARTIAL:
            return Collective.ALL_REDUCE if target == _WHOLE else Collective.REDUCE_SCATTER
        if source == _WHOLE:
            return Collective.SLICE
        return Collective.ALL_GATHER if target == _WHOLE else Collective.ALL_TO_ALL

    changes = [(axis, needed(*ends)) for axis, *ends in zip(AXES, before, after, strict=True) if ends[0] != ends[1]]
    return [
        (kind, tuple(axis for axis, own in changes if own is kind and axis != AXES[0])) for kind in _SHRINKING_FIRST
    ]
