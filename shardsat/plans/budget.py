"""What a whole run takes, from the time of one step."""

import msgspec

_SECONDS_A_DAY, _SECONDS_AN_HOUR = 86_400, 3600


class Budget(msgspec.Struct, frozen=True):
    """Of the steps alone, with no time for checkpoints, evaluation or failures."""

    steps: int
    days: float
    device_hours: float
    dollars: float | None

    @staticmethod
    def of(steps: int, step_seconds: float, devices: int, price: float | None) -> "Budget":
        hours = steps * step_seconds * devices / _SECONDS_AN_HOUR
        return Budget(steps, steps * step_seconds / _SECONDS_A_DAY, hours, None if price is None else hours * price)
