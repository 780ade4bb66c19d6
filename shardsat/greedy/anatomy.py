"""Where a model has its batch, its weights and its attention, read off its structure; and how roles split them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardsat.graph.graph import Graph
from shardsat.greedy.paddle.labels import by_rule
from shardsat.greedy.roles import Roles
from shardsat.greedy.walk import Start
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape
from shardsat.space.problem import Problem
from shardsat.step.program import Program

_SEQUENCE, _HEADS, _EXPERTS = 1, 2, 2


class Spreader(NamedTuple):
    mesh: Mesh
    co_shard: bool

    def spread(self, layout: Layout, shape: Shape, axes: Axes, dims: Sequence[int]) -> Layout:
        """Give each axis that splits nothing yet to the first of `dims` that can take it."""
        for axis in axes:
            for dim in dims:
                joined = (*layout.dims[dim], axis)
                fits = shape[dim] % self.mesh.pieces(joined) == 0 and (self.co_shard or len(joined) == 1)
                if fits and axis not in layout.split_axes:
                    layout = layout.reduced((axis,)).with_dim(dim, joined)
        return layout


class _Weighted(NamedTuple):
    """An op that applies a weight to an activation."""

    parameter: str
    dim: int
    """The dim of the parameter that tensor parallelism splits."""
    port: int
    """The activation's."""
    tokens: tuple[int, ...]
    """The activation's dims that the weight lacks, if it derives from the batch."""
    result: str
    result_tokens: tuple[int, ...]
    sums: bool
    """Whether the split leaves the result partial."""


class Attention(NamedTuple):
    ports: tuple[int, ...]
    """Of the queries, the keys and the values."""
    result: str
    key_heads: int


class Anatomy:
    """Finds the batch, and pairs the weights as Megatron-LM does: split by columns, then by rows."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        schedule, program = problem.schedule, problem.schedule.program
        self._weights = {name: (name, list(range(program.types[name].rank))) for name in program.graph.parameters}
        """For a parameter and each view or cast of it: the parameter, and its dim under each dim, or -1."""
        self._wide: set[str] = set()
        """What derives from a product that is split by columns, until one that is split by rows takes it."""
        self._weighted: list[_Weighted] = []
        self._tables: set[str] = set()
        self.attentions: list[Attention] = []
        self.experts = 0
        """The greatest common divisor of the counts of experts that have queues."""
        self._queues: set[str] = set()
        self._expert_weights: dict[str, int] = {}
        """Each with the dim that counts the experts."""
        self._dispatched: list[str] = []
        self._collected: list[int] = []
        self._sends: list[tuple[int, str]] = []
        self._batched = batched_inputs(program.graph)
        self._of_batch = set(self._batched)
        self._routing = _routers(program)
        for (node, phase, _), slot in zip(program.steps, schedule.slots, strict=True):
            if phase == "forward":
                self._visit(node, slot.operands)

    def _visit(self, node: Node, ports: tuple[int, ...]) -> None:
        weights = [place for place, name in enumerate(node.inputs) if name in self._weights]
        wide = not self._wide.isdisjoint(node.inputs)
        self._follow_queues(node, ports, weights)
        if weights and (node.signature.is_view or node.op == "cast"):
            (term,), (result,), _, _ = by_rule(node)
            parameter, dims = self._weights[node.inputs[0]]
            under = dict(zip(term, dims, strict=True)) | {None: -1}
            self._weights[node.outputs[0]] = (parameter, [under.get(label, -1) for label in result])
        elif node.outputs[0] in self._routing:
            wide = False
        elif node.has(Trait.PRODUCT) and len(weights) == 1 and len(ports) == 2:
            self._apply(node, ports, weights[0], sums=wide)
            wide = not wide
        elif node.op == "embedding" and weights == [1] and node.inputs[0] in self._of_batch:
            self._apply(node, ports, 1, sums=True)
            self._tables.add(self._weights[node.inputs[1]][0])
        elif node.has(Trait.EXPERTS) and weights == [3, 4]:
            self._route(node, ports)
        elif node.has(Trait.ATTENTION):
            self.attentions.append(Attention(ports[:3], node.outputs[0], node.signature.operands[1].shape[_HEADS]))
        elif node.has(Trait.SENDS) and node.inputs[0] in self._of_batch:
            self._sends.append((ports[0], node.outputs[0]))
        if wide:
            self._wide.update(node.outputs)
        if not self._of_batch.isdisjoint(node.inputs):
            self._of_batch.update(node.outputs)

    def _follow_queues(self, node: Node, ports: tuple[int, ...], weights: list[int]) -> None:
        if node.op == "dispatch":
            self._dispatched += node.outputs
            self._queues.update(node.outputs)
            self.experts = math.gcd(self.experts, node.signature.results[0].shape[_EXPERTS])
        elif node.op == "collect":
            self._collected.append(ports[0])
        elif not self._queues.isdisjoint(node.inputs):
            self._queues.update(node.outputs)
            terms, (result, *_), _, _ = by_rule(node)
            for place in weights:
                parameter, dims = self._weights[node.inputs[place]]
                if result[_EXPERTS] and result[_EXPERTS] in terms[place]:
                    self._expert_weights[parameter] = dims[terms[place].index(result[_EXPERTS])]

    def _apply(self, node: Node, ports: tuple[int, ...], place: int, sums: bool) -> None:
        terms, (result,), _, _ = by_rule(node)
        weight, activation = terms[place], terms[1 - place]
        parameter, dims = self._weights[node.inputs[place]]
        splittable = [
            dim
            for dim, label in zip(dims, weight, strict=True)
            if dim >= 0 and label and (label not in result if sums else label in result and label not in activation)
        ]
        has_tokens = node.inputs[1 - place] in self._of_batch
        tokens, result_tokens = (
            tuple(dim for dim, label in enumerate(term) if has_tokens and label and label not in weight)
            for term in (activation, result)
        )
        if splittable:
            port, shape = ports[1 - place], self._problem.schedule.program.types[parameter].shape
            dim = max(splittable, key=shape.__getitem__) if parameter in self._expert_weights else splittable[0]
            self._weighted.append(_Weighted(parameter, dim, port, tokens, node.outputs[0], result_tokens, sums))

    def _route(self, node: Node, ports: tuple[int, ...]) -> None:
        """Without queues, the tensor axes take the experts, and so must see all tokens, choices and shares."""
        tokens = tuple(range(node.signature.results[0].rank - 1))
        for name, port in itertools.product(node.inputs[3:], ports[:3]):
            parameter, dims = self._weights[name]
            if dims[0] >= 0:
                self._weighted.append(_Weighted(parameter, dims[0], port, tokens, node.outputs[0], tokens, sums=True))

    def start(self, roles: Roles) -> Start:
        problem, types = self._problem, self._problem.schedule.program.types
        spread = functools.cache(Spreader(problem.mesh, roles.co_shard and problem.co_shard).spread)
        others = tuple(axis for axis in problem.mesh.names if axis not in roles.tensor)

        def placed(name: str, axes: Axes, dims: Sequence[int]) -> Layout:
            return spread(Layout.replicated(types[name].rank), types[name].shape, axes, dims)

        @functools.cache
        def respread(shape: Shape, kept: Axes, axes: Axes, dims: Sequence[int]) -> Callable[[Layout], Layout]:
            return functools.cache(lambda layout: spread(layout.only_on(kept), shape, axes, dims))

        sources = {
            name: spread(placed(name, roles.data, dims), types[name].shape, roles.context, dims[_SEQUENCE:])
            for name, dims in self._batched.items()
        }
        before, after = {}, {}
        by_experts = {
            name: placed(name, roles.experts, (dim,)) for name, dim in self._expert_weights.items() if dim >= 0
        }
        for parameter, dim, port, tokens, result, result_tokens, sums in self._split_by(roles):
            whole = by_experts.get(parameter, Layout.replicated(types[parameter].rank))
            weight = sources.setdefault(parameter, spread(whole, types[parameter].shape, roles.tensor, (dim,)))
            kept = others + whole.split_axes if weight.split_axes else problem.mesh.names
            before[port] = respread(problem.type_at(port).shape, kept, roles.data, tokens)
            if roles.sequence and sums:
                after[result] = respread(types[result].shape, problem.mesh.names, roles.tensor, result_tokens[::-1])
        by_heads = roles.tensor + roles.context
        for ports, result, key_heads in self.attentions:
            if (
                roles.context and not roles.gathers_keys and key_heads % problem.mesh.pieces(by_heads) == 0
            ):  # Ulysses: all-to-alls on both sides.
                before |= {
                    port: respread(problem.type_at(port).shape, roles.data, by_heads, (_HEADS,)) for port in ports
                }
                after[result] = respread(types[result].shape, roles.data + roles.tensor, roles.context, (_SEQUENCE,))
            elif key_heads % problem.mesh.pieces(roles.tensor) == 0:
                before[ports[0]] = respread(problem.type_at(ports[0]).shape, others, roles.tensor, (_HEADS,))
        for port, result in self._sends:  # Each of the tensor axes' devices sends a part, and the others gather it.
            shape = types[result].shape
            before[port] = respread(shape, problem.mesh.names, roles.tensor, tuple(reversed(range(len(shape)))))
            after[result] = respread(shape, problem.mesh.names if roles.sequence else others, (), ())
        if roles.experts:
            staying = tuple(axis for axis in problem.mesh.names if axis not in roles.experts)
            after |= {
                name: respread(types[name].shape, staying, roles.experts, (_EXPERTS,)) for name in self._dispatched
            }
            before |= {port: _by_groups(spread, problem.type_at(port).shape, roles) for port in self._collected}
        return Start(by_experts | sources, before, after, fused=True)

    def _split_by(self, roles: Roles) -> list[_Weighted]:
        """The output layer is a last product that no other completes."""
        whole = self._tables | {each.parameter for each in self._weighted[-1:] if not each.sums}
        return [each for each in self._weighted if not (roles.whole_vocabulary and each.parameter in whole)]

    def unsplit_weights(self, roles: Roles) -> list[str]:
        """Those that tensor parallelism should split, and whose size does not allow it."""
        types, pieces = self._problem.schedule.program.types, self._problem.mesh.pieces(roles.tensor)
        return list(
            dict.fromkeys(
                each.parameter for each in self._split_by(roles) if types[each.parameter].shape[each.dim] % pieces
            )
        )


def _routers(program: Program) -> set[str]:
    """The experts' choices, and all that leads to them from the last product. Tensor parallelism leaves that whole."""
    found, wanted = set[str](), set[str]()
    for node, _, _ in reversed(program.steps):
        if node.has(Trait.ROUTES | Trait.EXPERTS):
            wanted.add(node.inputs[1])
        elif not wanted.isdisjoint(node.outputs):
            found.update(node.outputs)
            wanted.update(() if node.has(Trait.PRODUCT) else node.inputs)
    return found


def _by_groups(spread: Callable[..., Layout], shape: Shape, roles: Roles) -> Callable[[Layout], Layout]:
    """Queues, as the devices that have their tokens hold them."""
    layout = spread(Layout.replicated(len(shape)), shape, roles.data, (0, 1))
    layout = spread(layout, shape, roles.context + (roles.tensor if roles.sequence else ()), (_SEQUENCE,))
    return lambda _: layout


def batched_inputs(graph: Graph) -> dict[str, Sequence[int]]:
    """The inputs that are as long as the first to meet a parameter, each with the dims that count its examples."""
    types = graph.types
    lead = next(
        (types[name] for name in itertools.chain(_meeting_parameters(graph), graph.inputs) if types[name].rank), None
    )
    return {
        name: range(max(1, tensor.rank - tensor.is_float))
        for name, tensor in ((name, types[name]) for name in graph.inputs)
        if lead and tensor.shape[:1] == lead.shape[:1] and (not tensor.is_float or tensor.rank >= min(2, lead.rank))
    }


def _meeting_parameters(graph: Graph) -> Iterator[str]:
    """Inputs, in the order in which something computed from them meets something computed from a parameter."""
    roots, weighted = {name: name for name in graph.inputs}, set(graph.parameters)
    for node in graph.nodes:
        root = next((roots[name] for name in node.inputs if name in roots), None)
        if not weighted.isdisjoint(node.inputs):
            weighted.update(node.outputs)
            yield from [root] if root else []
        if root:
            roots.update(dict.fromkeys(node.outputs, root))
