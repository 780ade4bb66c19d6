"""Find the best way to shard a neural network over a mesh of devices, with a proved bound."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardsat.checking.rules import check_rule
    from shardsat.checking.verdict import Verdict, verify
    from shardsat.cost.hardware import Hardware
    from shardsat.encodings.choices import Choice
    from shardsat.errors import InputError, Notice
    from shardsat.exporting import export
    from shardsat.frontends.load import from_jax, from_torch, load_model
    from shardsat.graph.graph import Graph
    from shardsat.greedy.paddle_forms import from_dims_mapping, from_placements, to_dims_mapping, to_placements
    from shardsat.layout import Layout
    from shardsat.mesh import Mesh
    from shardsat.planning.comparison import Comparison, compare
    from shardsat.planning.difference import Difference, diff
    from shardsat.planning.explanation import Explanation, explain
    from shardsat.planning.inference import infer
    from shardsat.planning.planner import plan
    from shardsat.planning.result import Plan
    from shardsat.planning.single_op import strategies
    from shardsat.report.changes import describe_difference, describe_explanation
    from shardsat.report.comparison import describe_comparison
    from shardsat.report.page import html_report
    from shardsat.report.sweeps import describe_sweep, plot_sweep
    from shardsat.report.text import describe
    from shardsat.running import Run, run
    from shardsat.runtime.kernels.foreign import register_kernel
    from shardsat.solver.solve import Solution, solve
    from shardsat.sweeping.result import Sweep
    from shardsat.sweeping.sweep import sweep

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "Comparison",
    "Difference",
    "Explanation",
    "Graph",
    "Hardware",
    "InputError",
    "Layout",
    "Mesh",
    "Notice",
    "Plan",
    "Run",
    "Solution",
    "Sweep",
    "Verdict",
    "check_rule",
    "compare",
    "describe",
    "describe_comparison",
    "describe_difference",
    "describe_explanation",
    "describe_sweep",
    "diff",
    "explain",
    "export",
    "from_dims_mapping",
    "from_jax",
    "from_placements",
    "from_torch",
    "html_report",
    "infer",
    "load_model",
    "plan",
    "plot_sweep",
    "register_kernel",
    "run",
    "solve",
    "strategies",
    "sweep",
    "to_dims_mapping",
    "to_placements",
    "verify",
]

# Names load on first use: OR-Tools and numba take a second to import, and `--help` needs neither.
_HOMES = {
    "Choice": "encodings.choices",
    "Comparison": "planning.comparison",
    "Difference": "planning.difference",
    "Explanation": "planning.explanation",
    "Graph": "graph.graph",
    "Hardware": "cost.hardware",
    "InputError": "errors",
    "Layout": "layout",
    "Mesh": "mesh",
    "Notice": "errors",
    "Plan": "planning.result",
    "Run": "running",
    "Solution": "solver.solve",
    "Sweep": "sweeping.result",
    "Verdict": "checking.verdict",
    "check_rule": "checking.rules",
    "compare": "planning.comparison",
    "describe": "report.text",
    "describe_comparison": "report.comparison",
    "describe_difference": "report.changes",
    "describe_explanation": "report.changes",
    "describe_sweep": "report.sweeps",
    "diff": "planning.difference",
    "explain": "planning.explanation",
    "export": "exporting",
    "from_dims_mapping": "greedy.paddle_forms",
    "from_jax": "frontends.load",
    "from_placements": "greedy.paddle_forms",
    "from_torch": "frontends.load",
    "html_report": "report.page",
    "infer": "planning.inference",
    "load_model": "frontends.load",
    "plan": "planning.planner",
    "plot_sweep": "report.sweeps",
    "register_kernel": "runtime.kernels.foreign",
    "run": "running",
    "solve": "solver.solve",
    "strategies": "planning.single_op",
    "sweep": "sweeping.sweep",
    "to_dims_mapping": "greedy.paddle_forms",
    "to_placements": "greedy.paddle_forms",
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
