"""The solver of linear programs is not taken at its word where that would give a false bound."""

import math

import pytest

from shardsat.base.deadline import Deadline
from shardsat.base.linear import LinearProgram, Optimum


@pytest.mark.parametrize(("highest", "least"), [(1, 2), (0.25, math.inf)])
def test_no_solution_is_believed_only_without_the_presolver(highest, least, monkeypatch):
    solve = LinearProgram._solve
    monkeypatch.setattr(
        LinearProgram, "_solve", lambda *given, presolves: Optimum(math.inf) if presolves else solve(*given, False)
    )
    program = LinearProgram()
    step, part = program.variables(), program.variables(high=highest)
    program.add(program.rows(0.5), [part, step], [1, 1e-33])
    program.add(program.rows(0), [step, part], [1, -4])
    assert program.minimise(step, Deadline()).bound == pytest.approx(least)
