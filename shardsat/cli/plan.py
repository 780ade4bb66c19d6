"""`shardsat plan`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from shardsat.cli.status import ExitStatus
from shardsat.errors import located

if TYPE_CHECKING:
    from shardsat.space.pins import Pin

_EXIT = {"infeasible": ExitStatus.INFEASIBLE, "unknown": ExitStatus.NO_PLAN_IN_TIME}


def plan_command(
    model: Annotated[
        str,
        Argument(
            help="mlp, gpt2, llama3-8b, llama3-70b, llama3-405b, a graph file, "
            "or a Hugging Face config.json or its folder.",
            metavar="MODEL",
        ),
    ],
    mesh: Annotated[str, Option(help="Named axes, outermost first: dp=8,tp=8, or 8x8.", metavar="AXES")],
    train: Annotated[bool, Option("--train", help="Plan forward, backward and the optimizer's update.")] = False,
    optimizer: Annotated[str, Option(metavar="adam|sgd|none", help="Whose state to hold in training.")] = "adam",
    batch: Annotated[int | None, Option(help="Global batch size. Default: 32.")] = None,
    seq: Annotated[int | None, Option(help="Sequence length. Default: the lesser of 2048 and the model's own.")] = None,
    layers: Annotated[int | None, Option(help="Number of layers. Default: the model's own.")] = None,
    dtype: Annotated[str | None, Option(help="Of weights and activations. Default: bf16.")] = None,
    hardware: Annotated[str, Option(help="a100, h100, h200, tpu-v4, tpu-v5e, tpu-v5p, or a hardware file.")] = "h100",
    memory: Annotated[str, Option(help="Limit per device: 40GiB, 40GB, bytes or none.", metavar="SIZE")] = "hardware",
    objective: Annotated[str, Option(metavar="time|bytes|memory", help="What to minimise.")] = "time",
    pin: Annotated[
        list[str] | None,
        Option(help="Fix a layout: 'NAME=[dp, -]'. NAME may be a glob, and may end in :grad, :optimizer or :saved."),
    ] = None,
    pins: Annotated[Path | None, Option(help="A JSON object of pins. --pin wins over it.", metavar="FILE")] = None,
    co_shard: Annotated[bool, Option("--co-shard", help="Let one tensor dim take several mesh axes.")] = False,
    time_limit: Annotated[float, Option(help="Seconds for building the problem and solving it.")] = 60.0,
    gap: Annotated[float, Option(help="Stop within this share of the bound. 0 asks for a proof.")] = 0.001,
    encoding: Annotated[
        str, Option(metavar="auto|direct|table", help="How to put the problem to the solver.")
    ] = "auto",
    threads: Annotated[int | None, Option(help="For CP-SAT. Default: the cores, up to 8.")] = None,
    seed: Annotated[int, Option(help="For CP-SAT.")] = 0,
    dump_network: Annotated[
        Path | None, Option(help="Also write the problem in IOPDDL's format.", metavar="FILE")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the plan file here.", metavar="FILE")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan file instead of the summary.")] = False,
    full: Annotated[bool, Option("--full", help="List every weight, even past one screen.")] = False,
) -> None:
    """Find the best plan for MODEL on a mesh, with a proved lower bound."""
    import msgspec

    from shardsat.files import check_writable
    from shardsat.frontends.load import load_model
    from shardsat.mesh import Mesh
    from shardsat.report.progress import progress_line

    devices = Mesh(mesh)
    if output is not None:
        check_writable(output)
    with progress_line() as line:
        line.say("importing the model")
        from shardsat.planning.planner import plan
        from shardsat.report.text import describe

        all_pins = _pins(pins, pin or [])
        graph = load_model(model, train=train, batch=batch, seq=seq, layers=layers, dtype=dtype)
        line.say("building the problem (a first run also compiles, for a few seconds)")
        result = plan(
            graph,
            devices,
            train=train,
            optimizer=optimizer,
            hardware=hardware,
            memory=memory,
            objective=objective,
            pins=all_pins,
            co_shard=co_shard,
            time_limit=time_limit,
            gap=gap,
            encoding=encoding,
            threads=threads,
            seed=seed,
            dump_network=dump_network,
            progress=_reporter(line.say, objective.strip().lower()),
        )
    try:
        if output is not None and result.status not in _EXIT:
            result.save(output)
    finally:  # A file that cannot be written must not cost the user the search.
        if as_json:
            sys.stdout.buffer.write(msgspec.json.encode(result.to_json()) + b"\n")
        if result.status in _EXIT or not as_json:
            print(describe(result, full), file=sys.stderr if result.status in _EXIT else sys.stdout)
    raise typer.Exit(_EXIT.get(result.status, ExitStatus.DONE))


def _pins(path: Path | None, flags: list[str]) -> list["Pin"]:
    from shardsat.files import convert, read_json
    from shardsat.space.pins import parse_pins

    with located(str(path)):
        from_file = parse_pins(convert(read_json(path), dict[str, Any])) if path else []
    return from_file + parse_pins(flags)


def _reporter(say: Callable[[str], None], objective: str) -> Callable[[float | None, float], None]:
    from shardsat.report.text import format_gap, objective_format

    show = objective_format(objective)

    def report(cost: float | None, bound: float) -> None:
        if cost is None:
            say(f"no plan fits yet, bound {show(bound)}")
        else:
            say(f"cost {show(cost)}, bound {show(bound)}, gap {format_gap(max(0, cost - bound) / cost if cost else 0)}")

    return report
