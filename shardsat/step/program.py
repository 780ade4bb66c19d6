"""Everything that one step runs, in order: the lowered forward pass and, in training, what follows it."""

import bisect
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardsat.base.errors import InputError
from shardsat.cost.software import Software
from shardsat.graph.builder import make_node, unused_name
from shardsat.graph.graph import Graph
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.tensor import TensorType
from shardsat.step.microbatches import BatchDim, Counts
from shardsat.step.padding import Padding

Pass = Literal["forward", "backward", "update"]
Stretch = Literal["forward", "backward", "update", "weight"]
"""The same, with the second half of a split backward pass apart."""


class Step(NamedTuple):
    node: Node
    phase: Pass
    origin: int
    """The index of the forward step that this one is, or derives from."""


class Logits(NamedTuple):
    tensors: set[str]
    """They and all that the loss makes of their size, in both passes."""
    origin: int
    """The step that makes them."""
    is_chunked: bool
    """Whether they are made and used in pieces, one after the other."""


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
    microbatches: int = 1
    """How often a step runs the forward and backward passes. `graph` and `types` are those of one microbatch."""
    batch_dims: dict[str, BatchDim] = field(default_factory=dict)
    averaged: set[str] = field(default_factory=set)
    """The outputs that are means over the microbatches. Others with no batch dim are sums."""
    counts: Counts = field(default_factory=Counts)
    own_statistics: list[str] = field(default_factory=list)
    """The tensors that would differ if the batch were whole, since each microbatch has its own statistics."""
    remade: dict[str, str] = field(default_factory=dict)
    """For each result of an op that the backward pass runs again, the forward tensor that it equals."""
    rewritten: set[str] = field(default_factory=set)
    """Those of them that a kernel of their own writes, as in the forward pass."""
    recomputable: set[str] | None = None
    """If only some layers are recomputed, their tensors."""
    optional: set[str] = field(default_factory=set)
    """The backward pass's tensors that a plan may leave unmade. There are some only if the solver chooses."""
    unwritten: set[str] = field(default_factory=set)
    """The tensors that live only inside a fused kernel, and the views of them."""
    padded: dict[str, list[Padding]] = field(default_factory=dict)
    """How parameters and outputs were made longer than the user's, in the order in which it was done."""
    borders: list[int] = field(default_factory=list)
    """The forward steps at which a layer or a stage may start. No fused kernel reaches across one."""
    has_stages: bool = False
    """Whether the borders are a pipeline's. They are then those of recomputed blocks too."""
    pipeline: PipelineSchedule = field(default_factory=lambda: OneFOneB(1, 1, 1))
    stages: tuple[int, ...] = ()
    """How many layers each chunk of the pipeline has."""
    deferred: set[str] = field(default_factory=set)
    """The tensors that the second half of a split backward pass makes."""
    chunk_starts: list[int] = field(default_factory=lambda: [0])
    """The forward step at which each chunk of the pipeline starts."""
    copies: dict[str, str] = field(default_factory=dict)
    """A chunk has its own copy of an input or a parameter that an earlier chunk reads too. For each, the original."""
    software: Software = field(default_factory=Software)
    logits: Logits | None = None
    held_bytes: dict[str, int] = field(default_factory=dict)
    """For each element of the tensors that the software holds in part, or several times."""
    saved_bytes: dict[str, int] = field(default_factory=dict)
    """The same, where only what it saves for the backward pass has another size."""
    narrowed: set[str] = field(default_factory=set)
    """The weights whose products are narrow."""
    buffers: dict[str, int] = field(default_factory=dict)
    """The tensors beside which the software sets memory aside, with its bytes for each element."""
    checked: dict[Hashable, Node] = field(default_factory=dict, compare=False)
    """An op for each name, attributes and operands' types that were written, so that its likes need no check."""

    def block_at(self, origin: int) -> int:
        return bisect.bisect(self.borders, origin)

    def weight_like(self) -> set[str]:
        """The parameters, and the views, casts and pieces of them that ops read in their place."""
        found = set(self.graph.parameters)
        for node, _, _ in self.steps:
            if found.issuperset(node.inputs) and (node.signature.is_view or node.has(Trait.REARRANGES)):
                found.update(node.outputs)
        return found

    def expanded(self) -> set[str]:
        """The weights that are made from their quantised forms, anew for each use."""
        return {node.outputs[0] for node, _, _ in self.steps if node.has(Trait.EXPANDS)}

    def locally_made(self) -> set[str]:
        """The forward tensors that any chunk of a pipeline can have without being sent them."""
        found = set(self.graph.inputs) - self.graph.requires_grad
        for node, phase, _ in self.steps:
            if phase == "forward" and found.issuperset(node.inputs):
                found.update(node.outputs)
        return found | self.weight_like()

    def needing_gradients(self) -> set[str]:
        return needing_gradients((step.node for step in self.steps), self.types, self.graph.requires_grad)

    def gradient_like(self) -> set[str]:
        """The parameters' gradients, and the terms of no larger size that go into nothing else."""
        found = set(self.trained)
        blocked, made = set(self.outputs) - found, set[str]()
        for node, phase, _ in reversed(self.steps):
            if phase == "backward" and found.isdisjoint(node.outputs):
                blocked.update(node.inputs)
            elif phase == "backward":
                made.update(node.outputs)
                largest = max((self.types[name].elements for name in node.outputs if name in found), default=0)
                only_feeds_them = all(name in found and name not in blocked for name in node.outputs)
                passes_terms = node.signature.is_view or node.has(Trait.GATHERS_TERMS)
                for name in node.inputs:
                    if only_feeds_them and passes_terms and self.types[name].elements <= largest:
                        found.add(name)
                    else:
                        blocked.add(name)
        return (found - blocked) & made | set(self.trained)

    def stored(self) -> set[str]:
        """The weights, their gradients and their changes. Padding can make any of them divide."""
        changes = {name for node, phase, _ in self.steps if phase == "update" for name in node.outputs}
        return self.weight_like() | self.gradient_like() | changes

    def count_names(self) -> dict[str, str]:
        """Each name under which an op reads one of the counts, with the count's own."""
        found = {name: name for name in self.counts.shares}
        for node, _, _ in self.steps if found else ():
            passes_on = node.has(Trait.SENDS | Trait.CHOOSES)
            if (source := node.inputs[0] if passes_on else self.remade.get(node.outputs[0])) in found:
                found[node.outputs[0]] = found[source]
        return found

    def repeats(self, phase: Pass) -> int:
        return 1 if phase == "update" else self.microbatches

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
        program, types, text = self.program, self.program.types, repr(attrs)
        if name is None and (made := self._made.get((op, inputs, text))):
            return made
        form = (op, text, *map(types.get, inputs))
        node = program.checked.get(form) or program.checked.setdefault(form, make_node(types, op, inputs, attrs))
        outputs: tuple[str, ...] = ()
        for result in node.signature.results:
            outputs += (name or unused_name(f"{self._stem}.{op}", types),)
            types[outputs[-1]], name = result, None
        self._made[op, inputs, text] = outputs
        program.steps.append(
            Step(Node(node.op, inputs, outputs, node.attrs, node.signature), self._phase, self._origin)
        )
        return outputs


def needing_gradients(nodes: Iterable[Node], types: Mapping[str, TensorType], sources: Iterable[str]) -> set[str]:
    """The sources, and the tensors that a gradient passes on its way to one."""
    needing = set(sources)
    for node in nodes:
        if OPS[node.op].differentiable and not needing.isdisjoint(node.inputs):
            needing.update(name for name in node.outputs if types[name].is_float)
    return needing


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
