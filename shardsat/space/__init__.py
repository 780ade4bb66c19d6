"""The plan space: what a plan chooses, what pins fix, and what a choice of everything costs."""
