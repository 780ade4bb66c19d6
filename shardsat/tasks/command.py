"""The command line that asks for a plan's job again."""

import contextlib
import re
import shlex
import warnings
from typing import Any

from shardsat.base.errors import InputError, Notice
from shardsat.cost.hardware import PRESETS
from shardsat.cost.software import OWN
from shardsat.frontends.builtin import BUILT_IN, built_in
from shardsat.frontends.sizes import Sizes
from shardsat.planning.building import as_asked
from shardsat.plans.plan import Plan
from shardsat.recipes.recipe import Recipe
from shardsat.space.options import DECLARED, SPEED_UPS, Options, flag_words
from shardsat.step.structure import ModelStructure

# They say what the job is, where the other options say what to search.
_OF_THE_JOB: tuple[str, ...] = (
    "train",
    "optimizer",
    "precision",
    "costs",
    "overlap",
    "expert_load",
    "memory",
    "cuda_graphs",
)
_OF_THE_JOB += ("lora", "lora_targets", "base_dtype", "offload", "tokens", "price")
_OF_THE_SOFTWARE = ("software", "kernels", "loss", "reduce_dtype", "master_weights", "buffers")


def repeating_command(plan: Plan) -> str:
    """A plan does not say which files it came from, so MODEL and HARDWARE stand for those."""
    searched, options = plan.searched, vars(plan.options) | (plan.searched.asked if plan.searched else {})
    if plan.recipe and plan.lower_bound is None:
        beside_it = (
            "pins",
            "recompute",
            "microbatches",
            "schedule",
            *(SPEED_UPS.keys() - Recipe(plan.recipe).speed_ups),
        )
        options = {name: own for name, own in options.items() if name in (*_OF_THE_JOB, *_OF_THE_SOFTWARE, *beside_it)}
        return _command("estimate", plan, ["--recipe", plan.recipe], options)
    if searched and searched.devices:
        return _command("plan", plan, ["--devices", str(searched.devices)], options)
    return _command("plan", plan, ["--mesh", str(plan.mesh)], options)


def targeted_command(plan: Plan, target: str) -> str:
    options = {name: getattr(plan.options, name) for name in _OF_THE_JOB} | {"train": True, "target": target}
    options |= plan.options.beyond_software()
    return f"{_command('plan', plan, ['--devices', str(plan.mesh.devices)], options)} -o targeted.json"


def _command(verb: str, plan: Plan, where: list[str], options: dict[str, Any]) -> str:
    chooses_mesh = where[0] == "--devices"
    given = {name: options.get(name) for name in ("train", "costs", "target", "software", "lora", "master_weights")}
    defaults = vars(Options.checked(plan.hardware, chooses_mesh, **given)) | {"threads": options.get("threads")}
    defaults |= {"train": False, "costs": "measured", "target": None, "lora": None, "software": given["target"] or OWN}
    if "master_weights" in plan.options.beyond_software():
        defaults["master_weights"] = not plan.options.master_weights
    preset = PRESETS.get(plan.hardware.name)
    hardware = plan.hardware.name if preset and plan.hardware in (preset, preset.nominal()) else "HARDWARE"
    words = ["shardsat", verb, *_model_words(plan), *where, *["--hardware", hardware] * (hardware != "h100")]
    for name, value in options.items():
        if value != defaults[name] and (DECLARED[name].help or name == "pins"):
            words += flag_words(name, value)
    return shlex.join(words)


def _model_words(plan: Plan) -> list[str]:
    """A built-in model is told by building it again."""
    graph, sizes = plan.graph, ModelStructure(plan.graph)
    if not sizes.has_batch:
        return ["MODEL"]
    words = ["--batch", str(sizes.batch), "--seq", str(sizes.seq)]
    dtype, numbers = sizes.dtype, {found[0] for name in graph.parameters if (found := re.search(r"\.\d+\.", name))}
    for layers in (None, len(numbers)) if graph.name in BUILT_IN else ():
        with warnings.catch_warnings(action="ignore", category=Notice), contextlib.suppress(InputError):
            asked = Sizes.checked(sizes.batch, sizes.seq, layers, dtype, plan.options.train)
            if as_asked(built_in(graph.name, asked, {}), plan.options).types == graph.types:
                words += ["--layers", str(layers)] * bool(layers) + ["--dtype", dtype] * (dtype != "bf16")
                return [graph.name, *words]
    return ["MODEL", *words]
