"""Follow a plan on JAX: one jitted function on a real mesh, with the plan's collectives written out."""

from shardsat.base.extras import require

require("jax", "running a plan on JAX", "jax")

from shardsat.jax.step import Step, parallelize  # noqa: E402

__all__ = ["Step", "parallelize"]
