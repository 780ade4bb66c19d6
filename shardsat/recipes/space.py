"""All recipes for a model on some devices."""

import itertools
import math
from collections.abc import Iterator

from shardsat.recipes.recipe import Recipe
from shardsat.sharding.mesh import divisors
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure

_PLAIN = Recipe()


def families(model: ModelStructure, devices: int, ranks: int, microbatches: int, options: Options) -> Iterator[Recipe]:
    """For each way to run the ops, the recipe that shards the weights most.

    It recomputes as little as it may. Interleaving and stages are left open.
    Recipes that only say the same in other words are left out.
    """
    least = None if options.recompute in ("auto", "none") else options.recompute
    for dp in divisors(math.gcd(model.batch // microbatches, devices // ranks)):
        for tp in divisors(math.gcd(model.key_heads, rest := devices // ranks // dp)):
            if model.seq % (cp := rest // tp):
                continue
            micro_batch = model.batch // dp // microbatches if microbatches > 1 else None
            degrees = _PLAIN.changed(
                dp=dp, tp=tp, pp=ranks, cp=cp, micro_batch=micro_batch, zero=3 * (dp * cp > 1), recompute=least
            )
            can_swap = cp > 1 and model.key_heads and model.key_heads % (cp * tp) == 0
            manners = itertools.product(
                (True, False) if tp > 1 and model.seq % (cp * tp) == 0 else (False,),
                (False, True)[: 1 + (tp > 1)],
                (None, "keys") if can_swap else (None,),
                _with_experts(degrees, model.experts * (options.experts == "all-to-all")),
            )
            yield from (
                recipe.changed(sp=sp, whole_vocab=whole_vocab, cp_by=cp_by)
                for sp, whole_vocab, cp_by, recipe in manners
            )


def recomputing(recipe: Recipe, layers: int, options: Options) -> list[Recipe]:
    """The same with each further way to recompute, or with one more layer a chunk. Those only add ops and moves."""
    if options.recompute != "auto" or (recipe.recompute and not recipe.recompute_layers):
        return []
    ways = [] if recipe.recompute else [recipe.changed(recompute=each) for each in ("selective", "block")]
    more = (recipe.recompute_layers or 0) + 1
    return ways + [recipe.changed(recompute="block", recompute_layers=more)] * (more * recipe.pp < layers)


def _with_experts(recipe: Recipe, experts: int) -> Iterator[Recipe]:
    """The group of ZeRO decides how many of the data-parallel devices split the experts."""
    for ep in divisors(math.gcd(experts, recipe.devices // recipe.pp) if experts else 1):
        widest = {math.gcd(ep, shards): shards for shards in divisors(recipe.dp)}
        grouped = (_sharded_over(recipe.changed(ep=ep), recipe.zero, shards) for shards in widest.values())
        yield from (each for each in grouped if each.expert_axes is not None)


def storages(widest: Recipe, train: bool) -> Iterator[Recipe]:
    """The recipes of its family, from the leanest on. Without training, only ZeRO-3 shards anything."""
    experts, most = widest.stage_sizes["ep"], widest.shards
    for zero, shards in itertools.product((3, 2, 1) if train else (3,), reversed(divisors(widest.dp))):
        if math.gcd(widest.ep, shards) == experts and (shards * widest.cp > 1 or shards == most < widest.dp):
            yield _sharded_over(widest, zero, shards)
    if most == widest.dp:
        yield widest.changed(zero=0)


def _sharded_over(recipe: Recipe, zero: int, shards: int) -> Recipe:
    return recipe.changed(zero=zero, zero_group=shards * recipe.cp if shards < recipe.dp else None)
