"""The single changes that can be made to a recipe and its options, roughly from the most promising on."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardsat.base.errors import InputError
from shardsat.cost.hardware import Hardware
from shardsat.cost.software import SOFTWARE
from shardsat.pipeline.names import PLAIN
from shardsat.planning.remedies import OtherOptions
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.sharding.mesh import divisors
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure


class Change(NamedTuple):
    words: str
    recipe: Recipe | None = None
    options: OtherOptions | None = None


def of_options(options: Options, model: ModelStructure, hardware: Hardware) -> Iterator[Change]:
    narrow = next((each for each in hardware.precisions if each != "nvfp4"), None)
    offers: list[tuple[object, dict[str, Any], bool]] = [
        (options.overlap == 0, {"overlap": "auto"}, False),
        (options.kernels == "eager", {"kernels": "fused"}, False),
        (options.offload, {"offload": ()}, False),
        *(
            (len(options.offload) > 1, {"offload": tuple(each for each in options.offload if each != kind)}, False)
            for kind in options.offload
        ),
        (narrow and options.precision in (None, "bf16") and model.dtype != "f32", {"precision": narrow}, True),
        (model.dtype == "f32" and options.precision is None, {"precision": "tf32"}, True),
        (not options.cuda_graphs, {"cuda_graphs": True}, False),
        (options.reduce_dtype == "f32" != model.dtype, {"reduce_dtype": None}, True),
    ]
    for applies, changes, changes_results in offers:
        if applies:
            words = f"--reduce-dtype {model.dtype}" if "reduce_dtype" in changes else None
            other = OtherOptions.of(changes, changes_results)
            yield Change(words or other.flags, options=other)


def of_recipe(recipe: Recipe, options: Options, model: ModelStructure, hardware: Hardware) -> Iterator[Change]:
    """`recipe` leaves nothing open. The devices and the global batch stay, so `dp` takes up what a degree leaves."""
    seen = {recipe}
    for key, value in _other_values(recipe, options, model, hardware):
        with contextlib.suppress(InputError):
            if (other := _with(recipe, key, value, model)) not in seen and not any(other.faults(model)):
                seen.add(other)
                words = key if value is True else f"no {key}" if value is None or value is False else f"{key}={value}"
                yield Change(words + f", so dp={other.dp}" * (other.dp != recipe.dp), other)


def _neighbours(value: int, among: list[int]) -> list[int]:
    return [each for each in among if each < value][-1:] + [each for each in among if each > value][:1]


def _other_values(
    recipe: Recipe, options: Options, model: ModelStructure, hardware: Hardware
) -> Iterator[tuple[str, Any]]:
    layers, is_split = model.blocks.layers // recipe.pp, recipe.tp > 1
    rough = TARGETS[options.software].rough_recompute if options.software in TARGETS else ()
    yield from (("recompute", each) for each in ("none", "selective", "block") if each not in rough)
    yield from (
        ("micro_batch", each) for each in _neighbours(recipe.micro_batch or 1, divisors(model.batch // recipe.dp))
    )
    yield from [("sp", True), ("tp_overlap", True)] * is_split
    yield from [("ep_overlap", True), *[("dispatcher", "deepep")] * hardware.runs_deepep] * (recipe.ep > 1)
    if recipe.pp > 1:
        chunks = _neighbours(recipe.interleave, divisors(max(1, layers)))
        yield from (("interleave", each) for each in (*chunks, max(1, layers // 2)))
    for key in ("tp", "pp", "cp"):
        own = getattr(recipe, key)
        yield from ((key, each) for each in _neighbours(own, divisors(own * recipe.dp)))
    yield from (("ep", each) for each in _neighbours(recipe.ep, divisors(model.experts or 1)))
    yield from [("etp", 1)] * (is_split and model.experts > 0)
    yield from (("zero", each) for each in range(4) if recipe.dp * recipe.cp > 1)
    if recipe.zero:
        in_a_node = max(1, hardware.devices_per_node // recipe.tp)
        yield from (("zero_group", each) for each in (None, in_a_node) if (each or 0) < recipe.dp * recipe.cp)
    if recipe.recompute == "block" and (whole := recipe.recompute_layers or layers // recipe.interleave) > 1:
        yield "recompute_layers", whole // 2
    yield from (("cp_by", each) for each in ("heads", "keys", "ring") if recipe.cp > 1)
    yield from (("schedule", each) for each in SOFTWARE[options.software].schedules if recipe.pp > 1)
    yield from [("whole_vocab", False)] * recipe.whole_vocab


def _with(recipe: Recipe, key: str, value: Any, model: ModelStructure) -> Recipe:
    """With what has to change along with it. Raises InputError if there is no such recipe."""
    keys = vars(recipe) | {key: value}
    if key in ("tp", "pp", "cp"):
        keys |= {"dp": recipe.dp * getattr(recipe, key) // value, "zero_group": None}
        keys["micro_batch"] = min(recipe.micro_batch or 1, max(1, model.batch // keys["dp"]))
    if key == "tp":  # Where it starts, nobody runs it without sequence parallelism.
        keys |= {"sp": value > 1 and (recipe.sp or recipe.tp == 1), "tp_overlap": recipe.tp_overlap and value > 1}
        keys |= {"whole_vocab": recipe.whole_vocab and value > 1}
    if key in ("pp", "interleave", "schedule") and value != (getattr(recipe, key) or PLAIN):
        keys["stages"] = None
    if keys.get("pp") == 1:
        keys |= {"interleave": 1, "schedule": None}
    if key == "recompute" and value != (recipe.recompute or "none"):
        keys["recompute_layers"] = None
    if key == "zero" and not value:
        keys["zero_group"] = None
    return plainly(Recipe(**keys))


def plainly(recipe: Recipe) -> Recipe:
    """Without the keys that only say the default."""
    usual = {"recompute": "none", "schedule": PLAIN, "dispatcher": "all-to-all"}
    return recipe.changed(**{key: None for key, value in usual.items() if getattr(recipe, key) == value})
