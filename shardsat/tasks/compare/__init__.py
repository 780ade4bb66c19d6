"""`compare`: the best plan beside the baselines."""
