"""What an op consists of, and the registry that holds them all.

An op is a function from its operands' types and its attributes to a Signature. The Signature's rule gives
both the results' shapes and the legal shardings, so the two cannot disagree.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, IntEnum, auto
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec

from shardsat.base.errors import InputError, suggest
from shardsat.rules.rule import Rule
from shardsat.sharding.tensor import TensorType

Ints = tuple[int, ...]
Indices = Annotated[TensorType, "indices"]
"""Marks an operand that holds indices."""

MAX_PIECES = 4096
"""The most operands or results of one op, and the longest attribute but for a constant's values."""


class Trait(Flag):
    """What the rooms above need to know of an op beyond its rule, so that none of them keeps a list of names."""

    NONE = 0
    PRODUCT = auto()
    """It multiplies two tensors and sums, as a linear layer does."""
    CONVOLVES = auto()
    """It is a convolution, or the gradient of one."""
    REARRANGES = auto()
    """Its results hold only its operands' values, so what it makes of weights is still a weight."""
    EXPANDS = auto()
    """It makes a weight from a smaller form, anew for each use."""
    GATHERS_TERMS = auto()
    """The terms of a gradient are put together by it."""
    LOOKUP = auto()
    """Its indices say where to read."""
    SCATTER = auto()
    """Its indices say where to add."""
    FUSES = auto()
    """It is cheap, and a compiler runs it in one kernel with its like."""
    ATTENTION = auto()
    LINEAR_ATTENTION = auto()
    """It passes a state along the sequence. Dim 2 of each operand counts heads, as in attention."""
    EXPERTS = auto()
    EXPERTS_GRADIENT = auto()
    ROUTES = auto()
    """It takes tokens to the slots of their experts, or back."""
    SENDS = auto()
    """Its operand is on one stage of a pipeline, and its result on another."""
    CHOOSES = auto()
    """Its result is whichever of its operands is not absent."""

    def __or__(self, other: "Trait") -> "Trait":
        """Loops over all ops join traits, and the flags' own operator is slow."""
        return _traits(self._value_ | other._value_)


_traits = functools.cache(Trait)
LINEAR = Trait.PRODUCT | Trait.EXPERTS | Trait.EXPERTS_GRADIENT
"""The ops that linear layers and their gradients run as."""


class Arithmetic(IntEnum):
    """The format in which an op multiplies, where that sets its rate."""

    USUAL = 0
    F32 = auto()
    TF32 = auto()
    FP8 = auto()
    FP8_BLOCK = auto()
    MXFP8 = auto()
    NVFP4 = auto()


class Scores(NamedTuple):
    """Which of attention's scores are needed. Its FLOPs count them all."""

    queries: int
    keys: int
    causal: bool
    window: int | None
    backward: bool


class Workspace(NamedTuple):
    """What an op holds while it runs, for each element of its first operand."""

    item_bytes: int
    whole_dims: int = 0
    """So many of the last dims come together on one device for that. The devices that share them take turns."""


@dataclass(frozen=True, eq=False)
class Signature:
    """An op applied to particular types. Equal applications share one object, so caches key on identity."""

    rule: Rule
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    flops: int
    is_view: bool
    traffic: Ints
    """For each operand and then each result, the bytes that the kernel reads or writes per element."""
    index_range: int | None
    """For an op that takes indices, the number of places that they can point at."""
    scores: Scores | None
    launches: int
    """0 for a view, and for an op inside a kernel that another op launches."""
    peers: int
    """How many other stages of a pipeline it sends its operand to, or exchanges it with."""
    arithmetic: Arithmetic
    workspace: Workspace | None


class Outcome(NamedTuple):
    """What an op's function returns."""

    rule: Rule
    dtypes: str | tuple[str, ...]
    """One for all results, or one each."""
    flops: int = 0
    is_view: bool = False
    traffic: Ints | None = None
    index_range: int | None = None
    scores: Scores | None = None
    peers: int = 0
    workspace: Workspace | None = None


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    signature: Signature

    def has(self, trait: Trait) -> bool:
        """Of several traits, any."""
        return bool(trait._value_ & OPS[self.op].traits._value_)  # Much faster than the flags' own operator.


class Emitter(Protocol):
    """Where gradients and lowerings put the ops that they are made of."""

    def emit(self, op: str, *inputs: str, name: str | None = None, **attrs: Any) -> str: ...

    def emit_all(self, op: str, *inputs: str, name: str | None = None, **attrs: Any) -> tuple[str, ...]: ...


class Backward(NamedTuple):
    """One question to an op's gradient: given the gradients of its results, what is operand `position`'s?

    The answer may be broadcast or of another dtype; the caller sums and casts it.
    """

    emitter: Emitter
    node: Node
    result_grads: tuple[str | None, ...]
    position: int
    needed: tuple[bool, ...]
    """For each operand, whether it will be asked about."""

    @property
    def grad(self) -> str:
        """The first result's gradient. The other results of an op that asks for it are statistics."""
        first, *others = self.result_grads
        if first is None or any(others):
            raise InputError("only its first result has a gradient. Put stop_gradient on the others.")
        return first

    @property
    def operand(self) -> TensorType:
        return self.node.signature.operands[self.position]

    def emit(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self.emitter.emit(op, *inputs, **attrs)


Gradient = Callable[[Backward], str | None]
Lowering = Callable[[Emitter, Node, frozenset[str]], bool]


class OpDefinition:
    def __init__(
        self, name: str, function: Callable[..., Outcome], traits: Trait, differentiable: bool, statistics: bool
    ) -> None:
        self.name = name
        self.traits = traits
        self.differentiable = differentiable
        self.has_statistics = statistics
        """Whether the results after the first may go unnamed."""
        self.may_lack_operands = False
        self.gradient: Gradient | None = None
        self.lowering: Lowering | None = None
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._attrs = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
        self._operands = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
        self.index_operands = {at for at, each in enumerate(self._operands) if each.annotation == Indices}
        self._cached_signature = functools.lru_cache(maxsize=4096)(self._signature)

    def differentiated_by(self, gradient: Gradient) -> Gradient:
        self.gradient = gradient
        return gradient

    def lowered_by(self, lowering: Lowering) -> Lowering:
        """A lowering gets the names that later ops read, and says whether it replaced the op."""
        self.lowering = lowering
        return lowering

    def apply(self, operands: Sequence[TensorType], given: Mapping[str, Any]) -> tuple[dict[str, Any], Signature]:
        """Check the operands and attributes. Returns the attributes with their defaults, and the signature."""
        for key in given:
            if key not in self._attrs:
                raise InputError(f"unknown attribute {key!r}. {suggest(key, self._attrs)}")
        attrs = {key: _attr_value(parameter, given) for key, parameter in self._attrs.items()}
        return attrs, self._cached_signature(tuple(operands), tuple(attrs.items()))

    def _signature(self, operands: tuple[TensorType, ...], attrs: tuple[tuple[str, Any], ...]) -> Signature:
        self._check_count(len(operands))
        outcome = self._function(*operands, **dict(attrs))
        shapes = outcome.rule.result_shapes
        dtypes = [outcome.dtypes] * len(shapes) if isinstance(outcome.dtypes, str) else outcome.dtypes
        results = tuple(map(TensorType.checked, shapes, dtypes))
        traffic = outcome.traffic or tuple(0 if outcome.is_view else each.item_bytes for each in operands + results)
        rule, _, flops, is_view, _, index_range, scores, peers, workspace = outcome
        launches, arithmetic = int(any(traffic)), self._arithmetic(results[0])
        return Signature(
            rule,
            operands,
            results,
            flops,
            is_view,
            traffic,
            index_range,
            scores,
            launches,
            peers,
            arithmetic,
            workspace,
        )

    def _arithmetic(self, result: TensorType) -> Arithmetic:
        """By default torch runs 32-bit convolutions in TF32, and other products in full."""
        if result.dtype in ("f32", "f64") and self.traits & (LINEAR | Trait.ATTENTION | Trait.CONVOLVES):
            return Arithmetic.TF32 if Trait.CONVOLVES in self.traits and result.dtype == "f32" else Arithmetic.F32
        return Arithmetic.USUAL

    def _check_count(self, count: int) -> None:
        least = 0 if self.may_lack_operands else sum(each.default is each.empty for each in self._operands)
        unbounded = any(each.kind is each.VAR_POSITIONAL for each in self._operands)
        most = MAX_PIECES if unbounded else len(self._operands)
        if not least <= count <= most:
            wanted = f"{least} to {most}" if least < most else least
            raise InputError(f"it takes {wanted} inputs and got {count}. Correct its list of inputs.")


def _attr_value(parameter: inspect.Parameter, given: Mapping[str, Any]) -> Any:
    if parameter.name not in given:
        if parameter.default is parameter.empty:
            raise InputError(f"the attribute {parameter.name!r} is missing. Add it under 'attrs'.")
        return parameter.default
    value = _plain(given[parameter.name])
    if isinstance(value, list | str) and len(value) > MAX_PIECES and parameter.name != "values":
        raise InputError(f"attribute {parameter.name!r} has length {len(value)}. Keep it to {MAX_PIECES}.")
    try:
        return msgspec.convert(value, parameter.annotation, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"attribute {parameter.name!r} cannot be {value!r}: {error}.".replace("`", "'")) from None


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


OPS: dict[str, OpDefinition] = {}


def op(
    name: str, traits: Trait = Trait.NONE, *, differentiable: bool = True, statistics: bool = False
) -> Callable[[Callable[..., Outcome]], OpDefinition]:
    """Register an op. Its function's positional parameters are operands; the keyword-only ones are attributes."""

    def register(function: Callable[..., Outcome]) -> OpDefinition:
        OPS[name] = OpDefinition(name, function, traits, differentiable, statistics)
        return OPS[name]

    return register


def backward_op(name: str, traits: Trait = Trait.NONE) -> Callable[[Callable[..., Outcome]], OpDefinition]:
    """Register an op that gradients are made of, and that is not differentiated again."""

    def refuse(_: Backward) -> None:
        raise InputError("it is part of a gradient, and has none itself. Give the forward pass alone.")

    def register(function: Callable[..., Outcome]) -> OpDefinition:
        definition = op(name, traits)(function)
        definition.gradient = refuse
        return definition

    return register


def dim_index(axis: int, rank: int, attr: str = "axis") -> int:
    if not -rank <= axis < rank:
        remedy = f"Use {-rank} to {rank - 1}." if rank else "Give it a tensor of rank 1 or more."
        raise InputError(f"{attr} {axis} is out of range for rank {rank}. {remedy}")
    return axis % rank


def dim_indices(axes: int | Iterable[int], rank: int, attr: str = "axis") -> Ints:
    dims = tuple(dim_index(axis, rank, attr) for axis in ([axes] if isinstance(axes, int) else axes))
    if len(set(dims)) < len(dims):
        raise InputError(f"{attr} names a dim twice: {list(dims)}. Name each once.")
    return dims


def replaced(names: Sequence[str], dim: int, *new: str) -> list[str]:
    return [*names[:dim], *new, *names[dim + 1 :]]
