"""Building a graph from a framework's ops, looking through views as it goes."""

import math
from collections.abc import Sequence
from typing import Any

from shardsat.errors import InputError
from shardsat.graph.graph import Graph, unused_name
from shardsat.graph.ops.definition import Node
from shardsat.tensor import Shape, TensorType, parse_dtype


class Ref(str):
    """A tensor's name, as distinct from a string argument."""


class Lowerer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._makers: dict[str, Node] = {}
        self._stem = ""
        self.expected = TensorType((), "f32")
        """What the framework says that the current op's result is."""

    def begin(self, name: str, expected: TensorType | None) -> None:
        self._stem = name
        self.expected = expected or self.expected

    def conform(self, result: str) -> Ref:
        """Follow the framework's dtype promotion, and insist on its shape."""
        if self.shape(result) != self.expected.shape:
            raise InputError(
                f"it came out with shape {list(self.shape(result))}, not {list(self.expected.shape)}, "
                "so this form of the op is not supported. Use its plain form."
            )
        return self.cast(result, self.expected.dtype)

    def shape(self, tensor: str) -> Shape:
        return self.graph.types[tensor].shape

    def op(self, op: str, /, *inputs: str, **attrs: Any) -> Ref:
        return self.multi_op(op, *inputs, **attrs)[0]

    def multi_op(self, op: str, /, *inputs: str, **attrs: Any) -> list[Ref]:
        name = unused_name(self._stem if self._stem not in self.graph.types else f"{self._stem}.{op}", self.graph.types)
        outputs = self.graph.multi_op(op, [str(each) for each in inputs], attrs, [name])
        self._makers[outputs[0]] = self.graph.nodes[-1]
        return [Ref(output) for output in outputs]

    def tensor(self, value: Ref | float) -> Ref:
        """A plain number becomes a 0-d constant, which does not widen the other operand."""
        if isinstance(value, Ref):
            return value
        return self.op("full", shape=(), value=float(value), dtype="f64" if isinstance(value, float) else "i64")

    def cast(self, x: str, dtype: object) -> Ref:
        return (
            Ref(x) if self.graph.types[x].dtype == parse_dtype(dtype) else self.op("cast", x, dtype=parse_dtype(dtype))
        )

    def scale(self, x: str, scale: float, bias: float = 0) -> Ref:
        return Ref(x) if (scale, bias) == (1, 0) else self.op("scale", x, scale=float(scale), bias=float(bias))

    def reshape(self, x: str, shape: Sequence[int]) -> Ref:
        """Reshapes in a row become one, or none."""
        if self.shape(x) != tuple(shape):
            x = self._before("reshape", x)
        return Ref(x) if self.shape(x) == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def transpose(self, x: str, perm: Sequence[int]) -> Ref:
        if (source := self._before("transpose", x)) != x:
            x, perm = source, [self._makers[x].attrs["perm"][dim] for dim in perm]
        return Ref(x) if list(perm) == sorted(perm) else self.op("transpose", x, perm=tuple(perm))

    def unflattened(self, x: str) -> Ref:
        """`x` as it was before a reshape merged its leading dims. Merged, batch and sequence cannot both be split."""
        source, shape = self._before("reshape", x), self.shape(x)
        for kept in range(len(self.shape(source)), len(shape) - 1, -1):
            if shape and math.prod(self.shape(source)[kept:]) == shape[-1]:
                return self.reshape(source, (*self.shape(source)[:kept], shape[-1]))
        return Ref(x)

    def drop_unused(self) -> None:
        """Remove the views that were looked through, and all else that no output needs."""
        graph = self.graph
        needed, kept = set(graph.outputs), []
        for node in reversed(graph.nodes):
            if needed.isdisjoint(node.outputs):
                for name in node.outputs:
                    del graph.types[name]
            else:
                needed.update(node.inputs)
                kept.append(node)
        graph.nodes = kept[::-1]

    def _before(self, op: str, x: str) -> str:
        maker = self._makers.get(x)
        return maker.inputs[0] if maker and maker.op == op else x
