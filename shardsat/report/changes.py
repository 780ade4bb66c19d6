"""Explanations and differences, as text."""

from collections.abc import Callable, Sequence

from shardsat.base.units import format_bytes, format_seconds
from shardsat.plans.records import PlannedOp, PlannedStage
from shardsat.report.folding import fold
from shardsat.report.tables import printable, table
from shardsat.report.text import describe, format_gap, format_mfu, format_tokens, objective_format
from shardsat.tasks.diff import Difference
from shardsat.tasks.explain import Explanation

_MAX_ROWS = 16
_MAX_ALTERNATIVES = 5
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_seconds": ("time", format_seconds),
    "mfu": ("MFU", format_mfu),
    "tokens_per_second": ("tokens/s", format_tokens),
    "compute_seconds": ("  compute", format_seconds),
    "communication_seconds": ("  communication", format_seconds),
    "bubble_seconds": ("  bubble", format_seconds),
    "bytes_sent": ("sent", format_bytes),
    "peak_memory_bytes": ("memory", format_bytes),
}


def describe_difference(difference: Difference, full: bool = False) -> str:
    """With `full`, every changed tensor is listed."""
    asked = [
        (key, *(printable("/".join(map(str, each)) if key == "stages" and each else str(each)) for each in pair))
        for key, pair in difference.asked.items()
    ]
    figures: list[Sequence[str]] = [("", "first", "second", "change")]
    for key, (first, second) in difference.figures.items():
        label, show = _FIGURES[key]
        if None not in (first, second):
            figures.append((label, show(first), show(second), _signed(show, second - first)))
    collectives = [
        (key, *(f"{each[0]}, {format_bytes(each[1])}" if each else "none" for each in pair))
        for key, pair in difference.collectives.items()
    ]
    sections = [
        table([("asked", "first", "second"), *asked]) * bool(asked),
        table(figures, right=(1, 2, 3)),
        _ranks(difference, full),
        _recomputed(difference, full),
        _layouts(difference, full),
        table([("collective", "first", "second"), *collectives], right=(1, 2)) * bool(collectives),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _signed(show: Callable[[float], str], amount: float) -> str:
    return f"{'+' if amount > 0 else '-'}{show(abs(amount))}" if amount else "0"


def _ranks(difference: Difference, full: bool) -> list[str]:
    def cell(stage: PlannedStage | None) -> str:
        return (
            f"{stage.layers} layers, {format_seconds(stage.seconds)}, {format_bytes(stage.peak_memory_bytes)}"
            if stage
            else "none"
        )

    rows: list[Sequence[str]] = [(str(rank), *map(cell, pair)) for rank, pair in difference.stages.items()]
    return table([("rank", "first", "second"), *_at_most(rows, full)]) * bool(rows)


def _recomputed(difference: Difference, full: bool) -> list[str]:
    groups = fold(difference.recomputed.items())
    rows: list[Sequence[str]] = [
        (printable(name), *("yes" if each else "no" for each in pair)) for name, pair, _ in groups
    ]
    return table([("recomputed", "first", "second"), *_at_most(rows, full)]) * bool(rows)


def _at_most(rows: list[Sequence[str]], full: bool) -> list[Sequence[str]]:
    left_out = 0 if full else len(rows[_MAX_ROWS:])
    return [*rows[:_MAX_ROWS], (f"... {left_out} more rows: --full lists them",)] if left_out else rows


def _layouts(difference: Difference, full: bool) -> list[str]:
    ops = "" if difference.ops is None else f", and {difference.ops} ops run by another strategy"
    if not difference.tensors:
        return [f"No tensor is held otherwise{ops}."]
    weights = set(difference.parameters)
    changed = sorted(
        difference.tensors.items(), key=lambda item: weights.isdisjoint((item[0], item[0].rpartition(":")[0]))
    )
    rows: list[Sequence[str]] = [
        (printable(name), first or "absent", second or "absent") for name, (first, second), _ in fold(changed)
    ]
    return [
        f"{len(changed)} tensors are held otherwise{ops}:",
        *table([("tensor", "first", "second"), *_at_most(rows, full)]),
    ]


def describe_explanation(explanation: Explanation, full: bool = False) -> str:
    """With `full`, no row is left out."""
    subject = f"{printable(explanation.tensor)} {explanation.type} lies as {explanation.layout}"
    remarks = [f"It is on rank {explanation.rank} of the pipeline."] * (explanation.rank is not None)
    remarks += ["The backward pass makes it again."] * explanation.recomputed
    unsaved = f"{printable(explanation.tensor)} is absent: the backward pass does not read a saved copy."
    sections = [
        [unsaved if explanation.layout.is_absent else f"{subject}, {_because(explanation)}.", *remarks],
        _ops(explanation, full),
        _moves(explanation),
        _instead(explanation, full) if explanation.instead else _alternatives(explanation, full),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _because(explanation: Explanation) -> str:
    plan, others = explanation.plan, explanation.alternatives
    if explanation.pin:
        return f"because the pin '{printable(explanation.pin)}' fixes it"
    if not others:
        return (
            "because no other layout divides it and connects to the ops around it, "
            "and only a pin can leave an input or an output partial"
        )
    allowed = [each for each in others if each.fits]
    if allowed and allowed[0].extra_cost < 0:
        cause = (
            "layers are tied"
            if plan.options.tie_layers
            else f"the search stopped at a gap of {format_gap(plan.gap)}"
            if plan.gap is not None
            else "the plan was not searched for under these prices"
        )
        cause = "your constraints apply" if plan.options.constrained else cause
        return f"although {allowed[0].layout} would cost less: {cause}"
    if any(each.extra_cost < 0 for each in others):
        return "because the layouts that would cost less break the memory limit"
    if allowed and not allowed[0].extra_cost:
        return f"and {allowed[0].layout} would cost the same"
    return "because with these ops around it, every other layout costs more or does not fit"


def _ops(explanation: Explanation, full: bool) -> list[str]:
    def row(verb: str, op: PlannedOp) -> Sequence[str]:
        return (
            verb,
            f"{op.phase} {op.op}",
            printable(op.outputs[0]),
            f"{', '.join(op.operands)} -> {', '.join(op.results)}",
        )

    readers = explanation.read_by[: None if full else _MAX_ROWS]
    rows = [
        *(row("made by", op) for op in filter(None, [explanation.made_by])),
        *(row("read by", op) for op in readers),
    ]
    left_out = len(explanation.read_by) - len(readers)
    return table([("", "op", "makes", "strategy"), *rows, *[(f"... and {left_out} more",)] * bool(left_out)]) * bool(
        rows
    )


def _moves(explanation: Explanation) -> list[str]:
    rows = [
        (
            each.phase,
            f"{each.kind}({'*'.join(each.axes)})",
            f"{each.before} -> {each.after}",
            format_bytes(each.bytes_sent),
            format_seconds(each.seconds),
        )
        for each in explanation.collectives
    ]
    return (
        table([("pass", "collective", "", "sent", "time"), *rows], right=(3, 4))
        if rows
        else ["It needs no collective."]
    )


def _alternatives(explanation: Explanation, full: bool) -> list[str]:
    show = objective_format(explanation.plan.options.objective)
    rows = [
        (
            each.layout,
            _signed(show, each.extra_cost),
            _signed(format_bytes, each.extra_memory_bytes),
            "" if each.fits else "over the limit",
        )
        for each in explanation.alternatives[: None if full else _MAX_ALTERNATIVES]
    ]
    opening = "If only this layout changed (--instead LAYOUT lets the rest adapt):"
    return [opening, *table([("layout", "cost", "memory"), *rows], right=(1, 2))] * bool(rows)


def _instead(explanation: Explanation, full: bool) -> list[str]:
    new, show = explanation.instead, objective_format(explanation.plan.options.objective)
    assert new is not None
    if explanation.extra_cost is None or explanation.difference is None:
        return describe(new).splitlines()[1:]
    extra, least, most = explanation.extra_cost
    share = f" ({extra / explanation.plan.cost:+.3%})" if explanation.plan.cost else ""
    proof = "proved" if least >= most else f"proved to lie between {_signed(show, least)} and {_signed(show, most)}"
    cost = f"{show(new.cost or 0)}: {_signed(show, extra)}{share}"
    opening = f"As {new.tensors[explanation.tensor]}, the best plan costs {cost}, {proof}."
    return [opening, "", describe_difference(explanation.difference, full)]
