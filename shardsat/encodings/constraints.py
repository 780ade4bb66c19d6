"""A rule as CP-SAT constraints. These are the only definition of a legal strategy."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from shardsat.rules.rule import Dim, Rule, Term
from shardsat.sharding.layout import Layout, Layouts
from shardsat.sharding.mesh import Mesh


class RuleVariables:
    """One op's choice. `arriving` lists, for each operand, the reductions by which it could be partial."""

    def __init__(self, model: CpModel, rule: Rule, mesh: Mesh, arriving: Sequence[tuple[str, ...]]) -> None:
        self.rule = rule
        self.mesh = mesh
        self.arriving = arriving
        self.axes = mesh.splitting_axes
        self.terms = rule.operands + rule.results
        self.splits = {(factor, axis): model.new_bool_var("") for factor, _ in rule.factors for axis in self.axes}
        """Whether the axis splits the factor."""
        self.rank = {axis: model.new_int_var(0, len(self.axes) - 1, "") for axis in self.axes}
        """The axis's place among those on its factor, major first."""
        self.carries = {(group, axis): model.new_bool_var("") for group in rule.linear for axis in self.axes}
        """Whether the group of operands is partial on the axis."""
        self.reduction = {kind: model.new_bool_var("") for kind in dict.fromkeys((rule.reduction, *rule.passes))}
        """The one reduction of all that is partial."""

    def on_factor(self, factor: str) -> list[IntVar]:
        return [self.splits[factor, axis] for axis in self.axes]

    def on_axis(self, axis: str) -> list[IntVar]:
        return [self.splits[factor, axis] for factor, _ in self.rule.factors]

    def splitting(self, dim: Dim, axis: str) -> list[IntVar]:
        """The literals of which one holds if the axis splits the dim."""
        return [self.splits[factor, axis] for factor in dim]

    def position(self, dim: Dim, axis: str) -> LinearExpr:
        """Orders the axes that split a dim: by factor, and then by rank."""
        weights = [index * len(self.axes) for index in range(len(dim))]
        return LinearExpr.weighted_sum([*self.splitting(dim, axis), self.rank[axis]], [*weights, 1])

    def leaving_partial(self, index: int, axis: str) -> list[IntVar]:
        """The literals of which one holds if term `index` is partial on the axis.

        A result is partial where an operand was, and where a factor that it lacks is split.
        """
        if index < len(self.rule.operands):
            return [self.carries[group, axis] for group in self.rule.linear if index in group]
        lacked = [self.splits[factor, axis] for factor in self.rule.lacked_by(self.terms[index])]
        return lacked + [self.carries[group, axis] for group in self.rule.linear]

    def read(self, values: Sequence[int]) -> Layouts:
        """The strategy in a solution, given as every variable's value by index."""
        by_rank = sorted(self.axes, key=lambda axis: values[self.rank[axis].index])
        on_factor = {
            factor: tuple(axis for axis in by_rank if values[self.splits[factor, axis].index])
            for factor, _ in self.rule.factors
        }
        reduction = next(kind for kind, literal in self.reduction.items() if values[literal.index])

        def layout(term: Term, partial_when: list[tuple[str, int]]) -> Layout:
            dims = tuple([sum([on_factor[factor] for factor in dim], ()) for dim in term])
            return Layout.of(dims, tuple([axis for axis, variable in partial_when if values[variable]]), reduction)

        return tuple(map(layout, self.terms, self._partial_when))

    @cached_property
    def _partial_when(self) -> list[list[tuple[str, int]]]:
        return [
            [(axis, literal.index) for axis in self.axes for literal in self.leaving_partial(index, axis)]
            for index in range(len(self.terms))
        ]


def encode_rule(
    model: CpModel, rule: Rule, mesh: Mesh, co_shard: bool, arriving: Sequence[tuple[str, ...]]
) -> RuleVariables:
    """Add one op's variables and constraints. Each legal strategy is exactly one solution."""
    op = RuleVariables(model, rule, mesh, arriving)
    one_use_per_mesh_axis(model, op)
    if not co_shard:
        one_mesh_axis_per_dim(model, op)
    axes_on_a_factor_are_ordered(model, op)
    splits_divide_evenly(model, op)
    whole_factors_stay_whole(model, op)
    major_factors_split_first(model, op)
    partial_passes_only_where_linear(model, op)
    return op


def one_use_per_mesh_axis(model: CpModel, op: RuleVariables) -> None:
    """An axis splits one factor, or carries one partial group: the product of two partial values is wrong."""
    for axis in op.axes:
        model.add_at_most_one([*op.on_axis(axis), *(op.carries[group, axis] for group in op.rule.linear)])


def one_mesh_axis_per_dim(model: CpModel, op: RuleVariables) -> None:
    for dim in _dims(op):
        model.add_at_most_one([literal for factor in dim for literal in op.on_factor(factor)])


def axes_on_a_factor_are_ordered(model: CpModel, op: RuleVariables) -> None:
    """The axes on a factor have ranks 0, 1, ..., which all operands share. An idle axis has rank 0."""
    for axis in op.axes:
        model.add(op.rank[axis] <= (len(op.axes) - 1) * LinearExpr.sum(op.on_axis(axis)))
    for factor, _ in op.rule.factors:
        for axis in op.axes:
            model.add(op.rank[axis] < LinearExpr.sum(op.on_factor(factor))).only_enforce_if(op.splits[factor, axis])
        for axis, other in itertools.combinations(op.axes, 2):
            model.add(op.rank[axis] != op.rank[other]).only_enforce_if(
                op.splits[factor, axis], op.splits[factor, other]
            )


def splits_divide_evenly(model: CpModel, op: RuleVariables) -> None:
    """Divisibility is linear in the exponent of each prime. A dim of size 1 has no factor, so it is never split."""
    for factor, size in op.rule.factors:
        for prime in _prime_factors(op.mesh.devices):
            model.add(_exponent_of_pieces(op, factor, prime) <= _exponent(size, prime))


def whole_factors_stay_whole(model: CpModel, op: RuleVariables) -> None:
    for factor in sorted(op.rule.whole):
        model.add(LinearExpr.sum(op.on_factor(factor)) == 0)


def major_factors_split_first(model: CpModel, op: RuleVariables) -> None:
    """Blocks of a compound dim are contiguous only if each factor before a split one is cut down to size 1."""
    sizes = dict(op.rule.factors)
    for dim in _dims(op):
        for major, minor in itertools.combinations(dim, 2):
            for literal in op.on_factor(minor):
                if op.mesh.devices % sizes[major]:
                    model.add(literal == 0)
                    continue
                for prime, exponent in _prime_factors(sizes[major]).items():
                    model.add(_exponent_of_pieces(op, major, prime) == exponent).only_enforce_if(literal)


def partial_passes_only_where_linear(model: CpModel, op: RuleVariables) -> None:
    """A group may be partial by a reduction that commutes with the op, and that its own reduction agrees with."""
    model.add_exactly_one(op.reduction.values())
    for (group, _), carries in op.carries.items():
        kinds = [kind for kind in op.rule.passes if all(kind in op.arriving[index] for index in group)]
        model.add_bool_or([~carries, *(op.reduction[kind] for kind in kinds)])
    own = op.reduction[op.rule.reduction]
    model.add_bool_or([own, *op.carries.values()])
    for term in op.rule.results:
        for factor in op.rule.lacked_by(term):
            for literal in op.on_factor(factor):
                model.add_implication(literal, own)


def spell_layout(model: CpModel, op: RuleVariables, index: int, choice: Mapping[Layout, IntVar]) -> None:
    """The layout whose literal holds is the one that the op's variables spell for its term `index`."""
    term = op.terms[index]
    for axis in op.axes:
        for at, dim in enumerate(term):
            split = [literal for layout, literal in choice.items() if axis in layout.dims[at]]
            model.add(LinearExpr.sum(split) == LinearExpr.sum(op.splitting(dim, axis)))
        partial = [literal for layout, literal in choice.items() if axis in layout.partial]
        model.add(LinearExpr.sum(partial) == LinearExpr.sum(op.leaving_partial(index, axis)))
    for layout, literal in choice.items():
        for dim, axes in zip(term, layout.dims, strict=True):
            for major, minor in itertools.pairwise(axes):
                model.add(op.position(dim, major) < op.position(dim, minor)).only_enforce_if(literal)
        if layout.partial:
            model.add_implication(literal, op.reduction.get(layout.reduction, False))


def _dims(op: RuleVariables) -> list[Dim]:
    return list(dict.fromkeys(dim for term in op.terms for dim in term))


def _exponent_of_pieces(op: RuleVariables, factor: str, prime: int) -> LinearExpr:
    return LinearExpr.weighted_sum(op.on_factor(factor), [_exponent(op.mesh.size(axis), prime) for axis in op.axes])


def _exponent(number: int, prime: int) -> int:
    return 0 if number % prime else 1 + _exponent(number // prime, prime)


def _prime_factors(number: int) -> Counter[int]:
    found: Counter[int] = Counter()
    divisor = 2
    while number > 1:
        if divisor * divisor > number:
            divisor = number
        if number % divisor:
            divisor += 1
        else:
            found[divisor] += 1
            number //= divisor
    return found
