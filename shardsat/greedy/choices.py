"""The strategy that the baseline gives one op: Paddle's if the constraints accept it, or else the nearest legal one."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.cost.routes import Cargo
from shardsat.encodings.strategies import completions, is_legal, present_layouts
from shardsat.greedy.local_costs import LocalCosts
from shardsat.greedy.paddle.labels import notation_of
from shardsat.greedy.paddle.merges import Refusal
from shardsat.greedy.paddle.policies import Policy
from shardsat.greedy.paddle.rules import forward
from shardsat.rules.ops.definition import Node, Signature
from shardsat.sharding.layout import Layout, Layouts
from shardsat.sharding.moves import reachable
from shardsat.space.problem import Problem

_FEW_AXES = 3


class Choice(NamedTuple):
    layouts: Layouts
    repaired: bool
    nanoseconds: int


class Chooser:
    def __init__(self, problem: Problem, costs: LocalCosts, deadline: Deadline) -> None:
        self._problem = problem
        self._costs = costs
        self._deadline = deadline

    def choose(self, node: Node, policy: Policy, arriving: Layouts, like: Layout | None) -> Choice:
        """`like` is how the result should be split on dims that no operand has."""
        answer = self._answer(node, policy, arriving, like)
        if answer is not None and self._is_legal(node, answer):
            return Choice(answer, False, self._costs.compute(node.signature, answer))
        answers = dict.fromkeys(self._answer(node, policy, simpler, like) for simpler in self._simplified(arriving))
        return self._nearest(node, arriving, [each for each in answers if each and self._is_legal(node, each)])

    def making(self, node: Node, arriving: Layouts, results: tuple[Layout | None, ...]) -> Choice | None:
        """For results that are pinned partial where the merge does not leave them so."""
        problem = self._problem
        options = completions(node.signature.rule, problem.mesh, problem.co_shard, (None,) * len(arriving) + results)
        possible = [strategy for strategy in options if all(map(reachable, arriving, strategy))]
        return self._nearest(node, arriving, possible) if possible else None

    def _is_legal(self, node: Node, strategy: Layouts) -> bool:
        """On few axes and while there is time, by the list that the search needs anyway. Otherwise by one solve."""
        problem, rule = self._problem, node.signature.rule
        if len(problem.mesh.splitting_axes) <= _FEW_AXES:
            with contextlib.suppress(OutOfTime):
                listed = present_layouts(problem, node, self._deadline)
                at = bisect.bisect_left(listed, strategy)
                return listed[at : at + 1] == (strategy,)
        return is_legal(rule, problem.mesh, problem.co_shard, strategy)

    def _answer(self, node: Node, policy: Policy, arriving: Layouts, like: Layout | None) -> Layouts | None:
        try:
            inputs, outputs = forward(node, arriving, self._problem.mesh, policy)
        except Refusal:
            return None
        return inputs + (outputs if like is None else (_spread_like(node, outputs[0], like),))

    def _simplified(self, arriving: Layouts) -> Iterator[Layouts]:
        """The operands on each subset of the mesh axes, all of them or one alone. Nothing split is always legal."""
        axes = self._problem.mesh.splitting_axes
        for count in range(len(axes), -1, -1):
            for kept in itertools.combinations(axes, count):
                yield tuple(layout.only_on(kept) for layout in arriving)
                for leader in dict.fromkeys(arriving):
                    yield tuple(layout.only_on(kept if layout == leader else ()) for layout in arriving)

    def _nearest(self, node: Node, arriving: Layouts, options: list[Layouts]) -> Choice:
        def distance(choice: Choice) -> int:
            return (
                sum(map(self._costs.move, map(Cargo, node.signature.operands), arriving, choice.layouts))
                + choice.nanoseconds
            )

        return min((Choice(each, True, self._costs.compute(node.signature, each)) for each in options), key=distance)


@functools.lru_cache(maxsize=4096)
def new_dims(signature: Signature) -> list[int]:
    """The dims of an op's one result that may be split and that no operand has, as a broadcast's or a scatter's."""
    operands, results, _, _ = notation_of(signature)
    known = {None, *itertools.chain(*operands)}
    return [dim for dim, label in enumerate(results[0]) if label not in known] if len(results) == 1 else []


def _spread_like(node: Node, result: Layout, like: Layout) -> Layout:
    for dim in new_dims(node.signature):
        if {*result.split_axes, *result.partial}.isdisjoint(like.dims[dim]):
            result = result.with_dim(dim, like.dims[dim])
    return result
