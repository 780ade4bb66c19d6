"""`export`, and a plan's layouts in the terms of DTensor, JAX or Paddle."""

import json
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from shardsat.base.errors import InputError, Notice, located, one_of
from shardsat.frameworks.writers import WRITERS
from shardsat.plans.plan import Plan
from shardsat.runtime.blocks import stride_of
from shardsat.runtime.script import Script, script_of
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.tasks.launch import launch_of

FORMAT = "shardsat.export/1"
FORMS = ("json", "python")
_REMEDY = "Pin it to a layout that is not partial, and plan again."
_PADDER = '''
def padded(name, weight):
    """In the shape that its layout is for. Along `axis`, each block of `kept` entries is filled up with zeros."""
    import {arrays} as arrays

    for axis, kept, stored in PADDING.get(name, ()):
        before, after = list(weight.shape)[:axis], list(weight.shape)[axis + 1 :]
        blocks = weight.reshape([*before, -1, kept, *after])
        zeros = arrays.zeros_like(blocks)[(slice(None),) * (axis + 1) + (slice(stored - kept),)]
        weight = arrays.concat([blocks, zeros], axis=axis + 1).reshape([*before, -1, *after])
    return weight

'''


class _Placement(NamedTuple):
    data: dict[str, Any]
    code: str


class _Target(NamedTuple):
    arrays: str
    """The module of the library's array functions."""
    imports: str
    mesh: str
    """Code that makes the library's mesh."""
    usage: str
    convert: Callable[[Layout, Mesh], tuple[Any, str]]
    """A layout as JSON, and as code."""


def _by_mesh_axis(placement: Callable[[str, Layout, Mesh], _Placement]) -> Callable[[Layout, Mesh], tuple[Any, str]]:
    def convert(layout: Layout, mesh: Mesh) -> tuple[Any, str]:
        placements = [placement(axis, layout, mesh) for axis in mesh.names]
        return [each.data for each in placements], f"[{', '.join(each.code for each in placements)}]"

    return convert


def _dtensor(axis: str, layout: Layout, mesh: Mesh) -> _Placement:
    for dim, axes in enumerate(layout.dims):
        if axis in axes:
            # Plain shards split in mesh order. A stride says that a later axis comes first.
            if (stride := stride_of(axis, layout, mesh)) == 1:
                return _Placement({"type": "Shard", "dim": dim}, f"Shard({dim})")
            data = {"type": "_StridedShard", "dim": dim, "split_factor": stride}
            return _Placement(data, f"_StridedShard({dim}, split_factor={stride})")
    if axis in layout.partial:
        return _Placement({"type": "Partial", "reduce_op": layout.reduction}, f"Partial({layout.reduction!r})")
    return _Placement({"type": "Replicate"}, "Replicate()")


def _paddle(axis: str, layout: Layout, mesh: Mesh) -> _Placement:
    for dim, axes in enumerate(layout.dims):
        if axes == (axis,):
            return _Placement({"type": "Shard", "dim": dim}, f"Shard({dim})")
        if axis in axes:
            order = axes.index(axis)
            return _Placement({"type": "Shard", "dim": dim, "shard_order": order}, f"Shard({dim}, shard_order={order})")
    if axis not in layout.partial:
        return _Placement({"type": "Replicate"}, "Replicate()")
    if layout.reduction != "sum":
        raise InputError(f"Paddle fills a partial tensor with zeros, which is wrong for {layout.reduction}. {_REMEDY}")
    return _Placement({"type": "Partial"}, "Partial()")


def _jax(layout: Layout, mesh: Mesh) -> tuple[Any, str]:
    if layout.partial:
        raise InputError(f"JAX cannot place an array as partial terms. {_REMEDY}")
    entries = [axes if len(axes) > 1 else next(iter(axes), None) for axes in layout.dims]
    return entries, f"PartitionSpec({', '.join(map(ascii, entries))})"


_TARGETS = {
    "dtensor": _Target(
        "torch",
        "from torch.distributed.device_mesh import init_device_mesh\n"
        "from torch.distributed.tensor import Partial, Replicate, Shard\n"
        "from torch.distributed.tensor.placement_types import _StridedShard",
        'def make_mesh(device_type="cuda"):\n'
        "    return init_device_mesh(device_type, MESH_SHAPE, mesh_dim_names=MESH_AXES)",
        "distribute_tensor(weight, make_mesh(), PARAMETERS[name])",
        _by_mesh_axis(_dtensor),
    ),
    "jax": _Target(
        "jax.numpy",
        "import jax\nfrom jax.sharding import AxisType, PartitionSpec",
        "def make_mesh():\n"
        "    return jax.make_mesh(MESH_SHAPE, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))",
        "jax.device_put(weight, NamedSharding(make_mesh(), PARAMETERS[name]))",
        _jax,
    ),
    "paddle": _Target(
        "paddle",
        "import numpy\nfrom paddle.distributed import Partial, ProcessMesh, Replicate, Shard",
        "def make_mesh():\n"
        "    return ProcessMesh(numpy.arange(numpy.prod(MESH_SHAPE)).reshape(MESH_SHAPE), list(MESH_AXES))",
        "shard_tensor(weight, make_mesh(), PARAMETERS[name])",
        _by_mesh_axis(_paddle),
    ),
}


def forms_of(to: str) -> tuple[str, ...]:
    """The first is the default."""
    return tuple(WRITERS.get(one_of(to, [*WRITERS, *_TARGETS], "target"), FORMS))


def export(plan: Plan, to: str, form: str | None = None) -> str:
    """A plan in another library's terms. What that library cannot express raises InputError.

    For dtensor, jax or paddle: the layouts of the parameters, their optimizer state, the inputs and the outputs, by
    name, as json or python. For megatron, torchtitan, deepspeed, transformers or paddle-parallelize: its settings.
    """
    forms, to = forms_of(to), to.strip().lower()
    form = one_of(form or forms[0], forms, f"form for {to}")
    return WRITERS[to][form](launch_of(plan, to)) if to in WRITERS else _layouts(plan, to, form)


def _layouts(plan: Plan, to: str, form: str) -> str:
    script, target = script_of(plan, takes_padding=True), _TARGETS[to]
    if script.pipeline and to == "jax":
        raise InputError(
            "the plan has a pipeline, and JAX places every array on all devices. Plan again with --pipeline none."
        )
    graph, cluster = plan.graph, script.cluster
    stage = {axis: size for axis, size in script.mesh.to_json().items() if axis != script.pipeline}
    mesh = Mesh(stage) if stage else script.mesh
    sections = {
        "parameters": {name: script.sources[name] for name in graph.parameters},
        "optimizer": {name: script.updates[holders[0]].state for name, holders in script.holders.items()},
        "inputs": {name: script.sources[name] for name in graph.inputs},
        "outputs": {name: script.outputs[name] for name in graph.outputs},
    }
    data: dict[str, Any] = {"format": FORMAT, "target": to, "mesh": cluster.to_json()}
    code = [
        f'"""Layouts from a shardsat plan. Use them like this:\n\n    {target.usage}\n"""\n\n{target.imports}\n',
        f"MESH_AXES = {cluster.names!a}\nMESH_SHAPE = {cluster.sizes}\n",
    ]
    if script.pipeline:
        ranks = _ranks_by_name(script, [*graph.parameters, *graph.inputs, *graph.outputs])
        data |= {"pipeline_axis": script.pipeline, "stage_axes": list(mesh.names), "ranks": ranks}
        code += [
            "# A tensor lies only on its RANKS along this axis, and its layout is over the STAGE_AXES.",
            f"PIPELINE_AXIS = {script.pipeline!a}\nSTAGE_AXES = {mesh.names!a}\nRANKS = {{",
            *(f"    {name!a}: {own}," for name, own in ranks.items()),
            "}\n",
        ]
    if padded := script.program.padded:
        data["padding"] = {name: [each._asdict() for each in own] for name, own in padded.items()}
        entries = (f"    {name!a}: {[tuple(each) for each in own]}," for name, own in padded.items())
        code += ["PADDING = {", *entries, "}\n", _PADDER.format(arrays=target.arrays)]
        message = (
            f"the layouts of {next(iter(padded))!r} and {len(padded) - 1} other tensors are for padded shapes, "
            "which the export lists. Pad them as it says, or plan again with --no-pad."
        )
        warnings.warn(message, Notice, stacklevel=3)
    for section, terminals in sections.items():
        data[section] = {}
        code.append(f"{section.upper()} = {{")
        for name, (_, _, layout) in terminals.items():
            with located(f"cannot export {name!r}, which lies as {layout}"):
                data[section][name], expression = target.convert(layout, mesh)
            code.append(f"    {name!a}: {expression},")
        code.append("}\n")
    return _one_entry_a_line(data) if form == "json" else "\n".join([*code, "", target.mesh, ""])


def _ranks_by_name(script: Script, names: list[str]) -> dict[str, list[int]]:
    found: dict[str, set[int]] = {name: set() for name in names}
    for name in (*script.sources, *script.program.graph.outputs):
        found[script.original(name)].add(script.rank_of(name))
    return {name: sorted(ranks) for name, ranks in found.items()}


def _one_entry_a_line(data: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items()) + "\n }"

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {text(value)}" for key, value in data.items()) + "\n}\n"
