import os

from hypothesis import HealthCheck, settings

# The same examples on every run. EXAMPLES=20 draws twenty times as many, from a fresh seed.
SCALE = int(os.environ.get("EXAMPLES", "1"))
settings.register_profile(
    "project",
    max_examples=40 * SCALE,
    derandomize=SCALE == 1,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("project")
