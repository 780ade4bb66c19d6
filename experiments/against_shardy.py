"""Shardy's propagation against the plan, from the same input and weight layouts, by the bytes that XLA compiles.

Both sides compute a loss and the weights' gradients, and return each gradient in its weight's layout. The plan
is the fastest one. The plan with the least bytes is listed too, but it may get there by repeating work.
"""

import math
import re

import jax
import numpy as np
from jax import numpy as jnp
from study import arguments, plot_bars, write_table

import shardsat

jax.config.update("jax_num_cpu_devices", 8)
COLLECTIVE = r"= (\(.*?\)|\S+) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\((.*)"
# XLA would otherwise merge a weight's second gather with its first, on the CPU alone.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
WIDTH, HEADS = 512, 8

STARTS = {
    "data parallel": {"x": "[dp*tp, -, -]"},
    "fully sharded": {
        "x": "[dp*tp, -, -]",
        "*up": "[dp*tp, -]",
        "*down": "[dp*tp, -]",
        "*qkv": "[dp*tp, -, -, -]",
        "*out": "[-, -, dp*tp]",
    },
    "tensor parallel": {
        "x": "[dp, -, -]",
        "*up": "[-, tp]",
        "*down": "[tp, -]",
        "*qkv": "[-, -, tp, -]",
        "*out": "[tp, -, -]",
    },
    "both": {
        "x": "[dp, tp, -]",
        "*up": "[dp, tp]",
        "*down": "[tp, dp]",
        "*qkv": "[dp, -, tp, -]",
        "*out": "[tp, -, dp]",
    },
}


def transformer(params, x):
    for layer in params:
        query, key, value = jnp.unstack(jnp.einsum("bsd,dthw->tbshw", jax.nn.standardize(x), layer["qkv"]))
        x = x + jnp.einsum("bshw,hwd->bsd", jax.nn.dot_product_attention(query, key, value), layer["out"])
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jnp.mean(x**2)


def group_size(attributes: str, devices: int) -> int:
    """XLA writes its groups in three ways."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return devices


def bytes_sent(function, *arguments, devices: int) -> int:
    """Per device, by the ring formulas. Every array here is 32 bits wide."""
    total = 0
    for results, kind, attributes in re.findall(
        COLLECTIVE, function.lower(*arguments).compile(KEEP_BARRIERS).as_text()
    ):
        size = sum(
            4 * math.prod(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\[([\d,]*)\]", results)
        )
        group = group_size(attributes, devices)
        share = {"all-reduce": 2 * (group - 1) / group, "reduce-scatter": group - 1, "collective-permute": 1}
        total += round(size * share.get(kind, (group - 1) / group))
    return total


def main() -> None:
    given, rows = arguments(__doc__), []
    shapes = {
        "qkv": (WIDTH, 3, HEADS, WIDTH // HEADS),
        "out": (HEADS, WIDTH // HEADS, WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
    }
    params = [{name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}] * (
        1 if given.quick else 2
    )
    for batch, seq in [(8, 32), (32, 512)][: 1 if given.quick else None]:
        x = jax.ShapeDtypeStruct((batch, seq, WIDTH), np.float32)
        graph = shardsat.from_jax(transformer, params, x, strict=True)
        for start, pins in list(STARTS.items())[-1 if given.quick else 0 :]:
            replicated = {name: shardsat.Layout.replicated(graph.types[name].rank) for name in graph.parameters}
            job = {
                "train": True,
                "costs": "peak",
                "optimizer": "none",
                "co_shard": True,
                "memory": None,
                "seed": given.seed,
            }
            plan = shardsat.plan(graph, "dp=2,tp=4", pins=replicated | pins, **job)
            least = shardsat.plan(graph, "dp=2,tp=4", pins=replicated | pins, objective="bytes", **job).bytes_sent
            step = shardsat.jax.parallelize(plan)
            flat = {f"{index}.{name}": each for index, layer in enumerate(params) for name, each in layer.items()}
            ours = bytes_sent(step.function, flat | {"x": x}, 0, devices=8) + bytes_sent(
                step.to_weights, flat, 0, devices=8
            )
            weights = [
                {name: step.shardings[f"{index}.{name}"] for name in layer} for index, layer in enumerate(params)
            ]
            propagated = jax.jit(
                jax.value_and_grad(transformer),
                in_shardings=(weights, step.shardings["x"]),
                out_shardings=(None, weights),
            )
            theirs = bytes_sent(propagated, params, x, devices=8)
            sizes = {
                "planned, MiB": plan.bytes_sent / 2**20,
                "compiled, MiB": ours / 2**20,
                "Shardy, MiB": theirs / 2**20,
            }
            rows.append(
                {
                    "tokens": f"{batch} x {seq}",
                    "start": start,
                    **sizes,
                    "Shardy / ours": theirs / ours,
                    "least, MiB": least / 2**20,
                }
            )
    write_table(given.out, "against_shardy", rows)
    plot_bars(
        given.out, "against_shardy", rows, ["tokens", "start"], ["compiled, MiB", "Shardy, MiB"], "MiB sent per device"
    )


if __name__ == "__main__":
    main()
