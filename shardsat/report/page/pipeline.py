"""The picture of a pipeline's schedule: each rank's passes over one step, and the bubble between them."""

from typing import NamedTuple

from shardsat.base.units import format_seconds
from shardsat.space.price import Price
from shardsat.space.problem import Problem
from shardsat.space.replay import replayed

WIDTH = 1000
_STEPS_PER_UNIT = 4


class Timetable(NamedTuple):
    paths: dict[str, str]
    """An SVG path for each kind of pass, with rank r between the heights r and r + 1."""
    duration: str


def timetable(problem: Problem, price: Price) -> Timetable:
    """Times are rounded to a grid, so the picture's size has a limit however many passes there are."""
    (passes, total), ranks = replayed(problem, price), len(price.ranks)
    scale, ends = WIDTH * _STEPS_PER_UNIT / max(1, total), [0.0] * ranks
    boxes: dict[str, list[tuple[int, float, float]]] = {}
    for (chunk, phase, microbatch), (start, end) in passes.items():
        boxes.setdefault(f"{phase}{' odd' * (microbatch % 2)}", []).append((chunk % ranks, start, end))
        ends[chunk % ranks] = end
    busy = [own.compute + own.communication for own in price.ranks]
    for rank, start, end in (box for own in boxes.values() for box in own):
        busy[rank] -= round(end - start)
    boxes["update"] = [(rank, end, min(total, end + max(0, busy[rank]))) for rank, end in enumerate(ends)]

    def box(rank: int, start: float, end: float) -> str:
        left, right = (round(each * scale) / _STEPS_PER_UNIT for each in (start, end))
        return f"M{left:g} {rank}.1H{right:g}v.8H{left:g}z" if right > left else ""

    paths = {kind: "".join(box(*each) for each in own) for kind, own in boxes.items()}
    return Timetable(paths, format_seconds(total / 1e9))
