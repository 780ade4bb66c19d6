"""A plan's stated figures, against a fresh price of its layouts."""

import itertools
import math

from shardsat.plans.plan import Plan
from shardsat.tasks.verify.samples import Mismatch

_PRICED = ("cost", "step_seconds", "compute_seconds", "communication_seconds", "bytes_sent", "peak_memory_bytes")
_OF_THE_HOST = ("host_memory_bytes", "offload_seconds")


def check_price(plan: Plan, fresh: Plan) -> None:
    for key in (
        *_PRICED,
        *_OF_THE_HOST,
        "hidden_seconds",
        "host_seconds",
        "speed_ups",
        "memory",
        "pipeline",
        "recomputed",
    ):
        if getattr(plan, key) != getattr(fresh, key):
            raise Mismatch(f"the plan's {key} is {getattr(plan, key)}, but its layouts give {getattr(fresh, key)}.")
    for index, (listed, needed) in enumerate(itertools.zip_longest(plan.collectives, fresh.collectives)):
        if listed != needed:
            raise Mismatch(f"collective {index} is listed as {listed}, but the layouts call for {needed}.")
    _check_bound(plan)


def _check_bound(plan: Plan) -> None:
    """Only a new search could prove the bound again. What can be checked is that the claims agree."""
    cost, bound = plan.cost or 0, plan.lower_bound
    if (bound, plan.gap, plan.status) == (None, None, "feasible"):
        return
    if bound is None or not 0 <= bound <= cost:
        raise Mismatch(f"the lower bound, {bound}, does not lie between 0 and the cost, {cost}.")
    gap = (cost - bound) / cost if cost else 0.0
    if plan.gap is None or not math.isclose(plan.gap, gap, abs_tol=1e-12):
        raise Mismatch(f"the gap is given as {plan.gap}, but the cost and the bound make it {gap}.")
    if plan.status == "optimal" and bound != cost:
        raise Mismatch(f"the plan is called optimal, but its bound, {bound}, is below its cost, {cost}.")


def check_limit(plan: Plan) -> None:
    peak, limit = plan.peak_memory_bytes or 0, plan.options.memory
    if limit is not None and peak > limit:
        raise Mismatch(f"the peak memory, {peak} bytes, is above the limit of {limit} bytes.")
    if not plan.fits:
        share = plan.hardware.host_share(plan.mesh.devices)
        raise Mismatch(f"the host's memory, {plan.host_memory_bytes} bytes a device, is above its limit of {share}.")
