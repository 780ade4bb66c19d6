"""From the plan files of earlier releases to today's format. Nothing else knows that there were any."""

import math
from typing import Any

from msgspec import structs, to_builtins

from shardsat.base.errors import located
from shardsat.base.files import convert
from shardsat.graph.graph import Graph
from shardsat.plans.records import PlannedOp
from shardsat.step.layers import layer_spans
from shardsat.step.program import forward_program

Json = dict[str, Any]

FORMATS = ("shardsat.plan/1", "shardsat.plan/2", "shardsat.plan/3")

# What the options that a file lacks meant at its time. The first release had only peak costs.
_OLD_OPTIONS = {
    "recompute": "none", "microbatches": 1, "pipeline": None, "interleave": 1, "stages": None, "reduce_dtype": None,
    "costs": "peak", "overlap": 0.0, "kernels": "eager", "experts": "gather", "expert_load": 1.0, "pad": False,
    "target": None, "tie_layers": False, "without": [], "constrained": False,
    "loss": "plain", "software": "shardsat", "buffers": None, "recompute_layers": None,
    "position_groups": 1, "queue_devices": None, "precision": None, "schedule": "1f1b", "cuda_graphs": False,
    "tp_overlap": False, "ep_overlap": False, "dispatcher": "all-to-all", "ring_attention": False,
    "master_weights": True, "lora": None, "lora_targets": [], "base_dtype": None, "offload": [], "tokens": None,
    "price": None,
}  # fmt: skip
_OLD_FIELDS = dict.fromkeys(
    ("hidden_seconds", "tied_lower_bound", "recipe", "recomputed", "pipeline", "searched", "host_seconds")
)


def migrate(file: Json) -> Json:
    """A plan keeps its price and its bound, and names the revision of the prices that gave them."""
    if (version := FORMATS.index(file.get("format", FORMATS[-1])) + 1) == len(FORMATS):
        return file
    file = _OLD_FIELDS | {"history": [], "speed_ups": []} | file | {"format": FORMATS[-1], "cost_revision": version}
    file |= dict.fromkeys(("host_memory_bytes", "offload_seconds"), None if file.get("cost") is None else 0)
    for key, step in (
        ("options", lambda options: _OLD_OPTIONS | options),
        ("graph", _with_old_layers),
        ("pipeline", _with_a_schedule),
        ("searched", _with_an_unproved_recipe),
    ):
        if file.get(key) is not None:
            with located(key):
                file[key] = step(convert(file[key], Json))
    if isinstance(mesh := file.get("mesh"), dict) and "pp" in mesh and (file.get("options") or {}).get("train"):
        file["options"]["pipeline"] = file["options"]["pipeline"] or "none"  # The name alone made no pipeline.
    if isinstance(mesh, dict) and file.get("pipeline") and file.get("options"):
        with located("mesh"):
            file["options"]["queue_devices"] = math.prod(convert(mesh, dict[str, int]).values())
    with located("ops"):
        return _without_repeated_gradients(file) if "ops" in file and "stages" in file else file


def _with_old_layers(file: Json) -> Json:
    """Only repeats of ops told the layers, and a plan's stages and fused kernels go by those."""
    graph = Graph.from_json(file)
    by_names, graph.names_number_layers = layer_spans(forward_program(graph)), False
    return file if by_names == layer_spans(forward_program(graph)) else file | {"names_number_layers": False}


def _with_a_schedule(pipeline: Json) -> Json:
    stages = [{"update_seconds": None} | each for each in convert(pipeline.get("stages", []), list[Json])]
    return pipeline | {"schedule": "1f1b", "chunks": [], "stages": stages}


def _with_an_unproved_recipe(searched: Json) -> Json:
    recipe = convert(searched.get("best_recipe"), Json | None)  # type: ignore[arg-type]
    return searched | {"best_recipe": recipe and recipe | {"proved": False}}


def _without_repeated_gradients(file: Json) -> Json:
    """Where a block ended right after attention, that op's gradient ran twice: for the queries, and for the rest."""
    ops, places, renamed = list[PlannedOp](), dict[str, int](), dict[str, str]()
    for op in convert(file["ops"], list[PlannedOp]):
        if op.op != "attention_grad" or (at := places.setdefault(op.inputs[0], len(ops))) == len(ops):
            ops.append(op)
            continue
        queries, *others = ops[at].outputs
        kept = [new if new.endswith(":grad") else old for old, new in zip(others, op.outputs[1:], strict=True)]
        ops[at] = structs.replace(op, outputs=(queries, *op.outputs[1:]))
        renamed |= zip(op.outputs[1:], kept, strict=True)
        # The first release named the recomputed attention after the gradient.
        renamed |= {name: name.replace(":grad.", ":again.") for name in op.inputs[1:3]}

    def named(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name) for name in names)

    stages = convert(file["stages"], Json)
    return file | {
        "ops": to_builtins([structs.replace(op, inputs=named(op.inputs), outputs=named(op.outputs)) for op in ops]),
        "stages": stages | {new: stages[old] for old, new in renamed.items() if old in stages},
    }
