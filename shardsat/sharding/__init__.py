"""Meshes, tensors, layouts, and the moves between layouts."""
