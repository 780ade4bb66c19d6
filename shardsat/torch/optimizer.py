"""An ordinary torch optimizer, with its state where the plan wants it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardsat.base.errors import InputError
from shardsat.torch.module import PlannedForward


def shard_optimizer(
    module: Any, make: Callable[..., Any], groups: Iterable[dict[str, Any]] | None = None, **settings: Any
) -> Any:
    """`make(parameters, **settings)`, such as `torch.optim.AdamW`, on master copies in the plan's `:optimizer` layouts.

    Gradients then go to the copies, which have 32 bits or more, and each `step` writes the new values to the module.
    `groups` are torch's parameter groups, of the module's own parameters. The optimizer must work element by element.
    """
    if not isinstance(getattr(module, "forward", None), PlannedForward):
        raise InputError("the module follows no plan yet. Call parallelize on it first.")
    trainer = module.forward.trainer
    rank, updates = trainer.rank, trainer.updates
    if not trainer.script.updates:
        raise InputError("the plan trains no parameter. Plan with train=True.")
    names = {module.get_parameter(name): name for name in updates if module.get_parameter(name).requires_grad}
    masters: dict[str, Any] = {}

    def master_of(weight: Any) -> Any:
        state = updates[names[weight]].state
        block = rank.block_of(weight.detach().full_tensor(), state)
        wide = block.to(torch.promote_types(block.dtype, torch.float32), copy=True)
        masters[names[weight]] = torch.nn.Parameter(rank.as_dtensor(wide, state))
        return masters[names[weight]]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def write_back(*_: Any) -> None:
        for name, master in masters.items():
            weight = module.get_parameter(name)
            block = rank.transfer(updates[name].outbound, master.to_local().to(weight.dtype))
            weight.copy_(rank.as_dtensor(block, updates[name].arrival))

    def zero_grad(set_to_none: bool = True) -> None:
        optimizer.zero_grad(set_to_none)
        type(module).zero_grad(module, set_to_none)

    listed = [{"params": list(names)}] if groups is None else groups
    copied = [{**group, "params": [master_of(each) for each in group["params"] if each in names]} for group in listed]
    optimizer = make(copied, **settings)
    optimizer.register_step_post_hook(write_back)
    module.zero_grad = zero_grad
    trainer.masters |= masters
    return optimizer
