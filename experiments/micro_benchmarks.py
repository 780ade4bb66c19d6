"""The measured cost model against published timings of collectives, products and attention.

The folder holds collectives.csv, matmul.csv and attention.csv. These are short runs, so `sustained_share` is 1.
"""

import csv
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from study import arguments, write_table

from shardsat import Hardware, Layout, Mesh
from shardsat.cost.links import message_bytes
from shardsat.cost.model import CostModel
from shardsat.planning.building import COST_MODELS
from shardsat.sharding.moves import Collective
from shardsat.tasks.strategies import lone_node

Row = dict[str, str]
Model = Callable[[Mesh, Hardware], CostModel]


def hardware_of(row: Row) -> Hardware:
    return replace(Hardware.load(row["hardware"]), sustained_share=1)


def collective(row: Row, model: Model) -> int:
    kind, devices = Collective(row["collective"].replace("send_recv", "permute")), int(row["gpus"])
    hardware = replace(hardware_of(row), devices_per_node=devices // int(row["nodes"]))
    local_bytes = int(row["message_bytes"]) // message_bytes(kind, devices, 1)
    return model(Mesh(all=devices), hardware).traffic(kind, ("all",), local_bytes).nanoseconds


def on_one_device(row: Row, model: Model, op: str, shapes: list[list[int]], attrs: dict) -> int:
    dtypes = ["f32" if len(shape) == 3 else "bf16" for shape in shapes]
    signature = lone_node(op, shapes, dtypes, attrs).signature
    layouts = tuple(Layout.replicated(each.rank) for each in signature.operands + signature.results)
    return model(Mesh([1]), hardware_of(row)).strategy(signature, layouts).nanoseconds


def product(row: Row, model: Model) -> int:
    m, n, k = (int(row[dim]) for dim in "mnk")
    return on_one_device(row, model, "matmul", [[m, k], [k, n]], {})


def attention(row: Row, model: Model) -> int:
    batch, seq, heads, key_heads, width = (int(row[key]) for key in ("batch", "seq", "heads", "kv_heads", "head_dim"))
    query, key, attrs = [batch, seq, heads, width], [batch, seq, key_heads, width], {"causal": row["causal"] == "1"}
    if row["pass"] == "forward":
        return on_one_device(row, model, "flash_attention", [query, key, key], attrs)
    attrs |= {"scale": None, "dropout": 0, "seed": 0, "window": None, "of_mask": False}
    return on_one_device(row, model, "attention_grad", [query, query, [batch, heads, seq], query, key, key], attrs)


KINDS = {
    "collectives": (
        collective,
        lambda row: "collectives in a node" if row["nodes"] == "1" else "collectives across nodes",
    ),
    "matmul": (product, lambda row: "products"),
    "attention": (attention, lambda row: f"attention, {row['pass']}"),
}


def main() -> None:
    given, table = arguments(__doc__, kernels="the folder of timings"), []
    for name, (predict, label) in KINDS.items():
        groups = defaultdict(list)
        with (given.kernels / f"{name}.csv").open(newline="") as file:
            for row in csv.DictReader(file):
                groups[label(row), row["hardware"]].append(row)
        for (what, hardware), rows in sorted(groups.items()):
            table.append({"what": what, "hardware": hardware, "timings": len(rows)})
            for costs, model in COST_MODELS.items():
                errors = [abs(predict(row, model) / 1e9 / float(row["seconds"]) - 1) for row in rows]
                table[-1][f"{costs}: median error, %"] = round(100 * statistics.median(errors), 1)
    write_table(given.out, "micro_benchmarks", table)


if __name__ == "__main__":
    main()
