"""What reaches every shard: finishing, resetting, deleting and closing."""

import contextlib
import time
from collections.abc import Sequence

from tensorbroker._errors import Error, Unavailable
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.shards.cluster import Cluster, Shard, raise_any
from tensorbroker.protocol.client_session import Call
from tensorbroker.wire.header import Header


def finish(cluster: Cluster, deadline: float | None) -> None:
    """One finished shard is enough to stop writers and learners, so those that are down are told but not awaited."""
    cluster.catch_up(weights=True)
    answers: dict[Shard, Call] = {}
    while not answers:
        live = cluster.await_live(deadline)
        answers = cluster.ask({shard: Call({"op": "namespace.finish"}) for shard in live}, deadline)
    for shard in cluster.shards:
        if shard not in answers:
            shard.io.post(Call({"op": "namespace.finish"}))
    raise_any(answers.values())


def remove(cluster: Cluster, header: Header, deadline: float | None) -> None:
    """Resets or deletes. It must reach every shard, or old items would come back with the one that it missed.

    It goes in order, because a client that finds a table on the first shard makes it on the others.
    """
    cluster.catch_up(weights="name" not in header)
    live, failures = cluster.live(), list[Error]()
    for shard in sorted(cluster.shards, key=lambda shard: shard not in live):
        try:
            shard.connection.call(header, deadline=deadline)
        except Unavailable as error:
            failures.append(error)
            deadline = time.monotonic()  # one wait of the connection's timeout is enough
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    for batcher in (batcher for shard in cluster.shards for batcher in shard.connection.batchers):
        if "name" not in header or header["name"] == batcher.table:
            batcher.forgive_finish()


def close(connectors: Sequence[Connector], timeout: float | None, *, hurried: bool) -> None:
    """Closes them all, whatever happens, and raises the first failure."""
    began, failures = time.monotonic(), []

    def close_one(connector: Connector) -> None:
        try:
            left = None if timeout is None else max(began + timeout - time.monotonic(), 0)
            connector.close(left, hurried=hurried)
        except Error as error:
            failures.append(error)

    with contextlib.ExitStack() as stack:
        for connector in reversed(connectors):
            stack.callback(close_one, connector)
        if not (hurried or timeout == 0 or any(connector.closed for connector in connectors)):
            Cluster.of(connectors).release()
    if failures:
        raise failures[0]
