"""`shardsat estimate`."""

import functools
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from shardsat.base.errors import Notice
from shardsat.cli.job import Job, takes_job
from shardsat.cli.values import count


@functools.partial(takes_job, without=("mesh", "devices", "dump_network"))
def estimate_command(
    job: Job,
    recipe: Annotated[
        str,
        Option(
            "--recipe",
            help="Your layout, like dp=16,tp=8,zero=1,sp, or your launch script or config file.",
            metavar="RECIPE",
        ),
    ],
    devices: Annotated[
        int | None, Option(parser=count, metavar="N", help="Check that the recipe's degrees multiply to this.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan file instead of the summary.")] = False,
    full: Annotated[bool, Option("--full", help="List every weight, even past one screen.")] = False,
) -> None:
    """Price your own layout for MODEL, with no search."""
    from shardsat.base.garbage import collecting_rarely
    from shardsat.frameworks.file import as_recipe, is_file, read_job
    from shardsat.recipes.recipe import Recipe
    from shardsat.report.text import describe
    from shardsat.step.structure import ModelStructure
    from shardsat.tasks.estimate import estimate, with_remedies

    running = read_job(recipe) if is_file(recipe) else None
    checked = running or Recipe(recipe)
    job.check_output(Path(recipe))
    if running:
        if running.dtype == "f32" and not job.dtype:
            message = "the file turns on neither bf16 nor fp16, so the job is priced in f32."
            warnings.warn(message, Notice, stacklevel=1)
        sizes = {name: getattr(job, name) or getattr(running, name) for name in ("seq", "dtype")}
        job = replace(job, batch=job.batch or running.batch_on(devices), options=job.options | {"train": True}, **sizes)
    graph = job.load()
    if running and (unsaid := [name for name in ("batch", "seq") if not getattr(job, name)]):
        assumed = " ".join(f"--{name} {getattr(ModelStructure(graph), name)}" for name in unsaid)
        warnings.warn(f"the file leaves sizes open, and is priced for {assumed}. Give yours.", Notice, stacklevel=1)
    checked, keywords = as_recipe(checked, graph, devices, job.keywords())
    with collecting_rarely():
        result = estimate(graph, checked, devices=devices, **keywords)
        result = result if result.fits else with_remedies(result)
        job.finish(result, result.to_json if as_json else None, lambda: describe(result, full))
