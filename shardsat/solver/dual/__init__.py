"""Lower bounds, by Lagrangian relaxation and message passing."""
