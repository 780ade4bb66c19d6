"""All recipes for a job on some devices, from the fastest on, by the estimates of their templates."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.cost.model import CostModel
from shardsat.pipeline.passes import in_flight_at_first_turn
from shardsat.planning.job.candidates import Schedules
from shardsat.planning.job.relaxations import Sketches
from shardsat.recipes.recipe import Recipe, Sizes
from shardsat.relaxation import resources
from shardsat.relaxation.skeleton import stretched
from shardsat.relaxation.templates import AXES, Manner, Templates
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.step.program import Pipeline
from shardsat.step.stages import even_stages, fewest_layers, layers_by_rank, stages_of

# A recipe is given stages of its own only if they gain this much.
_WORTH_SAYING = 0.002


class Estimated(NamedTuple):
    recipe: Recipe
    nanoseconds: float
    peak: float


class _Degrees(NamedTuple):
    pp: int
    microbatches: int
    dp: int
    cp: int
    tp: int
    ep: int


Opening = Callable[[], Iterator[tuple[float, Any]]]
"""Gives what a group of recipes consists of: smaller groups or single recipes, each with the least that it may take."""


class Allowed(NamedTuple):
    """Which recipes to look at."""

    recipe: Callable[[Recipe], bool] = lambda _: True
    whole_vocab: bool = False
    layers_in_every_stage: bool = False


class RecipeSearch:
    def __init__(
        self,
        sketches: Sketches,
        sizes: Sizes,
        devices: int,
        schedules: Schedules,
        options: Options,
        allowed: Allowed | None = None,
    ) -> None:
        self.unseen_bytes = 0.0
        """Added to each estimate of memory. The caller raises it when a recipe that seemed to fit did not."""
        self._allowed = allowed or Allowed()
        self._sketches = sketches
        self.sizes = sizes
        self._devices = devices
        self._schedules = schedules
        self._options = options
        counts = sorted({count for _, count in schedules if 1 < count < sizes.batch})
        self._tried_count = counts[0] if counts else 1
        """The templates' microbatches. With several, they have the ops that add up gradients."""
        self._problem_for = functools.cache(self._template_problem)
        self._templates = Templates(self._problem_for, sketches.hops)
        self._blocks = np.array(stretched(self._problem_for("data").schedule.program, sketches.short.repeats))
        self._counts = np.bincount(self._blocks)
        self._weights = functools.cache(self._weights_usage)
        self._interleavings = functools.cache(self._list_interleavings)
        self._serials = itertools.count()
        self._heap: list[tuple[float, int, Opening | Estimated]] = []
        self._push(self._open_all())

    def next_below(self, nanoseconds: float, keep_going: Callable[[], bool]) -> Estimated | None:
        """The fastest that was not given yet and seems to fit, if it takes less than that."""
        while self._heap and self._heap[0][0] < nanoseconds and keep_going():
            entry = heapq.heappop(self._heap)[2]
            if not isinstance(entry, Estimated):
                self._push(entry())
            elif self._fits(entry.peak):
                return entry
        return None

    @property
    def least_left(self) -> float:
        """No recipe that was not given yet has a lower estimate."""
        return self._heap[0][0] if self._heap else math.inf

    def _push(self, entries: Iterator[tuple[float, Any]]) -> None:
        for least, entry in entries:
            heapq.heappush(self._heap, (least, next(self._serials), entry))

    def _fits(self, peak: Any) -> Any:
        return peak + self.unseen_bytes <= (self._options.memory or math.inf)

    def _template_problem(self, job: str) -> Problem:
        batch, seq, heads, *_ = self.sizes
        size = {"data": batch // self._tried_count, "keys": seq}.get(job, heads)
        least = next(iter(divisors(math.gcd(size, self._devices))[1:]), 1)
        return self._sketches.short_problem(self._tried_count, self._options.train, Mesh(x=least))

    def _open_all(self) -> Iterator[tuple[float, Opening]]:
        groups: dict[Manner, list[_Degrees]] = {}
        for degrees in self._all_degrees():
            for manner in self._manners(degrees):
                groups.setdefault(manner, []).append(degrees)
        for manner, own in groups.items():
            yield 0, functools.partial(self._open_manner, manner, own)

    def _all_degrees(self) -> Iterator[_Degrees]:
        batch, seq, heads, experts, _ = self.sizes
        splits_experts = experts and self._options.experts == "all-to-all"
        for pp, count in self._schedules:
            for dp in divisors(math.gcd(batch // count, self._devices // pp)):
                rest = self._devices // pp // dp
                for tp in divisors(math.gcd(heads, rest)):
                    for ep in divisors(math.gcd(experts, dp * rest) if splits_experts else 1):
                        if seq % (rest // tp) == 0:
                            yield _Degrees(pp, count, dp, rest // tp, tp, ep)

    def _manners(self, degrees: _Degrees) -> Iterator[Manner]:
        _, _, dp, cp, tp, ep = degrees
        further = {cp * tp: ("cp", "tp"), tp: ("tp",), cp: ("cp",), 1: ()}.get(ep // math.gcd(ep, dp))
        recomputing = ("none", "selective", "block") if self._options.recompute == "auto" else ("none",)
        with_sp = (True, False) if tp > 1 and self.sizes.seq % (cp * tp) == 0 else (False,)
        by_keys = (False,) if cp == 1 else (False, True) if self.sizes.key_heads % (cp * tp) == 0 else (True,)
        for sp, gathers_keys, recompute in itertools.product(with_sp, by_keys, recomputing):
            experts, whole_vocab = ("ep", *(further or ())) if ep > 1 else (), self._allowed.whole_vocab and tp > 1
            manner = Manner(sp, gathers_keys, experts, recompute, whole_vocab)
            stored = (self._recipe(manner._replace(zero=zero), degrees, dp) for zero in range(4))
            if further is not None and (self._allowed == Allowed() or any(map(self._allowed.recipe, stored))):
                yield manner

    def _axis_sizes(self, degrees: _Degrees, shards: int) -> Floats:
        _, count, dp, cp, tp, ep = degrees
        experts = math.gcd(ep, shards)
        return np.array([count / self._tried_count, dp // shards, shards // experts, experts, cp, tp])

    def _costs(self, degrees: _Degrees, sizes: Floats) -> CostModel:
        axes = {"pp": degrees.pp, **dict(zip(AXES[1:], map(int, sizes[1:]), strict=True))}
        return self._sketches.costs_on(Mesh(axes), "pp" if degrees.pp > 1 else None)

    def _least_time(self, degrees: _Degrees, usage: Floats, sending: float, held: Floats) -> float:
        """With the layers shared out perfectly, under the best interleaving that may fit."""
        pp, count, *_ = degrees
        chunks, in_flight = self._interleavings(pp, count)
        passes, (resident, saved) = count + (pp - 1) / chunks, held @ self._counts / pp
        times = resources.step_time(self._counts @ usage / pp, passes, self._options.overlap)
        times = times + passes * sending * 2 * (chunks - 1 / pp)
        return float(times.min(where=self._fits(resident + saved * in_flight), initial=math.inf))

    def _list_interleavings(self, pp: int, count: int) -> tuple[Ints, Floats]:
        """With each, the microbatches that a chunk has in flight on average."""
        chunks = self._schedules[pp, count]
        return np.array(chunks), np.array([_in_flight(pp, each, count).mean() for each in chunks])

    def _held(self, manner: Manner, degrees: _Degrees, shards: int) -> Floats:
        return self._templates.overlay(manner).memory(self._axis_sizes(degrees, shards))[:2]

    def _open_manner(self, manner: Manner, group: list[_Degrees]) -> Iterator[tuple[float, Opening]]:
        sizes = np.array([self._axis_sizes(each, each.dp) for each in group])
        accumulates = np.array([each.microbatches > 1 for each in group])
        computing = self._templates.overlay(manner).compute(sizes, accumulates, once_a_step=False)
        for degrees, usage, total in zip(group, computing, computing[:, self._blocks].sum(axis=(1, 2)), strict=True):
            pp, count, *_ = degrees
            yield (
                (count + (pp - 1) / self._schedules[pp, count][-1]) * total / pp,
                functools.partial(self._open_degrees, manner, degrees, usage),
            )

    def _open_degrees(self, manner: Manner, degrees: _Degrees, usage: Floats) -> Iterator[tuple[float, Opening]]:
        sizes, overlay = self._axis_sizes(degrees, degrees.dp), self._templates.overlay(manner)
        held = self._held(manner._replace(zero=3), degrees, degrees.dp)
        if self._least_time(degrees, usage, 0, held) < math.inf:
            costs = self._costs(degrees, sizes)
            usage = usage + overlay.traffic(sizes, costs, of_weights=False)
            sending = overlay.sending(sizes, costs) if degrees.pp > 1 else 0
            opening = functools.partial(self._open_storages, manner, degrees, usage, sending)
            yield self._least_time(degrees, usage, sending, held), opening

    def _open_storages(
        self, manner: Manner, degrees: _Degrees, usage: Floats, sending: int
    ) -> Iterator[tuple[float, Opening]]:
        _, _, dp, cp, _, ep = degrees
        groups = [each for each in divisors(dp)[::-1] if each % math.gcd(ep, dp) == 0 and each * cp > 1]
        for zero in range(4) if self._options.train else (0, 3):
            stored = manner._replace(zero=zero)
            alike = stored._replace(gathers_keys=True, recompute="none")  # Neither changes how weights travel.
            for shards in groups if zero else [dp]:
                held = self._held(stored, degrees, shards)
                if self._least_time(degrees, usage, sending, held) == math.inf:
                    break
                if not self._allowed.recipe(self._recipe(stored, degrees, shards)):
                    continue
                total = usage + self._weights(alike, degrees._replace(microbatches=1), shards)
                opening = functools.partial(self._open_stages, stored, degrees, shards, total, sending)
                yield self._least_time(degrees, total, sending, held), opening

    def _weights_usage(self, manner: Manner, degrees: _Degrees, shards: int) -> Floats:
        sizes, overlay = self._axis_sizes(degrees, shards), self._templates.overlay(manner)
        updating: Floats = overlay.compute(sizes[None], np.ones(1, dtype=np.bool_), once_a_step=True)[0]
        return updating + overlay.traffic(sizes, self._costs(degrees, sizes), of_weights=True)

    def _open_stages(
        self, manner: Manner, degrees: _Degrees, shards: int, usage: Floats, sending: int
    ) -> Iterator[tuple[float, Estimated]]:
        pp, count, *_ = degrees
        memory = self._templates.overlay(manner).memory(self._axis_sizes(degrees, shards)).T
        usage, memory = usage[self._blocks], memory[self._blocks]
        if pp == 1:
            time = float(resources.step_time(usage.sum(axis=0), count, self._options.overlap))
            peak = (memory[:, 1].cumsum() + memory[:, 2]).max() + memory[:, 0].sum()
            yield time, Estimated(self._recipe(manner, degrees, shards), time, peak)
            return
        blocks = self._sketches.blocks
        for chunks in self._schedules[pp, count]:
            times, peaks = self._by_rank_and_layers(Pipeline(pp, chunks), count, usage, memory, sending)
            times, ranks = np.where(self._fits(peaks), times, np.inf), np.arange(pp)
            given = self._options.stages
            layers = layers_by_rank(Pipeline(pp, chunks, given or even_stages(blocks, pp, chunks)))
            fewest = [chunks] * pp if self._allowed.layers_in_every_stage else fewest_layers(blocks, pp, chunks)
            if sum(fewest) > blocks.layers:
                continue
            balanced, is_short = _balanced(times, fewest, blocks.layers), np.less(layers, fewest).any()
            gains = times[ranks, balanced].max() < (1 - _WORTH_SAYING) * times[ranks, layers].max()
            if not given and (gains or is_short):
                layers, given = balanced, stages_of(balanced, chunks)
            if (time := float(times[ranks, layers].max())) < math.inf:
                recipe = self._recipe(manner, degrees, shards, interleave=chunks, stages=given)
                if self._allowed.recipe(recipe):
                    yield time, Estimated(recipe, time, peaks[ranks, layers].max())

    def _by_rank_and_layers(
        self, pipeline: Pipeline, count: int, usage: Floats, memory: Floats, sending: int
    ) -> tuple[Floats, Floats]:
        """Time and memory. Each layer counts as their average."""
        (ranks, chunks, _), blocks = pipeline, self._sketches.blocks
        layers, inner = np.arange(blocks.layers + 1), slice(blocks.opens, len(usage) - blocks.closes)
        ends = np.zeros((ranks, 2))
        ends[0, 0], ends[-1, 1] = blocks.opens, blocks.closes
        used = (ends @ usage[[0, -1]])[:, None] + layers[:, None] * usage[inner].mean(axis=0)
        cuts = 2 * chunks - (np.arange(ranks) == 0) - (np.arange(ranks) == ranks - 1)
        used[:, :, resources.MOVES] += cuts[:, None] * sending
        in_flight = _in_flight(ranks, chunks, count)
        resident, saved, working = memory[inner].mean(axis=0)
        at_the_ends = ends @ memory[[0, -1], 0] + (ends * in_flight[:, [0, -1]]) @ memory[[0, -1], 1]
        working = np.maximum(working, (ends * memory[[0, -1], 2]).max(axis=1))
        peaks = (at_the_ends + working)[:, None] + np.outer(resident + saved * in_flight.mean(axis=1), layers)
        return resources.step_time(used, count + (ranks - 1) / chunks, self._options.overlap), peaks

    def _recipe(self, manner: Manner, degrees: _Degrees, shards: int, **chunks: Any) -> Recipe:
        pp, count, dp, cp, tp, ep = degrees
        recompute = manner.recompute if self._options.recompute == "auto" else self._options.recompute
        could_swap = self.sizes.key_heads and self.sizes.key_heads % (cp * tp) == 0
        return Recipe(
            dp=dp, tp=tp, pp=pp, cp=cp, ep=ep, sp=manner.sp, zero=manner.zero, whole_vocab=manner.whole_vocab,
            zero_group=shards * cp if shards < dp else None,
            micro_batch=self.sizes.batch // dp // count if count > 1 else None,
            recompute=None if recompute == "none" else recompute,
            cp_by="keys" if manner.gathers_keys and could_swap else None, **chunks,
        )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _in_flight(ranks: int, interleave: int, microbatches: int) -> Ints:
    """By rank and chunk."""
    return np.array([in_flight_at_first_turn(ranks, interleave, microbatches, rank) for rank in range(ranks)])


def _balanced(times: Floats, fewest: list[int], layers: int) -> list[int]:
    """`times` is by rank and count of layers. Each further layer goes to the rank that then takes least."""
    further = np.where(np.arange(layers + 1) > np.array(fewest)[:, None], times, np.nan)
    taken = np.argsort(further, axis=None, kind="stable")[: layers - sum(fewest)] // (layers + 1)
    return list((fewest + np.bincount(taken, minlength=len(fewest))).tolist())
