"""The times of all of a skeleton's ops, in all of their ways to use the axes. A mesh takes one pass over arrays."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from shardsat.base.jit import Floats, Ints
from shardsat.cost.model import CostModel, Work
from shardsat.relaxation.networks import Even, Networks
from shardsat.relaxation.resources import COUNT
from shardsat.relaxation.scaling import Scaling, Sizes
from shardsat.relaxation.skeleton import Op, Skeleton
from shardsat.rules.ops.definition import Scores

# A time that is a whole number of nanoseconds must not be rounded up to the next.
SHAVED = 1 - 1e-12


class EvenTimes:
    """Sums over ops that are split over all devices."""

    def __init__(self, scaling: Scaling, sums: Sequence[Sequence[Op]]) -> None:
        by_scores: dict[Scores | None, list[list[float]]] = defaultdict(list)
        for number, ops in enumerate(sums):
            for op in ops:
                touched = [0.0] * scaling.growths
                for form, traffic in zip(op.forms, op.signature.traffic, strict=True):
                    touched[form.growth] += form.tensor.elements * traffic
                by_scores[op.signature.scores].append(
                    [number, *scaling.flops(op.signature), op.signature.launches, op.signature.arithmetic, *touched]
                )
        self._ops = {scores: np.array(rows, dtype=np.float64).T for scores, rows in by_scores.items()}
        self._sums = len(sums)

    @staticmethod
    def of_kinds(skeleton: Skeleton) -> "EvenTimes":
        """Of the ops that must run, by kind and then by resource."""
        sums: list[list[Op]] = [[] for _ in range(len(skeleton.kinds) * COUNT)]
        for number, kind in enumerate(skeleton.kinds):
            for op, _, resource in kind.vertices:
                if op and resource is not None and not op.is_optional and not op.signature.is_view:
                    sums[number * COUNT + resource].append(op)
        return EvenTimes(skeleton.scaling, sums)

    def at(self, costs: CostModel, devices: int, ratios: Sequence[float]) -> Floats:
        times, shaved = np.zeros(self._sums), np.array(ratios) * SHAVED
        for scores, (sums, flops, growths, launches, arithmetic, *touched) in self._ops.items():
            flops = flops * shaved[growths.astype(np.int64)]
            work = Work(flops, launches, devices, shaved @ touched / devices, arithmetic.astype(np.int64))
            times += np.bincount(sums.astype(np.int64), costs.kernel_time(work, scores), self._sums)
        return times


class OpTimes:
    def __init__(self, networks: Networks) -> None:
        self._networks, self._scaling, self._masks = networks, networks.skeleton.scaling, 1 << networks.axes
        ops = [each for each in networks.values if isinstance(each, Op)]
        states = [networks.ops[op][0] for op in ops]
        widths = [each.splits.shape[1] for each in states]
        self._firsts = list(itertools.accumulate(widths, initial=0))
        """By op, its first row. Each of its ways has one."""
        figures = np.array(
            [(*self._scaling.flops(op.signature), op.signature.launches) for op in ops], dtype=np.float64
        )
        self._flops, growths, self._launches = np.repeat(figures.reshape(-1, 3), widths, axis=0).T
        self._growths = growths.astype(np.int64)
        self._arithmetic = np.repeat([op.signature.arithmetic for op in ops], widths)
        self._sharers = _joined([np.bitwise_or.reduce(each.splits) for each in states])
        self._touched = self._bytes_by_split(ops)
        self._needs, self._lengths, self._length_masks = self._divisions(ops)
        self._attention = self._by_scores(ops)
        self._starts = _joined([first + each.starts for first, each in zip(self._firsts, states, strict=False)])
        self._places, self._choices = self._in_the_pool(ops)
        even = {each.ops: place.start for each, place in networks.values.items() if isinstance(each, Even)}
        self._even, self._even_places = EvenTimes(self._scaling, list(even)), list(even.values())

    def fill(self, pool: Floats, costs: CostModel, pieces: Ints, sizes: Sizes) -> None:
        """`pieces` has the mesh's subset sizes. A time is infinite where a factor does not divide."""
        pool[self._even_places] = self._even.at(costs, int(pieces[-1]), sizes.ratios)
        if not len(self._starts):
            return
        ratios = np.array(sizes.ratios) * SHAVED
        touched = self._touched @ np.outer(ratios, 1 / pieces).ravel()
        work = Work(
            self._flops * ratios[self._growths], self._launches, pieces[self._sharers], touched, self._arithmetic
        )
        times = costs.kernel_time(work)
        for scores, rows in self._attention.items():
            times[rows] = costs.kernel_time(work.only(rows), scores)
        lengths = np.array([self._scaling.size(each, sizes.batch) for each in self._lengths], dtype=np.int64)
        times[self._needs @ (lengths % pieces[self._length_masks]) > 0] = np.inf
        pool[self._places] = np.minimum.reduceat(times, self._starts)[self._choices]

    def _bytes_by_split(self, ops: list[Op]) -> sparse.csr_array:
        """By row, and by a tensor's growth and the axes that split it."""
        rows, columns, amounts = [], [], []
        for op, first in zip(ops, self._firsts, strict=False):
            splits = self._networks.ops[op][0].splits
            for form, traffic, masks in zip(op.forms, op.signature.traffic, splits, strict=True):
                rows.append(first + np.arange(len(masks)))
                columns.append(form.growth * self._masks + masks)
                amounts.append(np.full(len(masks), form.tensor.elements * traffic))
        shape = (self._firsts[-1], self._scaling.growths * self._masks)
        return sparse.csr_array((_joined(amounts).astype(np.float64), (_joined(rows), _joined(columns))), shape)

    def _divisions(self, ops: list[Op]) -> tuple[sparse.csr_array, list[int], Ints]:
        """By row, the divisions that it needs; and for each of those, a size and the axes that split it."""
        rows, columns, numbers = [], [], dict[int, int]()
        for op, first in zip(ops, self._firsts, strict=False):
            states = self._networks.ops[op][0]
            for (name, _), size, masks in zip(
                op.signature.rule.factors, states.sizes.tolist(), states.factors, strict=True
            ):
                if size and name not in op.groups:
                    rows.append(first + (ways := np.flatnonzero(masks)))
                    columns.append(numbers.setdefault(size, len(numbers)) * self._masks + masks[ways])
        cells = (_joined(rows), _joined(columns))
        needs = sparse.csr_array((np.ones_like(cells[0]), cells), (self._firsts[-1], len(numbers) * self._masks))
        return needs, np.repeat(list(numbers), self._masks).tolist(), np.tile(np.arange(self._masks), len(numbers))

    def _by_scores(self, ops: list[Op]) -> dict[Scores, Ints]:
        """Attention's rows."""
        found: dict[Scores, list[Ints]] = defaultdict(list)
        for op, (first, stop) in zip(ops, itertools.pairwise(self._firsts), strict=True):
            if op.signature.scores:
                found[op.signature.scores].append(np.arange(first, stop))
        return {scores: _joined(each) for scores, each in found.items()}

    def _in_the_pool(self, ops: list[Op]) -> tuple[Ints, Ints]:
        """The places of the choices with which an op runs, and for each its number among all ops' choices."""
        places, choices, before = [], [], 0
        for op in ops:
            count = len(self._networks.ops[op][0].starts)
            choices.append(before + np.tile(np.arange(count), 1 + op.chooses))
            places.append(self._networks.values[op].start + np.arange(len(choices[-1])))
            before += count
        return _joined(places), _joined(choices)


def _joined(parts: list[Ints]) -> Ints:
    return np.concatenate([np.zeros(0, dtype=np.int64), *parts])
