"""A module's parameters under a plan, and the way of their gradients.

Gradients always live in `.grad`, so `zero_grad`, clipping and hooks see what they would in plain PyTorch. While
microbatches add up, a gradient lies as the plan holds it, which may be partial. After the last one it is *settled*:
it then lies as the optimizer needs it.
"""

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardsat.runtime.kernels.library import LONG_NAMES, Array
from shardsat.runtime.script import Script, Terminal, Update
from shardsat.torch.cluster import Cluster, local, whole
from shardsat.torch.collectives import Journey, along
from shardsat.torch.padding import padded
from shardsat.torch.streams import in_buckets

_ADDING_UP: "weakref.WeakSet[Weights]" = weakref.WeakSet()


class Weights:
    def __init__(self, module: Any, script: Script, cluster: Cluster, floats: str | None) -> None:
        """Makes the parameters DTensors, with the first rank's values. Those of other stages become None."""
        self.cluster = cluster
        self.program = program = script.program
        self.terminals = {name: each for name, each in script.given.items() if name in program.graph.parameters}
        self.updates: dict[str, Update] = {}
        """Of the parameters that are trained here."""
        self.sharded_state: set[str] = set()
        """Those of them whose optimizer works in the plan's `:optimizer` layouts."""
        self.shapes = {name: each.shape for name, each in module.named_parameters()}
        """Without padding."""
        names = {parameter: name for name, parameter in module.named_parameters()}
        self.paths = {path: names[each] for path, each in module.named_parameters(remove_duplicate=False)}
        """A tied weight has several paths, and goes by its first."""
        self.places = {path: _place(module, path) for path in self.paths}
        self.here = here(script, cluster)
        self._terms = 0
        self._unsettled: dict[str, Update] = {}
        replacements = {}
        for old, name in names.items():
            values = padded(program, name, old.detach() if old.is_meta else cluster.from_first_rank(old))
            if name in self.here:
                block = cluster.block_of(values, self.terminals[name].layout)
                wide = getattr(torch, LONG_NAMES[floats]) if floats and block.is_floating_point() else block.dtype
                replacements[name] = _like(old, cluster.as_dtensor(block.to(wide), self.terminals[name]))
        for path, (owner, key) in self.places.items():
            owner.register_parameter(key, replacements.get(self.paths[path]))
        self.learn(script)

    def __getitem__(self, name: str) -> Any:
        owner, key = self.places[name]
        return owner._parameters[key]

    def learn(self, script: Script) -> None:
        """Another call may train parameters that the plan's own does not reach."""
        for name, holders in script.holders.items():
            if name in self.here and self.is_stored_as_in(script, name):
                self.updates.setdefault(name, script.updates[holders[0]])

    def is_stored_as_in(self, script: Script, name: str) -> bool:
        """A call with no loss may have no reason to pad the vocabulary."""
        return script.program.padded.get(name) == self.program.padded.get(name)

    def closes_window(self) -> bool:
        """Counts a backward pass. True if it is the last microbatch's, or if its gradients do not go to `.grad`."""
        if self.program.microbatches == 1 or not torch.autograd._is_checkpoint_valid():
            return True
        is_fresh = all(self[name].grad is None for name in self.updates)
        self._terms = 1 if is_fresh else self._terms + 1
        if self._terms >= self.program.microbatches:
            return True
        _ADDING_UP.add(self)
        return False

    def receive(self, name: str, update: Update, term: Array, closes: bool) -> Journey:
        """What autograd is to add to `.grad`, from a term that lies as the plan holds it."""
        weight, held = self[name], update.gradient
        if torch.autograd._is_checkpoint_valid():
            weight.grad_dtype = None  # The plan's gradients may be wider than its weights.
            adds_up = weight.grad is None or self.cluster.lies_as(weight.grad, held.layout)
            if adds_up and not closes:
                self._unsettled[name] = update
                return _unless_added(weight, self.cluster.as_dtensor(term, held))
            earlier = self._unsettled.pop(name, None)
            if weight.grad is not None and earlier and adds_up:
                term, weight.grad = local(weight.grad).add_(term), None
            elif weight.grad is not None and earlier:
                weight.grad = yield from self._settled(name, weight.grad, earlier)
        settled = yield from self.from_state(name, (yield from along(update.inbound.hops, term)))
        return _unless_added(weight, settled) if torch.autograd._is_checkpoint_valid() else settled

    def from_state(self, name: str, block: Array) -> Journey:
        """A settled gradient, from its block in the state's layout."""
        update = self.updates[name]
        if name in self.sharded_state:
            self[name].grad_dtype = None
            return self.cluster.as_dtensor(block, update.state)
        block = yield from along(update.outbound.hops, block.to(self[name].dtype))
        return self.cluster.as_dtensor(block, update.arrival)

    def to_state(self, name: str, tensor: Array, *others: Update) -> Journey:
        """The block in the state's layout of a weight, of its gradient or of its state, however that lies."""
        update = self.updates[name]
        ways = [(update.state, ()), (update.arrival, update.from_weight)]
        for (_, _, layout), hops in ways + [(each.gradient, each.inbound.hops) for each in others]:
            if self.cluster.lies_as(tensor, layout):
                return (yield from along(hops, local(tensor)))
        return self.cluster.block_of(tensor, update.state.layout).to(self.cluster.device)

    def _settled(self, name: str, gradient: Array, held_as: Update) -> Journey:
        return (yield from self.from_state(name, (yield from self.to_state(name, gradient, held_as))))

    def settle(self) -> None:
        """For a step that comes before the last microbatch."""
        unsettled = {name: each for name, each in self._unsettled.items() if self[name].grad is not None}
        self._unsettled, self._terms = {}, self.program.microbatches
        journeys = {name: self._settled(name, self[name].grad, each) for name, each in unsettled.items()}
        for name, gradient in self.carry_out(journeys).items():
            self[name].grad = gradient

    def carry_out(self, journeys: dict[str, Journey]) -> dict[str, Array]:
        """Each is a journey of the parameter by that name."""
        sized = [(journey, local(self[name]).nbytes) for name, journey in journeys.items()]
        return dict(zip(journeys, in_buckets(self.cluster, sized), strict=True))

    def stored(self, name: str, tensor: Array, terminal: Terminal) -> Any:
        """A tensor of the parameter's shape, with or without its padding, as a DTensor that lies as `terminal`."""
        if name in self.program.padded and tensor.shape == self.shapes[name]:
            tensor = padded(self.program, name, whole(tensor.detach()))
        block = self.cluster.block_of(tensor, terminal.layout)
        return self.cluster.as_dtensor(block if block.is_meta else block.to(self.cluster.device), terminal)


def here(script: Script, cluster: Cluster) -> set[str]:
    """The parameters that this process's stage reads."""
    return {script.original(name) for name in script.program.graph.parameters if script.rank_of(name) == cluster.stage}


def _unless_added(weight: Any, term: Any) -> Any:
    """Autograd adds terms only once it has them all, which doubles the gradients. It is needed only to call hooks."""
    is_alike = isinstance(weight.grad, DTensor) and weight.grad.placements == term.placements
    if not is_alike or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return term
    local(weight.grad).add_(local(term))
    return None


def _place(module: Any, path: str) -> tuple[Any, str]:
    owner, _, key = path.rpartition(".")
    return module.get_submodule(owner), key


def _like(old: Any, values: Any) -> Any:
    new = torch.nn.Parameter(values, old.requires_grad)
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    return new


def _settle_before_step(optimizer: Any, *_: Any) -> None:
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]} if _ADDING_UP else set()
    for weights in list(_ADDING_UP):
        if any(id(weights[name]) in stepped for name in weights.updates):
            weights.settle()
            _ADDING_UP.discard(weights)


register_optimizer_step_pre_hook(_settle_before_step)
