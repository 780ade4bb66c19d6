"""Building a graph from a framework's ops, looking through views as it goes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardsat.base.errors import InputError
from shardsat.frontends.tokens import with_tokens_apart
from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node
from shardsat.rules.written import rule_for
from shardsat.sharding.tensor import Shape, TensorType, parse_dtype

MAX_CONSTANT_ELEMENTS = 2**16
"""A larger constant would bloat every plan file, and becomes an input."""

# Dtypes that we lack, each with the narrowest of ours that holds its values.
_HELD_AS = {"uint8": "i32", "int16": "i32", "uint16": "i32", "uint32": "i64", "uint64": "i64"}


class Ref(str):
    """A tensor's name, as distinct from a string argument."""


Operand = Ref | float


class Unsupported(Exception):
    """A lowering cannot express this form of its op. The front end then tries its fallbacks."""


def need(condition: object) -> None:
    if not condition:
        raise Unsupported


def our_dtype(dtype: object) -> str:
    name = str(dtype).rpartition(".")[2]
    return _HELD_AS.get(name) or parse_dtype("f8" if name.startswith("float8") else name)


class Lowerer:
    def __init__(self, graph: Graph, rules: Mapping[str, str]) -> None:
        self.graph = graph
        self._rules = rules
        self._makers: dict[str, Node] = {}
        self._stem = ""
        self._made_from_stem = 0
        self.expected = TensorType((), "f32")
        """What the framework says that the current op's first result is."""
        self.windows: dict[str, int] = {}
        """The masks that are known to be causal sliding windows, each with its width."""

    def begin(self, name: str, expected: TensorType | None = None) -> None:
        self._stem = "".join(letter if letter.isprintable() and letter != ":" else "_" for letter in name) or "t"
        self.expected = expected or self.expected

    def conform(self, result: str, expected: TensorType) -> Ref:
        """Follow the framework's dtype promotion, and insist on its shape."""
        need(self.shape(result) == expected.shape)
        return self.cast(result, expected.dtype)

    def shape(self, tensor: str) -> Shape:
        need(tensor)  # An empty tensor is None.
        return self.graph.types[tensor].shape

    def rank(self, tensor: str) -> int:
        return len(self.shape(tensor))

    def dtype(self, tensor: str) -> str:
        need(tensor)
        return self.graph.types[tensor].dtype

    def op(self, op: str, /, *inputs: str, **attrs: Any) -> Ref:
        return self.multi_op(op, *inputs, **attrs)[0]

    def multi_op(self, op: str, /, *inputs: str, **attrs: Any) -> list[Ref]:
        need(all(isinstance(each, Ref) or each in self.graph.types for each in inputs))
        name = self._stem if self._stem not in self.graph.types else f"{self._stem}.{op}"
        if name in self.graph.types:  # Counting on, since a loop may come back to one stem thousands of times.
            self._made_from_stem += 1
            name = unused_name(f"{name}_{self._made_from_stem}", self.graph.types)
        outputs = self.graph.multi_op(op, [str(each) for each in inputs], attrs, [name])
        self._makers[outputs[0]] = self.graph.nodes[-1]
        return [Ref(output) for output in outputs]

    def rule_for(self, function: str) -> str:
        return rule_for(function, self._rules)

    def foreign(self, function: str, operands: Iterable[str], results: Sequence[TensorType]) -> list[Ref]:
        """An op that we cannot lower. It follows the user's rule, or else runs replicated."""
        shapes, dtypes = zip(*results, strict=True)
        rule = self.rule_for(function)
        return self.multi_op("custom", *operands, function=function, rule=rule, shapes=shapes, dtypes=dtypes)

    def constant(self, array: Any, name: str, dtype: str | None = None) -> Ref:
        """`name` is for a large one, whose values the user will have to supply."""
        array = np.asarray(array)
        tensor = TensorType.checked(array.shape, dtype or our_dtype(array.dtype))
        values = array.astype(np.float64 if tensor.is_float else np.int64).reshape(-1)
        if (values == values[0]).all():
            return self.full(tensor.shape, values[0].item(), tensor.dtype)
        if tensor.elements > MAX_CONSTANT_ELEMENTS:
            return Ref(self.graph.input(unused_name(name, self.graph.types), *tensor))
        return self.op("constant", shape=tensor.shape, values=values.tolist(), dtype=tensor.dtype)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Ref:
        return self.op("full", shape=tuple(shape), value=float(value), dtype=dtype)

    def known_number(self, x: str) -> float | None:
        """The value of a tensor that is one constant throughout."""
        while (maker := self._makers.get(x)) and maker.op in ("reshape", "expand", "full"):
            if maker.op == "full":
                return float(maker.attrs["value"])
            x = maker.inputs[0]
        return None

    def piece(self, x: str, dim: int, kept: range) -> Ref | None:
        """The tensor that was joined into `x` at just those places, if there is one."""
        maker = self._makers.get(x)
        if not maker or maker.op != "concat" or (maker.attrs["axis"] - dim) % self.rank(x):
            return None
        starts = itertools.accumulate((self.shape(each)[dim] for each in maker.inputs), initial=0)
        spans = map(range, *zip(*itertools.pairwise(starts), strict=True))
        return next(
            (
                Ref(each)
                for each, span in zip(maker.inputs, spans, strict=True)
                if span == kept and self.dtype(each) == self.dtype(x)
            ),
            None,
        )

    def known_step(self, x: str) -> float | None:
        """The step of a tensor that counts up evenly from 0."""
        maker = self._makers.get(x)
        return maker.attrs["step"] if maker and maker.op == "arange" and not maker.attrs["start"] else None

    def tensor(self, value: Operand) -> Ref:
        """A plain number becomes a 0-d constant, which does not widen the other operand."""
        if isinstance(value, Ref):
            return value
        return self.full((), value, {bool: "bool", int: "i64"}.get(type(value), "f64"))

    def elementwise(self, op: str, *operands: Operand) -> Ref:
        """An operand that was expanded for the occasion is read as it was before."""
        tensors = [self.tensor(operand) for operand in operands]
        shape = np.broadcast_shapes(*map(self.shape, tensors))
        return self.expand(self.op(op, *map(self.unexpanded, tensors)), shape)

    def cast(self, x: str, dtype: object) -> Ref:
        return Ref(x) if self.dtype(x) == our_dtype(dtype) else self.op("cast", x, dtype=our_dtype(dtype))

    def scale(self, x: str, scale: float, bias: float = 0) -> Ref:
        return Ref(x) if (scale, bias) == (1, 0) else self.op("scale", x, scale=float(scale), bias=float(bias))

    def reshape(self, x: str, shape: Sequence[int]) -> Ref:
        """Reshapes in a row become one, or none."""
        if self.shape(x) != tuple(shape):
            x = self._before("reshape", x)
        return Ref(x) if self.shape(x) == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def expand(self, x: str, shape: Sequence[int]) -> Ref:
        if math.prod(self.shape(x)) == math.prod(shape):
            return self.reshape(x, shape)
        return self.op("expand", self.unexpanded(x), shape=tuple(shape))

    def unexpanded(self, x: str) -> Ref:
        return self._before("expand", x)

    def transpose(self, x: str, perm: Sequence[int]) -> Ref:
        perm = [dim % len(perm) for dim in perm]
        if (source := self._before("transpose", x)) != x:
            x, perm = source, [self._makers[x].attrs["perm"][dim] for dim in perm]
        return Ref(x) if perm == sorted(perm) else self.op("transpose", x, perm=tuple(perm))

    def unflattened(self, x: str) -> Ref:
        """`x` as it was before a reshape merged its leading dims. Merged, batch and sequence cannot both be split."""
        source, shape = self._before("reshape", x), self.shape(x)
        for kept in range(len(self.shape(source)), len(shape) - 1, -1):
            if shape and math.prod(self.shape(source)[kept:]) == shape[-1]:
                return self.reshape(source, (*self.shape(source)[:kept], shape[-1]))
        return Ref(x)

    def output(self, x: str, name: str | None) -> str:
        """Under the framework's name for it, where that is free."""
        if name and name != x and name not in self.graph.types and name.isprintable() and ":" not in name:
            self.begin(name)
            x = self.op("identity", x)
        self.graph.output(str(x))
        return str(x)

    def finish(self) -> Graph:
        """Remove the views that were looked through, and all else that no output needs."""
        if not self.graph.outputs:
            raise InputError("the model returns no tensor. Make it return its loss or its output.")
        graph = with_tokens_apart(self.graph)
        graph.nodes = graph.making(graph.outputs)
        kept = {*graph.inputs, *graph.parameters, *(name for node in graph.nodes for name in node.outputs)}
        graph.types = {name: tensor for name, tensor in graph.types.items() if name in kept}
        return graph

    def _before(self, op: str, x: str) -> Ref:
        maker = self._makers.get(x)
        return Ref(maker.inputs[0] if maker and maker.op == op else x)
