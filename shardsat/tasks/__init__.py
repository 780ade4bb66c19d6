"""One module or folder for each command that builds on a plan."""
