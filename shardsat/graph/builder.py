"""Building a forward pass, and checking it op by op."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardsat.base.errors import InputError, located, one_of, suggest
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Node
from shardsat.sharding.tensor import TensorType

Returned = str | list["Returned"] | dict[str, "Returned"] | None
"""The form in which a framework's model returns its outputs, with their names in place of the tensors."""

MAX_OPS = 250_000
MAX_NAME_LENGTH = 1000

ROLES = ("grad", "optimizer", "saved")
"""`NAME:role` names what training derives from the tensor NAME."""


def make_node(
    types: Mapping[str, TensorType],
    op: str,
    inputs: Sequence[str],
    attrs: Mapping[str, Any],
    outputs: Sequence[str] = (),
) -> Node:
    """Check one op against the tensors so far. `outputs` is taken as given."""
    if op not in OPS and ("rule" in attrs or "shapes" in attrs):
        op, attrs = "custom", {"function": op, **attrs}
    definition = OPS.get(op) or OPS[one_of(op, OPS, "op")]
    for name in inputs:
        if name not in types:
            raise InputError(f"its input {name!r} is not defined. {suggest(str(name), types)}")
    operands = [types[name] for name in inputs]
    try:
        checked_attrs, signature = definition.apply(operands, attrs)
    except InputError as error:
        listed = ", ".join(f"{name!r} {operand}" for name, operand in zip(inputs, operands, strict=True))
        raise InputError(f"{definition.name}({listed}): {error}") from None
    return Node(definition.name, tuple(inputs), tuple(outputs), checked_attrs, signature)


def check_op_count(count: int) -> None:
    if count > MAX_OPS:
        raise InputError(f"the graph has {count} ops, and may have at most {MAX_OPS}. Plan fewer layers.")


def unused_name(stem: str, taken: Mapping[str, object]) -> str:
    name, count = stem, 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


class GraphBuilder:
    """Tensors go by name: each method returns the name of what it made."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.types: dict[str, TensorType] = {}
        self.inputs: list[str] = []
        self.parameters: list[str] = []
        self.outputs: list[str] = []
        self.requires_grad: set[str] = set()
        self.nodes: list[Node] = []
        self.returns: Returned = None
        self.writes: dict[str, str] = {}
        """For each input that the model overwrites, such as a running mean, the output that is its new value."""
        self.layers: list[tuple[str | None, str | None]] = []
        """If they need not be looked for: for each, the last tensor that is made before it, and its own last."""
        self.names_number_layers = True
        """Whether weights with names like `layers.3.w` tell the layers. If not, only repeats of ops do."""

    def input(self, name: str, shape: Sequence[int], dtype: str = "bf16", requires_grad: bool = False) -> str:
        with located(f"input {name!r}"):
            self._add_source(name, TensorType.checked(shape, dtype), requires_grad)
        self.inputs.append(name)
        return name

    def parameter(self, name: str, shape: Sequence[int], dtype: str = "bf16", requires_grad: bool | None = None) -> str:
        """A weight. Unless told otherwise, one of a float dtype is trained."""
        with located(f"parameter {name!r}"):
            tensor = TensorType.checked(shape, dtype)
            self._add_source(name, tensor, tensor.is_float if requires_grad is None else requires_grad)
        self.parameters.append(name)
        return name

    def op(self, op: str, /, *inputs: str, name: str | None = None, **attrs: Any) -> str:
        """Add an op, and return its first result. Any others are named `NAME.1`, `NAME.2` and so on."""
        return self.multi_op(op, inputs, attrs, [] if name is None else [name])[0]

    def multi_op(
        self,
        op: str,
        inputs: Sequence[str],
        attrs: Mapping[str, Any] | None = None,
        names: Sequence[str] = (),
        *,
        place: str | None = None,
    ) -> tuple[str, ...]:
        """Add an op, and return all its results. The first of them take `names`; errors start with `place`."""
        with located((place or f"op {len(self.nodes)}") + (f", which makes {names[0]!r}" if names else "")):
            check_op_count(len(self.nodes) + 1)
            node = make_node(self.types, op, inputs, attrs or {})
            count = len(node.signature.results)
            if len(names) > count or len(set(names)) < len(names):
                raise InputError(f"{node.op} has {count} results, named {list(names)}. Give each one name of its own.")
            for name in names:
                self._check_new(name)
        outputs = list(names) or [unused_name(f"{node.op}_{len(self.nodes)}", self.types)]
        outputs += [unused_name(f"{outputs[0]}.{index}", self.types) for index in range(len(outputs), count)]
        self.types.update(zip(outputs, node.signature.results, strict=True))
        self.nodes.append(node._replace(outputs=tuple(outputs)))
        return tuple(outputs)

    def repeat_op(self, node: Node, inputs: Sequence[str], names: Sequence[str]) -> None:
        """Add an op that was checked before, on other operands of the same types. Each result needs a name."""
        for name, tensor in zip(names, node.signature.results, strict=True):
            self._check_new(name)
            self.types[name] = tensor
        self.nodes.append(Node(node.op, tuple(inputs), tuple(names), dict(node.attrs), node.signature))

    def output(self, *names: str) -> None:
        """Mark results of the graph. Training differentiates the first."""
        for name in names:
            if name not in self.types:
                raise InputError(f"the output {name!r} is not defined. {suggest(str(name), self.types)}")
            if name not in self.outputs:
                self.outputs.append(name)

    def _add_source(self, name: str, tensor: TensorType, requires_grad: bool) -> None:
        self._check_new(name)
        if requires_grad:
            if not tensor.is_float:
                raise InputError(f"an {tensor.dtype} tensor has no gradient. Make it a float, or drop requires_grad.")
            self.requires_grad.add(name)
        self.types[name] = tensor

    def _check_new(self, name: str) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise InputError(f"{name!r} cannot name a tensor. Use one or more printable characters.")
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"{name[:40]!r}... has {len(name)} characters. Use at most {MAX_NAME_LENGTH}.")
        if name in self.types:
            raise InputError(f"the name {name!r} is defined twice. Rename one.")
        if ":" in name and name.rpartition(":")[2] in ROLES:
            raise InputError(f"names that end like {name!r} are kept for what training derives. Rename it.")
