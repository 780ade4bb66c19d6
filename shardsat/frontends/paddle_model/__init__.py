"""Paddle models, as live layers or as the JSON of their programs."""
