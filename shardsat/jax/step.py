"""A plan's step as jitted functions."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardsat.base.errors import InputError
from shardsat.jax.shard import JaxLibrary, Shard
from shardsat.plans.plan import Plan
from shardsat.runtime.arrays import check_arrays
from shardsat.runtime.batches import merged, share_of, stacked
from shardsat.runtime.evaluate import counts_of
from shardsat.runtime.instructions import execute
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, check_software, script_of
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh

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
        program, updates = script.program, script.updates
        given = {name: _spec(each.layout, name in program.batch_dims) for name, each in script.given.items()}
        self.shardings = {name: NamedSharding(mesh, spec) for name, spec in given.items()}
        """Where `function` expects each input and parameter. Microbatches are stacked along a new dim 0."""
        outputs = {name: _spec(each.layout, program.microbatches > 1) for name, each in script.outputs.items()}
        states = {name: _spec(update.state.layout) for name, update in updates.items()}
        self.function = self._jitted(self._step, given, outputs | {f"{name}:grad": states[name] for name in states})
        """The jitted `function(arrays, draw)`, which can be lowered without data."""
        self.to_weights = self._jitted(
            self._spread, states, {name: _spec(updates[name].arrival.layout) for name in updates}
        )
        """The jitted `to_weights(changes, 0)`, which moves them from the state's layouts to the weights'."""

    def __call__(self, arrays: Arrays, draw: int = 0) -> dict[str, Array]:
        """`draw` selects the random masks: give the step's number. A gradient from outside defaults to ones."""
        program = self._script.program
        given = {
            name: stacked(program, name, array) if name in program.batch_dims else share_of(program, name, array)
            for name, array in check_arrays(self._script, arrays).items()
        }
        results: dict[str, Array] = self.function(jax.device_put(given, self.shardings), draw)
        return results | {
            name: merged(program, name, results[name]) for name in self._script.outputs if program.microbatches > 1
        }

    def apply(self, arrays: Arrays, changes: Arrays) -> dict[str, Array]:
        """`arrays`, with each trained parameter's change added. `changes` goes by the parameters' names."""
        if changes.keys() != self._script.updates.keys():
            odd = sorted(changes.keys() ^ self._script.updates.keys())[0]
            raise InputError(f"the changes and the trained parameters differ in {odd!r}. Give one for each, by name.")
        moved = self.to_weights(dict(changes), 0)
        return {**arrays, **{name: jax.device_put(arrays[name], self.shardings[name]) + moved[name] for name in moved}}

    def _jitted(self, on_device: Callable[[Shard, Arrays], Arrays], given: Any, results: Any) -> Callable[..., Any]:
        def mapped(arrays: Arrays, draw: Array) -> Arrays:
            return on_device(Shard(self._script.mesh, self._library, draw), arrays)

        specs = {"in_specs": (given, PartitionSpec()), "out_specs": results}
        jitted: Callable[..., Any] = jax.jit(jax.shard_map(mapped, mesh=self.mesh, check_vma=False, **specs))
        return jitted

    def _step(self, shard: Shard, arrays: Arrays) -> Arrays:
        script, count, draw = self._script, self._script.program.microbatches, shard.draw
        held = [update.gradient for update in script.updates.values()]

        def whole_input(name: str) -> Array:
            block, is_stack = arrays[name], name in script.program.batch_dims
            for dim, axes in enumerate(script.given[name].layout.dims, is_stack):
                block = jax.lax.all_gather(block, axes, axis=dim, tiled=True) if axes else block
            return merged(script.program, name, block) if is_stack else block

        shard.counts = counts_of(script.program, whole_input, self._library)

        def microbatch(sums: dict[int, Array], own: tuple[Arrays, Array]) -> tuple[dict[int, Array], Arrays]:
            shard.draw, blocks = draw * count + own[1], {**arrays, **own[0]}
            registers = {
                register: shard.made_partial(self._library.cast(blocks[name], tensor.dtype), layout)
                for name, (register, tensor, layout) in script.given.items()
            }
            execute(script.forward, shard, registers)
            # Or XLA would keep for the backward pass what the plan gathers or computes again, and has no room for.
            registers = jax.lax.optimization_barrier(registers) | sums
            execute(script.backward, shard, registers)
            outputs = {
                name: shard.reduced(registers[at], each, each.partial) for name, (at, _, each) in script.outputs.items()
            }
            return {each.register: registers[each.register] for each in held}, outputs

        if count == 1:
            sums, outputs = microbatch({}, ({}, 0))
        else:
            stacks = {name: array for name, array in arrays.items() if name in script.program.batch_dims}
            zeros = {each.register: shard.zeros(each.tensor, each.layout) for each in held}
            sums, outputs = jax.lax.scan(microbatch, zeros, (stacks, np.arange(count, dtype=np.int32)))
        execute([update.inbound for update in script.updates.values()], shard, sums)
        return {**outputs, **{f"{name}:grad": sums[update.state.register] for name, update in script.updates.items()}}

    def _spread(self, shard: Shard, changes: Arrays) -> Arrays:
        updates = self._script.updates
        registers = {update.state.register: changes[name] for name, update in updates.items()}
        execute([each for update in updates.values() for each in (update.step, update.outbound)], shard, registers)
        return {name: registers[update.arrival.register] for name, update in updates.items()}


def parallelize(plan: Plan, mesh: Any = None) -> Step:
    """The plan's step on a `jax.sharding.Mesh` with the plan's axes. By default, on the first devices there are."""
    script = _without_a_pipeline(script_of(plan))
    check_software(plan)
    if mesh is None:
        return Step(script, default_mesh(script.mesh))
    if list(getattr(mesh, "shape", {}).items()) != list(script.mesh.to_json().items()):
        raise InputError(
            f"the plan's mesh is {script.mesh}, and JAX's is {mesh}. "
            f"Make it with jax.make_mesh({script.mesh.sizes}, {script.mesh.names})."
        )
    return Step(script, mesh)


def _without_a_pipeline(script: Script) -> Script:
    if script.pipeline:
        raise InputError(
            f"the plan has a pipeline of {script.program.pipeline.ranks} ranks, and JAX runs one program on all "
            "devices. Run it on torch, or plan again with --pipeline none."
        )
    return script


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
    automatic = (jax.sharding.AxisType.Auto,) * len(mesh.names)
    return jax.make_mesh(mesh.sizes, mesh.names, automatic, devices=devices[: mesh.devices])


def run_on_jax(script: Script, arrays: Arrays, floats: str | None, draw: int) -> dict[str, Array]:
    mesh = default_mesh(_without_a_pipeline(script).mesh)
    with jax.enable_x64():
        step = Step(script, mesh, floats)
        results = step(arrays, draw)
        if script.updates:
            moved = step.to_weights({name: results[f"{name}:grad"] for name in script.updates}, 0)
            results |= {f"{name}:grad": gradient for name, gradient in moved.items()}
        return {name: np.asarray(results[name]) for name in script.results}


def _spec(layout: Layout, is_stack: bool = False) -> Any:
    return PartitionSpec(*[None] * is_stack, *(axes or None for axes in layout.dims))
