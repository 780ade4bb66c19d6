"""Layouts as engineers say them, and which of them each framework can run."""
