"""A rule as a user writes it: `b s d, d -> b s d; whole d`. Unlike the ops' own notation, nothing here is trusted."""

import math
import re
from collections.abc import Mapping, Sequence

from shardsat.base.errors import InputError, one_of, suggest
from shardsat.rules.notation import ELLIPSIS, bind, parse
from shardsat.rules.rule import ADDITIVE, Rule, Term
from shardsat.sharding.layout import REDUCTIONS
from shardsat.sharding.tensor import Shape

_NAME = r"[^\W\d_]\w*+"
_TERM = rf"(?:\s*+(?:{_NAME}|1|\.\.\.|\(\s*+(?:{_NAME}\s*+)+\))(?=[\s,]|$))*+\s*+"
_CLAUSES = ("whole", "reduce", "linear", "size")


def bind_written(text: str, operands: Sequence[Shape], results: Sequence[Shape] = ()) -> Rule:
    """`results`, if known, must fit the rule, and supply the sizes of factors that no operand has."""
    notation, *clauses = text.split(";")
    sides = notation.split("->")
    if len(sides) != 2 or not all(re.fullmatch(_TERM, term) for side in sides for term in side.split(",")):
        raise InputError("cannot read it. Write it like 'b s (h d), d -> b s h d; whole d; size h=8'.")
    before, after = parse(notation, len(operands) or len(sides[0].strip()))
    for what, terms, shapes in (("operands", before, operands), ("results", after, results or after)):
        if len(terms) != len(shapes):
            raise InputError(f"it has {len(terms)} terms for {len(shapes)} {what}. Give one for each.")
    factors = [factor for term in before + after for dim in term for factor in dim if dim != ELLIPSIS]
    if any(term.count(ELLIPSIS) > 1 for term in before + after):
        raise InputError("a term has '...' twice. Name the dims between them.")
    given: dict[str, list[str]] = {clause: [] for clause in _CLAUSES}
    for clause in filter(str.strip, clauses):
        word, *entries = re.sub(r"\s*([=+])\s*", r"\1", clause).replace(",", " ").split() or [clause]
        given[one_of(word, _CLAUSES, "clause")] += entries
    for factor in (*given["whole"], *(entry.partition("=")[0] for entry in given["size"])):
        if factor not in factors:
            raise InputError(f"it has no factor {factor!r}. {suggest(factor, dict.fromkeys(factors))}")
    if len(given["reduce"]) > 1:
        raise InputError(f"it has {len(given['reduce'])} reductions. Give one.")
    reduction = one_of(next(iter(given["reduce"]), "sum"), REDUCTIONS, "reduction")
    sizes = _sizes(given["size"], [*zip(before, operands, strict=True), *zip(after, results, strict=False)])
    if unknown := [factor for factor in factors if factor not in sizes]:
        raise InputError(f"nothing gives the size of {unknown[0]!r}. Add '; size {unknown[0]}=N'.")
    rule = bind(
        notation,
        operands,
        sizes=sizes,
        whole=given["whole"],
        reduction=reduction,
        linear=[_group(entry, len(operands)) for entry in dict.fromkeys(given["linear"])],
        passes=ADDITIVE if reduction in ADDITIVE else (reduction,),
        broadcast=True,
    )
    if results and rule.result_shapes != tuple(results):
        raise InputError(f"it gives the shapes {list(rule.result_shapes)}, and the op has {list(results)}. Correct it.")
    return rule


def _sizes(entries: list[str], shaped: list[tuple[Term, Shape]]) -> dict[str, int]:
    sizes = {}
    for entry in entries:
        if not (match := re.fullmatch(r"(\w+)=([1-9][0-9]{0,12})", entry)):
            raise InputError(f"cannot read the size {entry!r}. Write it like h=8.")
        sizes[match[1]] = int(match[2])
    dims = []
    for term, shape in shaped:
        lead = term.index(ELLIPSIS) if ELLIPSIS in term else len(term)
        dims += [*zip(term[:lead], shape, strict=False), *zip(term[:lead:-1], shape[::-1], strict=False)]
    # The largest first, since a dim of size 1 may be a broadcast one. One factor's size may give another's.
    for _ in range(len(dims)):
        for dim, size in sorted(dims, key=lambda each: (len(each[0]), -each[1])):
            if len(missing := [factor for factor in dim if factor not in sizes]) == 1:
                sizes[missing[0]] = max(1, size // math.prod(sizes.get(factor, 1) for factor in dim))
    return sizes


def _group(entry: str, operands: int) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,4}(\+[0-9]{1,4})*", entry) or max(map(int, entry.split("+"))) >= operands:
        raise InputError(f"cannot read 'linear {entry}'. Number the {operands} operands from 0, and join a sum's by +.")
    return sorted(set(map(int, entry.split("+"))))


def rule_for(function: str, rules: Mapping[str, str]) -> str:
    """The user's rule for an op, or nothing. It may be given with or without the op's namespace."""
    spellings = (function, function.replace(".", "::", 1), function.rpartition(".")[2])
    return next((rules[each] for each in spellings if each in rules), "")
