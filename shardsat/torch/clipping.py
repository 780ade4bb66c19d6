"""In a pipeline a rank has only its stage's parameters, and `clip_grad_norm_` must still see all gradients."""

import math
import weakref
from typing import Any

import torch
from torch import distributed
from torch.nn.utils import clip_grad

from shardsat.runtime.kernels.library import Array
from shardsat.torch.cluster import whole
from shardsat.torch.weights import Weights

_own_norm = clip_grad._get_total_norm
_STAGED: "weakref.WeakKeyDictionary[Weights, set[str]]" = weakref.WeakKeyDictionary()


def clip_across_stages(weights: Weights, counted_elsewhere: set[str]) -> None:
    """Torch has no hook for this, so its function for the total norm is wrapped. Other gradients pass through it."""
    _STAGED.pop(weights, None)  # The last to have run comes last.
    _STAGED[weights] = counted_elsewhere
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = _total_norm


def _total_norm(
    tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Array:
    tensors, order = [tensors] if torch.is_tensor(tensors) else list(tensors), float(norm_type)
    given = set(map(id, tensors))
    for weights, counted_elsewhere in reversed(list(_STAGED.items())):
        names = {id(weights[name].grad): name for name in weights.here}
        # A stage that has no gradients gives none, and the others wait for it all the same.
        if not tensors or not given.isdisjoint(names):
            own = [each for each in tensors if names.get(id(each)) not in counted_elsewhere]
            norm = whole(_own_norm(own, order, False, foreach)).to(weights.cluster.device, torch.float32)
            total = norm.clone() if order == math.inf else norm**order
            operation = distributed.ReduceOp.MAX if order == math.inf else distributed.ReduceOp.SUM
            distributed.all_reduce(total, operation, weights.cluster.across_stages)
            tensors = [total if order == math.inf else total ** (1 / order)]
            break
    return _own_norm(tensors, order, error_if_nonfinite, foreach)
