"""One HTML page about a plan, which needs no network. Names reach it only as escaped text or as JSON."""

import base64
import contextlib
import hashlib
import html
from importlib import resources

import jinja2

from shardsat.base.errors import InputError
from shardsat.base.garbage import collecting_rarely
from shardsat.base.units import format_bytes, format_seconds
from shardsat.planning.building import structure_of
from shardsat.planning.reopen import as_priced_today, reopen
from shardsat.plans.plan import Plan
from shardsat.report import advice as advice_text
from shardsat.report import capacity, text
from shardsat.report import comparison as comparison_text
from shardsat.report.page.candidates import candidate_rows
from shardsat.report.page.charts import memory_chart, search_chart
from shardsat.report.page.facts import expert_rows, job_facts
from shardsat.report.page.launching import exports_of
from shardsat.report.page.pipeline import timetable
from shardsat.report.page.spending import largest_at_peak, recomputed_rows, time_shares
from shardsat.report.page.tree import model_tree
from shardsat.space.price import price
from shardsat.tasks.advise.advice import Advice, advise
from shardsat.tasks.command import repeating_command, targeted_command
from shardsat.tasks.compare.comparison import Comparison, beside_baselines

# Each uses those before it.
_SCRIPTS = ("elements.js", "picture.js", "tree.js", "search.js", "candidates.js", "copying.js")


@collecting_rarely()
def html_report(subject: Plan | Comparison, *, baselines: bool = True, advice: bool = True) -> str:
    """The page for a comparison or a plan.

    For a plan the greedy baselines are run, and for an estimate `advise` is too, unless their keywords are false.
    """
    stored = subject.plan if isinstance(subject, Comparison) else subject
    plan = as_priced_today(stored)
    problem, layouts = reopened = reopen(plan)
    comparison = subject if isinstance(subject, Comparison) else beside_baselines(plan) if baselines else None
    priced, structure = price(problem, layouts), structure_of(plan.graph, plan.mesh.devices, plan.options)
    fullest = priced.ranks.index(priced.fullest)
    script = "\n".join(['"use strict";', *map(_read, _SCRIPTS)])
    return _template(plan).render(
        plan=plan,
        stored=stored,
        comparison=comparison,
        advice=_advice_for(plan) if advice and stored.lower_bound is None else None,
        facts=job_facts(plan, structure, problem.schedule.program),
        experts=expert_rows(plan, structure),
        time=time_shares(plan),
        fullest=fullest,
        memory=memory_chart(problem, priced, fullest),
        largest=largest_at_peak(priced.fullest),
        timetable=timetable(priced) if plan.pipeline else None,
        candidates=candidate_rows(plan),
        recomputed=recomputed_rows(reopened),
        command=repeating_command(plan),
        exports=exports_of(plan),
        targeting=targeted_command(plan, "megatron"),
        search=search_chart(plan),
        model=model_tree(plan, structure, reopened),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook_html(subject: Plan | Comparison) -> str:
    """In a frame of its own, so that its style and its script stay out of the notebook's."""
    plan = subject.plan if isinstance(subject, Comparison) else subject
    if plan.cost is None:
        return f"<pre>{html.escape(text.describe(plan))}</pre>"
    page = html.escape(html_report(subject, baselines=False, advice=False))
    frame = 'sandbox="allow-scripts" title="Plan" style="width:100%;height:640px;border:0"'
    return f'<iframe {frame} srcdoc="{page}"></iframe>'


def _advice_for(plan: Plan) -> Advice | None:
    with contextlib.suppress(InputError):
        return advise(plan)
    return None


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _template(plan: Plan) -> jinja2.Template:
    """It words its figures with the commands' own functions."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    cost = text.objective_format(plan.options.objective)
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds, "cost": cost}
    environment.globals |= {"text": text, "capacity": capacity, "compared": comparison_text, "advised": advice_text}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html")
