"""Which known scheme the optimum is, from no pins, by memory limit and link speed; and the 1-D to 2-D crossover."""

import dataclasses
import math
from collections import Counter

from study import arguments, plot_bars, write_table

import shardsat

H100 = shardsat.Hardware.load("h100")


def scheme(plan: shardsat.Plan) -> str:
    """Read off the feed-forward block that holds most of the weights, by what most layers do."""
    tensors, found = plan.tensors, Counter()
    for op in plan.ops:
        weight = op.inputs[-1] if op.inputs else ""
        if op.phase != "forward" or not weight.endswith("up_proj.weight"):
            continue
        if shardsat.Layout.parse(op.operands[1]).split_axes:
            residual = f"block.{weight.split('.')[2]}.residual"
            tokens_split = any(tensors.get(f"{residual}:saved", tensors[residual]).dims[:2])
            found["Megatron, sequence parallel" if tokens_split else "Megatron"] += 1
        elif not shardsat.Layout.parse(op.operands[0]).split_axes:
            found["replicated"] += 1
        else:
            stages = (f"{weight}:optimizer", f"{weight}:grad", f"{weight}:saved")
            split = [bool(tensors[name].split_axes) for name in stages]
            found[
                "ZeRO-3" if split[2] else "ZeRO-2" if all(split[:2]) else "ZeRO-1" if split[0] else "data parallel"
            ] += 1
    return found.most_common(1)[0][0]


def schemes(quick: bool, seed: int) -> list[dict]:
    rows = []
    for tokens in [2**13] if quick else [2**9, 2**13, 2**17]:
        seq = min(tokens // 8, 4096)
        graph = shardsat.load_model("llama3-8b", train=True, layers=1 if quick else 8, batch=tokens // seq, seq=seq)
        for bandwidth, latency in [(450, 1e-6)] if quick else [(25, 1e-6), (450, 1e-6), (450, 1e-3)]:
            hardware = dataclasses.replace(H100, node_bandwidth=bandwidth * 1e9, node_latency=latency)
            for optimizer in ("adam", "none")[: 1 if quick else 2]:
                job = {
                    "train": True,
                    "costs": "peak",
                    "hardware": hardware,
                    "optimizer": optimizer,
                    "seed": seed,
                    "threads": 1,
                    "time_limit": 20,
                }
                free = shardsat.plan(graph, "8", memory=None, **job)
                least = shardsat.plan(graph, "8", memory=None, objective="memory", **job).peak_memory_bytes
                tight = shardsat.plan(graph, "8", memory=min(free.peak_memory_bytes, int(1.03 * least)), **job)
                row = {"tokens": tokens, "GB/s": bandwidth, "latency, us": round(latency * 1e6), "optimizer": optimizer}
                rows.append(
                    row
                    | {"no limit": scheme(free), "tight limit": scheme(tight), "tight / free": tight.cost / free.cost}
                )
    return rows


def crossover(quick: bool) -> list[dict]:
    """A feed-forward block whose weights stay in place, with one axis for all devices or with the best two."""
    tokens, width, rows = 64, 4096, []
    graph = shardsat.Graph()
    wide = graph.op("matmul", graph.input("in", [tokens, width]), graph.parameter("up", [width, 4 * width]))
    graph.output(graph.op("matmul", graph.op("gelu", wide), graph.parameter("down", [4 * width, width]), name="out"))

    def sent(*mesh: int) -> float:
        """In units of tokens x width elements. The limit leaves room for the weights only once."""

        def chainable(model, tensor):
            for layout, literal in tensor("out").literals.items():
                model.add(tensor("in").lies_as(layout) == literal)

        limit = 2 * 8 * width**2 // math.prod(mesh) + 8 * tokens * width
        plan = shardsat.plan(
            graph, mesh, objective="bytes", costs="peak", co_shard=True, memory=limit, gap=0, constraints=chainable
        )
        return plan.bytes_sent / (2 * tokens * width)

    for devices in [4] if quick else [4, 8, 16, 64]:
        pairs = [(first, devices // first) for first in (2, 4, 8) if first**2 <= devices]
        formula = min(2 * (y - 1 + 4 * (x - 1)) / devices for x, y in pairs)
        rows.append(
            {
                "devices": devices,
                "one axis": sent(devices),
                "1-D formula": 2 * (devices - 1) / devices,
                "two axes": min(sent(*pair) for pair in pairs),
                "2-D formula": formula,
            }
        )
    return rows


def main() -> None:
    given = arguments(__doc__)
    rows = schemes(given.quick, given.seed)
    write_table(given.out, "rediscovery", rows)
    plot_bars(
        given.out,
        "rediscovery",
        rows,
        ["tokens", "GB/s", "latency, us", "optimizer", "no limit", "tight limit"],
        ["tight / free"],
        "step time under the tight limit, over the free one",
    )
    rows = crossover(given.quick)
    write_table(given.out, "crossover", rows)
    plot_bars(given.out, "crossover", rows, ["devices"], list(rows[0])[1:], "elements sent, over tokens x width")


if __name__ == "__main__":
    main()
