"""Find the best way to shard a neural network over a mesh of devices, with a proved bound."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardsat.base.notebook import ShownInNotebook as _ShownInNotebook
from shardsat.base.version import __version__ as __version__

if TYPE_CHECKING:
    from shardsat.base.errors import InputError, Notice
    from shardsat.cost.hardware import Hardware
    from shardsat.encodings.choices import Choice
    from shardsat.frontends.load import from_jax, from_paddle, from_torch, load_model
    from shardsat.graph.graph import Graph
    from shardsat.greedy.paddle.forms import from_dims_mapping, from_placements, to_dims_mapping, to_placements
    from shardsat.planning.planner import plan
    from shardsat.plans.plan import Plan
    from shardsat.recipes.recipe import Recipe
    from shardsat.report.advice import describe_advice
    from shardsat.report.calibration import describe_calibration, plot_calibration
    from shardsat.report.changes import describe_difference, describe_explanation
    from shardsat.report.comparison import describe_comparison
    from shardsat.report.page import html_report
    from shardsat.report.sweeps import describe_sweep, plot_sweep
    from shardsat.report.text import describe
    from shardsat.runtime.kernels.foreign import register_kernel
    from shardsat.sharding.layout import Layout
    from shardsat.sharding.mesh import Mesh
    from shardsat.solver.iopddl.solve import Solution, solve
    from shardsat.tasks.advise.advice import Advice, advise
    from shardsat.tasks.calibrate.calibration import Calibration, calibrate
    from shardsat.tasks.compare.comparison import Comparison, compare
    from shardsat.tasks.diff import Difference, diff
    from shardsat.tasks.estimate import estimate
    from shardsat.tasks.explain import Explanation, explain
    from shardsat.tasks.export import export
    from shardsat.tasks.infer.inference import infer
    from shardsat.tasks.run import Run, run
    from shardsat.tasks.strategies import strategies
    from shardsat.tasks.sweep.result import Sweep
    from shardsat.tasks.sweep.sweep import sweep
    from shardsat.tasks.verify.rules import check_rule
    from shardsat.tasks.verify.verdict import Verdict, verify

__all__ = [
    "Advice",
    "Calibration",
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
    "Recipe",
    "Run",
    "Solution",
    "Sweep",
    "Verdict",
    "advise",
    "calibrate",
    "check_rule",
    "compare",
    "describe",
    "describe_advice",
    "describe_calibration",
    "describe_comparison",
    "describe_difference",
    "describe_explanation",
    "describe_sweep",
    "diff",
    "estimate",
    "explain",
    "export",
    "from_dims_mapping",
    "from_jax",
    "from_paddle",
    "from_placements",
    "from_torch",
    "html_report",
    "infer",
    "load_model",
    "plan",
    "plot_calibration",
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
    "Advice": "tasks.advise.advice",
    "Calibration": "tasks.calibrate.calibration",
    "Choice": "encodings.choices",
    "Comparison": "tasks.compare.comparison",
    "Difference": "tasks.diff",
    "Explanation": "tasks.explain",
    "Graph": "graph.graph",
    "Hardware": "cost.hardware",
    "InputError": "base.errors",
    "Layout": "sharding.layout",
    "Mesh": "sharding.mesh",
    "Notice": "base.errors",
    "Plan": "plans.plan",
    "Recipe": "recipes.recipe",
    "Run": "tasks.run",
    "Solution": "solver.iopddl.solve",
    "Sweep": "tasks.sweep.result",
    "Verdict": "tasks.verify.verdict",
    "advise": "tasks.advise.advice",
    "calibrate": "tasks.calibrate.calibration",
    "check_rule": "tasks.verify.rules",
    "compare": "tasks.compare.comparison",
    "describe": "report.text",
    "describe_advice": "report.advice",
    "describe_calibration": "report.calibration",
    "describe_comparison": "report.comparison",
    "describe_difference": "report.changes",
    "describe_explanation": "report.changes",
    "describe_sweep": "report.sweeps",
    "diff": "tasks.diff",
    "estimate": "tasks.estimate",
    "explain": "tasks.explain",
    "export": "tasks.export",
    "from_dims_mapping": "greedy.paddle.forms",
    "from_jax": "frontends.load",
    "from_paddle": "frontends.load",
    "from_placements": "greedy.paddle.forms",
    "from_torch": "frontends.load",
    "html_report": "report.page",
    "infer": "tasks.infer.inference",
    "load_model": "frontends.load",
    "plan": "planning.planner",
    "plot_calibration": "report.calibration",
    "plot_sweep": "report.sweeps",
    "register_kernel": "runtime.kernels.foreign",
    "run": "tasks.run",
    "solve": "solver.iopddl.solve",
    "strategies": "tasks.strategies",
    "sweep": "tasks.sweep.sweep",
    "to_dims_mapping": "greedy.paddle.forms",
    "to_placements": "greedy.paddle.forms",
    "verify": "tasks.verify.verdict",
}
_BACK_ENDS = ("jax", "torch")
_ShownInNotebook.draw = lambda subject: import_module("shardsat.report.page").notebook_html(subject)


def __getattr__(name: str) -> object:
    if name in _BACK_ENDS:
        return import_module(f"shardsat.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardsat' has no attribute {name!r}")
    return getattr(import_module(f"shardsat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
