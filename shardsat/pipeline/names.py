"""The schedules' names, for what must start without NumPy."""

SCHEDULE_NAMES = ("1f1b", "zero-bubble", "zb-v", "dualpipe-v")
PLAIN = SCHEDULE_NAMES[0]
