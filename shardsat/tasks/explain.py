"""Why a tensor has its layout, and what another one would really cost."""

from dataclasses import dataclass
from typing import Any

import msgspec

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, suggest
from shardsat.planning.planner import plan as make_plan
from shardsat.planning.reopen import Reopened, as_priced_today, reopen
from shardsat.planning.summary import in_units
from shardsat.plans.plan import Plan
from shardsat.plans.records import PlannedCollective, PlannedOp
from shardsat.sharding.layout import Layout
from shardsat.sharding.moves import reachable
from shardsat.space.pins import GivenLayout, pinnable
from shardsat.space.price import price
from shardsat.space.ties import copy_ties
from shardsat.tasks.diff import Difference, diff

_MAX_ALTERNATIVES = 12


class Alternative(msgspec.Struct, frozen=True):
    """What changes if the tensor lies otherwise, and every op keeps its strategy."""

    layout: str
    extra_cost: int | float
    extra_memory_bytes: int
    fits: bool


@dataclass(frozen=True)
class Explanation:
    plan: Plan
    tensor: str
    type: str
    layout: Layout
    pin: str | None
    """The pin that fixes it, if any."""
    made_by: PlannedOp | None
    read_by: list[PlannedOp]
    collectives: list[PlannedCollective]
    alternatives: list[Alternative]
    """The cheapest first."""
    instead: Plan | None = None
    """The best plan with the layout that was asked for instead."""
    difference: Difference | None = None
    rank: int | None = None
    """Of the pipeline, if there is one."""
    recomputed: bool = False

    @property
    def extra_cost(self) -> tuple[float, float, float] | None:
        """Of the other layout: as found, and the least and the most that the two searches' bounds allow."""
        old, new = self.plan, self.instead
        if new is None or new.cost is None or old.cost is None:
            return None
        least = (new.lower_bound or 0) - old.cost
        return new.cost - old.cost, least if self.pin else max(0, least), new.cost - (old.lower_bound or 0)

    def to_json(self) -> dict[str, Any]:
        keys = ("tensor", "type", "pin", "made_by", "read_by", "collectives", "alternatives", "rank", "recomputed")
        found: dict[str, Any] = {key: getattr(self, key) for key in keys} | {
            "layout": None if self.layout.is_absent else self.layout.to_json()
        }
        if new := self.instead:
            extra, least, most = self.extra_cost or (None, None, None)
            found["instead"] = {key: getattr(new, key) for key in ("status", "cost", "lower_bound", "reason")} | {
                "extra_cost": extra,
                "extra_cost_bounds": [least, most],
                "changes": self.difference and self.difference.to_json(),
            }
        return dict(msgspec.json.decode(msgspec.json.encode(found)))


def explain(plan: Plan, tensor: str, instead: GivenLayout | None = None, **options: Any) -> Explanation:
    """`tensor` is any name that a pin could fix. With `instead`, plan again under that pin, and with any `options`."""
    reopened = reopen(plan := as_priced_today(plan))
    problem, layouts = reopened
    ports = pinnable(problem.schedule)
    chunk = problem.schedule.chunks[ports[tensor]] if tensor in ports else 0
    if tensor not in ports:
        raise InputError(f"the plan has no tensor {tensor!r}. {suggest(tensor, ports)}")
    port = ports[tensor]
    name = problem.schedule.ports[port].tensor
    is_state = problem.schedule.ports[port].role == "operand"
    weight = problem.schedule.program.trained.get(name) if is_state else None
    other = None if instead is None else _planned_instead(plan, tensor, Layout.parse(instead), options)
    return Explanation(
        plan=plan,
        tensor=tensor,
        type=str(problem.type_at(port)),
        layout=layouts[port],
        pin=str(problem.fixed[port].pin) if port in problem.fixed else None,
        made_by=next((op for op in plan.ops if name in op.outputs), None),
        read_by=[op for op in plan.ops if name in op.inputs],
        collectives=[
            each for each in plan.collectives if each.tensor == name or (each.tensor, each.phase) == (weight, "update")
        ],
        alternatives=_alternatives(reopened, port, is_state),
        instead=other,
        difference=diff(plan, other) if other and other.cost is not None else None,
        rank=problem.pipeline.owner(chunk) if plan.pipeline else None,
        recomputed=name in (plan.recomputed or ()),
    )


def _planned_instead(plan: Plan, tensor: str, layout: Layout, options: dict[str, Any]) -> Plan:
    if layout.only_on(plan.mesh.splitting_axes).is_co_sharded and not plan.options.co_shard:
        raise InputError(
            f"{layout} needs co-sharding, and the plan was made without. Plan again with --co-shard first."
        )
    asked: dict[str, Any] = plan.options.keywords() | {"target": None} | options
    asked["pins"] = [*asked["pins"], (tensor, layout)]
    return make_plan(plan.graph, plan.mesh, hardware=plan.hardware, **asked)


def _alternatives(plan: Reopened, port: int, is_state: bool) -> list[Alternative]:
    problem, layouts = plan
    changed = {port, port + 1} if is_state else {port}  # The state's layout is that of the update's two ports.
    # A weight's copies on other stages change with it.
    for pair in [*filter(None, [problem.seed_tie]), *copy_ties(problem.schedule)] * 2:
        if changed.intersection(pair):
            changed |= {end + after for end in pair for after in range(1 + is_state)}
    moves = [move for move in problem.schedule.moves if changed & {move.source, move.target}]

    def with_layout(layout: Layout) -> list[Layout]:
        return [layout if at in changed else own for at, own in enumerate(layouts)]

    by_moves = []
    for layout in problem.unpinned_layouts(port, Deadline()):
        ends = [[layout if at in changed else layouts[at] for at in move[:2]] for move in moves]
        is_other = layout != layouts[port] and not layout.is_absent and not (is_state and layout.partial)
        if is_other and all(reachable(*pair) for pair in ends):
            routes = (
                problem.router.route(problem.cargo_at(move.target), *pair)
                for move, pair in zip(moves, ends, strict=True)
            )
            by_moves.append((sum(route.nanoseconds for route in routes), layout))
    now, found = price(problem, layouts), []
    for _, layout in sorted(by_moves)[:_MAX_ALTERNATIVES]:
        then = price(problem, with_layout(layout))
        extra = in_units(then.cost(problem.objective) - now.cost(problem.objective), problem.objective)
        found.append(Alternative(str(layout), extra, then.peak - now.peak, then.fits(problem)))
    return sorted(found, key=lambda each: (each.extra_cost, each.extra_memory_bytes))
