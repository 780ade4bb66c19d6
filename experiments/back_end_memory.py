"""The torch back end's real peak beside the plan's, over a whole step of Adam in bf16, on two gloo processes.

The real peak is the most that torch's allocator holds, with all that outlasts a step. It exits with 1 if a plan's
peak is below the real one, or more than a tenth above.
"""

import argparse
import bisect
import gc
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import transformers
from measuring import print_heading
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

import shardsat
from shardsat.torch import parallelize, shard_optimizer

RANKS = 2
SEQUENCES, LENGTH = 2, 512
"""Of one microbatch on one device."""
SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "use_cache": False}
GATED = {"intermediate_size": 384, "num_key_value_heads": 2, "head_dim": 32}
MODELS = {
    "llama": GATED,
    "qwen3": GATED,
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "gemma2": GATED,
    "mixtral": GATED | {"num_local_experts": 4},
}
# Only the loss is large enough to be compiled.
QUICK = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "num_hidden_layers": 2}
# Each a ZeRO stage, what is recomputed, and the microbatches.
SETTINGS = list(itertools.product((0, 3), ("none", "block"), (1, 2)))
MOST_ABOVE = 1.1


def real_peak(config, plan: shardsat.Plan, device_mesh, microbatches: int) -> int:
    """Of the second step. The first compiles, and makes the optimizer's state."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    optimizer = shard_optimizer(parallelize(model, plan, device_mesh, own_share=True), torch.optim.AdamW)

    def step() -> None:
        for _ in range(microbatches):
            ids, labels = torch.randint(config.vocab_size, (2, SEQUENCES, LENGTH))
            (model(input_ids=ids, labels=labels).loss / microbatches).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    before = live_blocks()
    with torch.profiler.profile(profile_memory=True) as seen:
        step()
    events = sorted(flattened(seen.profiler.kineto_results.experimental_event_tree()), key=lambda e: e.start_time_ns)
    changes = [(each.extra_fields.ptr, each.extra_fields.alloc_size) for each in events if each.name == "[memory]"]
    return max(bytes_held(before + changes))


def live_blocks() -> list[tuple[int, int]]:
    """The address and the bytes of every tensor in this process."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu)
    return [(each.data_ptr(), each.nbytes()) for each in map(torch.Tensor.untyped_storage, tensors)]


def flattened(events) -> Iterator:
    for each in events:
        yield each
        yield from flattened(each.children)


def bytes_held(changes: Iterable[tuple[int, int]]) -> Iterator[int]:
    """After each change. The profiler misses what gloo's threads free, so that counts until its place is used again."""
    blocks: list[tuple[int, int]] = []
    total = 0
    for address, size in changes:
        first = bisect.bisect(blocks, address, key=sum)
        last = bisect.bisect_left(blocks, (address + abs(size), 0))
        total += max(size, 0) - sum(length for _, length in blocks[first:last])
        blocks[first:last] = [(address, size)] * (size > 0)
        yield total


def rank_main(rank: int, folder: Path, jobs: list) -> None:
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    device_mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("dp",))
    for config, (zero, recompute, microbatches), plan in jobs:
        torch.manual_seed(0)
        real = torch.tensor(real_peak(config, plan, device_mesh, microbatches))
        distributed.all_reduce(real, distributed.ReduceOp.MAX)
        ratio = plan.peak_memory_bytes / real.item()
        if not 1 <= ratio <= MOST_ABOVE:
            (folder / "missed").touch()
        if rank == 0:
            sizes = f"{plan.peak_memory_bytes / 2**20:.2f} | {real.item() / 2**20:.2f}"
            short = max(0, real.item() - plan.peak_memory_bytes)
            print(
                f"| {config.model_type} | {zero} | {recompute} | {microbatches} | {sizes} | {short} | {ratio:.3f} |",
                flush=True,
            )
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default, {', '.join(MODELS)}")
    parser.add_argument("--vocabulary", type=int, default=4096, help="with a small one, the peak is not at the loss")
    parser.add_argument("--expert-load", type=float, default=1.0, help="as for a plan. No queue exceeds 2")
    parser.add_argument("--quick", action="store_true", help="one small case, to see that the benchmark runs")
    args, jobs = parser.parse_args(), []
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}. Choose among {', '.join(MODELS)}.")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models or (["llama"] if args.quick else MODELS):
            config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | (QUICK if args.quick else {}))
            config.vocab_size = args.vocabulary
            config.save_pretrained(folder)
            for zero, recompute, microbatches in [(3, "none", 2)] if args.quick else SETTINGS:
                graph = shardsat.load_model(folder, train=True, batch=RANKS * SEQUENCES * microbatches, seq=LENGTH)
                recipe = f"dp={RANKS},zero={zero},recompute={recompute},micro_batch={SEQUENCES}"
                plan = shardsat.estimate(graph, recipe, train=True, expert_load=args.expert_load)
                jobs.append((config, (zero, recompute, microbatches), plan))
        print_heading(["Model", "ZeRO", "Recomputed", "Microbatches", "Planned, MiB", "Real", "Bytes short", "Ratio"])
        torch.multiprocessing.start_processes(rank_main, (Path(folder), jobs), RANKS, start_method="fork")
        raise SystemExit(int(Path(folder, "missed").exists()))


if __name__ == "__main__":
    main()
