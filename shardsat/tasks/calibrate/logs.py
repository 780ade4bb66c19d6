"""Reading the output of nccl-tests. Older versions never name their collective, and excerpts lack the list of ranks."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.files import FilePath, read_text
from shardsat.cost.hardware import Hardware
from shardsat.cost.links import Group
from shardsat.sharding.moves import Collective

_PROGRAMS = {
    "all_reduce": Collective.ALL_REDUCE,
    "all_gather": Collective.ALL_GATHER,
    "reduce_scatter": Collective.REDUCE_SCATTER,
    "alltoall": Collective.ALL_TO_ALL,
    "sendrecv": Collective.PERMUTE,
}
_NUMBER = r"\d{1,20}(?:\.\d*)?(?:e[+-]?\d{1,2})?"
# Anything may come first, such as a launcher's `[1,0]<stdout>:`. Old versions leave out the operation or the root.
_ROW = re.compile(
    rf"(?:^|[\s:])(?P<size>\d{{1,18}})\s+(?P<count>\d{{1,18}})\s+(?P<type>[a-z]\w+)\s+(?:(?P<operation>[a-z]+)\s+)?"
    rf"(?:(?P<root>-?\d+)\s+)?(?P<time>{_NUMBER})\s+(?P<rate>{_NUMBER})\s+(?P<bus_rate>{_NUMBER})\s+(?P<wrong>\S+)"
    rf"\s+{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+(?P<wrong_in_place>\S+)"
)
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+)\s)?.*?\bon\s+(\S+)\s+device\s+\d+\s+\[[^\]]*\]\s*(.*)")
_PROGRAM = re.compile(r"Collective test starting: (\w+?)(?:_perf)?\b")
_OPENING = re.compile(r"#\s+(nThread\s|size\s+count\s)")
_ITEM_BYTES = {"half": 2, "float": 4, "double": 8}


class Timing(NamedTuple):
    collective: Collective
    group: Group
    message_bytes: int
    """nccl-tests' size: the larger of a device's buffers."""
    seconds: float
    """Out of place."""


@dataclass
class _Run:
    line: int
    program: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)
    """Both are by rank. Split groups run side by side, and a row's time is that of each."""
    devices: set[str] = field(default_factory=set)
    rows: list[re.Match[str]] = field(default_factory=list)


class Log(NamedTuple):
    timings: list[Timing]
    devices: set[str]
    """The names of the GPUs."""


def read_log(path: FilePath, hardware: Hardware) -> Log:
    """A run that does not list its ranks is taken to fill the hardware's nodes."""
    with located(str(path)):
        runs, timings = _runs(read_text(path)), []
        if not runs:
            raise InputError(
                "it has no rows of timings. Give the output of one of nccl-tests' programs, as it was printed."
            )
        for run in runs:
            timings += _timings(run, hardware, f"{path}, the run at line {run.line}")
    return Log(timings, {name for run in runs for name in run.devices})


def _runs(text: str) -> list[_Run]:
    runs = [_Run(1)]
    for number, line in enumerate(text.splitlines(), 1):
        program, rank = _PROGRAM.search(line), _RANK.search(line[:1000])
        if (program or rank or _OPENING.search(line)) and runs[-1].rows:
            runs.append(_Run(number))
        if program:
            runs[-1] = _Run(number, program[1])
        elif rank:
            runs[-1].hosts[int(rank[1])] = rank[3]
            runs[-1].groups[int(rank[1])] = int(rank[2] or 0)
            runs[-1].devices.add(rank[4].strip())
        elif (row := _ROW.search(line[:1000])) and int(row["size"]) and int(row["count"]) and float(row["time"]):
            runs[-1].rows.append(row)
    return [run for run in runs if run.rows]


def _timings(run: _Run, hardware: Hardware, place: str) -> list[Timing]:
    def note(message: str) -> None:
        warnings.warn(f"{place}: {message}", Notice, stacklevel=4)

    largest = max(run.rows, key=lambda row: float(row["rate"]))
    collective = _PROGRAMS.get(run.program) if run.program else _collective_of(largest)
    devices = max(run.hosts) + 1 if run.hosts else _ranks_of(largest, collective)
    if collective is None:
        note(f"it times {run.program or 'a collective'} that plans never use, so it is left out.")
        return []
    if devices is None or devices < 2:
        note("it has one rank, or does not tell how many, so it is left out.")
        return []
    if len(run.hosts) == devices:
        group = _slowest_group(run, hardware, note)
    elif any(run.groups.values()):
        note("its ranks are split into groups, and it does not list them all, so it is left out.")
        return []
    else:
        full = hardware.devices_per_node
        group = Group(devices, -(-devices // full), devices % full or full, min(devices, full))
        note(f"it does not list all its ranks. It is read as {devices} on {group.nodes} nodes of {full}.")
    if group.devices < 2:
        note("each of its groups has one rank, so it is left out.")
        return []
    if not run.program:
        note(f"it does not name its collective. Its columns are those of {collective}.")
    sound = [row for row in run.rows if not (row["wrong"].isdecimal() and int(row["wrong"]))]
    if len(sound) < len(run.rows):
        note(f"{len(run.rows) - len(sound)} rows gave wrong values, and are left out.")
    return [Timing(collective, group, int(row["size"]), float(row["time"]) * 1e-6) for row in sound]


def _slowest_group(run: _Run, hardware: Hardware, note: Callable[[str], None]) -> Group:
    """A log does not say which hosts share a rack, so they are taken to fill racks in the order of their ranks."""
    hosts = {host: number for number, host in enumerate(dict.fromkeys(run.hosts[rank] for rank in sorted(run.hosts)))}
    in_a_node = max(1, hardware.devices_per_node // hardware.host_size)
    if in_a_node > 1 < len(hosts):
        note(f"its {len(hosts)} hosts are taken to fill racks of {in_a_node} in order, and NVLink joins each rack.")
    by_group = defaultdict[int, Counter[int]](Counter)
    for rank, host in run.hosts.items():
        by_group[run.groups[rank]][hosts[host] // in_a_node] += 1
    nodes = max(by_group.values(), key=lambda each: (len(each), each.total()))
    return Group(nodes.total(), len(nodes), min(nodes.values()), min(len(run.hosts), hardware.devices_per_node))


def _pieces(row: re.Match[str]) -> int:
    """The count is of one rank's piece where the collective cuts its buffer up, and else of the whole."""
    bits = re.search(r"\d+$", row["type"])
    item_bytes = _ITEM_BYTES.get(row["type"]) or (int(bits[0]) // 8 if bits else 0) or 1
    return int(row["size"]) // (int(row["count"]) * item_bytes)


def _collective_of(row: re.Match[str]) -> Collective | None:
    """Those that cannot run in place have N/A there."""
    if row["root"] not in (None, "-1"):
        return None
    reduces, never_in_place = row["operation"] not in (None, "none"), row["wrong_in_place"] == "N/A" != row["wrong"]
    if _pieces(row) > 1:
        return (
            Collective.ALL_TO_ALL if never_in_place else Collective.REDUCE_SCATTER if reduces else Collective.ALL_GATHER
        )
    return Collective.PERMUTE if never_in_place else Collective.ALL_REDUCE if reduces else None


def _ranks_of(row: re.Match[str], collective: Collective | None) -> int | None:
    """Among n ranks, an all-reduce's bus bandwidth is 2 (n - 1) / n times its own."""
    if collective is not Collective.ALL_REDUCE:
        return _pieces(row) if _pieces(row) > 1 else None
    rate, bus_rate = float(row["rate"]), float(row["bus_rate"])
    # Both are rounded to two decimals. The count has to be the same at either end of that range.
    ends = {
        round(2 / (2 - ratio))
        for slack in (-0.005, 0.005)
        if rate > 0.01 and (ratio := (bus_rate + slack) / (rate - slack)) < 2
    }
    return ends.pop() if len(ends) == 1 else None
