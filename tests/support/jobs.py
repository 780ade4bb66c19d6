"""Random small transformers, and the recipes for them, listed plainly."""

import itertools
import random
import warnings

import shardsat
from shardsat.cost.hardware import Hardware
from shardsat.recipes.targets import TARGETS
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure


def random_model(seed, experts=False):
    draw = random.Random(seed)
    heads = draw.choice([4, 8])
    dims = {"hidden": 32 * heads, "heads": heads, "feed_forward": draw.choice([256, 384]), "vocabulary": 1024}
    dims |= {"key_heads": draw.choice([2, 4])} | ({"experts": draw.choice([2, 4])} if experts else {})
    sizes = {"batch": draw.choice([8, 24, 48]), "seq": draw.choice([64, 128]), "layers": draw.choice([3, 4, 6])}
    return shardsat.load_model("llama3-8b", train=True, dims=dims, **sizes), dims | sizes


def runnable_recipes(graph, devices, target, interleaves=(1, 2)):
    """With even stages."""
    sizes, counts = ModelStructure(graph), range(1, devices + 1)
    layers, options = sizes.blocks.layers, Options.checked(Hardware.load("h100"), train=True, target=target)
    for dp, tp, pp, cp in itertools.product(counts, repeat=4):
        if dp * tp * pp * cp != devices or sizes.batch % dp:
            continue
        ways = {
            "zero": [{}]
            + [
                {"zero": zero, "zero_group": cp * group if group < dp else None}
                for zero in (1, 2, 3)
                for group in counts
                if dp % group == 0 and cp * group > 1
            ],
            "sp": [{"sp": sp} for sp in (False, True)[:tp]],
            "cp_by": [{"cp_by": way} for way in ("heads", "keys")] if cp > 1 else [{}],
            "ep": [{"ep": ep} for ep in counts if ep == 1 or sizes.experts],
            "micro_batch": [{"micro_batch": size} for size in range(1, 49) if sizes.batch // dp % size == 0],
            "recompute": [{"recompute": way} for way in ("none", "selective", "block")]
            + [{"recompute": "block", "recompute_layers": 1}] * (2 * pp <= layers),
            "interleave": [{"interleave": each} for each in interleaves if each == 1 or 1 < pp <= layers / each],
        }
        degrees = {
            "dp": dp,
            "tp": tp,
            "pp": pp,
            "cp": cp,
            "whole_vocab": tp > 1 and not TARGETS[target].splits_vocabulary,
        }
        for choice in itertools.product(*ways.values()):
            keys = degrees | {key: value for each in choice for key, value in each.items()}
            if pp <= layers:
                recipe = shardsat.Recipe(**keys)
                if not any(recipe.faults(sizes)) and not any(TARGETS[target].faults(recipe, sizes, options)):
                    yield recipe


def random_jobs(target, count, experts=False):
    """Each is a model's sizes and a plan. Every eighth plan is searched for, and the others are random recipes."""
    for seed in range(count):
        draw = random.Random(seed)
        (graph, sizes), devices = random_model(seed, experts and seed % 3 == 2), draw.choice([2, 4, 6, 8, 12, 16])
        with warnings.catch_warnings(action="ignore", category=shardsat.Notice):
            if recipes := list(runnable_recipes(graph, devices, target)):
                if seed % 8 == 0:
                    yield sizes, shardsat.plan(graph, devices=devices, train=True, target=target, time_limit=2)
                else:
                    yield sizes, shardsat.estimate(graph, draw.choice(recipes), train=True, target=target)


SPED_UP = {
    "megatron": [
        ("dp=2,tp=2,sp,zero=1,tp_overlap", {"precision": "fp8"}),
        ("dp=2,cp=2,cp_by=ring,zero=1", {}),
        ("dp=4,zero=1,recompute=cheap", {}),
        ("dp=4,zero=1", {"cuda_graphs": True}),
        ("dp=4,ep=4,zero=1,micro_batch=1,dispatcher=deepep", {}),
        ("dp=2,ep=2,pp=2,zero=1,micro_batch=1,interleave=2,ep_overlap", {}),
    ],
    "torchtitan": [
        ("dp=2,tp=2,sp,zero=3,tp_overlap", {}),
        ("pp=2,micro_batch=1,interleave=2,schedule=zero-bubble", {}),
        ("pp=2,micro_batch=1,schedule=zb-v", {}),
        ("pp=2,micro_batch=1,schedule=dualpipe-v", {}),
    ],
}


def sped_up_jobs(target):
    """As `random_jobs`, with each schedule and switch that the target has."""
    for recipe, options in SPED_UP[target]:
        dims = {"hidden": 256, "heads": 4, "key_heads": 2, "feed_forward": 384, "vocabulary": 1024}
        dims, sizes = dims | ({"experts": 4} if "ep=" in recipe else {}), {"batch": 8, "seq": 128, "layers": 4}
        graph = shardsat.load_model("llama3-8b", train=True, dims=dims, **sizes)
        yield dims | sizes, shardsat.estimate(graph, recipe, train=True, target=target, **options)


def exported(plan, to, form=None):
    with warnings.catch_warnings(action="ignore", category=shardsat.Notice):
        return shardsat.export(plan, to, form)
