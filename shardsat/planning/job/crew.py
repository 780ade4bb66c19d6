"""Processes that share one search. Each takes some of the pipelines and recipes, and all see the best costs so far."""

import enum
import math
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats

# Each repeats some of the work, and holds its own tables.
_MOST_PROCESSES = 4
_BETWEEN_LOOKS = 0.05

Item = TypeVar("Item")


class Figure(enum.IntEnum):
    COST = 0
    RECIPE_COST = 1
    MESH_COST = 2
    """Of a plan on a mesh that is about as good as was expected."""
    EXPECTED_BOUND = 3
    """Of the mesh that a process is likely to plan first, until it has."""
    BOUND = 4


class Crew:
    def __init__(self, threads: int = 1, tasks: int = 0) -> None:
        """Only Linux can fork a process safely, and a worker of a pool may have no children."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        self.size, self.number = min(threads, _MOST_PROCESSES) if can_fork else 1, 0
        self._figures = self._shared(len(Figure) * self.size).reshape(len(Figure), self.size)
        self._figures[: Figure.BOUND] = math.inf
        self._owners = self._shared(tasks)
        """Each is a process's number plus one."""

    def _shared(self, cells: int) -> Floats:
        return np.frombuffer(memoryview(multiprocessing.RawArray("d", cells))) if self.size > 1 else np.zeros(cells)

    def is_taken(self, task: int) -> bool:
        """By another process."""
        return self._owners[task] not in (0, self.number + 1)

    def claims(self, task: int) -> bool:
        """Whether it falls to this process, as the first to ask. If two ask at once, both may get it."""
        if is_free := not self.is_taken(task):
            self._owners[task] = self.number + 1
        return is_free

    def own(self, items: Iterable[Item]) -> list[Item]:
        """Every other process gets a share, so that the rest can start on tasks. All must list them in one order."""
        return [] if self.number % 2 else list(items)[self.number // 2 :: (self.size + 1) // 2]

    def post(self, figure: Figure, value: float) -> None:
        self._figures[figure, self.number] = value

    def least(self, figure: Figure) -> float:
        return float(min(self._figures[figure].tolist()))

    def run(
        self, work: Callable[[Deadline], Item], deadline: Deadline, meanwhile: Callable[[], None]
    ) -> list[Item | None]:
        """What the work gives in each process, this one first. None for one that was killed, as for lack of memory."""
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")  # The helpers use none of the libraries that have threads.
            if self.size > 1:  # BLAS's idle threads would spin on the other processes' cores.
                stack.enter_context(threadpool_limits(1))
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
