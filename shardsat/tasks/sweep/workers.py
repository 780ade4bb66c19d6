"""Where points run: in this process, in local ones, or on a Dask cluster."""

import contextlib
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

from shardsat.base.errors import InputError, Notice
from shardsat.base.extras import in_brief, require
from shardsat.tasks.sweep.points import run_point

Runner = Callable[[list[bytes]], Iterator[bytes]]
"""Runs tasks, and gives each result as soon as it is there."""

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def local_workers(count: int) -> Iterator[Runner]:
    if count == 1:
        yield lambda tasks: map(run_point, tasks)
        return
    # Not forked: the caller may have threads, from torch or from CP-SAT.
    context = multiprocessing.get_context("spawn")
    lifeline, held_open = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, context, _end_with, (lifeline,))
    try:
        yield lambda tasks: (done.result() for done in as_completed([pool.submit(run_point, task) for task in tasks]))
    except BrokenExecutor:
        raise InputError(
            "a worker process died. If memory ran out, use fewer --workers; finished points are kept. "
            "In a script, call sweep under `if __name__ == '__main__':`."
        ) from None
    finally:
        held_open.close()
        pool.shutdown(cancel_futures=True)


def _end_with(lifeline: "multiprocessing.connection.Connection[None, None]") -> None:
    """A worker ends when the sweep does, even one that was killed, and leaves Ctrl-C to it."""

    def wait() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)

    if hasattr(os, "setpgrp"):
        os.setpgrp()
    threading.Thread(target=wait, daemon=True).start()


@contextlib.contextmanager
def dask_workers(address: str) -> Iterator[Runner]:
    require("dask", "sweeping on a cluster", "distributed")
    import distributed

    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address!r} ({in_brief(error)}). Give it like tcp://HOST:8786."
        ) from None

    def run(tasks: list[bytes]) -> Iterator[bytes]:
        if tasks and not client.nthreads():
            message = f"the scheduler has no workers, so the sweep waits for one. Start it with: dask worker {address}"
            warnings.warn(message, Notice, stacklevel=2)
        for future in distributed.as_completed(client.map(run_point, tasks, pure=False), loop=client.loop):
            try:
                yield future.result()
            except InputError:
                raise
            except Exception as error:  # Whatever a worker met, or the scheduler's word that it is gone.
                raise InputError(
                    f"a point failed on the cluster ({in_brief(error)}). Check that the workers have shardsat and "
                    "enough memory; finished points are kept."
                ) from None

    with client:
        yield run
