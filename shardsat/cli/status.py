"""What the process's exit status means."""

from enum import IntEnum


class ExitStatus(IntEnum):
    DONE = 0
    BAD_INPUT = 2
    INFEASIBLE = 3
    NO_PLAN_IN_TIME = 4
