"""From a file of a framework's settings to the recipe and the options that price them."""

import os
import re
import shlex
import tomllib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.files import FilePath, parse_json, read_text
from shardsat.frameworks import peft
from shardsat.frameworks.deepspeed import reader as deepspeed
from shardsat.frameworks.given import Given
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.megatron import bridge
from shardsat.frameworks.megatron import reader as megatron
from shardsat.frameworks.script.launch import launched
from shardsat.frameworks.torchtitan import reader as torchtitan
from shardsat.frameworks.transformers import reader as transformers
from shardsat.graph.graph import Graph
from shardsat.recipes.recipe import Recipe
from shardsat.space.options import DEFAULTS, flag_words
from shardsat.step.structure import ModelStructure

_MOST_CHARACTERS = 2**20
_MOST_LISTED = 12
_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": parse_json,
    ".toml": tomllib.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}
# Each with the settings by which its files are known.
_READERS: list[tuple[set[str], Callable[[Given], RunningJob]]] = [
    (each.MARKS, each.read) for each in (megatron, bridge, deepspeed, torchtitan, transformers, peft)
]


def is_file(recipe: object) -> bool:
    """Or meant to be one. A recipe has a slash only between numbers, and no dot."""
    if not isinstance(recipe, str):
        return isinstance(recipe, os.PathLike)
    return os.path.isfile(recipe) or bool(re.search(r"/\D|\.[a-z]+$", recipe.strip(), re.IGNORECASE))


def read_job(path: FilePath) -> RunningJob:
    with located(str(path)):
        if len(text := read_text(path)) > _MOST_CHARACTERS:
            raise InputError("the file is over 1 MiB, and settings take far less. Check the path.")
        given = _settings_in(text, Path(path))
        for marks, read in _READERS:
            if not given.names.isdisjoint(marks):
                return read(given)
        raise InputError(
            "it holds neither Megatron's flags, such as --micro-batch-size 1, nor the settings of another framework. "
            "Give a DeepSpeed config, a .yaml of accelerate or Megatron-Bridge, a .toml or the flags of torchtitan, "
            "PEFT's adapter_config.json, or a recipe like dp=16,tp=8,zero=1,sp."
        )


def _settings_in(text: str, path: Path) -> Given:
    suffix = ".json" if re.match(r'\s*\{\s*["}]', text) else path.suffix.lower()
    if suffix not in _PARSERS:
        return launched(text, path, megatron.MARKS | torchtitan.MARKS)
    try:
        if not isinstance(data := _PARSERS[suffix](text), dict):
            raise InputError("it holds no keys. Check the path.")
        return Given.of_keys(data)
    except RecursionError:
        raise InputError("it nests too deeply to be read. Check the path.") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"not valid {suffix[1:].upper()} ({' '.join(str(error).split())[:300]}). Correct it."
        ) from None


def as_recipe(
    given: Recipe | FilePath | RunningJob, graph: Graph, devices: int | None, options: Mapping[str, Any]
) -> tuple[Recipe, dict[str, Any]]:
    if isinstance(given, RunningJob):
        return _recipe_of(given, graph, devices, options)
    if isinstance(given, Recipe) or not is_file(given):
        return Recipe(str(given)), dict(options)
    return _recipe_of(read_job(given), graph, devices, options)


def _recipe_of(
    job: RunningJob, graph: Graph, devices: int | None, options: Mapping[str, Any]
) -> tuple[Recipe, dict[str, Any]]:
    """What the caller says wins over the file, with a note."""
    if not (sizes := ModelStructure(graph)).has_batch:
        raise InputError("these settings split a batch, and the model has no input with one. Use plan, with pins.")
    if not (devices := devices or job.devices):
        raise InputError("the file does not say how many devices the job has. Add --devices N.")
    dp, keys = job.replicas(devices), dict(job.recipe)
    if job.microbatches and not keys["micro_batch"]:
        keys["micro_batch"] = max(1, sizes.batch // dp // job.microbatches)
    if keys["micro_batch"] == sizes.batch // dp:
        keys["micro_batch"] = None
    if job.copies > 1 and keys["zero"]:
        keys["zero_group"] = max(1, dp * (keys.get("cp") or 1) // job.copies)
    implied = {name: value for name, value in job.options.items() if options.get(name) in (None, DEFAULTS[name])}
    if implied:
        flags = shlex.join(word for each in implied.items() for word in flag_words(*each))
        _note(f"the file's settings mean {flags}, and are priced so.")
    if not (job.microbatches or job.recipe["micro_batch"] or options.get("microbatches") not in (None, 1)):
        _note("the file gives no microbatch size, so the batch takes one pass. Add --microbatches N if it takes more.")
    recipe = job.for_model(Recipe(dp=dp, **keys), sizes)
    _note_differences(job, sizes, devices)
    own = {"software": options.get("target") or job.software, "buffers": job.buffer_bytes(sizes)}
    own = {name: value for name, value in own.items() if options.get(name) is None}
    return recipe, {**options, **implied, **own, "train": True}


def _note_differences(job: RunningJob, sizes: ModelStructure, devices: int) -> None:
    pairs = {
        "batch": (job.batch, sizes.batch),
        "seq": (job.seq, sizes.seq),
        "devices": (job.devices, devices),
        "dtype": (job.dtype, sizes.dtype),
    }
    others = [
        f"{name} is {said} there and {own} here" for name, (said, own) in pairs.items() if said not in (None, own)
    ]
    if others := others + job.differences(sizes):
        _note(f"the price is not for the file's sizes: {'; '.join(others)}.")
    if job.unmodelled:
        more = f", and {len(job.unmodelled) - _MOST_LISTED} more" * (len(job.unmodelled) > _MOST_LISTED)
        _note(f"these may change the price, and are not modelled: {', '.join(job.unmodelled[:_MOST_LISTED])}{more}.")


def _note(text: str) -> None:
    warnings.warn(text, Notice, stacklevel=2)
