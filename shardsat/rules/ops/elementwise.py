"""Elementwise ops: one rule, and a table of functions."""

from collections.abc import Callable, Sequence

from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Backward, Gradient, Outcome, Trait, backward_op, op
from shardsat.rules.rule import ADDITIVE
from shardsat.sharding.tensor import FLOATS, TensorType, floating, parse_dtype, promote

Groups = Sequence[Sequence[int]]


def _pointwise(
    operands: Sequence[TensorType], dtype: str, linear: Groups = (), passes: tuple[str, ...] = ADDITIVE
) -> Outcome:
    notation = ", ".join(["..."] * len(operands)) + " -> ..."
    rule = bind(notation, [operand.shape for operand in operands], linear=linear, passes=passes)
    return Outcome(rule, dtype, flops=rule.volume)


def _same(dtype: str) -> str:
    return dtype


def _unary(
    name: str,
    gradient: Gradient | None,
    dtype: Callable[[str], str] = floating,
    linear: Groups = (),
    traits: Trait = Trait.NONE,
) -> None:
    @op(name, Trait.FUSES | traits, differentiable=gradient is not None)
    def definition(x: TensorType) -> Outcome:
        return _pointwise([x], dtype(x.dtype), linear)

    definition.gradient = gradient


def _binary(
    name: str,
    gradient: Gradient | None,
    dtype: Callable[[str], str] = _same,
    linear: Groups = (),
    passes: tuple[str, ...] = ADDITIVE,
    traits: Trait = Trait.NONE,
) -> None:
    @op(name, Trait.FUSES | traits, differentiable=gradient is not None)
    def definition(x: TensorType, y: TensorType) -> Outcome:
        return _pointwise([x, y], dtype(promote(x, y)), linear, passes)

    definition.gradient = gradient


@backward_op("chain_rule", Trait.FUSES)
def chain_rule(grad: TensorType, point: TensorType, *, function: str) -> Outcome:
    """grad x f'(point) in one kernel, so that only `point` is saved."""
    return _pointwise([grad, point], grad.dtype, linear=[[0]])


def _at_operand(at: Backward) -> str:
    return at.emit("chain_rule", at.grad, at.node.inputs[0], function=at.node.op)


def _at_result(at: Backward) -> str:
    """The next op usually saves this result anyway, so reading it costs no memory."""
    return at.emit("chain_rule", at.grad, at.node.outputs[0], function=at.node.op)


def _of_quotient(at: Backward) -> str:
    share = at.emit("divide", at.grad, at.node.inputs[1])
    return at.emit("negative", at.emit("multiply", share, at.node.outputs[0])) if at.position else share


def _of_raised(at: Backward) -> str:
    """As in torch, x to the 0 has no slope by x, and 0 to a y of 0 or more has none by y."""
    (base, exponent), zero = at.node.inputs, at.emit("full", shape=(), value=0, dtype="i64")
    if at.position:
        slope = at.emit("multiply", at.node.outputs[0], at.emit("log", base))
        is_flat = at.emit("logical_and", at.emit("equal", base, zero), at.emit("greater_equal", exponent, zero))
    else:
        slope = at.emit("multiply", exponent, at.emit("power", base, at.emit("scale", exponent, bias=-1)))
        is_flat = at.emit("equal", exponent, zero)
    return at.emit("multiply", at.grad, at.emit("masked", slope, is_flat, keep=False))


def _of_remainder(at: Backward) -> str:
    if not at.position:
        return at.grad
    return at.emit("negative", at.emit("multiply", at.grad, at.emit("floor_divide", *at.node.inputs)))


def _of_extreme(at: Backward) -> str:
    """All of the gradient to the operand that wins, and half to each on a tie."""
    own, other = at.node.inputs[at.position], at.node.inputs[1 - at.position]
    wins = at.emit("greater_than" if at.node.op == "maximum" else "less_than", own, other)
    half = at.emit("scale", at.emit("multiply", at.grad, at.emit("equal", own, other)), scale=0.5)
    return at.emit("add", at.emit("multiply", at.grad, wins), half)


for _name in ("exp", "tanh", "sigmoid", "sqrt", "rsqrt"):
    _unary(_name, _at_result)
for _name in ("log", "sin", "cos", "silu", "erf", "log1p", "expm1", "atan", "softplus"):
    _unary(_name, _at_operand)
for _name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _unary(_name, _at_operand)
_unary("relu", _at_result, _same)
_unary("abs", _at_operand, _same)
_unary("negative", lambda at: at.emit("negative", at.grad), _same, linear=[[0]], traits=Trait.GATHERS_TERMS)
for _name in ("floor", "ceil", "round", "trunc", "sign"):
    _unary(_name, None, _same)
_unary("logical_not", None, lambda _: "bool")

_binary("add", lambda at: at.grad, linear=[[0, 1]], traits=Trait.GATHERS_TERMS)
_binary("subtract", lambda at: at.emit("negative", at.grad) if at.position else at.grad, linear=[[0, 1]])
_binary("multiply", lambda at: at.emit("multiply", at.grad, at.node.inputs[1 - at.position]), linear=[[0], [1]])
_binary("divide", _of_quotient, floating, linear=[[0]])
_binary("floor_divide", None)
_binary("remainder", _of_remainder)
_binary("power", _of_raised, floating)
_binary("maximum", _of_extreme, linear=[[0, 1]], passes=("max",))
_binary("minimum", _of_extreme, linear=[[0, 1]], passes=("min",))
for _name in ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"):
    _binary(_name, None, lambda _: "bool")
for _name in ("logical_and", "logical_or"):
    _binary(_name, None, lambda _: "bool")


@op("gelu", Trait.FUSES)
def gelu(x: TensorType, *, approximate: bool = False) -> Outcome:
    return _pointwise([x], floating(x.dtype))


@gelu.differentiated_by
def _of_gelu(at: Backward) -> str:
    function = "gelu_tanh" if at.node.attrs["approximate"] else "gelu"
    return at.emit("chain_rule", at.grad, at.node.inputs[0], function=function)


@op("scale", Trait.FUSES | Trait.GATHERS_TERMS)
def scale(x: TensorType, *, scale: float = 1.0, bias: float = 0.0) -> Outcome:
    """scale x `x` + bias. Each device would add the bias, so with one the op is not linear."""
    dtype = x.dtype if scale.is_integer() and bias.is_integer() else floating(x.dtype)
    return _pointwise([x], "i64" if dtype == "bool" else dtype, linear=() if bias else [[0]])


scale.differentiated_by(
    lambda at: at.grad if at.node.attrs["scale"] == 1 else at.emit("scale", at.grad, scale=at.node.attrs["scale"])
)


@op("pow", Trait.FUSES)
def power(x: TensorType, *, exponent: float) -> Outcome:
    return _pointwise([x], floating(x.dtype))


@power.differentiated_by
def _of_power(at: Backward) -> str:
    exponent = at.node.attrs["exponent"]
    base = at.node.inputs[0]
    slope = base if exponent in (0, 2) else at.emit("pow", base, exponent=exponent - 1)
    return at.emit("scale", at.emit("multiply", at.grad, slope), scale=exponent)


@op("where", Trait.FUSES)
def where(condition: TensorType, x: TensorType, y: TensorType) -> Outcome:
    return _pointwise([condition, x, y], promote(x, y), linear=[[1, 2]])


@where.differentiated_by
def _of_where(at: Backward) -> str | None:
    if at.position == 0:
        return None
    return at.emit("masked", at.grad, at.node.inputs[0], keep=at.position == 1)


@op("masked", Trait.FUSES)
def masked(x: TensorType, mask: TensorType, *, keep: bool = True, scale: float = 1.0) -> Outcome:
    """scale x `x` where the mask equals `keep`, and zero elsewhere. With a random mask, this is dropout."""
    return _pointwise([x, mask], x.dtype if scale == 1 else floating(x.dtype), linear=[[0]])


masked.differentiated_by(
    lambda at: None if at.position else at.emit("masked", at.grad, at.node.inputs[1], **at.node.attrs)
)


@op("with_slope", Trait.FUSES)
def with_slope(value: TensorType, x: TensorType, slope: TensorType) -> Outcome:
    """`value`, whose derivative by `x` is taken to be `slope`, on top of any that it has."""
    return _pointwise([value, x, slope], value.dtype)


with_slope.differentiated_by(
    lambda at: (
        (at.grad, None, None)[at.position] if at.position != 1 else at.emit("multiply", at.grad, at.node.inputs[2])
    )
)


@backward_op("accumulate", Trait.FUSES | Trait.GATHERS_TERMS)
def accumulate(term: TensorType) -> Outcome:
    """One microbatch's term of a gradient, on its way into the buffer, which is read and written."""
    outcome = _pointwise([term], term.dtype, linear=[[0]])
    return outcome._replace(traffic=(term.item_bytes, 2 * term.item_bytes))


@op("cast", Trait.FUSES | Trait.REARRANGES | Trait.GATHERS_TERMS)
def cast(x: TensorType, *, dtype: str) -> Outcome:
    # Truncation does not commute with a sum, and eight bits are too few to round its terms to.
    linear = {x.dtype, parse_dtype(dtype)} <= FLOATS - {"f8"}
    return _pointwise([x], dtype, linear=[[0]] if linear else ())


cast.differentiated_by(lambda at: at.grad)
