"""The schedules of pipelines. They know numbers only, and no graphs."""
