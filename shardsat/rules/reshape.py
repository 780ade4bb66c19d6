"""The factors that two shapes of one size have in common."""

import math

from shardsat.rules.rule import Rule
from shardsat.sharding.layout import REDUCTIONS
from shardsat.sharding.tensor import Shape


def reshape_rule(before: Shape, after: Shape) -> Rule:
    """Peel common factors off both shapes from the major end: [8, 6] to [2, 24] is `(a b) c -> a (b c)`.

    Where the current dims share no divisor, what is left of them is whole until the shapes line up again.
    """
    left = [list(before), list(after)]
    terms: list[list[list[str]]] = [[[] for _ in before], [[] for _ in after]]
    factors: dict[str, int] = {}
    whole: set[str] = set()

    def current(side: int) -> int:
        return next(dim for dim, size in enumerate(left[side]) if size > 1)

    def peel(size: int, sides: tuple[int, ...]) -> str:
        factor = f"f{len(factors)}"
        factors[factor] = size
        for side in sides:
            dim = current(side)
            terms[side][dim].append(factor)
            left[side][dim] //= size
        return factor

    while math.prod(left[0]) > 1:
        common = math.gcd(left[0][current(0)], left[1][current(1)])
        if common > 1:
            peel(common, (0, 1))
            continue
        while True:
            behind = int(math.prod(left[1]) > math.prod(left[0]))
            whole.add(peel(left[behind][current(behind)], (behind,)))
            if math.prod(left[0]) == math.prod(left[1]):
                break
    operand, result = (tuple(map(tuple, term)) for term in terms)
    return Rule((operand,), (result,), tuple(factors.items()), frozenset(whole), linear=((0,),), passes=REDUCTIONS)
