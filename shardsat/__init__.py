"""Find the best way to shard a neural network over a mesh of devices, with a proved bound."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardsat.cost.hardware import Hardware
    from shardsat.errors import InputError, Notice
    from shardsat.frontends.load import from_torch, load_model
    from shardsat.graph.graph import Graph
    from shardsat.layout import Layout
    from shardsat.mesh import Mesh
    from shardsat.planning.planner import plan
    from shardsat.planning.result import Plan
    from shardsat.planning.single_op import strategies
    from shardsat.report.text import describe

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "Hardware",
    "InputError",
    "Layout",
    "Mesh",
    "Notice",
    "Plan",
    "describe",
    "from_torch",
    "load_model",
    "plan",
    "strategies",
]

# Names load on first use: OR-Tools and numba take a second to import, and `--help` needs neither.
_HOMES = {
    "Graph": "graph.graph",
    "Hardware": "cost.hardware",
    "InputError": "errors",
    "Layout": "layout",
    "Mesh": "mesh",
    "Notice": "errors",
    "Plan": "planning.result",
    "describe": "report.text",
    "from_torch": "frontends.load",
    "load_model": "frontends.load",
    "plan": "planning.planner",
    "strategies": "planning.single_op",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardsat' has no attribute {name!r}")
    return getattr(import_module(f"shardsat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
