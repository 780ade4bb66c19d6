"""The best plan beside what the greedy merge makes of the same problem."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice, located
from shardsat.base.files import FilePath
from shardsat.base.notebook import ShownInNotebook
from shardsat.frameworks.file import as_recipe
from shardsat.graph.graph import Graph
from shardsat.greedy.plans import Baselines, GreedyPlan, keeps_pins_and_ties
from shardsat.greedy.roles import standard_roles
from shardsat.planning.building import build_problem
from shardsat.planning.job.candidates import PIPELINE_AXIS
from shardsat.planning.mesh.solving import Found
from shardsat.planning.planner import mesh_or_devices, plan, with_named_pipeline
from shardsat.planning.reopen import reopen
from shardsat.planning.summary import from_units, in_units, with_layouts
from shardsat.plans.plan import Plan
from shardsat.recipes.recipe import Recipe
from shardsat.sharding.mesh import Mesh
from shardsat.space.options import KEYWORDS, Options
from shardsat.space.price import price
from shardsat.space.problem import Problem
from shardsat.tasks.compare.losses import Accountant, Loss
from shardsat.tasks.estimate import estimate

Source = Literal["unaided", "plan", "given", "recipe"]
"""What a baseline knew: only the pins or a recipe; the plan's inputs and weights; or the user's plan or recipe."""


_SHAPING_THE_STEP = (
    "recompute", "microbatches", "pipeline", "interleave", "stages", "reduce_dtype", "kernels", "experts",
    "expert_load", "pad", "software", "loss", "buffers", "precision", "schedule",
)  # fmt: skip


class Baseline(msgspec.Struct, frozen=True):
    """`cost` is in the objective's unit. `repairs` counts the ops where Paddle refuses or answers illegally."""

    name: str
    source: Source
    cost: int | float
    step_seconds: float
    bytes_sent: int
    peak_memory_bytes: int
    fits: bool
    repairs: int
    losses: list[Loss]
    mfu: float | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Comparison(ShownInNotebook):
    plan: Plan
    baselines: list[Baseline]
    """In the plan's space, cheapest first. None that fits is cheaper than the plan."""
    apart: list[Baseline]
    """Outside it: those that co-shard while that is off or that break a pin, and the user's own recipe."""

    @property
    def best(self) -> Baseline | None:
        """The cheapest baseline that fits and never saw the plan."""
        return next((each for each in self.baselines if each.fits and each.source == "unaided"), None)

    @property
    def ratio(self) -> float | None:
        """The best baseline's cost over the plan's. None if there is no such baseline, or only the plan is free."""
        if self.best is None or self.plan.cost is None:
            return None
        return 1.0 if self.best.cost == self.plan.cost else self.best.cost / self.plan.cost if self.plan.cost else None

    def to_json(self) -> dict[str, Any]:
        rest = {"baselines": self.baselines, "apart": self.apart, "best": self.best and self.best.name}
        return {"plan": self.plan.to_json(), **msgspec.json.decode(msgspec.json.encode(rest)), "ratio": self.ratio}

    def __repr__(self) -> str:
        return f"<Comparison of {self.plan!r} with {len(self.baselines)} baselines, ratio {self.ratio}>"


class _Rival(NamedTuple):
    name: str
    source: Source
    found: Found
    repairs: int = 0


def compare(
    graph: Graph,
    mesh: Mesh | str | Mapping[str, int] | Sequence[int] | None = None,
    *,
    against: Plan | FilePath | None = None,
    recipe: Recipe | FilePath | None = None,
    **options: Any,
) -> Comparison:
    """Plan as `plan` does, with its keywords, and price the baselines, the plan `against` and `recipe` the same way."""
    if options.get("constraints"):
        raise InputError("the greedy merge cannot follow constraints written in Python. Compare under pins instead.")
    given, where = None, mesh_or_devices(mesh, options.get("devices"))
    if against is not None:
        if not isinstance(where, Mesh):
            raise InputError("--against compares two plans on one mesh. Give --mesh, or use diff for plans on two.")
        other, name = (against, "the given plan") if isinstance(against, Plan) else (Plan.load(against), str(against))
        for key in ("kernels", "experts", "software", "loss", "buffers"):  # Its layouts are for that step's ops.
            options[key] = options.get(key) or getattr(other.options, key)
        if other.pipeline and (options.get("pipeline") or PIPELINE_AXIS in where.names):
            options["stages"] = options.get("stages") or other.options.stages
        given = _given_plan(other, name, graph, where, options)
    own = []
    if recipe is not None:
        if isinstance(devices := where.devices if isinstance(where, Mesh) else where, str):
            raise InputError("a recipe is compared on its own devices. Give their count, in place of --devices min.")
        own = [_given_recipe(*as_recipe(recipe, graph, devices, options), graph, devices)]
    comparison = beside_baselines(plan(graph, mesh, **options), given, adopt=not options.get("target"))
    return replace(comparison, apart=own + comparison.apart)


def _given_recipe(recipe: Recipe, options: Mapping[str, Any], graph: Graph, devices: int) -> Baseline:
    """It has a mesh of its own, and what it says of a pipeline, microbatches and recomputation holds for it alone."""
    its_own = {
        "pins",
        "target",
        "tie_layers",
        "pipeline",
        "interleave",
        "schedule",
        "stages",
        *(name for name in ("microbatches", "recompute") if str(options.get(name)).strip().lower() == "auto"),
        *(["microbatches"] if recipe.micro_batch else []),
        *(["recompute"] if recipe.recompute else []),
    }
    shared = {name: value for name, value in options.items() if name in (*KEYWORDS, "hardware") and name not in its_own}
    shared["software"] = options.get("software") or options.get("target")
    found = estimate(graph, recipe, devices=devices, **shared)
    figures = {name: getattr(found, name) for name in Baseline.__struct_fields__ if hasattr(found, name)}
    return Baseline(name=str(recipe), source="recipe", repairs=0, losses=[], **figures)


def beside_baselines(result: Plan, given: GreedyPlan | None = None, adopt: bool = False) -> Comparison:
    with warnings.catch_warnings(action="ignore", category=Notice):
        problem = build_problem(result.graph, result.mesh, result.hardware, result.options)
    maker = Baselines(problem, Deadline(0))
    rivals, apart = _priced(problem, maker.unaided(), "unaided"), _co_sharded_recipes(problem)
    if given:
        layouts = given.layouts
        inside = keeps_pins_and_ties(problem, layouts) and all(
            layout in problem.port_layouts(port, Deadline()) for port, layout in enumerate(layouts)
        )
        (rivals if inside else apart).append(_Rival(given.name, "given", Found(layouts, price(problem, layouts))))
    own = None
    if result.cost is not None:
        layouts = reopen(result).layouts
        own = Found(layouts, price(problem, layouts))
        rivals += _priced(problem, maker.from_plan("the plan's inputs and weights", layouts), "plan")
    # A search that stopped short of a proof may be beaten by a baseline that it never saw.
    fitting = [*filter(None, [own]), *(rival.found for rival in rivals if adopt and rival.found.fits(problem))]
    best = min(fitting, key=lambda found: found.rank(problem), default=None)
    if best is not None and best is not own:
        result = with_layouts(
            replace(result, recipe=None),
            problem,
            best,
            None if result.lower_bound is None else from_units(result.lower_bound, problem.objective),
        )
    accountant = best and Accountant(problem, best)
    return Comparison(result, *(_described(result, problem, each, accountant) for each in (rivals, apart)))


def _given_plan(other: Plan, name: str, graph: Graph, mesh: Mesh, options: Mapping[str, Any]) -> GreedyPlan:
    with located(name):
        if other.mesh != mesh:
            raise InputError(f"it is for the mesh {other.mesh}, not {mesh}. Compare on its mesh, or plan it again.")
        asked = Options.checked(other.hardware, **{name: options[name] for name in KEYWORDS if name in options})
        asked = with_named_pipeline(mesh, asked)
        for name_of in _SHAPING_THE_STEP:
            if (its := getattr(other.options, name_of)) != getattr(asked, name_of):
                raise InputError(f"it was made with {name_of} {its}. Compare with the same, or plan it again.")
        if other.options.train != bool(options.get("train")):
            remedy = "Add --train" if other.options.train else "Leave out --train"
            raise InputError(f"it is for {'training' if other.options.train else 'the forward pass'}. {remedy}.")
        if isinstance(graph, Graph) and other.graph.to_json() | {"name": ""} != graph.to_json() | {"name": ""}:
            raise InputError(
                f"it is for {other.graph!r}, whose ops, names or sizes are not those of {graph!r}. "
                "Give the model, --batch, --seq, --layers and --dtype that it was made with."
            )
        return GreedyPlan(name, reopen(other).layouts, repairs=0, least_cost=0)


def _co_sharded_recipes(problem: Problem) -> list[_Rival]:
    wanted = [roles for roles in standard_roles(problem.mesh) if roles.needs_co_sharding and not problem.co_shard]
    if not wanted:
        return []
    maker = Baselines(replace(problem, co_shard=True), Deadline(0))
    return _priced(problem, (greedy for roles in wanted for greedy in maker.from_roles(roles)), "unaided")


def _priced(problem: Problem, plans: Iterable[GreedyPlan], source: Source) -> list[_Rival]:
    return [
        _Rival(name, source, Found(layouts, price(problem, layouts)), repairs) for name, layouts, repairs, _ in plans
    ]


def _described(result: Plan, problem: Problem, rivals: list[_Rival], accountant: Accountant | None) -> list[Baseline]:
    in_one_second = replace(result, step_seconds=1.0)
    rates = {name: getattr(in_one_second, name) for name in ("mfu", "tokens_per_second")}
    return [
        Baseline(
            name=name,
            source=source,
            cost=in_units(found.price.cost(problem.objective), problem.objective),
            step_seconds=in_units(found.price.time, "time"),
            bytes_sent=found.price.bytes_sent,
            peak_memory_bytes=found.price.peak,
            fits=found.fits(problem),
            repairs=repairs,
            losses=accountant.losses(found) if accountant else [],
            **{name: rate and rate * 1e9 / max(1, found.price.time) for name, rate in rates.items()},
        )
        for name, source, found, repairs in sorted(
            rivals, key=lambda rival: (rival.found.rank(problem), len(rival.name))
        )
    ]
