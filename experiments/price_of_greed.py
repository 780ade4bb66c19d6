"""What the greedy merge costs over the optimum: for single ops, random graphs and real models."""

import gzip
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from study import arguments, plot_bars, write_table

import shardsat

# The recorded cases have tiny tensors. With no latency, their bytes count as a large tensor's would.
NO_LATENCY = shardsat.Hardware("no latency", 1e9, 2**40, 3.4e6, 8, 4.5e5, 0, 5e4, 0)
OPS = ("einsum", "matmul", "tile")


def summary(ratios: list[float]) -> dict:
    return {
        "cases": len(ratios),
        "optimal, %": round(100 * statistics.fmean(ratio < 1.0001 for ratio in ratios)),
        "geometric mean": statistics.geometric_mean(ratios),
        "worst": max(ratios),
    }


def heuristic(case: dict, answer: dict) -> str:
    """The one heuristic that changed the operands, judged by what became of each layout."""
    fired = set()
    for before, after in zip(case["inputs"], answer["inputs"], strict=True):
        if set(before["partial"]) - set(after["partial"]):
            fired.add("clearing partials")
        for old, new in zip(before["dims_mapping"], after["dims_mapping"], strict=True):
            if len(old) > 1 and len(new) == 1 and new[0] in old:
                fired.add("largest axis wins")
            elif set(old) - set(new):
                others = [each for side in answer["inputs"] for axes in side["dims_mapping"] for each in axes]
                fired.add("first axis wins" if set(old) & set(others) else "a dim must be whole")
    return "several" if len(fired) > 1 else next(iter(fired), "none: only slices")


def single_ops(path: Path, most: int | None) -> list[dict]:
    with gzip.open(path, "rt") as file:
        cases = [case for case in map(json.loads, file) if case["op"] in OPS and case["direction"] == "forward"]
    ratios = defaultdict(list)
    for case in cases[:: len(cases) // most if most else 1]:
        answer = shardsat.infer(case, optimal=True, hardware=NO_LATENCY)
        if answer.get("cost") and answer["optimal"].get("cost"):
            for group in (case["op"], heuristic(case, answer)):
                ratios[group].append(answer["cost"] / answer["optimal"]["cost"])
    return [
        {"group": group, **summary(ratios[group])}
        for group in sorted(ratios, key=lambda group: (group not in OPS, group))
    ]


def random_graph(rng: random.Random) -> shardsat.Graph:
    graph = shardsat.Graph()
    made = [graph.input("x", [rng.choice([16, 64, 256]), rng.choice([128, 1024]), rng.choice([1024, 4096])])]
    for index in range(rng.randint(4, 12)):
        shape, op = graph.types[made[-1]].shape, rng.choice(["matmul", "matmul", "add", "gelu", "softmax", "rms_norm"])
        others = [rng.choice([name for name in made if graph.types[name].shape == shape])] * (op == "add")
        if op == "matmul" or not index:
            op, others = "matmul", [graph.parameter(f"w{index}", [shape[-1], rng.choice([1024, 4096, 16_384])])]
        made.append(graph.op(op, made[-1], *others))
    graph.output(made[-1])
    return graph


def at_limits(graph: shardsat.Graph, mesh: str, seed: int) -> Iterator[tuple[str, shardsat.Comparison]]:
    """With no limit, and with one halfway between the free plan's peak and the least there is."""
    job = {"train": True, "co_shard": True, "seed": seed, "threads": 1, "time_limit": 20}
    free = shardsat.compare(graph, mesh, memory=None, **job)
    least = shardsat.plan(graph, mesh, memory=None, objective="memory", gap=0.02, **job).peak_memory_bytes
    yield "none", free
    yield "tight", shardsat.compare(graph, mesh, memory=(free.plan.peak_memory_bytes + least) // 2, **job)


def random_graphs(meshes: list[str], count: int, seed: int) -> list[dict]:
    rows = []
    for mesh in meshes:
        rng, ratios = random.Random(seed), defaultdict(list)
        for _ in range(count):
            for limit, comparison in at_limits(random_graph(rng), mesh, seed):
                ratios[limit].append(comparison.ratio)
        for limit, found in ratios.items():
            fitting = list(filter(None, found))
            rows += (
                [{"mesh": mesh, "limit": limit, "no recipe fits": found.count(None), **summary(fitting)}]
                if fitting
                else []
            )
    return rows


def real_models(jobs: list[tuple[str, int | None, str]], seed: int) -> list[dict]:
    rows = []
    for model, layers, mesh in jobs:
        for limit, comparison in at_limits(shardsat.load_model(model, train=True, layers=layers, batch=64), mesh, seed):
            alone = next((each for each in comparison.baselines if each.source == "plan"), None)
            ratios = {"best recipe": comparison.ratio, "merge alone": alone and alone.cost / comparison.plan.cost}
            rows.append(
                {"model": model, "mesh": mesh, "limit": limit, **ratios, "gap, %": round(100 * comparison.plan.gap, 3)}
            )
    return rows


def main() -> None:
    given = arguments(__doc__, cases="Paddle's recorded cases, such as tests/data/paddle/cases.jsonl.gz")
    meshes = ["8"] if given.quick else ["8", "4x8"]
    models = [
        ("gpt2", None, "8"),
        ("gpt2", None, "4x8"),
        *(("llama3-8b", None, mesh) for mesh in ("64", "8x8", "32x2")),
    ]
    studies = [
        ("greed_ops", single_ops(given.cases, 20 if given.quick else None), ["group"], ["geometric mean"]),
        (
            "greed_graphs",
            random_graphs(meshes, 1 if given.quick else 20, given.seed),
            ["mesh", "limit"],
            ["geometric mean", "worst"],
        ),
        (
            "greed_models",
            real_models([("gpt2", 1, "8")] if given.quick else models, given.seed),
            ["model", "mesh", "limit"],
            ["best recipe", "merge alone"],
        ),
    ]
    for name, rows, labels, columns in studies:
        write_table(given.out, name, rows)
        plot_bars(given.out, name, rows, labels, columns, "greedy cost over the optimum")


if __name__ == "__main__":
    main()
