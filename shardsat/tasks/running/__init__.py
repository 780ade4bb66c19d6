"""The job that a user runs today, read from a framework's own settings."""
