"""The standard ways to shard a model, as starts for the merge. They are read off the graph's structure."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardsat.baselines.paddle.labels import by_rule
from shardsat.baselines.walk import Start
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape
from shardsat.space.problem import Problem
from shardsat.step.program import Program

_HEADS = 2


class Recipe(NamedTuple):
    data: Axes
    tensor: Axes
    sequence: bool
    """Whether the tensor axes split the tokens between one pair of weights and the next."""
    co_shard: bool
    """Whether the data axes all split the batch. If not, the later ones take the dims after it."""

    @property
    def needs_co_sharding(self) -> bool:
        return self.co_shard and max(len(self.data), len(self.tensor)) > 1

    def name(self, data_style: str) -> str:
        data = f"{data_style} ({('*' if self.co_shard else ', ').join(self.data)})"
        tensor = f"tensor{' and sequence' * self.sequence} parallel ({'*'.join(self.tensor)})"
        return " + ".join([data] * bool(self.data) + [tensor] * bool(self.tensor))


def recipes(mesh: Mesh) -> list[Recipe]:
    """Tensor parallelism gets no axis, any one, or a run of the innermost; data parallelism gets the rest.

    The usual winners come first.
    """
    axes, found = mesh.splitting_axes, []
    runs = [axes[cut:] for cut in range(len(axes), -1, -1)]
    for tensor in dict.fromkeys([axes[1:][-1:], *runs, *((axis,) for axis in axes)]) if axes else ():
        data = tuple(axis for axis in axes if axis not in tensor)
        found += [Recipe(data, tensor, sequence, co_shard=True) for sequence in [True] * bool(tensor) + [False]]
        if len(data) > 1 >= len(tensor):
            found.append(Recipe(data, tensor, sequence=False, co_shard=False))
    return found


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
        self._attentions: list[tuple[int, int]] = []
        """The queries' port, and the number of key heads."""
        self._batched = _batched_inputs(program)
        self._of_batch = set(self._batched)
        for (node, phase, _), slot in zip(program.steps, schedule.slots, strict=True):
            if phase == "forward":
                self._visit(node, slot.operands)

    def _visit(self, node: Node, ports: tuple[int, ...]) -> None:
        weights = [place for place, name in enumerate(node.inputs) if name in self._weights]
        wide = not self._wide.isdisjoint(node.inputs)
        if weights and (node.signature.is_view or node.op == "cast"):
            (term,), (result,), _, _ = by_rule(node)
            parameter, dims = self._weights[node.inputs[0]]
            under = dict(zip(term, dims, strict=True)) | {None: -1}
            self._weights[node.outputs[0]] = (parameter, [under.get(label, -1) for label in result])
        elif node.has(Trait.PRODUCT) and len(weights) == 1 and len(ports) == 2:
            self._apply(node, ports, weights[0], sums=wide)
            wide = not wide
        elif node.op == "embedding" and weights == [1] and node.inputs[0] in self._of_batch:
            self._apply(node, ports, 1, sums=True)
        elif node.op == "experts" and weights == [3, 4]:
            self._route(node, ports)
        elif node.op == "flash_attention":
            self._attentions.append((ports[0], node.signature.operands[1].shape[_HEADS]))
        if wide:
            self._wide.update(node.outputs)
        if not self._of_batch.isdisjoint(node.inputs):
            self._of_batch.update(node.outputs)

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
            port = ports[1 - place]
            self._weighted.append(
                _Weighted(parameter, splittable[0], port, tokens, node.outputs[0], result_tokens, sums)
            )

    def _route(self, node: Node, ports: tuple[int, ...]) -> None:
        """The tensor axes take the experts, and so must see all the tokens, their choices and their shares."""
        tokens = tuple(range(node.signature.results[0].rank - 1))
        for name, port in itertools.product(node.inputs[3:], ports[:3]):
            parameter, dims = self._weights[name]
            if dims[0] >= 0:
                self._weighted.append(_Weighted(parameter, dims[0], port, tokens, node.outputs[0], tokens, sums=True))

    def start(self, recipe: Recipe) -> Start:
        problem, types = self._problem, self._problem.schedule.program.types
        spread = functools.cache(Spreader(problem.mesh, recipe.co_shard and problem.co_shard).spread)
        others = tuple(axis for axis in problem.mesh.names if axis not in recipe.tensor)

        def placed(name: str, axes: Axes, dims: Sequence[int]) -> Layout:
            return spread(Layout.replicated(types[name].rank), types[name].shape, axes, dims)

        @functools.cache
        def respread(shape: Shape, kept: Axes, axes: Axes, dims: Sequence[int]) -> Callable[[Layout], Layout]:
            return functools.cache(lambda layout: spread(layout.only_on(kept), shape, axes, dims))

        sources = {name: placed(name, recipe.data, dims) for name, dims in self._batched.items()}
        before, after = {}, {}
        for parameter, dim, port, tokens, result, result_tokens, sums in self._weighted:
            weight = sources.setdefault(parameter, placed(parameter, recipe.tensor, (dim,)))
            kept = others if weight.split_axes else problem.mesh.names
            before[port] = respread(problem.type_at(port).shape, kept, recipe.data, tokens)
            if recipe.sequence and sums:
                after[result] = respread(types[result].shape, problem.mesh.names, recipe.tensor, result_tokens[::-1])
        for port, key_heads in self._attentions:
            if key_heads % problem.mesh.pieces(recipe.tensor) == 0:
                before[port] = respread(problem.type_at(port).shape, others, recipe.tensor, (_HEADS,))
        return Start(sources, before, after, fused=True)


def _batched_inputs(program: Program) -> dict[str, Sequence[int]]:
    """The inputs that are as long as the first to meet a parameter, each with the dims that count its examples."""
    types, graph = program.types, program.graph
    lead = next(
        (types[name] for name in itertools.chain(_meeting_parameters(program), graph.inputs) if types[name].rank), None
    )
    return {
        name: range(max(1, tensor.rank - tensor.is_float))
        for name, tensor in ((name, types[name]) for name in graph.inputs)
        if lead and tensor.shape[:1] == lead.shape[:1] and (not tensor.is_float or tensor.rank >= min(2, lead.rank))
    }


def _meeting_parameters(program: Program) -> Iterator[str]:
    """Inputs, in the order in which something computed from them meets something computed from a parameter."""
    roots, weighted = {name: name for name in program.graph.inputs}, set(program.graph.parameters)
    for node, _, _ in program.steps:
        root = next((roots[name] for name in node.inputs if name in roots), None)
        if not weighted.isdisjoint(node.inputs):
            weighted.update(node.outputs)
            yield from [root] if root else []
        if root:
            roots.update(dict.fromkeys(node.outputs, root))
