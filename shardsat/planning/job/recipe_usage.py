"""The least that a recipe's blocks use, from the templates of its axes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.model import CostModel
from shardsat.cost.software import SOFTWARE, Recompute
from shardsat.planning.job.job import Job
from shardsat.planning.job.short_steps import Form
from shardsat.recipes.axes import Axis
from shardsat.recipes.recipe import Recipe
from shardsat.relaxation import resources
from shardsat.relaxation.overlay import Overlay
from shardsat.relaxation.scaling import Scale
from shardsat.relaxation.templates import ANYHOW, Duty
from shardsat.relaxation.usage import KnownUsage, LeastCosts, known_passes
from shardsat.sharding.mesh import divisors
from shardsat.space.options import Overlap
from shardsat.space.overlap import hidden_shares

ROUNDED_DOWN = 1 - 1e-9


class Laid(NamedTuple):
    """A recipe's templates, and the sizes of its axes."""

    overlay: Overlay
    stand_ins: list[int]
    sizes: tuple[int, ...]
    doubt: int = 1
    """Above 1, the size of tensor axes that do not divide the weights. The bounds are then loose."""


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

        working = max(0.0, self.working[1:-1].min()) if len(blocks) > 2 else 0.0
        used = np.eye(resources.COUNT)[blocks.any(axis=0) | self.cut.any(axis=0)]
        return KnownUsage(*known_passes(blocks, overlap, at)[:2], tuple(map(at, used)), working, rounding)


def as_for_weights(recipe: Recipe) -> Recipe:
    """Without what cannot spare a weight a move, so that more recipes share the work."""
    return recipe.changed(cp_by="keys", tp_overlap=False, ep_overlap=False)


class RecipeUsages:
    def __init__(self, job: Job) -> None:
        self._job, self._moves = job, job.relaxations.moves
        self._software = SOFTWARE[job.options.software]
        self._overlays = functools.cache(self._overlay)
        self._of_weights = functools.cache(self._weights_usage)
        self._of_ops = functools.cache(self._ops_usage)
        self._of_all_layers = functools.lru_cache(maxsize=1024)(self._whole_usage)

    def laid(self, recipe: Recipe, form: Form, zero: int = 0, experts_anyhow: bool = False) -> Laid:
        axes, key_heads = recipe.axes, self._job.structure.key_heads
        context = "heads" if recipe.context_way(key_heads) == "heads" else "keys"
        duties = _duties(axes, context, recipe.sp, recipe.regathers, recipe.whole_vocab, zero, experts_anyhow)
        overlaps = (*recipe.speed_ups, *["ep_overlap"] * (experts_anyhow and self._job.options.ep_overlap))
        overlay, stand_ins = self._overlays(
            form, recipe.recompute or "none", duties, recipe.pp > 1, hidden_shares(overlaps, self._software)
        )
        if (doubt := overlay.doubt(_sizes(axes))) > 1 and self._job.structure.experts and not experts_anyhow:
            return self.laid(recipe, form, zero, experts_anyhow=True)._replace(doubt=doubt)  # It may be theirs alone.
        return Laid(overlay, stand_ins, _sizes(axes), doubt)

    def _overlay(
        self, form: Form, recompute: Recompute, duties: tuple[Duty, ...], is_cut: bool, hidden: tuple[float, ...]
    ) -> tuple[Overlay, list[int]]:
        primes = tuple(dict.fromkeys(each.size for each in reversed(duties)))[::-1]
        templates, stand_ins = self._job.relaxations.steps.templates(form, recompute, primes)
        return Overlay(templates, duties, is_cut, hidden), stand_ins

    def unsplit(self, form: Form, recompute: Recompute, is_cut: bool) -> Laid:
        return Laid(*self._overlays(form, recompute, (), is_cut, hidden_shares((), self._software)), ())

    def costs(self, recipe: Recipe) -> CostModel:
        return self._job.relaxations.costs_on(recipe.mesh, "pp" if recipe.pp > 1 else None)

    def scale(self, overlay: Overlay, recipe: Recipe, microbatches: int) -> Scale:
        batch, devices = self._job.structure.batch // microbatches, recipe.devices // recipe.pp
        return overlay.step.scaling.at(batch, devices, recipe.position_groups)

    def _exactly(self, recipe: Recipe, zero: int) -> tuple[Laid, Scale]:
        count = recipe.microbatches(self._job.structure.batch)
        laid = self.laid(recipe, self._job.relaxations.steps.form(recipe.pp, count), zero)
        return laid, self.scale(laid.overlay, recipe, count)

    def of(self, recipe: Recipe) -> Usage:
        if not (count := recipe.recompute_layers):
            return self._of_all_layers(recipe)
        if recipe.pp > 1:  # Which layers they are depends on the stages.
            return self.with_any_layers(recipe)(count)
        (none, whole), start = self._extremes(recipe), int(self._job.structure.blocks.opens)
        first, blocks, working = slice(start, start + count), none.blocks.copy(), none.working.copy()
        blocks[first], working[first] = whole.blocks[first], whole.working[first]
        return Usage(blocks, none.cut, working)

    def with_any_layers(self, recipe: Recipe) -> Callable[[int], Usage]:
        """The least, by how many layers of each chunk are recomputed. Its memory never rises with that number.

        Each counts as the usual one, and any that adds less makes up.
        """
        (none, whole), structure = self._extremes(recipe), self._job.structure.blocks
        blocks, layers = none.blocks.copy(), slice(int(structure.opens), len(none.blocks) - structure.closes)
        changes = (whole.blocks - none.blocks)[layers]
        usual = np.median(changes, axis=0)
        usual[..., resources.MEMORY] = usual[..., resources.MEMORY].clip(max=0)
        blocks[layers] += np.minimum(0, changes - usual)
        usual[resources.STASH] /= ROUNDED_DOWN**2
        least = Usage(blocks, none.cut, np.minimum(none.working, whole.working))
        return lambda count: least.plus_for_each_chunk(count * usual)

    def _extremes(self, recipe: Recipe) -> list[Usage]:
        return [self._of_all_layers(recipe.changed(recompute=each, recompute_layers=None)) for each in (None, "block")]

    def _whole_usage(self, recipe: Recipe) -> Usage:
        """Where a size does not divide, a tensor is larger than the templates have it."""
        (overlay, stand_ins, sizes, _), scale = self._exactly(recipe, recipe.zero)
        usage = self._of_ops(recipe.changed(zero=0, zero_group=None, etp=recipe.expert_tp))
        of_weights = self._exactly(as_for_weights(recipe).changed(recompute=None), recipe.zero)[0]
        blocks = usage.blocks + self._of_weights(of_weights.overlay, sizes, self.costs(recipe))[of_weights.stand_ins]
        blocks += overlay.host_work(sizes, scale.ratios, of_weights=False)[stand_ins] * ROUNDED_DOWN
        lasting = overlay.lasting(sizes, scale.ratios[None])[0]
        blocks[:, resources.MEMORY] = lasting.T[stand_ins] * ROUNDED_DOWN
        working = overlay.working(sizes, scale.ratios, lasting[1])
        return Usage(blocks, usage.cut, working[stand_ins] * ROUNDED_DOWN)

    def _ops_usage(self, recipe: Recipe) -> Usage:
        """What all of its family use: the ops, the activations' moves and the sends."""
        ((overlay, stand_ins, sizes, _), scale), costs = self._exactly(recipe, 0), self.costs(recipe)
        usage = overlay.compute([sizes], scale.ratios[None])[0]
        usage += overlay.moves(False).by_routes(self._moves, costs, sizes, scale)
        count = recipe.microbatches(self._job.structure.batch)
        cut = overlay.cut(self._moves, costs, scale, count) if recipe.pp > 1 else np.zeros(resources.COUNT)
        return Usage(usage[stand_ins] * ROUNDED_DOWN, np.array([cut, cut]), np.zeros(len(stand_ins)))

    def _weights_usage(self, overlay: Overlay, sizes: tuple[int, ...], costs: CostModel) -> Floats:
        """The update, and the moves of weights and gradients."""
        scale = (scaling := overlay.step.scaling).at(scaling.batch, costs.mesh.devices)
        usage: Floats = overlay.compute([sizes], scale.ratios[None], once_a_step=True)[0]
        usage += overlay.host_work(sizes, scale.ratios, of_weights=True)
        return (usage + overlay.moves(True).by_routes(self._moves, costs, sizes, scale)) * ROUNDED_DOWN


@functools.lru_cache(maxsize=2**16)
def _duties(
    axes: tuple[Axis, ...], context: str, sp: bool, regathers: bool, whole_vocab: bool, zero: int, experts_anyhow: bool
) -> tuple[Duty, ...]:
    def duty(axis: Axis) -> Duty:
        prime, in_experts = divisors(axis.size)[1], ANYHOW if experts_anyhow else axis.in_experts
        if axis.degree == "tp":
            return Duty(
                "sequence" if sp else "tensor", prime, in_experts, regathers, whole_vocab, zero * (not in_experts)
            )
        return Duty(
            context if axis.degree == "cp" else "data",
            prime,
            in_experts,
            regathers,
            zero=zero * (axis.degree != "replica"),
        )

    return tuple(map(duty, axes))


@functools.lru_cache(maxsize=2**14)
def _sizes(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(each.size for each in axes)
