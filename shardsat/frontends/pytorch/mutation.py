"""In-place ops and views, as torch's schemas describe them."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch

from shardsat.base.errors import InputError
from shardsat.frontends.composites import put_range
from shardsat.frontends.lowering import Lowerer, Ref

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_RESHAPES |= {"alias", "detach", "contiguous", "to", "type_as", "lift_fresh"}
_SOMETIMES_COPIES = {"reshape", "reshape_as", "flatten", "contiguous", "to", "type_as"}


def _name(target: Any) -> str:
    return str(getattr(getattr(target, "overloadpacket", None), "__name__", ""))


def _changes_first_argument(target: Any) -> bool:
    arguments = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else ()
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def mutates(node: Any) -> bool:
    """Whether it changes values. An op like `unsqueeze_` changes only how they are seen."""
    if not _changes_first_argument(node.target) or not isinstance(node.args[0], torch.fx.Node):
        return False
    return torch.Tag.inplace_view not in node.target.tags and _name(node.target) != "requires_grad_"


def functional_form(target: Any) -> Any:
    if not _changes_first_argument(target):
        return target
    name = _name(target)
    packet = getattr(torch.ops.aten, name.replace("__i", "__") if name.startswith("__i") else name[:-1], None)
    if target.namespace != "aten" or packet is None:
        return target
    return getattr(
        packet, target._overloadname if target._overloadname in packet.overloads() else packet.overloads()[0]
    )


def is_view(node: Any, views: Container[Any]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in views
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target.is_view:
        return False
    if _name(node.target) not in _SOMETIMES_COPIES:
        return True
    before, after = node.args[0].meta["val"], node.meta["val"]
    if before.dtype != after.dtype or node.kwargs.get("copy"):
        return False
    # A copy comes out contiguous, so a contiguous result is a view just if the operand was contiguous too.
    return bool(before.is_contiguous() or not after.is_contiguous())


def written_through(to: Lowerer, view: Any, base: Any, value: Any, arguments: Sequence[Any]) -> Any:
    """The base of a view, once the view holds `value`. `arguments` are the view's others."""
    name = _name(functional_form(view.target))
    if view.target is operator.getitem:
        return [value if index == arguments[0] else piece for index, piece in enumerate(base)]
    if name in _RESHAPES:
        return to.reshape(value, to.shape(base))
    if name in ("split", "split_with_sizes", "chunk", "unbind"):
        at = 0 if name == "unbind" else 1
        return to.op("stack" if name == "unbind" else "concat", *filter(None, value), axis=[*arguments, 0][at])
    if name in ("slice", "select", "narrow"):
        defaults: list[Any] = [0, None, None, 1]
        dim, start, end, step = [*arguments, *defaults[len(arguments) :]]
        everywhere = range(to.shape(base)[dim])
        places = everywhere[start:end:step] if name == "slice" else everywhere[start:][: end or 1]
        shape = list(to.shape(base))
        shape[dim] = len(places)
        return put_range(to, Ref(base), to.reshape(value, shape), dim, places)
    if name in ("t", "transpose", "permute"):
        order = list(range(to.rank(base)))
        if name == "permute":
            order = sorted(order, key=lambda dim: arguments[0][dim] % len(order))
        elif order:
            first, second = arguments or (0, -1)
            order[first], order[second] = order[second], order[first]
        return to.transpose(value, order)
    raise InputError(f"it writes through a view made by {view.target}, which is not supported. Clone the view first.")
