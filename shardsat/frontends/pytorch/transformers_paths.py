"""Making a transformers model take, while it is captured, the paths that it takes in training."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn import functional
from transformers import masking_utils

_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}

# Only ever traced, so it needs shapes and no kernel.
torch.library.define(
    "shardsat::experts", "(Tensor x, Tensor choice, Tensor share, Tensor up, Tensor down, str activation) -> Tensor"
)
torch.library.register_fake("shardsat::experts", lambda x, *_: torch.empty_like(x))
torch.library.define("shardsat::dispatch", "(Tensor x, Tensor choice, int experts) -> Tensor")
torch.library.register_fake(
    "shardsat::dispatch", lambda x, choice, experts: x.new_empty((len(x), 1, experts, choice.shape[1], x.shape[1]))
)
torch.library.define("shardsat::by_expert", "(Tensor queues, Tensor weight, bool transposed) -> Tensor")
torch.library.register_fake(
    "shardsat::by_expert",
    lambda queues, weight, transposed: queues.new_empty((*queues.shape[:4], weight.shape[1 + transposed])),
)
torch.library.define("shardsat::collect", "(Tensor queues, Tensor choice) -> Tensor")
torch.library.register_fake(
    "shardsat::collect", lambda queues, choice: queues.new_empty((*choice.shape, queues.shape[-1]))
)
torch.library.define("shardsat::window_mask", "(Tensor positions, int window) -> Tensor")
torch.library.register_fake(
    "shardsat::window_mask", lambda positions, _: positions.new_empty((1, 1, *positions.shape * 2), dtype=torch.bool)
)


@contextlib.contextmanager
def training_paths(module: Any) -> Iterator[None]:
    """No cache; attention with a causal flag, a window and its own few key heads; and experts as ops of ours.

    While being exported, transformers would otherwise build a dense mask and repeat the keys, to be safe for any input.
    """
    answers = {"find_packed_sequence_indices": None, "is_torchdynamo_exporting": False}
    with contextlib.ExitStack() as patches:
        for function, answer in answers.items():
            patches.enter_context(mock.patch.object(masking_utils, function, return_value=answer, create=True))
        patches.enter_context(mock.patch.object(masking_utils, "sliding_window_causal_mask_function", _SlidingWindow))
        patches.enter_context(mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, sdpa=_sdpa_mask))
        for part in module.modules():
            if isinstance(part, transformers.PreTrainedModel) and getattr(part.config, "use_cache", False):
                patches.callback(setattr, part.config, "use_cache", part.config.use_cache)
                part.config.use_cache = False
            if hasattr(part, "has_gate") and hasattr(part, "down_proj") and "forward" not in vars(part):
                patches.enter_context(mock.patch.object(part, "forward", _experts_forward(part)))
        yield


class _SlidingWindow:
    """The usual mask function, which can be told from others."""

    usual = staticmethod(masking_utils.sliding_window_causal_mask_function)

    def __init__(self, sliding_window: int) -> None:
        self.window = sliding_window

    def __call__(self, *indices: Any) -> Any:
        return self.usual(self.window)(*indices)


def _sdpa_mask(**asked: Any) -> Any:
    """A mask that is a sliding window and nothing more becomes one op, which attention then takes as its own."""
    function, length = asked.get("mask_function"), asked["q_length"]
    is_plain = asked.get("attention_mask") is None and asked["kv_length"] == length and not asked.get("q_offset")
    if isinstance(function, _SlidingWindow) and is_plain and function.window <= length:
        return torch.ops.shardsat.window_mask(torch.arange(length, device=asked["device"]), function.window)
    return masking_utils.sdpa_mask(**asked)


def _experts_forward(experts: Any) -> Any:
    activation = _activation(experts)

    def forward(hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        if activation is None:
            return _in_queues(experts, hidden_states, top_k_index, top_k_weights)
        up, down = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
        if experts.is_transposed:
            up, down = up.transpose(1, 2), down.transpose(1, 2)
        up = up.unflatten(1, (1 + experts.has_gate, -1))
        return torch.ops.shardsat.experts(hidden_states, top_k_index, top_k_weights, up, down, activation)

    return forward


def _in_queues(experts: Any, x: Any, choice: Any, share: Any) -> Any:
    """Biases, and gates of any kind, are ordinary ops on the experts' queues."""

    def linear(queues: Any, name: str) -> Any:
        product = torch.ops.shardsat.by_expert(queues, getattr(experts, name), experts.is_transposed)
        return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product

    queues = torch.ops.shardsat.dispatch(x, choice, len(experts.down_proj))
    wide = linear(queues, "gate_up_proj" if experts.has_gate else "up_proj")
    active = experts._apply_gate(wide) if experts.has_gate else experts.act_fn(wide)
    served = torch.ops.shardsat.collect(linear(active, "down_proj"), choice)
    if getattr(experts, "has_post_expert_norm", False):
        served = experts._apply_post_expert_norm(served.flatten(0, 1), choice.flatten()).view(served.shape)
    return (served * share[..., None]).sum(1).to(x.dtype)


def _activation(experts: Any) -> str | None:
    """Which of ours the experts compute, found by trying them."""
    if experts.has_bias or getattr(experts, "has_post_expert_norm", False):
        return None
    gate, other = torch.linspace(-30, 30, 122, dtype=torch.float64, device="cpu").reshape(2, 1, -1)
    gate = gate + torch.linspace(0, 30, 61, dtype=torch.float64, device="cpu")
    with contextlib.suppress(Exception):  # A gate with weights of its own cannot be tried.
        found = experts._apply_gate(torch.cat([gate, other], -1)) / other if experts.has_gate else experts.act_fn(gate)
        return next(name for name, function in _ACTIVATIONS.items() if torch.allclose(found, function(gate)))
    return None
