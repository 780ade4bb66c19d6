"""`run`: one step of a plan on any back end."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardsat.base.errors import InputError, one_of
from shardsat.plans.plan import Plan
from shardsat.runtime.arrays import check_arrays
from shardsat.runtime.kernels.library import LONG_NAMES, Array
from shardsat.runtime.padding import with_padding, without_padding
from shardsat.runtime.pipeline import simulate
from shardsat.runtime.script import script_of
from shardsat.sharding.tensor import FLOATS, parse_dtype
from shardsat.solver.settings import checked_seed

BACKENDS = ("simulate", "torch", "jax")


class Run(NamedTuple):
    outputs: dict[str, Array]
    """The whole outputs by name and, in training, each `NAME:grad`."""
    bytes_sent: int | None = None
    peak_memory_bytes: int | None = None
    """Per device, on the rank where each is highest. Only the simulator measures these two."""


def run(
    plan: Plan, arrays: Mapping[str, Array], backend: str = "simulate", *, dtype: str | None = None, seed: int = 0
) -> Run:
    """Run one step on the whole inputs and parameters, given by name. `seed` selects the dropout masks.

    The simulator computes in f64. Torch and JAX use the graph's dtypes, or `dtype` for all floats.
    """
    backend, seed = one_of(backend, BACKENDS, "back end"), checked_seed(seed)
    floats = parse_dtype(dtype) if dtype else None
    if floats not in (None, "f64") and (backend == "simulate" or floats not in FLOATS - {"f8"}):
        choices = "f64" if backend == "simulate" else "f64, f32, f16 or bf16"
        raise InputError(f"the back end {backend!r} cannot compute in {floats}. Choose {choices}.")
    script = script_of(plan, takes_padding=True)
    arrays = {name: with_padding(script.program, name, np.asarray(each)) for name, each in arrays.items()}
    given = {
        name: np.asarray(array).astype(np.float64 if script.given[name].tensor.is_float else np.int64)
        for name, array in check_arrays(script, arrays).items()
    }
    if backend == "simulate":
        with np.errstate(all="ignore"):
            simulated = simulate(script, given, seed)
        found = Run(simulated.results, simulated.bytes_sent, simulated.peak_bytes)
    elif backend == "torch":
        from shardsat.torch.launch import run_on_torch

        found = Run(run_on_torch(script, given, floats, seed))
    else:
        from shardsat.jax.step import run_on_jax

        found = Run(run_on_jax(script, given, floats, seed))

    def stored(name: str) -> Array:
        tensor = script.results[name].tensor
        kind = floats if floats and tensor.is_float else tensor.dtype
        return without_padding(script.program, name, found.outputs[name]).astype(
            LONG_NAMES["f32" if kind in ("bf16", "f8") else kind]
        )

    return found._replace(outputs={name: stored(name) for name in script.results})
