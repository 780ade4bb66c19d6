"""shardsat against Alpa's pair ILP on HiGHS and on CP-SAT, and against toulbar2: the time to a gap of 0.1%.

All get the same network. shardsat is timed twice: its search alone, and the whole plan, which also builds that network.
"""

import argparse

import peers
from measuring import GAP, JOB_COLUMNS, MEASURED_COLUMNS, TINY, Job, Measured, fresh, median_of, print_heading, run_plan

from shardsat import Hardware, Mesh
from shardsat.base.deadline import Deadline
from shardsat.encodings.table import TableEncoding
from shardsat.planning.building import build_problem
from shardsat.solver.network import Network
from shardsat.solver.presolve.merging import keep_possible_peaks, merge_terms
from shardsat.solver.search import search
from shardsat.solver.settings import Settings
from shardsat.space.options import Options

# Overlap puts maxima in the objective, which not every peer can take.
RACES = [job._replace(overlap=0) for job in (Job(layers=2), Job(), Job(memory="20GiB"))]
QUICK = [TINY._replace(memory="1.1GiB", costs="peak")]
PEERS = {"HiGHS": peers.run_highs, "CP-SAT": peers.run_cpsat, "toulbar2": peers.run_toulbar2}
# For building a peer's model, and for a peer that overruns its time limit.
GRACE_SECONDS = 60
WATCHED_POINTS = 4


def task_of(job: Job) -> peers.Task:
    """Parallel terms are added up. A limit is watched only at a few points: those where shardsat's plan is fullest."""
    hardware = Hardware.load("h100")
    options = Options.checked(hardware, **job.options())
    problem = build_problem(job.graph(), Mesh(job.mesh), hardware, options)
    network = merge_terms(keep_possible_peaks(TableEncoding(problem, Deadline()).network)[0], Deadline())
    solution, cost, *_ = search(network, Settings(GAP), Deadline())
    assert solution is not None and cost is not None, f"no plan fits in {job.memory}"
    fullest = network.profile(network.values(network.usages, solution)).argsort()[-WATCHED_POINTS:]
    return peers.Task(network, fullest.tolist() if job.memory else [], cost)


def run_search(network: Network) -> Measured:
    deadline = Deadline()
    outcome = search(network, Settings(GAP, threads=2), deadline)
    return Measured(deadline.elapsed, outcome.objective, outcome.bound)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="runs of shardsat; the median time is shown")
    parser.add_argument("--cutoff", type=float, default=180, help="seconds for each peer")
    parser.add_argument("--quick", action="store_true", help="one tiny job, to check that this script works")
    args = parser.parse_args()
    jobs, repeats = (QUICK, 1) if args.quick else (RACES, args.repeats)
    print_heading([*JOB_COLUMNS, "Solver", *MEASURED_COLUMNS, "To search", "To plan"])
    blank = "|" + " |" * len(JOB_COLUMNS)
    for job in jobs:
        task = task_of(job)  # This also compiles the kernels, if they are not cached yet.
        ours = [median_of(repeats, run_search, task.network), median_of(repeats, run_plan, job)]
        print(f"| {job} | search | {ours[0]} | | |\n{blank} plan | {ours[1]} | | |", flush=True)
        for name, peer in PEERS.items():
            theirs = fresh(peer, task, args.cutoff, patience=args.cutoff + GRACE_SECONDS)
            finished = theirs.gap is not None and theirs.gap <= GAP * 1.001
            theirs = theirs if finished else theirs._replace(seconds=min(theirs.seconds, args.cutoff))
            ratios = (f"{'' if finished else 'over '}{theirs.seconds / each.seconds:.3g}x" for each in ours)
            print(f"{blank} {name} | {theirs} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
