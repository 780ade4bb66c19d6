"""Einsum, and matmul as a case of it."""

import functools
import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from shardsat.base.errors import InputError, located
from shardsat.rules.notation import bind, line
from shardsat.rules.ops.definition import Backward, Emitter, Node, Outcome, Trait, op
from shardsat.sharding.tensor import Shape, TensorType, promote

MAX_OPERANDS = 32


class Equation(NamedTuple):
    """An einsum with one letter for every dim: no ellipsis, and an explicit result."""

    operands: tuple[str, ...]
    result: str

    def __str__(self) -> str:
        return f"{','.join(self.operands)}->{self.result}"


def parse_equation(text: str, ranks: Sequence[int]) -> Equation:
    left, arrow, right = "".join(text.split()).partition("->")
    terms = left.split(",")
    for term in (*terms, right):
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term):
            raise InputError(f"cannot read the term {term!r}. Use letters and at most one '...', like 'bij,bjk->bik'.")
    if len(terms) != len(ranks):
        raise InputError(f"it has {len(terms)} terms for {len(ranks)} inputs. Give one term per input.")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for index, (term, count) in enumerate(zip(terms, hidden, strict=True)):
        if count < 0 or (count > 0 and "..." not in term):
            raise InputError(f"{term!r} does not fit operand {index}, of rank {ranks[index]}. Give one letter per dim.")
    if unknown := sorted(set(right) - set(left) - {"."}):
        raise InputError(f"the result's label {unknown[0]!r} is in no operand. Remove it, or add it to one.")
    batch = "".join(letter for letter in string.ascii_letters if letter not in left)[: max(hidden)]
    if len(batch) < max(hidden):
        raise InputError(f"it needs more than {len(string.ascii_letters)} labels. Split it into two einsums.")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    operands = (term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, hidden, strict=True))
    return Equation(tuple(operands), right.replace("...", batch))


@functools.lru_cache(maxsize=256)
def matmul_equation(x_rank: int, y_rank: int, trans_x: bool, trans_y: bool) -> Equation:
    if not x_rank or not y_rank:
        raise InputError(f"its operands have ranks {x_rank} and {y_rank}. Use multiply for a 0-d operand.")
    x = "k" if x_rank == 1 else "...km" if trans_x else "...mk"
    y = "k" if y_rank == 1 else "...nk" if trans_y else "...kn"
    return parse_equation(f"{x},{y}->...{'m' * (x_rank > 1)}{'n' * (y_rank > 1)}", (x_rank, y_rank))


def equation_of(node: Node) -> Equation:
    ranks = [operand.rank for operand in node.signature.operands]
    if node.op == "matmul":
        return matmul_equation(ranks[0], ranks[1], **node.attrs)
    return parse_equation(node.attrs["equation"], ranks)


def _contraction(equation: Equation, operands: Sequence[TensorType]) -> Outcome:
    for index, (term, operand) in enumerate(zip(equation.operands, operands, strict=True)):
        for label in term:
            sizes = sorted({size for other, size in zip(term, operand.shape, strict=True) if other == label})
            if len(sizes) > 1:
                raise InputError(f"the diagonal {label!r} of operand {index} has sizes {sizes}. Make them equal.")
    rule = bind(
        line(equation.operands, [equation.result]),
        [operand.shape for operand in operands],
        linear=[[index] for index in range(len(operands))],
        broadcast=True,
    )
    sums = not set("".join(equation.operands)) <= set(equation.result)
    return Outcome(rule, promote(*operands), flops=rule.volume * (len(operands) - 1 + sums))


@op("einsum", Trait.PRODUCT)
def einsum(*operands: TensorType, equation: str) -> Outcome:
    if len(operands) > MAX_OPERANDS:
        raise InputError(f"it has {len(operands)} operands, and may have {MAX_OPERANDS}. Split it into several.")
    with located(f"equation {equation!r}"):
        return _contraction(parse_equation(equation, [operand.rank for operand in operands]), operands)


@op("matmul", Trait.PRODUCT)
def matmul(x: TensorType, y: TensorType, *, trans_x: bool = False, trans_y: bool = False) -> Outcome:
    equation = matmul_equation(x.rank, y.rank, trans_x, trans_y)
    x_dim, y_dim = (term.index("k") for term in equation.operands)
    if x.shape[x_dim] != y.shape[y_dim]:
        raise InputError(
            f"it contracts dim {x_dim} of operand 0, of size {x.shape[x_dim]}, with dim {y_dim} of operand 1, "
            f"of size {y.shape[y_dim]}. Make them equal, or set trans_x or trans_y."
        )
    return _contraction(equation, (x, y))


def _label_sizes(terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for label, size in zip("".join(terms), itertools.chain(*shapes), strict=True):
        sizes[label] = max(size, sizes.get(label, 1))
    return sizes


@einsum.differentiated_by
@matmul.differentiated_by
def _gradient(at: Backward) -> str:
    """Contract the result's gradient with the other operands; then restore the dims that none of them has."""
    equation, signature = equation_of(at.node), at.node.signature
    others = [index for index in range(len(equation.operands)) if index != at.position]
    terms = [equation.result, *(equation.operands[index] for index in others)]
    available = _label_sizes(terms, [signature.results[0].shape, *(signature.operands[i].shape for i in others)])
    term, shape = equation.operands[at.position], at.operand.shape
    own = dict(zip(term, shape, strict=True))
    kept = "".join(label for label, size in own.items() if available.get(label) == size)
    inputs = [at.grad, *(at.node.inputs[index] for index in others)]
    if len(kept) == len(own):
        return at.emit("einsum", *inputs, equation=str(Equation(tuple(terms), term)))
    grad = at.emit("einsum", *inputs, equation=str(Equation(tuple(terms), kept)))
    grad = at.emit("reshape", grad, shape=[size if label in kept else 1 for label, size in own.items()])
    if any(size > 1 and label not in kept for label, size in own.items()):
        grad = at.emit("expand", grad, shape=list(own.values()))
    return grad if len(own) == len(term) else at.emit("einsum", grad, equation=f"{''.join(own)}->{term}")


@einsum.lowered_by
def _contract_in_pairs(emitter: Emitter, node: Node, _: frozenset[str]) -> bool:
    """Smallest intermediate first. Each then has a layout of its own, and its memory counts."""
    if len(node.inputs) <= 2:
        return False
    equation = equation_of(node)
    sizes = _label_sizes(equation.operands, [operand.shape for operand in node.signature.operands])
    pending = list(zip(node.inputs, equation.operands, strict=True))

    def surviving(pair: tuple[int, int]) -> str:
        needed = equation.result + "".join(term for index, (_, term) in enumerate(pending) if index not in pair)
        return "".join(label for label in dict.fromkeys(pending[pair[0]][1] + pending[pair[1]][1]) if label in needed)

    while len(pending) > 1:
        pairs = itertools.combinations(range(len(pending)), 2)
        pair = min(pairs, key=lambda pair: math.prod(sizes[label] for label in surviving(pair)))
        last = len(pending) == 2
        result = equation.result if last else surviving(pair)
        (right, right_term), (left, left_term) = pending.pop(pair[1]), pending.pop(pair[0])
        name = node.outputs[0] if last else None
        product = emitter.emit("einsum", left, right, name=name, equation=f"{left_term},{right_term}->{result}")
        pending.append((product, result))
    return True
