"""Random jobs, each against random recipes and narrower searches. None of those may cost less than the job's bound."""

import argparse
import contextlib
import random
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import shardsat
from shardsat.pipeline.names import SCHEDULE_NAMES
from shardsat.space.options import OFFLOADED, TARGET_NAMES, switched_on

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.audit import divisors, random_estimates


def random_job(draw: random.Random, fine_tuned: float) -> tuple[shardsat.Graph, int, dict[str, Any]]:
    heads = draw.choice([4, 6, 12])
    dims = {"hidden": 64 * heads * draw.choice([1, 4]), "heads": heads, "vocabulary": draw.choice([1024, 32003])}
    model = draw.choice(["llama3-8b", "llama3-8b", "gpt2", "mixtral-8x7b"])
    if model == "gpt2":
        dims |= {"flash": draw.randrange(2), "dropout": draw.randrange(2)}
    else:
        dims |= {"key_heads": draw.choice(divisors(heads)), "feed_forward": draw.choice([1536, 2048, 7000])}
        dims |= {"tied": draw.randrange(2)} | ({"experts": draw.choice([2, 4, 6])} if model == "mixtral-8x7b" else {})
    sizes = {"layers": draw.choice([1, 1, 2, 3, 5, 6]), "batch": draw.choice([1, 3, 5, 6, 8, 10, 12, 30])}
    graph = shardsat.load_model(model, train=True, seq=draw.choice([96, 384, 1024]), dims=dims, **sizes)
    options = {
        "hardware": draw.choice(["h100", "a100", "tpu-v5p"]),
        "costs": draw.choice(["measured", "measured", "peak"]),
        "target": draw.choice([None] * len(TARGET_NAMES) + list(TARGET_NAMES)),
        "loss": draw.choice([None, None, "chunked"]),
    }
    switches = {"tp_overlap": True, "ep_overlap": True, "dispatcher": "deepep", "cuda_graphs": True, "precision": "fp8"}
    if not options["target"]:
        options |= {key: value for key, value in switches.items() if draw.random() < 0.25}
    if options["hardware"] != "h100":
        options.pop("precision", None)
    devices, adapters = draw.choice([2, 4, 6, 6, 8, 12, 12]), {"lora": draw.choice([4, 12])}
    kinds = [each for each in OFFLOADED if draw.random() < 0.5]
    for fine_tuning in (
        adapters
        | {"lora_targets": draw.choice([None, "q_proj,v_proj,c_attn"]), "base_dtype": draw.choice([None, "nf4"])},
        {"offload": draw.choice([kinds, kinds, "auto"])},
        {"optimizer": draw.choice(["adam8bit", "adafactor", "muon"]), "master_weights": draw.choice([None, False])},
    ):
        options |= fine_tuning if draw.random() < fine_tuned else {}
    return graph, devices, options


def audit(seed: int, recipes: int, seconds: float, fine_tuned: float, tally: Counter[str]) -> None:
    draw = random.Random(seed)
    graph, devices, options = random_job(draw, fine_tuned)
    offloads = [[], *([each] for each in OFFLOADED), OFFLOADED[:2]] if options.get("offload") == "auto" else []
    ways = [options | {"offload": each} for each in offloads] or [options]
    rivals = [each for own in ways for each in random_estimates(graph, devices, -(-recipes // len(ways)), seed, **own)]
    if rivals and draw.random() < 0.5:
        options["memory"] = draw.choice(rivals).peak_memory_bytes
    rivals = [each for each in rivals if each.peak_memory_bytes <= options.get("memory", each.options.memory)]
    rivals = [each for each in rivals if each.fits_the_host]
    job = {"devices": devices, "train": True, "threads": 1, "diagnose": False, **options}
    try:
        plan = shardsat.plan(graph, time_limit=draw.choice([0, seconds, seconds, seconds]), **job)
    except shardsat.InputError:
        tally["refused"] += 1
        tally["below the bound"] += len(rivals)
        return
    # A search never chooses to recompute single ops under Megatron-LM.
    if options["target"]:
        rivals = [each for each in rivals if each.options.recompute not in ("cheap", "selective")]
    best = plan.searched.best_recipe
    faster = [each for each in rivals if best and best.proved and each.cost < 0.995 * best.step_seconds]
    tally["recipes"] += len(rivals)
    tally["of those, with a split backward pass"] += sum(each.options.schedule != "1f1b" for each in rivals)
    tally["of those, with a speed-up"] += sum(bool(switched_on(each.options)) for each in rivals)
    tally["of those, with LoRA"] += sum(bool(each.options.lora) for each in rivals)
    tally["of those, with offloading"] += sum(bool(each.options.offload) for each in rivals)
    schedule = {"pipeline": 2, "schedule": draw.choice(SCHEDULE_NAMES)}
    for narrower in draw.sample(
        [{"pipeline": ranks} for ranks in divisors(devices)] + [{"recompute": "none"}, {"microbatches": 1}, schedule], 2
    ):
        with contextlib.suppress(shardsat.InputError):
            if (found := shardsat.plan(graph, time_limit=seconds / 3, **job | narrower)).cost is not None:
                rivals.append(found)
                tally["narrower searches"] += 1
    bound = float("inf") if plan.status == "infeasible" else plan.lower_bound
    below = [each for each in rivals if each.cost < bound]
    tally.update(
        {
            "jobs": 1,
            "gap met": plan.gap is not None and plan.gap <= 0.01,
            "best recipe proved": bool(best and best.proved),
        }
    )
    tally.update({"below the bound": len(below), "faster than the best recipe": len(faster)})
    for each in below + faster:
        print(
            f"seed {seed}: {each.recipe or each.mesh} costs {each.cost}; the bound is {bound}, and the best is {best}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first job")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=6, help="the time limit of a job that has any time")
    parser.add_argument("--fine-tuned", type=float, default=0.25, help="the share with each of fine-tuning's options")
    parser.add_argument("--quick", action="store_true", help="one small job, to see that the experiment runs")
    given, tally, start = parser.parse_args(), Counter[str](), time.monotonic()
    warnings.simplefilter("ignore", shardsat.Notice)
    for seed in range(given.first, given.first + (1 if given.quick else given.jobs)):
        audit(seed, *((3, 0.5) if given.quick else (20, given.seconds)), given.fine_tuned, tally)
    for name, count in [*tally.items(), ("seconds", round(time.monotonic() - start))]:
        print(f"| {name} | {count} |")
    sys.exit(bool(tally["below the bound"] or tally["faster than the best recipe"]))


if __name__ == "__main__":
    main()
