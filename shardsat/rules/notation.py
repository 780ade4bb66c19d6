"""From one line of factor notation and the operands' shapes to a Rule.

`b s (h d) -> b s h d` names each dim, groups the factors of a compound dim major first, writes `1` for
a dim of size 1, and `...` for any number of dims that broadcast as in NumPy.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from shardsat.base.errors import InputError
from shardsat.rules.rule import ADDITIVE, Dim, Rule, Term
from shardsat.sharding.tensor import Shape

ELLIPSIS: Dim = ("...",)


def bind(
    notation: str,
    shapes: Sequence[Shape],
    *,
    sizes: Mapping[str, int] | None = None,
    whole: Iterable[str] = (),
    reduction: str = "sum",
    linear: Iterable[Iterable[int]] = (),
    passes: tuple[str, ...] = ADDITIVE,
    broadcast: bool = False,
) -> Rule:
    """Give each factor its size, and check that the operands agree.

    `sizes` supplies the factors that no operand has as a dim of its own. With `broadcast`, a named dim of
    size 1 stretches, as those under `...` always do. A factor that one term repeats is a diagonal: whole.
    """
    operands, results = parse(notation, len(shapes))
    operands, results, stretchy = _expand_ellipses(operands, results, shapes)
    known = dict(sizes or {})
    first_seen: dict[str, str] = {}
    for index, (term, shape) in enumerate(zip(operands, shapes, strict=True)):
        for position, (dim, size) in enumerate(zip(term, shape, strict=True)):
            place = f"dim {position} of operand {index}"
            if len(dim) == 1:
                factor = dim[0]
                stretches = broadcast or factor in stretchy
                if factor not in known or (stretches and known[factor] == 1):
                    known[factor], first_seen[factor] = size, place
                if size == known[factor] or (stretches and size == 1):
                    continue
                raise InputError(
                    f"{place} has size {size}, but {first_seen.get(factor, 'the op')} calls for {known[factor]}. "
                    f"Make them equal{', or one of them 1' if stretches else ''}."
                )
            if size != (needed := math.prod(known[factor] for factor in dim)):
                raise InputError(f"{place} has size {size}. Make it {needed}.")

    def proper(dim: Dim) -> Dim:
        return tuple(factor for factor in dim if known[factor] > 1)

    bound_operands = tuple(
        tuple(proper(dim) if size > 1 else () for dim, size in zip(term, shape, strict=True))
        for term, shape in zip(operands, shapes, strict=True)
    )
    bound_results = tuple(tuple(map(proper, term)) for term in results)
    terms = (*bound_operands, *bound_results)
    factors = dict.fromkeys(factor for term in terms for dim in term for factor in dim)
    diagonal = {factor for term in terms for factor in sum(term, ()) if sum(term, ()).count(factor) > 1}
    return Rule(
        bound_operands,
        bound_results,
        tuple((factor, known[factor]) for factor in factors),
        frozenset({*whole, *diagonal} & factors.keys()),
        reduction,
        tuple(map(tuple, linear)),
        passes,
    )


def parse(notation: str, operand_count: int) -> tuple[list[Term], list[Term]]:
    def terms(side: str) -> list[Term]:
        return [
            tuple(
                tuple(word for word in token.strip("()").split() if word != "1")
                for token in re.findall(r"\([^()]*\)|\S+", text)
            )
            for text in side.split(",")
        ]

    left, right = notation.split("->")
    return terms(left) if operand_count else [], terms(right)


def _expand_ellipses(
    operands: list[Term], results: list[Term], shapes: Sequence[Shape]
) -> tuple[list[Term], list[Term], list[str]]:
    counts = []
    for index, (term, shape) in enumerate(zip(operands, shapes, strict=True)):
        named = len(term) - (ELLIPSIS in term)
        if len(shape) < named or (len(shape) > named and ELLIPSIS not in term):
            raise InputError(
                f"operand {index} has rank {len(shape)}. Give it rank {named}{' or more' if ELLIPSIS in term else ''}."
            )
        counts.append(len(shape) - named)
    names = [f"_{index}" for index in range(max(counts, default=0))]

    def expand(term: Term, count: int) -> Term:
        if ELLIPSIS not in term:
            return term
        at = term.index(ELLIPSIS)
        return (*term[:at], *((name,) for name in names[len(names) - count :]), *term[at + 1 :])

    return (
        [expand(term, count) for term, count in zip(operands, counts, strict=True)],
        [expand(term, len(names)) for term in results],
        names,
    )


def dim_names(rank: int, prefix: str = "d") -> list[str]:
    return [f"{prefix}{dim}" for dim in range(rank)]


def line(operands: Iterable[Iterable[str]], results: Iterable[Iterable[str]]) -> str:
    """Notation from lists of dim names, for ops whose rule depends on the rank."""
    return " -> ".join(", ".join(" ".join(term) for term in side) for side in (operands, results))
