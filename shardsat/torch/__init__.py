"""Follow a plan on PyTorch: real processes, real collectives, and DTensor parameters."""

from shardsat.base.extras import require

require("torch", "running a plan on PyTorch", "torch", "array_api_compat")

from shardsat.torch.module import parallelize  # noqa: E402
from shardsat.torch.optimizer import shard_optimizer  # noqa: E402

__all__ = ["parallelize", "shard_optimizer"]
