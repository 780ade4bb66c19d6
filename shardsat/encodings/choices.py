"""What a user's own CP-SAT constraints are written in."""

from collections.abc import Callable
from typing import Any

from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from shardsat.base.errors import InputError, suggest
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.space.pins import GivenLayout, pinnable
from shardsat.space.problem import Problem


class Choice:
    """One tensor's layout. Each method gives a linear expression, which is 0 or 1 unless it counts bytes."""

    def __init__(self, literals: dict[Layout, IntVar], tensor: TensorType, mesh: Mesh) -> None:
        self.literals = literals
        """One for each layout that the tensor may have. Exactly one holds."""
        self._tensor = tensor
        self._mesh = mesh

    def lies_as(self, layout: GivenLayout) -> LinearExpr:
        wanted = Layout.parse(layout)
        wanted.check(self._tensor.shape, self._mesh)
        return self._total(lambda each: each == wanted.only_on(self._mesh.splitting_axes))

    def split_over(self, axis: str, dim: int | None = None) -> LinearExpr:
        """Whether the mesh axis splits this dim, or any."""
        if axis not in self._mesh.names:
            raise InputError(f"the mesh {self._mesh} has no axis {axis!r}. {suggest(axis, self._mesh.names)}")
        if dim is not None and not -self._tensor.rank <= dim < self._tensor.rank:
            raise InputError(f"a tensor {self._tensor} has no dim {dim}. Number its {self._tensor.rank} dims from 0.")
        return self._total(lambda each: axis in (each.split_axes if dim is None else each.dims[dim]))

    def local_bytes(self) -> LinearExpr:
        return self._total(lambda each: local_elements(self._tensor, each, self._mesh) * self._tensor.item_bytes)

    def _total(self, weight: Callable[[Layout], int]) -> LinearExpr:
        return LinearExpr.weighted_sum(list(self.literals.values()), [int(weight(each)) for each in self.literals])


Constraints = Callable[[CpModel, Callable[[str], Choice]], Any]
"""Is given the model, and a function from any name that a pin could fix to its Choice."""


def add_constraints(
    constraints: Constraints, model: CpModel, problem: Problem, literals_at: Callable[[int], dict[Layout, IntVar]]
) -> None:
    ports = pinnable(problem.schedule)

    def choice(name: str) -> Choice:
        if name not in ports:
            raise InputError(f"a constraint names {name!r}, which is no tensor. {suggest(name, ports)}")
        return Choice(literals_at(ports[name]), problem.type_at(ports[name]), problem.mesh)

    constraints(model, choice)
