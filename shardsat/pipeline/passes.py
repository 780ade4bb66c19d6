"""The order in which a pipeline's rank runs its passes: 1F1B, or interleaved 1F1B. And a replay of all ranks."""

import functools
from collections import deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

from shardsat.base.errors import InputError

Pass = Literal["forward", "backward", "update"]


class Action(NamedTuple):
    chunk: int
    phase: Pass
    microbatch: int


class Moment(NamedTuple):
    """A pass, and for each of its rank's chunks, how many other microbatches are then between their two passes."""

    chunk: int
    phase: Pass
    others: tuple[int, ...]


def round_size(ranks: int, microbatches: int) -> int:
    """How many microbatches an interleaving rank takes through one chunk before it turns to the next."""
    return microbatches // max(1, microbatches // ranks)


def can_interleave(ranks: int, microbatches: int) -> bool:
    return microbatches >= ranks and microbatches % (microbatches // ranks) == 0


def check_microbatches(ranks: int, interleave: int, microbatches: int) -> None:
    if interleave > 1 and not can_interleave(ranks, microbatches):
        raise InputError(
            f"{ranks} ranks cannot interleave {microbatches} microbatches. Use a multiple of {ranks}, "
            "or one chunk a rank."
        )


def actions(ranks: int, interleave: int, microbatches: int, rank: int) -> list[Action]:
    """Some forward passes to fill the pipeline, then one forward and one backward in turn, and then the rest."""
    size, count = round_size(ranks, microbatches) if interleave > 1 else 1, microbatches * interleave
    warm_up = min(count, _warm_up(ranks, interleave, size, rank))

    def nth(phase: Pass, number: int) -> Action:
        rounds, place = divmod(number, size)
        turn = rounds % interleave if phase == "forward" else interleave - 1 - rounds % interleave
        return Action(turn * ranks + rank, phase, rounds // interleave * size + place)

    found = [nth("forward", number) for number in range(warm_up)]
    for number in range(count):
        if warm_up + number < count:
            found.append(nth("forward", warm_up + number))
        found.append(nth("backward", number))
    return found


def in_flight_at_first_turn(ranks: int, interleave: int, microbatches: int, rank: int) -> list[int]:
    """For each of the rank's chunks, the forward passes that come before the rank's first backward pass."""
    size = round_size(ranks, microbatches) if interleave > 1 else 1
    rounds, rest = divmod(
        min(_warm_up(ranks, interleave, size, rank) + 1, microbatches * interleave), size * interleave
    )
    return [rounds * size + min(size, max(0, rest - turn * size)) for turn in range(interleave)]


def _warm_up(ranks: int, interleave: int, size: int, rank: int) -> int:
    later = ranks - 1 - rank
    return later if interleave == 1 else (interleave - 1) * size + 2 * later


@functools.lru_cache(maxsize=1024)
def moments(ranks: int, interleave: int, microbatches: int, rank: int) -> list[Moment]:
    """The passes during which the rank's memory can peak, whatever each chunk saves. They are in their order."""
    # After this many, the schedule only repeats itself.
    enough = ranks + 1 if interleave == 1 else 4 * round_size(ranks, microbatches)
    count = min(microbatches, enough)
    if interleave > 1 and round_size(ranks, count) != round_size(ranks, microbatches):
        count = microbatches
    in_flight, seen = [0] * interleave, dict[Moment, None]()
    for chunk, phase, _ in actions(ranks, interleave, count, rank):
        in_flight[chunk // ranks] -= phase == "backward"
        seen[Moment(chunk, phase, tuple(in_flight))] = None
        in_flight[chunk // ranks] += phase == "forward"
    by_pass: dict[tuple[int, Pass], list[tuple[int, ...]]] = {}
    for chunk, phase, others in seen:
        by_pass.setdefault((chunk, phase), []).append(others)
    extreme = {key: _extreme(counts) for key, counts in by_pass.items()}
    return [each for each in seen if each.others in extreme[each.chunk, each.phase]]


def _extreme(counts: list[tuple[int, ...]]) -> set[tuple[int, ...]]:
    """Without those that another exceeds throughout, or that lie halfway between their neighbours."""
    highest: list[tuple[int, ...]] = []
    for own in sorted(counts, key=sum, reverse=True):
        if not any(all(map(int.__ge__, other, own)) for other in highest):
            highest.append(own)
    kept = [each for each in counts if each in highest]
    halfway = {
        own
        for before, own, after in zip(kept, kept[1:], kept[2:], strict=False)
        if all(first + last == 2 * middle for first, middle, last in zip(before, own, after, strict=True))
    }
    return set(kept) - halfway


def replay(
    ranks: int, interleave: int, microbatches: int, durations: Mapping[tuple[int, Pass], float]
) -> dict[Action, tuple[float, float]]:
    """When each pass starts and ends, given how long each chunk's two take. They are in an order that can be run."""
    waiting = [deque(actions(ranks, interleave, microbatches, rank)) for rank in range(ranks)]
    times: dict[Action, tuple[float, float]] = {}
    free, last = [0.0] * ranks, ranks * interleave - 1
    while any(waiting):
        done = len(times)
        for rank, queue in enumerate(waiting):
            while queue:
                chunk, phase, microbatch = queue[0]
                source = chunk - 1 if phase == "forward" else chunk + 1
                needed = Action(source, phase, microbatch) if 0 <= source <= last else None
                if needed and needed not in times:
                    break
                start = max(free[rank], times[needed][1] if needed else 0)
                free[rank] = start + durations[chunk, phase]
                times[queue.popleft()] = (start, free[rank])
        if len(times) == done:
            raise RuntimeError(f"the schedule of {ranks} ranks, {interleave} chunks and {microbatches} passes is stuck")
    return times
