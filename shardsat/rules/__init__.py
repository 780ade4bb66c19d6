"""Factor notation: the form in which every op states how it may be sharded."""
