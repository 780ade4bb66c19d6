"""A plan on one screen."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardsat.base.units import format_bytes, format_seconds
from shardsat.cost.software import OWN, SOFTWARE
from shardsat.plans.plan import Plan
from shardsat.plans.records import PlannedCollective, Reason
from shardsat.report.capacity import budget_lines, remedy_lines, too_few_lines
from shardsat.report.folding import fold
from shardsat.report.strategy import strategy_lines
from shardsat.report.tables import printable, table
from shardsat.sharding.layout import Layout
from shardsat.space.options import DECLARED

_MAX_WEIGHT_ROWS = 20
_MAX_BOUNDARY_ROWS = _MAX_STAGE_ROWS = 4
_LONG_WAIT = 0.05
_OF_THE_COST = {"time": "a step", "bytes": "sent", "memory": "at the peak"}
_ROLES = {"": "weight", ":grad": "gradient", ":optimizer": "optimizer", ":saved": "saved"}


def describe(plan: Plan, full: bool = False) -> str:
    """The strategy, the verdict, time and memory, layouts and collectives. With `full`, no row is left out."""
    lines = [heading(plan)]
    if plan.status == "infeasible":
        return "\n".join(
            [*lines, *(_infeasible(plan, plan.reason) if plan.reason else ["infeasible: no plan exists."])]
        )
    if plan.cost is None:
        cause, remedy = (
            ("the interrupt", "Wait longer") if plan.interrupted else ("the time limit", "Raise --time-limit")
        )
        lines += too_few_lines(plan)
        return "\n".join([*lines, f"unknown: no plan was found before {cause}, and none is ruled out. {remedy}."])
    details = [_totals(plan), _stages(plan, full), _layouts(plan, full), _collectives(plan)]
    sections = [summary(plan), [*lines, verdict(plan)], *details]
    return "\n\n".join("\n".join(section) for section in sections if section)


def summary(plan: Plan) -> list[str]:
    """What the plan achieves, its strategy, and the best recipe beside it."""
    figures = [f"{format_seconds(plan.step_seconds or 0)} a step"]
    figures += [f"{format_tokens(plan.tokens_per_second)} tokens/s"] if plan.tokens_per_second else []
    figures += [f"{plan.mfu:.0%} MFU"] if plan.mfu else []
    best = {"time": "the best possible", "bytes": "the least traffic", "memory": "the least memory"}[
        plan.options.objective
    ]
    best = f"the best that {plan.options.target} can run" if plan.options.target else best
    if plan.gap is not None and plan.gap < 1 and plan.is_current:
        figures.append(best if plan.status == "optimal" else f"within {format_gap(plan.gap)} of {best}")
    where = f"{printable(plan.graph.name)} on {plan.mesh.devices} x {printable(plan.hardware.name)}"
    lines = [f"{where}: {', '.join(figures)}", *budget_lines(plan), *too_few_lines(plan), *strategy_lines(plan)]
    if plan.searched and plan.is_current and (recipe := plan.searched.best_recipe):
        ratio = recipe.step_seconds / (plan.step_seconds or 1)
        beside = "is this plan" if plan.recipe else f"takes {ratio:.2f}x as long"
        lines.append(f"the best recipe{'' if recipe.proved else ' found'}, {in_short(recipe.recipe)}, {beside}")
    lines += _speed_ups(plan) if plan.is_current and plan.step_seconds else []
    if plan.options.target and plan.recipe:
        lines.append(f"as a recipe: {in_short(plan.recipe)}")
    if plan.searched and plan.is_current and plan.searched.unrestricted_bound and plan.step_seconds:
        gain = max(0, 1 - plan.searched.unrestricted_bound / plan.step_seconds)
        lines.append(f"without --target, a plan could save up to {gain:.1%} of the step")
    return lines


def _speed_ups(plan: Plan) -> list[str]:
    """Those that the plan's software lacks, each with who has it."""
    step, lines = plan.step_seconds or 1, []
    for each in plan.speed_ups:
        targets = " or ".join(name for name, own in SOFTWARE.items() if each.option in own.speed_ups)
        name = "dispatcher=deepep" if each.option == "dispatcher" else each.option
        lines.append(f"with --target {targets}, {name} could save about {each.seconds / step:.0%} of the step")
    if (waiting := (plan.host_seconds or 0) / step) >= _LONG_WAIT:
        lines.append(f"kernels wait for the host for {waiting:.0%} of the step. For a captured step, add --cuda-graphs")
    return lines


def heading(plan: Plan) -> str:
    options = plan.options
    job = f"training step (optimizer {options.optimizer})" if options.train else "forward pass"
    devices = f"{plan.mesh.devices} x {printable(plan.hardware.name)}"
    mesh = "" if plan.cost is None and plan.searched and plan.searched.devices else f" ({plan.mesh})"
    usual = {name: declared.by_costs[options.costs] for name, declared in DECLARED.items() if declared.by_costs}
    overlap = "overlap within windows" if options.overlap == "auto" else f"{options.overlap:.0%} overlap"
    remarks = {
        "co-sharding on": options.co_shard,
        "some layers recomputed" if options.recompute_layers else "blocks recomputed": options.recompute == "block",
        "cheap ops recomputed": options.recompute == "cheap",
        "selective recomputation": options.recompute == "selective",
        "recomputation chosen": options.recompute == "auto",
        f"{options.microbatches} microbatches": options.microbatches not in (1, "auto"),
        f"priced for {options.software}": options.software != OWN,
        "master weights" if options.master_weights else "no master weights": "master_weights"
        in options.beyond_software(),
        "offloading chosen": options.offload == "auto",
        "chunked loss": options.loss == "chunked",
        f"gradients in {options.reduce_dtype}": options.reduce_dtype,
        f"products in {options.precision}": options.precision,
        "tensor-parallel overlap": options.tp_overlap,
        "expert overlap": options.ep_overlap,
        "ring attention": options.ring_attention,
        "deepep": options.dispatcher == "deepep",
        "CUDA graphs": options.cuda_graphs,
        "peak costs": options.costs == "peak",
        f"{options.kernels} kernels": options.kernels != usual["kernels"],
        overlap: options.overlap != usual["overlap"],
        "layers tied": options.tie_layers,
    }
    return ", ".join([printable(plan.graph.name), job, f"on {devices}{mesh}", *filter(remarks.get, remarks)])


def objective_format(objective: str) -> Callable[..., str]:
    return format_seconds if objective == "time" else format_bytes


def format_gap(gap: float) -> str:
    return f"{100 * gap:.3g}%" if gap >= 1e-6 or not gap else "under 0.0001%"


def format_mfu(mfu: float | None) -> str:
    return "" if mfu is None else f"{mfu:.1%}"


def format_tokens(per_second: float | None) -> str:
    if per_second is None:
        return ""
    scale, prefix = next(
        (each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if per_second >= 0.9995 * each[0]), (1, "")
    )
    return f"{per_second / scale:.3g}{prefix}"


def in_short(recipe: str) -> str:
    """Five or more equal chunks in a row become one run, like `1x30`."""
    return printable(re.sub(r"\b(\d+)(?:/\1\b){4,}", lambda run: f"{run[1]}x{run[0].count('/') + 1}", recipe))


def as_stored(plan: Plan) -> str:
    cost = objective_format(plan.options.objective)(plan.cost or 0)
    return f"as stored: {cost} {_OF_THE_COST[plan.options.objective]}, by an earlier revision of the prices."


def verdict(plan: Plan) -> str:
    show, what = objective_format(plan.options.objective), _OF_THE_COST[plan.options.objective]
    if plan.recipe and plan.lower_bound is None:
        needs = f"{format_bytes(plan.peak_memory_bytes or 0)} of {format_bytes(plan.options.memory or 0)}"
        needs = needs if plan.fits_the_host else f"{format_bytes(plan.host_memory_bytes or 0)} {of_the_host(plan)}"
        remedies = remedy_lines(plan)
        ending = "" if plan.fits else "\n".join([f"\nIt does not fit: it needs {needs}.", *remedies])
        return f"estimate: {show(plan.cost or 0)} {what} under the recipe {in_short(plan.recipe)}{ending}"
    if not plan.is_current:
        return f"{as_stored(plan)} Plan again for a bound."
    if plan.lower_bound is None:
        return f"feasible: {show(plan.cost or 0)} {what}, with no bound"
    searched = f"{plan.search_seconds:.1f} s of search{', interrupted' * plan.interrupted}"
    if plan.searched and plan.searched.candidates > 1:
        count = f"{plan.searched.candidates:,}"
        searched += f", with {count} recipes priced in full" if plan.options.target else f" among {count} candidates"
    if plan.status == "optimal":
        return f"optimal: {show(plan.cost or 0)} {what}, proved (gap 0%), after {searched}"
    bound = f"proved bound {show(plan.lower_bound or 0)} (gap {format_gap(plan.gap or 0)})"
    bound = bound if plan.lower_bound else "with no bound yet"
    line = f"feasible: {show(plan.cost or 0)} {what}, {bound}, after {searched}"
    if plan.tied_lower_bound is None:
        return line
    excess, tied = show((plan.cost or 0) - (plan.lower_bound or 0)), show(plan.tied_lower_bound)
    return f"{line}\nThat bound is for untied layers, so tying costs at most {excess}. No tied plan is below {tied}."


def of_the_host(plan: Plan) -> str:
    return f"of {format_bytes(plan.hardware.host_share(plan.mesh.devices))} on the host, per device"


def _totals(plan: Plan) -> list[str]:
    limit = plan.options.memory
    times = {"compute": plan.compute_seconds, "communication": plan.communication_seconds}
    times |= {"of it offloading": plan.offload_seconds} if plan.offload_seconds else {}
    times |= {"bubble": plan.pipeline.bubble_seconds} if plan.pipeline else {}
    times |= {"and hidden behind compute": plan.hidden_seconds} if plan.hidden_seconds else {}
    parts = [f"{name} {format_bytes(size)}" for name, size in (plan.memory or {}).items() if size]
    rows = [
        (
            "time",
            format_seconds(plan.step_seconds or 0),
            ", ".join(f"{k} {format_seconds(t or 0)}" for k, t in times.items()),
        ),
        (
            "MFU",
            format_mfu(plan.mfu),
            f"{format_tokens(plan.tokens_per_second)} tokens/s" if plan.tokens_per_second else "",
        ),
        ("sent", format_bytes(plan.bytes_sent or 0), "per device"),
        (
            "memory",
            format_bytes(plan.peak_memory_bytes or 0),
            f"of {format_bytes(limit)} per device" if limit else "per device, no limit",
        ),
        *(("", "", ", ".join(parts[start : start + 3])) for start in range(0, len(parts), 3)),
        *[("offloaded", format_bytes(plan.host_memory_bytes or 0), of_the_host(plan))] * bool(plan.host_memory_bytes),
    ]
    return table(rows, right=(1,))


def _stages(plan: Plan, full: bool) -> list[str]:
    """Of many, the first, the slowest, the fullest and the last."""
    if plan.pipeline is None:
        return []
    stages = plan.pipeline.stages
    marked = {0, plan.slowest_rank, max(stages, key=lambda each: each.peak_memory_bytes).rank, len(stages) - 1}
    shown = [each for each in stages if full or len(stages) <= _MAX_STAGE_ROWS or each.rank in marked]
    rows: list[Sequence[str]] = [
        (str(each.rank), str(each.layers), format_seconds(each.seconds), format_bytes(each.peak_memory_bytes))
        for each in shown
    ]
    lines = table([("rank", "layers", "busy", "memory"), *rows], right=range(4))
    return lines + [f"... {len(stages) - len(shown)} more ranks: --full lists them"] * (len(shown) < len(stages))


def _layouts(plan: Plan, full: bool) -> list[str]:
    graph = plan.graph
    roles = [role for role in _ROLES if any(f"{name}{role}" in plan.tensors for name in graph.parameters)] or [""]

    def rows_of(names: Sequence[str], shown: Sequence[str], most: int, what: str) -> list[Sequence[str]]:
        """The largest are kept, in the model's order."""
        layouts = {name: tuple(plan.tensors.get(name + role) for role in shown) for name in names}
        groups = fold((name, (graph.types[name], layouts[name])) for name in names)
        largest = sorted(range(len(groups)), key=lambda index: -groups[index][1][0].nbytes * groups[index][2])
        kept = sorted(largest if full or len(groups) <= most + 1 else largest[:most])
        rows: list[Sequence[str]] = [
            (printable(name), str(tensor), *_cells(held)) for name, (tensor, held), _ in map(groups.__getitem__, kept)
        ]
        left_out = len(groups) - len(kept)
        return rows + [(f"... {left_out} more rows of smaller {what}: --full lists them",)] * bool(left_out)

    ends = [name for name in dict.fromkeys(graph.inputs + graph.outputs) if name in plan.tensors]
    weights = rows_of(graph.parameters, roles, _MAX_WEIGHT_ROWS, "weights")
    boundary = rows_of(ends, [""], _MAX_BOUNDARY_ROWS, "inputs and outputs")
    header = ("tensor", "type", "layout", *(_ROLES[role] for role in roles[1:]))
    return table([header, *weights, *boundary])


def _cells(layouts: Sequence[Layout | None]) -> list[str]:
    """A gradient or a state that lies as its weight does is shown as `same`."""
    return [
        str(layouts[0]),
        *("" if each is None else "same" if each == layouts[0] else str(each) for each in layouts[1:]),
    ]


class CollectiveRow(NamedTuple):
    kind: str
    axes: str
    runs: int
    bytes_sent: int
    seconds: float
    passes: str


def collective_rows(plan: Plan) -> list[CollectiveRow]:
    """Of the slowest rank, by kind and axes, the longest first."""
    rank, rows = plan.slowest_rank, []
    groups: dict[tuple[str, tuple[str, ...]], list[PlannedCollective]] = defaultdict(list)
    for collective in (each for each in plan.collectives if each.rank == rank):
        groups[collective.kind, collective.axes].append(collective)
    for (kind, axes), group in groups.items():
        sent, seconds = sum(each.bytes_sent for each in group), sum(each.seconds for each in group)
        passes = ", ".join(f"{count} {phase}" for phase, count in _runs_by_phase(group).items())
        rows.append(CollectiveRow(kind, "*".join(axes), sum(each.repeats for each in group), sent, seconds, passes))
    return sorted(rows, key=lambda each: -each.seconds)


def _collectives(plan: Plan) -> list[str]:
    first = f"on rank {plan.slowest_rank}" if plan.pipeline else "collective"
    rows = [
        (kind, axes, str(runs), format_bytes(sent), format_seconds(seconds), passes)
        for kind, axes, runs, sent, seconds, passes in collective_rows(plan)
    ]
    header = first, "axes", "count", "sent", "time", "passes"
    return table([header, *rows], right=(2, 3, 4)) if rows else ["no collectives"]


def _runs_by_phase(collectives: list[PlannedCollective]) -> Counter[str]:
    runs: Counter[str] = Counter()
    for each in collectives:
        runs[each.phase] += each.repeats
    return runs


def _infeasible(plan: Plan, reason: Reason) -> list[str]:
    limit = f"memory={plan.options.memory}"
    known = {
        limit: f"limit  {format_bytes(plan.options.memory or 0)} per device",
        "tie_layers": "option --tie-layers",
        "constraints": "your own constraints",
        f"target={plan.options.target}": f"option --target {plan.options.target}",
    }
    these = "These cannot all hold" if len(reason.conflict) > 1 else "This cannot hold"
    lines = [f"infeasible: no plan exists. {these}:"]
    lines += [f"  {known.get(member) or 'pin    ' + printable(member)}" for member in reason.conflict]
    if not reason.minimal and len(reason.conflict) > 1:
        lines.append("It is not proved that each of them is needed for that.")
    if (least := reason.least_memory_bytes) is not None:
        proved, bound = least == reason.least_memory_bound, format_bytes(reason.least_memory_bound or 0)
        rank = "" if reason.fullest_rank is None else f", on rank {reason.fullest_rank}"
        opening = "The least limit that works is" if proved else f"No plan needs under {bound}. The leanest found needs"
        opening = "The leanest plan found needs" if plan.options.offload else opening  # The host may be the cause.
        lines.append(f"{opening} {format_bytes(least)} (--memory {least}). Largest at its peak{rank}:")
        lines += table(
            [("", printable(each.name), format_bytes(each.bytes)) for each in reason.largest_tensors], right=(2,)
        )
    if plan.options.offload:
        lines.append(
            f"The host's memory is a limit too: {format_bytes(plan.hardware.host_share(plan.mesh.devices))} per device."
        )
    lines += remedy_lines(plan)
    remedies = ["remove a pin"] * any(member not in known for member in reason.conflict)
    remedies += ["drop --tie-layers"] * ("tie_layers" in reason.conflict)
    remedies += ["drop --target"] * bool(plan.options.target)
    remedies += ["loosen the constraints"] * ("constraints" in reason.conflict)
    if limit in reason.conflict:
        remedies += [
            "raise --memory",
            "use more devices" + " (--devices min finds how many)" * bool(plan.searched and plan.searched.devices),
            "use a smaller batch" + " or --microbatches" * (plan.options.train and plan.options.microbatches != "auto"),
        ]
        remedies += ["add --recompute auto"] * (plan.options.train and plan.options.recompute != "auto")
    return [*lines, f"To get a plan: {', or '.join(remedies)}."]
