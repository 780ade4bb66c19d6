"""Predicts published training runs with `shardsat.estimate`. It only turns a row's columns into a user's options.

Reads a CSV file with a row for each run, and writes `id, step_seconds, peak_memory_gib, fits` for each. A blank cell
means the product's default. A run that cannot be priced gets blanks, and the reasons are counted on standard error.
"""

import argparse
import csv
import dataclasses
import multiprocessing
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import shardsat

COLUMNS = ("id", "step_seconds", "peak_memory_gib", "fits")
Row = dict[str, str]


def model_of(row: Row) -> shardsat.Graph:
    columns = {"hidden": "hidden", "heads": "heads", "feed_forward": "ffn", "vocabulary": "vocab", "positions": "seq"}
    dims = {name: int(row[column]) for name, column in columns.items()} | {"flash": int(row["flash_attention"] != "0")}
    if row["gated_mlp"] == "1":
        model = "llama3-8b"
        dims |= {"key_heads": int(row["kv_heads"] or row["heads"]), "tied": int(row["tied"] or 0)}
        if row["experts"] not in ("", "0", "1"):
            dims |= {"experts": int(row["experts"]), "routes": int(row["top_k"] or 2)}
        dims |= {"fused_norm": int(row["fused_kernels"] not in ("none", "softmax"))}
    else:  # Of these families, only GPT trains with dropout.
        model, dims = "gpt2", dims | {"joined_qkv": 0, "dropout": int(row["family"] == "gpt")}
    sizes = {"batch": int(row["global_batch"]), "seq": int(row["seq"]), "layers": int(row["layers"])}
    return shardsat.load_model(model, train=True, dtype=row["dtype"] or None, dims=dims, **sizes)


def recipe_of(row: Row) -> shardsat.Recipe:
    keys = {key: row[key] for key in ("dp", "tp", "cp", "pp", "ep", "zero", "micro_batch") if row[key]}
    if row["virtual_stages"] and row["pp"] not in ("", "1"):
        keys["interleave"] = row["virtual_stages"]
    if row["zero_group"] and row["zero"] not in ("", "0"):
        keys["zero_group"] = row["zero_group"]
    recompute = {"selective-op": "selective", "some-layers": "selective"}.get(row["recompute"], row["recompute"])
    return shardsat.Recipe(**keys, sp=row["sequence_parallel"] == "1", recompute=recompute or None)


def hardware_of(row: Row, changes: dict[str, float]) -> shardsat.Hardware:
    keys: dict[str, Any] = {"base": row["hardware"].removesuffix("-80")}
    if row["gpus_per_node"]:
        keys["devices_per_node"] = int(row["gpus_per_node"])
    if row["network_gbps_per_gpu"]:
        keys["network_bandwidth"] = float(row["network_gbps_per_gpu"]) * 1e9 / 8
    hardware = shardsat.Hardware.from_json(keys | changes)
    # The presets were timed with the best kernel for their chip. These are the speed-ups that the FlashAttention
    # papers report: version 2 is about twice as fast as 1, and from the H100 on, 3 is 1.5 to 2 times as fast as 2.
    slower = 2 if row["flash_attention"] == "1" else 1
    if row["flash_attention"] in ("1", "2") and hardware.flops >= shardsat.Hardware.load("h100").flops:
        slower *= 1.75
    return dataclasses.replace(hardware, attention_efficiency=hardware.attention_efficiency / slower)


def options_of(row: Row) -> dict[str, Any]:
    unfused = row["compiled"] != "1" and row["fused_kernels"] in ("none", "softmax", "rmsnorm")
    return {
        "kernels": "eager" if unfused else None,
        "overlap": 0 if row["overlap_dp"] == "0" else None,
        "reduce_dtype": "f32" if row["grad_dtype"] == "fp32" else None,
    }


def predict(row: Row, changes: dict[str, float]) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=shardsat.Notice):
            recipe, hardware = recipe_of(row), hardware_of(row, changes)
            plan = shardsat.estimate(model_of(row), recipe, train=True, hardware=hardware, **options_of(row))
    except shardsat.InputError as error:
        return {"id": row["id"], "reason": str(error).rpartition(", and ")[2]}
    return dict(
        zip(COLUMNS, (row["id"], plan.step_seconds, plan.peak_memory_bytes / 2**30, int(plan.fits)), strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key of all hardware")
    args = parser.parse_args()
    changes = {key: float(value) for key, _, value in (each.partition("=") for each in args.set)}
    with args.jobs.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with multiprocessing.Pool() as pool:
        predictions = pool.starmap(predict, [(row, changes) for row in rows], chunksize=4)
    with args.output.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(predictions)
    for reason, count in Counter(each["reason"] for each in predictions if "reason" in each).most_common():
        print(f"{count} runs were not priced: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
