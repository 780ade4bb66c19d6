"""Runs scenarios that need a real process group: `python -m tests.torch.ranks FOLDER [SCENARIO...]`.

It forks four ranks. Each writes what became of each scenario into the folder, where test_training.py reads it.
"""

import datetime
import importlib
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from shardsat import Mesh, Notice

MESH = Mesh(dp=2, tp=2)
MODULES = ("job", "everyday", "mechanics", "fine_tuning")


class Scenarios(dict):
    def __call__(self, prepare):
        """`prepare` runs once, before the fork, and returns what each rank then does with its device mesh."""
        self[prepare.__name__] = prepare
        return prepare


def all_scenarios():
    modules = (importlib.import_module(f"tests.torch.{each}") for each in MODULES)
    return {name: prepare for module in modules for name, prepare in module.scenario.items()}


def rank_main(rank, folder, runs):
    store, patience = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=4, timeout=patience)
    device_mesh, outcomes = init_device_mesh("cpu", MESH.sizes, mesh_dim_names=MESH.names), {}
    for name, run in runs.items():
        try:
            run(device_mesh)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    # No rank may close its connections while another's threads still use them.
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", Notice)
    scenarios = all_scenarios()
    prepared = {name: scenarios[name]() for name in sys.argv[2:] or scenarios}
    torch.multiprocessing.start_processes(rank_main, (Path(sys.argv[1]), prepared), 4, start_method="fork")
