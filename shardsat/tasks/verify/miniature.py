"""Each distinct strategy and move of a plan, run alone at the smallest sizes that still divide.

On a large mesh, each axis is first cut down to a few devices.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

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
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.sharding.moves import Collective, on_a_ring
from shardsat.sharding.tensor import Shape, TensorType
from shardsat.step.resize import resized
from shardsat.tasks.verify.samples import Mismatch, compare_blocks, index_range, sample, scattered

MAX_ELEMENTS = 2**27
"""Over all devices."""
_FEW_DEVICES = 64
_MOST_DEVICES = 1024


@dataclass
class Tally:
    run: int = 0
    on_fewer_devices: int = 0
    left_out: list[str] = field(default_factory=list)
    """Each with the reason."""

    def add(self, label: str, devices: int | None, planned: int) -> None:
        if devices is None:
            self.left_out.append(f"{label}: too large even at its smallest")
        else:
            self.run, self.on_fewer_devices = self.run + 1, self.on_fewer_devices + (devices < planned)


def check_strategies(script: Script, rng: np.random.Generator) -> Tally:
    seen, tally = set(), Tally()
    for op in script.instructions:
        if isinstance(op, Compute):
            attrs = tuple(value for key, value in op.node.attrs.items() if key != "seed")
            if (key := (op.node.op, op.node.signature.operands, attrs, op.layouts)) not in seen:
                seen.add(key)
                label = op_label(op.step, script.program.steps[op.step])
                if lacks_kernel(op.node):
                    tally.left_out.append(f"{label}: no kernel is registered for {op.node.attrs['function']!r}")
                else:
                    devices = check_strategy(op.node, op.layouts, script.mesh, rng, label)
                    tally.add(label, devices, _used_part(script.mesh, op.layouts).devices)
    return tally


def check_strategy(
    node: Node, layouts: tuple[Layout, ...], mesh: Mesh, rng: np.random.Generator, label: str, shrink: bool = True
) -> int | None:
    """Raises Mismatch if the blocks do not make up the op's results. Returns the devices that it ran on, if it did."""
    mesh = _used_part(mesh, layouts)
    if shrink and (small := _shrunk(node, layouts, mesh, _cut_down(mesh))):
        node, mesh = small, _cut_down(mesh)
    tensors, count = node.signature.operands + node.signature.results, len(node.inputs)
    held = (each.elements // mesh.pieces(layout.split_axes) for each, layout in zip(tensors, layouts, strict=True))
    if sum(held) * mesh.devices > MAX_ELEMENTS or (shrink and mesh.devices > _MOST_DEVICES):
        return None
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
    return mesh.devices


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


def _shrunk(node: Node, layouts: Sequence[Layout], mesh: Mesh, small_mesh: Mesh) -> Node | None:
    """The op with each factor cut to the pieces that it is split into, times 2 if they hold more than one element."""
    rule = node.signature.rule
    terms, sizes = rule.operands + rule.results, dict(rule.factors)
    on_factor: dict[str, list[str]] = {factor: [] for factor in sizes}
    for term, layout in zip(terms, layouts, strict=True):
        for dim, axes in zip(term, layout.dims, strict=True):
            for axis in axes:  # A factor is split only once those before it are split all the way.
                taking = (each for each in dim if axis in on_factor[each] or mesh.pieces(on_factor[each]) < sizes[each])
                if axis not in (own := on_factor[next(taking, dim[-1])] if dim else []):
                    own.append(axis)
    small = {
        factor: small_mesh.pieces(axes) * min(2, sizes[factor] // mesh.pieces(axes))
        for factor, axes in on_factor.items()
    }
    # Attributes tie some whole factors to each other, as a slice's ends do. Those then keep their sizes.
    for chosen in (small, small | {factor: sizes[factor] for factor in rule.whole}):
        shapes = [_shape(term, chosen) for term in terms]
        with contextlib.suppress(InputError):
            for layout, shape in zip(layouts, shapes, strict=True):
                layout.check(shape, small_mesh)
            return resized(node, shapes)
    return None


def _shape(term: Term, sizes: dict[str, int]) -> Shape:
    return tuple(math.prod(sizes[factor] for factor in dim) for dim in term)


def check_moves(script: Script, rng: np.random.Generator) -> Tally:
    moves = {(each.tensor, tuple(each.hops)): each for each in script.instructions if isinstance(each, Transfer)}
    tally = Tally()
    for move in (move for move in moves.values() if move.hops):
        planned = _used_part(script.mesh, _stops(move)).devices
        tally.add(f"moving {move.name!r}", check_move(move, script.mesh, rng), planned)
    return tally


def _stops(move: Transfer) -> list[Layout]:
    return [move.hops[0].before, *(hop.after for hop in move.hops)]


def check_move(move: Transfer, planned: Mesh, rng: np.random.Generator) -> int | None:
    """Raises Mismatch unless the blocks arrive, and each hop sends the bytes that it is priced at."""
    stops = _stops(move)
    mesh = _cut_down(planned := _used_part(planned, stops))
    permutes = (hop for hop in move.hops if hop.collective is Collective.PERMUTE)
    if any(list(map(mesh.pieces, hop.before.dims)) != list(map(mesh.pieces, hop.after.dims)) for hop in permutes):
        mesh = planned  # It swaps groups of axes that are no longer of one size.
    if mesh.devices > _MOST_DEVICES:
        return None
    least = [math.lcm(*(mesh.pieces(stop.dims[dim]) for stop in stops)) for dim in range(move.tensor.rank)]
    small = TensorType(tuple(least), move.tensor.dtype)
    whole = sample(small, rng, 2**30, positive=False)
    simulator, what = Simulator(mesh), f"moving {move.name!r} from {stops[0]} to {stops[-1]}"
    value = simulator.hold(scattered(whole, stops[0], mesh, rng), 0)
    compare_blocks(simulator.transfer(replace(move, into=None, adds=False), value).blocks, whole, stops[-1], mesh, what)
    for _, hop, sent in simulator.sent:
        local = move.tensor.nbytes // mesh.pieces(hop.before.split_axes)
        priced = hop.traffic if mesh == planned else on_a_ring(hop.collective, mesh.pieces(hop.axes), local)
        if (measured := math.ceil(sent * move.tensor.elements / small.elements)) != priced.bytes_sent:
            raise Mismatch(f"{what}: its {hop.collective} sends {measured} bytes, not {priced.bytes_sent}.")
    return mesh.devices


def _cut_down(mesh: Mesh) -> Mesh:
    """Each size becomes one of its divisors, so that whatever divided still does."""
    if mesh.devices <= _FEW_DEVICES:
        return mesh
    most = 4 if len(mesh.splitting_axes) <= 2 else 3
    sizes = {axis: divisors(size)[1:] or [1] for axis, size in mesh.to_json().items()}
    return Mesh({axis: max(each for each in own if each <= max(most, own[0])) for axis, own in sizes.items()})


def _used_part(mesh: Mesh, layouts: Iterable[Layout]) -> Mesh:
    """Along an axis that no layout uses, all devices would do the same."""
    used = {axis for layout in layouts for axis in (*layout.split_axes, *layout.partial)}
    return Mesh({axis: size if axis in used else 1 for axis, size in mesh.to_json().items()})
