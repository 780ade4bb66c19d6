"""What one device spends its time and its memory on, as rows of the page's tables."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardsat.planning.reopen import Reopened
from shardsat.plans.plan import Plan
from shardsat.report.folding import fold
from shardsat.report.text import collective_rows
from shardsat.sharding.layout import local_elements
from shardsat.space.price import RankPrice

_MOST_AT_THE_PEAK = 5


class Share(NamedTuple):
    label: str
    seconds: float
    runs: int = 0
    bytes_sent: int = 0


class Tensors(NamedTuple):
    """Those of equal layers, under one name."""

    name: str
    kind: str
    copies: int
    bytes: int


class Recomputed(NamedTuple):
    rank: int
    rows: list[Tensors]


def time_shares(plan: Plan) -> list[Share]:
    """Of the slowest rank. They add up to the step."""
    shares = [
        Share(f"{row.kind} over {row.axes}", row.seconds, row.runs, row.bytes_sent) for row in collective_rows(plan)
    ]
    shares += [Share("offloading", plan.offload_seconds)] if plan.offload_seconds else []
    shares += [Share("pipeline bubble", plan.pipeline.bubble_seconds)] if plan.pipeline else []
    return [Share("compute", plan.compute_seconds or 0), *sorted(shares, key=lambda each: -each.seconds)]


def largest_at_peak(price: RankPrice) -> list[Tensors]:
    sizes: Counter[tuple[str, str]] = Counter()
    for name, category, size in price.named_at_peak:
        sizes[name, category] += size
    return _folded(sizes)[:_MOST_AT_THE_PEAK]


def recomputed_rows(plan: Reopened) -> Recomputed:
    """For one microbatch, on the rank that makes the most bytes again. A fused kernel writes none of its own."""
    (problem, layouts), schedule, program = plan, plan.problem.schedule, plan.problem.schedule.program
    sizes: list[dict[tuple[str, str], int]] = [{} for _ in problem.ranks]
    for (node, _, _), slot in schedule.steps_at(schedule.wiring.making(program.remade)):
        for name, port in () if node.signature.is_view else zip(node.outputs, slot.results, strict=True):
            tensor, layout, original = program.types[name], layouts[port], program.remade.get(name)
            if original and not (layout.is_absent or original in program.unwritten):
                own = sizes[program.pipeline.owner(schedule.chunks[port])]
                own[original, node.op] = local_elements(tensor, layout, problem.mesh) * tensor.item_bytes
    rank = max(range(len(sizes)), key=lambda rank: sum(sizes[rank].values()))
    return Recomputed(rank, _folded(sizes[rank]))


def _folded(sizes: Mapping[tuple[str, str], int]) -> list[Tensors]:
    """By name and kind. The largest come first."""
    folded = fold((name, (kind, size)) for (name, kind), size in sizes.items())
    rows = [Tensors(name, kind, count, count * size) for name, (kind, size), count in folded]
    return sorted(rows, key=lambda row: -row.bytes)
