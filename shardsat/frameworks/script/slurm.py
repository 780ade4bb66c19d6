"""The variables that Slurm sets for a job, from its `#SBATCH` lines."""

import re

_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus"}


def slurm_variables(script: str) -> dict[str, int] | None:
    """None if it is no Slurm job. `sbatch` reads no such line after the first command."""
    head = re.split(r"^[ \t]*[^#\s]", script, maxsplit=1, flags=re.MULTILINE)[0]
    if not (lines := re.findall(r"^#SBATCH(\s[^#\n]*)", head, re.MULTILINE)):
        return None
    asked = counts_asked(" ".join(lines))
    nodes, per_node = asked.get("nodes"), asked.get("ntasks-per-node")
    tasks = asked.get("ntasks") or (nodes and per_node and nodes * per_node)
    on_node = asked.get("gpus-per-node") or asked.get("gres") or asked.get("gpus-per-task", 0) * (per_node or 0)
    found = {
        "NNODES": nodes,
        "JOB_NUM_NODES": nodes,
        "NTASKS": tasks,
        "NPROCS": tasks,
        "NTASKS_PER_NODE": per_node,
        "GPUS": asked.get("gpus"),
        "GPUS_PER_NODE": asked.get("gpus-per-node"),
        "GPUS_ON_NODE": on_node,
    }
    return {f"SLURM_{name}": count for name, count in found.items() if count}


def counts_asked(options: str) -> dict[str, int]:
    """Of `sbatch` or `srun`, by long name. A count of GPUs may follow their type, and a range is no count."""
    found = re.findall(r"(?<!\S)(?:--([\w-]+)[= ]|-([NnG]))\s*[\"']?(?:[\w.-]+:)*([0-9]{1,9})[\"']?(?!\S)", options)
    return {long or _SHORT[short]: int(count) for long, short, count in found}
