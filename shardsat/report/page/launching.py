"""What the page says about running the plan in a framework."""

import contextlib
import warnings
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice
from shardsat.plans.plan import Plan
from shardsat.space.options import TARGET_NAMES
from shardsat.tasks.export import export


class Exported(NamedTuple):
    target: str
    text: str
    notes: list[str]


def exports_of(plan: Plan) -> list[Exported]:
    """For the plan's own target, or else for all that can express its recipe."""
    found = []
    for target in ([plan.options.target] if plan.options.target else TARGET_NAMES) if plan.recipe else ():
        recording = warnings.catch_warnings(record=True, action="always", category=Notice)
        with recording as notes, contextlib.suppress(InputError):
            text = export(plan, target)
            found.append(Exported(target, text, [str(each.message) for each in notes or ()]))
    return found
