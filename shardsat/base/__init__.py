"""What every room needs: errors, files, units, the deadline, compiled kernels and optional packages."""
