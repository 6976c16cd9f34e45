"""What reaches every shard: finishing, resetting, deleting and closing."""

import contextlib
import time
from collections.abc import Sequence

from tensorbroker._errors import Error, Unavailable
from tensorbroker.client.lifecycle import Connection
from tensorbroker.client.shards.cluster import Fleet, Shard, raise_any
from tensorbroker.protocol.client_session import Call
from tensorbroker.wire.header import Header


def finish(fleet: Fleet, deadline: float | None) -> None:
    """One finished shard is enough to stop writers and learners, so those that are down are told but not awaited."""
    fleet.catch_up(weights=True)
    answers: dict[Shard, Call] = {}
    while not answers:
        live = fleet.await_live(deadline)
        answers = fleet.ask({shard: Call({"op": "namespace.finish"}) for shard in live}, deadline)
    for shard in fleet.shards:
        if shard not in answers:
            shard.link.post(Call({"op": "namespace.finish"}))
    raise_any(answers.values())


def remove(fleet: Fleet, header: Header, deadline: float | None) -> None:
    """Resets or deletes. It must reach every shard, or old items would come back with the one that it missed.

    It goes in order, because a client that finds a table on the first shard makes it on the others.
    """
    fleet.catch_up(weights="name" not in header)
    live, failures = fleet.live(), list[Error]()
    for shard in sorted(fleet.shards, key=lambda shard: shard not in live):
        try:
            shard.channel.call(header, deadline=deadline)
        except Unavailable as error:
            failures.append(error)
            deadline = time.monotonic()  # one wait of the connection's timeout is enough
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    for pipeline in (pipeline for shard in fleet.shards for pipeline in shard.channel.pipelines):
        if "name" not in header or header["name"] == pipeline.table:
            pipeline.forgive_finish()


def close(connections: Sequence[Connection], timeout: float | None, *, hurried: bool) -> None:
    """Closes them all, whatever happens, and raises the first failure."""
    began, failures = time.monotonic(), []

    def close_one(connection: Connection) -> None:
        try:
            left = None if timeout is None else max(began + timeout - time.monotonic(), 0)
            connection.close(left, hurried=hurried)
        except Error as error:
            failures.append(error)

    with contextlib.ExitStack() as stack:
        for connection in reversed(connections):
            stack.callback(close_one, connection)
        if not (hurried or timeout == 0 or any(connection.closed for connection in connections)):
            Fleet.of(connections).release()
    if failures:
        raise failures[0]
