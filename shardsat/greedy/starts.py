"""What a user would annotate before the merge runs, for each standard way to shard a model."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardsat.greedy.roles import Roles
from shardsat.greedy.walk import Start
from shardsat.rules.ops.definition import Trait
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape
from shardsat.space.problem import Problem
from shardsat.step.batch import batched_inputs
from shardsat.step.weights import EXPERTS_DIM, HEADS_DIM, Product, WeightRoles

_SEQUENCE = 1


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


class Starts:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        program = problem.schedule.program
        self.weights = WeightRoles(program)
        self._batched = batched_inputs(program.graph)
        chosen = problem.schedule.wiring.where(
            lambda node: node.has(Trait.ATTENTION | Trait.SENDS) or node.op in ("dispatch", "collect")
        )
        self._forward = [
            (step.node, slot.operands) for step, slot in problem.schedule.steps_at(chosen) if step.phase == "forward"
        ]

    def start(self, roles: Roles) -> Start:
        problem, types = self._problem, self._problem.schedule.program.types
        spread = functools.cache(Spreader(problem.mesh, roles.co_shard and problem.co_shard).spread)
        names = problem.mesh.names

        def without(axes: Axes, among: Axes = names) -> Axes:
            return tuple(axis for axis in among if axis not in axes)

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
            name: placed(name, roles.experts, (dim,)) for name, dim in self.weights.experts.items() if dim >= 0
        }
        usual = without(roles.experts, roles.tensor)
        in_experts = usual if roles.expert_tensor is None else roles.expert_tensor
        for parameter, dim, (step, place), tokens, result, result_tokens, sums in self._split_by(roles):
            port, axes = problem.schedule.operand_port(step, place), roles.tensor
            axes = in_experts if parameter in by_experts else axes
            whole = by_experts.get(parameter, Layout.replicated(types[parameter].rank))
            weight = sources.setdefault(parameter, spread(whole, types[parameter].shape, axes, (dim,)))
            kept = without(axes) if weight.split_axes else names
            before[port] = respread(problem.type_at(port).shape, kept, without(axes, roles.data), tokens)
            if roles.sequence and sums:
                scattered = tuple(axis for axis in axes if axis in roles.tensor)
                after[result] = respread(types[result].shape, names, scattered, result_tokens[::-1])
            elif parameter in self.weights.tables:  # Left partial, it would be reduced once for each of its readers.
                after[result] = lambda layout: layout.reduced(roles.tensor)
        by_heads, others, staying = roles.tensor + roles.context, without(roles.tensor), without(roles.experts)
        for node, ports in self._forward:
            result, shape = node.outputs[0], node.signature.results[0].shape
            if node.has(Trait.ATTENTION):
                key_heads = node.signature.operands[1].shape[HEADS_DIM]
                if roles.context and not roles.gathers_keys and key_heads % problem.mesh.pieces(by_heads) == 0:
                    for port in ports[:3]:  # Ulysses: all-to-alls on both sides.
                        before[port] = respread(problem.type_at(port).shape, roles.data, by_heads, (HEADS_DIM,))
                    after[result] = respread(shape, roles.data + roles.tensor, roles.context, (_SEQUENCE,))
                elif key_heads % problem.mesh.pieces(roles.tensor) == 0:
                    before[ports[0]] = respread(problem.type_at(ports[0]).shape, others, roles.tensor, (HEADS_DIM,))
            elif node.has(Trait.SENDS) and node.inputs[0] in self.weights.of_batch:
                # Each of the tensor axes' devices sends a part, and the others gather it.
                before[ports[0]] = respread(shape, names, roles.tensor, range(len(shape))[-1:])
                for received in (result, f"{node.inputs[0]}:grad"):
                    after[received] = (
                        _whole_at_the_end(roles.tensor) if roles.sequence else respread(shape, others, (), ())
                    )
            elif node.op == "dispatch" and roles.experts:
                for name in node.outputs:
                    after[name] = respread(types[name].shape, staying, roles.experts, (EXPERTS_DIM,))
            elif node.op == "collect" and (roles.experts or in_experts != usual):
                before[ports[0]] = _by_groups(spread, problem.type_at(ports[0]).shape, roles)
        return Start(by_experts | sources, before, after, fused=True)

    def _split_by(self, roles: Roles) -> list[Product]:
        whole = self.weights.vocabularies if roles.whole_vocabulary else ()
        return [each for each in self.weights.products if each.parameter not in whole]

    def unsplit_weights(self, roles: Roles) -> list[str]:
        """Those that tensor parallelism should split, and whose size does not allow it."""
        types, pieces = self._problem.schedule.program.types, self._problem.mesh.pieces(roles.tensor)
        return list(
            dict.fromkeys(
                each.parameter for each in self._split_by(roles) if types[each.parameter].shape[each.dim] % pieces
            )
        )


def _whole_at_the_end(axes: Axes) -> Callable[[Layout], Layout]:
    def gathered(layout: Layout) -> Layout:
        last = len(layout.dims) - 1
        return (
            layout.with_dim(last, tuple(axis for axis in layout.dims[last] if axis not in axes)) if last > 0 else layout
        )

    return gathered


def _by_groups(spread: Callable[..., Layout], shape: Shape, roles: Roles) -> Callable[[Layout], Layout]:
    """Queues, as the devices that have their tokens hold them."""
    layout = spread(Layout.replicated(len(shape)), shape, roles.data, (0, 1))
    layout = spread(layout, shape, roles.context + (roles.tensor if roles.sequence else ()), (_SEQUENCE,))
    return lambda _: layout
