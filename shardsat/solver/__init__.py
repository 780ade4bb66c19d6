"""Finds the cheapest choice for every node of a network under a memory limit. It knows nothing of ops."""
