"""From a graph and options to a plan."""
