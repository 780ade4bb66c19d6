"""Parts of a problem's space that are small enough to search."""

import functools
from collections.abc import Callable, Iterable, Sequence

from shardsat.base.deadline import Deadline
from shardsat.encodings.table import Narrowing
from shardsat.sharding.layout import ABSENT, REDUCTIONS, Axes, Layout
from shardsat.sharding.tensor import TensorType
from shardsat.sketch.guide import Guide
from shardsat.space.problem import Problem


def guided(problem: Problem, guide: Guide, strictly: bool) -> Narrowing:
    """The layouts that a sketch's solutions used."""

    def kept(tensor: TensorType, is_weight: bool) -> Iterable[Layout] | None:
        return guide.kept(tensor.shape, is_weight, problem.router.layouts(tensor, Deadline()), problem.mesh, strictly)

    return _narrowing(problem, kept)


def joining(problem: Problem, groups: Sequence[Axes], deadline: Deadline) -> Narrowing:
    """The layouts in which each group of axes acts as one axis."""
    group_of = {axis: group for group in groups for axis in group}

    def is_joined(axes: Axes) -> bool:
        return axes == sum(dict.fromkeys(map(group_of.__getitem__, axes)), ())

    def kept(tensor: TensorType, _: bool) -> Iterable[Layout]:
        for layout in problem.router.layouts(tensor, deadline):
            if all(map(is_joined, layout.dims)) and all(
                {*group_of[axis]} <= {*layout.partial} for axis in layout.partial
            ):
                yield layout

    return _narrowing(problem, kept)


def _narrowing(problem: Problem, kept: Callable[[TensorType, bool], Iterable[Layout] | None]) -> Narrowing:
    @functools.cache
    def allowed(tensor: TensorType, is_weight: bool) -> frozenset[Layout] | None:
        if (layouts := kept(tensor, is_weight)) is None:
            return None
        return frozenset(
            [ABSENT, *(Layout.of(each.dims, each.partial, kind) for each in layouts for kind in REDUCTIONS)]
        )

    types, weights = problem.schedule.program.types, problem.weights_and_gradients
    return Narrowing(functools.cache(lambda name: allowed(types[name], name in weights)))
