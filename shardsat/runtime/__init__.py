"""Running a step: the kernels, a plan as instructions, and the simulator. The back ends build on these."""
