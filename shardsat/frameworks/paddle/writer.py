"""A plan as the mesh and the config of `paddle.distributed.parallelize`."""

import itertools
import re

from shardsat.base.errors import InputError
from shardsat.frameworks.launch import Launch
from shardsat.sharding.layout import Layout

_USAGE = "model, optimizer = dist.parallelize(model, optimizer, make_mesh(), CONFIG)"


def as_python(launch: Launch) -> str:
    recipe = launch.recipe
    # Paddle reads the names of a tensor-parallel plan as patterns, and those of the split points as they are.
    splits = [f"            {re.escape(name)!a}: dist.{kind}()," for name, kind in _tensor_parallel(launch).items()]
    cuts = [f"            {name!a}: dist.SplitPoint.END," for name in _last_layers(launch)]
    lines = [
        *(f"# {line}" for line in (*launch.description(), f"Use it like this: {_USAGE}")),
        "import numpy\nimport paddle.distributed as dist\n",
        f"MICRO_BATCH_SIZE = {launch.micro_batch}\nACCUMULATE_STEPS = {launch.microbatches}",
        *['SCHEDULE_MODE = "1F1B"'] * bool(cuts),
        f'CONFIG = {{\n    "dp_config": {{"sharding_level": {launch.zero}}},',
        *_section("mp_config", "parallelize_plan", splits),
        *_section("pp_config", "split_spec", cuts),
        "}\n\n\ndef make_mesh():",
        f"    devices = numpy.arange({recipe.devices}).reshape({recipe.pp}, {recipe.dp}, {recipe.tp})",
        '    return dist.ProcessMesh(devices, ["pp", "dp", "mp"])\n',
    ]
    return "\n".join(lines)


def _section(name: str, key: str, entries: list[str]) -> list[str]:
    return [f'    "{name}": {{\n        "{key}": {{', *entries, "        },\n    },"] if entries else []


def _tensor_parallel(launch: Launch) -> dict[str, str]:
    """By layer. A linear layer's columns are its outputs, and a table's rows are its vocabulary."""
    plan, found = launch.plan, dict[str, str]()
    split = {name for name in plan.graph.parameters if "tp" in plan.tensors[name].split_axes}
    for op in (op for op in plan.ops if op.phase == "forward" and op.op in ("matmul", "embedding")):
        if op.inputs[1] in split and op.inputs[1].endswith(".weight"):
            dim = next(at for at, axes in enumerate(Layout.parse(op.operands[1]).dims) if "tp" in axes)
            is_by_columns = dim == (0 if op.attrs.get("trans_y") else 1)
            found.setdefault(op.inputs[1].removesuffix(".weight"), f"{'Col' if is_by_columns else 'Row'}WiseParallel")
    for name in sorted(split):
        layer, _, part = name.rpartition(".")
        if layer not in found or part not in ("weight", "bias"):
            raise InputError(
                f"the plan splits {name!r}, and paddle-parallelize can split only a layer's weight and bias, by the "
                "layer's name. Plan the model as file.py:function, or on a --mesh with no tp, or export --to paddle."
            )
    return found


def _last_layers(launch: Launch) -> list[str]:
    """Of each stage but the last."""
    stages, graph = launch.recipe.stages or (), launch.plan.graph
    parameters = set(graph.parameters)
    read = (name for node in graph.nodes for name in node.inputs if name in parameters)
    numbered = (re.match(r".*?\.\d+(?=\.)", name) for name in read)
    layers = list(dict.fromkeys(match[0] for match in numbered if match))
    if stages and len(layers) != sum(stages):
        raise InputError(
            f"paddle-parallelize cuts after a layer that it is told by name, and the parameters name {len(layers)} "
            f"layers where the plan has {sum(stages)}. Keep the layers in one LayerList, or plan with --pipeline none."
        )
    return [layers[end - 1] for end in itertools.accumulate(stages[:-1])]
