"""The model's forward pass as a graph of ops, and its file."""
