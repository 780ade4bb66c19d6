"""What a relaxation's solutions suggest for the real problem: which layouts to look at, and what to call the axes."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from shardsat.relaxation.blocks import Solved
from shardsat.relaxation.kernels import FIRST_CLASS, IDLE, PARTIAL
from shardsat.relaxation.networks import Networks
from shardsat.relaxation.scaling import FIRST_QUEUE, Scale
from shardsat.relaxation.skeleton import Form, Op
from shardsat.relaxation.states import Classes, digits
from shardsat.rules.ops.definition import Trait
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape

# Padding makes no dim this many times as long.
_MOST_GROWTH = 2
# Of what passes from block to block.
_SMALL = 1 / 16
# The first solution is that of most layers, so the order of the axes must suit it above all.
_WEIGHT_OF_THE_FIRST = 100
_WHOLE, _PARTS, _INSIDE_EXPERTS = "whole sequences", "parts of sequences", "inside experts"


class RestrictedDomain:
    def __init__(self, networks: Networks, scale: Scale, solutions: list[list[Solved]]) -> None:
        self._networks = networks
        self._first = solutions[0]
        self._shape = shape = functools.cache(scale.shape)
        borders = (
            kind.vertices[vertex].form
            for kind in networks.skeleton.kinds
            for side in kind.borders
            for vertex, _ in side
        )
        passed = max((math.prod(shape(each.tensor.shape)) for each in borders if each), default=0)
        self._least_large = passed * _SMALL
        self._least_restricted = self._least_large / scale.batch
        """A table of positions has no batch, and its states say nothing of where a real plan puts the axes."""
        self._states = self._states_in(solutions)

    def _states_in(self, solutions: list[list[Solved]]) -> dict[tuple[Shape, bool], dict[Classes, set[int]]]:
        """By a tensor's shape, and by whether it is a weight."""
        found: dict[tuple[Shape, bool], dict[Classes, set[int]]] = defaultdict(lambda: defaultdict(set))
        for solved in solutions:
            for kind, own in enumerate(solved):
                for _, forms, states in self._choices(kind, own):
                    for form, state in zip(forms, states, strict=True):
                        found[self._shape(form.tensor.shape), form.is_weight][form.classes].add(state)
        return found

    def _choices(self, kind: int, solved: Solved) -> Iterator[tuple[Op | None, tuple[Form, ...], list[int]]]:
        network, vertices = self._networks.by_kind[kind], self._networks.skeleton.kinds[kind].vertices
        for vertex, ports, choice in zip(network.vertices, network.ports, solved.solution.tolist(), strict=True):
            op, form, _ = vertices[vertex]
            yield op, op.forms if op else (form,) if form else (), ports[:, choice].tolist()

    def kept(
        self, shape: Shape, is_weight: bool, layouts: list[Layout], mesh: Mesh, strictly: bool
    ) -> list[Layout] | None:
        """Those whose states some tensor of this shape had, and the whole one. None if there was no such tensor.

        A state stands for many layouts that tie, and a search would mix them up. `strictly` keeps one or two of them.
        """
        shapes = [shape] if (shape, is_weight) in self._states else self._unpadded(shape, is_weight)
        known = [pair for each in shapes for pair in self._states[each, is_weight].items()]
        if not known or (not is_weight and math.prod(shape) < self._least_restricted):
            return None
        found = {Layout.replicated(len(shape))}
        for classes, states in known:
            own = [classes.state_of(each, mesh.splitting_axes) for each in layouts]
            states = self._with_stand_ins(classes, states, set(own))
            if classes.has_tokens and math.prod(shape) < self._least_large:
                states |= self._with_whole_features(classes, states)
            is_in_order = self._order_test(shape, classes, states, mesh) if strictly else bool
            found.update(
                each for each, state in zip(layouts, own, strict=True) if state in states and is_in_order(each)
            )
        return [each for each in layouts if each in found]

    def _with_stand_ins(self, classes: Classes, states: set[int], possible: set[int]) -> set[int]:
        """The relaxation lets any dim of a weight divide. Where none does, the same axes may split others."""
        kinds = list(map(bytes, np.minimum(FIRST_CLASS, digits(classes.number, self._networks.axes))))
        lacking = {kinds[each] for each in states - possible}
        return states | {each for each in possible if kinds[each] in lacking}

    def _with_whole_features(self, classes: Classes, states: set[int]) -> set[int]:
        """The relaxation takes one kind of feature for another. A real plan may have to gather or sum them instead."""
        rows = digits(classes.number, self._networks.axes)[sorted(states)]
        places = (FIRST_CLASS + classes.number) ** np.arange(self._networks.axes)
        rows = rows[(rows >= 0).all(axis=1)]
        return {int(np.where(row > FIRST_CLASS, instead, row) @ places) for row in rows for instead in (IDLE, PARTIAL)}

    def _order_test(self, shape: Shape, classes: Classes, states: set[int], mesh: Mesh) -> Callable[[Layout], bool]:
        """An axis that splits tokens always takes the same dim, the first that has room for it."""
        names = mesh.splitting_axes
        for_tokens, for_others = ([names[axis] for axis in order] for order in self._orders)
        homes: dict[int, Axes] = {dim: () for dim, own in enumerate(classes.of_dims) if own == 0 and classes.has_tokens}
        for axis in for_tokens:
            if (
                dim := next((dim for dim in homes if shape[dim] % mesh.pieces((*homes[dim], axis)) == 0), None)
            ) is not None:
                homes[dim] += (axis,)
        own_orders = [
            [names[axis] for axis in self._best_order(self._nestings(classes, own, states), self._orders[1])]
            for own in range(classes.number)
        ]

        def is_in_order(layout: Layout) -> bool:
            return all(
                any(axes == tuple(axis for axis in order if axis in axes) for order in orders)
                for dim, axes in enumerate(layout.dims)
                if axes
                for orders in [
                    [homes[dim]] if dim in homes else [for_others, for_tokens, own_orders[classes.of_dims[dim]]]
                ]
            )

        return is_in_order

    def _nestings(self, classes: Classes, own: int, states: set[int]) -> Counter[tuple[int, int]]:
        """How often one axis stays on a class while another comes and goes. That is cheap only for a major one."""
        on_class = digits(classes.number, self._networks.axes)[sorted(states)] == FIRST_CLASS + own
        sets = {frozenset(np.flatnonzero(row).tolist()) for row in on_class}
        return Counter(
            pair for few in sets for many in sets if few < many for pair in itertools.product(few, many - few)
        )

    @staticmethod
    def _best_order(wishes: Mapping[tuple[int, int], float], usual: Sequence[int]) -> Sequence[int]:
        orders = itertools.permutations(usual)
        return max(orders, key=lambda order: sum(wishes.get(pair, 0) for pair in itertools.combinations(order, 2)))

    @functools.cached_property
    def _orders(self) -> tuple[Sequence[int], Sequence[int]]:
        """Of the axes, major first: on tokens, where those that leave sequences whole come first, and on other dims."""
        wishes = (defaultdict[tuple[int, int], float](float), defaultdict[tuple[int, int], float](float))
        for found, weight in ((self._states_in([self._first]), _WEIGHT_OF_THE_FIRST), (self._states, 1)):
            for (shape, _), by_classes in found.items():
                for classes, states in by_classes.items():
                    for own in range(classes.number):
                        for pair, count in self._nestings(classes, own, states).items():
                            wishes[not (own == 0 and classes.has_tokens)][pair] += weight * count * math.prod(shape)
        for_tokens, for_others = (self._best_order(each, range(self._networks.axes)) for each in wishes)
        return sorted(for_tokens, key=lambda axis: self._votes[axis][_PARTS] > self._votes[axis][_WHOLE]), for_others

    def _unpadded(self, shape: Shape, is_weight: bool) -> list[Shape]:
        return [
            other
            for other, is_other_weight in self._states
            if (len(other), is_other_weight) == (len(shape), is_weight)
            and all(size <= padded < _MOST_GROWTH * size for size, padded in zip(other, shape, strict=True))
        ]

    @functools.cached_property
    def _votes(self) -> list[Counter[str]]:
        """For each axis, the FLOPs of the first solution by what it splits in them."""
        axes, counts = self._networks.axes, Counter(self._networks.skeleton.blocks)
        votes: list[Counter[str]] = [Counter() for _ in range(axes)]
        for kind, solved in enumerate(self._first):
            for op, forms, states in self._choices(kind, solved):
                if op and not op.is_optional:
                    by_port = [
                        digits(form.classes.number, axes)[state] for form, state in zip(forms, states, strict=True)
                    ]
                    for own, ports in zip(votes, np.transpose(by_port).tolist(), strict=True):
                        own[_role(op, ports)] += op.signature.flops * counts[kind]
        return votes

    def axis_names(self) -> list[str]:
        """For each splitting axis, what it mostly does: dp, tp, cp or ep. Equal ones are numbered."""
        roles = [_name(each) for each in self._votes]
        return [f"{role}{roles[:at].count(role)}" if roles.count(role) > 1 else role for at, role in enumerate(roles)]


def _role(op: Op, ports: list[int]) -> str:
    """`ports` has one axis's digit for each of the op's ports."""
    on_tokens = [digit == FIRST_CLASS and form.classes.has_tokens for form, digit in zip(op.forms, ports, strict=True)]
    if op.signature.scores:
        return _WHOLE if all(on_tokens[:3]) else _PARTS
    if not (op.traits & Trait.PRODUCT and any(form.is_weight for form in op.forms)):
        return ""
    if all(digit >= FIRST_CLASS for digit in ports):
        return "experts"
    if any(form.growth >= FIRST_QUEUE for form in op.forms):
        return _INSIDE_EXPERTS
    return "tokens" if any(on_tokens) else "weights"


def _name(votes: Counter[str]) -> str:
    """Unless the axis deals out the experts, it is named for what it does outside them, as a recipe's are."""
    if votes["experts"] > votes[_INSIDE_EXPERTS] + votes["tokens"] + votes["weights"]:
        return "ep"
    if votes["weights"] > votes["tokens"]:
        return "tp"
    return "cp" if votes[_PARTS] > votes[_WHOLE] else "dp"
