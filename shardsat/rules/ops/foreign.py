"""Ops that are not ours: those that a user gives a rule, and those of which only the results' shapes are known."""

from collections.abc import Sequence
from dataclasses import replace

from shardsat.base.errors import InputError, located
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Backward, Ints, Outcome, backward_op, op
from shardsat.rules.written import bind_written
from shardsat.sharding.tensor import TensorType, parse_dtype, promote


@op("custom")
def custom(
    *operands: TensorType,
    function: str,
    rule: str = "",
    shapes: tuple[Ints, ...] = (),
    dtypes: tuple[str, ...] = (),
    flops: int | None = None,
) -> Outcome:
    """With no rule the op runs replicated, and `shapes` is needed. By default it does one FLOP a point of its rule."""
    if rule:
        with located(f"rule {rule!r}"):
            bound = bind_written(rule, [operand.shape for operand in operands], shapes)
        work = bound.volume
    elif shapes:
        results = [TensorType.checked(shape, "f32") for shape in shapes]
        terms = [dim_names(each.rank, f"t{index}_") for index, each in enumerate([*operands, *results])]
        sizes = {
            factor: size
            for term, each in zip(terms, [*operands, *results], strict=True)
            for factor, size in zip(term, each.shape, strict=True)
        }
        notation = line(terms[: len(operands)], terms[len(operands) :])
        bound, work = bind(notation, [each.shape for each in operands], sizes=sizes, whole=sizes), 0
    else:
        raise InputError(
            f"{function!r} has neither a rule nor its results' shapes. Give it a rule, like 'b d, d -> b d'."
        )
    if dtypes and len(dtypes) != len(bound.results):
        raise InputError(f"{function!r} has {len(bound.results)} results and {len(dtypes)} dtypes. Give one for each.")
    if flops is not None and not 0 <= flops < 2**62:
        raise InputError(f"flops is {flops}. Give a count from 0 to {2**62}.")
    return Outcome(bound, tuple(map(parse_dtype, dtypes)) or promote(*operands), work if flops is None else flops)


custom.may_lack_operands = True


@custom.differentiated_by
def _gradient(at: Backward) -> str:
    signature = at.node.signature
    grads = [
        grad or at.emit("full", shape=result.shape, value=0, dtype=result.dtype)
        for grad, result in zip(at.result_grads, signature.results, strict=True)
    ]
    return at.emit("custom_grad", *grads, *at.node.inputs, results=len(grads), position=at.position, **at.node.attrs)


@backward_op("custom_grad")
def custom_grad(
    *tensors: TensorType,
    results: int,
    position: int,
    function: str,
    rule: str,
    shapes: tuple[Ints, ...],
    dtypes: tuple[str, ...],
    flops: int | None,
) -> Outcome:
    """From the results' gradients and the operands to one operand's gradient, over the op's own factors."""
    operands: Sequence[TensorType] = tensors[results:]
    attrs = {"function": function, "rule": rule, "shapes": shapes, "dtypes": dtypes, "flops": flops}
    forward = custom.apply(operands, attrs)[1]
    own = forward.rule
    # Only the terms of a sum have the whole result's gradient for their own.
    reduced = [factor for term in own.results for factor in own.lacked_by(term)] if own.reduction != "sum" else []
    backward = replace(
        own,
        operands=own.results + own.operands,
        results=(own.operands[position],),
        whole=own.whole.union(reduced),
        reduction="sum",
        linear=(),
    )
    return Outcome(backward, operands[position].dtype, forward.flops)
