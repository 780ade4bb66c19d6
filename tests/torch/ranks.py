"""Runs scenarios that need a real process group: `python -m tests.torch.ranks FOLDER MODULE [SCENARIO...]`.

It forks four ranks. Each writes what became of each scenario into the folder, where test_training.py reads it.
With RANKS_DEVICE=cuda they share one GPU, and talk by NCCL over the loopback interface.
"""

import datetime
import gc
import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from shardsat import Mesh, Notice

MESH = Mesh(dp=2, tp=2)
DEVICE = os.environ.get("RANKS_DEVICE", "cpu")


class Scenarios(dict):
    def __call__(self, prepare):
        """`prepare` runs once, before the fork, and returns what each rank then does with its device mesh."""
        self[prepare.__name__] = prepare
        return prepare


def move_to_the_gpu(rank):
    os.environ["NCCL_HOSTID"] = f"rank {rank}"  # NCCL allows a GPU only one rank of each host.
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu:
            each.data = each.data.cuda()
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False


def rank_main(rank, folder, runs):
    if DEVICE == "cuda":
        move_to_the_gpu(rank)
    store, patience = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    backend = distributed.get_default_backend_for_device(DEVICE)
    distributed.init_process_group(backend, init_method=store, rank=rank, world_size=4, timeout=patience)
    device_mesh, outcomes = init_device_mesh(DEVICE, MESH.sizes, mesh_dim_names=MESH.names), {}
    for name, run in runs.items():
        try:
            run(device_mesh)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", Notice)
    scenarios = importlib.import_module(sys.argv[2]).scenario
    prepared = {name: scenarios[name]() for name in sys.argv[3:] or scenarios}
    torch.multiprocessing.start_processes(rank_main, (Path(sys.argv[1]), prepared), 4, start_method="fork")
