"""A bound, with the plans that it holds for and the argument that it rests on. docs/search.md gives each."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.recipes.recipe import Recipe
from shardsat.relaxation.splits import Splits
from shardsat.sharding.mesh import Mesh


class Argument(enum.Enum):
    NONE = "no cost is negative"
    COMPUTE = "every op is split evenly, and nothing is sent"
    RELAXATION = "a coarse copy of each block costs no more than the block"
    TEMPLATES = "each axis of a recipe does what it does alone"
    SCHEDULE = "no step is shorter than a path through its schedule"
    RANK = "a rank alone, with its cuts free, costs no more than it does in a plan"
    JOINT = "the search over all layouts"
    PRICE = "the recipe was priced in full"


class Covered(NamedTuple):
    """A set of plans. What is None may be anything."""

    ranks: int | None = None
    microbatches: tuple[int, ...] = ()
    mesh: Mesh | None = None
    schedules: tuple[PipelineSchedule, ...] | None = None
    splits: Splits | None = None
    recipes: tuple[Recipe, ...] | None = None
    """If given, only these recipes, with any microbatch, schedule and stages, and with their overlaps on or off. No
    chunk is shorter than their `recompute_layers`."""
    left_open: tuple[str, ...] = ()
    """Further keys of theirs that may be anything. An open `recompute_layers` may be more."""
    joined: tuple[Mesh, ...] = ()
    """Further meshes, made by joining neighbouring axes of the `mesh`. What relaxes that relaxes these too."""


class Bound(NamedTuple):
    """No plan that it covers, and that fits, costs less."""

    value: float
    covers: Covered
    argument: Argument = Argument.NONE


@dataclass(frozen=True, order=True)
class Estimate:
    """A guess at a cost. It orders the work, and never rules anything out."""

    turn: float = field(default=math.inf, kw_only=True)
    """Those that have one go first, whatever the guess."""
    guess: float = 0.0
