"""The moves that a recipe is sure to make, and three bounds on their time, each dearer and tighter than the last."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from shardsat.base.jit import Flags, Floats, Ints
from shardsat.cost.model import CostModel
from shardsat.relaxation import resources
from shardsat.relaxation.moves import PARTIAL, SOMEWHERE, WHOLE, MoveTimes
from shardsat.relaxation.pricing import whole_bytes
from shardsat.relaxation.scaling import Scale
from shardsat.relaxation.templates import Templates


def distinct(rows: Ints) -> tuple[Ints, Ints]:
    """The first of each kind of row, and each row's kind."""
    whole = np.ascontiguousarray(rows, dtype=np.int32).view(f"V{4 * rows.shape[1]}").ravel()
    _, first, kind_of = np.unique(whole, return_index=True, return_inverse=True)
    return first, kind_of


class RecipeMoves:
    """Equal ones are taken together. Usages are by block and resource, and for a `Scale` or else by growth."""

    def __init__(
        self,
        step: Templates,
        ports: Ints,
        before: Ints,
        after: Ints,
        counted_as: Ints,
        exposed: Floats,
        tensor_axes: Flags,
        doubt: Callable[[tuple[int, ...]], int],
    ) -> None:
        """The arrays are by move. `before` and `after` say what each axis does.

        `exposed` is the share of the time that counts, and `doubt` is the overlay's.
        """
        self._step, self._doubt = step, doubt
        first, kind_of = distinct(np.column_stack([step.cargo_numbers[ports], before, after]))
        self._before, self._after, self._growths = before[first], after[first], step.growths[ports[first]]
        self._cargoes = [step.problem.cargo_at(port) for port in ports[first].tolist()]
        self._bytes = np.array([each.tensor.nbytes for each in self._cargoes], dtype=np.float64)
        self._packings = [each.packing for each in self._cargoes]
        self._is_weight = bool(step.is_weight[ports].any())
        self._is_sharded = (np.maximum(self._before, self._after)[:, ~tensor_axes] >= 0).any(axis=1)
        self._counts = np.zeros((len(first), step.blocks * resources.COUNT))
        np.add.at(self._counts, (kind_of, step.block_of[ports] * resources.COUNT + counted_as), exposed)
        self._ends = list(zip(map(tuple, self._before.tolist()), map(tuple, self._after.tolist()), strict=True))
        self._shared_by = functools.cache(self._can_be_shared)
        self._lengths = functools.cache(self._split_lengths)

    def by_bytes(self, sizes: Sequence[int], scales: tuple[Scale, ...], fastest: float) -> Floats:
        """However the axes are factored. A device gets all that it lacks, and sends its terms of others' sums."""
        before, after, axes = self._before, self._after, np.array(sizes, dtype=np.float64)

        def pieces(flags: Flags) -> Floats:
            found: Floats = np.where(flags, axes, 1).prod(axis=1)
            return found

        lacking = (1 - 1 / pieces((before >= 0) & (before != after))) / pieces(after >= 0)
        reduced = (before == PARTIAL) & (after != PARTIAL)
        summed = (1 - 1 / pieces(reduced)) / pieces(before != PARTIAL)
        summed += (1 - 1 / pieces(reduced & (after == WHOLE))) / pieces(~(reduced & (after == WHOLE)))
        sent = self._bytes / [each.routes or 1 for each in self._packings]
        return self._by_growth(np.maximum(lacking, summed) * sent / fastest * self._sure(sizes, scales))

    def by_rates(self, moves: MoveTimes, costs: CostModel, sizes: Sequence[int], scales: tuple[Scale, ...]) -> Floats:
        """As if a collective had no latency."""
        per_byte = np.array(list(map(moves.rates(costs), self._ends, self._packings)))
        return self._by_growth(per_byte * self._bytes * self._sure(sizes, scales))

    def by_routes(self, moves: MoveTimes, costs: CostModel, sizes: Sequence[int], scale: Scale) -> Floats:
        nbytes, times = (self._bytes * scale.ratios[self._growths]).tolist(), np.zeros(len(self._ends))
        for at in np.flatnonzero(self._sure(sizes, (scale,))).tolist():
            times[at] = moves.time(costs, self._cargoes[at], whole_bytes(nbytes[at]), *self._ends[at])
        usage: Floats = times @ self._counts
        return usage.reshape(-1, resources.COUNT)

    def _by_growth(self, times: Floats) -> Floats:
        usage: Floats = (times * self._of_growth) @ self._counts
        return usage.reshape(len(usage), -1, resources.COUNT)

    @functools.cached_property
    def _of_growth(self) -> Flags:
        found: Flags = self._growths == np.arange(self._step.scaling.growths)[:, None]
        return found

    def _sure(self, sizes: Sequence[int], scales: tuple[Scale, ...]) -> Flags:
        """Where a size does not divide, the recipe leaves the tensor whole."""
        if self._doubt(tuple(sizes)) > 1:
            return np.zeros(len(self._ends), dtype=np.bool_)
        if self._is_weight:
            return self._shared_by(math.prod(sizes))
        pieces = np.where(self._sharing, np.array(sizes, dtype=np.int64), 1).prod(axis=-1)
        divides: Flags = ~(self._lengths(scales) % pieces).any(axis=1)
        return divides

    def _can_be_shared(self, devices: int) -> Flags:
        pads, shapes = self._step.pads, (each.tensor.shape for each in self._cargoes)
        found = [any(size >= devices if pads else size % devices == 0 for size in shape) for shape in shapes]
        return np.array(found, dtype=np.bool_) | ~self._is_sharded

    @functools.cached_property
    def _sharing(self) -> Flags:
        """By move, by an axis before and after it, and by axis: whether the two split the same dim."""
        both = [(each[:, :, None] == each[:, None, :]) for each in (self._before, self._after)]
        return np.concatenate(both, axis=1)

    def _split_lengths(self, scales: tuple[Scale, ...]) -> Ints:
        """By move, and by an axis before and after it: what divides the dim that it splits at all scales, or 0."""
        free, rows = self._step.vocabularies, []
        for cargo, (before, after) in zip(self._cargoes, self._ends, strict=True):
            shape = self._step.scaling.common_shape(cargo.tensor.shape, scales)
            rows.append(
                [0 if dim < 0 or dim == SOMEWHERE or shape[dim] in free else shape[dim] for dim in before + after]
            )
        return np.array(rows, dtype=np.int64).reshape(self._sharing.shape[:2])
