"""torchtitan's settings."""
