"""Searching and sorting the clients in the stats."""

import pytest

from tensorbroker.monitor.query import SORTS
from tests.monitor.run import Run


@pytest.fixture
def run():
    """Three clients that are connected and three that left, of which the later have done more."""
    run = Run()
    for leaves in False, True:
        for count, name in enumerate(["actor-10", "Learner", "actor-9"], 1):
            run.create(client := run.join(name, pid=100 + count), "replay", capacity=100)
            run.insert(client, count)
            run.wait(0.1)
            if leaves:
                run.sessions.dismiss(client, run.now)
    return run


def names(run, **query):
    stats = run.stats(**query)
    return [[client["name"] for client in stats[key]] for key in ("clients", "departed")]


def test_the_order_holds_across_pages_and_counts_as_people_do(run):
    assert names(run, sort="name") == [["actor-9", "actor-10", "Learner"]] * 2
    assert names(run, sort="-items_in", offset=1, limit=1) == [["Learner"]] * 2
    assert names(run, sort="-seconds_ago")[1] == ["actor-10", "Learner", "actor-9"]


def test_every_sort_suits_both_lists(run):
    for sort in SORTS:
        assert [sorted(each) for each in names(run, sort=sort)] == [["Learner", "actor-10", "actor-9"]] * 2


def test_a_search_looks_at_names_pids_and_reasons_and_the_paging_counts_its_finds(run):
    assert names(run, search=" LEARN ") == names(run, search="102") == [["Learner"]] * 2
    assert run.stats(search="closed", limit=1)["paging"] == {"offset": 0, "limit": 1, "clients": 0, "departed": 3}


def test_a_search_finds_a_crash_by_its_exception(run):
    (client := run.join("unlucky")).crash = "KeyError"
    run.sessions.dismiss(client, run.now)
    assert names(run, search="keyerror") == [[], ["unlucky"]]
