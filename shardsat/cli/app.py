"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

from typing import Annotated

import typer

from shardsat.base.version import __version__
from shardsat.cli.advise import advise_command
from shardsat.cli.calibrate import calibrate_command
from shardsat.cli.compare import compare_command
from shardsat.cli.estimate import estimate_command
from shardsat.cli.explain import diff_command, explain_command
from shardsat.cli.export import export_command
from shardsat.cli.infer import infer_command
from shardsat.cli.plan import plan_command
from shardsat.cli.report import report_command
from shardsat.cli.run import run_command
from shardsat.cli.solve import solve_command
from shardsat.cli.sweep import sweep_command
from shardsat.cli.verify import verify_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("plan")(plan_command)
app.command("estimate")(estimate_command)
app.command("compare")(compare_command)
app.command("infer")(infer_command)
app.command("verify")(verify_command)
app.command("run")(run_command)
app.command("export")(export_command)
app.command("explain")(explain_command)
app.command("diff")(diff_command)
app.command("report")(report_command)
app.command("sweep")(sweep_command)
app.command("solve")(solve_command)
app.command("calibrate")(calibrate_command)
app.command("advise")(advise_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardsat {__version__}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the best way to shard a neural network over a mesh of devices, and prove how close to best it is."""
