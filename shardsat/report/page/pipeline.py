"""The picture of a pipeline's step as it was simulated: each rank's passes, the bubble, and the critical path."""

import itertools
from collections import Counter
from typing import NamedTuple

from shardsat.pipeline.schedule import PHASES
from shardsat.space.price import Price

# Times are rounded to this grid, so the picture's size has a limit however many passes there are.
_COLUMNS = 4000


class Timetable(NamedTuple):
    """Rank r lies between the heights r and r + 1."""

    columns: int
    paths: dict[str, str]
    """An SVG path for each kind of pass."""
    critical: str
    """The points of the critical path."""
    critical_passes: Counter[str]
    critical_seconds: list[float]
    """By rank. They add up to the step."""
    last_rank: int
    """The one whose update ends the step."""


class _Box(NamedTuple):
    rank: int
    start: float
    end: float


def timetable(price: Price) -> Timetable:
    run = price.simulated()
    (actions, ranks, _, last), last_rank = run.graph, int(run.finishes.argmax())
    passes = list(map(_Box, ranks.tolist(), (run.ends - run.durations).tolist(), run.ends.tolist()))
    updates = list(map(_Box, range(len(last)), run.ends[last].tolist(), run.finishes.tolist()))

    def column(time: float) -> int:
        return round(time * _COLUMNS / max(1, run.time))

    def outline(box: _Box) -> str:
        left, right = column(box.start), column(box.end)
        return f"M{left} {box.rank}.1H{right}v.8H{left}z" if right > left else ""

    boxes: dict[str, list[_Box]] = {"update": updates}
    for (_, phase, microbatch), box in zip(actions.tolist(), passes, strict=True):
        boxes.setdefault(f"{PHASES[phase]}{' odd' * (microbatch % 2)}", []).append(box)
    critical, points, seconds = run.critical_passes(), [], [0.0] * len(last)
    for rank, stay in itertools.groupby([*(passes[at] for at in critical), updates[last_rank]], lambda box: box.rank):
        own = list(stay)
        points += [f"{column(time)},{rank}.5" for time in (own[0].start, own[-1].end)]
        seconds[rank] += (own[-1].end - own[0].start) / 1e9
    paths = {kind: "".join(map(outline, own)) for kind, own in boxes.items()}
    counts = Counter[str](PHASES[phase] for phase in sorted(actions[critical, 1].tolist()))
    return Timetable(_COLUMNS, paths, " ".join(points), counts, seconds, last_rank)
