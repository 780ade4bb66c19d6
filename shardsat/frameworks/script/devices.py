"""How many devices a launcher starts: torchrun, deepspeed, mpirun or srun."""

import itertools
import re
from collections.abc import Collection

from shardsat.frameworks.given import plain
from shardsat.frameworks.script.slurm import counts_asked
from shardsat.frameworks.script.words import Variables

_PER_NODE, _NODES = ("nproc-per-node", "num-gpus"), ("nnodes", "num-nodes")


def devices_of(words: list[str], variables: Variables, doubtful: Collection[str]) -> int | None:
    """None unless the command or `WORLD_SIZE` says so for certain. `doubtful` are flags that may be there."""

    def variable(name: str) -> int:
        return _count("".join(variables.get(name, [])))

    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = {plain(name): value for name, value in itertools.pairwise(parts) if name.startswith("-")}
    per_node = next((values[name] for name in _PER_NODE if name in values), None)
    if any(name in doubtful for name in (*_PER_NODE, *_NODES)):
        devices = 0
    elif per_node is not None:
        nodes = next((values[name] for name in _NODES if name in values), "" if "hostfile" in values else "1")
        devices = _count(nodes) * (variable("SLURM_GPUS_ON_NODE") if per_node in ("gpu", "auto") else _count(per_node))
    elif words[:1] != ["srun"]:
        devices = _count(values.get("np", ""))
    elif values.keys().isdisjoint(("N", "n", "nodes", "ntasks", "ntasks-per-node")):
        devices = variable("SLURM_NTASKS")
    else:
        asked = counts_asked(" ".join(words))
        tasks = asked.get("ntasks-per-node") or variable("SLURM_NTASKS_PER_NODE")
        devices = asked.get("ntasks") or tasks * (asked.get("nodes") or variable("SLURM_NNODES"))
    return devices or variable("WORLD_SIZE") or None


def _count(text: str) -> int:
    """0 if it is none. An elastic range counts if its ends are equal."""
    return int(match[1]) if (match := re.fullmatch(r"([0-9]{1,9})(?::\1)?", text)) else 0
