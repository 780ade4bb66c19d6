"""The search with each step switched off in turn, on the jobs where it is slowest and on contest problems.

Every run has one thread, and a process of its own. Linux only.
"""

import functools
import multiprocessing
from pathlib import Path

from hard_jobs import residual_blocks
from study import arguments, plot_bars, write_table

import shardsat

STEPS = (
    "baseline", "presolve", "messages", "folding", "beam", "swaps", "wildcards", "splicing", "branching", "cp-sat",
    "exploring", "repairing", "shortlist",
)  # fmt: skip
GAP = 0.001
PLAN_SECONDS, CONTEST_SECONDS = 10, 20
# The contest's runs are many, and compared only with each other.
CONTEST_WORKERS = 2


def llama(**sizes: int) -> shardsat.Graph:
    return shardsat.load_model("llama3-8b", train=True, **{"batch": 32, "seq": 4096} | sizes)


JOBS = {
    "2 layers": (lambda: llama(layers=2), {"mesh": "8x8", "memory": "2.85GiB"}),
    "1 layer": (lambda: llama(layers=1), {"mesh": "4x4x4", "memory": "2.13GiB"}),
    "bytes": (llama, {"mesh": "8x8", "objective": "bytes"}),
    "long": (lambda: llama(batch=64, seq=8192), {"mesh": "8x8"}),
    "too tight": (lambda: llama(batch=64, seq=8192), {"mesh": "8x8", "memory": "34GiB"}),
    "seam": (lambda: residual_blocks(100), {"mesh": "2x4", "memory": "500MB", "co_shard": False, "costs": "peak"}),
}
QUICK = {"seam": (lambda: residual_blocks(2), {"mesh": "4", "memory": "30MB"})}

Outcome = tuple[float, float | None, float | None, str]
"""Seconds, cost, gap and status."""


def run_plan(name: str, without: list[str], quick: bool, seed: int) -> Outcome:
    graph, options = (QUICK if quick else JOBS)[name]
    options = {"train": True, "co_shard": True, "threads": 1, "gap": GAP, "diagnose": False} | options
    plan = shardsat.plan(graph(), without=without, time_limit=PLAN_SECONDS, seed=seed, **options)
    return plan.search_seconds, plan.cost, plan.gap, plan.status


def run_contest(problem: Path, without: list[str], seed: int) -> Outcome:
    solution = shardsat.solve(problem, without=without, time_limit=CONTEST_SECONDS, threads=1, seed=seed)
    return solution.seconds, solution.cost, solution.gap, solution.status


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def cell(outcome: Outcome, least_cost: float | None, wanted: float) -> str:
    """The time if the search met the gap, or else the gap that it left. Then any cost above the least."""
    taken, cost, gap, status = outcome
    if cost is None or gap is None or not least_cost:
        return f"{taken:.1f} s" if status == "infeasible" else "no plan"
    if cost > 10 * least_cost:
        return "over 10x"
    ending = f"{taken:.1f} s" if gap <= wanted else percent(gap)
    excess = cost / least_cost - 1
    return ending + (f" (+{percent(excess)})" if excess >= 0.001 else "")


def ablate(folder: Path, table: str, run: functools.partial, cases: dict, seconds: float, workers: int) -> None:
    steps = ["nothing", *(step for step in STEPS if step != "baseline" or run.func is run_plan)]
    rows, times = ([{"without": step} for step in steps] for _ in range(2))
    with multiprocessing.get_context("fork").Pool(workers, maxtasksperchild=1) as pool:
        for name, case in cases.items():
            outcomes = pool.starmap(run, [(case, [] if step == "nothing" else [step]) for step in steps], chunksize=1)
            least_cost = min((cost for _, cost, _, _ in outcomes if cost), default=None)
            for row, timed, outcome in zip(rows, times, outcomes, strict=True):
                row[name], timed[name] = (
                    cell(outcome, least_cost, GAP if run.func is run_plan else 0),
                    round(outcome[0], 1),
                )
    write_table(folder, table, rows)
    plot_bars(folder, table, times, ["without"], list(cases), f"seconds to the gap, or to the limit of {seconds}")


def main() -> None:
    given = arguments(__doc__, optional={"contest": "a folder of contest problems, as NAME.json.gz"})
    shardsat.plan(llama(layers=2), "4x2", train=True, memory="9GiB", gap=0.01)  # Loads the kernels, for all the runs.
    jobs = {name: name for name in (QUICK if given.quick else JOBS)}
    ablate(
        given.out, "ablation", functools.partial(run_plan, quick=given.quick, seed=given.seed), jobs, PLAN_SECONDS, 1
    )
    if given.contest:
        problems = {path.name.partition(".")[0]: path for path in sorted(given.contest.glob("*.json.gz"))}
        run = functools.partial(run_contest, seed=given.seed)
        ablate(given.out, "ablation_contest", run, problems, CONTEST_SECONDS, CONTEST_WORKERS)


if __name__ == "__main__":
    main()
