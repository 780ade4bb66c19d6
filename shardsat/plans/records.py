"""The parts of a plan, as its file has them."""

from typing import Any, Literal

import msgspec


class PlannedCollective(msgspec.Struct, frozen=True, rename={"phase": "pass"}):
    kind: str
    tensor: str
    axes: tuple[str, ...]
    phase: str
    bytes_sent: int
    seconds: float
    before: str
    after: str
    repeats: int = 1
    """How often it runs in a step. The bytes and the seconds are over all those times."""
    rank: int = 0
    """Of the pipeline. A `send` is listed for both of its ranks, each with half of the time."""


class PlannedOp(msgspec.Struct, frozen=True, rename={"phase": "pass"}):
    """One op of the step as it runs, with the layouts of its operands and results as text."""

    op: str
    phase: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    operands: tuple[str, ...]
    results: tuple[str, ...]


class PlannedStage(msgspec.Struct, frozen=True):
    """A rank of a pipeline. `seconds` is the time for which it is busy in a step."""

    rank: int
    layers: int
    seconds: float
    peak_memory_bytes: int
    update_seconds: float | None
    """All that it does once a step. None in a plan of an earlier revision of the prices, which did not say."""


class PlannedChunk(msgspec.Struct, frozen=True):
    """The times are for one microbatch."""

    rank: int
    layers: int
    forward_seconds: float
    backward_seconds: float
    weight_seconds: float = 0.0
    """Of the weights' gradients, where the schedule runs them apart from the backward pass."""
    send_seconds: float = 0.0
    """How long the next chunk waits after a pass. A send that keeps its two ranks busy is part of their passes."""


class PlannedPipeline(msgspec.Struct, frozen=True):
    axis: str
    ranks: int
    interleave: int
    microbatches: int
    bubble_seconds: float
    """How long the slowest rank waits in a step."""
    stages: list[PlannedStage]
    schedule: str
    chunks: list[PlannedChunk]
    """In the model's order. There are none in a plan of an earlier revision of the prices."""


class SpeedUp(msgspec.Struct, frozen=True):
    """An option that our own back end lacks, and about how much of a step it could save."""

    option: str
    seconds: float


class BestRecipe(msgspec.Struct, frozen=True):
    recipe: str
    step_seconds: float
    proved: bool
    """Whether no recipe is over 0.5% faster. If not, time ran out, and it is the best that was found."""


class Rival(msgspec.Struct, frozen=True):
    """A candidate of the search. With a peak it is a plan, and without one its `cost` is a bound for all its plans."""

    name: str
    cost: int | float | None
    """None where it is proved that no plan fits."""
    peak_memory_bytes: int | None = None
    is_recipe: bool = False
    fits: bool = True
    """Of a bound: whether some plan may."""
    ranks: int = 1
    """Of its pipeline."""
    stage: tuple[int, ...] | None = None
    """The sizes of its other axes. None if they may be any."""


class TooFew(msgspec.Struct, frozen=True):
    """Under `--devices min`, the count before the one that was found."""

    devices: int
    proof: Literal["weights", "host", "bounds", "options"] | None
    """That it does not fit. An even share of the weights, gradients and state is too much for a device, or for its
    host; or the search's bounds rule out every plan; or the options do not suit it. None if time ran out first."""
    even_share_bytes: int | None = None


class Searched(msgspec.Struct, frozen=True):
    """What the plan's bound covers, where the search chose the mesh, the interleaving or the microbatches."""

    candidates: int
    planned: int
    """How many of them got a plan. A bound ruled out the others, unless time ran out."""
    devices: int | None = None
    """Given if the mesh was chosen."""
    best_recipe: BestRecipe | None = None
    unrestricted_bound: float | None = None
    """With a target, the seconds that no plan is below, whether or not the target can run it."""
    asked: dict[str, Any] = {}
    """The options that the search chose for, as they were given."""
    rivals: list[Rival] = []
    """The plans that were priced, and a bound for each mesh, or on a given one for each count of microbatches."""
    too_few: TooFew | None = None


class TensorBytes(msgspec.Struct, frozen=True):
    name: str
    bytes: int


class Remedy(msgspec.Struct, frozen=True):
    """A change of options, and the peak of a plan found with it."""

    change: str
    peak_memory_bytes: int
    fits: bool
    changes_results: bool = False
    """Whether the training then computes other numbers."""
    host_memory_bytes: int = 0


class Reason(msgspec.Struct, frozen=True):
    """Why no plan exists. All but `conflict` and `minimal` are given only if the memory limit is part of the cause."""

    conflict: list[str]
    least_memory_bytes: int | None = None
    largest_tensors: list[TensorBytes] = []
    least_memory_bound: int | None = None
    remedies: list[Remedy] = []
    minimal: bool = False
    """Whether it is proved that a plan exists once any one member of the conflict is dropped."""
    fullest_rank: int | None = None
    """With a pipeline, the rank that holds those tensors."""
