"""Small models with layers of several kinds."""

import shardsat

WIDTHS = {"A": [16], "B": [32, 24], "C": [8, 40, 8]}


def patterned(pattern, name="blocks.{}.w{}"):
    graph = shardsat.Graph()
    x = graph.op("embedding", graph.input("ids", [4, 6], "i64"), graph.parameter("table", [50, 12], "f32"))
    for layer, kind in enumerate(pattern):
        inner = x
        for at, width in enumerate([*WIDTHS[kind], 12]):
            weight = graph.parameter(name.format(layer, at), [graph.types[inner].shape[-1], width], "f32")
            inner = graph.op("matmul", graph.op("tanh", inner), weight)
        x = graph.op("add", x, inner, name=f"out{layer}")
    graph.output(graph.op("mean", graph.op("matmul", x, graph.parameter("head", [12, 50], "f32"))))
    return graph
