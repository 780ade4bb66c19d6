"""The model as a graph of ops, its file, and the training step derived from it."""
