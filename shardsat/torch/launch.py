"""One step on real processes, from whole arrays to whole arrays.

Under torchrun this process is one of the ranks. Otherwise a fresh interpreter runs this module, and forks a process
for each device: they then share one import of torch, and nothing of the caller's.
"""

import dataclasses
import gc
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from shardsat.base.errors import InputError
from shardsat.runtime.batches import microbatches_of, put_together
from shardsat.runtime.blocks import assemble
from shardsat.runtime.evaluate import counts_of
from shardsat.runtime.instructions import execute
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal
from shardsat.torch.cluster import Cluster
from shardsat.torch.rank import Rank
from shardsat.torch.stages import Stages

MAX_LOCAL_PROCESSES = 64


def run_on_torch(script: Script, arrays: Mapping[str, Array], floats: str | None, draw: int) -> dict[str, Array]:
    devices = script.cluster.devices
    if distributed.is_initialized() or distributed.is_torchelastic_launched():
        return _run_in_job(script, arrays, floats, draw)
    if devices > MAX_LOCAL_PROCESSES:
        raise InputError(
            f"the plan has {devices} devices, and at most {MAX_LOCAL_PROCESSES} processes are started here. "
            "Start the command with torchrun, or use the simulator."
        )
    with tempfile.TemporaryDirectory(prefix="shardsat-") as folder:  # Private to this user, so its pickles are ours.
        Path(folder, "job").write_bytes(pickle.dumps((script, dict(arrays), floats, draw)))
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run([sys.executable, "-m", __name__, folder], env=environment, capture_output=True, text=True)
        if (refusal := Path(folder, "refusal")).exists():
            raise InputError(refusal.read_text())
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            raise InputError(f"the torch processes failed ({cause}). Try --dtype f32, or smaller sizes.")
        results: dict[str, Array] = pickle.loads(Path(folder, "results").read_bytes())
        return results


def _run_in_job(script: Script, arrays: Mapping[str, Array], floats: str | None, draw: int) -> dict[str, Array]:
    started_here = not distributed.is_initialized()
    if started_here:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        if distributed.get_world_size() != script.cluster.devices:
            raise InputError(
                f"the job has {distributed.get_world_size()} processes and the plan {script.cluster.devices} devices. "
                "Start one process for each device."
            )
        results = _run_on_mesh(script, arrays, floats, draw)
        distributed.barrier()
        return results
    finally:
        if started_here:
            # A group that is still referred to keeps its threads, which abort a Python that is exiting.
            gc.collect()
            distributed.destroy_process_group()


def _run_on_mesh(script: Script, arrays: Mapping[str, Array], floats: str | None, draw: int) -> dict[str, Array]:
    # After a bare init_process_group(), the back end has no name, but its configuration has.
    kind = "cuda" if "nccl" in distributed.get_backend_config() else "cpu"
    cluster = Cluster(script, init_device_mesh(kind, script.cluster.sizes, mesh_dim_names=script.cluster.names))
    if script.pipeline:
        return _run_stages(Stages(script, cluster, floats), arrays, draw)
    return run_rank(script, Rank(script, cluster, floats), arrays, draw)


def run_rank(script: Script, rank: Rank, arrays: Mapping[str, Array], draw: int) -> dict[str, Array]:
    """This rank's part of the step. Every rank gets the whole results."""

    def fetch(block: Array, terminal: Terminal) -> Array:
        everyone: list[Array] = [None] * distributed.get_world_size()
        distributed.all_gather_object(everyone, _as_numpy(block))
        return assemble(everyone, terminal.tensor.shape, terminal.layout, script.mesh)

    rank.counts = counts_of(script.program, arrays.__getitem__)
    legs = {key: leg._replace(instructions=rank.as_kernels(leg.instructions)) for key, leg in script.legs.items()}
    return dataclasses.replace(script, legs=legs).run(
        rank, arrays, draw, lambda _, terminal, array: rank.block_of(torch.tensor(array), terminal), fetch
    )


def _run_stages(stages: Stages, arrays: Mapping[str, Array], draw: int) -> dict[str, Array]:
    script, rank, given = stages.script, stages.rank, microbatches_of(stages.script.program, arrays)
    kept: dict[tuple[str, int | None], Array] = {}

    def load(name: str, microbatch: int) -> Array:
        return rank.block_of(torch.tensor(given[microbatch][name]), script.entering[name])

    rank.counts = counts_of(script.program, arrays.__getitem__)
    registers = stages.step(load, lambda name, at, block: kept.update({(name, at): _as_numpy(block)}), draw)
    for name, update in stages.updates.items():
        execute([update.step, update.outbound], rank, registers)
        kept[f"{name}:grad", None] = _as_numpy(registers.pop(update.arrival.register))
    everyone: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, (stages.cluster.stage, kept))

    def whole(name: str, microbatch: int | None) -> Array:
        owner = next(number for number, theirs in everyone if (name, microbatch) in theirs)
        blocks, terminal = (
            [theirs[name, microbatch] for number, theirs in everyone if number == owner],
            script.results[name],
        )
        return assemble(blocks, terminal.tensor.shape, terminal.layout, script.mesh)

    outputs = put_together(
        script.program, [{name: whole(name, at) for name in script.outputs} for at in range(len(given))]
    )
    return outputs | {name: whole(name, None) for name in script.results if name not in outputs}


def _as_numpy(block: Array) -> Array:
    block = block.detach()
    return (block.float() if block.is_floating_point() and block.element_size() < 4 else block).cpu().numpy()


def _worker(index: int, folder: Path, job: tuple[Script, dict[str, Array], str | None, int]) -> None:
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", init_method=store, rank=index, world_size=job[0].cluster.devices)
    try:
        results = _run_in_job(*job)
    except InputError as error:
        (own := folder / f"refusal{index}").write_text(str(error))
        own.replace(folder / "refusal")
        raise
    if index == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    distributed.destroy_process_group()


def _launch(folder: Path) -> None:
    job = pickle.loads((folder / "job").read_bytes())
    method = "fork" if sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(_worker, (folder, job), job[0].cluster.devices, start_method=method)


if __name__ == "__main__":
    _launch(Path(sys.argv[1]))
