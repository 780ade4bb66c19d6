"""A model's forward pass."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from shardsat.base.errors import located
from shardsat.base.files import FilePath, read_json, write_json
from shardsat.graph.builder import GraphBuilder
from shardsat.graph.file import fill_from_json, graph_to_json
from shardsat.rules.ops.definition import Node


class Graph(GraphBuilder):
    """Tensors go by name: each method returns the name of what it made.

    >>> graph = Graph()
    >>> x = graph.input("x", [32, 512])
    >>> graph.output(graph.op("matmul", x, graph.parameter("w", [512, 64]), name="y"))
    """

    def without_ops(self) -> "Graph":
        """A copy to build a changed graph on. It keeps every tensor's type."""
        result = copy.copy(self)
        result.types, result.nodes = dict(self.types), []
        return result

    def in_file_order(self) -> "Graph":
        """Itself, with its tensors in the order in which its file has them. So it is planned alike once reloaded."""
        made = (name for node in self.nodes for name in node.outputs)
        self.types = {name: self.types[name] for name in (*self.inputs, *self.parameters, *made)}
        return self

    def making(self, names: Iterable[str]) -> list[Node]:
        """The ops that these tensors depend on, in order."""
        needed, found = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                found.append(node)
        return found[::-1]

    def to_json(self) -> dict[str, Any]:
        return graph_to_json(self)

    @staticmethod
    def from_json(data: object, rules: Mapping[str, str] | None = None) -> "Graph":
        graph = Graph()
        fill_from_json(graph, data, rules or {})
        return graph

    def save(self, path: FilePath) -> None:
        write_json(path, self.to_json())

    @staticmethod
    def load(path: FilePath) -> "Graph":
        with located(str(path)):
            return Graph.from_json(read_json(path))

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} ops, {len(self.parameters)} parameters>"
