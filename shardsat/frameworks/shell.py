"""Flags as text, and as a script that launches the job."""

import shlex
from collections.abc import Mapping

from shardsat.frameworks.launch import Launch

Flags = Mapping[str, object]
"""True is a switch, None and False are left out, and a list is several words."""


def flag_lines(flags: Flags) -> list[str]:
    return [
        shlex.join([flag, *map(str, [] if value is True else value if isinstance(value, list) else [value])])
        for flag, value in flags.items()
        if value is not None and value is not False
    ]


def flags_text(launch: Launch, flags: Flags, advice: str) -> str:
    """It can be pasted into an array of Bash's."""
    comments = [*launch.description(), f"WORLD_SIZE={launch.recipe.devices}", advice]
    return "\n".join([*(f"# {line}" for line in comments), *flag_lines(flags), ""])


def launch_script(launch: Launch, flags: Flags, advice: str, program: str, environment: str) -> str:
    """The script's own arguments go after ours, but before a subcommand."""
    devices, most = launch.recipe.devices, launch.plan.hardware.host_size
    per_node = max(count for count in range(1, min(devices, most) + 1) if devices % count == 0)
    nodes = devices // per_node
    meeting = (
        '--rdzv-backend c10d --rdzv-endpoint "${MASTER_ADDR:?name the first node}"' if nodes > 1 else "--standalone"
    )
    lines = flag_lines(flags)
    lines.insert(sum(line.startswith("--") for line in lines), '"$@"')
    command = " \\\n  ".join([f"torchrun --nnodes {nodes} --nproc-per-node {per_node} {meeting}", program, *lines])
    comments = [*launch.description(), f"Run this on each of {nodes} hosts." if nodes > 1 else "", advice]
    exports = [f"export {environment}"] * bool(environment)
    return "\n".join(["#!/bin/sh", *(f"# {line}" for line in comments if line), *exports, f"exec {command}", ""])
