"""Walking back through a graph, one linear layer or norm at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.batch import batched_inputs
from shardsat.step.transformer.parts import Norm

_PASSING = ("reshape", "transpose", "flatten", "squeeze", "unsqueeze", "cast", "identity")
REGROUPING = ("slice", "split", "split_with_num", "concat", "stack", "gather", "expand")


class Unusual(Exception):
    """The model has a part that no `Transformer` describes. The message names it, to complete "the model has"."""


class Linear(NamedTuple):
    input: str
    weight: str
    inputs: int
    outputs: int
    has_bias: bool


class Normed(NamedTuple):
    input: str
    norm: Norm


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._parameters = graph, set(graph.parameters)
        self._places = {name: at for at, node in enumerate(graph.nodes) for name in node.outputs}
        self.activations = {name for name in batched_inputs(graph) if not graph.types[name].is_float}
        """All that depends on the tokens."""
        for node in graph.nodes:
            if not self.activations.isdisjoint(node.inputs):
                self.activations.update(node.outputs)

    def place(self, name: str) -> int:
        return self._places.get(name, -1)

    def width(self, name: str) -> int:
        return self.graph.types[name].shape[-1]

    def source(self, name: str) -> str:
        """Before views, casts and dropout."""
        while name in self._places:
            node = self.graph.nodes[self._places[name]]
            if not (node.op in _PASSING or (node.op == "masked" and self.made_by(node.inputs[1], "random_mask"))):
                break
            name = node.inputs[0]
        return name

    def maker(self, name: str) -> Node | None:
        return self.graph.nodes[place] if (place := self.place(self.source(name))) >= 0 else None

    def made_by(self, name: str, *ops: str) -> Node | None:
        return node if (node := self.maker(name)) and node.op in ops else None

    def is_weight(self, name: str) -> bool:
        return self.source(name) in self._parameters

    def with_constant(self, name: str, op: str) -> tuple[str, str] | None:
        """The operands of that op, if only one is an activation. That one is first."""
        if (node := self.made_by(name, op)) and len(self.activations.intersection(node.inputs)) == 1:
            one, other = node.inputs
            return (one, other) if other not in self.activations else (other, one) if one != other else None
        return None

    def linear(self, name: str) -> Linear | None:
        operands = self.with_constant(name, "add")
        product = operands[0] if operands and self.is_weight(operands[1]) else name
        node = self.maker(product)
        if not (node and node.has(Trait.PRODUCT) and len(node.inputs) == 2 and self.is_weight(node.inputs[1])):
            return None
        given, weight = node.inputs
        sizes = self.width(given), self.width(node.outputs[0])
        return Linear(self.source(given), self.source(weight), *sizes, has_bias=product != name)

    def norm(self, name: str) -> Normed | None:
        if (node := self.made_by(name, "rms_norm", "layer_norm")) and len(node.inputs) > 1:
            given, weight, epsilon, is_rms = *node.inputs[:2], node.attrs["epsilon"], node.op == "rms_norm"
        elif (operands := self.with_constant(name, "multiply")) and (rms := self._divided_by_rms(operands[0])):
            (given, epsilon), weight, is_rms = rms, operands[1], True
        else:
            return None
        shifted = self.made_by(weight, "scale")
        if shifted and (shifted.attrs["scale"], shifted.attrs["bias"]) == (1, 1):
            weight = shifted.inputs[0]
        if not self.is_weight(weight):
            return None
        return Normed(self.source(given), Norm(self.graph.types[weight].elements, is_rms, epsilon, bool(shifted)))

    def _divided_by_rms(self, name: str) -> tuple[str, float] | None:
        """What is divided, and the epsilon."""
        if not (product := self.made_by(name, "multiply")):
            return None
        for given, factor in (product.inputs, product.inputs[::-1]):
            root = self.made_by(factor, "rsqrt", "pow")
            shifted = root and root.attrs.get("exponent", -0.5) == -0.5 and self.made_by(root.inputs[0], "scale")
            mean = shifted and self.made_by(shifted.inputs[0], "mean")
            square = mean and self.made_by(mean.inputs[0], "pow", "square", "multiply")
            if shifted and square and set(map(self.source, square.inputs)) == {self.source(given)}:
                return given, shifted.attrs["bias"]
        return None

    def back_from(self, names: Iterable[str], ends: Callable[[str], object]) -> tuple[list[Node], list[str]]:
        """The ops that make these activations, in their order; and the tensors at which the walk ended."""
        places, found, pending = set[int](), dict[str, None](), list(names)
        while pending:
            name = self.source(pending.pop())
            if name not in self.activations or self.place(name) in places:
                continue
            if self.place(name) < 0 or ends(name):
                found[name] = None
            else:
                places.add(self.place(name))
                pending += self.graph.nodes[self.place(name)].inputs
        return [self.graph.nodes[at] for at in sorted(places)], list(found)
