"""Rough bounds on many recipes at once, under all counts of microbatches. Most recipes never need a closer look.

Usages are for one microbatch, by block of the shortened model and by resource. The axis before those is the count's.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.software import Recompute
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.planning.job.job import Job
from shardsat.planning.job.recipe_usage import ROUNDED_DOWN, Laid, RecipeUsages, as_for_weights
from shardsat.planning.job.short_steps import Form
from shardsat.recipes.recipe import Recipe
from shardsat.relaxation import resources
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.overlay import Overlay
from shardsat.relaxation.scaling import Scale

# A layer with less than this share of the usual one's weights could fit where those do not.
_LIGHT = 0.5


class Screened(NamedTuple):
    """The last axis is the count's."""

    bounds: Floats
    estimates: Floats
    totals: Floats
    """How long all ranks together are busy, for each microbatch."""


class Way(NamedTuple):
    """To recompute."""

    recompute: Recompute | None
    layers: int | None = None
    """If given, at least so many of each chunk."""


class Screen:
    """For one depth of pipeline, and counts of microbatches that share a rough form."""

    def __init__(self, job: Job, usages: RecipeUsages, form: Form, bubbles: Sequence[Bubbles], known: Floats) -> None:
        """`known` has a bound for each count."""
        self._job, self._usages, self._form, self.bubbles, self._known = job, usages, form, bubbles, known
        self._layers = functools.cache(self._find_layers)
        self.ranks, self.counts = bubbles[0].ranks, np.array([each.microbatches for each in bubbles])
        self._estimated_slopes = np.array([each.estimated_slopes.min() for each in bubbles])
        self._scales = functools.cache(self._scales_of)
        self._evenly = functools.cache(self._split_evenly)
        self._of_weights = functools.cache(self._weights_usage)
        self._in_splits: dict[Recipe, Floats] = {}
        self.dividing = functools.cache(self._dividing)

    def _dividing(self, dp: int) -> "Screen":
        """For the counts whose microbatches so many devices can share."""
        kept = self._job.structure.batch // self.counts % dp == 0
        return Screen(
            self._job, self._usages, self._form, list(itertools.compress(self.bubbles, kept)), self._known[kept]
        )

    def of_splits(self, splits: Sequence[Recipe]) -> Screened:
        """By split of the tokens, whatever the experts do and however the weights are stored."""
        relaxations, has_experts = self._job.relaxations, bool(self._job.structure.experts)
        alike: dict[Overlay, list[tuple[int, Laid]]] = defaultdict(list)
        for number, split in enumerate(splits):
            laid = self._usages.laid(split, self._form, experts_anyhow=has_experts)
            if self._is_searched(laid):
                alike[laid.overlay].append((number, laid))
        found = np.full((3, len(splits), len(self.counts)), math.inf)
        for overlay, members in alike.items():
            scales = [self._scales(overlay, splits[number].dp, splits[number].position_groups) for number, _ in members]
            usage = self._compute(overlay, [each.sizes for _, each in members], np.array([each[1] for each in scales]))
            for own, (number, laid), (dividing, ratios) in zip(usage, members, scales, strict=True):
                self._in_splits[splits[number]] = own.copy()
                moving = overlay.moves(False).by_bytes(laid.sizes, dividing, relaxations.fastest_rate)
                found[:, number] = self._bounded(own + np.tensordot(ratios, moving, 1), laid, splits[number])
        return Screened(*found)

    def of_families(self, split: Recipe, families: Sequence[Recipe]) -> Screened:
        """By family, with the ops of their split."""
        found = np.full((3, len(families), len(self.counts)), math.inf)
        for number, family in enumerate(families):
            laid = self._usages.laid(family, self._form)
            if self._is_searched(laid):
                found[:, number] = self._bounded(self._in_splits[split] + self._moving(laid, family), laid, family)
        return Screened(*found)

    def of_storages(self, family: Recipe, storages: Sequence[Recipe], ways: Sequence[Way]) -> Screened:
        """By way to recompute, and by storage. The first way is the family's own."""
        overlay, stand_ins, sizes, _ = laid = self._usages.laid(family, self._form)
        ratios = self._scales(overlay, family.dp, family.position_groups)[1]
        shared = self._compute(overlay, [sizes], ratios[None])[0] + self._moving(laid, family)
        usage, limit = np.repeat(shared[None], len(storages), axis=0), self._job.options.memory or math.inf
        repeats = np.bincount(stand_ins, minlength=overlay.step.blocks)
        for own, recipe in zip(usage, storages, strict=True):
            stored, _, sizes, _ = self._usages.laid(recipe, self._form, recipe.zero)
            own[..., resources.MEMORY] = stored.lasting(sizes, ratios).transpose(0, 2, 1)
            if (own[..., resources.RESIDENT] @ repeats).min() <= limit * self.ranks:
                own += self._of_weights(as_for_weights(recipe))
        by_way = [self._recomputed(usage, laid, family, each) if at else usage for at, each in enumerate(ways)]
        return Screened(*self._bounded(np.array(by_way), laid, family, counts_memory=True))

    def _is_searched(self, laid: Laid) -> bool:
        """With no target, the search over meshes stands in for recipes that do not divide the weights."""
        return laid.doubt == 1 or self._job.options.target is not None

    def _scales_of(self, overlay: Overlay, dp: int, position_groups: int) -> tuple[tuple[Scale, ...], Floats]:
        """Those of the counts that `dp` divides, and the ratios of all."""
        batches, devices = (self._job.structure.batch // self.counts).tolist(), self._job.devices // self.ranks
        scales = [overlay.step.scaling.at(each, devices, position_groups) for each in batches]
        return tuple(each for each in scales if each.batch % dp == 0), np.array([each.ratios for each in scales])

    def _compute(self, overlay: Overlay, sizes: Sequence[tuple[int, ...]], ratios: Floats) -> Floats:
        rows = [each for each in sizes for _ in self.counts]
        adds_up = np.tile((self.counts > 1) | (self._form.microbatches == 1), len(sizes))
        usage = overlay.compute(rows, ratios.reshape(len(rows), -1), adds_up=adds_up)
        return usage.reshape(len(sizes), len(self.counts), *usage.shape[1:])

    def _moving(self, laid: Laid, family: Recipe) -> Floats:
        dividing, ratios = self._scales(laid.overlay, family.dp, family.position_groups)
        costs, moves = self._usages.costs(family), self._job.relaxations.moves
        return np.tensordot(ratios, laid.overlay.moves(False).by_rates(moves, costs, laid.sizes, dividing), 1)

    def _weights_usage(self, recipe: Recipe) -> Floats:
        overlay, _, sizes, _ = self._usages.laid(recipe, self._form, recipe.zero)
        moving = overlay.moves(True).by_rates(self._job.relaxations.moves, self._usages.costs(recipe), sizes, ())
        usage: Floats = moving[0] + overlay.host_work(sizes, np.ones(overlay.step.scaling.growths), of_weights=True)
        return usage

    def _split_evenly(self, recompute: Recompute, position_groups: int) -> Floats:
        """The ops' times and what is saved, if all of a stage's devices share everything."""
        overlay = self._usages.unsplit(self._form, recompute, self.ranks > 1).overlay
        ratios = self._scales(overlay, 1, position_groups)[1] * self.ranks / self._job.devices
        usage = self._compute(overlay, [()], ratios[None])[0]
        usage[..., resources.STASH] = overlay.lasting((), ratios)[:, 1]
        found: Floats = usage
        return found

    def _recomputed(self, usage: Floats, laid: Laid, family: Recipe, way: Way) -> Floats:
        """Recomputation adds ops, and none of those is quicker than if it were split evenly."""
        none, again = (self._evenly(each or "none", family.position_groups) for each in (None, way.recompute))
        added, usage = np.maximum(0, again - none)[..., resources.BACKWARD], usage.copy()
        if not way.layers:
            usage[..., resources.BACKWARD] += added
            usage[..., resources.BACKWARD_HOST] = again[..., resources.BACKWARD_HOST]
            usage[..., resources.STASH] = again[..., resources.STASH]
            return usage
        repeats, inner = np.bincount(laid.stand_ins), sorted(set(laid.stand_ins[1:-1])) or [0]
        held = usage[..., [resources.RESIDENT, resources.STASH]].sum(axis=-1) @ repeats
        excess = held - (self._job.options.memory or math.inf) * self.ranks
        needed = excess / np.maximum(1, usage[..., resources.STASH].max(axis=-1))
        if limit := self._job.options.memory:
            layer, layers = self._least_layer(usage * ROUNDED_DOWN, laid)
            needed = np.maximum(needed, layers - self._room(layer, limit + 1).sum(axis=-1))
        # Which rank does the work is left open, so it counts only in the total.
        usage[..., 0, resources.BACKWARD] += (np.maximum(self.ranks, needed) - 2).clip(0) * added[:, inner].min(axis=1)
        usage[..., resources.STASH] = 0
        return usage

    def _bounded(self, usage: Floats, laid: Laid, recipe: Recipe, counts_memory: bool = False) -> Floats:
        """Three arrays, as in `Screened`."""
        usage, overlap = usage * ROUNDED_DOWN, self._job.options.overlap
        whole = self._layers(laid.overlay.step.blocks, tuple(laid.stand_ins))[0] @ usage
        totals = resources.busy_time(whole, self.counts, overlap) / self.counts
        layer, layers = self._least_layer(usage, laid)
        most: Floats | int = -(-layers // self.ranks)
        if counts_memory and (limit := self._job.options.memory):
            fits = whole[..., resources.RESIDENT] + whole[..., resources.STASH] <= (limit + 1) * self.ranks
            most, totals = self._fullest(layer, layers, limit + 1), np.where(fits, totals, math.inf)
        busiest = np.where(
            most > layers, math.inf, np.minimum(most, layers) * resources.busy_time(layer, self.counts, overlap)
        )
        lines = [each.least_bounds(totals[..., at]) for at, each in enumerate(self.bubbles)]
        bounds = np.maximum(np.maximum(np.stack(lines, axis=-1), busiest), self._known)
        bounds = np.where(self._job.structure.batch // self.counts % recipe.dp, math.inf, bounds)
        estimates = np.maximum(bounds, self._estimated_slopes * totals) * laid.overlay.optimism * laid.doubt**2
        return np.array([bounds, estimates, totals])

    def _least_layer(self, usage: Floats, laid: Laid) -> tuple[Floats, int]:
        """The least that any of the heavy ones uses, and how many they are."""
        repeats, heavy = self._layers(laid.overlay.step.blocks, tuple(laid.stand_ins))
        return usage[..., heavy, :].min(axis=-2) if heavy else 0 * usage[..., 0, :], int(repeats[heavy].sum())

    def _find_layers(self, blocks: int, stand_ins: tuple[int, ...]) -> tuple[Floats, list[int]]:
        """By block, how many it stands for. And the inner blocks that are not light."""
        overlay = self._usages.unsplit(self._form, self._least, self.ranks > 1).overlay
        weights, inner = overlay.lasting((), np.ones((1, overlay.step.scaling.growths)))[0, 0], list(stand_ins[1:-1])
        least = _LIGHT * np.median(weights[inner]) if inner else 0
        heavy = sorted({each for each in inner if weights[each] >= least} - {stand_ins[0], stand_ins[-1]})
        return np.bincount(stand_ins, minlength=blocks).astype(np.float64), heavy

    @property
    def _least(self) -> Recompute:
        return "none" if self._job.options.recompute == "auto" else self._job.options.recompute

    def _fullest(self, layer: Floats, layers: int, limit: int) -> Floats:
        """The most layers that some rank must take, since those before it have no room for more."""
        room = np.minimum(layers, self._room(layer, limit))
        left = layers - (room.cumsum(axis=-1) - room)
        most: Floats = np.ceil(left / np.arange(self.ranks, 0, -1)).max(axis=-1)
        return np.where(room.sum(axis=-1) < layers, layers + 1, most)

    def _room(self, layer: Floats, limit: int) -> Floats:
        """By rank, for how many such layers."""
        each = layer[..., resources.RESIDENT, None] + layer[..., resources.STASH, None] * self._in_flight
        room: Floats = limit // np.maximum(1, each)
        return room

    @functools.cached_property
    def _in_flight(self) -> Floats:
        """By count and rank. With the ranks in some order, no schedule has a chunk with fewer."""
        plain = functools.cache(lambda count: OneFOneB(self.ranks, 1, count).in_flight)
        return np.array([plain(min(count, self.ranks)) for count in self.counts.tolist()])
