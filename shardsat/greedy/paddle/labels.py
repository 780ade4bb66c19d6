"""An op as Paddle sees it: one label for each dim, where a rule has factors."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardsat.rules.ops.definition import Node, Signature, dim_index, dim_indices
from shardsat.rules.ops.einsum import equation_of
from shardsat.rules.rule import Labels as Labels
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.tensor import Shape

Splits = dict[str, Axes]
"""The mesh axes on each label, major first. A label that is left out has none."""


DIAGONAL = "="


class Notation(NamedTuple):
    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    sizes: Mapping[str, int]
    whole: frozenset[str] = frozenset()
    """Labels that compete for mesh axes in the merge, and give them up afterwards."""

    def renamed(self, old: Collection[str | None], new: str | None = None) -> "Notation":
        operands, results = (
            tuple(tuple(new if label in old else label for label in term) for term in side)
            for side in (self.operands, self.results)
        )
        return self._replace(operands=operands, results=results)


class Seen(NamedTuple):
    """One of the tensors whose layouts a merge starts from."""

    term: Labels
    shape: Shape
    layout: Layout

    @property
    def splits(self) -> Splits:
        return {label: axes for label, axes in zip(self.term, self.layout.dims, strict=True) if label}


def layout_of(term: Labels, splits: Splits) -> Layout:
    return Layout(tuple(splits.get(label, ()) if label else () for label in term))


def computed_layout(term: Labels, splits: Splits, reduction: str = "sum") -> Layout:
    """A computed tensor is partial on the axes of every label that it lacks."""
    partial = tuple(axis for label, axes in splits.items() if label not in term for axis in axes)
    return Layout.of(layout_of(term, splits).dims, partial, reduction)


@functools.lru_cache(maxsize=4096)
def notation_of(signature: Signature, whole_dims_compete: bool = False) -> Notation:
    rule = signature.rule
    return Notation(*rule.labels(whole_dims_compete), dict(rule.factors), rule.whole)


def by_rule(node: Node) -> Notation:
    return notation_of(node.signature)


def with_competing_whole_dims(node: Node) -> Notation:
    return notation_of(node.signature, whole_dims_compete=True)


def by_equation(node: Node) -> Notation:
    """Unlike a rule, an equation names dims of size 1 too. All labels that a term repeats count as one."""
    equation, sizes = equation_of(node), dict[str, int]()
    for term, operand in zip(equation.operands, node.signature.operands, strict=True):
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in zip(term, operand.shape, strict=True)}
    diagonal = {label for term in (*equation.operands, equation.result) for label in term if term.count(label) > 1}
    notation = Notation(tuple(map(tuple, equation.operands)), (tuple(equation.result),), sizes, frozenset(DIAGONAL))
    return notation.renamed(diagonal, DIAGONAL)


def by_repeats(node: Node) -> Notation:
    """Every dim of a tile that is not repeated, whatever its size."""
    before, after = node.signature.operands[0].shape, node.signature.results[0].shape
    padded = (1,) * (len(after) - len(before)) + before
    result = tuple(f"d{dim}" if old == new else None for dim, (old, new) in enumerate(zip(padded, after, strict=True)))
    sizes = {f"d{dim}": size for dim, size in enumerate(after)}
    return Notation((result[len(after) - len(before) :],), (result,), sizes)


def _whole_dims(node: Node, dims: Sequence[int]) -> Notation:
    notation = by_rule(node)
    return notation.renamed({notation.operands[0][dim] for dim in dims})


def with_whole_axis(node: Node) -> Notation:
    return _whole_dims(node, [dim_index(node.attrs["axis"], node.signature.operands[0].rank)])


def with_whole_slices(node: Node) -> Notation:
    """Also a listed dim of which the slice keeps everything."""
    return _whole_dims(node, dim_indices(node.attrs["axes"], node.signature.operands[0].rank))


def with_whole_queries(node: Node) -> Notation:
    """Paddle splits attention by batch and by heads alone."""
    return by_rule(node).renamed({"query"})
