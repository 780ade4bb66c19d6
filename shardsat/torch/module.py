"""A module whose forward and backward passes are the plan's."""

import functools
import inspect
import warnings
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree

from shardsat.base.errors import InputError, Notice, suggest
from shardsat.graph.builder import Returned
from shardsat.graph.graph import Graph
from shardsat.planning.result import Plan
from shardsat.runtime.batches import whole_type
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, script_of
from shardsat.sharding.tensor import ITEM_BYTES, parse_dtype
from shardsat.torch.padding import padded
from shardsat.torch.pipelined import pipelined_step
from shardsat.torch.rank import Rank
from shardsat.torch.stages import Stages
from shardsat.torch.step import PlannedStep, Trainer


class Outputs(dict[str, Any]):
    """Results by name. As with transformers' outputs, `out.loss`, `out["loss"]` and `out[0]` are all one."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the plan's graph returns no {name!r}. {suggest(name, self)}")
        return self[name]

    def __getitem__(self, key: str | int) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else list(self.values())[key]


def parallelize(module: Any, plan: Plan, device_mesh: Any, *, gather_output: bool = True) -> Any:
    """Make `module` follow `plan`, in place, and return it. Call this on every rank.

    Its parameters become DTensors, with the first rank's values, and its forward pass becomes the plan's graph.
    Give it whole inputs, the same on every rank, or DTensors. Scalars come back as tensors, and so does the
    first output unless `gather_output` is false. Other outputs are DTensors.

    With a pipeline, each rank keeps only its stage's parameters. Give it the whole batch. Scalars come back on every
    rank, and other outputs are None.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"parallelize needs a torch module, not {module!r}. Give the one that was planned.")
    if isinstance(module.forward, PlannedForward):
        raise InputError("the module already follows a plan. Build it afresh to give it another.")
    script = script_of(plan, takes_padding=True)
    floats = _checked_floats(module, plan.graph, script)
    stages = Stages(_trainable_in_stages(script), device_mesh, floats) if script.pipeline else None
    rank = stages.rank if stages else Rank(script, device_mesh, floats)
    trainer = Trainer(script, rank, gather_output, stages)
    here = {script.original(name) for name in script.program.graph.parameters if stages is None or stages.has(name)}
    replacements = {}
    for name in plan.graph.parameters:
        old, terminal = module.get_parameter(name), script.sources[name]
        whole = padded(script.program, name, old.detach() if old.is_meta else trainer.from_first_rank(old))
        if name in here:
            block = rank.block_of(whole, terminal)
            replacements[old] = torch.nn.Parameter(rank.as_dtensor(block, terminal), old.requires_grad)
    for part in module.modules():
        for name, old in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            part.register_parameter(name, replacements.get(old))
    if longer := [name for name in plan.graph.parameters if name in script.program.padded]:
        message = (
            f"the plan pads {len(longer)} of the parameters with zeros, such as {longer[0]!r}, so their shapes grow."
        )
        warnings.warn(message, Notice, stacklevel=2)
    module.forward = PlannedForward(
        module, plan.graph, trainer, [name for name in plan.graph.parameters if name in here]
    )
    return module


def _trainable_in_stages(script: Script) -> Script:
    graph = script.program.graph
    if script.seed:
        raise InputError(
            f"a pipeline starts each backward pass itself, so its first output must be the loss, and "
            f"{graph.outputs[0]!r} is no scalar. Plan a module that returns its loss."
        )
    if needing := graph.requires_grad.intersection(graph.inputs):
        raise InputError(f"a pipeline gives its inputs no gradients, and {min(needing)!r} needs one. Plan it detached.")
    return script


def _checked_floats(module: Any, graph: Graph, script: Script) -> str | None:
    """Checks that the module is the planned one. Returns its dtype if that is wider than the plan's."""
    own = dict(module.named_parameters())
    if strangers := [name for name in graph.parameters if name not in own]:
        raise InputError(f"the module has no parameter {strangers[0]!r}. {suggest(strangers[0], own)}")
    differing = set()
    for name, parameter in own.items():
        if name not in graph.parameters:
            raise InputError(f"the plan has no parameter {name!r}. Plan this module, with shardsat.from_torch.")
        planned, dtype = graph.types[name], parse_dtype(parameter.dtype)
        narrower = dtype != planned.dtype and ITEM_BYTES[dtype] <= planned.item_bytes
        if tuple(parameter.shape) != planned.shape or narrower:
            raise InputError(
                f"{name!r} is {dtype}{list(parameter.shape)} in the module and {planned} in the plan. "
                "Plan this module, with shardsat.from_torch."
            )
        if script.updates and parameter.requires_grad and name not in graph.requires_grad:
            raise InputError(f"{name!r} is frozen in the plan but not in the module. Freeze it, or plan again.")
        differing |= {dtype} - {planned.dtype}
    if graph.returns is None:
        message = f"the plan's graph, {graph.name!r}, was not captured from torch. It replaces the module's forward."
        warnings.warn(message, Notice, stacklevel=3)
    if not differing:
        return None
    floats = max(differing, key=ITEM_BYTES.__getitem__)
    message = f"the module is in {floats}, wider than planned, so it will hold and send more than the plan says."
    warnings.warn(message, Notice, stacklevel=3)
    return floats


class PlannedForward:
    def __init__(self, module: Any, graph: Graph, trainer: Trainer, parameters: list[str]) -> None:
        self.trainer = trainer
        self._module = module
        self._graph = graph
        self._parameters = parameters
        self.__signature__ = inspect.signature(module.forward)
        own = [name for name in graph.inputs if name not in self.__signature__.parameters]
        self._buffers = [name for name in own if isinstance(self._attribute(name), torch.Tensor)]
        self._arguments = [name for name in graph.inputs if name not in self._buffers]
        self._has_dropout = any(node.op == "random_mask" or node.attrs.get("dropout") for node in graph.nodes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_dropout and not self._module.training:
            raise InputError("the plan has dropout, and the module is in eval mode. Plan the module in eval mode too.")
        given = self._bound(args, kwargs) | {name: self._state(name) for name in self._buffers}
        given |= {name: self._module.get_parameter(name) for name in self._parameters}
        program, is_pipeline = self.trainer.script.program, self.trainer.stages is not None
        for name, value in given.items():
            planned = whole_type(program, name) if is_pipeline else program.types[name]
            if tuple(value.shape) != planned.shape or value.is_floating_point() != planned.is_float:
                count = 1 if is_pipeline else program.microbatches
                what = "the whole tensor" if count == 1 else f"each of the {count} microbatches in turn,"
                raise InputError(
                    f"{name!r} is {value.dtype}{list(value.shape)}, and the plan is for {planned}. "
                    f"Give {what} at the planned size, or plan again."
                )
        if is_pipeline:
            by_name = pipelined_step(self.trainer, given, lambda name, value: self._write(given, name, value))
        else:
            results = PlannedStep.apply(self.trainer, *(given[name] for name in self.trainer.script.sources))
            by_name = dict(zip(self._graph.outputs, results, strict=True))
            for name, value in self._graph.writes.items():
                self._write(given, name, by_name[value])
        listed: Returned = list(by_name) if len(by_name) > 1 else self._graph.outputs[0]
        return _filled(self._graph.returns or listed, by_name)

    def _write(self, given: dict[str, Array], name: str, value: Array) -> None:
        """A pipeline's next microbatch finds the new value too."""
        value = value.detach()
        given[name] = value.full_tensor() if isinstance(value, DTensor) else value
        self._attribute(name).copy_(given[name])

    def _attribute(self, path: str) -> Any:
        return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), self._module)

    def _state(self, name: str) -> Array:
        """A buffer that is about to change is copied, since the backward pass may need it as it was."""
        return self._attribute(name).clone() if name in self._graph.writes else self._attribute(name)

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Array]:
        """By name where the graph knows the name, and otherwise in order. Plain values were fixed by the capture."""
        named = dict(kwargs)
        names = [name for name, each in self.__signature__.parameters.items() if each.kind is not each.VAR_POSITIONAL]
        loose = []
        for position, value in enumerate(args):
            if position < len(names) and names[position] in self._arguments:
                named[names[position]] = value
            else:
                loose += _pytree.tree_leaves(value)
        found = {}
        for name, value in named.items():
            if isinstance(value, torch.Tensor):
                if name not in self._arguments:
                    raise InputError(f"the plan's graph has no input {name!r}. {suggest(name, self._arguments)}")
                found[name] = value
            else:
                loose += _pytree.tree_leaves(value)
        loose = [value for value in loose if isinstance(value, torch.Tensor)]
        missing = [name for name in self._arguments if name not in found]
        if len(loose) != len(missing):
            raise InputError(
                f"the plan's graph takes {len(self._arguments)} tensors, {self._arguments}, "
                f"and got {len(found) + len(loose)}. Give the inputs that it was planned with."
            )
        return found | dict(zip(missing, loose, strict=True))


def _filled(form: Returned, values: dict[str, Array]) -> Any:
    if isinstance(form, dict):
        return Outputs({key: _filled(part, values) for key, part in form.items()})
    return tuple(_filled(part, values) for part in form) if isinstance(form, list) else form and values[form]
