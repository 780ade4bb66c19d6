"""Transformers' mixtures of experts, as ops of ours. They would otherwise loop over the experts, or run them all."""

import contextlib
import math
from typing import Any

import torch
from torch.nn import functional

from shardsat.rules.ops.routing import even_slots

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
torch.library.define("shardsat::dispatch", "(Tensor x, Tensor choice, int[] queues) -> Tensor")
torch.library.register_fake("shardsat::dispatch", lambda x, _, queues: x.new_empty((*queues, x.shape[-1])))
torch.library.define("shardsat::by_expert", "(Tensor queues, Tensor weight, bool transposed) -> Tensor")
torch.library.register_fake(
    "shardsat::by_expert",
    lambda queues, weight, transposed: queues.new_empty((*queues.shape[:4], weight.shape[1 + transposed])),
)
torch.library.define("shardsat::collect", "(Tensor queues, Tensor choice) -> Tensor")
torch.library.register_fake(
    "shardsat::collect", lambda queues, choice: queues.new_empty((*choice.shape, queues.shape[-1]))
)


def routed_forward(part: Any, batch: int) -> Any:
    """A forward pass for a module that holds experts, and None for any other."""
    if hasattr(part, "has_gate") and hasattr(part, "down_proj"):
        return _experts_forward(part, batch)
    experts = getattr(part, "experts", None)
    runs_them_all = hasattr(experts, "gate_up_proj") and not hasattr(experts, "has_gate")
    if runs_them_all and isinstance(getattr(part, "router", None), torch.nn.Linear) and hasattr(part, "shared_expert"):
        return _scaled_inputs_forward(part, batch)
    return None


def _dispatch(x: Any, choice: Any, experts: Any, batch: int) -> Any:
    """Each sequence is a group, so that the batch can still be cut into microbatches."""
    groups, count = math.gcd(len(x), batch), len(experts.down_proj)
    slots = even_slots(len(x) // groups, choice.shape[1], count)
    return torch.ops.shardsat.dispatch(x, choice, (groups, 1, count, slots))


def _scaled_inputs_forward(part: Any, batch: int) -> Any:
    """The router's score scales an expert's input. It is zero for the others, and they have no biases."""

    def forward(hidden_states: Any) -> Any:
        x, experts, ops = hidden_states.flatten(0, -2), part.experts, torch.ops.shardsat
        scores, logits = part.router(x)
        choice = logits.topk(part.top_k, dim=1).indices
        queues = _dispatch(x, choice, experts, batch)
        shares = scores.gather(1, choice).view(*hidden_states.shape[:-1], -1, 1)
        queues = queues * _dispatch(shares.flatten(0, -3), choice, experts, batch)
        gate, up = ops.by_expert(queues, experts.gate_up_proj, True).chunk(2, dim=-1)
        served = ops.collect(ops.by_expert(up * experts.act_fn(gate), experts.down_proj, True), choice)
        return part.shared_expert(x) + served.sum(1), logits

    return forward


def _experts_forward(experts: Any, batch: int) -> Any:
    activation = _activation(experts)

    def forward(hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        if activation is None:
            return _in_queues(experts, hidden_states, top_k_index, top_k_weights, batch)
        up, down = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
        if experts.is_transposed:
            up, down = up.transpose(1, 2), down.transpose(1, 2)
        up = up.unflatten(1, (1 + experts.has_gate, -1))
        return torch.ops.shardsat.experts(hidden_states, top_k_index, top_k_weights, up, down, activation)

    return forward


def _in_queues(experts: Any, x: Any, choice: Any, share: Any, batch: int) -> Any:
    """Biases, and gates of any kind, are ordinary ops on the experts' queues."""

    def linear(queues: Any, name: str) -> Any:
        product = torch.ops.shardsat.by_expert(queues, getattr(experts, name), experts.is_transposed)
        return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product

    queues = _dispatch(x, choice, experts, batch)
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
