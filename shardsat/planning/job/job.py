"""What all nodes of one search share: the question, and the best plan so far."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsat.cost.hardware import Hardware
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import Path
from shardsat.planning.building import Steps
from shardsat.planning.job.bounds import Argument, Bound, Covered
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.crew import Crew, Figure
from shardsat.planning.job.precedents import Precedents
from shardsat.planning.job.relaxations import Relaxations
from shardsat.planning.mesh.solving import Found
from shardsat.relaxation.in_flight import Priced
from shardsat.relaxation.mesh import Load
from shardsat.relaxation.resources import Multipliers
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings, within_gap
from shardsat.space.options import Options
from shardsat.space.problem import Problem
from shardsat.step.structure import ModelStructure

_KEPT_PATHS = 5


class Planned(NamedTuple):
    problem: Problem
    options: Options
    found: Found
    recipe: str | None = None

    @property
    def cost(self) -> int:
        return self.found.price.cost(self.problem.objective)


class Offer(NamedTuple):
    """The figures of a plan that was priced."""

    candidate: Candidate
    recipe: str | None
    cost: int
    time: int
    bytes_sent: int
    peak: int
    fits: bool


@dataclass
class Job:
    structure: ModelStructure
    devices: int
    hardware: Hardware
    options: Options
    settings: Settings
    relaxations: Relaxations
    names_axes: bool
    """Whether a mesh's axes are to be named by what they do."""
    audit: Callable[[Bound], None]
    """It is told every bound that is proved."""
    crew: Crew
    ceiling: float = math.inf
    """The cost of a plan that another search has."""
    best: Planned | None = None
    """Of this process."""
    offers: list[Offer] = field(default_factory=list)
    mean_paths: dict[PipelineSchedule, deque[Path]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_KEPT_PATHS))
    )
    """The latest that proved bounds. They hold on any mesh, and often prove one there too."""
    lessons: dict[tuple[int, int], dict[Load, Multipliers]] = field(default_factory=lambda: defaultdict(dict))
    """By ranks and microbatches, the loads that were studied, with their best multipliers on the latest mesh."""
    rough: dict[Mesh, dict[int, list[Priced]]] = field(default_factory=lambda: defaultdict(dict))
    """By mesh and count of microbatches, what the rough relaxation has proved."""
    latest: tuple[Hashable, Problem] | None = None
    """The problem that was built last, with what it is for."""

    @functools.cached_property
    def steps(self) -> Steps:
        return Steps(self.structure.graph)

    @functools.cached_property
    def precedents(self) -> Precedents:
        return Precedents(self.crew)

    def offer(self, planned: Planned) -> None:
        problem, options, found, recipe = planned
        own = Candidate(
            problem.costs.cluster, None, int(options.microbatches), int(options.interleave), options.schedule
        )
        figures = (planned.cost, found.price.time, found.price.bytes_sent, found.price.peak)
        self.offers.append(Offer(own, recipe, *figures, found.fits(problem)))
        if found.fits(problem) and (self.best is None or found.rank(problem) < self.best.found.rank(problem)):
            self.best = planned
            self.crew.post(Figure.COST, planned.cost)

    @property
    def least_cost(self) -> float:
        return self.best.cost if self.best and self.crew.size == 1 else self.crew.least(Figure.COST)

    @property
    def has_mesh_plan(self) -> bool:
        return self.crew.least(Figure.MESH_COST) < math.inf

    def cutoff(self) -> float:
        """A node whose bound is this high can be left."""
        return (
            within_gap(int(cost), self.settings.gap)
            if (cost := min(self.ceiling, self.least_cost)) < math.inf
            else math.inf
        )

    def raised(self, known: Bound, value: float, argument: Argument, covers: Covered | None = None) -> Bound:
        """The better of a known bound and a new one, for the same plans or for a part of them. Costs are whole."""
        new = Bound(math.ceil(max(0, value)) if value < math.inf else value, covers or known.covers, argument)
        self.audit(new)
        return new if new.value > known.value else known._replace(covers=new.covers)
