"""All recipes for a model on some devices, in three steps: the tokens, the experts, and how the weights are stored.

Recipes that only say the same in other words are left out.
"""

import itertools
import math
from collections.abc import Iterator

from shardsat.recipes.recipe import Recipe
from shardsat.sharding.mesh import divisors
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure

_PLAIN = Recipe()


def token_splits(model: ModelStructure, devices: int, ranks: int, options: Options) -> Iterator[Recipe]:
    """For each way to run the ops outside the experts, the recipe that shards the weights most.

    It recomputes as little as it may. It has the speed-ups that the options allow. The microbatches, the schedule
    and the stages are left open.
    """
    least = None if options.recompute in ("auto", "none") else options.recompute
    for dp in divisors(math.gcd(model.batch, devices // ranks)):
        for tp in divisors(math.gcd(model.key_heads, rest := devices // ranks // dp)):
            if model.seq % (cp := rest // tp):
                continue
            degrees = _PLAIN.changed(dp=dp, tp=tp, pp=ranks, cp=cp, zero=3 * (dp * cp > 1), recompute=least)
            can_swap = cp > 1 and model.key_heads and model.key_heads % (cp * tp) == 0
            manners = itertools.product(
                (True, False) if tp > 1 and model.seq % (cp * tp) == 0 else (False,),
                (False, True)[: 1 + (tp > 1)],
                [
                    None,
                    *["keys"] * bool(can_swap),
                    *["ring"] * bool(options.ring_attention and cp > 1 and model.key_heads),
                ],
            )
            for sp, whole, cp_by in manners:
                overlaps = options.tp_overlap and (sp if options.target else tp > 1)
                yield degrees.changed(sp=sp, whole_vocab=whole, cp_by=cp_by, tp_overlap=overlaps)


def families(split: Recipe, model: ModelStructure, options: Options) -> list[Recipe]:
    """The same for each way to lay out the experts. None is split over more devices than attention is."""
    if not model.experts or options.experts != "all-to-all":
        return [split]
    speed_ups = {"ep_overlap": options.ep_overlap, "dispatcher": "deepep" if options.dispatcher == "deepep" else None}
    return [
        split.changed(ep=ep, etp=None if etp == split.tp else etp, **(speed_ups if ep > 1 else {}))
        for etp in divisors(split.tp)
        for ep in divisors(math.gcd(model.experts, split.devices // split.pp // etp))
    ]


def storages(widest: Recipe, train: bool) -> Iterator[Recipe]:
    """The recipes of its family, from the leanest on. Without training, only ZeRO-3 shards anything."""
    for_experts = widest.ep * widest.expert_tp
    for zero, shards in itertools.product((3, 2, 1) if train else (3,), reversed(divisors(widest.dp))):
        group = shards * widest.cp
        if group * widest.tp % for_experts == 0 and (group > 1 or widest.tp > for_experts):
            yield widest.changed(zero=zero, zero_group=group if shards < widest.dp else None)
    yield widest.changed(zero=0)


def with_microbatches(recipe: Recipe, batch: int, count: int) -> Recipe:
    return recipe.changed(micro_batch=batch // recipe.dp // count if count > 1 else None)
