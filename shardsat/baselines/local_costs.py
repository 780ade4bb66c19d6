"""Which moves exist, and the prices that guide a baseline's local choices."""

import functools

from shardsat.cost.compute import compute_time, local_elements
from shardsat.sharding.layout import Layout
from shardsat.sharding.tensor import TensorType
from shardsat.space.problem import Charge, Problem

IMPOSSIBLE = 2**200
_BYTE_OVER_ANY_TIME = 2**64


def reachable(source: Layout, target: Layout) -> bool:
    """No move makes a tensor partial."""
    return not target.partial or (target.reduction == source.reduction and set(target.partial) <= set(source.partial))


class LocalCosts:
    """In nanoseconds, except that bytes sent come first when they are the objective."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.move = functools.cache(self._move)
        self.compute = functools.cache(functools.partial(compute_time, mesh=problem.mesh, hardware=problem.hardware))
        self.elements = functools.cache(functools.partial(local_elements, mesh=problem.mesh))

    def least_price(self, amount: int) -> int:
        """The least that a sum of these costs can come to by the objective. They say nothing of memory."""
        if self._problem.objective == "time":
            return int(Charge(hidden=self._problem.overlap).exposed(amount))
        return amount // _BYTE_OVER_ANY_TIME if self._problem.objective == "bytes" else 0

    def _move(self, tensor: TensorType, source: Layout, target: Layout) -> int:
        if source == target:
            return 0
        if not reachable(source, target):
            return IMPOSSIBLE
        per_byte = _BYTE_OVER_ANY_TIME * (self._problem.objective == "bytes")
        route = self._problem.router.route(tensor, source, target)
        return sum(hop.traffic.nanoseconds + hop.traffic.bytes_sent * per_byte for hop in route)
