"""`file.py:function`: a model that the user's own code makes."""

import contextlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardsat.base.errors import InputError, suggest
from shardsat.base.extras import in_brief
from shardsat.graph.graph import Graph

_FORMS = "Return (module, example_inputs) for torch or Paddle, (function, *args) for JAX, or a shardsat.Graph."


def model_from_file(
    path: Path, name: str, asked: Mapping[str, Any], rules: Mapping[str, str]
) -> tuple[Graph, list[str]]:
    """The graph, and which of `asked` the function took as arguments."""
    if not path.is_file():
        raise InputError(f"there is no file {path}. Check the path.")
    with _beside(path):
        with _users_code(path):
            names = runpy.run_path(str(path), run_name=f"model_{path.stem}")
        if not callable(function := names.get(name)):
            functions = [key for key, value in names.items() if inspect.isfunction(value)]
            raise InputError(f"{path} has no function {name!r}. {suggest(name, functions)}")
        with _users_code(path):
            taken = [key for key in inspect.signature(function).parameters if asked.get(key) is not None]
            made = _without_weights(lambda: function(**{key: asked[key] for key in taken}))
        return _imported(made, rules), taken


def _without_weights(make: Callable[[], Any]) -> Any:
    # Code that reads its weights gets a second try, with them.
    with contextlib.suppress(Exception), contextlib.ExitStack() as modes:
        if "torch" in sys.modules:
            from shardsat.frontends.pytorch.capture import weightless

            modes.enter_context(weightless())
        if "paddle" in sys.modules:
            modes.enter_context(sys.modules["paddle"].LazyGuard())
        return make()
    return make()


def _imported(made: Any, rules: Mapping[str, str]) -> Graph:
    if isinstance(made, Graph):
        return made
    if not isinstance(made, tuple | list) or len(made) < 2 or not callable(made[0]):
        raise InputError(f"the function returned a {type(made).__name__}. {_FORMS}")
    model, *rest = made
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from shardsat.frontends.pytorch.capture import import_module

        return import_module(model, rest[0] if len(rest) == 1 else rest, rules)
    if "paddle" in sys.modules and isinstance(model, sys.modules["paddle"].nn.Layer):
        from shardsat.frontends.paddle_model.capture import import_layer

        return import_layer(model, rest[0] if len(rest) == 1 else rest, rules)
    if "jax" not in sys.modules:
        raise InputError(f"the function returned {model!r}, which is not torch's, Paddle's or JAX's. {_FORMS}")
    from shardsat.frontends.jaxpr.walk import import_function

    packed = len(rest) == 1 and isinstance(rest[0], tuple | list)
    return import_function(model, tuple(rest[0] if packed else rest), None, rules)


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[None]:
    """The file can import its neighbours, and what it prints stays out of our output."""
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(folder)


@contextlib.contextmanager
def _users_code(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        remedy = "Install what it imports." if isinstance(error, ImportError) else "Correct the file."
        raise InputError(
            f"the file failed{f' at line {lines[-1]}' if lines else ''} ({in_brief(error)}). {remedy}"
        ) from None
