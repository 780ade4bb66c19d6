"""An ordinary torch optimizer, with its state where the plan wants it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardsat.base.errors import InputError
from shardsat.runtime.kernels.library import Array
from shardsat.torch.checkpoints import without_padding
from shardsat.torch.cluster import local
from shardsat.torch.collectives import Journey, along
from shardsat.torch.module import PlannedForward, planned_forward

_MASTER = "master"
# These work on plain blocks, which is faster. Any other gets DTensors, so that its norms are of whole tensors.
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop")


def shard_optimizer(
    module: Any, make: Callable[..., Any], groups: Iterable[dict[str, Any]] | None = None, **settings: Any
) -> Any:
    """`make(parameters, **settings)`, such as `torch.optim.AdamW`, with its state in the plan's `:optimizer` layouts.

    Weights of fewer than 32 bits get master copies, as part of that state. `groups` are torch's parameter groups.
    """
    forward = planned_forward(module)
    if not forward.plan.options.train:
        raise InputError("the plan trains no parameter. Plan with train=True.")
    weights = forward.weights
    listed = [{"params": [each for each in module.parameters() if each.requires_grad]}] if groups is None else groups
    optimizer = make(list(listed), **settings)
    kind = type(optimizer)
    optimizer.__class__ = type(kind.__name__, (_OnShards, kind), {})
    optimizer.planned, optimizer.takes_blocks = (
        forward,
        any(kind is getattr(torch.optim, name) for name in _ELEMENTWISE),
    )
    weights.sharded_state.update(optimizer.names().values())
    return optimizer


class _OnShards(torch.optim.Optimizer):  # type: ignore[misc]
    """Its groups hold the module's own parameters. Only during a step do shards stand in for them."""

    planned: PlannedForward
    takes_blocks: bool
    state: dict[Any, dict[str, Any]]

    def names(self) -> dict[Any, str]:
        """Of the parameters that the plan has updates for."""
        weights = self.planned.weights
        own = {each for group in self.param_groups for each in group["params"]}
        return {weights[name]: name for name in weights.updates if weights[name] in own}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.planned.checkpoints.take_back()
        weights, groups, state = self.planned.weights, self.param_groups, self.state
        weights.settle()
        names = {weight: name for weight, name in self.names().items() if weight.grad is not None}
        with torch.no_grad():
            made = weights.carry_out({name: self._stand_in(name, weight) for weight, name in names.items()})
        shards = {weight: made[name][0] for weight, name in names.items()}
        listed = [group["params"] for group in groups]
        try:
            self.state = defaultdict(dict, state | dict(made.values()))
            for group in groups:
                group["params"] = [shards.get(each, each) for each in group["params"]]
            super().step()
            stepped = self.state
        finally:
            self.state = state
            for group, own in zip(groups, listed, strict=True):
                group["params"] = own
        stand_ins = set(shards.values())
        state.update((weight, own) for weight, own in stepped.items() if weight not in stand_ins)
        with torch.no_grad():
            weights.carry_out({names[each]: self._back(names[each], own, stepped[own]) for each, own in shards.items()})
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # Torch's hooks already run around the step within.

    def _stand_in(self, name: str, weight: Any) -> Journey:
        """A parameter's shard, with its gradient, and that shard's state."""
        weights, state = self.planned.weights, {}
        wide = torch.promote_types(weight.dtype, torch.float32)
        for key, value in self.state.get(weight, {}).items():
            is_per_element = _is_per_element(key, value, weight)
            state[key] = (yield from weights.to_state(name, value)).to(wide) if is_per_element else value
        values = yield from weights.to_state(name, weight)
        if (master := state.pop(_MASTER, None)) is not None:
            # Whatever has changed a weight since the last step, such as loading it, wins over the master copy.
            values = torch.where(master.to(values.dtype) == values, master, values)
        shard, gradient = values.to(wide), (yield from weights.to_state(name, weight.grad)).to(wide)
        if not self.takes_blocks:
            terminal = weights.updates[name].state
            shard, gradient = (weights.cluster.as_dtensor(each, terminal) for each in (shard, gradient))
            state = self._as_dtensors(name, state, local(shard))
        shard.grad = gradient
        return shard, state

    def _back(self, name: str, shard: Array, state: dict[str, Any]) -> Journey:
        weights, block = self.planned.weights, local(shard)
        weight = weights[name]
        kept = state | {_MASTER: block} if block.dtype != weight.dtype else state
        if kept:
            self.state[weight] = self._as_dtensors(name, kept, block)
        own = local(weight)
        arrived = yield from along(weights.updates[name].outbound.hops, block.to(weight.dtype))
        if arrived.data_ptr() != own.data_ptr():
            own.copy_(arrived)
        torch.autograd.graph.increment_version(weight)
        return weight

    def _as_dtensors(self, name: str, state: dict[str, Any], block: Array) -> dict[str, Any]:
        weights = self.planned.weights
        terminal, before, found = weights.updates[name].state, self.state.get(weights[name], {}), dict(state)
        for key, value in state.items():
            if _is_per_element(key, value, block) and not isinstance(value, DTensor):
                old: Any = before.get(key)
                is_old = weights.cluster.lies_as(old, terminal.layout) and old._local_tensor.is_set_to(value)
                found[key] = old if is_old else weights.cluster.as_dtensor(value, terminal)
        return found

    def _numbered(self, saved_groups: list[dict[str, Any]]) -> dict[Any, Any]:
        """The parameters, by their keys in a state dict."""
        keys = (key for group in saved_groups for key in group["params"])
        return dict(zip(keys, (each for group in self.param_groups for each in group["params"]), strict=True))

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = super().state_dict()
        weights, names = self.planned.weights, self.names()
        for number, weight in self._numbered(saved["param_groups"]).items():
            if number in saved["state"] and names.get(weight) in weights.program.padded:
                saved["state"][number] = {
                    key: without_padding(weights, names[weight], value)
                    if _is_per_element(key, value, weight)
                    else value
                    for key, value in saved["state"][number].items()
                }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch would round the state to the weights' dtype."""
        super().load_state_dict(state_dict)
        weights, names = self.planned.weights, self.names()
        for number, weight in self._numbered(state_dict["param_groups"]).items():
            for key, value in state_dict["state"].get(number, {}).items() if weight in names else ():
                name = names[weight]
                if _is_per_element(key, value, weight) or (weight.ndim and _has_shape(value, weights.shapes[name])):
                    self.state[weight][key] = weights.stored(name, value, weights.updates[name].state).clone()
                elif torch.is_tensor(value) and key != "step":
                    self.state[weight][key] = value.clone()


def _has_shape(value: Any, shape: Any) -> bool:
    return torch.is_tensor(value) and bool(value.shape == shape)


def _is_per_element(key: str, value: Any, like: Array) -> bool:
    """With a 0-d parameter, counters have its shape too. Every rank holds all of its state, so none need tell."""
    return _has_shape(value, like.shape) and (like.ndim > 0 or key == _MASTER)
