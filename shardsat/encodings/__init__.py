"""Rules as CP-SAT constraints, and the two encodings of a whole problem that are built on them."""
