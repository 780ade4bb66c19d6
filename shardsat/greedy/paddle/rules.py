"""Paddle's answer for one op: forward from its operands, in reverse from its results, and for its gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from shardsat.greedy.paddle.labels import Labels, Notation, Seen, Splits, computed_layout, layout_of
from shardsat.greedy.paddle.merges import Refusal, merge_general, merge_matmul, merge_single
from shardsat.greedy.paddle.policies import Policy, narrowed, policy_of
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh


class Answer(NamedTuple):
    """For a gradient, `inputs` ends with the result's gradient, and `outputs` has the float operands' gradients."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]


def forward(node: Node, operands: Sequence[Layout], mesh: Mesh, policy: Policy | None = None) -> Answer:
    policy = policy or policy_of(node)
    notation = policy.notation(node)
    splits = _merged_forward(node, notation, operands, mesh, policy)
    return _answer(node, notation, splits, operands, policy.passing(operands))


def reverse(node: Node, operands: Sequence[Layout], results: Sequence[Layout], mesh: Mesh) -> Answer:
    """Paddle often hands a result back as given, though the operands cannot make it. This gives what they make."""
    policy = policy_of(node)
    notation = policy.notation(node)
    seen = _seen(node, notation, [*operands, *results], mesh, policy.reverse_co_shards)
    read = [seen[place] for place in policy.reverse_reads] or seen[len(operands) :]
    splits = _without_whole(policy.reverse(node, notation, read, mesh), notation)
    return _answer(node, notation, splits, operands, policy.reverse_passing([*operands, *results])[: len(operands)])


def gradient(node: Node, operands: Sequence[Layout], result_grad: Layout, mesh: Mesh) -> Answer:
    """Some rules follow the operands, some the result's gradient, and some merge the two."""
    if node.op == "matmul":
        return _matmul_gradient(node, operands, result_grad, mesh)
    policy = policy_of(node)
    notation = policy.notation(node)
    *seen, grad = _seen(node, notation, [*operands, result_grad], mesh, policy.co_shards)
    if node.op == "embedding":
        splits = merge_single([seen[0], grad])
        table = Layout(((), operands[1].dims[1]))  # Only its shape is needed, so it plays no part in the merge.
        return Answer(
            (layout_of(seen[0].term, splits), table, layout_of(grad.term, splits)),
            (computed_layout(seen[1].term, splits),),
        )
    if node.op == "einsum":
        splits = policy.merge(node, notation, seen, mesh) if len(seen) > 1 else merge_single([*seen, grad])
    elif policy.co_shards:
        splits = merge_general([tensor.splits for tensor in (*seen, grad)], notation.sizes, mesh)
    else:
        splits = grad._replace(layout=result_grad).splits
    splits = _without_whole(splits, notation)
    differentiated = [tensor.term for tensor, own in zip(seen, node.signature.operands, strict=True) if own.is_float]
    inputs = tuple(layout_of(term, splits) for term in (*notation.operands, grad.term))
    return Answer(inputs, tuple(computed_layout(term, splits) for term in differentiated))


def _matmul_gradient(node: Node, operands: Sequence[Layout], result_grad: Layout, mesh: Mesh) -> Answer:
    """Each gradient is a product with a merge of its own. Paddle refuses if the two need different operands."""
    notation, placed = policy_of(node).notation(node), forward(node, operands, mesh).inputs
    x, y, grad = (tensor.splits for tensor in _seen(node, notation, [*placed, result_grad], mesh, True))
    swap_x, swap_y = node.attrs["trans_x"], node.attrs["trans_y"]
    for_x = merge_matmul(*((y, grad, "knm") if swap_x else (grad, y, "mnk")), notation.sizes, mesh)
    for_y = merge_matmul(*((grad, x, "nmk") if swap_y else (x, grad, "kmn")), notation.sizes, mesh)
    x_term, y_term = _operand_terms(node, notation)
    grad_term = _above_size_one(notation.results[0], node.signature.results[0].shape)
    needed = layout_of(grad_term, for_x)
    agree = (layout_of(x_term, for_y), layout_of(y_term, for_x), layout_of(grad_term, for_y)) == (*placed, needed)
    if not agree or ((swap_x or swap_y) and needed != result_grad):
        raise Refusal(
            f"inconsistent shardings: Paddle refuses the gradient {result_grad} for operands that it places as "
            f"{placed[0]} and {placed[1]}. Split the gradient as the product is split."
        )
    return Answer((*placed, needed), (computed_layout(x_term, for_x), computed_layout(y_term, for_y)))


def _answer(node: Node, notation: Notation, splits: Splits, operands: Sequence[Layout], partial: list[Axes]) -> Answer:
    """An operand stays partial only if the merge has no use for any of those axes."""
    taken = {axis for axes in splits.values() for axis in axes}
    inputs = tuple(
        Layout.of(layout_of(term, splits).dims, axes if taken.isdisjoint(axes) else (), given.reduction)
        for term, axes, given in zip(_operand_terms(node, notation), partial, operands, strict=True)
    )
    carrier = next((layout for layout in inputs if layout.partial), Layout((), (), node.signature.rule.reduction))
    computed = (computed_layout(term, splits) for term in notation.results)
    return Answer(inputs, tuple(Layout.of(dims, own + carrier.partial, carrier.reduction) for dims, own, _ in computed))


def _merged_forward(node: Node, notation: Notation, operands: Sequence[Layout], mesh: Mesh, policy: Policy) -> Splits:
    seen = _seen(node, notation, operands, mesh, policy.co_shards)
    read = [tensor for place, tensor in enumerate(seen) if place not in policy.unread]
    return _without_whole(policy.merge(node, notation, read, mesh), notation)


def _seen(node: Node, notation: Notation, layouts: Sequence[Layout], mesh: Mesh, co_shards: bool) -> list[Seen]:
    """`layouts` has the operands', and then those of as many results as are given."""
    terms, tensors = notation.operands + notation.results, node.signature.operands + node.signature.results
    return [
        Seen(term, tensor.shape, layout if co_shards else narrowed(layout, mesh))
        for term, tensor, layout in zip(terms, tensors, layouts, strict=False)
    ]


def _without_whole(splits: Splits, notation: Notation) -> Splits:
    return {label: axes for label, axes in splits.items() if label not in notation.whole}


def _operand_terms(node: Node, notation: Notation) -> tuple[Labels, ...]:
    """A matmul merges what its operands' dims of size 1 have, but leaves those dims replicated."""
    if node.op != "matmul":
        return notation.operands
    return tuple(map(_above_size_one, notation.operands, (operand.shape for operand in node.signature.operands)))


def _above_size_one(term: Labels, shape: Sequence[int]) -> Labels:
    return tuple(label if size > 1 else None for label, size in zip(term, shape, strict=True))
