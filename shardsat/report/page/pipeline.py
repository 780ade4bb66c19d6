"""The picture of a pipeline's schedule: each rank's passes over one step, and the bubble between them."""

from typing import NamedTuple

from shardsat.base.units import format_seconds
from shardsat.pipeline.schedule import PHASES
from shardsat.space.price import Price

WIDTH = 1000
_STEPS_PER_UNIT = 4


class Timetable(NamedTuple):
    paths: dict[str, str]
    """An SVG path for each kind of pass, with rank r between the heights r and r + 1."""
    duration: str


def timetable(price: Price) -> Timetable:
    """Times are rounded to a grid, so the picture's size has a limit however many passes there are."""
    run, boxes = price.simulated(), dict[str, list[tuple[int, float, float]]]()
    scale, (actions, ranks, _, last) = WIDTH * _STEPS_PER_UNIT / max(1, run.time), run.graph
    for (_, side, microbatch), rank, end, time in zip(
        *(each.tolist() for each in (actions, ranks, run.ends, run.durations)), strict=True
    ):
        boxes.setdefault(f"{PHASES[side]}{' odd' * (microbatch % 2)}", []).append((rank, end - time, end))
    boxes["update"] = list(zip(range(len(last)), run.ends[last].tolist(), run.finishes.tolist(), strict=True))

    def box(rank: int, start: float, end: float) -> str:
        left, right = (round(each * scale) / _STEPS_PER_UNIT for each in (start, end))
        return f"M{left:g} {rank}.1H{right:g}v.8H{left:g}z" if right > left else ""

    paths = {kind: "".join(box(*each) for each in own) for kind, own in boxes.items()}
    return Timetable(paths, format_seconds(price.time / 1e9))
