"""What it costs to allow only one mesh axis on a tensor dim."""

from study import arguments, plot_bars, write_table

import shardsat

# Model, batch, sequence, mesh.
JOBS = [
    ("mlp", 64, 2048, "8x8"),
    ("gpt2", 64, 1024, "2x4"),
    ("gpt2", 512, 1024, "8x8"),
    ("llama3-8b", 32, 4096, "8x8"),
    ("llama3-8b", 8, 8192, "8x8"),
    ("llama3-8b", 64, 4096, "32x2"),
    ("llama3-70b", 32, 4096, "16x8"),
]


def main() -> None:
    given, rows = arguments(__doc__), []
    for model, batch, seq, mesh in JOBS[: 1 if given.quick else None]:
        graph = shardsat.load_model(model, train=True, batch=batch, seq=seq)
        row = {"model": model, "batch": f"{batch} x {seq}", "mesh": mesh}
        for objective, limit in (("time", "hardware"), ("memory", None)):
            job = {"train": True, "costs": "peak", "objective": objective, "memory": limit, "seed": given.seed}
            single, shared = (shardsat.plan(graph, mesh, co_shard=each, **job) for each in (False, True))
            row[objective] = single.cost / shared.cost
            row[f"{objective}: gaps, %"] = round(100 * max(single.gap, shared.gap), 3)
        rows.append(row)
    write_table(given.out, "co_sharding", rows)
    plot_bars(
        given.out,
        "co_sharding",
        rows,
        ["model", "batch", "mesh"],
        ["time", "memory"],
        "one axis per dim, over co-sharded",
    )


if __name__ == "__main__":
    main()
