"""What the process's exit status means."""

import signal
from enum import IntEnum


class ExitStatus(IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    INFEASIBLE = 3
    NO_PLAN_IN_TIME = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


SIGNALS: dict[int, ExitStatus] = {signal.SIGINT: ExitStatus.INTERRUPTED, signal.SIGTERM: ExitStatus.TERMINATED}


def status_of(plan_status: str) -> ExitStatus:
    return {"infeasible": ExitStatus.INFEASIBLE, "unknown": ExitStatus.NO_PLAN_IN_TIME}.get(
        plan_status, ExitStatus.DONE
    )
