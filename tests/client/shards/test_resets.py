"""A reset empties the shards one after the other, and each may be the one that a client cannot reach."""

import numpy as np

from tests.helpers import numbered, stats_of, until
from tests.proxy import Proxy


def test_a_batch_that_was_fetched_halfway_through_a_reset_is_dropped(join, addresses):
    table = join(addresses[:2]).replay("t", capacity=100)
    first, second = (join(address) for address in addresses[:2])
    table.insert(numbered(0, 100))
    table.flush()
    with table.batches(4) as batches:
        first.reset()
        until(lambda: table._local().states[0].last_removal)
        next(batches)
        until(lambda: stats_of(table, 1)["samples"] >= 5 * 4)
        second.reset()
        until(lambda: table._local().states[1].last_removal)
        table.insert(numbered(100, 200))
        assert len(table) == 100
        assert min(next(batches).data["n"].min() for _ in range(6)) >= 100


def test_a_shard_that_was_out_of_reach_is_not_given_the_table_of_an_earlier_run(join, addresses):
    with Proxy(addresses[1]) as proxy:
        proxy.stall()
        away, owner = join([addresses[0], proxy.address], timeout=0.5), join(addresses[:2])
        table = owner.replay("t", capacity=100)
        table.insert({"old": np.zeros(8)})
        table.flush()
        attached = away.replay("t")
        assert attached.settings["capacity"] == 100
        owner.reset()
        until(lambda: attached._local().states[0].last_removal)
        proxy.resume()
        second = away._connector.others[0].connection
        until(lambda: second.status.online)
        second.call({"op": "broker.stats"})
        table.insert({"new": np.zeros(8)})
        assert len(table) == 8
