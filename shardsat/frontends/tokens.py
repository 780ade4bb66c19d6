"""Keeping the batch and the sequence apart where a model flattens its tokens, as routers do.

A framework flattens each device's own tokens. In one dim of the whole tensor, a split of the sequence would be lost.
"""

import contextlib
import math

from shardsat.base.errors import InputError
from shardsat.graph.builder import make_node, unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.tensor import Shape

# These, and the cheap ops, name dims only by the attributes `axis`, `axes` and `shape`.
_ROW_WISE = {
    "matmul",
    "argsort",
    "argmax",
    "take_along_axis",
    "scatter_along_axis",
    "softmax",
    "split",
    "stop_gradient",
}
_OTHER_DIMS = {"decrease_axis", "paddings", "perm", "repeat_times", "begin_norm_axis"}


def with_tokens_apart(graph: Graph) -> Graph:
    """The same values. Ops that treat each token alone get both dims, and any others read a flat view."""
    first = graph.types[graph.inputs[0]] if graph.inputs else None
    if first is None or first.rank < 2 + first.is_float or 1 in first.shape[:2]:
        return graph
    rewriter = _Rewriter(graph, first.shape[:2])
    for node in graph.nodes:
        rewriter.add(node)
    return rewriter.result


class _Rewriter:
    def __init__(self, graph: Graph, tokens: Shape) -> None:
        self._graph, self._tokens, self.result = graph, tokens, graph.without_ops()
        self._apart: set[str] = set()
        """The tensors that were flat, and now have both dims."""
        self._fulls: dict[str, Node] = {}
        self._views: dict[tuple[str, Shape], str] = {}

    def add(self, node: Node) -> None:
        if node.op == "full":
            self._fulls[node.outputs[0]] = node
        is_rewritten = node.op == "reshape" or not self._apart.isdisjoint(node.inputs)
        if not (is_rewritten and self._add_apart(node)):
            inputs = tuple(self._seen_as(name, self._graph.types[name].shape) for name in node.inputs)
            self.result.nodes.append(node._replace(inputs=inputs))

    def _add_apart(self, node: Node) -> bool:
        types, count = self.result.types, math.prod(self._tokens)
        shapes = [each.shape for each in node.signature.results]
        stays_flat = any(shape[:1] != (count,) for shape in shapes) or not set(self._graph.outputs).isdisjoint(
            node.outputs
        )
        shapes = shapes if stays_flat else [(*self._tokens, *shape[1:]) for shape in shapes]
        if node.op == "reshape":
            return types[node.inputs[0]].shape[:2] == self._tokens and self._append(
                node, node.inputs, {"shape": shapes[0]}, shapes
            )
        if stays_flat or (by_token := _operands_by_token(node)) is None:
            return False
        inputs = tuple(
            self._seen_as(each, (*self._tokens, *shape[1:]) if has_tokens else shape)
            for each, has_tokens in zip(node.inputs, by_token, strict=True)
            for shape in [self._graph.types[each].shape]
        )
        attrs = {key: _shifted(value) if key in ("axis", "axes") else value for key, value in node.attrs.items()}
        return self._append(node, inputs, attrs | ({"shape": shapes[0]} if "shape" in attrs else {}), shapes)

    def _append(self, node: Node, inputs: tuple[str, ...], attrs: dict[str, object], shapes: list[Shape]) -> bool:
        with contextlib.suppress(InputError):
            made = make_node(self.result.types, node.op, inputs, attrs, node.outputs)
            if [each.shape for each in made.signature.results] == shapes:
                self.result.nodes.append(made)
                self.result.types.update(zip(node.outputs, made.signature.results, strict=True))
                self._apart.update(name for name in node.outputs if self.result.types[name] != self._graph.types[name])
                return True
        return False

    def _seen_as(self, name: str, shape: Shape) -> str:
        result = self.result
        if result.types[name].shape == shape:
            return name
        if (name, shape) not in self._views:
            view, full = unused_name(f"{name}.reshape", result.types), self._fulls.get(name)
            self._views[name, shape] = (
                result.op("full", name=view, **{**full.attrs, "shape": shape})
                if full
                else result.op("reshape", name, name=view, shape=shape)
            )
        return self._views[name, shape]


def _operands_by_token(node: Node) -> list[bool] | None:
    """Which of them have the results' first dim as theirs. None unless the op treats each token alone."""
    rule = node.signature.rule
    tokens = rule.results[0][0]
    is_known = (node.op in _ROW_WISE or node.has(Trait.FUSES)) and not any(map(node.attrs.get, _OTHER_DIMS))
    is_alone = len(tokens) == 1 and tokens[0] not in rule.whole and all(term[0] == tokens for term in rule.results)
    if not (is_known and is_alone) or "seed" in node.attrs or any(tokens in term[1:] for term in rule.operands):
        return None
    return [term[:1] == (tokens,) for term in rule.operands]


def _shifted(axis: object) -> object:
    if isinstance(axis, tuple):
        return tuple(map(_shifted, axis))
    return axis + (axis > 0) if isinstance(axis, int) else axis
