"""Helpers that hold for a table on one broker and for a sharded one."""

import pytest

from tensorbroker.client.replay.state import TableState
from tests.helpers import stats_of, until

one_broker = pytest.mark.parametrize("backend", ["one broker"])
"""For tests of one particular socket, or of what shards do only roughly, as tests/client/shards shows."""


def total(replay, counter):
    """One of a table's counters, summed over its brokers."""
    return sum(stats_of(replay, shard)[counter] for shard in range(1 + len(replay._connector.others)))


def waiting_samples(replay):
    """A broker parks the samples that must wait. With shards, they wait in the client."""
    return len(replay._local().carrier._waiting) if replay._connector.others else stats_of(replay).get("waiting")


def until_samples_wait(replay, count=1):
    until(lambda: waiting_samples(replay) == count)


def table_states(replay):
    """What this process keeps for the table, on each of its brokers."""
    return [
        each.connection.resource(TableState, replay.name) for each in (replay._connector, *replay._connector.others)
    ]
