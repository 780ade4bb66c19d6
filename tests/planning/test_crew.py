"""A search that several processes share."""

import os
import signal
import sys
import time

import pytest

import shardsat
from shardsat import InputError
from shardsat.base.deadline import Deadline
from shardsat.planning.job.crew import Crew, Figure
from shardsat.planning.job.search import JobSearch
from tests.support.plans import plan_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
JOB = {"devices": 4, "train": True, "hardware": "h100", "gap": 0.01, "time_limit": None}


@pytest.fixture(scope="module")
def alone():
    graph = shardsat.load_model("mlp", train=True, layers=3, batch=8, seq=512)
    return graph, plan_of(graph, **JOB)


@pytest.fixture(autouse=True)
def sharing_any_search(monkeypatch):
    monkeypatch.setattr("shardsat.planning.job.search._MANY_CANDIDATES", 0)


def run(work, deadline=None):
    crew = Crew(3)
    return crew, crew.run(lambda own: work(crew, own), deadline or Deadline(), lambda: None)


def test_each_item_goes_to_one_process_and_all_see_what_is_posted():
    crew, shares = run(lambda crew, _: crew.post(Figure.COST, 9 - crew.number) or crew.own(range(7)))
    assert shares == [[0, 3, 6], [1, 4], [2, 5]] and crew.least(Figure.COST) == 7


def test_each_process_hears_once_what_the_others_tell():
    def work(crew, _):
        for turn in range(50):
            crew.tell((crew.number, turn, bytes(20_000)))
        crew.post(Figure.BOUND, 1)
        heard = []
        while not crew.least(Figure.BOUND):
            heard += crew.news()
        return sorted(each[:2] for each in (*heard, *crew.news()))

    for number, heard in enumerate(run(work)[1]):
        assert heard == [(other, turn) for other in range(3) if other != number for turn in range(50)]


def test_each_claim_is_won_by_one_process():
    won = run(lambda crew, _: [key for key in range(300) if crew.claims(key)])[1]
    assert sorted(key for own in won for key in own) == list(range(300))


def test_work_that_one_process_has_finished_is_not_done_again():
    def work(crew, _):
        while crew.number and crew.least(Figure.COST):
            pass
        found = crew.once("line", lambda: crew.number + 7), crew.once(crew.number, lambda: crew.number)
        crew.post(Figure.COST, 0)
        return *found, list(crew.news())

    assert run(work)[1] == [(7, number, []) for number in range(3)]


def test_an_error_of_a_helper_reaches_the_caller():
    def work(crew, _):
        if crew.number == 2:
            raise InputError("no such mesh")

    with pytest.raises(InputError, match="no such mesh"):
        run(work)


def test_ctrl_c_ends_the_helpers_too():
    def work(crew, deadline):
        crew.post(Figure.BOUND, 1)
        while deadline.remaining:
            if not crew.number and crew.least(Figure.BOUND):
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.01)
        return deadline.interrupted

    with (deadline := Deadline(60)).ending_on_interrupt():
        assert run(work, deadline)[1] == [True] * 3


def test_a_shared_search_agrees_with_one_process(alone):
    graph, expected = alone
    found = plan_of(graph, threads=3, **JOB)
    assert found.gap <= 0.01 and found.lower_bound <= expected.cost and expected.lower_bound <= found.cost
    assert found.searched.best_recipe.proved and shardsat.verify(found).passed
    assert found.searched.best_recipe.step_seconds == pytest.approx(expected.searched.best_recipe.step_seconds, 0.005)


def test_what_a_killed_helper_left_open_counts_in_the_bound(alone, monkeypatch):
    search, parent = JobSearch._search, os.getpid()
    monkeypatch.setattr(
        JobSearch, "_search", lambda *given: search(*given) if os.getpid() == parent else os.kill(os.getpid(), 9)
    )
    found = plan_of(alone[0], threads=2, **JOB)
    by_compute = plan_of(alone[0], **JOB | {"time_limit": 0}).lower_bound
    assert (found.status, found.lower_bound, found.searched.best_recipe.proved) == ("feasible", by_compute, False)
