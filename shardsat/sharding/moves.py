"""Which moves exist: the slices and collectives that lead from one layout to another, and what each sends."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape


class Collective(StrEnum):
    """One hop of a move. A slice is the trivial one: each device drops a part of its block."""

    SLICE = "slice"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_REDUCE = "all_reduce"
    ALL_TO_ALL = "all_to_all"
    PERMUTE = "permute"


class Ring(NamedTuple):
    """A collective as a ring of devices runs it. `bytes_sent` is by each device."""

    steps: int
    bytes_sent: int


def on_a_ring(collective: Collective, devices: int, local_bytes: int) -> Ring:
    """`local_bytes` is what each device holds beforehand."""
    match collective:
        case Collective.SLICE:
            steps, chunks = 0, 1
        case Collective.ALL_GATHER:
            steps, chunks = devices - 1, 1
        case Collective.REDUCE_SCATTER | Collective.ALL_TO_ALL:
            steps, chunks = devices - 1, devices
        case Collective.ALL_REDUCE:
            steps, chunks = 2 * (devices - 1), devices
        case Collective.PERMUTE:
            steps, chunks = 1, 1
        case _:
            assert_never(collective)
    return Ring(steps, -(-local_bytes * steps // chunks))


def reachable(source: Layout, target: Layout) -> bool:
    """Whether some hops lead from one layout to the other. They can split a tensor any way, but not make it partial."""
    if source.is_absent or target.is_absent:
        return target.is_absent
    return not target.partial or (target.reduction == source.reduction and set(target.partial) <= set(source.partial))


def reachable_pairs(sources: Sequence[Layout], targets: Sequence[Layout]) -> NDArray[np.bool_]:
    """By source and target. Splits play no part, so each way of being partial is asked about once."""
    kinds: dict[Layout, int] = {}
    rows, columns = (
        np.array([kinds.setdefault(Layout((), *layout[1:]), len(kinds)) for layout in side], dtype=np.int64)
        for side in (sources, targets)
    )
    answers = np.array([[reachable(source, target) for target in kinds] for source in kinds], dtype=np.bool_)
    return answers.reshape(len(kinds), len(kinds))[np.ix_(rows, columns)]


def divisible_part(shape: Shape, mesh: Mesh) -> Shape:
    """Shapes that agree in this have the same layouts."""
    return tuple(math.gcd(size, mesh.devices) for size in shape)
