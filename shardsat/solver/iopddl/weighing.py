"""Making a contest's costs fit for the search, which forbids at 10^18 and needs all other costs to sum below it.

The contest adds 10^18 like any other cost. So huge costs are first forbidden, and paid only if that proves too little.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardsat.solver.network import FORBIDDEN, Network, NetworkBuilder

Unsigned = NDArray[np.uint64]

# A little under, because the network checks its sums in floating point.
_MOST_TOTAL = FORBIDDEN - 10**9
_HUGE_UNITS = [10**exponent for exponent in range(18, 9, -1)]


class Weighed(NamedTuple):
    network: Network
    true_bound: Callable[[int], int]
    """From a bound on this network's costs to one on the contest's."""


class Weigher:
    def __init__(self, problem: Network) -> None:
        self._problem = problem
        self._uses: list[int] = np.bincount(problem.costs.table, minlength=len(problem.tables)).tolist()
        self._tables: list[Unsigned] = [table.view(np.uint64) for table in problem.tables]
        self._offset = 0
        for number, (table, uses) in enumerate(zip(problem.tables, self._uses, strict=True)):
            if uses and not 0 <= (least := int(table.min())) < FORBIDDEN:
                shift = least if least < 0 else least - least % FORBIDDEN
                self._tables[number] = self._tables[number] - np.uint64(shift % 2**64)
                self._offset += shift * uses
        self.huge = FORBIDDEN
        """Costs from here up are forbidden at first."""
        while self._total(table.max(initial=0, where=table < self.huge) for table in self._tables) >= _MOST_TOTAL:
            self.huge //= 10

    @property
    def least_huge_total(self) -> int:
        """No solution that pays a huge cost is below this."""
        return self._offset + self.huge

    def forbidding(self) -> Weighed:
        network = self._network(
            lambda table: np.where(table < self.huge, table, FORBIDDEN) if table.max() >= self.huge else table
        )
        return Weighed(network, lambda bound: self._offset + min(bound, self.huge))

    def paying(self) -> Weighed:
        """Exact if each cost is a multiple of a huge unit plus a little: the unit shrinks to just outweigh the rest.

        Failing that, costs are divided and rounded down, which keeps bounds valid but loses their last digits.
        """
        unit = shrunk = 1
        for trial in _HUGE_UNITS:
            rest = self._total((table % trial).max() for table in self._tables)
            if (rest + 1) / trial < shrunk / unit:
                unit, shrunk = trial, rest + 1

        def squeezed(table: Unsigned) -> Unsigned:
            return table // unit * shrunk + table % unit

        divisor = self._total(squeezed(table).max() for table in self._tables) // _MOST_TOTAL + 1

        def true_bound(bound: int) -> int:
            units, rest = divmod(bound * divisor, shrunk)
            return self._offset + units * unit + rest

        return Weighed(self._network(lambda table: squeezed(table) // divisor), true_bound)

    def _total(self, entries: Iterable[int]) -> int:
        """Over all cost terms, given an entry for each table."""
        return sum(uses * int(entry) for entry, uses in zip(entries, self._uses, strict=True))

    def _network(self, weighed: Callable[[Unsigned], Unsigned]) -> Network:
        builder, problem = NetworkBuilder(), self._problem
        tables = zip(self._tables, self._uses, strict=True)
        numbers = [builder.add_table((weighed(table) if uses else table).view(np.int64)) for table, uses in tables]
        renumbered = np.array(numbers, dtype=np.int64)
        costs, usages = (terms._replace(table=renumbered[terms.table]) for terms in (problem.costs, problem.usages))
        return builder.tidied(replace(problem, costs=costs, usages=usages))
