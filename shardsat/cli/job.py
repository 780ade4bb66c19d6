"""What the commands that plan a model share: their flags, and how they start and end."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

from typer import Argument, Context, Exit, Option

from shardsat.base.deadline import already_spent
from shardsat.base.errors import InputError, located
from shardsat.base.files import check_writable, convert, read_json
from shardsat.cli.status import ExitStatus, status_of
from shardsat.cli.values import count, count_or_min, flag_of
from shardsat.cost.hardware import PRESETS
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import checked_seconds
from shardsat.space.options import DECLARED
from shardsat.space.pins import Pin, parse_pins

if TYPE_CHECKING:
    from shardsat.graph.graph import Graph
    from shardsat.plans.plan import Plan

Result = TypeVar("Result")

HardwareName = Annotated[str, Option(help=f"{', '.join(PRESETS)}, or a hardware file.")]
_SIZES = ("batch", "seq", "layers", "dtype")


@dataclasses.dataclass(frozen=True)
class Job:
    model: Annotated[
        str,
        Argument(
            help="mlp, gpt2, llama3-8b, llama3-70b, llama3-405b, mixtral-8x7b, a graph file, a Hugging Face "
            "config.json, its folder or hf:NAME, a .pt2 or .onnx file, the .json of paddle.jit.save, "
            "or file.py:function. A .pt2 or .py file can run code.",
            metavar="MODEL",
        ),
    ]
    mesh: Annotated[str | None, Option(help="Named axes, outermost first: dp=8,tp=8, or 8x8.", metavar="AXES")] = None
    devices: Annotated[
        str | None,
        Option(
            parser=count_or_min,
            metavar="N|min",
            help="In place of --mesh: choose the mesh, the pipeline and all else too. min finds the fewest that fit.",
        ),
    ] = None
    batch: Annotated[int | None, Option(parser=count, metavar="N", help="Global batch size. Default: 32.")] = None
    seq: Annotated[
        int | None,
        Option(parser=count, metavar="N", help="Sequence length. Default: the lesser of 2048 and the model's own."),
    ] = None
    layers: Annotated[
        int | None, Option(parser=count, metavar="N", help="Number of layers. Default: the model's own.")
    ] = None
    dtype: Annotated[str | None, Option(help="Of weights and activations. Default: bf16.")] = None
    dim: Annotated[
        list[str] | None,
        Option(help="Set a size of a built-in model, or a symbolic dim of an ONNX one.", metavar="NAME=SIZE"),
    ] = None
    rule: Annotated[list[str] | None, Option(help="Give an op a rule: 'NAME=b d -> b d; whole d'.")] = None
    strict: Annotated[bool, Option("--strict", help="Refuse an op that has no sharding rule.")] = False
    hardware: HardwareName = "h100"
    pin: Annotated[
        list[str] | None,
        Option(help="Fix a layout: 'NAME=[dp, -]'. NAME may be a glob, and may end in :grad, :optimizer or :saved."),
    ] = None
    pins: Annotated[Path | None, Option(help="A JSON object of pins. --pin wins over it.", metavar="FILE")] = None
    dump_network: Annotated[Path | None, Option(help="Also write the problem in IOPDDL's format.", metavar="FILE")] = (
        None
    )
    output: Annotated[Path | None, Option("--output", "-o", help="Write the plan file here.", metavar="FILE")] = None

    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The flags that follow from a plan's options."""
    started: float = 0
    """When the command did, on the monotonic clock."""

    def run(self, function: Callable[..., Result], *also_read: Path | None) -> Result:
        """Import the model and call `plan`, or a function that takes what it does, under a progress line."""
        from shardsat.report.progress import progress_line

        if self.mesh is None and self.devices is None:
            raise InputError("say where to train: give --devices, like 64, or --mesh, like dp=8,tp=8.")
        mesh = None if self.mesh is None else Mesh(self.mesh)
        self.check_output(*also_read)
        keywords = self.keywords()
        graph, spent = self._load(checked_seconds(keywords["time_limit"]))
        with progress_line() as line, already_spent(spent):
            line.say("building the problem")
            progress = _reporter(line.say, keywords["objective"].strip().lower())
            return function(
                graph, mesh, devices=self.devices, dump_network=self.dump_network, progress=progress, **keywords
            )

    def check_output(self, *also_read: Path | None) -> None:
        if self.output is not None:
            check_writable(self.output, filter(None, (self.model, self.hardware, self.pins, *also_read)))

    def load(self) -> "Graph":
        return self._load(None)[0]

    def _load(self, time_limit: float | None) -> tuple["Graph", float]:
        """The graph, and how much of the time is spent."""
        from shardsat.cli.importing import ImportWatch
        from shardsat.frontends.load import load_model
        from shardsat.frontends.watch import watched_by
        from shardsat.report.progress import progress_line

        dims = _by_name(self.dim, "--dim", "seq=512")
        for name, size in dims.items():
            if not size.isdecimal() or len(size) > 18:
                raise InputError(f"--dim {name}={size}: give a whole number for its size, like {name}=512.")
        rules = _by_name(self.rule, "--rule", "my_op=b d -> b d; whole d")
        sizes = {name: getattr(self, name) for name in _SIZES}
        sizes["dims"] = {name: int(size) for name, size in dims.items()}
        with progress_line() as line, watched_by((watch := ImportWatch(line, self.started, time_limit)).long_import):
            line.say("importing the model")
            graph = load_model(self.model, train=self.options["train"], rules=rules, strict=self.strict, **sizes)
        return graph, watch.spent

    def keywords(self) -> dict[str, Any]:
        """For `plan`."""
        return self.options | {"hardware": self.hardware, "pins": _pins(self.pins, self.pin or [])}

    def finish(self, plan: "Plan", to_json: Callable[[], object] | None, to_text: Callable[[], str]) -> NoReturn:
        """Save the plan, print the JSON if asked or else the text, and exit. With no plan, the text is an error."""
        import msgspec

        status = status_of(plan.status)
        try:
            if self.output is not None and not status:
                plan.save(self.output)
        finally:  # A file that cannot be written must not cost the user the search.
            if to_json:
                sys.stdout.buffer.write(msgspec.json.encode(to_json()) + b"\n")
            if status or not to_json:
                print(to_text(), file=sys.stderr if status else sys.stdout)
        raise Exit(ExitStatus.INFEASIBLE if plan.fits is False else status)


def takes_job(command: Callable[..., None], *, without: tuple[str, ...] = ()) -> Callable[..., None]:
    """Show Typer a job's flags in place of the command's first parameter, but for those that it does `without`."""
    fields = {
        name: each
        for name, each in inspect.signature(Job).parameters.items()
        if name not in (*without, "options", "started")
    }
    options = {name: flag_of(name, each) for name, each in DECLARED.items() if each.help and name not in without}
    own = list(inspect.signature(command).parameters.values())[1:]

    def with_flags(context: Context, **flags: Any) -> None:
        given, chosen = ({name: flags.pop(name) for name in names} for names in (fields, options))
        command(Job(**given, options=chosen, started=context.obj), **flags)

    with_flags.__doc__ = command.__doc__
    context = inspect.signature(with_flags).parameters["context"]
    listed = [each.replace(kind=each.KEYWORD_ONLY) for each in (context, *fields.values(), *options.values(), *own)]
    with_flags.__dict__["__signature__"] = inspect.Signature(listed)
    return with_flags


def _by_name(entries: list[str] | None, flag: str, example: str) -> dict[str, str]:
    found = {}
    for entry in entries or ():
        name, equals, value = entry.partition("=")
        if not equals or not name.strip():
            raise InputError(f"cannot read {flag} {entry!r}. Write it like {flag} '{example}'.")
        found[name.strip()] = value.strip()
    return found


def _pins(path: Path | None, flags: list[str]) -> list[Pin]:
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
