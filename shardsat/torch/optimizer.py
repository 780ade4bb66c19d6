"""An ordinary torch optimizer, with its state where the plan wants it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardsat.base.errors import InputError
from shardsat.runtime.kernels.library import Array
from shardsat.torch.checkpoints import without_padding
from shardsat.torch.cluster import local
from shardsat.torch.collectives import Journey, along
from shardsat.torch.module import PlannedForward, planned_forward
from shardsat.torch.streams import batched

_MASTER = "master"
_WIDE_BYTES = 4
# These work on plain blocks, which is faster. Any other gets DTensors, so that its norms are of whole tensors.
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop")


def shard_optimizer(
    module: Any, make: Callable[..., Any], groups: Iterable[dict[str, Any]] | None = None, **settings: Any
) -> Any:
    """`make(parameters, **settings)`, such as `torch.optim.AdamW`, with its state in the plan's `:optimizer` layouts.

    Weights of fewer than 32 bits get master copies, as part of that state, unless the plan has none.
    `groups` are torch's parameter groups.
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

    @torch.optim.Optimizer.profile_hook_step  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.planned.checkpoints.take_back()
        weights = self.planned.weights
        weights.settle()
        names = {weight: name for weight, name in self.names().items() if weight.grad is not None}
        listed = (each for group in self.param_groups for each in group["params"])
        others = {each: each for each in listed if each not in names and each.grad is not None}
        # The plan has no room for wide copies of all gradients. But other optimizers may count their calls.
        sized = [(name, self._wide_bytes(name) if self.takes_blocks else 0) for name in names.values()]
        with torch.no_grad():
            for bucket in batched(weights.cluster, sized) or [[]]:
                self._update(bucket, others)
                others = {}
        return loss

    step.hooked = True  # Or torch would add its hooks again.

    def _wide_bytes(self, name: str) -> int:
        weights = self.planned.weights
        _, tensor, layout = weights.updates[name].state
        return _WIDE_BYTES * tensor.elements // weights.cluster.mesh.pieces(layout.split_axes)

    def _update(self, bucket: list[str], others: dict[Any, Any]) -> None:
        """`others` are the parameters that the plan has no updates for. They stand in for themselves."""
        weights = self.planned.weights
        shards: dict[str, _Shard] = weights.carry_out({name: self._shard(name) for name in bucket})
        largest = max(map(self._wide_bytes, bucket), default=0) if self.takes_blocks else 0
        count = max(1, -(-largest // weights.cluster.bucket_bytes))
        for number in range(count):
            pieces = {name: self._stand_in(name, *each.piece(number, count)) for name, each in shards.items()}
            states = defaultdict(dict, {each: self.state[each] for each in others} | dict(pieces.values()))
            self._step_on(others | {weights[name]: piece for name, (piece, _) in pieces.items()}, states)
            self.state.update((each, states[each]) for each in others)
            for name, (piece, _) in pieces.items():
                piece.grad = None
                shards[name].keep(local(piece), states[piece], number, count)
            others = {}
        weights.carry_out({name: self._back(name, each) for name, each in shards.items()})

    def _step_on(self, stand_ins: dict[Any, Any], states: dict[Any, dict[str, Any]]) -> None:
        """The optimizer's own step, without its hooks, on these alone."""
        state, listed = self.state, [group["params"] for group in self.param_groups]
        try:
            self.state = states
            for group in self.param_groups:
                group["params"] = [stand_ins[each] for each in group["params"] if each in stand_ins]
            super().step.__wrapped__(self)
        finally:
            self.state = state
            for group, own in zip(self.param_groups, listed, strict=True):
                group["params"] = own

    def _shard(self, name: str) -> Journey:
        weights, state = self.planned.weights, {}
        weight = weights[name]
        has_master = self.planned.plan.options.master_weights
        wide = torch.promote_types(weight.dtype, torch.float32) if has_master else weight.dtype
        for key, value in self.state.get(weight, {}).items():
            is_per_element = _is_per_element(key, value, weight)
            state[key] = (yield from weights.to_state(name, value)).to(wide).contiguous() if is_per_element else value
        values = (yield from weights.to_state(name, weight)).contiguous()
        master = state.pop(_MASTER) if _MASTER in state else values.to(wide)
        return _Shard(values, master, (yield from weights.to_state(name, weight.grad)).contiguous(), state, {})

    def _stand_in(self, name: str, master: Array, gradient: Array, state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """What the optimizer takes for the parameter, and its state."""
        if not self.takes_blocks:
            weights = self.planned.weights
            master, gradient = (
                weights.cluster.as_dtensor(each, weights.updates[name].state) for each in (master, gradient)
            )
            state = self._as_dtensors(name, state, local(master))
        master.grad = gradient
        return master, state

    def _back(self, name: str, shard: "_Shard") -> Journey:
        weights, block = self.planned.weights, shard.master
        weight = weights[name]
        kept = shard.stepped | {_MASTER: block} if block.dtype != weight.dtype else shard.stepped
        if kept:
            self.state[weight] = self._as_dtensors(name, kept, block)
        own = local(weight)
        arrived = yield from along(weights.updates[name].outbound.hops, shard.values.copy_(block))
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


class _Shard(NamedTuple):
    """A parameter in the state's layout. An optimizer's temporaries are as large as what it is given: a piece."""

    values: Array
    master: Array
    gradient: Array
    state: dict[str, Any]
    stepped: dict[str, Any]
    """The state after the step."""

    def piece(self, number: int, count: int) -> tuple[Array, Array, dict[str, Any]]:
        """Of the master copy, the gradient and the state."""
        values, master, gradient = (_cut(each, number, count) for each in self[:3])
        if master.data_ptr() != values.data_ptr():
            # Whatever has changed a weight since the last step, such as loading it, wins over the master copy.
            master.copy_(torch.where(master.to(values.dtype) == values, master, values))
        state = dict(self.state)
        for key, value in state.items() if count > 1 else ():
            # Each piece moves the counters on, so each gets its own.
            state[key] = (
                _cut(value, number, count) if _is_per_element(key, value, self.master) else copy.deepcopy(value)
            )
        return master, gradient.to(master.dtype), state

    def keep(self, piece: Array, state: dict[str, Any], number: int, count: int) -> None:
        """Most optimizers work in place, and these copies then do nothing."""
        _cut(self.master, number, count).copy_(piece)
        for key, value in state.items():
            if count > 1 and _is_per_element(key, value, piece):
                if key not in self.stepped:
                    self.stepped[key] = self.state[key] if key in self.state else value.new_empty(self.master.shape)
                _cut(self.stepped[key], number, count).copy_(value)
            else:
                self.stepped[key] = value


def _cut(block: Array, number: int, count: int) -> Array:
    """A view of one of `count` pieces. It has no gaps, which fused optimizers could not take."""
    start, end = (block.numel() * each // count for each in (number, number + 1))
    return block.view(-1)[start:end] if count > 1 else block.detach()


def _has_shape(value: Any, shape: Any) -> bool:
    return torch.is_tensor(value) and bool(value.shape == shape)


def _is_per_element(key: str, value: Any, like: Array) -> bool:
    """With a 0-d parameter, counters have its shape too. Every rank holds all of its state, so none need tell."""
    return _has_shape(value, like.shape) and (like.ndim > 0 or key == _MASTER)
