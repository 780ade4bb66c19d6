"""One HTML page about a plan, which needs no network. Names reach it only as escaped text or as JSON."""

import base64
import hashlib
import html
from importlib import resources

import jinja2

from shardsat.base.units import format_bytes, format_seconds
from shardsat.planning.reopen import as_priced_today, reopen
from shardsat.plans.plan import Plan
from shardsat.report import comparison as comparison_text
from shardsat.report import text
from shardsat.report.page.charts import memory_chart, rivals_chart, search_chart, time_shares
from shardsat.report.page.launching import exports_of
from shardsat.report.page.pipeline import timetable
from shardsat.report.page.tree import model_tree, recomputed_rows
from shardsat.space.price import price
from shardsat.tasks.command import repeating_command, targeted_command
from shardsat.tasks.compare.comparison import Comparison, beside_baselines


def html_report(subject: Plan | Comparison, *, baselines: bool = True) -> str:
    """The page for a comparison or a plan. For a plan the greedy baselines are run, unless `baselines` is false."""
    stored = subject.plan if isinstance(subject, Comparison) else subject
    plan = as_priced_today(stored)
    reopened = reopen(plan)
    comparison = subject if isinstance(subject, Comparison) else beside_baselines(plan) if baselines else None
    priced, files = price(*reopened), resources.files(__name__)
    script, style = (files.joinpath(name).read_text("utf-8") for name in ("page.js", "page.css"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    show = text.objective_format(plan.options.objective)
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds, "cost": show}
    environment.filters |= {"mfu": text.format_mfu, "tokens": text.format_tokens}
    environment.filters["collectives"] = comparison_text.collectives_line
    return environment.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        plan=plan,
        summary=text.summary(plan),
        heading=text.heading(plan),
        verdict=text.verdict(plan).splitlines() + [text.verdict(stored)] * (stored is not plan),
        gap=text.format_gap(plan.gap or 0),
        comparison=comparison,
        headline=comparison_text.headline(comparison) if comparison else [],
        time=time_shares(plan),
        memory=memory_chart(reopened.problem, priced),
        timetable=timetable(priced) if plan.pipeline else None,
        candidates=rivals_chart(plan),
        recomputed=recomputed_rows(plan, reopened.problem),
        command=repeating_command(plan),
        exports=exports_of(plan),
        targeting=targeted_command(plan, "megatron"),
        search=search_chart(plan) if plan.lower_bound is not None else None,
        model=model_tree(plan, reopened.problem),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook_html(subject: Plan | Comparison) -> str:
    """In a frame of its own, so that its style and its script stay out of the notebook's."""
    plan = subject.plan if isinstance(subject, Comparison) else subject
    if plan.cost is None:
        return f"<pre>{html.escape(text.describe(plan))}</pre>"
    page = html.escape(html_report(subject, baselines=False))
    frame = 'sandbox="allow-scripts" title="Plan" style="width:100%;height:640px;border:0"'
    return f'<iframe {frame} srcdoc="{page}"></iframe>'
