"""Planning the layouts on one mesh."""
