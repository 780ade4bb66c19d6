"""A graph as a module of transformers computes it, op by op. One that was captured from torch already is that."""

from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node

_GELU_CUBE, _GELU_SCALE = 0.044715, 0.7978845608028654


def spelled_out(graph: Graph) -> Graph:
    if graph.returns is not None:
        return graph
    result, read = graph.without_ops(), {name for node in graph.nodes for name in node.inputs} | set(graph.outputs)
    for node in graph.nodes:
        if node.op == "rms_norm" and len(node.inputs) == 2 and node.outputs[1] not in read:
            _rms_norm(_Speller(result, node), node)
        elif node.op == "gelu" and node.attrs["approximate"]:
            _gelu(_Speller(result, node), node.inputs[0])
        else:
            result.nodes.append(node)
    return result


class _Speller:
    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self.result = graph, node.outputs[0]
        for name in node.outputs:
            del graph.types[name]

    def __call__(self, op: str, *inputs: str, name: str | None = None, **attrs: object) -> str:
        return self._graph.op(op, *inputs, name=name or unused_name(f"{self.result}.{op}", self._graph.types), **attrs)


def _rms_norm(op: _Speller, node: Node) -> None:
    (x, weight), tensor = node.inputs, node.signature.results[0]
    wide = op("cast", x, dtype="f32") if tensor.item_bytes < 4 else x
    mean_square = op("mean", op("pow", wide, exponent=2), axis=-1, keepdim=True)
    unit = op("multiply", wide, op("rsqrt", op("scale", mean_square, bias=node.attrs["epsilon"])))
    op("multiply", unit if wide == x else op("cast", unit, dtype=tensor.dtype), weight, name=op.result)


def _gelu(op: _Speller, x: str) -> None:
    half = op("scale", x, scale=0.5)
    inner = op("scale", op("add", x, op("scale", op("pow", x, exponent=3), scale=_GELU_CUBE)), scale=_GELU_SCALE)
    op("multiply", half, op("scale", op("tanh", inner), bias=1), name=op.result)
