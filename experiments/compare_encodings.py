"""The direct encoding against the table on CP-SAT and the full search."""

from study import arguments, plot_bars, write_table

import shardsat

WAYS = {"direct": {"encoding": "direct"}, "table on CP-SAT": {"without": ["presolve", "messages"]}, "full search": {}}
# Model, layers, mesh, and the limit as a share of the free plan's peak.
SIZES = [
    ("mlp", 1, "8", 0.95),
    ("mlp", 8, "8", 0.95),
    ("mlp", 1, "8x8", 0.95),
    ("llama3-8b", 1, "8", 0.95),
    ("llama3-8b", 2, "8x8", 0.95),
    ("llama3-8b", 1, "4x4x4", 0.95),
]


def job(model: str, layers: int, mesh: str, share: float, seed: int) -> tuple[shardsat.Graph, dict]:
    graph = shardsat.load_model(model, train=True, layers=layers, seq=4096)
    options = {
        "mesh": mesh,
        "train": True,
        "costs": "peak",
        "seed": seed,
        "threads": 1,
        "diagnose": False,
        "memory": None,
    }
    free, lean = (shardsat.plan(graph, objective=each, gap=0.01, **options) for each in ("time", "memory"))
    # Halfway to the leanest plan at most, so that the limit can be met.
    return graph, options | {
        "memory": max(int(share * free.peak_memory_bytes), (free.peak_memory_bytes + lean.peak_memory_bytes) // 2)
    }


def outcome(graph: shardsat.Graph, seconds: float, **options) -> tuple[float, float | None]:
    """The time taken, and the gap in percent."""
    plan = shardsat.plan(graph, time_limit=seconds, **options)
    return round(plan.search_seconds, 2), None if plan.gap is None else round(100 * plan.gap, 3)


def main() -> None:
    given, rows = arguments(__doc__), []
    for size in SIZES[: 1 if given.quick else None]:
        graph, options = job(*size, given.seed)
        rows.append({"job": "{} x {} on {}".format(*size), "ops": len(graph.nodes)})
        for way, changes in WAYS.items():
            rows[-1][f"{way}, s"], rows[-1][f"{way}, gap %"] = outcome(graph, 8, **options, **changes)
    write_table(given.out, "encodings", rows)
    plot_bars(
        given.out,
        "encodings",
        rows,
        ["job"],
        [f"{way}, s" for way in WAYS],
        "seconds to a 0.1% gap, or to the limit of 8",
    )


if __name__ == "__main__":
    main()
