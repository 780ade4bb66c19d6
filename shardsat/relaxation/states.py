"""The coarse layouts, called states, and the coarse strategies of an op.

A tensor's dims fall into at most three classes. A state says for each mesh axis whether it is idle, leaves the tensor
partial, or splits one of the classes. Sets of axes are bit masks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Ints
from shardsat.relaxation.kernels import FIRST_CLASS, IDLE, PARTIAL
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.moves import Collective
from shardsat.sharding.tensor import Shape
from shardsat.step.batch import batched_inputs
from shardsat.step.program import Program

MOST_AXES = 3
COLLECTIVES = tuple(Collective)
_MOST_CLASSES = 3


class Splittable(NamedTuple):
    """Which sizes a mesh may split. The relaxation pads nothing, but splits as it is whatever could be padded."""

    devices: int
    pads: bool = False
    vocabularies: frozenset[int] = frozenset()

    def needs_dividing(self, size: int, is_stored: bool) -> bool:
        return not (self.pads and (is_stored or size in self.vocabularies))

    def at_all(self, size: int, is_stored: bool) -> bool:
        return math.gcd(size, self.devices) > 1 or (size > 1 and not self.needs_dividing(size, is_stored))


class Classes(NamedTuple):
    of_dims: tuple[int, ...]
    """-1 for a dim that no mesh can split."""
    has_tokens: bool
    """If so, they are class 0."""

    @property
    def number(self) -> int:
        return max(self.of_dims, default=-1) + 1

    def state_of(self, layout: Layout, axes: Axes) -> int:
        if layout.is_absent:
            return absent_state(self.number, len(axes))
        digits = dict.fromkeys(layout.partial, PARTIAL)
        digits |= {
            axis: FIRST_CLASS + own for own, split in zip(self.of_dims, layout.dims, strict=True) for axis in split
        }
        return sum(digits.get(axis, IDLE) * (FIRST_CLASS + self.number) ** at for at, axis in enumerate(axes))


def classes_of(program: Program, splittable: Splittable, is_queue: Callable[[Shape], bool]) -> dict[str, Classes]:
    """Any classes give a valid bound. It is tight if dims that plans treat alike, and no others, share a class."""
    leaders: dict[tuple[str, int], tuple[str, int]] = {}

    def leader(dim: tuple[str, int]) -> tuple[str, int]:
        while (further := leaders.get(dim, dim)) != dim:
            leaders[dim] = dim = leaders.get(further, further)
        return dim

    for node, _, _ in program.steps:
        rule, first = node.signature.rule, dict[str, tuple[str, int]]()
        for name, term in zip(node.inputs + node.outputs, rule.operands + rule.results, strict=True):
            for dim, factors in enumerate(term):
                for factor in factors:
                    leaders[leader((name, dim))] = leader(first.setdefault(factor, (name, dim)))
    tokens = {leader((name, dim)) for name, dims in batched_inputs(program.graph).items() for dim in dims}
    # A gradient can take its dims from a shape, and so from no other tensor.
    for name in program.types:
        if (of := name.removesuffix(":grad")) != name and of in program.types:
            tokens |= {leader((name, dim)) for dim in range(program.types[of].rank) if leader((of, dim)) in tokens}
    weights, found = program.stored(), {}
    for name, tensor in program.types.items():
        keys = [
            None
            if not splittable.at_all(size, name in weights)
            else dim
            if name in weights and tensor.rank <= _MOST_CLASSES
            else _TOKENS
            if own in tokens and name not in weights
            else own
            for dim, size in enumerate(tensor.shape)
            for own in [leader((name, dim))]
        ]
        # Plans tell an activation's tokens from its features, but seldom one kind of feature from another.
        found[name] = _numbered(
            keys, tensor.shape, _MOST_CLASSES - (name not in weights and not is_queue(tensor.shape))
        )
    return found


_TOKENS = ("", -1)


def _numbered(keys: Sequence[object], shape: Shape, most: int) -> Classes:
    """The tokens come first. If there are too many classes, the smallest share one."""
    sizes = {key: math.prod(size for other, size in zip(keys, shape, strict=True) if other == key) for key in keys}
    order = sorted((key for key in sizes if key is not None), key=lambda key: (key != _TOKENS, -sizes[key]))
    return Classes(tuple(-1 if key is None else min(order.index(key), most - 1) for key in keys), _TOKENS in keys)


def absent_state(classes: int, axes: int) -> int:
    """The last."""
    return int((FIRST_CLASS + classes) ** axes)


@functools.cache
def digits(classes: int, axes: int) -> Ints:
    """By state and axis. The absent state's are -1."""
    base = FIRST_CLASS + classes
    present = np.arange(base**axes)[:, None] // base ** np.arange(axes) % base
    return np.vstack([present, np.full((1, axes), -1)])


def mask_of(flags: np.ndarray) -> Ints:
    masks: Ints = (flags << np.arange(flags.shape[-1])).sum(axis=-1)
    return masks


@functools.cache
def hops(classes: int, axes: int) -> Ints:
    """Rows of source, target, collective, the axes that it runs over, and those that split the source. No permutes."""
    states = digits(classes, axes)[:-1].tolist()
    numbers, split = (
        {tuple(state): number for number, state in enumerate(states)},
        range(FIRST_CLASS, FIRST_CLASS + classes),
    )

    def ends(digit: int) -> Iterator[tuple[Collective, int]]:
        if digit == IDLE:
            yield from ((Collective.SLICE, other) for other in split)
        elif digit == PARTIAL:
            yield Collective.ALL_REDUCE, IDLE
            yield from ((Collective.REDUCE_SCATTER, other) for other in split)
        else:
            yield Collective.ALL_GATHER, IDLE
            yield from ((Collective.ALL_TO_ALL, other) for other in split if other != digit)

    rows = []
    for source, state in enumerate(states):
        before = sum(1 << axis for axis, digit in enumerate(state) if digit >= FIRST_CLASS)
        for group in range(1, 1 << axes):
            if len(moved := {digit for axis, digit in enumerate(state) if group >> axis & 1}) == 1:
                for collective, new in ends(*moved):
                    target = numbers[tuple(new if group >> axis & 1 else digit for axis, digit in enumerate(state))]
                    rows.append((source, target, COLLECTIVES.index(collective), group, before))
    return np.array(rows, dtype=np.int64).reshape(-1, 5)


class OpStates(NamedTuple):
    """An op's ways to use the axes. Those that give its ports the same states are one choice, at their least time."""

    ports: Ints
    """By port and choice, the state."""
    starts: Ints
    """Where each choice's ways start. A choice with which the op does not run has none, and comes last."""
    factors: Ints
    """By factor and way, the axes that split it."""
    sizes: Ints
    """By factor, what those have to divide, or 0."""
    splits: Ints
    """By port and way, the axes that split it."""


def op_states(
    signature: Signature,
    classes: tuple[Classes, ...],
    carried: tuple[bool, ...],
    axes: int,
    splittable: Splittable,
    is_stored: bool,
) -> OpStates:
    """`carried` says which of the rule's linear groups can be partial. An op `is_stored` if it has only weights.

    Of the rule's constraints, this keeps those that do not depend on the order of axes.
    """
    rule = signature.rule
    terms, count = rule.operands + rule.results, len(rule.operands)
    names = [name for name, size in rule.factors if name not in rule.whole and splittable.at_all(size, is_stored)]
    uses = [[IDLE] * len(terms)]
    for name in names:
        dims = [next((dim for dim, factors in enumerate(term) if name in factors), None) for term in terms]
        lacking = [IDLE] * count + [PARTIAL] * len(rule.results)
        uses.append([
            other if dim is None else FIRST_CLASS + own.of_dims[dim]
            for dim, own, other in zip(dims, classes, lacking, strict=True)
        ])  # fmt: skip
    for group in itertools.compress(rule.linear, carried):
        uses.append([PARTIAL if at in group or at >= count else IDLE for at in range(len(terms))])
    numbers = tuple(each.number for each in classes)
    ports, starts, ways, splits = _ways(tuple(map(tuple, uses)), numbers, axes)
    on_factor = {name: mask_of(ways == 1 + at) for at, name in enumerate(names)}
    factors = np.array([on_factor.get(name, 0 * splits[0]) for name, _ in rule.factors], dtype=np.int64)
    # A weight is viewed only without its padding.
    is_padded = is_stored and not (signature.is_view and signature.operands != signature.results)
    sizes = np.array([size * splittable.needs_dividing(size, is_padded) for _, size in rule.factors], dtype=np.int64)
    return OpStates(ports, starts, factors.reshape(len(rule.factors), len(ways)), sizes, splits)


@functools.lru_cache(maxsize=4096)
def _ways(uses: tuple[tuple[int, ...], ...], numbers: tuple[int, ...], axes: int) -> tuple[Ints, Ints, Ints, Ints]:
    ways = np.array(list(itertools.product(range(len(uses)), repeat=axes)), dtype=np.int64).reshape(
        len(uses) ** axes, axes
    )
    by_port = np.array(uses, dtype=np.int64).T[:, ways]
    states = (by_port * (FIRST_CLASS + np.array(numbers))[:, None, None] ** np.arange(axes)).sum(axis=-1)
    order = np.lexsort(states)
    states = states[:, order]
    starts = np.flatnonzero(np.append(True, np.diff(states).any(axis=0)))
    return states[:, starts], starts, ways[order], mask_of(by_port[:, order] >= FIRST_CLASS)
