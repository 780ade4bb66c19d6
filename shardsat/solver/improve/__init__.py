"""Better solutions, from those that the relaxation suggests."""
