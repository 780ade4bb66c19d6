"""What a module does that tracing would lose. It is carried over where it can be, and otherwise gets a note."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_HOOK_TABLES = {
    "_forward_pre_hooks": "forward", "_forward_hooks": "forward",
    "_backward_pre_hooks": "backward", "_backward_hooks": "backward",
}  # fmt: skip
_LIBRARIES = ("torch", "transformers", "shardsat")
_SCALING_OPS = {"mul", "div", "neg", "clone", "detach", "alias", "_to_copy", "contiguous", "to", "masked_fill", "where"}


@contextlib.contextmanager
def watching(module: Any, notes: list[str]) -> Iterator[None]:
    """Trace the module inside. It is left as it was."""
    _note_hooks(module, notes)
    draws = _random_states()
    with _own_gradients(notes), _attributes_kept(module, notes), _tensor_hooks(notes):
        yield
    if draws != _random_states():
        notes.append(
            "the forward pass draws numbers from Python or NumPy. A plan repeats those of the one traced call."
        )


def _random_states() -> Any:
    return random.getstate(), repr(np.random.get_state()[1].tolist()), np.random.get_state()[2]  # type: ignore[index]


def _note_hooks(module: Any, notes: list[str]) -> None:
    hooked: dict[str, str] = {}
    for name, part in module.named_modules():
        for table, kind in _HOOK_TABLES.items():
            for hook in getattr(part, table).values():
                if (getattr(hook, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
                    hooked.setdefault(kind, name or type(module).__name__)
    if name := hooked.get("forward"):
        notes.append(
            f"forward hooks, such as that of {name!r}, are traced once. What they return is part of the plan, and "
            "nothing else that they do happens again."
        )
    if name := hooked.get("backward"):
        notes.append(f"backward hooks, such as that of {name!r}, do not run inside a plan.")


def _tensor_hooks(notes: list[str]) -> Any:
    def register(*_: Any) -> Any:
        notes.append("the forward pass puts a hook on a tensor's gradient. It does not run inside a plan.")
        return mock.Mock()

    return mock.patch.object(torch.Tensor, "register_hook", register)


@contextlib.contextmanager
def _attributes_kept(module: Any, notes: list[str]) -> Iterator[None]:
    """The comparison is made in a hook, since torch.export has put the attributes back by the time it returns."""
    before: dict[str, Any] = {}

    def snapshot() -> dict[str, Any]:
        return {
            f"{name}.{key}".lstrip("."): [*value, None] if isinstance(value, list) else [value]
            for name, part in module.named_modules()
            for key, value in vars(part).items()
            if torch.is_tensor(value) or isinstance(value, bool | int | float | list | tuple)
        }

    def compare(*_: Any) -> None:
        for path, now in snapshot().items():
            was = before.get(path, [])
            is_same = len(was) == len(now) and all(
                one is other or (isinstance(one, int | float) and type(one) is type(other) and one == other)
                for one, other in zip(was, now, strict=True)
            )
            if not is_same and not _is_a_librarys(module, path):
                notes.append(
                    f"the forward pass leaves a value on {path!r}. A plan does not: return it, or use a buffer."
                )

    saved = [(part, dict(vars(part))) for part in module.modules()]
    handles = [
        module.register_forward_pre_hook(lambda *_: before.update(snapshot())),
        module.register_forward_hook(compare),
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
        for part, attributes in saved:
            changed = {key: value for key, value in attributes.items() if isinstance(value, bool | int | float)}
            vars(part).update({key: value for key, value in changed.items() if not key.startswith("_")})
            _drop_traced_values(vars(part), attributes)


def _drop_traced_values(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """A tensor of the trace has no values, and would break the next code that reads it."""
    for key, value in list(attributes.items()):
        if isinstance(value, list):
            value[:] = [each for each in value if not is_fake(each)]
        elif any(map(is_fake, value if isinstance(value, tuple) else [value])):
            del attributes[key]
            attributes.update({key: before[key]} if key in before else {})


def _is_a_librarys(module: Any, path: str) -> bool:
    """Such as a weight that a norm's hook makes anew in each call, or a flag that hooks were installed."""
    return type(module.get_submodule(path.rpartition(".")[0])).__module__.partition(".")[0] in _LIBRARIES


def _own_gradients(notes: list[str]) -> Any:
    """Torch.export would trace just the forward pass of an autograd.Function."""
    usual = torch.autograd.Function.apply.__func__

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        needing = [torch.is_tensor(each) and each.requires_grad for each in args]
        is_torchs = function.__module__.partition(".")[0] == "torch"
        if is_torchs or not any(needing) or not torch.is_grad_enabled():
            return usual(function, *args, **kwargs)
        result = usual(function, *args, **kwargs)
        with contextlib.suppress(Exception):  # The user's backward pass runs here, and may raise anything.
            return _with_own_slopes(result, args, needing)
        notes.append(f"{function.__name__} has a backward pass of its own, which is lost. Its body is differentiated.")
        return result

    return mock.patch.object(torch.autograd.Function, "apply", classmethod(apply))


def _with_own_slopes(result: Any, args: tuple[Any, ...], needing: list[bool]) -> Any:
    """For a backward pass that only scales each element, as straight-through estimators and reversals do."""
    backward: Callable[[Any], Any] = result.grad_fn.apply
    with torch.no_grad():
        with disable_proxy_modes_tracing(), _OnlyScaling(probe := torch.ones_like(result)):
            backward(probe)
        slopes = _pytree.tree_leaves([backward(torch.ones_like(result))])
    value = result.detach()
    for operand, slope, is_needed in zip(args, slopes, needing, strict=False):
        if is_needed and slope is not None:
            if not operand.shape == slope.shape == result.shape:
                raise ValueError("the gradient changes its shape")
            value = torch.ops.shardsat.with_slope(value, operand, slope.detach())
    return value


class _OnlyScaling(TorchDispatchMode):  # type: ignore[misc]
    """Raises ValueError if anything but a factor is applied to what comes from the gradient."""

    def __init__(self, gradient: Any) -> None:
        super().__init__()
        self._scaled = [gradient]

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        places = [at for at, each in enumerate(_pytree.tree_leaves(args)) if any(each is own for own in self._scaled)]
        name, result = op.overloadpacket.__name__.removesuffix("_"), op(*args, **kwargs or {})
        if places and torch.is_tensor(result) and not name.endswith("_like"):
            is_zeroed = name not in ("masked_fill", "where") or any(
                type(each) in (int, float) and not each for each in args
            )
            if name not in _SCALING_OPS or len(places) > 1 or (name == "div" and places != [0]) or not is_zeroed:
                raise ValueError(f"{name} is no scaling")
            self._scaled.append(result)
        return result


torch.library.define("shardsat::with_slope", "(Tensor value, Tensor operand, Tensor slope) -> Tensor")
torch.library.register_fake("shardsat::with_slope", lambda value, *_: torch.empty_like(value))
torch.library.register_autograd("shardsat::with_slope", lambda _, grad: (grad, grad, None))
