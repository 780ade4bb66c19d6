"""Find the best way to shard a neural network over a mesh of devices, with a proved bound."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardsat.checking.verdict import Verdict, verify
    from shardsat.cost.hardware import Hardware
    from shardsat.errors import InputError, Notice
    from shardsat.exporting import export
    from shardsat.frontends.load import from_torch, load_model
    from shardsat.graph.graph import Graph
    from shardsat.layout import Layout
    from shardsat.mesh import Mesh
    from shardsat.planning.planner import plan
    from shardsat.planning.result import Plan
    from shardsat.planning.single_op import strategies
    from shardsat.report.text import describe
    from shardsat.running import Run, run
    from shardsat.solver.solve import Solution, solve

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "Hardware",
    "InputError",
    "Layout",
    "Mesh",
    "Notice",
    "Plan",
    "Run",
    "Solution",
    "Verdict",
    "describe",
    "export",
    "from_torch",
    "load_model",
    "plan",
    "run",
    "solve",
    "strategies",
    "verify",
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
    "Run": "running",
    "Verdict": "checking.verdict",
    "Solution": "solver.solve",
    "describe": "report.text",
    "export": "exporting",
    "from_torch": "frontends.load",
    "load_model": "frontends.load",
    "plan": "planning.planner",
    "run": "running",
    "solve": "solver.solve",
    "strategies": "planning.single_op",
    "verify": "checking.verdict",
}
_BACK_ENDS = ("jax", "torch")


def __getattr__(name: str) -> object:
    if name in _BACK_ENDS:
        return import_module(f"shardsat.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardsat' has no attribute {name!r}")
    return getattr(import_module(f"shardsat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
