"""The plans that the best one is measured against: standard recipes, completed by a greedy merge."""
