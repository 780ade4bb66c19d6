"""Paddle's greedy merge of shardings, for one op."""
