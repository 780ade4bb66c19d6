"""The settings of Paddle's parallelize."""
