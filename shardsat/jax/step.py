"""A plan's step as jitted functions."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardsat.errors import InputError
from shardsat.jax.shard import JaxLibrary, Shard
from shardsat.layout import Layout
from shardsat.mesh import Mesh
from shardsat.planning.result import Plan
from shardsat.runtime.arrays import check_arrays
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Instruction, Script, Terminal, execute, script_of

Arrays = Mapping[str, Array]
_MAX_HOST_DEVICES = 256


class Step:
    """`step(arrays)` gives the outputs and each `NAME:grad`, and `step.apply(arrays, changes)` the new weights.

    A parameter's gradient comes in the layout of its optimizer state, so an optimizer that works element by element
    keeps its state there too.
    """

    def __init__(self, script: Script, mesh: Any, floats: str | None = None) -> None:
        self._script = script
        self._library = JaxLibrary(floats)
        self.mesh = mesh
        self.shardings = {name: NamedSharding(mesh, _spec(each.layout)) for name, each in script.given.items()}
        """Where the step expects each input and parameter."""
        updates = script.updates
        passes = [script.forward, [*script.backward, *(update.inbound for update in updates.values())]]
        gradients = {f"{name}:grad": update.state for name, update in updates.items()}
        self.function = self._jitted(script.given, passes, script.outputs | gradients)
        """The jitted `function(arrays, draw)`, which can be lowered without data."""
        self.to_weights = self._jitted(
            {name: update.state for name, update in updates.items()},
            [[each for update in updates.values() for each in (update.step, update.outbound)]],
            {name: update.arrival for name, update in updates.items()},
        )
        """The jitted `to_weights(changes, 0)`, which moves them from the state's layouts to the weights'."""

    def __call__(self, arrays: Arrays, draw: int = 0) -> dict[str, Array]:
        """`draw` selects the random masks: give the step's number. A gradient from outside defaults to ones."""
        placed = jax.device_put(check_arrays(self._script, arrays), self.shardings)
        results: dict[str, Array] = self.function(placed, draw)
        return results

    def apply(self, arrays: Arrays, changes: Arrays) -> dict[str, Array]:
        """`arrays`, with each trained parameter's change added. `changes` goes by the parameters' names."""
        if changes.keys() != self._script.updates.keys():
            odd = sorted(changes.keys() ^ self._script.updates.keys())[0]
            raise InputError(f"the changes and the trained parameters differ in {odd!r}. Give one for each, by name.")
        moved = self.to_weights(dict(changes), 0)
        return {**arrays, **{name: jax.device_put(arrays[name], self.shardings[name]) + moved[name] for name in moved}}

    def _jitted(
        self, given: dict[str, Terminal], passes: list[list[Instruction]], results: dict[str, Terminal]
    ) -> Callable[..., Any]:
        def on_device(arrays: Arrays, draw: Array) -> dict[str, Array]:
            shard = Shard(self._script.mesh, self._library, draw)
            registers = {
                register: shard.made_partial(self._library.cast(arrays[name], tensor.dtype), layout)
                for name, (register, tensor, layout) in given.items()
            }
            for index, instructions in enumerate(passes):
                if index:  # Or XLA would keep a gathered weight for the backward pass, which the plan has no room for.
                    registers = jax.lax.optimization_barrier(registers)
                execute(instructions, shard, registers)
            return {name: shard.reduced(registers[at], each, each.partial) for name, (at, _, each) in results.items()}

        before, after = ({name: _spec(each.layout) for name, each in side.items()} for side in (given, results))
        specs = {"in_specs": (before, PartitionSpec()), "out_specs": after}
        jitted: Callable[..., Any] = jax.jit(jax.shard_map(on_device, mesh=self.mesh, check_vma=False, **specs))
        return jitted


def parallelize(plan: Plan, mesh: Any = None) -> Step:
    """The plan's step on a `jax.sharding.Mesh` with the plan's axes. By default, on the first devices there are."""
    script = script_of(plan)
    if mesh is None:
        return Step(script, default_mesh(script.mesh))
    if list(getattr(mesh, "shape", {}).items()) != list(script.mesh.to_json().items()):
        raise InputError(
            f"the plan's mesh is {script.mesh}, and JAX's is {mesh}. "
            f"Make it with jax.make_mesh({script.mesh.sizes}, {script.mesh.names})."
        )
    return Step(script, mesh)


def default_mesh(mesh: Mesh) -> Any:
    if jax.config.jax_num_cpu_devices < mesh.devices <= _MAX_HOST_DEVICES:
        with contextlib.suppress(RuntimeError):  # Too late, if JAX has started.
            jax.config.update("jax_num_cpu_devices", mesh.devices)
    devices = jax.devices() if jax.device_count() >= mesh.devices else jax.devices("cpu")
    if len(devices) < mesh.devices:
        raise InputError(
            f"the plan has {mesh.devices} devices and JAX has {len(devices)}. Use the simulator, or call "
            f"jax.config.update('jax_num_cpu_devices', {mesh.devices}) before JAX's first use."
        )
    return jax.sharding.Mesh(np.array(devices[: mesh.devices]).reshape(mesh.sizes), mesh.names)


def run_on_jax(script: Script, arrays: Arrays, floats: str | None, draw: int) -> dict[str, Array]:
    mesh = default_mesh(script.mesh)
    with jax.enable_x64():
        step = Step(script, mesh, floats)
        results = step(arrays, draw)
        if script.updates:
            moved = step.to_weights({name: results[f"{name}:grad"] for name in script.updates}, 0)
            results |= {f"{name}:grad": gradient for name, gradient in moved.items()}
        return {name: np.asarray(results[name]) for name in script.results}


def _spec(layout: Layout) -> Any:
    return PartitionSpec(*(axes or None for axes in layout.dims))
