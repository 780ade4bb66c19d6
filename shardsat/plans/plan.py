"""A plan, and its file."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, cast

import msgspec

from shardsat.base.errors import InputError, located
from shardsat.base.files import FilePath, check_format, convert, read_json, write_json
from shardsat.base.notebook import ShownInNotebook
from shardsat.cost.hardware import Hardware
from shardsat.cost.model import REVISION
from shardsat.graph.graph import Graph
from shardsat.plans.budget import Budget
from shardsat.plans.migrate import FORMATS, migrate
from shardsat.plans.records import PlannedCollective, PlannedOp, PlannedPipeline, Reason, Searched, SpeedUp
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Options
from shardsat.step.throughput import model_flops, tokens

FORMAT = FORMATS[-1]

Status = Literal["optimal", "feasible", "infeasible", "unknown"]


@dataclass(frozen=True, repr=False)
class Plan(ShownInNotebook):
    """The outcome of a search. Figures are per device and step, and None where no plan was found."""

    graph: Graph
    mesh: Mesh
    hardware: Hardware
    options: Options
    status: Status
    search_seconds: float
    cost: int | float | None = None
    lower_bound: int | float | None = None
    gap: float | None = None
    step_seconds: float | None = None
    compute_seconds: float | None = None
    communication_seconds: float | None = None
    bytes_sent: int | None = None
    peak_memory_bytes: int | None = None
    memory: dict[str, int] | None = None
    reason: Reason | None = None
    interrupted: bool = False
    tensors: dict[str, Layout] = field(default_factory=dict)
    collectives: list[PlannedCollective] = field(default_factory=list)
    ops: list[PlannedOp] = field(default_factory=list)
    stages: dict[str, dict[str, str]] = field(default_factory=dict)
    """For every tensor of `ops`, its layout at each of `held`, `forward`, `saved` and `backward` that it has."""
    hidden_seconds: float | None = None
    tied_lower_bound: int | float | None = None
    history: list[tuple[int | float | None, int | float]] = field(default_factory=list)
    """The cost and the bound, as the search improved them."""
    recipe: str | None = None
    """If the plan is the estimate of one. It then has no bound."""
    recomputed: list[str] | None = None
    """None where there is no plan, or where its file did not list them."""
    pipeline: PlannedPipeline | None = None
    searched: Searched | None = None
    host_seconds: float | None = None
    """The part of `compute_seconds` for which kernels wait for the host."""
    host_memory_bytes: int | None = None
    """What a device's share of the offloaded tensors takes on its host."""
    offload_seconds: float | None = None
    """The part of `communication_seconds` that goes to transfers to and from the host, and to updates there."""
    speed_ups: list[SpeedUp] = field(default_factory=list)
    cost_revision: int = REVISION
    """Of the prices that gave its figures."""
    stored_mfu: float | None = None
    """What its file said, which stands if that is of an earlier revision."""

    @property
    def is_current(self) -> bool:
        """Whether it was priced as it would be today. If not, its bound and its gap prove nothing any more."""
        return self.cost_revision == REVISION

    @property
    def fits(self) -> bool | None:
        if self.peak_memory_bytes is None:
            return None
        return self.options.memory is None or (self.peak_memory_bytes <= self.options.memory and self.fits_the_host)

    @property
    def fits_the_host(self) -> bool:
        return (self.host_memory_bytes or 0) <= self.hardware.host_share(self.mesh.devices)

    @property
    def trainable_parameters(self) -> int:
        graph = self.graph
        trained = graph.requires_grad.intersection(graph.parameters) if self.options.train else ()
        return sum(graph.types[name].elements for name in trained)

    @property
    def budget(self) -> Budget | None:
        if not (self.options.tokens and self.step_seconds and (count := tokens(self.graph))):
            return None
        return Budget.of(-(-self.options.tokens // count), self.step_seconds, self.mesh.devices, self.options.price)

    @property
    def slowest_rank(self) -> int:
        """The one whose compute and communication the plan's figures are."""
        busy = (self.compute_seconds or 0) + (self.communication_seconds or 0)
        return min(self.pipeline.stages, key=lambda each: abs(each.seconds - busy)).rank if self.pipeline else 0

    @property
    def mfu(self) -> float | None:
        """The share of the peak rate that goes into the model's FLOPs, with no recomputation and no causal discount."""
        if not self.step_seconds:
            return None
        if self.stored_mfu is not None and not self.is_current:
            return self.stored_mfu
        return model_flops(self.graph, self.options.train) / self.step_seconds / self.mesh.devices / self.hardware.flops

    @property
    def tokens_per_second(self) -> float | None:
        count = tokens(self.graph)
        return count / self.step_seconds if count and self.step_seconds else None

    def to_json(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in (*_PLAIN_FIELDS, *_DERIVED)}
        return {
            "format": FORMAT,
            **msgspec.json.decode(msgspec.json.encode(plain)),
            "tensors": {name: layout.to_json() for name, layout in self.tensors.items()},
            "mesh": self.mesh.to_json(),
            "hardware": self.hardware.to_json(),
            "graph": self.graph.to_json(),
        }

    @staticmethod
    def from_json(data: object) -> "Plan":
        check_format(data, *FORMATS[::-1])
        given = migrate(convert(data, dict[str, Any]))
        given = given | {"stored_mfu": None if given.get("cost_revision") == REVISION else given.get("mfu")}
        values = {}
        for each in fields(Plan):
            if each.name not in given:
                raise InputError(f"the key {each.name!r} is missing. Give a file that 'shardsat plan -o' wrote.")
            with located(each.name):
                value, kind = given[each.name], cast(type[Any], dict if each.name == "options" else each.type)
                values[each.name] = _READERS[each.name](value) if each.name in _READERS else convert(value, kind)
        with located("options"):
            values["options"] = Options.from_json(values["options"], values["hardware"])
        return Plan(**values)

    def save(self, path: FilePath) -> None:
        write_json(path, self.to_json())

    @staticmethod
    def load(path: FilePath) -> "Plan":
        with located(str(path)):
            return Plan.from_json(read_json(path))

    def __repr__(self) -> str:
        return f"<Plan for {self.graph.name!r} on {self.mesh}: {self.status}, cost {self.cost}, gap {self.gap}>"


_READERS: dict[str, Any] = {
    "graph": Graph.from_json,
    "mesh": lambda axes: Mesh(convert(axes, dict[str, int])),
    "hardware": Hardware.from_json,
    "tensors": lambda tensors: {name: Layout.parse(each) for name, each in convert(tensors, dict[str, Any]).items()},
}
_DERIVED = ("fits", "mfu", "tokens_per_second", "trainable_parameters", "budget")
"""Written to the file for its readers, and worked out afresh when it is loaded."""
_PLAIN_FIELDS = [each.name for each in fields(Plan) if each.name not in (*_READERS, "stored_mfu")]
