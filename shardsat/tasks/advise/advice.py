"""Pricing each single change to an estimate, and saying it in the words of the job's framework."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.base.files import FilePath
from shardsat.base.garbage import collecting_rarely
from shardsat.cost.hardware import Hardware
from shardsat.cost.model import ERROR_BETWEEN_RUNS
from shardsat.frameworks.differences import changed_settings
from shardsat.frameworks.launch import Launch
from shardsat.planning.building import as_asked, hardware_for, structure_of
from shardsat.planning.job.crew import Crew
from shardsat.planning.recipes import UNSAID, options_under, priced_recipe
from shardsat.planning.remedies import leaner_options
from shardsat.planning.reopen import need_layouts
from shardsat.plans.plan import Plan
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.solver.settings import checked_seconds, checked_threads
from shardsat.space.options import memory_limit, without_speed_ups
from shardsat.step.partition import even_stages
from shardsat.tasks.advise.changes import Change, of_options, of_recipe, plainly
from shardsat.tasks.launch import settled


class Suggestion(msgspec.Struct, frozen=True):
    change: str
    recipe: str | None
    """None where the change is an option."""
    step_seconds: float
    peak_memory_bytes: int
    fits: bool
    gain: float = 0.0
    """The share of the step that it saves."""
    settings: list[str] = []
    """What to set in the job's framework, if that is known."""
    changes_results: bool = False


@dataclass(frozen=True, repr=False)
class Advice:
    plan: Plan
    hardware: Hardware
    memory: int | None
    today: Suggestion
    """The job as it is, on that hardware."""
    changes: list[Suggestion]
    """Best first. If the job does not fit they are those that make room, and otherwise those that gain time."""
    too_large: list[Suggestion]
    """They would gain time, but do not fit."""
    tried: int
    untried: list[str]
    """Those that time did not suffice for."""

    def to_json(self) -> dict[str, Any]:
        listed = {name: getattr(self, name) for name in ("changes", "too_large", "tried", "untried")}
        today = {name: getattr(self.today, name) for name in ("recipe", "step_seconds", "peak_memory_bytes", "fits")}
        return {**msgspec.to_builtins(listed), "today": today, "least_gain": ERROR_BETWEEN_RUNS}

    def __repr__(self) -> str:
        return f"<Advice for {self.plan.graph.name!r} under {self.today.recipe}: {len(self.changes)} changes>"


@collecting_rarely()
def advise(
    plan: Plan | FilePath,
    hardware: Hardware | FilePath | None = None,
    *,
    time_limit: float | None = 8.0,
    threads: int | None = None,
) -> Advice:
    """The single changes to an estimate's recipe and options that would help most, on `hardware` or its own."""
    plan, deadline = (
        need_layouts(plan if isinstance(plan, Plan) else Plan.load(plan)),
        Deadline(checked_seconds(time_limit)),
    )
    if not (plan.recipe and plan.options.train) or plan.options.pins:
        raise InputError(
            "advice is for a training job under a recipe, with no pins, and this plan is none. "
            "Price your job first: shardsat estimate MODEL --train --recipe YOUR_SETTINGS -o mine.json"
        )
    job, crew = _Job(plan, hardware), Crew(checked_threads(threads))
    with warnings.catch_warnings(action="ignore", category=Notice), deadline.ending_on_interrupt():
        today = job.priced(Change("none", job.recipe), Deadline())
        changes = list(job.changes(today.fits))
        shares = crew.run(lambda own: dict(job.each_priced(crew.own(changes), own)), deadline, lambda: None)
        found = {words: each for share in shares for words, each in (share or {}).items()}
        priced = [(change, own) for change in changes if (own := found.get(change.words))]
        gaining = [each for each in priced if each[1].step_seconds <= (1 - ERROR_BETWEEN_RUNS) * today.step_seconds]
        chosen = [each for each in (gaining if today.fits else priced) if each[1].fits]
        chosen.sort(key=lambda each: each[1].step_seconds)
        if not (today.fits or chosen):
            leaner = (each for each in priced if each[1].peak_memory_bytes < today.peak_memory_bytes)
            chosen = sorted(leaner, key=lambda each: each[1].peak_memory_bytes)
        too_large = sorted(
            (each for each in gaining if today.fits and not each[1].fits), key=lambda each: each[1].step_seconds
        )
        best, others = ([job.explained(*each, today) for each in own] for own in (chosen, too_large))
        untried = [each.words for each in changes if each.words not in found]
        return Advice(plan, job.hardware, job.options.memory, today, best, others, len(priced), untried)


class _Job:
    def __init__(self, plan: Plan, hardware: Hardware | FilePath | None) -> None:
        options, self._plan, self._target = plan.options, plan, TARGETS.get(plan.options.software)
        self.hardware = hardware_for(Hardware.load(hardware), options.costs) if hardware else plan.hardware
        if options.memory == memory_limit("hardware", plan.hardware, options.costs):
            options = replace(options, memory=memory_limit("hardware", self.hardware, options.costs))
        self._structure = structure_of(plan.graph, plan.mesh.devices, options)
        self.recipe = plainly(settled(Recipe(str(plan.recipe)), options, self._structure.batch))
        if self.recipe.stages and self.recipe.stages == even_stages(
            self._structure.blocks, self.recipe.pipeline(self._structure.batch)
        ):
            self.recipe = self.recipe.changed(stages=None)
        self.options = replace(without_speed_ups(options), **UNSAID, queue_devices=None)
        self._today = self._launch(Change("none", self.recipe))
        self._own_faults = self._faults(self._today)
        """A job that was read from a file may use more of its framework than we export."""

    def changes(self, fits: bool) -> Iterator[Change]:
        leaner = () if fits else leaner_options(self._plan.graph, self.options)
        return itertools.chain(
            (Change(each.flags, options=each) for each in leaner),
            of_options(self.options, self._structure, self.hardware),
            of_recipe(self.recipe, self.options, self._structure, self.hardware),
        )

    def _launch(self, change: Change) -> Launch:
        recipe, options = (
            change.recipe or self.recipe,
            replace(self.options, **change.options.changes if change.options else {}),
        )
        graph = as_asked(self._plan.graph, options)
        structure = self._structure if graph is self._plan.graph else structure_of(graph, recipe.devices, options)
        options = options_under(recipe, options, structure.batch)
        blank = replace(self._plan, graph=graph, mesh=recipe.mesh, options=options, recipe=str(recipe))
        return Launch(blank, options.software, recipe, structure)

    def _faults(self, launch: Launch) -> set[str]:
        target, structure = self._target, launch.structure
        return (
            {*target.model_faults(structure), *target.faults(launch.recipe, structure, launch.plan.options)}
            if target
            else set()
        )

    def each_priced(self, changes: list[Change], deadline: Deadline) -> Iterator[tuple[str, Suggestion | None]]:
        """None for a change that the framework cannot run."""
        with contextlib.suppress(OutOfTime):
            for change in changes:
                try:
                    yield change.words, self.priced(change, deadline)
                except InputError:
                    yield change.words, None

    def priced(self, change: Change, deadline: Deadline) -> Suggestion:
        deadline.check()
        if lacks := self._faults(launch := self._launch(change)) - self._own_faults:
            raise InputError(f"{launch.target} has no {min(lacks)}")
        problem, found = priced_recipe(launch.plan.graph, launch.recipe, self.hardware, launch.plan.options, deadline)
        recipe, price = change.recipe and str(change.recipe), found.price
        return Suggestion(change.words, recipe or None, price.time / 1e9, price.peak, found.fits(problem))

    def explained(self, change: Change, priced: Suggestion, today: Suggestion) -> Suggestion:
        can_export = self._target and not any(self._target.model_faults(self._structure))
        return msgspec.structs.replace(
            priced,
            gain=1 - priced.step_seconds / today.step_seconds,
            settings=changed_settings(self._today, self._launch(change)) if can_export else [],
            changes_results=bool(change.options and change.options.changes_results),
        )
