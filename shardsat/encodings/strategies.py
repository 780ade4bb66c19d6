"""An op's strategies: the layouts that CP-SAT enumerates from its constraints, as the cost model prices them."""

import functools
import math
from dataclasses import replace

from ortools.sat.python.cp_model import CpModel

from shardsat.base.deadline import Deadline
from shardsat.cost.model import Strategy
from shardsat.encodings.constraints import RuleVariables, encode_rule, spell_layout
from shardsat.rules.ops.definition import Node, Trait
from shardsat.rules.rule import Rule
from shardsat.sharding.layout import ABSENT, REDUCTIONS, Layout, Layouts
from shardsat.sharding.mesh import Mesh
from shardsat.solver.cpsat import all_solutions, has_solution
from shardsat.space.problem import Problem

Arriving = tuple[tuple[str, ...], ...]

_CACHE_SIZE = 4096
_FEW_FACTORS = 8
_cache: dict[tuple[Rule, Mesh, bool, Arriving], tuple[Layouts, ...]] = {}


def op_strategies(problem: Problem, node: Node, deadline: Deadline) -> list[Strategy]:
    """The list in which both encodings look an op's times up."""
    legal = op_layouts(problem, node, deadline)
    return [strategy for layouts in legal for strategy in problem.costs.strategies(node.signature, layouts)]


def op_layouts(problem: Problem, node: Node, deadline: Deadline) -> tuple[Layouts, ...]:
    is_optional = node.outputs[0] in problem.schedule.program.optional
    return with_absences(node, present_layouts(problem, node, deadline), is_optional)


def present_layouts(problem: Problem, node: Node, deadline: Deadline) -> tuple[Layouts, ...]:
    for tensor in node.signature.operands + node.signature.results:
        problem.router.listed(tensor)  # Refuses a hopeless number before CP-SAT starts to list them.
    return legal_layouts(node.signature.rule, problem.mesh, problem.co_shard, problem.arriving(node), deadline)


def with_absences(node: Node, legal: tuple[Layouts, ...], is_optional: bool) -> tuple[Layouts, ...]:
    """An optional op may also not run at all, and one that chooses has just one of its operands."""
    if node.has(Trait.CHOOSES):
        legal = tuple(each for layout, _, _ in legal for each in ((layout, ABSENT, layout), (ABSENT, layout, layout)))
    return (*legal, (ABSENT,) * len(legal[0])) if is_optional else legal


def legal_layouts(
    rule: Rule, mesh: Mesh, co_shard: bool, arriving: Arriving, deadline: Deadline
) -> tuple[Layouts, ...]:
    """Sorted, so the replicated one comes first. `arriving` has each operand's possible reductions."""
    linear = {index for group in rule.linear for index in group}
    arriving = tuple(kinds if index in linear else () for index, kinds in enumerate(arriving))
    rule = _with_sizes_that_matter(rule, mesh)
    key = (rule, mesh, co_shard, arriving)
    if key not in _cache:
        deadline.check()
        model = CpModel()
        variables = encode_rule(model, rule, mesh, co_shard, arriving)
        strategies = []
        for values in all_solutions(model, deadline):
            deadline.check()
            strategies.append(variables.read(values))
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        _cache[key] = tuple(sorted(strategies))
    return _cache[key]


def completions(rule: Rule, mesh: Mesh, co_shard: bool, known: tuple[Layout | None, ...]) -> tuple[Layouts, ...]:
    """The legal strategies that have the `known` layouts, which must leave out the mesh axes of size 1."""
    return _completions(_with_sizes_that_matter(rule, mesh), mesh, co_shard, known)


def is_legal(rule: Rule, mesh: Mesh, co_shard: bool, strategy: Layouts) -> bool:
    return _is_legal(_with_sizes_that_matter(rule, mesh), mesh, co_shard, strategy)


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _completions(rule: Rule, mesh: Mesh, co_shard: bool, known: tuple[Layout | None, ...]) -> tuple[Layouts, ...]:
    model, variables = _model_with(rule, mesh, co_shard, known)
    return tuple(sorted(map(variables.read, all_solutions(model, Deadline()))))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _is_legal(rule: Rule, mesh: Mesh, co_shard: bool, strategy: Layouts) -> bool:
    return has_solution(_model_with(rule, mesh, co_shard, strategy)[0])


def _model_with(
    rule: Rule, mesh: Mesh, co_shard: bool, known: tuple[Layout | None, ...]
) -> tuple[CpModel, RuleVariables]:
    model = CpModel()
    variables = encode_rule(model, rule, mesh, co_shard, [REDUCTIONS] * len(rule.operands))
    for index, layout in enumerate(known):
        if layout is not None:
            spell_layout(model, variables, index, {layout: model.new_constant(1)})
    return model, variables


def _with_sizes_that_matter(rule: Rule, mesh: Mesh) -> Rule:
    """The constraints see what a size shares with the mesh, and whether anything is left over. Forget the rest."""

    def stand_in(size: int) -> int:
        shared = math.gcd(size, mesh.devices)
        return size if shared == size else shared * (mesh.devices + 1)

    # A whole factor that shares no dim constrains nothing, and a concat has one for each of thousands of operands.
    shared = {factor for term in rule.operands + rule.results for dim in term if len(dim) > 1 for factor in dim}
    idle = rule.whole - shared if len(rule.whole) > _FEW_FACTORS else frozenset()
    operands, results = (
        tuple(tuple(dim if idle.isdisjoint(dim) else () for dim in term) for term in side)
        for side in (rule.operands, rule.results)
    )
    factors = tuple((factor, stand_in(size)) for factor, size in rule.factors if factor not in idle)
    return replace(rule, operands=operands, results=results, factors=factors, whole=rule.whole - idle)
