"""The command line's entry. It imports next to nothing, so that it is in time to catch an early Ctrl-C."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from shardsat.base.errors import InputError, Notice
from shardsat.cli.status import SIGNALS, ExitStatus


def main() -> None:
    started = time.monotonic()
    atexit.register(gc.freeze)  # Or the exit would look for cycles among all of a large step's objects.
    with _quiet_on_interrupt(), warnings.catch_warnings():
        _prepare_output()
        warnings.simplefilter("always", Notice)
        warnings.showwarning = _show_notice
        try:
            try:
                from shardsat.cli.app import app

                app(prog_name="shardsat", obj=started)
            finally:
                sys.stdout.flush()
        except InputError as error:
            _fail(str(error))
        except MemoryError:
            _fail("this machine ran out of memory. Plan on a mesh with fewer axes, or with fewer layers.")
        except OSError as error:
            _end_without_output(error)
        except SystemExit as stop:
            if isinstance(stop.__context__, BrokenPipeError):  # Typer makes that 1, which means a failed check.
                _end_without_output(stop.__context__)
            raise


def _prepare_output() -> None:
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold letters that the locale cannot print.
        sys.stdout.reconfigure(errors="backslashreplace")


def _show_notice(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    with contextlib.suppress(OSError):
        print(f"{'note' if issubclass(category, Notice) else 'warning'}: {message}", file=sys.stderr)


def _fail(message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    sys.exit(ExitStatus.BAD_INPUT)


def _end_without_output(error: OSError) -> NoReturn:
    with contextlib.suppress(io.UnsupportedOperation):  # Or Python would try the rest of it again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):
        sys.exit(ExitStatus.PIPE_CLOSED)
    place = error.filename or "the output"
    _fail(f"cannot use {place} ({error.strerror or error}). Choose another place, or free some space.")


@contextlib.contextmanager
def _quiet_on_interrupt() -> Iterator[None]:
    """A library that is interrupted as it loads may raise any error, or swallow the interrupt and print it."""
    received: list[ExitStatus] = []

    def interrupt(number: int, _: object) -> None:
        received.append(SIGNALS[number])
        raise KeyboardInterrupt

    def on_swallowed(error: Any) -> None:
        if error.exc_type is KeyboardInterrupt:
            os._exit(next(iter(received), ExitStatus.INTERRUPTED))
        hook(error)

    previous = {number: signal.signal(number, interrupt) for number in SIGNALS}
    hook, sys.unraisablehook = sys.unraisablehook, on_swallowed
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        is_typers = isinstance(error, SystemExit) and error.code == ExitStatus.INTERRUPTED
        if isinstance(error, KeyboardInterrupt) or (received and (is_typers or isinstance(error, Exception))):
            sys.exit(next(iter(received), ExitStatus.INTERRUPTED))
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        sys.unraisablehook = hook
