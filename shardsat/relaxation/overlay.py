"""The least that a recipe's blocks use, for any degrees and any microbatch, from the templates of its axes.

docs/search.md says what is left out, so that no figure is above the recipe's price. Usages are by block of the
shortened model, and by resource.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Flags, Floats, Ints
from shardsat.cost.model import CostModel, Work
from shardsat.relaxation import resources
from shardsat.relaxation.moves import PARTIAL, SOMEWHERE, WHOLE, MoveTimes
from shardsat.relaxation.op_times import SHAVED
from shardsat.relaxation.pricing import pieces_by_mask, subset_sizes, whole_bytes
from shardsat.relaxation.recipe_moves import RecipeMoves, distinct
from shardsat.relaxation.scaling import Scale
from shardsat.relaxation.templates import Duty, Templates
from shardsat.rules.ops.definition import Scores
from shardsat.space.memory import ALWAYS

_COST_OF_LOST_SPLITS = 0.3


class _Kernels(NamedTuple):
    """The distinct ones."""

    figures: Floats
    sharers: Ints
    touched: Floats
    """By kernel, and by a tensor's growth and the axes that split it."""
    attention: dict[Scores, Ints]
    counts: Floats
    """By kernel, and by block and resource."""
    launching: Floats
    """The same, in the host's time."""
    only_weights: Flags


class Overlay:
    def __init__(self, step: Templates, duties: tuple[Duty, ...], is_cut: bool, hidden: tuple[float, ...]) -> None:
        """`hidden` is by purpose, the share of a move that can run beside compute."""
        self.step, self._duties, self._is_cut, self._exposed = step, duties, is_cut, 1 - np.array(hidden)
        self._kernels = functools.cache(self._distinct_kernels)
        self.moves = functools.cache(self._distinct_moves)
        self.doubt = functools.cache(self._doubt)

    def _digits(self, ports: Ints) -> Ints:
        """By port and axis."""
        columns = [self.step.digits(each)[ports] for each in self._duties]
        return np.array(columns, dtype=np.int64).reshape(len(columns), len(ports)).T

    def _masks(self, flags: Flags) -> Ints:
        masks: Ints = flags @ (1 << np.arange(len(self._duties)))
        return masks

    def _doubt(self, sizes: tuple[int, ...]) -> int:
        """Where the tensor axes do not divide the weights, they may split anything else. That gains at most this."""
        pieces = pieces_by_mask(sizes).tolist()
        if not any(length % pieces[mask] for length, mask in self._split_lengths):
            return 1
        return math.prod(size for size, duty in zip(sizes, self._duties, strict=True) if duty.is_tensor)

    @functools.cached_property
    def _split_lengths(self) -> set[tuple[int, int]]:
        """Of weights' dims, each with the tensor axes on it. What divides one unpadded also divides it as stored."""
        step, ports = self.step, self.step.unpadded_weights
        digits = np.where([each.is_tensor for each in self._duties], self._digits(ports), WHOLE)
        first = distinct(np.column_stack([step.cargo_numbers[ports], digits]))[0]
        found = {
            (step.problem.type_at(port).shape[dim], int(self._masks(own == dim)))
            for port, own in zip(ports[first].tolist(), digits[first], strict=True)
            for dim in set(own.tolist()) - {WHOLE, PARTIAL, SOMEWHERE}
        }
        return {each for each in found if each[0] not in step.vocabularies}

    @property
    def optimism(self) -> float:
        """A guess at how many times its bound a recipe costs, where the templates have to assume the best.

        Attention that is written out op by op gathers what a split of the sequence would spare.
        """
        return 1 + _COST_OF_LOST_SPLITS * self._loses_sequence_split

    @functools.cached_property
    def _loses_sequence_split(self) -> bool:
        contexts = (each._replace(in_experts="") for each in self._duties if each.splits in ("heads", "keys"))
        return any((self.step.digits(each) == SOMEWHERE).any() for each in contexts)

    def _distinct_kernels(self, once_a_step: bool) -> _Kernels:
        step, ops, width = self.step, self.step.ops(self._is_cut, once_a_step), 1 << len(self._duties)
        masks, lengths = self._masks(self._digits(ops.ports) >= 0), np.diff(ops.starts, append=len(ops.ports))
        op_of = np.repeat(np.arange(len(lengths)), lengths)
        by_place = np.zeros((len(lengths), lengths.max(initial=0)), dtype=np.int64)
        by_place[op_of, np.arange(len(masks)) - ops.starts[op_of]] = masks
        first, kind_of = distinct(np.column_stack([ops.signatures, ops.only_weights, by_place]))
        touched = np.zeros((len(lengths), step.scaling.growths * width))
        np.add.at(touched, (op_of, step.growths[ops.ports] * width + masks), ops.touched)
        counts = np.zeros((len(first), step.blocks * resources.COUNT))
        np.add.at(counts, (kind_of, ops.cells), 1)
        launching, (blocks, counted_as) = np.zeros_like(counts), np.divmod(ops.cells, resources.COUNT)
        hosts = np.take(resources.HOSTS, counted_as, mode="clip")
        launches = ops.figures[2] * step.problem.streams.launch_time * (not once_a_step)
        np.add.at(launching, (kind_of, blocks * resources.COUNT + hosts), launches)
        attention = defaultdict(list)
        for kernel, op in enumerate(first.tolist()):
            if scores := ops.scores[op]:
                attention[scores].append(kernel)
        return _Kernels(
            ops.figures[:, first],
            np.bitwise_or.reduce(by_place[first], axis=1),
            touched[first],
            {scores: np.array(own) for scores, own in attention.items()},
            counts,
            launching,
            ops.only_weights[first],
        )

    def compute(
        self, sizes: Sequence[Sequence[int]], ratios: Floats, once_a_step: bool = False, adds_up: Flags | bool = True
    ) -> Floats:
        """For each row of sizes and of ratios: of the two passes, or else of the update.

        Unless a row `adds_up` the gradients of several microbatches, what is done to those alone is left out.
        """
        kernels, costs, ratios = self._kernels(once_a_step), self.step.problem.costs, ratios * SHAVED
        pieces = subset_sizes(np.array(sizes, dtype=np.int64).reshape(len(sizes), len(self._duties)))
        (flops, growths, launches, arithmetic), shares = kernels.figures, ratios[:, :, None] / pieces[:, None, :]
        work = Work(
            flops * ratios[:, growths.astype(np.int64)],
            launches,
            pieces[:, kernels.sharers],
            shares.reshape(len(sizes), -1) @ kernels.touched.T,
            arithmetic.astype(np.int64),
        )
        times = costs.kernel_time(work)
        for scores, own in kernels.attention.items():
            times[:, own] = costs.kernel_time(work.only(own), scores)
        runs, doubts = np.reshape(adds_up, (-1, 1)) | ~kernels.only_weights, [self.doubt(tuple(each)) for each in sizes]
        usage: Floats = times * runs @ kernels.counts / np.array(doubts)[:, None] + runs @ kernels.launching
        return usage.reshape(len(sizes), self.step.blocks, resources.COUNT)

    def _distinct_moves(self, of_weights: bool) -> RecipeMoves:
        """Those that the recipe might not make are left out: where a cut interferes, or the templates are unsure."""
        step, (sources, targets, counted_as) = self.step, self.step.moves[of_weights]
        before, after = self._digits(sources), self._digits(targets)
        # A tensor that is partial at a cut is reduced to be sent, which may spare the next block some moves.
        crossing = np.array([port for ports in step.crossing for port in ports if self._is_cut], dtype=np.int64)
        doubted = (self._digits(crossing) == PARTIAL).any(axis=0)
        if not of_weights:  # ZeRO's groups factor the data axis, and a move over it may be quicker in two stages.
            doubted |= np.array([each.splits == "data" and each.in_experts != "ep" for each in self._duties], bool)
        differs = before != after
        kept = differs.any(axis=1) & ~(differs & doubted).any(axis=1) & ~(step.is_loose[targets] & self._is_cut)
        tensor_axes = np.array([each.is_tensor for each in self._duties], dtype=np.bool_)
        ports, ends = targets[kept], (before[kept], after[kept])
        return RecipeMoves(
            step, ports, *ends, counted_as[kept], self._exposed[step.purposes[ports]], tensor_axes, self.doubt
        )

    def cut(self, moves: MoveTimes, costs: CostModel, scale: Scale, microbatches: int) -> Floats:
        """The least that one adds at either of its ends, by resource. Each device of the tensor axes sends a part."""
        problem, program, usage = self.step.problem, self.step.problem.schedule.program, np.zeros(resources.COUNT)
        buffers, ratios = microbatches * program.software.keeps_receive_buffers, scale.ratios

        def sending(port: int) -> Floats:
            axes = zip(costs.mesh.splitting_axes, self._duties, strict=True)
            pieces = costs.mesh.pieces(
                axis for axis, duty in axes if duty.is_tensor or self.step.digits(duty)[port] >= 0
            )
            has_gradient = f"{problem.schedule.ports[port].tensor}:grad" in program.types
            size = whole_bytes(problem.type_at(port).nbytes * ratios[self.step.growths[port]]) // pieces
            time = moves.half_send(costs, size) * (1 - program.software.hidden_sends)
            return np.array([time, time * has_gradient, size * buffers * has_gradient])

        usage[[*resources.MOVES, resources.RESIDENT]] = np.min(
            [sum(map(sending, ports), np.zeros(3)) for ports in self.step.crossing], axis=0
        )
        return usage

    def host_work(self, sizes: tuple[int, ...], ratios: Floats, of_weights: bool) -> Floats:
        """What offloading the weights takes, with their gradients and state, or else the activations."""
        step, usage = self.step, np.zeros((self.step.blocks, resources.COUNT))
        if work := [each for each in step.parts.host_work if step.is_weight[each.port] == of_weights]:
            ports, times = np.array([each.port for each in work]), np.array([each.nanoseconds for each in work])
            pieces = pieces_by_mask(sizes)[self._masks(self._digits(ports) >= 0)] * self.doubt(sizes)
            cells = step.block_of[ports], list(map(resources.of_host_work, work))
            np.add.at(usage, cells, times * step.elements[ports] * ratios[step.growths[ports]] / pieces)
        return usage

    def lasting(self, sizes: tuple[int, ...], ratios: Floats) -> Floats:
        """For each row of ratios, a row by block for each of the resources of memory."""
        masks, growths, by_kind = self._lasting
        shares = ratios[:, growths] / pieces_by_mask(sizes)[masks]
        held: Floats = shares @ by_kind / self.doubt(sizes)
        return held.reshape(len(ratios), len(resources.MEMORY), self.step.blocks)

    @functools.cached_property
    def _lasting(self) -> tuple[Ints, Ints, Floats]:
        """For each kind of holding: the axes that split it, how it grows, and its whole bytes."""
        step, holdings = self.step, self.step.holdings(self._is_cut)[0]
        (port, *_, item_bytes, is_resident), masks = self._counted(holdings)
        kind, pending, kinds = 1 - is_resident, step.pending, len(resources.MEMORY)
        port, masks = np.append(port, pending), np.append(masks, self._masks(self._digits(pending) >= 0))
        item_bytes = np.append(item_bytes, [step.problem.type_at(each).item_bytes for each in pending.tolist()])
        first, kind_of = distinct(np.column_stack([masks, step.growths[port]]))
        cells = (kind_of * kinds + np.append(kind, 0 * pending + 2)) * step.blocks + step.block_of[port]
        by_kind = np.bincount(cells, step.elements[port] * item_bytes.astype(float), len(first) * kinds * step.blocks)
        return masks[first], step.growths[port[first]], by_kind.astype(float).reshape(len(first), kinds * step.blocks)

    def _counted(self, holdings: Ints) -> tuple[Ints, Ints]:
        """Those that do not lie as their twins do, and the axes that split them."""
        own, twins = self._digits(holdings[0]), self._digits(holdings[1])
        counts = (holdings[1] == ALWAYS) | (own != twins).any(axis=1)
        return holdings[:, counts], self._masks(own[counts] >= 0)

    def working(self, sizes: tuple[int, ...], ratios: Floats, saved: Floats) -> Floats:
        """By block, the most that is held beyond what lasts.

        In a pipeline, a block's neighbours may be on other ranks, so each holding counts only during its own block.
        """
        step, horizon, (port, masks, nbytes, starts, ends) = (
            self.step,
            self.step.problem.schedule.horizon,
            self._passing,
        )
        held = nbytes * ratios[step.growths[port]] / pieces_by_mask(sizes)[masks] / self.doubt(sizes)
        live = (np.bincount(starts, held, horizon + 1) - np.bincount(ends, held, horizon + 1)).cumsum()
        most = np.array([live[forward + backward].max(initial=0) for forward, backward in step.points])
        beyond: Floats = np.maximum(0, most - saved) if self._is_cut else most - saved.cumsum()
        return beyond

    @functools.cached_property
    def _passing(self) -> tuple[Ints, Ints, Floats, Ints, Ints]:
        step = self.step
        (port, _, start, end, item_bytes, _), masks = self._counted(step.holdings(self._is_cut)[1])
        nbytes = step.elements[port] * item_bytes.astype(float)
        if not self._is_cut:
            return port, masks, nbytes, start, end
        spans = np.array([[(min(each, default=0), max(each, default=-1) + 1) for each in own] for own in step.points])
        first, stop = spans[step.block_of[port]].transpose(2, 1, 0)
        starts, ends = np.clip(start, first, stop).ravel(), np.clip(end, first, stop).ravel()
        kept = np.flatnonzero(starts < ends)
        own = kept % max(1, len(port))
        return port[own], masks[own], nbytes[own], starts[kept], ends[kept]
