"""The result of a search, and its file."""
