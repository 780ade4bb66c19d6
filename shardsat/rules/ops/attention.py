"""Fused attention with grouped queries, and rotary embeddings."""

from shardsat.base.errors import InputError
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Backward, Outcome, Scores, Trait, backward_op, op
from shardsat.sharding.tensor import TensorType, promote, widened

# Each of the `group` key/value heads serves `member` query heads.
QUERY = "batch query (group member) width"
KEY = "batch key group width"
VALUE = "batch key group value"
OUTPUT = "batch query (group member) value"
LOG_SUM = "batch (group member) query"
WHOLE = ("key", "width", "value")


def _members(query: TensorType, key: TensorType, value: TensorType) -> dict[str, int]:
    for index, operand in enumerate((query, key, value)):
        if operand.rank != 4:
            raise InputError(f"operand {index} has rank {operand.rank}. Shape it [batch, sequence, heads, width].")
    if query.shape[2] % key.shape[2]:
        raise InputError(f"it has {query.shape[2]} query heads. Make that a multiple of the {key.shape[2]} key heads.")
    return {"member": query.shape[2] // key.shape[2], "group": key.shape[2]}


def _mask_term(mask: TensorType | None) -> str:
    if mask is None:
        return ""
    names = ["batch", "(group member)", "query", "key"]
    sizes = mask.shape[-len(names) :]
    dims = zip(names[len(names) - len(sizes) :], sizes, strict=True)
    return ", " + " ".join(name if size > 1 else "1" for name, size in dims)


def _forward_flops(query: TensorType, key: TensorType, value: TensorType) -> int:
    batch, queries, heads, width = query.shape
    return 2 * batch * heads * queries * key.shape[1] * (width + value.shape[3])


@op("flash_attention", Trait.ATTENTION, statistics=True)
def attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    mask: TensorType | None = None,
    sinks: TensorType | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    window: int | None = None,
    soft_cap: float | None = None,
    has_sinks: bool = False,
) -> Outcome:
    """Results: the output and the log-sum-exp. A bool mask selects scores; any other is added to them.

    With `window`, a query sees only that many keys, up to its own position. `soft_cap` c turns a score s into
    c tanh(s / c), before the mask. With `has_sinks`, the last operand has one more score for each head, with no value.
    Dropout changes no layout and no price: a fused kernel draws its mask again rather than store it.
    """
    if not 0 <= dropout < 1:
        raise InputError(f"dropout is {dropout}. Give a probability of at least 0 and below 1.")
    if window is not None and (not causal or window < 1):
        raise InputError(f"window is {window}. Give 1 or more keys, and set causal.")
    if soft_cap is not None and not soft_cap > 0:
        raise InputError(f"soft_cap is {soft_cap}. Give a number above 0.")
    if has_sinks and not sinks:
        mask, sinks = None, mask
    if has_sinks != bool(sinks):
        raise InputError("it has sinks just if has_sinks is set. Give them as the last operand, and set it.")
    rule = bind(
        f"{QUERY}, {KEY}, {VALUE}{_mask_term(mask)}{', (group member)' * has_sinks} -> {OUTPUT}, {LOG_SUM}",
        [operand.shape for operand in (query, key, value, mask, sinks) if operand],
        sizes=_members(query, key, value),
        whole=WHOLE,
    )
    dtype = promote(query, key, value)
    scores = Scores(query.shape[1], key.shape[1], causal, window, backward=False)
    return Outcome(rule, (dtype, widened(dtype)), _forward_flops(query, key, value), scores=scores)


@attention.differentiated_by
def _of_attention(at: Backward) -> str:
    """The log-sum-exp includes the sinks, so the other gradients need nothing more of them."""
    (output, log_sum), attrs = at.node.outputs, dict(at.node.attrs)
    count = len(at.node.inputs) - attrs.pop("has_sinks")
    if at.position == count:
        sunk = at.emit("exp", at.emit("subtract", at.emit("unsqueeze", at.node.inputs[-1], axis=1), log_sum))
        along = at.emit("einsum", at.grad, output, equation="bqhd,bqhd->bhq")
        return at.emit("negative", at.emit("sum", at.emit("multiply", sunk, along), axis=(0, 2)))
    operands, of_mask = (at.grad, output, log_sum, *at.node.inputs[:count]), at.needed[3:count] == (True,)
    return at.emitter.emit_all("attention_grad", *operands, of_mask=of_mask, **attrs)[at.position]


@backward_op("attention_grad", Trait.ATTENTION)
def attention_grad(
    grad: TensorType,
    output: TensorType,
    log_sum: TensorType,
    query: TensorType,
    key: TensorType,
    value: TensorType,
    mask: TensorType | None = None,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    seed: int,
    window: int | None,
    of_mask: bool,
    soft_cap: float | None = None,
) -> Outcome:
    """Results: the gradients of the query, the key, the value and, with `of_mask`, a learned bias."""
    wanted = f"{QUERY}, {KEY}, {VALUE}{_mask_term(mask) * of_mask}"
    rule = bind(
        f"{OUTPUT}, {OUTPUT}, {LOG_SUM}, {QUERY}, {KEY}, {VALUE}{_mask_term(mask)} -> {wanted}",
        [operand.shape for operand in (grad, output, log_sum, query, key, value, mask) if operand],
        sizes=_members(query, key, value),
        whole=WHOLE,
        linear=[[0]],
    )
    # Five products to the forward pass's two: the scores are computed again.
    dtypes = tuple(operand.dtype for operand in (query, key, value, mask) if operand)[: len(rule.results)]
    scores = Scores(query.shape[1], key.shape[1], causal, window, backward=True)
    return Outcome(rule, dtypes, _forward_flops(query, key, value) * 5 // 2, scores=scores)


@op("rotary", Trait.FUSES)
def rotary(x: TensorType, cos: TensorType, sin: TensorType, *, inverse: bool = False) -> Outcome:
    """Turn each pair (i, i + width / 2) of the last dim. The tables broadcast against `x`."""
    if not x.rank or x.shape[-1] % 2:
        raise InputError(f"its operand has shape {list(x.shape)}. Give it a last dim of even size.")
    term = ["...", *dim_names(1)]
    rule = bind(line([term] * 3, [term]), [x.shape, cos.shape, sin.shape], whole=term, linear=[[0]])
    return Outcome(rule, x.dtype, flops=3 * rule.volume)


@rotary.differentiated_by
def _of_rotary(at: Backward) -> str:
    if at.position:
        raise InputError("its tables cannot be trained. Put stop_gradient on them.")
    return at.emit("rotary", at.grad, *at.node.inputs[1:], inverse=not at.node.attrs["inverse"])
