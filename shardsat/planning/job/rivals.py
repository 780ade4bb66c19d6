"""Why each candidate lost: the plans that were priced, and a bound for every mesh."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardsat.planning.job.bounds import Bound
from shardsat.planning.job.candidates import PIPELINE_AXIS, Candidates
from shardsat.planning.job.job import Offer
from shardsat.planning.summary import in_units
from shardsat.plans.records import Rival
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import Objective

Meshes = Mapping[int, Sequence[Mesh]]
"""By the pipeline's ranks."""


class Subject(NamedTuple):
    """What a rival's figure is about."""

    name: str
    ranks: int
    stage: tuple[int, ...] | None


def least_by_mesh(bounds: Iterable[Bound], meshes: Meshes, likeness: Callable[[Mesh], Hashable]) -> dict[Mesh, float]:
    """The `bounds` together cover all plans that may fit. Of meshes that are alike, only one has any."""
    least: dict[Hashable, float] = defaultdict(lambda: math.inf)
    told_apart = set()
    for value, covers, _ in bounds:
        for key in map(likeness, (covers.mesh, *covers.joined)) if covers.mesh else [covers.ranks]:
            least[key] = min(least[key], value)
        told_apart |= {covers.ranks} if covers.mesh else set()
    return {
        mesh: min(least[ranks], least[likeness(mesh)] if ranks in told_apart else math.inf)
        for ranks, own in meshes.items()
        for mesh in own
    }


class Rivals:
    def __init__(self, candidates: Candidates, chooses_mesh: bool, objective: Objective) -> None:
        self._candidates, self._chooses_mesh, self._objective = candidates, chooses_mesh, objective

    def bounded(self, bounds: list[Bound], likeness: Callable[[Mesh], Hashable]) -> dict[Subject, float]:
        """For each mesh, whatever else is chosen. Where the mesh was given, for each count of microbatches."""
        meshes = self._candidates.meshes
        if self._chooses_mesh:
            return {self._subject(mesh): least for mesh, least in least_by_mesh(bounds, meshes, likeness).items()}
        return {
            self._subject(mesh, f", {count} microbatch{'es' * (count > 1)}"): least
            for _, count in self._candidates.schedules
            for own in [(each for each in bounds if count in each.covers.microbatches)]
            for mesh, least in least_by_mesh(own, meshes, likeness).items()
        }

    def listed(self, offers: Iterable[Offer], shares: Sequence[Mapping[Subject, float]]) -> list[Rival]:
        """Each process of the search has a share of the bounds. Of a candidate's plans, only the best is kept."""
        priced: dict[str, Rival] = {}
        for offer in sorted(offers, key=lambda each: (not each.fits, each.cost, each.time, each.peak)):
            mesh, is_recipe = offer.candidate.mesh, bool(offer.recipe)
            name, ranks, stage = self._subject(mesh, str(offer.candidate).removeprefix(str(mesh)), is_recipe)
            name, cost = offer.recipe or name, in_units(offer.cost, self._objective)
            priced.setdefault(name, Rival(name, cost, offer.peak, is_recipe, offer.fits, ranks, stage))
        least = {subject: min(share[subject] for share in shares) for share in shares[:1] for subject in share}
        return [
            *priced.values(),
            *(
                Rival(name, in_units(int(value), self._objective) if fits else None, None, False, fits, ranks, stage)
                for (name, ranks, stage), value in sorted(self._merged(least), key=lambda each: each[1])
                for fits in [value < math.inf]
            ),
        ]

    def _merged(self, least: dict[Subject, float]) -> Iterator[tuple[Subject, float]]:
        """Where nothing tells the meshes of a pipeline apart, one row stands for them all."""
        for ranks in self._candidates.meshes:
            own = {subject: value for subject, value in least.items() if subject.ranks == ranks}
            if self._chooses_mesh and len(own) > 1 and len(set(own.values())) == 1:
                yield Subject(f"{_depth(ranks)}, on any mesh", ranks, None), min(own.values())
            else:
                yield from own.items()

    def _subject(self, mesh: Mesh, rest: str = "", is_recipe: bool = False) -> Subject:
        """Axes get their names from what a plan does with them. Until then they have only sizes."""
        axis = PIPELINE_AXIS if is_recipe else self._candidates.axis
        names = tuple(each for each in mesh.names if each != axis)
        sizes, ranks = tuple(map(mesh.size, names)), mesh.devices // mesh.pieces(names)
        is_unnamed = self._chooses_mesh and sizes and names == Mesh(sizes).names
        devices = f"{'x'.join(map(str, sizes))} device{'s' * (sizes != (1,))}"
        words = f"{_depth(ranks)}, {'each ' * (ranks > 1)}on {devices}" if is_unnamed else str(mesh)
        return Subject(words + rest, ranks, tuple(size for size in sizes if size > 1))


def _depth(ranks: int) -> str:
    return f"{ranks} pipeline stages" if ranks > 1 else "no pipeline"
