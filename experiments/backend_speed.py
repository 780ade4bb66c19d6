"""The torch back end beside DDP and FSDP2, with the same layouts, on two gloo processes: CPU time for a whole step."""

import argparse
import copy
import os
import statistics
import tempfile
import time

import torch
import transformers
from measuring import print_heading
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardsat
from shardsat.torch import parallelize, shard_optimizer

RANKS = 2
# Each a hidden size, the layers, the vocabulary, the batch and the sequence's length.
SIZES = [(256, 4, 2048, 8, 128), (128, 4, 1024, 4, 64), (512, 2, 8192, 4, 256)]
RECIPES = {"DDP": f"dp={RANKS}", "FSDP2": f"dp={RANKS},zero=3"}


def peer(name: str, model, device_mesh):
    if name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=device_mesh, reshard_after_forward=True)
    return model, torch.optim.AdamW(model.parameters())


def step(model, optimizer, ids) -> tuple[float, float]:
    """Its CPU seconds, in all of the process's threads, and its loss."""
    distributed.barrier()
    start = time.process_time()
    (loss := model(input_ids=ids, labels=ids).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.process_time() - start, loss.item()


def rank_main(rank: int, folder: str, jobs: list, steps: int) -> None:
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    device_mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("dp",))
    for label, model, ids, name, plan in jobs:
        ours = parallelize(copy.deepcopy(model), plan, device_mesh, own_share=True)
        contestants = [(ours, shard_optimizer(ours, torch.optim.AdamW)), peer(name, copy.deepcopy(model), device_mesh)]
        # They take turns, so that a slow spell of the machine falls on both.
        runs = torch.tensor([[step(*each, ids.chunk(RANKS)[rank]) for each in contestants] for _ in range(steps + 2)])
        distributed.all_reduce(runs)
        torch.testing.assert_close(runs[:, 0, 1], runs[:, 1, 1], rtol=1e-3, atol=0)
        own, theirs = (statistics.median(each) * 1e3 / RANKS for each in runs[2:, :, 0].T.tolist())
        if rank == 0:
            print(f"| {label} | {name} | {theirs:.0f} | {own:.0f} | {own / theirs:.2f}x |", flush=True)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small case, to see that the benchmark runs")
    is_quick, jobs = parser.parse_args().quick, []
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    for hidden, layers, vocabulary, batch, seq in [(32, 1, 32, 2, 8)] if is_quick else SIZES:
        sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
        config = transformers.LlamaConfig(**sizes, vocab_size=vocabulary, num_attention_heads=8, num_key_value_heads=4)
        config.use_cache = False
        model, ids = transformers.LlamaForCausalLM(config), torch.randint(vocabulary, (batch, seq))
        graph = shardsat.from_torch(model, {"input_ids": ids, "labels": ids})
        for name, recipe in RECIPES.items():
            plan = shardsat.estimate(graph, recipe, train=True, kernels="eager")
            jobs.append((f"{layers} x {hidden} | {batch} x {seq}", model, ids, name, plan))
    print_heading(["Layers", "Batch", "Peer", "Its CPU ms", "Ours", "Ratio"])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            rank_main, (folder, jobs, 2 if is_quick else 12), RANKS, start_method="fork"
        )


if __name__ == "__main__":
    main()
