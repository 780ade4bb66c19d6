"""Taking tokens to their experts and back, so that what the experts do is ordinary ops.

Tokens are [batch, position], and both dims are cut into groups. Each group has a queue of slots for each expert:
[batch group, position group, expert, slot, width]. A move from split groups to split experts is an all-to-all.

No token is ever dropped. The number of slots in the shape is the one that is priced, and the queues grow when the step
runs. Neither that number nor the groups change any value.
"""

import math

from shardsat.base.errors import InputError
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Backward, Indices, Ints, Outcome, Trait, op
from shardsat.rules.ops.indexing import check_indices
from shardsat.rules.rule import Rule
from shardsat.sharding.tensor import Shape, TensorType

QUEUE_DIMS = 4
"""The dims of the queues that come before the width."""


def grouped(choice: Shape, queues: Shape) -> tuple[int, int, int, int]:
    """The batch's groups and the length of each, and then the same for the positions. Each token may be a group."""
    (batch, positions, _), (outer, inner, *_) = choice, queues
    if (outer, inner) == (batch * positions, 1):
        return outer, 1, 1, 1
    if batch % outer or positions % inner:
        raise InputError(f"{batch} x {positions} tokens do not make {outer} x {inner} groups. Use groups that divide.")
    return outer, batch // outer, inner, positions // inner


def even_slots(tokens: int, routes: int, experts: int, load: float = 1) -> int:
    """The slots of a queue that gets `load` times an even share of a group's tokens. One slot would broadcast."""
    return max(2, math.ceil(load * tokens * routes / experts))


def _rule(notation: str, shapes: list[Shape], choice: TensorType, queues: Shape, **rest: object) -> Rule:
    check_indices(choice, "choices")
    if choice.rank != 3 or len(queues) != QUEUE_DIMS + 1:
        raise InputError("give choices of [batch, position, route], and queues of [group, group, expert, slot, width].")
    outer, rows, inner, columns = grouped(choice.shape, queues)
    sizes = {"expert": queues[2], "slot": queues[3], "width": queues[4], "route": choice.shape[2]}
    if outer > choice.shape[0]:
        tokens, groups = "batch position", "(batch position) 1"
        sizes |= {"batch": choice.shape[0], "position": choice.shape[1]}
    else:
        tokens, groups = "(outer row) (inner column)", "outer inner"
        sizes |= {"outer": outer, "row": rows, "inner": inner, "column": columns}
    spelled = notation.format(tokens=tokens, queues=f"{groups} expert slot width")
    return bind(spelled, shapes, sizes=sizes, whole=("row", "column", "route", "slot"), **rest)  # type: ignore[arg-type]


@op("longest_queue", differentiable=False)
def longest_queue(choice: Indices, *, queues: Ints) -> Outcome:
    """The most tokens that any group sends to one expert. All devices must give their queues that one length."""
    rule = _rule("{tokens} route -> ", [choice.shape], choice, queues, reduction="max")
    return Outcome(rule, "i64", flops=choice.elements, index_range=queues[2])


@op("dispatch", Trait.ROUTES)
def dispatch(x: TensorType, choice: Indices, longest: TensorType | None = None, *, shape: Ints) -> Outcome:
    """`x` is [batch, position, route or 1, width]. Slots that no token takes hold zeros."""
    given = [each.shape for each in (x, choice, longest) if each]
    notation = f"{{tokens}} route width, {{tokens}} route{', ' * bool(longest)} -> {{queues}}"
    rule = _rule(notation, given, choice, shape, linear=[[0]], broadcast=True)
    return Outcome(rule, x.dtype, flops=math.prod(shape), index_range=shape[2])


@op("collect", Trait.ROUTES)
def collect(queues: TensorType, choice: Indices, longest: TensorType | None = None) -> Outcome:
    """What became of each token on each of its routes: [batch, position, route, width]."""
    given = [each.shape for each in (queues, choice, longest) if each]
    notation = f"{{queues}}, {{tokens}} route{', ' * bool(longest)} -> {{tokens}} route width"
    rule = _rule(notation, given, choice, queues.shape, linear=[[0]])
    return Outcome(rule, queues.dtype, flops=queues.elements, index_range=queues.shape[2])


@dispatch.differentiated_by
def _of_dispatch(at: Backward) -> str:
    return at.emit("collect", at.grad, *at.node.inputs[1:])


@collect.differentiated_by
def _of_collect(at: Backward) -> str:
    return at.emit("dispatch", at.grad, *at.node.inputs[1:], shape=at.operand.shape)
