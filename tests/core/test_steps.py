"""Work that is too long for one turn of the loop is done over several, with the same outcome."""

import gc
import weakref

import numpy as np
import pytest

from tensorbroker.core import chores, engine
from tensorbroker.core.replay import batch
from tensorbroker.protocol import listing
from tensorbroker.wire import schema
from tests.core.harness import Harness, outcome
from tests.journal.harness import value_of


class Turning(Harness):
    settles = False

    def call(self, op, *trees, session=None, **fields):
        """Submits a request to a resource of any kind."""
        return self.submit(op, session=session, trees=list(map(value_of, trees)), **{"settings": None} | fields)

    def turns(self):
        """Turns the loop until it has no work left, and counts the turns."""
        count = 0
        while self.engine.busy:
            self.engine.turn(self.now)
            count += 1
        return count

    def resource(self, kind):
        return self.engine.namespaces["n"].resources[kind, "t"]


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr(batch, "_STEP_ROWS", 100)


def test_a_large_sample_has_whole_items_and_the_right_weights_while_the_table_turns_over():
    harness = Turning(capacity=4, alpha=1.0)
    harness.insert(4, [1, 2, 3, 4])
    request = harness.request_sample(1000, beta=0.5)
    while outcome(request) == "waiting":
        harness.insert(1, [harness.inserted % 4 + 1])
        harness.engine.turn(harness.now)
    (value,) = harness.session.replies[request.id].values
    ids, weights, probabilities, items = schema.split(value, [*schema.SAMPLE_INFO, schema.INT64], 1000)
    assert harness.inserted > 14
    assert (ids - harness.resource("replay").origin == items).all()
    np.testing.assert_allclose(probabilities, (items % 4 + 1) / 10, rtol=1e-6)
    np.testing.assert_allclose(weights, (items % 4 + 1) ** -0.5, rtol=1e-6)


def test_a_large_sample_of_a_table_that_is_deleted_halfway_comes_from_its_successor():
    harness = Turning(capacity=4)
    harness.insert(1)
    request = harness.request_sample(1000)
    harness.submit("replay.delete")
    harness.turns()
    assert outcome(request) == "waiting"
    harness.insert(1)
    harness.turns()
    (value,) = harness.session.replies[request.id].values
    assert set(schema.split(value, [*schema.SAMPLE_INFO, schema.INT64], 1000)[3]) == {1}


def test_a_crowd_is_woken_over_several_turns():
    harness = Turning()
    waits = [harness.call("store.get", session=harness.join(), keys=["k"], wait=True) for _ in range(1000)]
    harness.call("store.set", 1, keys=["k"])
    assert sum(outcome(wait) == "done" for wait in waits) == engine._AT_ONCE
    assert harness.turns() == 1000 // engine._AT_ONCE
    assert set(map(outcome, waits)) == {"done"}


def test_a_cleared_store_is_empty_at_once_and_freed_in_steps():
    harness, count = Turning(), 3 * chores.STEP
    harness.call("store.set", *[0] * count, keys=list(map(str, range(count))))
    first = weakref.ref(harness.resource("store").entries["0"].value)
    harness.call("store.remove")
    assert (harness.resource("store").entries, harness.context.budget.used) == ({}, 0)
    assert first() is not None
    assert (harness.turns(), first()) == (3, None)


def test_a_long_queue_drops_its_stale_items_in_steps_and_grants_none_meanwhile():
    harness, count = Turning(capacity=10**6, weights="t", max_lag=0), 2 * chores.STEP + 1
    for version in [0] * count + [1]:
        harness.submit("queue.put", trees=[value_of(version)], version=version)
    harness.call("weights.publish", 0, None)
    get = harness.submit("queue.get", count=1)
    assert (outcome(get), harness.turns() > 1) == ("waiting", True)
    assert harness.session.replies[get.id].result["oldest"] == 1
    assert harness.resource("queue").stats(harness.now)["dropped"]["stale"] == count


@pytest.mark.parametrize("kind", ["replay", "queue", "store", "weights"])
def test_a_deleted_resource_is_freed_without_the_collector(kind):
    harness = Turning(capacity=4, **{"alpha": 1.0} if kind == "replay" else {})
    writes = {
        "replay": lambda: harness.insert(2),
        "queue": lambda: harness.submit("queue.put", trees=[value_of(0)]),
        "store": lambda: harness.call("store.set", 0, keys=["k"]),
        "weights": lambda: harness.call("weights.publish", 0, None),
    }
    assert outcome(writes[kind]()) == "done"
    gc.disable()
    try:
        resource = weakref.ref(harness.resource(kind))
        harness.call(f"{kind}.delete")
        harness.turns()
        assert resource() is None
    finally:
        gc.enable()
    budget = harness.context.budget
    assert (budget.used, any(budget.held.values()), budget.set_aside, harness.session.used) == (0, False, 0, set())


def test_large_values_are_freed_a_few_at_a_time():
    work, sizes = chores.Chores(), dict.fromkeys(range(100), 1 << 20)
    work.dispose(sizes, lambda size: size)
    work.step()
    assert 50 < len(sizes) < 100


def test_writes_that_were_left_for_a_later_turn_do_not_outlive_a_reset():
    harness = Turning(capacity=1000, samples_per_insert=1, slack=0)
    harness.insert(2)
    inserts = [harness.insert(1, session=session) for session in [harness.join() for _ in range(50)] for _ in range(4)]
    harness.request_sample(99)
    harness.request_sample(99)
    left = [insert for insert in inserts if outcome(insert) == "waiting"]
    harness.call("namespace.reset")
    harness.turns()
    assert (set(map(outcome, left)), harness.engine.namespaces) == ({"Finished"}, {})


def test_a_listing_is_of_one_moment_though_the_store_is_cleared_halfway():
    harness, keys = Turning(), list(map(str, range(5 * chores.STEP)))
    harness.call("store.set", *[0] * len(keys), keys=keys)
    request = harness.call("store.list", entries=True)
    assert outcome(request) == "waiting"
    harness.call("store.remove")
    harness.turns()
    assert [key for key, _ in listing.entries_in(harness.session.replies[request.id].values)] == keys
