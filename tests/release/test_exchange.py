"""What a client of one version writes, a client of the other reads exactly, on each route and each transport."""

import itertools
import sys

import pytest

from tests.helpers import until
from tests.release.routes import DIRECT_ROUTES

pytestmark = pytest.mark.system

on_direct_routes = pytest.mark.parametrize("route", DIRECT_ROUTES, ids=str)


def test_tables_give_back_what_was_inserted(writer, reader):
    for table in "uniform", "evicting", "frames", "raw frames":
        writer.run("tables.write", table)
        reader.run("tables.check", table)


def test_samples_follow_priorities_and_their_updates(writer, reader):
    writer.run("tables.write", "prioritized")
    ids = reader.run("tables.check", "prioritized")
    writer.run("tables.update", ids)
    assert reader.run("tables.check", "prioritized", True) == ids


def test_a_queue_delivers_in_order_until_each_item_is_acknowledged(writer, reader):
    writer.run("queues.put", [0, 100, 1, 2, 3])
    reader.run("queues.pop", [0, 100])
    reader.run("queues.take_batch", [1, 2, 3])
    until(lambda: writer.run("queues.length") == 0)

    writer.run("queues.reserve", 101)
    for acknowledge in False, True:
        reader.run("queues.hold", 101, acknowledge)
        assert writer.run("queues.length") == 1
        assert writer.run("queues.is_empty_for_consumers")
        reader.resume()
    until(lambda: writer.run("queues.length") == 0)


def test_a_store_keeps_every_kind_of_leaf(writer, reader):
    writer.run("store.write")
    reader.run("store.check")


def test_named_tuples_are_tuples_to_a_release(writer, reader):
    writer.run("records.write")
    assert all(fields in (None, ["obs", "reward"]) for fields in reader.run("records.read"))


def test_both_versions_add_to_one_counter_and_agree_on_one_value(writer, reader):
    for key, amount, total in ("integer", 2**70, 2**71), ("float", 0.25, 0.5), ("array", [1, 2], [2, 4]):
        assert writer.run("store.add", key, amount) == amount
        assert reader.run("store.add", key, amount) == total
    assert writer.run("store.compare_set", None, 1)
    assert not reader.run("store.compare_set", None, 2)
    assert not reader.run("store.compare_set", 3, 2)
    assert reader.run("store.compare_set", 1, 2)


def test_fetched_weights_arrive_whole_cast_or_in_part(writer, reader):
    for version, (large, cast) in enumerate([(False, None), (False, "bfloat16"), (False, "float16"), (True, None)], 1):
        writer.run("weights.publish", version, large, cast)
        for only in ["actor"], None:
            reader.run("weights.check", version, large, cast, only)


def test_a_subscriber_that_asks_for_pushes_follows_each_version(writer, reader):
    reader.run("weights.follow", True)
    for version in 1, 2:
        writer.run("weights.publish", version)
        reader.resume()


@on_direct_routes
@pytest.mark.parametrize(("large", "only"), [(False, ["actor"]), (True, None)], ids=["part", "large"])
def test_pushed_weights_need_no_fetch(writer, reader, namespace, large, only):
    """A subscriber fetches a push that is late or unreadable, so versions are published until one needs no fetch."""
    reader.run("weights.follow", True, large, only)
    versions = itertools.count(1)

    def fetches():
        return writer.run("namespaces.figures", namespace, "weights", "policy")["fetches"]

    def a_push_is_enough():
        version = next(versions)
        before = fetches() if version > 1 else 0
        writer.run("weights.publish", version, large)
        reader.resume()
        return fetches() == before

    until(a_push_is_enough)


@on_direct_routes
def test_both_versions_get_the_transport_that_they_ask_for(writer, reader, namespace, shm):
    """A client that could not use the other version's shared memory would fall back to the socket in silence."""
    writer.run("queues.put", [100])
    reader.run("queues.pop", [100])
    expected = "shm" if shm and sys.platform == "linux" else "tcp"
    until(lambda: reader.run("namespaces.transports", namespace) == [expected] * 2)


def test_errors_keep_their_classes(writer, reader):
    writer.run("errors.prepare")
    assert reader.run("errors.provoke") == {
        "a put into a full queue": "Timeout",
        "a conflicting setting": "Invalid",
        "an addition to text": "Invalid",
        "a table beyond the memory": "LimitExceeded",
        "an absent key": "KeyError",
    }
    writer.run("namespaces.finish")
    assert reader.run("errors.write") == "Finished"
