"""A finished sweep, and its files."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from shardsat.base.errors import located
from shardsat.base.files import FilePath, check_format, convert, read_json, write_json, write_whole
from shardsat.plans.plan import Plan
from shardsat.tasks.sweep.points import Point

FORMAT = "shardsat.sweep/1"


class _File(msgspec.Struct):
    model: str
    devices: int
    objective: str
    points: list[Point]


@dataclass(frozen=True, repr=False)
class Sweep:
    model: str
    devices: int
    objective: str
    points: list[Point]
    """By cluster, then by memory limit, the largest first, and then by rank."""
    best: Plan | None = None
    """With several clusters, the best of all. `devices` is then that of the first."""
    reused: int = 0
    """How many points were finished before this run."""

    @property
    def leaders(self) -> list[Point]:
        """For each count of devices and kind of hardware, its first point."""
        found: dict[tuple[int | None, str | None], Point] = {}
        for point in self.points:
            found.setdefault((point.devices, point.hardware), point)
        return list(found.values())

    @property
    def frontier(self) -> list[Point]:
        """The plans that no other beats in both time and memory, fastest first."""
        planned = [
            (each.step_seconds or 0, each.peak_memory_bytes or 0, at)
            for at, each in enumerate(self.points)
            if each.cost is not None
        ]
        found: list[Point] = []
        for _, peak, at in sorted(planned):
            found += [self.points[at]] * (not found or peak < (found[-1].peak_memory_bytes or 0))
        return found

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **msgspec.to_builtins(_File(self.model, self.devices, self.objective, self.points))}

    def to_csv(self) -> str:
        text = io.StringIO()
        rows = [(self.model, *msgspec.structs.astuple(point)) for point in self.points]
        csv.writer(text).writerows(
            [("model", *Point.__struct_fields__), *([_inert(cell) for cell in row] for row in rows)]
        )
        return text.getvalue()

    def save(self, folder: FilePath) -> None:
        write_json(Path(folder, "sweep.json"), self.to_json())
        write_whole(Path(folder, "sweep.csv"), [self.to_csv().encode()])
        if self.best:
            self.best.save(Path(folder, "best.json"))
        else:  # An earlier sweep's would pass for this one's.
            Path(folder, "best.json").unlink(missing_ok=True)

    @staticmethod
    def load(folder: FilePath) -> "Sweep":
        table, best = Path(folder, "sweep.json"), Path(folder, "best.json")
        with located(str(table)):
            check_format(data := read_json(table), FORMAT)
            file = convert(data, _File)
        return Sweep(file.model, file.devices, file.objective, file.points, Plan.load(best) if best.exists() else None)

    def __repr__(self) -> str:
        return f"<Sweep of {self.model!r} on {self.devices} devices: {len(self.points)} points, best {self.best!r}>"


def _inert(cell: object) -> object:
    """A spreadsheet takes text that starts like this for a formula, unless a quote comes first."""
    is_risky = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(tuple("\t\r\n")))
    return f"'{cell}" if is_risky else cell
