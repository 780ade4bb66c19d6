"""A module whose forward and backward passes are the plan's."""

import functools
import inspect
import warnings
from typing import Any, NoReturn

import torch

from shardsat.base.errors import InputError, Notice, suggest
from shardsat.graph.builder import Returned
from shardsat.graph.graph import Graph
from shardsat.plans.plan import Plan
from shardsat.runtime.batches import whole_type
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, check_software, sound, write_script
from shardsat.sharding.tensor import ITEM_BYTES, parse_dtype
from shardsat.step.adapters import adapter_named, lora_of
from shardsat.torch.calls import Call, joined, own_rows
from shardsat.torch.checkpoints import Checkpoints
from shardsat.torch.clipping import clip_across_stages
from shardsat.torch.cluster import Cluster, whole
from shardsat.torch.pipelined import pipelined_step
from shardsat.torch.step import Step
from shardsat.torch.variants import Variant, Variants, check_stages
from shardsat.torch.weights import Weights

_PLANNED = "_planned_forward"
_SHARDED_ALREADY = "is_distributed_loading_by_transformers"


class Outputs(dict[str, Any]):
    """Results by name. As with transformers' outputs, `out.loss`, `out["loss"]` and `out[0]` are all one."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the plan's graph returns no {name!r}. {suggest(name, self)}")
        return self[name]

    def __getitem__(self, key: str | int) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else list(self.values())[key]


def parallelize(
    module: Any, plan: Plan, device_mesh: Any, *, gather_output: bool = True, own_share: bool = False
) -> Any:
    """Make `module` follow `plan`, in place, and return it. Call this on every rank.

    Its parameters become DTensors, and they and its buffers take the first rank's values. Give it whole inputs, the
    same on every rank, or DTensors. Scalars come back as tensors, and so does the first output unless `gather_output`
    is false. Other outputs are DTensors.

    With `own_share`, each rank gives another part of the batch, as under DDP, and gets its own rows of the outputs.

    With a pipeline, each rank keeps only its stage's parameters. Give it the whole batch. Scalars come back on every
    rank, and other outputs are None.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"parallelize needs a torch module, not {module!r}. Give the one that was planned.")
    if hasattr(module, "get_base_model") and module.get_base_model() is not module and _lacks_its_names(module, plan):
        # PEFT's wrapper only passes calls on, and the plan is for the model inside it.
        parallelize(module.get_base_model(), plan, device_mesh, gather_output=gather_output, own_share=own_share)
        return module
    if _PLANNED in vars(module):
        raise InputError("the module already follows a plan. Build it afresh to give it another.")
    module.forward = vars(module)[_PLANNED] = PlannedForward(module, plan, device_mesh, gather_output, own_share)
    # Transformers' Trainer then leaves the module's placement and its gradients to us.
    vars(module).update(dict.fromkeys([_SHARDED_ALREADY, f"_{_SHARDED_ALREADY}"], True))
    if hasattr(module, "generate"):
        module.generate = _refuse_to_generate
    return module


def _lacks_its_names(module: Any, plan: Plan) -> bool:
    return isinstance(plan, Plan) and set(plan.graph.parameters).isdisjoint(dict(module.named_parameters()))


def planned_forward(module: Any) -> "PlannedForward":
    if not isinstance(forward := getattr(module, _PLANNED, None), PlannedForward):
        raise InputError("the module follows no plan yet. Call parallelize on it first.")
    return forward


def _refuse_to_generate(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "a planned module cannot generate: a plan has fixed shapes and no cache, so every token would be traced anew. "
        "Call save_pretrained on every rank, and generate with an ordinary model that is loaded from there."
    )


def _checked_floats(module: Any, graph: Graph, script: Script) -> str | None:
    """Checks that the module is the planned one. Returns its dtype if that is wider than the plan's."""
    has_forward = getattr(module.forward, "__func__", None) is not torch.nn.Module.forward
    if graph.returns is None and has_forward:
        raise InputError(
            f"the plan's graph, {graph.name!r}, was not captured from torch, so it may compute something else than "
            f"{type(module).__name__}'s forward. Plan this module, with shardsat.from_torch or from its config.json."
        )
    own = dict(module.named_parameters())
    if strangers := [name for name in graph.parameters if name not in own]:
        lacks_adapters = lora_of(graph) and not any(map(adapter_named, own))
        remedy = "Wrap it with PEFT's get_peft_model first." if lacks_adapters else suggest(strangers[0], own)
        raise InputError(f"the module has no parameter {strangers[0]!r}. {remedy}")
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
    if not differing:
        return None
    floats = max(differing, key=ITEM_BYTES.__getitem__)
    message = f"the module is in {floats}, wider than planned, so it will hold and send more than the plan says."
    warnings.warn(message, Notice, stacklevel=3)
    return floats


class PlannedForward:
    def __init__(self, module: Any, plan: Plan, device_mesh: Any, gather_output: bool, own_share: bool) -> None:
        reopened = sound(plan)
        check_software(plan)
        script = write_script(reopened, plan.options.kernels == "fused")
        floats = _checked_floats(module, plan.graph, script)
        cluster = Cluster(script, device_mesh, plan.peak_memory_bytes)
        if script.pipeline:
            check_stages(script)
        self.plan = plan
        self._module = module
        self._own_share = own_share
        self.__signature__ = inspect.signature(module.forward)
        self.weights = Weights(module, script, cluster, floats)
        self.checkpoints = Checkpoints(module, self.weights)
        for buffer in module.buffers():
            if not buffer.is_meta:
                buffer.data = cluster.from_first_rank(buffer)
        self._step = Step(script, self.weights, floats, gather_output)
        self._variants = Variants(module, plan, reopened, self._step, self.weights)
        self._counted_elsewhere = {
            name for name, own in script.holders.items() if (stages := self._step.stages) and not stages.has(own[0])
        }
        if longer := [name for name in plan.graph.parameters if name in script.program.padded]:
            message = f"the plan pads {len(longer)} of the parameters with zeros, such as {longer[0]!r}, so they grow."
            warnings.warn(message, Notice, stacklevel=3)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(torch.compiler.is_compiling(), args, kwargs)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _run(self, is_compiling: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling:
            message = "torch.compile leaves a planned module as it is: the plan says which kernels are fused."
            warnings.warn(message, Notice, stacklevel=2)
        self.checkpoints.take_back()
        cluster, given = self.weights.cluster, Call.of(self.__signature__, args, kwargs)
        own = given.shares() if self._own_share else []
        number, call = self._variants.number_for(given, own), joined(cluster, given, own)
        variant = self._replacing(call) if self.plan.graph.returns is None else self._variants.get(number, given, call)
        step, graph, names = variant
        tensors = dict(zip(names, call.tensors.values(), strict=True)) | step.parameters()
        tensors |= {
            name: self._state(graph, name) for name in graph.inputs if name in step.script.given and name not in tensors
        }
        if empty := [name for name, each in tensors.items() if each.is_meta]:
            raise InputError(f"{empty[0]!r} is on the meta device, and has no values. Call to_empty, and load them.")
        if step.stages:
            clip_across_stages(self.weights, self._counted_elsewhere)
            by_name = pipelined_step(step, tensors, functools.partial(self._write, tensors))
        else:
            by_name = step(tensors)
            for name, value in graph.writes.items():
                self._write(tensors, name, by_name[value])
        if own:
            batch = next(each.shape[:1] for path, each in call.tensors.items() if path in own and each.ndim)
            shared = [name for name, each in by_name.items() if each is not None and each.shape[:1] == batch]
            by_name |= {name: own_rows(cluster, by_name[name]) for name in shared}
        listed: Returned = list(by_name) if len(by_name) > 1 else graph.outputs[0]
        return _filled(graph.returns or listed, by_name)

    def _write(self, tensors: dict[str, Array], name: str, value: Array) -> None:
        """A pipeline's next microbatch finds the new value too."""
        tensors[name] = whole(value.detach())
        self._attribute(name).copy_(tensors[name])

    def _attribute(self, path: str) -> Any:
        return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), self._module)

    def _state(self, graph: Graph, name: str) -> Array:
        """A buffer that is about to change is copied, since the backward pass may need it as it was."""
        if not torch.is_tensor(value := self._attribute(name)):
            raise InputError(f"the forward pass makes a large constant, {name!r}. Keep it in a buffer of the module.")
        value = torch.view_as_real(value) if value.is_complex() else value
        return value.clone() if name in graph.writes else value

    def _replacing(self, call: Call) -> Variant:
        """The graph of a module that has no forward takes tensors by name, or else in order, at its own sizes."""
        graph, program = self.plan.graph, self._step.script.program
        wanted = [name for name in graph.inputs if not torch.is_tensor(self._attribute(name))]
        unnamed = iter(name for name in wanted if name not in call.tensors)
        if len(call.tensors) != len(wanted):
            raise InputError(f"the plan's graph takes the tensors {wanted}, and got {list(call.tensors)}. Give those.")
        names = [path if path in wanted else next(unnamed) for path in call.tensors]
        for name, value in zip(names, call.tensors.values(), strict=True):
            planned = whole_type(program, name) if self._step.stages else program.types[name]
            if tuple(value.shape) != planned.shape or value.is_floating_point() != planned.is_float:
                raise InputError(
                    f"{name!r} is {value.dtype}{list(value.shape)}, and the plan's graph takes {planned}. "
                    "Plan the module itself, with shardsat.from_torch, to call it at other sizes."
                )
        if not self._module.training and self._step.is_random:
            raise InputError("the plan's graph has dropout, and the module is in eval mode. Plan it with from_torch.")
        return Variant(self._step, graph, names)


def _filled(form: Returned, values: dict[str, Array]) -> Any:
    if isinstance(form, dict):
        return Outputs({key: _filled(part, values) for key, part in form.items()})
    return tuple(_filled(part, values) for part in form) if isinstance(form, list) else form and values[form]
