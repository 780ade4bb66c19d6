"""Letting a caller follow an import that runs another library's code, which can take many seconds."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Say = Callable[[str], None]
Watcher = Callable[[], contextlib.AbstractContextManager[Say]]
"""It is entered for as long as such code runs, and gives the function that is told of each phase."""


def _unheard(_: str) -> None:
    pass


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_say: ContextVar[Say] = ContextVar("say", default=_unheard)


@contextlib.contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def long_import(first_phase: str) -> Iterator[None]:
    """Loading a framework and tracing make millions of objects that stay. Looking for cycles adds a third."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        if watcher := _watcher.get():
            stack.callback(_say.reset, _say.set(stack.enter_context(watcher())))
        say(first_phase)
        yield


def say(phase: str) -> None:
    _say.get()(phase)
