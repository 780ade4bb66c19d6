"""For networks on which plain message passing stalls: a soft minimum, prices that move with it, and dives."""
