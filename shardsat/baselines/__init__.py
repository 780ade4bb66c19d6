"""The baseline: Paddle's greedy merge of shardings, for one op and over a whole step."""
