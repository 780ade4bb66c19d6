"""What to change in a framework's settings, to get from one launch to another."""

import json

from shardsat.base.errors import InputError
from shardsat.frameworks.given import nested_keys
from shardsat.frameworks.launch import Launch
from shardsat.frameworks.writers import WRITERS

# They only describe the plan.
_RECORDS = ("shardsat.recipe", "shardsat.modelled_step_seconds")


def changed_settings(before: Launch, after: Launch) -> list[str]:
    """There are none if the framework's settings are code."""
    try:
        old, new = _settings(before), _settings(after)
    except InputError:
        return []
    changed = [text for name, text in new.items() if old.get(name) != text]
    return changed + [f"remove {name}" for name in old if name not in new]


def _settings(launch: Launch) -> dict[str, str]:
    """By name, each as the user writes it."""
    writers = WRITERS[launch.target]
    if "json" in writers:
        leaves = nested_keys(json.loads(writers["json"](launch)))
        return {name: f"{name}: {json.dumps(value)}" for name, value in leaves if name not in _RECORDS}
    lines = writers["flags"](launch).splitlines() if "flags" in writers else ()
    return {line.split()[0]: line.strip() for line in lines if line.strip() and not line.startswith("#")}
