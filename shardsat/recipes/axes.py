"""A recipe's mesh axes. Attention and the experts each divide a stage's devices, and an axis is a part of both."""

import functools
import math
from typing import Literal, NamedTuple

from shardsat.sharding.mesh import Mesh

Degree = Literal["replica", "dp", "cp", "tp"]
ExpertDegree = Literal["", "ep", "etp"]


class Axis(NamedTuple):
    name: str
    size: int
    degree: Degree
    """Of which it is a part outside the experts. ZeRO shards over `dp`, and not over `replica`."""
    in_experts: ExpertDegree
    """With none, the experts have copies along it."""


@functools.lru_cache(maxsize=2**14)
def stage_axes(replicas: int, shards: int, cp: int, tp: int, ep: int, etp: int) -> tuple[Axis, ...]:
    """The outermost first. As in Megatron-LM, `etp` takes the innermost devices, and `ep` the next."""
    found: list[Axis] = []
    degrees: dict[Degree, int] = {"tp": tp, "cp": cp, "dp": shards}
    for degree, size in degrees.items():
        splitting = math.gcd(size, etp)
        sharing = math.gcd(size // splitting, ep)
        etp, ep = etp // splitting, ep // sharing
        parts: dict[ExpertDegree, int] = {"etp": splitting, "ep": sharing, "": size // splitting // sharing}
        for role, part in parts.items():
            name = (role or degree) if degree == "dp" else degree if part == size or not role else f"{degree}_{role}"
            found += [Axis(name, part, degree, role)] * (part > 1)
    return (*[Axis("replica", replicas, "replica", "")] * (replicas > 1), *reversed(found))


@functools.lru_cache(maxsize=2**14)
def mesh_of(ranks: int, axes: tuple[Axis, ...]) -> Mesh:
    return Mesh(({"pp": ranks} if ranks > 1 else {}) | {each.name: each.size for each in axes} or {"dp": 1})
