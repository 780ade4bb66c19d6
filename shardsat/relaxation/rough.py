"""A skeleton with far fewer vertices, whose bound is a little lower and several times as quick.

It has neither the ops that need not run nor the activations' memory, which `Spare` bounds. Small tensors move for free
and take no room. A cheap op takes the time of an even split, and allows any layout. If it only passes its layout on,
the moves before and after it become one. A weight's dims are all alike, and a saved copy of one counts only once.
"""

import functools
from collections import defaultdict

import numpy as np

from shardsat.relaxation.resources import BACKWARD_MOVES, MEMORY, RESIDENT, WEIGHT_MOVES
from shardsat.relaxation.skeleton import Edge, End, Form, Kind, Op, Skeleton, Vertex
from shardsat.relaxation.states import Splittable, op_states
from shardsat.rules.ops.definition import Trait

# Of what passes from block to block, and of a block's weights.
_SMALL_ACTIVATION, _SMALL_WEIGHT = 1 / 20, 1 / 400
_COSTLY = Trait.PRODUCT | Trait.ATTENTION | Trait.ROUTES | Trait.EXPERTS


def roughened(skeleton: Skeleton) -> Skeleton:
    sides = (
        side
        for kind in skeleton.kinds
        for side in [[kind.vertices[at].form for at, _ in each] for each in kind.borders]
    )
    passed = min((max(form.tensor.elements for form in side if form) for side in sides if side), default=0)
    kinds = [
        _Roughener(_with_fewer_classes(each), passed * _SMALL_ACTIVATION, skeleton.splittable).kind()
        for each in skeleton.kinds
    ]
    return skeleton._replace(kinds=kinds)


def _with_fewer_classes(kind: Kind) -> Kind:
    @functools.cache
    def coarse(form: Form) -> Form:
        of_dims = tuple(min(each, 0) for each in form.classes.of_dims)
        return form._replace(classes=form.classes._replace(of_dims=of_dims)) if form.is_weight else form

    return kind._replace(
        vertices=tuple(
            Vertex(op and op._replace(forms=tuple(map(coarse, op.forms))), form and coarse(form), resource)
            for op, form, resource in kind.vertices
        ),
        edges=tuple(each._replace(form=coarse(each.form)) for each in kind.edges),
        held=tuple((end, coarse(form), size, resource) for end, form, size, resource in kind.held),
    )


class _Roughener:
    def __init__(self, kind: Kind, least_activation: float, splittable: Splittable) -> None:
        weights = {form.tensor for _, form, _, _ in kind.held if form.is_weight}
        self._least = (least_activation, _SMALL_WEIGHT * sum(each.elements for each in weights))
        self._splittable, self._launches = splittable, kind.launches
        self._vertices: dict[int, Vertex] = {}
        self._even: list[tuple[Op, int]] = []
        for at, vertex in enumerate(kind.vertices):
            self._add(at, vertex)
        self._held = [
            (self._end(end), form, amount, RESIDENT if resource in MEMORY else resource)
            for end, form, amount, resource in kind.held
            if form.is_weight and self._is_large(form) and end.vertex in self._vertices
        ]
        self._borders = [tuple(each for each in side if each[0] in self._vertices) for side in kind.borders]
        self._edges = [
            Edge(self._end(source), self._end(target), form, RESIDENT if item_bytes else resource, item_bytes)
            for source, target, form, resource, item_bytes in kind.edges
            if self._is_large(form) and (form.is_weight or not item_bytes)
            if source.vertex in self._vertices and target.vertex in self._vertices
        ]

    def _is_large(self, form: Form) -> bool:
        return form.tensor.elements >= self._least[form.is_weight]

    def _end(self, end: End) -> End:
        return end if self._vertices[end.vertex].op else End(end.vertex)

    def _add(self, at: int, vertex: Vertex) -> None:
        op, form, resource = vertex
        if op and op.is_optional and not _views_a_weight(op):
            return
        large = [place for place, each in enumerate(op.forms if op else [form]) if each and self._is_large(each)]
        if op is None or (large and (_is_costly(op) or not self._passes_on(op, large))):
            self._vertices |= {at: vertex} if large else {}
            return
        self._free(at, op, large[0] if large else 0, resource)
        if not large:
            del self._vertices[at]

    def _free(self, at: int, op: Op, port: int, resource: int | None) -> None:
        self._vertices[at] = Vertex(None, op.forms[port])
        if resource is not None and not op.signature.is_view:
            self._even.append((op, resource))

    def _passes_on(self, op: Op, ports: list[int]) -> bool:
        """Whether these ports always have one state. Each axis acts alone, so one axis tells."""
        classes, is_stored = tuple(form.classes for form in op.forms), all(form.is_weight for form in op.forms)
        states = op_states(op.signature, classes, op.carried, 1, self._splittable, is_stored).ports[ports]
        return len({classes[port].number for port in ports}) == 1 and bool(np.all(states == states[0]))

    def kind(self) -> Kind:
        self._bypass()
        number = {old: new for new, old in enumerate(self._vertices)}

        def moved(end: End) -> End:
            return End(number[end.vertex], end.port)

        return Kind(
            tuple(self._vertices.values()),
            tuple(edge._replace(source=moved(edge.source), target=moved(edge.target)) for edge in self._edges),
            tuple((moved(end), *rest) for end, *rest in self._held),  # type: ignore[misc]
            tuple(tuple((number[vertex], leaves) for vertex, leaves in side) for side in self._borders),
            tuple(self._even),
            self._launches,
        )

    def _bypass(self) -> None:
        """Each vertex that goes may leave its neighbours with less to tie together, so that they can go too."""
        needed = {end.vertex for end, *_ in self._held} | {vertex for side in self._borders for vertex, _ in side}
        needed |= {end.vertex for edge in self._edges if edge.item_bytes for end in (edge.source, edge.target)}
        entering, leaving = defaultdict[int, list[Edge]](list), defaultdict[int, list[Edge]](list)

        def link(edge: Edge) -> None:
            entering[edge.target.vertex].append(edge)
            leaving[edge.source.vertex].append(edge)

        for edge in self._edges:
            link(edge)
        waiting = list(self._vertices)
        while waiting:
            if (at := waiting.pop()) not in self._vertices or at in needed:
                continue
            if (instead := self._simpler(at, entering[at], leaving[at])) is None:
                continue
            for edge in entering[at] + leaving[at]:
                entering[edge.target.vertex].remove(edge)
                leaving[edge.source.vertex].remove(edge)
                waiting += (edge.source.vertex, edge.target.vertex)
            for edge in instead:
                link(edge)
        self._edges = [edge for at in self._vertices for edge in leaving[at]]

    def _simpler(self, at: int, before: list[Edge], after: list[Edge]) -> list[Edge] | None:
        """If the vertex can go, or become a free port, or have fewer edges, those that replace its own."""
        op, _, resource = self._vertices[at]
        if op:
            ports = sorted({edge.target.port for edge in before} | {edge.source.port for edge in after})
            if len(ports) > 1 and (_is_costly(op) or not self._passes_on(op, ports)):
                return None
            self._free(at, op, ports[0] if ports else 0, resource)
            edges = [
                each._replace(source=self._end(each.source), target=self._end(each.target)) for each in before + after
            ]
            return edges if len(ports) > 1 else self._gone(at, [])
        if not before or not after:  # What comes from nowhere can be whole, and any reader cuts its part from that.
            return self._gone(at, [])
        if len(before) == len(after) == 1 and (direct := _joined(before[0], after[0])):
            return self._gone(at, [direct])
        by_size = sorted(before + after, key=lambda each: each.form.tensor.nbytes)
        distinct = {(each.source, each.target): each for each in by_size}
        return list(distinct.values()) if len(distinct) < len(by_size) else None

    def _gone(self, at: int, instead: list[Edge]) -> list[Edge]:
        del self._vertices[at]
        return instead


def _is_costly(op: Op) -> bool:
    """Weights are seldom split evenly, so what is done to them alone can take far longer than if they were."""
    return bool(op.traits & _COSTLY) or (all(form.is_weight for form in op.forms) and not op.signature.is_view)


def _views_a_weight(op: Op) -> bool:
    """It takes no time, so `Spare` has no part in it. Without it, the backward pass would not have to fetch that."""
    return op.signature.is_view and not op.chooses and op.forms[0].is_weight


def _joined(first: Edge, second: Edge) -> Edge | None:
    """A move of the smaller tensor, which is no dearer than the two. None if they do not count alike."""
    one, other = first.form, second.form
    # No evaluation prices a move in the second half of the backward pass above one in the first.
    is_in_step = first.resource == second.resource or (first.resource, second.resource) == (
        BACKWARD_MOVES,
        WEIGHT_MOVES,
    )
    is_alike = is_in_step and (one.is_weight, one.growth, one.packing) == (other.is_weight, other.growth, other.packing)
    if not is_alike or first.source.vertex == second.target.vertex:
        return None
    smaller = min(one, other, key=lambda each: each.tensor.nbytes)._replace(exposed=min(one.exposed, other.exposed))
    return Edge(first.source, second.target, smaller, second.resource)
