"""What the commands that plan a model share: their options, declared once, and how they start and end."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

from typer import Argument, Exit, Option

from shardsat.base.errors import InputError, located
from shardsat.cli.status import status_of
from shardsat.cli.values import count, seconds, share

if TYPE_CHECKING:
    from shardsat.graph.graph import Graph
    from shardsat.planning.result import Plan
    from shardsat.space.pins import Pin

Result = TypeVar("Result")

HardwareName = Annotated[str, Option(help="a100, h100, h200, tpu-v4, tpu-v5e, tpu-v5p, or a hardware file.")]
_SIZES = ("batch", "seq", "layers", "dtype")
_NOT_KEYWORDS = ("model", "mesh", "pin", "pins", "dim", "rule", "strict", "output", *_SIZES)


@dataclasses.dataclass(frozen=True)
class Job:
    model: Annotated[
        str,
        Argument(
            help="mlp, gpt2, llama3-8b, llama3-70b, llama3-405b, a graph file, a Hugging Face config.json, its folder "
            "or hf:NAME, a .pt2 or .onnx file, or file.py:function. A .pt2 or .py file can run code.",
            metavar="MODEL",
        ),
    ]
    mesh: Annotated[str, Option(help="Named axes, outermost first: dp=8,tp=8, or 8x8.", metavar="AXES")]
    train: Annotated[bool, Option("--train", help="Plan forward, backward and the optimizer's update.")] = False
    optimizer: Annotated[str, Option(metavar="adam|sgd|none", help="Whose state to hold in training.")] = "adam"
    recompute: Annotated[str, Option(metavar="none|block", help="Compute each block's activations again.")] = "none"
    microbatches: Annotated[
        int, Option(parser=count, metavar="N", help="Cut the batch into this many, and add up their gradients.")
    ] = 1
    reduce_dtype: Annotated[str | None, Option(help="Of the weights' gradients. Default: the weights' own.")] = None
    overlap: Annotated[
        float,
        Option(parser=share, metavar="SHARE", help="The share of weight and gradient traffic that compute hides."),
    ] = 0.0
    batch: Annotated[int | None, Option(parser=count, metavar="N", help="Global batch size. Default: 32.")] = None
    seq: Annotated[
        int | None,
        Option(parser=count, metavar="N", help="Sequence length. Default: the lesser of 2048 and the model's own."),
    ] = None
    layers: Annotated[
        int | None, Option(parser=count, metavar="N", help="Number of layers. Default: the model's own.")
    ] = None
    dtype: Annotated[str | None, Option(help="Of weights and activations. Default: bf16.")] = None
    dim: Annotated[list[str] | None, Option(help="Set a symbolic dim of an ONNX model.", metavar="NAME=SIZE")] = None
    rule: Annotated[list[str] | None, Option(help="Give an op a rule: 'NAME=b d -> b d; whole d'.")] = None
    strict: Annotated[bool, Option("--strict", help="Refuse an op that has no sharding rule.")] = False
    hardware: HardwareName = "h100"
    memory: Annotated[str, Option(help="Limit per device: 40GiB, 40GB, bytes or none.", metavar="SIZE")] = "hardware"
    objective: Annotated[str, Option(metavar="time|bytes|memory", help="What to minimise.")] = "time"
    pin: Annotated[
        list[str] | None,
        Option(help="Fix a layout: 'NAME=[dp, -]'. NAME may be a glob, and may end in :grad, :optimizer or :saved."),
    ] = None
    pins: Annotated[Path | None, Option(help="A JSON object of pins. --pin wins over it.", metavar="FILE")] = None
    co_shard: Annotated[bool, Option("--co-shard", help="Let one tensor dim take several mesh axes.")] = False
    tie_layers: Annotated[bool, Option("--tie-layers", help="Give equal layers the same layouts.")] = False
    time_limit: Annotated[
        float, Option(parser=seconds, metavar="SECONDS", help="For building the problem and solving it.")
    ] = 60.0
    gap: Annotated[
        float, Option(parser=share, metavar="SHARE", help="Stop within this share of the bound. 0 asks for a proof.")
    ] = 0.001
    encoding: Annotated[str, Option(metavar="auto|direct|table", help="How to put the problem to the solver.")] = "auto"
    without: Annotated[list[str] | None, Option(help="Switch a step of the search off.", metavar="STEP")] = None
    threads: Annotated[int | None, Option(help="For CP-SAT. Default: the cores, up to 8.")] = None
    seed: Annotated[int, Option(help="For CP-SAT.")] = 0
    dump_network: Annotated[Path | None, Option(help="Also write the problem in IOPDDL's format.", metavar="FILE")] = (
        None
    )
    output: Annotated[Path | None, Option("--output", "-o", help="Write the plan file here.", metavar="FILE")] = None

    def run(self, function: Callable[..., Result], *also_read: Path | None) -> Result:
        """Import the model and call `plan`, or a function that takes what it does, under a progress line."""
        from shardsat.base.files import check_writable
        from shardsat.report.progress import progress_line
        from shardsat.sharding.mesh import Mesh

        mesh = Mesh(self.mesh)
        if self.output is not None:
            check_writable(self.output, filter(None, (self.model, self.hardware, self.pins, *also_read)))
        with progress_line() as line:
            line.say("importing the model")
            keywords, graph = self.keywords(), self.load()
            line.say("building the problem")
            return function(graph, mesh, progress=_reporter(line.say, self.objective.strip().lower()), **keywords)

    def load(self) -> "Graph":
        from shardsat.frontends.load import load_model

        dims = _by_name(self.dim, "--dim", "seq=512")
        for name, size in dims.items():
            if not size.isdecimal() or len(size) > 18:
                raise InputError(f"--dim {name}={size}: give a whole number for its size, like {name}=512.")
        return load_model(
            self.model,
            train=self.train,
            dims={name: int(size) for name, size in dims.items()},
            rules=_by_name(self.rule, "--rule", "my_op=b d -> b d; whole d"),
            strict=self.strict,
            **{name: getattr(self, name) for name in _SIZES},
        )

    def keywords(self) -> dict[str, Any]:
        """For `plan`."""
        flags = {name: value for name, value in dataclasses.asdict(self).items() if name not in _NOT_KEYWORDS}
        return flags | {"pins": _pins(self.pins, self.pin or [])}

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
        raise Exit(status)


def takes_job(command: Callable[..., None], *, without: tuple[str, ...] = ()) -> Callable[..., None]:
    """Show Typer the fields of Job in place of the command's first parameter, but for those that it does `without`."""
    shared = {name: each for name, each in inspect.signature(Job).parameters.items() if name not in without}
    own = list(inspect.signature(command).parameters.values())[1:]

    def with_flags(**flags: Any) -> None:
        given = {name: flags.pop(name) for name in shared}
        command(Job(**{"mesh": "", **given}), **flags)

    with_flags.__doc__ = command.__doc__
    listed = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]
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


def _pins(path: Path | None, flags: list[str]) -> list["Pin"]:
    from shardsat.base.files import convert, read_json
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
