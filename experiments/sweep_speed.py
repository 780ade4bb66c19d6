"""How long the sweep of Llama-3-8B over 64 devices takes, and the diagnosis of a 70B job."""

import time

from study import arguments, plot_bars, write_table

import shardsat

PINS = {"input_ids": "[dp, -]", "*.mlp.*": "[-, -]", "*norm.weight": "[-]", "*.q_proj.weight": "[tp, -]"}


def main() -> None:
    given, rows = arguments(__doc__), []
    sizes = {"train": True, "seq": 4096, "layers": 1 if given.quick else None}
    graph = shardsat.load_model("llama3-8b", **sizes)
    small = {"devices": 4, "memory": None, "workers": 1}
    start = time.perf_counter()
    found = shardsat.sweep(graph, train=True, seed=given.seed, **small if given.quick else {"devices": 64})
    outcome = f"{found.best.mesh}, {sum(point.status == 'cut' for point in found.points)} of {len(found.points)} cut"
    rows.append({"job": "8B sweep", "seconds": time.perf_counter() - start, "outcome": outcome})
    limit = "4GiB" if given.quick else "90GiB"
    plan = shardsat.plan(
        shardsat.load_model("llama3-70b", **sizes), "dp=8,tp=8", train=True, costs="peak", pins=PINS, memory=limit
    )
    rows.append({"job": "70B conflict", "seconds": plan.search_seconds, "outcome": " and ".join(plan.reason.conflict)})
    write_table(given.out, "sweep_speed", rows)
    plot_bars(given.out, "sweep_speed", rows, ["job"], ["seconds"], "seconds")


if __name__ == "__main__":
    main()
