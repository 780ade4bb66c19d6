"""Training frameworks' own settings: written from a plan, and read into a recipe."""
