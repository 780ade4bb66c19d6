"""What the commands that plan a model share: their options, declared once, and how they start and end."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

from typer import Argument, Exit, Option

from shardsat.cli.status import ExitStatus
from shardsat.errors import located

if TYPE_CHECKING:
    from shardsat.planning.result import Plan
    from shardsat.space.pins import Pin

Result = TypeVar("Result")

HardwareName = Annotated[str, Option(help="a100, h100, h200, tpu-v4, tpu-v5e, tpu-v5p, or a hardware file.")]
_SIZES = ("batch", "seq", "layers", "dtype")
_NOT_KEYWORDS = ("model", "mesh", "pin", "pins", "output", *_SIZES)
_EXIT = {"infeasible": ExitStatus.INFEASIBLE, "unknown": ExitStatus.NO_PLAN_IN_TIME}


@dataclasses.dataclass(frozen=True)
class Job:
    model: Annotated[
        str,
        Argument(
            help="mlp, gpt2, llama3-8b, llama3-70b, llama3-405b, a graph file, "
            "or a Hugging Face config.json or its folder.",
            metavar="MODEL",
        ),
    ]
    mesh: Annotated[str, Option(help="Named axes, outermost first: dp=8,tp=8, or 8x8.", metavar="AXES")]
    train: Annotated[bool, Option("--train", help="Plan forward, backward and the optimizer's update.")] = False
    optimizer: Annotated[str, Option(metavar="adam|sgd|none", help="Whose state to hold in training.")] = "adam"
    batch: Annotated[int | None, Option(help="Global batch size. Default: 32.")] = None
    seq: Annotated[int | None, Option(help="Sequence length. Default: the lesser of 2048 and the model's own.")] = None
    layers: Annotated[int | None, Option(help="Number of layers. Default: the model's own.")] = None
    dtype: Annotated[str | None, Option(help="Of weights and activations. Default: bf16.")] = None
    hardware: HardwareName = "h100"
    memory: Annotated[str, Option(help="Limit per device: 40GiB, 40GB, bytes or none.", metavar="SIZE")] = "hardware"
    objective: Annotated[str, Option(metavar="time|bytes|memory", help="What to minimise.")] = "time"
    pin: Annotated[
        list[str] | None,
        Option(help="Fix a layout: 'NAME=[dp, -]'. NAME may be a glob, and may end in :grad, :optimizer or :saved."),
    ] = None
    pins: Annotated[Path | None, Option(help="A JSON object of pins. --pin wins over it.", metavar="FILE")] = None
    co_shard: Annotated[bool, Option("--co-shard", help="Let one tensor dim take several mesh axes.")] = False
    time_limit: Annotated[float, Option(help="Seconds for building the problem and solving it.")] = 60.0
    gap: Annotated[float, Option(help="Stop within this share of the bound. 0 asks for a proof.")] = 0.001
    encoding: Annotated[str, Option(metavar="auto|direct|table", help="How to put the problem to the solver.")] = "auto"
    threads: Annotated[int | None, Option(help="For CP-SAT. Default: the cores, up to 8.")] = None
    seed: Annotated[int, Option(help="For CP-SAT.")] = 0
    dump_network: Annotated[Path | None, Option(help="Also write the problem in IOPDDL's format.", metavar="FILE")] = (
        None
    )
    output: Annotated[Path | None, Option("--output", "-o", help="Write the plan file here.", metavar="FILE")] = None

    def run(self, function: Callable[..., Result], *also_read: Path | None) -> Result:
        """Import the model and call `plan`, or a function that takes what it does, under a progress line."""
        from shardsat.files import check_writable
        from shardsat.frontends.load import load_model
        from shardsat.mesh import Mesh
        from shardsat.report.progress import progress_line

        mesh, flags = Mesh(self.mesh), dataclasses.asdict(self)
        if self.output is not None:
            check_writable(self.output, filter(None, (self.model, self.hardware, self.pins, *also_read)))
        with progress_line() as line:
            line.say("importing the model")
            pins = _pins(self.pins, self.pin or [])
            graph = load_model(self.model, train=self.train, **{name: flags[name] for name in _SIZES})
            line.say("building the problem (a first run also compiles, for a few seconds)")
            keywords = {name: value for name, value in flags.items() if name not in _NOT_KEYWORDS}
            progress = _reporter(line.say, self.objective.strip().lower())
            return function(graph, mesh, pins=pins, progress=progress, **keywords)

    def finish(self, plan: "Plan", to_json: Callable[[], object] | None, to_text: Callable[[], str]) -> NoReturn:
        """Save the plan, print the JSON if asked or else the text, and exit. With no plan, the text is an error."""
        import msgspec

        try:
            if self.output is not None and plan.status not in _EXIT:
                plan.save(self.output)
        finally:  # A file that cannot be written must not cost the user the search.
            if to_json:
                sys.stdout.buffer.write(msgspec.json.encode(to_json()) + b"\n")
            if plan.status in _EXIT or not to_json:
                print(to_text(), file=sys.stderr if plan.status in _EXIT else sys.stdout)
        raise Exit(_EXIT.get(plan.status, ExitStatus.DONE))


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of Job in place of the command's first parameter."""
    shared = inspect.signature(Job).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    def with_flags(**flags: Any) -> None:
        command(Job(**{name: flags.pop(name) for name in shared}), **flags)

    with_flags.__doc__ = command.__doc__
    with_flags.__dict__["__signature__"] = inspect.Signature([*shared.values(), *own])
    return with_flags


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
