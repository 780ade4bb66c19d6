"""From a file of a framework's settings to the recipe and the options that price them."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.files import FilePath, convert, parse_json, read_text
from shardsat.frameworks.deepspeed.reader import read_config
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.megatron.reader import read_flags
from shardsat.graph.graph import Graph
from shardsat.recipes.recipe import Recipe
from shardsat.space.options import DEFAULTS
from shardsat.step.structure import ModelStructure
from shardsat.step.transformer import Transformer

_MOST_CHARACTERS = 2**20
_MOST_LISTED = 12


def is_file(recipe: object) -> bool:
    """Or meant to be one. A recipe has a slash only between numbers, and no dot."""
    if not isinstance(recipe, str):
        return isinstance(recipe, os.PathLike)
    return os.path.isfile(recipe) or bool(re.search(r"/\D|\.[a-z]+$", recipe.strip(), re.IGNORECASE))


def read_job(path: FilePath) -> RunningJob:
    with located(str(path)):
        if len(text := read_text(path)) > _MOST_CHARACTERS:
            raise InputError("the file is over 1 MiB, and settings take far less. Check the path.")
        if text.lstrip().startswith("{") or str(path).lower().endswith(".json"):
            return read_config(convert(parse_json(text), dict[str, Any]))
        return read_flags(text)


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
        flags = " ".join(
            f"--{name.replace('_', '-')} {str(value).removesuffix('.0')}" for name, value in implied.items()
        )
        _note(f"the file's settings mean {flags}, and are priced so.")
    _note_differences(job, sizes.transformer, {"batch": sizes.batch, "seq": sizes.seq, "devices": devices})
    return Recipe(dp=dp, **keys), {**options, **implied, "train": True}


def _note_differences(job: RunningJob, model: Transformer | None, priced: dict[str, int]) -> None:
    said = {"batch": job.batch, "seq": job.seq, "devices": job.devices, **job.model}
    priced |= model._asdict() if model else {}
    if others := [name for name, size in said.items() if size and priced.get(name, size) != size]:
        listed = "; ".join(f"{name} is {said[name]} there and {priced[name]} here" for name in others)
        _note(f"the price is not for the file's sizes: {listed}.")
    if job.unmodelled:
        more = f", and {len(job.unmodelled) - _MOST_LISTED} more" * (len(job.unmodelled) > _MOST_LISTED)
        _note(f"these may change the price, and are not modelled: {', '.join(job.unmodelled[:_MOST_LISTED])}{more}.")


def _note(text: str) -> None:
    warnings.warn(text, Notice, stacklevel=2)
