"""Running a step on NumPy arrays."""
