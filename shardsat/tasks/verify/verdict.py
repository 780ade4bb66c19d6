"""All the checks, in order."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardsat.base.errors import whole_number
from shardsat.base.units import format_bytes, format_seconds
from shardsat.cost.software import OWN
from shardsat.planning.reopen import Unsound, priced_afresh, reopen
from shardsat.plans.plan import Plan
from shardsat.runtime.kernels.foreign import lacks_kernel
from shardsat.runtime.script import Script, write_script
from shardsat.tasks.verify.figures import check_limit, check_price
from shardsat.tasks.verify.miniature import Tally, check_moves, check_strategies
from shardsat.tasks.verify.samples import Mismatch
from shardsat.tasks.verify.whole import check_whole_step, is_small_enough


@dataclass(frozen=True)
class Verdict:
    """What `verify` found. It is true if the plan passed."""

    checked: list[str]
    not_checked: list[str]
    failure: str | None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"ok       {each}" for each in self.checked] + [f"not run  {each}" for each in self.not_checked]
        return "\n".join([*lines, "verified" if self.passed else f"FAILED   {self.failure}"])


def verify(plan: Plan, *, seed: int = 0) -> Verdict:
    """Check a plan's legality, price and numbers afresh, up to the first failure. `seed` picks the random data."""
    rng = np.random.default_rng(whole_number(seed, "the seed", least=0))
    done: dict[bool, list[str]] = {True: [], False: []}
    try:
        with np.errstate(all="ignore"):
            for ran, line in _checks(plan, rng):
                done[ran].append(line)
    except (Unsound, Mismatch) as failure:
        return Verdict(done[True], done[False], str(failure))
    return Verdict(done[True], done[False], None)


def _checks(plan: Plan, rng: np.random.Generator) -> Iterator[tuple[bool, str]]:
    reopened = reopen(plan)
    yield True, f"legality: the {len(plan.ops)} ops are the graph's own, and each strategy meets its op's constraints"
    yield True, f"moves: all {len(reopened.problem.schedule.moves)} connect"
    yield True, f"pins: {len(plan.options.pins)} given, and none is broken"
    if plan.options.constrained:
        yield False, "constraints: those given in Python are not in the file"
    fresh = priced_afresh(plan, reopened)
    if plan.is_current:
        check_price(plan, fresh)
        yield True, f"price: the time, the bytes, the memory and all {len(plan.collectives)} collectives are as stated"
    else:
        then, now = (
            f"{format_seconds(each.step_seconds or 0)} a step and {format_bytes(each.peak_memory_bytes or 0)}"
            for each in (plan, fresh)
        )
        yield True, f"price: {then} by revision {plan.cost_revision} of the prices, and {now} by today's"
    check_limit(plan)
    peak, limit = plan.peak_memory_bytes or 0, plan.options.memory
    yield True, f"memory: {format_bytes(peak)}, {'with no limit' if limit is None else 'within ' + format_bytes(limit)}"

    script = write_script(reopened)
    strategies = "distinct strategies give the unsharded results, at the smallest sizes that divide"
    yield from _tallied(check_strategies(script, rng), strategies)
    yield from _tallied(check_moves(script, rng), "distinct moves deliver their blocks, and send the priced bytes")
    if any(lacks_kernel(step.node) for step in script.program.steps):
        yield False, "whole step: some ops have no kernel"
    elif is_small_enough(script):
        yield from _whole_step(fresh, script, rng)
    else:
        yield False, "whole step: too large to simulate at full size"
    if plan.lower_bound is not None and not plan.is_current:
        yield False, "lower bound: it was proved under other prices, and holds no more. Plan again for one"
    elif plan.lower_bound is not None:
        yield False, "lower bound: it agrees with the cost and the gap, but only a new search could prove it again"


def _tallied(tally: Tally, claim: str) -> Iterator[tuple[bool, str]]:
    smaller = f"; {tally.on_fewer_devices} of them on a mesh with shorter axes" * bool(tally.on_fewer_devices)
    yield True, f"numbers: {tally.run} {claim}{smaller}"
    yield from ((False, f"numbers of {line}") for line in tally.left_out)


def _whole_step(plan: Plan, script: Script, rng: np.random.Generator) -> Iterator[tuple[bool, str]]:
    simulated, is_as_priced = check_whole_step(script, rng)
    is_own = (plan.options.software, plan.options.loss, plan.options.offload) == (OWN, "plain", ())
    peaks = (
        [each.peak_memory_bytes for each in plan.pipeline.stages] if plan.pipeline else [plan.peak_memory_bytes or 0]
    )
    for number, (rank, peak) in enumerate(zip(simulated.ranks, peaks, strict=True)):
        if is_own and is_as_priced and rank.peak_bytes > peak:
            where = f" on rank {number}" if plan.pipeline else ""
            raise Mismatch(f"the simulated step holds {rank.peak_bytes} bytes{where}, above the plan's peak of {peak}.")
    what = "every op's blocks, the outputs" + " and the gradients" * plan.options.train
    sent, held = format_bytes(simulated.bytes_sent), format_bytes(simulated.peak_bytes)
    yield True, f"whole step: {what} equal the unsharded ones; {sent} sent, {held} held"
    if not is_own:
        yield (
            False,
            "simulated memory: the simulator holds tensors as our own back end does: a plain loss, no offloading",
        )
    elif not is_as_priced:
        yield False, "simulated memory: the random data loads some expert more than was priced"
