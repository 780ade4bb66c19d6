"""The least that a recipe's blocks use, from the templates of its axes."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.model import CostModel
from shardsat.planning.job.job import Job
from shardsat.recipes.recipe import Recipe
from shardsat.relaxation import resources
from shardsat.relaxation.templates import Duty, Overlay
from shardsat.relaxation.usage import KnownUsage, LeastCosts
from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import divisors
from shardsat.space.options import Overlap
from shardsat.step.program import Recompute

_ROUNDOFF = 1e-9


class Laid(NamedTuple):
    """A recipe's templates, and the sizes of its axes."""

    overlay: Overlay
    stand_ins: list[int]
    sizes: Floats


class Usage(NamedTuple):
    blocks: Floats
    """By block of the whole model, and by resource."""
    cut: Floats
    """For the start and the end of a chunk, by resource."""
    working: Floats
    """By block, the most bytes that it holds beyond what is saved."""

    def plus_for_each_chunk(self, amounts: Floats) -> "Usage":
        """The first chunk starts at no cut, but it always has the first block."""
        blocks, cut = self.blocks.copy(), self.cut.copy()
        blocks[0] += amounts
        cut[0] += amounts
        return self._replace(blocks=blocks, cut=cut)

    def known(self, overlap: Overlap, rounding: float) -> KnownUsage:
        blocks = self.blocks.copy()
        blocks[-1, resources.RESIDENT] += self.working[-1]

        def at(prices: Floats) -> LeastCosts:
            return LeastCosts(prices, blocks @ prices, tuple((self.cut @ prices).tolist()))

        forward, backward = map(at, resources.pass_prices(overlap))
        working = max(0.0, self.working[1:-1].min()) if len(blocks) > 2 else 0.0
        return KnownUsage((forward, backward), tuple(map(at, np.eye(resources.COUNT))), working, rounding)


class RecipeUsages:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._compute: dict[tuple[Overlay, bytes], Floats] = {}
        self._overlays = functools.cache(self._overlay)
        self._of_weights = functools.cache(self._weights_usage)
        self._of_ops = functools.cache(self._ops_usage)
        self._held = functools.cache(self._memory)

    def _laid(self, recipe: Recipe, zero: int) -> Laid:
        sizes, model = recipe.stage_sizes, self._job.structure
        count = recipe.microbatches(model.batch)
        # The templates have few microbatches, unless a microbatch is one example, which changes some ops.
        tried = count if count == model.batch else _least_prime(count)
        swaps = recipe.cp > 1 and recipe.cp_by != "keys" and model.key_heads % (recipe.cp * recipe.tp) == 0
        overlay, stand_ins = self._overlays(
            (recipe.pp > 1, tried, recipe.recompute or "none"),
            tuple(map(_least_prime, sizes.values())),
            "heads" if swaps else "keys",
            recipe.sp,
            recipe.whole_vocab,
            recipe.expert_axes or () if recipe.ep > 1 else (),
            zero,
        )
        return Laid(
            overlay,
            stand_ins,
            np.array(
                [
                    count / tried,
                    *sizes.values(),
                    self._job.relaxations.queue_excess(tried, count) if model.experts else 1,
                ]
            ),
        )

    def _overlay(
        self,
        step: tuple[bool, int, Recompute],
        primes: tuple[int, ...],
        context: str,
        sp: bool,
        whole_vocab: bool,
        experts: Axes,
        zero: int,
    ) -> tuple[Overlay, list[int]]:
        (is_cut, tried, recompute), model = step, self._job.structure
        distinct = tuple(dict.fromkeys(each for each in reversed(primes) if each > 1))[::-1]
        templates, stand_ins = self._job.relaxations.templates(1 + is_cut, tried, recompute, distinct)
        # What an axis of one device would do has no effect, so it does what is likeliest to be needed anyway.
        examples, positions = _least_prime(model.batch // tried), _least_prime(model.seq)
        replica, dp, ep, cp, tp = primes
        duties = (
            Duty("data", examples),
            Duty("data", replica if replica > 1 else examples),
            Duty("data", dp if dp > 1 else examples, zero=zero),
            Duty("data", ep, splits_experts=ep > 1, regathers=sp and ep > 1, zero=zero * (ep > 1)),
            Duty(context, cp if cp > 1 else positions, "cp" in experts, sp, zero=zero),
            Duty("sequence" if sp else "tensor", tp, "tp" in experts, sp, whole_vocab),
        )
        return templates.overlay(duties, is_cut), stand_ins

    def compute_times(self, recipes: list[Recipe]) -> Floats:
        """Of one microbatch through the whole model. Many at once take little longer than one."""
        laid = [self._laid(each, 0) for each in recipes]
        missing: dict[Overlay, dict[bytes, Floats]] = defaultdict(dict)
        for overlay, _, sizes in laid:
            if (overlay, sizes.tobytes()) not in self._compute:
                missing[overlay][sizes.tobytes()] = sizes
        for overlay, rows in missing.items():
            usages = overlay.compute(np.array(list(rows.values())), once_a_step=False) * (1 - _ROUNDOFF)
            self._compute |= {(overlay, key): usage for key, usage in zip(rows, usages, strict=True)}
        return np.array(
            [self._compute[overlay, sizes.tobytes()][stand_ins].sum() for overlay, stand_ins, sizes in laid]
        )

    def optimism(self, recipe: Recipe) -> float:
        overlay, _, sizes = self._laid(recipe, 0)
        return overlay.optimism(sizes)

    def _costs(self, recipe: Recipe) -> CostModel:
        return self._job.relaxations.costs_on(recipe.mesh, "pp" if recipe.pp > 1 else None)

    def of_family(self, widest: Recipe) -> Usage:
        """What all of its recipes use: the ops, the activations' moves and the sends."""
        if not widest.recompute_layers:
            return self._of_ops(widest)
        none, whole = (self._of_ops(each) for each in _extremes(widest))
        return none.plus_for_each_chunk(
            widest.recompute_layers * self._of_layers(whole.blocks - none.blocks).min(axis=0)
        )

    def _of_layers(self, by_block: Floats) -> Floats:
        blocks = self._job.structure.blocks
        return by_block[int(blocks.opens) : len(by_block) - blocks.closes]

    def _ops_usage(self, widest: Recipe) -> Usage:
        self.compute_times([widest])
        (overlay, stand_ins, sizes), costs = self._laid(widest, 0), self._costs(widest)
        usage = self._compute[overlay, sizes.tobytes()] + overlay.traffic(sizes, costs, of_weights=False) * (
            1 - _ROUNDOFF
        )
        cut = overlay.cut(sizes, costs) if widest.pp > 1 else np.zeros(resources.COUNT)
        return Usage(usage[stand_ins], np.array([cut, cut]), np.zeros(len(stand_ins)))

    def with_memory(self, family: Usage, recipe: Recipe) -> Usage:
        resident, saved, working = self._held(_extremes(recipe)[0] if recipe.recompute_layers else recipe)
        blocks = family.blocks.copy()
        blocks[:, resources.RESIDENT], blocks[:, resources.STASH] = resident, saved
        if not recipe.recompute_layers:
            return family._replace(blocks=blocks, working=working)
        _, less, other = self._held(_extremes(recipe)[1])
        spared = recipe.recompute_layers * self._of_layers(saved - less).max() * (1 + _ROUNDOFF)
        usage = family._replace(blocks=blocks, working=np.minimum(working, other))
        return usage.plus_for_each_chunk(-spared * np.eye(resources.COUNT)[resources.STASH])

    def _memory(self, recipe: Recipe) -> Floats:
        """Where a size does not divide, a tensor is larger than the templates have it."""
        overlay, stand_ins, sizes = self._laid(recipe, recipe.zero)
        return overlay.memory(sizes)[:, stand_ins] * (1 - _ROUNDOFF)

    def with_weights(self, usage: Usage, recipe: Recipe) -> Usage:
        """With the update, and the moves of weights and gradients."""
        # Neither of these can spare a weight a move, so recipes that differ in them share the work.
        overlay, stand_ins, sizes = self._laid(recipe.changed(recompute=None, cp_by="keys"), recipe.zero)
        weights = self._of_weights(overlay, tuple(sizes[1:-1].tolist()), self._costs(recipe))
        return usage._replace(blocks=usage.blocks + weights[stand_ins])

    @staticmethod
    def _weights_usage(overlay: Overlay, stage_sizes: tuple[float, ...], costs: CostModel) -> Floats:
        sizes = np.array([1, *stage_sizes, 1])
        usage: Floats = overlay.compute(sizes[None], once_a_step=True)[0] + overlay.traffic(
            sizes, costs, of_weights=True
        )
        return usage * (1 - _ROUNDOFF)


def _extremes(recipe: Recipe) -> tuple[Recipe, Recipe]:
    """With no layer recomputed, and with all."""
    return recipe.changed(recompute=None, recompute_layers=None), recipe.changed(recompute_layers=None)


@functools.cache
def _least_prime(number: int) -> int:
    return next(iter(divisors(number)[1:]), 1)
