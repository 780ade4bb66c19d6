"""What the steps of one search share."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.jit import Ints
from shardsat.solver.dual.branching import Tree
from shardsat.solver.dual.master_lp import Combination
from shardsat.solver.dual.multipliers import DualPoint, LagrangianDual
from shardsat.solver.hubs.explorer import Explorer
from shardsat.solver.improve.neighbourhood import Neighbourhoods
from shardsat.solver.improve.recombination import Recombiner
from shardsat.solver.improve.splicing import Splicer
from shardsat.solver.incumbent import Incumbent, Search


class State:
    """Each part is made when a step first asks for it."""

    root: DualPoint
    """The best multipliers for the whole network."""
    combination: Combination
    """The master LP's latest solution, at the root or at the tree's lowest leaf."""

    def __init__(self, incumbent: Incumbent, deadline: Deadline, starts: Iterable[Ints], search: Search) -> None:
        self._search = search
        self.incumbent = incumbent
        self.starts = starts
        self.effort = 1
        """Doubles with each round of the steps that take turns."""
        self._pool = ThreadPoolExecutor(incumbent.settings.threads)
        self._helpers: list[Future[None]] = []
        self._stopped = False
        # Whichever thread meets the gap stops the others.
        self.deadline = deadline.until(lambda: self._stopped or (self.is_exploring and incumbent.done))
        self.is_exploring = False

    def allows(self, step: str) -> bool:
        """Whether no experiment has switched it off."""
        return step not in self.incumbent.settings.without

    @cached_property
    def dual(self) -> LagrangianDual:
        return LagrangianDual(self.incumbent, self.deadline)

    @cached_property
    def recombiner(self) -> Recombiner:
        return Recombiner(self.incumbent, self.deadline)

    @cached_property
    def splicer(self) -> Splicer:
        return Splicer(self.incumbent, self.dual.rows, self._search, self.deadline)

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.incumbent, self.dual, self.root)

    @cached_property
    def neighbourhoods(self) -> Neighbourhoods:
        return Neighbourhoods(self.incumbent, self.dual, self.root, self.deadline)

    @cached_property
    def explorer(self) -> Explorer:
        """From now on, every further thread explores too."""
        explorer, self.is_exploring = Explorer(self.incumbent, self._search, self.deadline), True
        self._helpers = [self._pool.submit(self._help, explorer) for _ in range(self.incumbent.settings.threads - 1)]
        return explorer

    @contextmanager
    def running(self) -> Iterator[None]:
        """Ends the further threads, and raises what any of them raised."""
        with self._pool:
            try:
                yield
            finally:
                self._stopped = True
                for helper in self._helpers:
                    helper.result()

    def _help(self, explorer: Explorer) -> None:
        try:
            explorer.explore(itertools.count())
        except OutOfTime:
            pass
        finally:
            self._stopped = True
