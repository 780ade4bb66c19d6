"""Each distinct strategy and move of a plan, run alone at the smallest sizes that still divide."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from shardsat.base.errors import InputError
from shardsat.planning.reopen import op_label
from shardsat.rules.ops.definition import Node, Trait
from shardsat.rules.ops.routing import grouped
from shardsat.rules.rule import Term
from shardsat.runtime.evaluate import evaluate_op
from shardsat.runtime.instructions import Compute, Transfer
from shardsat.runtime.kernels.foreign import lacks_kernel
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script
from shardsat.runtime.simulator import Simulator
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape, TensorType
from shardsat.step.resize import resized
from shardsat.tasks.verify.samples import Mismatch, compare_blocks, index_range, sample, scattered

MAX_ELEMENTS = 2**27
"""Over all devices."""


def check_strategies(script: Script, rng: np.random.Generator) -> tuple[int, list[str]]:
    """Returns how many were run, and the ops that could not be, each with the reason."""
    seen, left_out, count = set(), [], 0
    for op in script.instructions:
        if isinstance(op, Compute):
            attrs = tuple(value for key, value in op.node.attrs.items() if key != "seed")
            if (key := (op.node.op, op.node.signature.operands, attrs, op.layouts)) not in seen:
                seen.add(key)
                label = op_label(op.step, script.program.steps[op.step])
                if lacks_kernel(op.node):
                    left_out.append(f"{label}: no kernel is registered for {op.node.attrs['function']!r}")
                elif check_strategy(op.node, op.layouts, script.mesh, rng, label):
                    count += 1
                else:
                    left_out.append(f"{label}: too large even at its smallest")
    return count, left_out


def check_strategy(
    node: Node, layouts: tuple[Layout, ...], mesh: Mesh, rng: np.random.Generator, label: str, shrink: bool = True
) -> bool:
    """Raises Mismatch if the blocks do not make up the op's results. False if the op cannot be made small enough."""
    mesh, node = _used_part(mesh, layouts), shrunk(node, layouts, mesh) if shrink else node
    tensors, count = node.signature.operands + node.signature.results, len(node.inputs)
    held = (each.elements // mesh.pieces(layout.split_axes) for each, layout in zip(tensors, layouts, strict=True))
    if sum(held) * mesh.devices > MAX_ELEMENTS:
        return False
    for positive in (False, True):  # Signs matter to some ops, and others have no value for a negative operand or 0.
        operands = [sample(tensor, rng, index_range([node]), positive) for tensor in tensors[:count]]
        if node.has(Trait.ROUTES):
            operands = _with_even_choices(node, operands)
        expected = evaluate_op(node, operands)
        if all(np.isfinite(result).all() for result in expected):
            break
    if (found := [result.shape for result in expected]) != [each.shape for each in tensors[count:]]:
        raise Mismatch(f"{label}: unsharded, the results have the shapes {found}, which are not the rule's.")
    simulator = Simulator(mesh)
    values = [simulator.hold(scattered(*pair, mesh, rng), 0) for pair in zip(operands, layouts, strict=False)]
    what = f"{label}, run on {', '.join(str(list(each.shape)) for each in tensors[:count]) or 'no operands'}"
    try:
        results = simulator.compute(Compute(0, node, layouts, into=(None,) * len(expected)), values)
    except (ValueError, IndexError) as error:
        raise Mismatch(f"{what}: on the first device, the operands' blocks do not fit together ({error}).") from None
    for result, whole, layout in zip(results, expected, layouts[count:], strict=True):
        compare_blocks(result.blocks, whole, layout, mesh, what)
    return True


def _with_even_choices(node: Node, operands: list[Array]) -> list[Array]:
    """Choices that give no expert more tokens than it has slots, as far as the sizes allow. The others go nowhere."""
    choice, queues = operands[1], node.signature.results[0] if node.op == "dispatch" else node.signature.operands[0]
    outer, rows, inner, columns = grouped(choice.shape, queues.shape)
    turns = np.arange(rows * columns * choice.shape[2]).reshape(1, rows, 1, columns, -1)
    experts, slots = queues.shape[2:4]
    even = np.where(
        turns < experts * slots,
        (turns + choice.reshape(-1)[: outer * inner].reshape(outer, 1, inner, 1, 1)) % experts,
        -1,
    )
    return [operands[0], even.reshape(choice.shape), *(np.asarray(slots) for _ in operands[2:])]


def shrunk(node: Node, layouts: Sequence[Layout], mesh: Mesh) -> Node:
    """The op with each factor cut to the pieces that it is split into, times 2 if they hold more than one element."""
    rule = node.signature.rule
    terms, sizes = rule.operands + rule.results, dict(rule.factors)
    pieces = dict.fromkeys(sizes, 1)
    for term, layout in zip(terms, layouts, strict=True):
        for dim, axes in zip(term, layout.dims, strict=True):
            left = mesh.pieces(axes)
            for factor in dim:
                taken = math.gcd(left, sizes[factor])
                pieces[factor], left = math.lcm(pieces[factor], taken), left // taken
    small = {factor: min(size, 2 * pieces[factor]) for factor, size in sizes.items()}
    # Attributes tie some whole factors to each other, as a slice's ends do. Those then keep their sizes.
    for chosen in (small, small | {factor: sizes[factor] for factor in rule.whole}):
        shapes = [_shape(term, chosen) for term in terms]
        with contextlib.suppress(InputError):
            for layout, shape in zip(layouts, shapes, strict=True):
                layout.check(shape, mesh)
            return resized(node, shapes)
    return node


def _shape(term: Term, sizes: dict[str, int]) -> Shape:
    return tuple(math.prod(sizes[factor] for factor in dim) for dim in term)


def check_moves(script: Script, rng: np.random.Generator) -> int:
    moves = {(each.tensor, tuple(each.hops)): each for each in script.instructions if isinstance(each, Transfer)}
    distinct = [move for move in moves.values() if move.hops]
    for move in distinct:
        check_move(move, script.mesh, rng)
    return len(distinct)


def check_move(move: Transfer, mesh: Mesh, rng: np.random.Generator) -> None:
    """Raises Mismatch unless the blocks arrive, and each hop sends the bytes that it is priced at."""
    stops = [move.hops[0].before, *(hop.after for hop in move.hops)]
    mesh = _used_part(mesh, stops)
    least = [math.lcm(*(mesh.pieces(stop.dims[dim]) for stop in stops)) for dim in range(move.tensor.rank)]
    small = TensorType(tuple(least), move.tensor.dtype)
    whole = sample(small, rng, 2**30, positive=False)
    simulator, what = Simulator(mesh), f"moving {move.name!r} from {stops[0]} to {stops[-1]}"
    value = simulator.hold(scattered(whole, stops[0], mesh, rng), 0)
    compare_blocks(simulator.transfer(replace(move, into=None, adds=False), value).blocks, whole, stops[-1], mesh, what)
    for _, hop, sent in simulator.sent:
        if (measured := math.ceil(sent * move.tensor.elements / small.elements)) != hop.traffic.bytes_sent:
            raise Mismatch(f"{what}: its {hop.collective} sends {measured} bytes, not {hop.traffic.bytes_sent}.")


def _used_part(mesh: Mesh, layouts: Iterable[Layout]) -> Mesh:
    """Along an axis that no layout uses, all devices would do the same."""
    used = {axis for layout in layouts for axis in (*layout.split_axes, *layout.partial)}
    return Mesh({axis: size if axis in used else 1 for axis, size in mesh.to_json().items()})
