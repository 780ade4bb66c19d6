"""Exact reductions, made once before the search."""
