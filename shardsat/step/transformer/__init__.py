"""A decoder's architecture, as frameworks ask for it, read off its graph."""
