"""For networks on which plain message passing stalls: a soft minimum, multipliers that move with it, and dives."""
