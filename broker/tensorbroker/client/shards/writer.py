"""Inserts and priority updates to a sharded table, for one handle in one process.

A write belongs to its shard from the moment that it is dealt. If the shard goes down, the write waits there for the
connection's timeout, and only `flush` and `close` tell of its failure.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Error, Unavailable
from tensorbroker.client.background import Background
from tensorbroker.client.batcher import Batcher
from tensorbroker.client.replay.writer import Described, Inserter, update_columns
from tensorbroker.client.shards.cluster import Cluster, Shard
from tensorbroker.client.shards.opener import Opener
from tensorbroker.client.shards.partitioner import Partitioner
from tensorbroker.client.shards.shard_stats import ShardStats
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import SHARD_SHIFT, Settings, require_prioritized, share_of
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import infer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # seconds between the surveys of a writer that a limiter holds


class _Part(Inserter):
    """One shard's pipelines, fed with columns that have been checked already."""

    def __init__(self, shard: Shard, opener: Opener) -> None:
        super().__init__(shard.connection, opener.name, opener.header(shard, "insert"), opener.header(shard, "update"))
        self.shard = shard
        if shard.index:  # the first shard's hint at frames= is enough
            shard.connection.state(("hint", opener.name), lambda: True)

    def learn(self, settings: Settings) -> Described:
        return self._learn(share_of(settings | {"shard": self._connection.io.options.shard}))

    def check(self, table: Described, batch: Any, priorities: Any) -> tuple[int, list[Array]]:
        return self._columns(table, batch, priorities)


class _Plan(NamedTuple):
    settings: Settings
    tables: list[Described]  # each shard's share
    partitioner: Partitioner


class Writer:
    def __init__(self, cluster: Cluster, opener: Opener) -> None:
        self.name = opener.name
        self._cluster, self._opener = cluster, opener
        self._parts = [_Part(shard, opener) for shard in cluster.shards]
        self._batchers = [(part.shard, batcher) for part in self._parts for batcher in (part.inserts, part.updates)]
        self._lost = Background()  # keeps an outage's failure for flush and close
        cluster.first.batchers.append(self._lost)
        cluster.writers.append(self)
        self._plan: _Plan | None = None
        self._dealing = threading.Lock()

    def insert(self, batch: Any, priorities: Any, deadline: float | None) -> None:
        settings, tables, partitioner = self._look(deadline)
        count, columns = self._parts[0].check(tables[0], batch, priorities)
        if settings["like"] is None:  # this batch is sound, so it may fix the fields
            self._opener.open(deadline, schema=infer(batch, self._cluster.first.io.session.limits, batched=True).data)
            self.insert(batch, priorities, deadline)
            return
        for part in self._parts:  # all waits come first, so that a Timeout leaves no part of the batch behind
            self._await_credit(part.shard, part.inserts, deadline)
        live = [shard.index for shard in self._cluster.await_live(deadline)]
        with self._dealing:
            for index, rows in partitioner.deal(count, live):
                piece = [column[rows] for column in columns]
                self._parts[index].add_rows(tables[index], piece, priorities is not None)

    def update(self, ids: Any, priorities: Any, deadline: float | None) -> None:
        require_prioritized(self.name, self._opener.attach(deadline))
        ids, priorities = update_columns(ids, priorities)
        homes = (ids >> SHARD_SHIFT).clip(0, len(self._parts) - 1)  # a shard skips and counts ids that are not its own
        parts = [self._parts[index] for index in np.flatnonzero(np.bincount(homes))]
        for part in parts:
            self._await_credit(part.shard, part.updates, deadline)
        for part in parts:
            if part.updates.has_credit() or part.shard.is_up():
                mine = homes == part.shard.index
                part.add_updates([ids[mine], priorities[mine]])
            else:
                self._lost.failure = Unavailable(f"{part.shard} was down, and missed some priority updates")

    def flush(self, deadline: float | None) -> None:
        conditions = [batcher.flushed() for _, batcher in self._batchers]
        for (_, batcher), flushed in zip(self._batchers, conditions, strict=True):
            if not flushed():
                batcher.hurry()
        for (shard, batcher), flushed in zip(self._batchers, conditions, strict=True):
            self._await(shard, batcher, flushed, deadline)
        self.raise_failure()
        self._lost.raise_failure()

    def raise_failure(self) -> None:
        """Raises what has gone wrong in the background, an outage aside. Failures of one kind count as one."""
        for _, batcher in self._batchers:
            if isinstance(failure := batcher.failure, Unavailable):
                self._lost.failure = self._lost.failure or failure
                _excuse(batcher, failure)
            elif failure is not None:
                for _, other in self._batchers:
                    _excuse(other, failure)
                raise type(failure)(*failure.args)

    def release(self) -> None:
        """Lets in the inserts that one shard's limiter holds, if the whole table's would not. A learner does so too."""
        batchers, settled = [part.inserts for part in self._parts], -1
        limited = self._plan is not None and self._plan.settings["samples_per_insert"] is not None
        while limited and not all(batcher.flushed()() for batcher in batchers):
            if settled == (settled := sum(batcher.settled for batcher in batchers)):
                return
            live = self._cluster.live()
            answers = self._cluster.ask({shard: Call(self._opener.header(shard, "weigh", timeout=0)) for shard in live})
            if replies := {shard.index: call.result for shard, call in answers.items() if not call.error}:
                stats = ShardStats(replies)
                for index, excess in stats.excesses().items():
                    shard, news = self._cluster.shards[index], {"excess": excess, "highest": stats.highest}
                    shard.io.post(Call(self._opener.header(shard, "draw", count=0, charge=0, timeout=0, **news)))
                    shard.connection.catch_up()

    def _look(self, deadline: float | None) -> _Plan:
        plan, settings = self._plan, self._opener.attach(deadline)
        if plan is not None and settings == plan.settings:
            return plan
        with self._dealing:
            # A plan that another thread made meanwhile may have dealt rows, which a new dealer would not count.
            if self._plan is None or self._plan is plan or self._plan.settings["like"] is None:
                tables = [part.learn(settings) for part in self._parts]
                self._plan = _Plan(
                    settings, tables, Partitioner(list(map(_room, tables)), frames=bool(settings["frames"]))
                )
            return self._plan

    def _await_credit(self, shard: Shard, batcher: Batcher, deadline: float | None) -> None:
        if not batcher.has_credit() and shard.is_up():
            batcher.hurry()
            self._await(shard, batcher, lambda: batcher.has_credit() or not shard.is_up(), deadline)
            self.raise_failure()

    def _await(self, shard: Shard, batcher: Batcher, condition: Callable[[], bool], deadline: float | None) -> None:
        pause, due = _FIRST_PAUSE, time.monotonic() + _FIRST_PAUSE

        def step(seconds: float) -> bool:
            nonlocal pause, due
            if not batcher.progress.wait(condition, min(seconds, _FIRST_PAUSE)) and time.monotonic() >= due:
                self._cluster.live()  # which warns of a shard that is down
                self.release()
                pause = min(4 * pause, _LONGEST_PAUSE)
                due = time.monotonic() + pause
            return condition()

        if not condition():
            shard.connection.wait(step, batcher.blocker, deadline)


def _excuse(batcher: Batcher, failure: Error) -> None:
    """The writes now on their way may fail as `failure` did, in silence."""
    if batcher.failure is None or type(batcher.failure) is type(failure):
        batcher.failure = failure
        with contextlib.suppress(Error):
            batcher.raise_failure()


def _room(table: Described) -> int:
    """How many items a shard holds, at least."""
    capacity, max_bytes = table.settings["capacity"], table.settings["max_bytes"]
    fit = max_bytes // max(table.schema.item_bytes, 1) if table.schema and max_bytes else None
    return int(min(filter(None, (capacity, fit)), default=1))
