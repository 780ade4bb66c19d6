"""One node, as a lowering sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardsat.frontends.lowering import Lowerer, Ref, Unsupported
from shardsat.sharding.tensor import Shape, TensorType


class Attributes(Mapping[str, Any]):
    """It remembers which were read, so that none can be dropped in silence."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.unread = set(values)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Operator(NamedTuple):
    to: Lowerer
    operands: Sequence[Ref | None]
    known: Sequence[np.ndarray | None]
    attrs: Mapping[str, Any]
    opset: int
    results: Sequence[TensorType]
    """Those that have elements."""
    element: int
    """The first result's dtype, as ONNX numbers it."""

    @property
    def x(self) -> Ref:
        return self.tensor(0)

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    def optional(self, position: int) -> Ref | None:
        return self.operands[position] if position < len(self.operands) else None

    def tensor(self, position: int) -> Ref:
        if (found := self.optional(position)) is None:
            raise Unsupported
        return found

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """What older opsets give as an attribute and newer ones as an input, which must then be a constant."""
        if self.optional(position) is None:
            return self.attrs.get(name, default)
        if (value := self.known[position]) is None:
            raise Unsupported
        return value.tolist()

    def word(self, name: str, default: str) -> str:
        return str(self.attrs[name].decode()) if name in self.attrs else default


Lowering = Callable[[Operator], Any]
