"""Processes that share one search. Each takes some of the meshes and recipes, and all see the best costs so far."""

import enum
import math
import multiprocessing
import os
import pickle
import signal
import struct
import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from shardsat.base.deadline import Deadline

PLANNER = 1
"""The number of the process that plans a mesh early, while the others raise bounds."""
# Each repeats some of the work, and holds its own tables.
_MOST_PROCESSES = 4
_BETWEEN_LOOKS = 0.05
_HEADER = struct.Struct("qq")

Item = TypeVar("Item")


class Figure(enum.IntEnum):
    COST = 0
    RECIPE_COST = 1
    MESH_COST = 2
    """Of a plan on a mesh that is about as good as was expected."""
    EXPECTED_BOUND = 3
    """Of the mesh that a process is likely to plan first, until it has."""
    PLANNED_BOUND = 4
    """The least of the meshes that have plans."""
    BOUND = 5


class Crew:
    def __init__(self, threads: int = 1) -> None:
        """Only Linux can fork a process safely, and a worker of a pool may have no children."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        self.size, self.number = min(threads, _MOST_PROCESSES) if can_fork else 1, 0
        cells = self.size * len(Figure)
        memory = memoryview(multiprocessing.RawArray("d", cells) if self.size > 1 else np.zeros(cells).data)
        self._figures = np.frombuffer(memory).reshape(len(Figure), self.size)
        self._figures[: Figure.BOUND] = math.inf
        self._journal: int | None = None
        """The descriptor of a file in memory, to which all append. A pipe would block while its reader is busy."""
        self._read = 0
        self._news: deque[Any] = deque()
        self._done: dict[Hashable, Any] = {}

    def own(self, items: Iterable[Item]) -> list[Item]:
        """All processes must list them in the same order."""
        return list(items)[self.number :: self.size]

    def claims(self, key: Hashable) -> bool:
        """Whether this process is the first to."""
        return self.once(("claim", key), lambda: self.number) == self.number

    def post(self, figure: Figure, value: float) -> None:
        self._figures[figure, self.number] = value

    def least(self, figure: Figure) -> float:
        return float(min(self._figures[figure].tolist()))

    def tell(self, item: object) -> None:
        self._write(None, item)

    def news(self) -> Iterator[Any]:
        """What the other processes have told since it last asked."""
        self._catch_up()
        while self._news:
            yield self._news.popleft()

    def once(self, key: Hashable, work: Callable[[], Item]) -> Item:
        """What the work gave in the first process to finish it. It is left undone if one has already."""
        self._catch_up()
        if key not in self._done:
            self._write(key, own := work())
            self._catch_up()
            self._done.setdefault(key, own)
        done: Item = self._done[key]
        return done

    def _write(self, key: Hashable, item: object) -> None:
        if self._journal is not None:
            pickled = pickle.dumps((key, item))
            os.write(self._journal, _HEADER.pack(self.number if key is None else -1, len(pickled)) + pickled)

    def _catch_up(self) -> None:
        size = 0 if self._journal is None else os.fstat(self._journal).st_size
        while self._journal is not None and (start := self._read + _HEADER.size) <= size:
            teller, length = _HEADER.unpack(os.pread(self._journal, _HEADER.size, self._read))
            if start + length > size:
                return
            self._read = start + length
            if teller == self.number:  # Only news names its teller.
                continue
            key, item = pickle.loads(os.pread(self._journal, length, start))
            if key is None:
                self._news.append(item)
            else:
                self._done.setdefault(key, item)

    def run(
        self, work: Callable[[Deadline], Item], deadline: Deadline, meanwhile: Callable[[], None]
    ) -> list[Item | None]:
        """What the work gives in each process, this one first. None for one that was killed, as for lack of memory."""
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")  # The helpers use none of the libraries that have threads.
            if self.size > 1:  # BLAS's idle threads would spin on the other processes' cores.
                stack.enter_context(threadpool_limits(1))
                stack.enter_context(self._with_journal())
            helpers = []
            for number in range(1, self.size):
                answers, sender = multiprocessing.Pipe(duplex=False)
                helper = multiprocessing.get_context("fork").Process(
                    target=self._help, args=(number, work, deadline, sender, os.getpid())
                )
                helper.start()
                sender.close()
                for end in (answers.close, helper.join, helper.kill):
                    stack.callback(end)
                helpers.append((helper, answers))
            found: list[Item | None] = [work(deadline)]
            for _, answers in helpers:
                while not answers.poll(_BETWEEN_LOOKS):
                    for helper, _ in helpers if deadline.interrupted else ():
                        helper.terminate()
                    meanwhile()
                found.append(_answer(answers))
            return found

    @contextmanager
    def _with_journal(self) -> Iterator[None]:
        import fcntl  # Windows has none.

        self._journal = journal = os.memfd_create("shardsat")
        try:
            fcntl.fcntl(journal, fcntl.F_SETFL, os.O_APPEND)
            yield
        finally:
            self._journal = None
            os.close(journal)

    def _help(
        self, number: int, work: Callable[[Deadline], object], deadline: Deadline, sender: Connection, parent: int
    ) -> None:
        self.number, deadline = number, deadline.until(lambda: os.getppid() != parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: setattr(deadline, "interrupted", True))
        warnings.simplefilter("ignore")
        try:
            answer = work(deadline)
        except Exception as error:
            answer = error
        if os.getppid() == parent:
            sender.send(answer)


def _answer(answers: Connection) -> Item | None:
    try:
        answer: Item | Exception = answers.recv()
    except (EOFError, OSError):
        return None
    if isinstance(answer, Exception):
        raise answer
    return answer
