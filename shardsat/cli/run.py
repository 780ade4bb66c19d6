"""`shardsat run`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_command(
    plan: Annotated[Path, Argument(help="A plan file.", metavar="PLAN")],
    inputs: Annotated[Path, Option(help="The whole inputs and parameters, by name.", metavar="IN.npz")],
    outputs: Annotated[Path, Option(help="Gets the whole outputs, and NAME:grad in training.", metavar="OUT.npz")],
    backend: Annotated[str, Option(metavar="simulate|torch|jax", help="What runs the step.")] = "simulate",
    dtype: Annotated[str | None, Option(help="For all floats on torch or JAX. Default: the graph's own.")] = None,
    seed: Annotated[int, Option(help="Selects the dropout masks.")] = 0,
) -> None:
    """Run one step as the plan says, with every device holding only its own blocks."""
    from shardsat.base.errors import located
    from shardsat.base.files import check_writable
    from shardsat.base.units import format_bytes
    from shardsat.plans.plan import Plan
    from shardsat.runtime.arrays import read_arrays, write_arrays
    from shardsat.tasks.run import run

    check_writable(outputs, sources=[plan, inputs])
    loaded = Plan.load(plan)
    with located(str(inputs)):
        arrays = read_arrays(inputs)
    result = run(loaded, arrays, backend, dtype=dtype, seed=seed)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0":
        return
    write_arrays(outputs, result.outputs)
    print(f"wrote {len(result.outputs)} arrays to {outputs}")
    for what, measured, planned in (
        ("sent", result.bytes_sent, loaded.bytes_sent),
        ("peak memory", result.peak_memory_bytes, loaded.peak_memory_bytes),
    ):
        if measured is not None and planned is not None:
            print(f"{what} per device: {format_bytes(measured)} measured, {format_bytes(planned)} planned")
