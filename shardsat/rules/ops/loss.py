"""Cross entropy. It is lowered to reductions and a masked lookup, so that its classes can be split."""

from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Emitter, Indices, Node, Outcome, dim_index, op, replaced
from shardsat.rules.ops.indexing import check_indices
from shardsat.sharding.tensor import TensorType, floating


@op("cross_entropy_with_softmax")
def cross_entropy(
    logits: TensorType, label: Indices, *, soft_label: bool = False, axis: int = -1, ignore_index: int = -100
) -> Outcome:
    dims = dim_names(logits.rank)
    classes = dim_index(axis, logits.rank)
    per_example = replaced(dims, classes, "1")
    if not soft_label:
        check_indices(label, "hard labels")
    notation = line([dims, dims if soft_label else per_example], [dims, per_example])
    rule = bind(notation, [logits.shape, label.shape], whole=[dims[classes]])
    return Outcome(rule, floating(logits.dtype), flops=6 * logits.elements)


@cross_entropy.lowered_by
def _lower(emitter: Emitter, node: Node, read_later: frozenset[str]) -> bool:
    emit, axis = emitter.emit, node.attrs["axis"]
    (logits, label), (softmax, loss) = node.inputs, node.outputs
    top = emit("stop_gradient", emit("max", logits, axis=axis, keepdim=True))
    shifted = emit("subtract", logits, top)
    weights = emit("exp", shifted)
    total = emit("sum", weights, axis=axis, keepdim=True)
    if softmax in read_later:
        emit("divide", weights, total, name=softmax)
    if node.attrs["soft_label"]:
        surprise = emit("subtract", emit("log", total), shifted)
        emit("sum", emit("multiply", surprise, label), axis=axis, keepdim=True, name=loss)
    else:
        surprise = emit("subtract", emit("log", total), emit("take_along_axis", shifted, label, axis=axis))
        ignored = emit("full", shape=(), value=node.attrs["ignore_index"], dtype="i64")
        emit("masked", surprise, emit("not_equal", label, ignored), name=loss)
    return True
