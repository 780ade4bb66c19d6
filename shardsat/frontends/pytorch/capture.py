"""Capturing a module's forward pass with `torch.export`, without touching its weights."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree

from shardsat.base.errors import InputError, Notice
from shardsat.base.extras import in_brief
from shardsat.frontends.pytorch.program import Captured, import_program
from shardsat.frontends.pytorch.repeats import Repeats
from shardsat.frontends.pytorch.untraced import watching
from shardsat.frontends.quiet import quiet
from shardsat.frontends.watch import say
from shardsat.graph.graph import Graph


def import_module(
    module: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    rules: Mapping[str, str],
    first_output_only: bool = False,
    keywords: Mapping[str, Any] = {},
) -> Graph:
    """Tied weights are one parameter, under the name that `named_parameters` gives. Buffers become inputs."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"a torch module is needed, not {module!r}. Wrap a function in a torch.nn.Module.")
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, Sequence | Mapping):
        raise InputError(f"the example inputs are {inputs!r}. Give a tuple of tensors, or a dict of them by name.")
    arguments = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), dict(keywords))
    first_names = {parameter: name for name, parameter in module.named_parameters()}
    exported, notes = _exported(module, arguments)
    for note in dict.fromkeys(notes):
        warnings.warn(note, Notice, stacklevel=3)
    captured = Captured(
        type(module).__name__,
        exported.graph_module,
        exported.graph_signature,
        exported.call_spec.out_spec,
        {name: first_names[each] for name, each in module.named_parameters(remove_duplicate=False)},
        {name for name, each in module.named_parameters() if each.requires_grad},
        exported.constants,
    )
    say("turning the trace into ops")
    return import_program(captured, rules, first_output_only)


def _exported(module: Any, arguments: Any) -> tuple[Any, list[str]]:
    """The program and its notes. The short cuts reach into torch, so a failure gets a second try without them."""
    with contextlib.suppress(InputError), _never_run(module):
        return _export(module, arguments, Repeats().inside(module))
    return _export(module, arguments, contextlib.nullcontext())


def _export(module: Any, arguments: Any, repeating: contextlib.AbstractContextManager[None]) -> tuple[Any, list[str]]:
    notes: list[str] = []
    try:
        with (
            _on_fake_cpu(module, arguments) as (args, kwargs),
            _suited(module, arguments, notes),
            watching(module, notes),
            _counting_layers(module),
            repeating,
            torch.enable_grad(),
            quiet(),
        ):
            return torch.export.export(module, args, kwargs, strict=False), notes
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise InputError(
            f"torch.export cannot capture the model ({in_brief(error)}). "
            "Check the inputs' sizes, and that no shape or branch depends on a tensor's values."
        ) from None


@contextlib.contextmanager
def _counting_layers(module: Any) -> Iterator[None]:
    """The longest list of modules is taken for them."""
    say("tracing")
    layers: Any = max((each for each in module.modules() if isinstance(each, torch.nn.ModuleList)), key=len, default=())
    numbers = {id(layer): number for number, layer in enumerate(layers, 1)}

    def announce(layer: Any, _: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            say(f"tracing layer {numbers[id(layer)]} of {len(layers)}")

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if layer is not None and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(announce))
        yield


@contextlib.contextmanager
def _never_run(module: Any) -> Iterator[None]:
    """After the trace, torch would compile the graph six times, add checks, and verify it. We only read it."""

    def skip_the_rest(*_: Any) -> None:
        patches.enter_context(torch._dynamo.config.patch(do_not_emit_runtime_asserts=True))
        for owner, step in (
            (torch.fx.GraphModule, "recompile"),
            (torch.export.ExportedProgram, "validate"),
            (torch.export._trace, "_replace_unbacked_bindings"),
        ):
            patches.enter_context(mock.patch.object(owner, step, lambda _: None))

    with contextlib.ExitStack() as patches, module.register_forward_hook(skip_the_rest):
        yield


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """Parameters made inside are on the meta device. Constants keep their values."""
    swapped = torch.utils.weak.WeakIdKeyDictionary()

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if parameter is None or parameter.is_meta or type(parameter) is not torch.nn.Parameter:
            return None
        return swapped.setdefault(parameter, torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad))

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def _on_fake_cpu(module: Any, arguments: Any) -> Iterator[Any]:
    """On the meta device, the constants that a forward pass makes would have no values, and others would not mix."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes: dict[int, Any] = {}

    def fake(tensor: Any) -> Any:
        layout = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
        made = FakeTensor(mode, layout, torch.device("cpu"))
        return torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made

    originals = [
        (table, name, tensor)
        for part in module.modules()
        for table in (part._parameters, part._buffers, vars(part))
        for name, tensor in table.items()
        if isinstance(tensor, torch.Tensor) and (table is not vars(part) or tensor.device.type != "cpu")
    ]
    try:
        for table, name, tensor in originals:
            table[name] = fakes[id(tensor)] = fakes[id(tensor)] if id(tensor) in fakes else fake(tensor)
        # Each input is made afresh, so that one tensor given twice is still two inputs.
        yield _pytree.tree_map_only(torch.Tensor, fake, arguments)
    finally:
        for table, name, tensor in originals:
            table[name] = tensor


def _suited(module: Any, arguments: Any, notes: list[str]) -> contextlib.AbstractContextManager[None]:
    if "transformers" not in sys.modules:
        return contextlib.nullcontext()
    from shardsat.frontends.pytorch.transformers_paths import training_paths

    return training_paths(module, arguments, notes)
