"""Attention whose past is one matrix for each head: Mamba-2, gated delta networks and lightning attention.

Fused kernels take the sequence in chunks. Within a chunk they work as attention does, and between chunks they pass on
the state. They save only their operands, and the backward pass computes the states again.
"""

from shardsat.base.errors import InputError, whole_number
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Backward, Ints, Outcome, Trait, backward_op, op
from shardsat.rules.rule import Rule
from shardsat.sharding.tensor import TensorType, floating, promote

# Each of the `group` query and key heads serves `member` value heads.
_KEY = "batch time group width"
_HEADS = "batch time (group member)"
_VALUE = f"{_HEADS} value"
_STATE_BYTES = 4


def _rule(notation: str, shapes: list[Ints], linear: list[list[int]]) -> Rule:
    """The last five shapes are the forward pass's operands."""
    query, _, value, decay, _ = shapes[-5:]
    if len(query) != 4 or len(value) != 4 or value[2] % query[2]:
        raise InputError(
            "shape the query, the key and the value [batch, sequence, heads, width], "
            "with the value's heads a multiple of the others'."
        )
    operands = f"{_KEY}, {_KEY}, {_VALUE}, {_HEADS}{' width' * (len(decay) > 3)}, {_HEADS}"
    sizes = {"group": query[2], "member": value[2] // query[2]}
    spelled = notation.format(operands=operands, value=_VALUE)
    return bind(spelled, shapes, sizes=sizes, whole=("time", "width", "value"), linear=linear)


def _forward_flops(key: TensorType, value: TensorType, delta: bool, chunk: int) -> int:
    """Within a chunk, the scores and their sum of values. Across chunks, reading the state and writing it."""
    chunk = min(chunk, key.shape[1])
    within, across = 2 * chunk * (key.elements + value.elements), 2 * key.shape[3] * value.elements
    # The delta rule also scores the keys against each other, solves by those scores, and reads the state by the keys.
    return 2 * within + 3 * across if delta else within + 2 * across


def _state_traffic(key: TensorType, chunk: int) -> int:
    """Each chunk's state is written and read back: this many bytes for each element of the value."""
    return 2 * _STATE_BYTES * key.shape[3] // whole_number(chunk, "chunk")


@op("linear_attention", Trait.LINEAR_ATTENTION)
def linear_attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    decay: TensorType,
    strength: TensorType,
    *,
    delta: bool = False,
    chunk: int = 64,
) -> Outcome:
    """S[t] = exp(decay[t]) S[t - 1] + strength[t] key[t] value[t]', and the result at t is query[t]' S[t].

    With `delta`, what the decayed state already holds under the key is taken off the value first. `decay` has a number
    for each head, or for each row of its state. `chunk` changes only the price.
    """
    operands = (query, key, value, decay, strength)
    rule = _rule("{operands} -> {value}", [each.shape for each in operands], linear=[[0], [2]])
    result = TensorType(value.shape, floating(promote(query, key, value)))
    traffic = (*(each.item_bytes for each in operands), result.item_bytes + _state_traffic(key, chunk))
    return Outcome(rule, result.dtype, _forward_flops(key, value, delta, chunk), traffic=traffic)


@linear_attention.differentiated_by
def _gradient(at: Backward) -> str:
    return at.emitter.emit_all("linear_attention_grad", at.grad, *at.node.inputs, **at.node.attrs)[at.position]


@backward_op("linear_attention_grad", Trait.LINEAR_ATTENTION)
def linear_attention_grad(
    grad: TensorType,
    query: TensorType,
    key: TensorType,
    value: TensorType,
    decay: TensorType,
    strength: TensorType,
    *,
    delta: bool,
    chunk: int,
) -> Outcome:
    """It computes the states again, and then passes their gradients back from chunk to chunk."""
    operands = (query, key, value, decay, strength)
    rule = _rule("{value}, {operands} -> {operands}", [each.shape for each in (grad, *operands)], linear=[[0]])
    traffic = (grad.item_bytes + 2 * _state_traffic(key, chunk), *(each.item_bytes for each in operands * 2))
    dtypes = tuple(floating(each.dtype) for each in operands)
    return Outcome(rule, dtypes, 3 * _forward_flops(key, value, delta, chunk), traffic=traffic)
