"""Which of Paddle's merges each op uses, and what it does with co-shards and partial operands."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardsat.greedy.paddle import labels
from shardsat.greedy.paddle.labels import DIAGONAL, Notation, Seen, Splits
from shardsat.greedy.paddle.merges import Refusal, align, merge_general, merge_matmul, merge_single
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh

Merge = Callable[[Node, Notation, Sequence[Seen], Mesh], Splits]
Passing = Callable[[Sequence[Layout]], list[Axes]]
"""From the operands as they arrive, the axes on which each may stay partial."""


def _single(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    return merge_single(tensors)


def _general(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    return merge_general([tensor.splits for tensor in tensors], notation.sizes, mesh)


def _einsum(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    """An outer product keeps the splits of one operand only."""
    named, result = sum(notation.operands, ()), notation.results[0]
    is_outer = len(tensors) == 2 and len(named) == len(result) and set(named) == set(result) and DIAGONAL not in named
    return merge_single(tensors[:1] if is_outer and tensors[0].layout.split_axes else tensors)


def _matmul(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    return merge_matmul(tensors[0].splits, tensors[1].splits, "mkn", notation.sizes, mesh)


def _embedding(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    ids, table = (tensor.layout for tensor in tensors)
    if table.dims[0] and (node.attrs["padding_idx"] != -1 or node.attrs["sparse"]):
        raise Refusal("sharded rows: Paddle refuses them with padding_idx or sparse. Keep the table's rows whole.")
    if shared := sorted({*ids.split_axes} & {*table.split_axes}):
        raise Refusal(f"mesh dim on two axes: {shared[0]} splits both operands, which Paddle refuses. Take it off one.")
    return merge_single(tensors)


def _regrouped(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    """Dims that a reshape merges hand their axes to the first of them, while each is split and all of it divides."""
    ((term, shape, layout),) = tensors
    before, after = (
        set(itertools.accumulate(tensor.shape, operator.mul, initial=1))
        for tensor in node.signature.operands + node.signature.results
    )
    merged: Splits = {}
    leader = None
    for dim, axes in enumerate(layout.dims):
        if shape[dim] == 1:
            continue
        if math.prod(shape[:dim]) in before & after:
            leader = term[dim]
        if leader and axes and notation.sizes[leader] % mesh.pieces(pooled := merged.get(leader, ()) + axes) == 0:
            merged[leader] = pooled
        else:
            leader = None
    return merged


def _aligned(node: Node, notation: Notation, tensors: Sequence[Seen], mesh: Mesh) -> Splits:
    return align(tensors, mesh)


def _reduce_all(operands: Sequence[Layout]) -> list[Axes]:
    return [()] * len(operands)


def _pass_if_alike(operands: Sequence[Layout]) -> list[Axes]:
    alike = len({(layout.partial, layout.reduction) for layout in operands}) == 1
    return [operands[0].partial if alike else ()] * len(operands)


def _pass_common(operands: Sequence[Layout]) -> list[Axes]:
    first = operands[0]
    alike = all(layout.reduction == first.reduction for layout in operands)
    common = tuple(axis for axis in first.partial if alike and all(axis in layout.partial for layout in operands))
    return [common] * len(operands)


def _pass_one_factor(operands: Sequence[Layout]) -> list[Axes]:
    x, y = operands
    return [(), y.partial] if not x.partial or (y.partial and len(y.dims) > len(x.dims)) else [x.partial, ()]


class Policy(NamedTuple):
    merge: Merge = _single
    co_shards: bool = False
    """Whether the merge sees them. If not, a dim is read as split by its largest mesh axis alone."""
    notation: Callable[[Node], Notation] = labels.by_rule
    passing: Passing = _reduce_all
    unread: tuple[int, ...] = ()
    """The operands whose layouts the merge ignores."""
    reverse: Merge = _single
    reverse_co_shards: bool = False
    reverse_passing: Passing = _reduce_all
    reverse_reads: tuple[int, ...] = ()
    """Places among the operands and then the results, in the order read. By default, all the results."""

    def fused(self) -> "Policy":
        """For a recipe, where a user would flatten the mesh, and take vocabulary- and context-parallel layers."""
        merge = _single if self.merge in (_aligned, _embedding) else self.merge
        notation = labels.by_rule if self.notation is labels.with_whole_queries else self.notation
        return self._replace(merge=merge, co_shards=True, notation=notation)


_CO_SHARDED = Policy(_general, co_shards=True, reverse=_general, reverse_co_shards=True)
_UNARY = ("exp", "tanh", "sigmoid", "sqrt", "rsqrt", "log", "sin", "cos", "silu", "relu", "abs", "gelu", "pow")

_POLICIES: dict[str, Policy] = {
    **dict.fromkeys(
        (*_UNARY, "scale", "negative", "logical_not", "softmax", "chain_rule", "softmax_grad"), _CO_SHARDED
    ),
    **dict.fromkeys(
        ("transpose", "cast", "identity", "stop_gradient", "unpad"), _CO_SHARDED._replace(passing=_pass_if_alike)
    ),
    **dict.fromkeys(("squeeze", "unsqueeze"), Policy(_general, reverse=_general)),
    **dict.fromkeys(("concat", "stack"), Policy(_aligned, co_shards=True, passing=_pass_common)),
    "einsum": Policy(_einsum, notation=labels.by_equation),
    "matmul": _CO_SHARDED._replace(merge=_matmul, notation=labels.by_equation),
    "tile": Policy(co_shards=True, notation=labels.by_repeats, reverse_co_shards=True),
    "multiply": Policy(passing=_pass_one_factor),
    "where": Policy(unread=(2,)),
    "reshape": Policy(
        _regrouped, co_shards=True, passing=_pass_if_alike, reverse=_regrouped, reverse_passing=_pass_if_alike
    ),
    "flatten": Policy(_regrouped, co_shards=True, passing=_pass_if_alike, reverse=_general),
    "layer_norm": Policy(notation=labels.with_competing_whole_dims, unread=(1, 2)),
    "embedding": Policy(_embedding),
    "gather": Policy(notation=labels.with_whole_axis),
    "slice": Policy(notation=labels.with_whole_slices),
    "cross_entropy_with_softmax": Policy(reverse_reads=(-1, -2)),
    # In reverse Paddle reads the values' layout where it means the output's.
    "flash_attention": Policy(notation=labels.with_whole_queries, unread=(2,), reverse_reads=(2, -1)),
    "attention_grad": Policy(notation=labels.with_whole_queries),
}
_DEFAULT = Policy()
_IN_GRADIENTS = {
    # Paddle adds up a gradient's terms with add_n, which leaves them partial. Multiply's gradient rule reduces first.
    "add": Policy(passing=_pass_if_alike),
    "multiply": _DEFAULT,
    # Microbatches add up their terms before any is reduced.
    **dict.fromkeys(("accumulate", "unpad_grad"), _CO_SHARDED._replace(passing=_pass_if_alike)),
    # These stand for the gradient rules of matmul and tile too, which keep co-shards.
    **dict.fromkeys(("einsum", "sum"), Policy(co_shards=True)),
}


def policy_of(node: Node, in_gradient: bool = False) -> Policy:
    return (_IN_GRADIENTS.get(node.op) if in_gradient else None) or _POLICIES.get(node.op, _DEFAULT)


def narrowed(layout: Layout, mesh: Mesh) -> Layout:
    return layout._replace(dims=tuple((max(axes, key=mesh.size),) if axes else () for axes in layout.dims))
