"""Transformers' state-space and linear-attention layers, as ops of ours. They would otherwise loop over the sequence.

Its models share these functions by name, each with a copy in its own source file.
"""

import inspect
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

# Only ever traced, so they need shapes and no kernels.
torch.library.define(
    "shardsat::selective_scan", "(Tensor x, Tensor step, Tensor rate, Tensor write, Tensor read) -> Tensor"
)
torch.library.register_fake("shardsat::selective_scan", lambda x, *_: x.new_empty(x.shape))
torch.library.define(
    "shardsat::linear_attention",
    "(Tensor query, Tensor key, Tensor value, Tensor decay, Tensor strength, bool delta, int chunk) -> Tensor",
)
torch.library.register_fake("shardsat::linear_attention", lambda _, __, value, *___: value.new_empty(value.shape))

_L2_EPSILON = 1e-6
# Where their packages are installed, these call kernels that need a GPU.
_WITH_FALLBACKS = ("causal_conv1d_fn", "mamba_inner_fn", "mamba2_split_conv1d_scan_combined")


def scan_functions(source: ModuleType) -> dict[str, Any]:
    """What to put in place of the functions of a model's source file."""
    ours = {
        "mamba_selective_scan": _selective_scan,
        "mamba2_chunk_scan": _state_space_duality,
        "torch_chunk_gated_delta_rule": _delta_rule,
        "chunk_kimi_delta_attention": _delta_rule,
    }
    found = {name: function for name, function in ours.items() if hasattr(source, name)}
    return found | {name: inspect.unwrap(getattr(source, name)) for name in _WITH_FALLBACKS if hasattr(source, name)}


def scan_forwards(part: Any, batch: int) -> Iterator[tuple[Any, Any]]:
    """The modules, of `part` and its children, whose forward passes we replace; each with ours."""
    if all(hasattr(part, name) for name in ("slope_rate", "diagonal_decay", "qkv_proj", "output_gate")):
        yield part, _lightning_forward(part)
    elif all(hasattr(part, name) for name in ("A_log", "num_v_heads", "norm")):
        yield part.norm, _by_heads(part.norm.forward, batch, part.num_v_heads)


def _selective_scan(
    x: Any,
    step: Any,
    rate: Any,
    write: Any,
    read: Any,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    **asked: Any,
) -> Any:
    """Transformers has the channels before the time."""
    x, step, write, read = (each.transpose(1, 2) for each in (x, step, write, read))
    step = step if delta_bias is None else step + delta_bias.to(step.dtype)
    step = functional.softplus(step) if asked.get("delta_softplus") else step
    output = torch.ops.shardsat.selective_scan(x, step, rate, write, read)
    output = output if D is None else output + x * D
    output = (output if z is None else output * functional.silu(z.transpose(1, 2))).transpose(1, 2)
    return (output, None) if asked.get("return_last_state") else output


def _state_space_duality(
    x: Any, step: Any, rate: Any, write: Any, read: Any, chunk_size: int, D: Any = None, **asked: Any
) -> Any:
    _check_stateless(asked.get("initial_states"), asked.get("return_final_states"))
    step = step if asked.get("dt_bias") is None else step + asked["dt_bias"].to(step.dtype)
    step = functional.softplus(step) if asked.get("dt_softplus") else step
    least, most = asked.get("dt_limit", (0, math.inf))
    if least > 0 or most < math.inf or not asked.get("dt_softplus"):
        step = step.clamp(least, most if most < math.inf else None)
    output = torch.ops.shardsat.linear_attention(read, write, x, step * rate, step, False, chunk_size)
    return output if D is None else output + x * D[:, None].to(x.dtype)


def _delta_rule(query: Any, key: Any, value: Any, g: Any, beta: Any, chunk_size: int = 64, **asked: Any) -> Any:
    _check_stateless(asked.get("initial_state"), asked.get("output_final_state"))
    width = query.shape[-1]
    scale = width**-0.5
    if asked.get("use_qk_l2norm_in_kernel"):
        query, key = (functional.rms_norm(each, (width,), eps=_L2_EPSILON / width) for each in (query, key))
        key, scale = key * scale, 1 / width
    return torch.ops.shardsat.linear_attention(query * scale, key, value, g, beta, True, chunk_size), None


def _check_stateless(first_state: Any, wants_last_state: Any) -> None:
    if first_state is not None or wants_last_state:
        raise ValueError("a scan cannot carry its state in or out; call the model with no cache")


def _lightning_forward(part: Any) -> Any:
    """Each head's state decays at a fixed rate."""

    def forward(hidden_states: Any, attention_mask: Any = None, **_: Any) -> Any:
        mixed = part.act_fn(part.qkv_proj(hidden_states))
        mixed = mixed if attention_mask is None else mixed * attention_mask[..., None].to(mixed.dtype)
        query, key, value = mixed.unflatten(2, (-1, 3 * part.head_dim)).split(part.head_dim, dim=3)
        heads = value.shape[:3]
        decay, strength = (-part.slope_rate.flatten()).expand(heads), value.new_ones(()).expand(heads)
        output = torch.ops.shardsat.linear_attention(query, key, value, decay, strength, False, part.block_size)
        return part.out_proj(part.output_gate(hidden_states).sigmoid() * part.norm(output.flatten(2))), None

    return forward


def _by_heads(norm: Any, batch: int, heads: int) -> Any:
    """The gated norm is given one row for each token and head. Merged so, batch and heads could not both be split."""

    def forward(x: Any, gate: Any) -> Any:
        if x.ndim != 2 or len(x) % (batch * heads):
            return norm(x, gate)
        return norm(*(each.reshape(batch, -1, heads, x.shape[1]) for each in (x, gate))).reshape(x.shape)

    return forward
