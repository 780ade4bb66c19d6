"""Everything that one step runs, in order: the lowered forward pass and, in training, what follows it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardsat.errors import InputError
from shardsat.graph.graph import Graph, make_node, unused_name
from shardsat.graph.ops import OPS
from shardsat.graph.ops.definition import Node
from shardsat.tensor import TensorType

Pass = Literal["forward", "backward", "update"]


class Step(NamedTuple):
    node: Node
    phase: Pass
    origin: int
    """The index of the forward step that this one is, or derives from."""


@dataclass
class Program:
    graph: Graph
    types: dict[str, TensorType]
    steps: list[Step] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    """The graph's outputs, and the gradients of its inputs."""
    seed: str | None = None
    """The gradient of the first output, when it comes from outside."""
    trained: dict[str, str] = field(default_factory=dict)
    """For each parameter's gradient, the parameter."""
    saved_views: set[str] = field(default_factory=set)
    """The forward views that the backward pass takes again, from the saved tensor that they are views of."""

    def views(self) -> dict[str, Step]:
        """For each forward view, the step that takes it."""
        forward = (step for step in self.steps if step.phase == "forward")
        return {step.node.outputs[0]: step for step in forward if step.node.signature.is_view}


class Writer:
    """Appends steps to a program. Asked twice for the same op of the same tensors, it makes one."""

    def __init__(self, program: Program, phase: Pass, origin: int, stem: str) -> None:
        self.program = program
        self._phase = phase
        self._origin = origin
        self._stem = stem
        self._made: dict[tuple[str, tuple[str, ...], str], tuple[str, ...]] = {}

    def emit(self, op: str, *inputs: str, name: str | None = None, **attrs: Any) -> str:
        return self.emit_all(op, *inputs, name=name, **attrs)[0]

    def emit_all(self, op: str, *inputs: str, name: str | None = None, **attrs: Any) -> tuple[str, ...]:
        key = (op, inputs, repr(attrs))
        if name is None and key in self._made:
            return self._made[key]
        types = self.program.types
        node = make_node(types, op, inputs, attrs)
        outputs = []
        for result in node.signature.results:
            outputs.append(name or unused_name(f"{self._stem}.{op}", types))
            types[outputs[-1]], name = result, None
        self._made[key] = tuple(outputs)
        self.program.steps.append(Step(node._replace(outputs=self._made[key]), self._phase, self._origin))
        return self._made[key]


def forward_program(graph: Graph) -> Program:
    if not graph.outputs:
        raise InputError("the graph has no outputs. Name at least one.")
    program = Program(graph, dict(graph.types), outputs=list(graph.outputs))
    read = frozenset({name for node in graph.nodes for name in node.inputs} | set(graph.outputs))
    for node in graph.nodes:
        origin = len(program.steps)
        lowering = OPS[node.op].lowering
        if lowering is None or not lowering(Writer(program, "forward", origin, node.outputs[-1]), node, read):
            program.steps.append(Step(node, "forward", origin))
    return program
