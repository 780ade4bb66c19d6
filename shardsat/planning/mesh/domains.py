"""Parts of a problem's space that are small enough to search."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from shardsat.cost.symmetry import Symmetry
from shardsat.encodings.table import Narrowing
from shardsat.relaxation.domains import RestrictedDomain
from shardsat.sharding.layout import ABSENT, REDUCTIONS, Layout
from shardsat.sharding.tensor import TensorType
from shardsat.space.problem import Problem


def restricted(problem: Problem, domain: RestrictedDomain, strictly: bool) -> Narrowing:
    """The layouts that a relaxation's solutions used."""

    def kept(tensor: TensorType, is_weight: bool) -> Iterable[Layout] | None:
        return domain.kept(tensor.shape, is_weight, problem.router.listed(tensor).layouts, problem.mesh, strictly)

    return _narrowing(problem, kept)


def within_orbits(problem: Problem, layouts: Mapping[int, Layout], symmetry: Symmetry) -> Narrowing:
    """What swaps make of the layouts, given by port, that any tensor of the same type has. And the whole one."""
    used: dict[tuple[TensorType, bool], set[Layout]] = defaultdict(set)
    for port, layout in layouts.items():
        name = problem.schedule.names[port]
        if not layout.is_absent:
            used[problem.type_at(port), name in problem.weights_and_gradients].update(symmetry.orbit(layout))
    return _narrowing(problem, lambda tensor, is_weight: {Layout.replicated(tensor.rank), *used[tensor, is_weight]})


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
