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
from tensorbroker.client.batcher import Pipeline
from tensorbroker.client.replay.writer import Described, Inserter, update_columns
from tensorbroker.client.shards.cluster import Fleet, Shard
from tensorbroker.client.shards.opener import Opener
from tensorbroker.client.shards.partitioner import Dealer
from tensorbroker.client.shards.shard_stats import Survey
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import SHARD_SHIFT, Settings, require_prioritized, share_of
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import infer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # seconds between the surveys of a writer that a limiter holds


class _Part(Inserter):
    """One shard's pipelines, fed with columns that have been checked already."""

    def __init__(self, shard: Shard, opener: Opener) -> None:
        super().__init__(shard.channel, opener.name, opener.header(shard, "insert"), opener.header(shard, "update"))
        self.shard = shard
        if shard.index:  # the first shard's hint at frames= is enough
            shard.channel.state(("hint", opener.name), lambda: True)

    def learn(self, settings: Settings) -> Described:
        return self._learn(share_of(settings | {"shard": self._channel.link.options.shard}))

    def check(self, table: Described, batch: Any, priorities: Any) -> tuple[int, list[Array]]:
        return self._columns(table, batch, priorities)


class _Plan(NamedTuple):
    settings: Settings
    tables: list[Described]  # each shard's share
    dealer: Dealer


class Writer:
    def __init__(self, fleet: Fleet, opener: Opener) -> None:
        self.name = opener.name
        self._fleet, self._opener = fleet, opener
        self._parts = [_Part(shard, opener) for shard in fleet.shards]
        self._pipelines = [(part.shard, pipeline) for part in self._parts for pipeline in (part.inserts, part.updates)]
        self._lost = Background()  # keeps an outage's failure for flush and close
        fleet.first.pipelines.append(self._lost)
        fleet.writers.append(self)
        self._plan: _Plan | None = None
        self._dealing = threading.Lock()

    def insert(self, batch: Any, priorities: Any, deadline: float | None) -> None:
        settings, tables, dealer = self._look(deadline)
        count, columns = self._parts[0].check(tables[0], batch, priorities)
        if settings["like"] is None:  # this batch is sound, so it may fix the fields
            self._opener.open(deadline, schema=infer(batch, self._fleet.first.link.outbox.limits, batched=True).data)
            self.insert(batch, priorities, deadline)
            return
        for part in self._parts:  # all waits come first, so that a Timeout leaves no part of the batch behind
            self._await_credit(part.shard, part.inserts, deadline)
        live = [shard.index for shard in self._fleet.await_live(deadline)]
        with self._dealing:
            for index, rows in dealer.deal(count, live):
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
        conditions = [pipeline.flushed() for _, pipeline in self._pipelines]
        for (_, pipeline), flushed in zip(self._pipelines, conditions, strict=True):
            if not flushed():
                pipeline.hurry()
        for (shard, pipeline), flushed in zip(self._pipelines, conditions, strict=True):
            self._await(shard, pipeline, flushed, deadline)
        self.raise_failure()
        self._lost.raise_failure()

    def raise_failure(self) -> None:
        """Raises what has gone wrong in the background, an outage aside. Failures of one kind count as one."""
        for _, pipeline in self._pipelines:
            if isinstance(failure := pipeline.failure, Unavailable):
                self._lost.failure = self._lost.failure or failure
                _excuse(pipeline, failure)
            elif failure is not None:
                for _, other in self._pipelines:
                    _excuse(other, failure)
                raise type(failure)(*failure.args)

    def release(self) -> None:
        """Lets in the inserts that one shard's limiter holds, if the whole table's would not. A learner does so too."""
        pipelines, settled = [part.inserts for part in self._parts], -1
        limited = self._plan is not None and self._plan.settings["samples_per_insert"] is not None
        while limited and not all(pipeline.flushed()() for pipeline in pipelines):
            if settled == (settled := sum(pipeline.settled for pipeline in pipelines)):
                return
            live = self._fleet.live()
            answers = self._fleet.ask({shard: Call(self._opener.header(shard, "weigh", timeout=0)) for shard in live})
            if replies := {shard.index: call.result for shard, call in answers.items() if not call.error}:
                survey = Survey(replies)
                for index, excess in survey.excesses().items():
                    shard, news = self._fleet.shards[index], {"excess": excess, "highest": survey.highest}
                    shard.link.post(Call(self._opener.header(shard, "draw", count=0, charge=0, timeout=0, **news)))
                    shard.channel.catch_up()

    def _look(self, deadline: float | None) -> _Plan:
        plan, settings = self._plan, self._opener.attach(deadline)
        if plan is not None and settings == plan.settings:
            return plan
        with self._dealing:
            # A plan that another thread made meanwhile may have dealt rows, which a new dealer would not count.
            if self._plan is None or self._plan is plan or self._plan.settings["like"] is None:
                tables = [part.learn(settings) for part in self._parts]
                self._plan = _Plan(settings, tables, Dealer(list(map(_room, tables)), frames=bool(settings["frames"])))
            return self._plan

    def _await_credit(self, shard: Shard, pipeline: Pipeline, deadline: float | None) -> None:
        if not pipeline.has_credit() and shard.is_up():
            pipeline.hurry()
            self._await(shard, pipeline, lambda: pipeline.has_credit() or not shard.is_up(), deadline)
            self.raise_failure()

    def _await(self, shard: Shard, pipeline: Pipeline, condition: Callable[[], bool], deadline: float | None) -> None:
        pause, due = _FIRST_PAUSE, time.monotonic() + _FIRST_PAUSE

        def step(seconds: float) -> bool:
            nonlocal pause, due
            if not pipeline.progress.wait(condition, min(seconds, _FIRST_PAUSE)) and time.monotonic() >= due:
                self._fleet.live()  # which warns of a shard that is down
                self.release()
                pause = min(4 * pause, _LONGEST_PAUSE)
                due = time.monotonic() + pause
            return condition()

        if not condition():
            shard.channel.wait(step, pipeline.blocker, deadline)


def _excuse(pipeline: Pipeline, failure: Error) -> None:
    """The writes now on their way may fail as `failure` did, in silence."""
    if pipeline.failure is None or type(pipeline.failure) is type(failure):
        pipeline.failure = failure
        with contextlib.suppress(Error):
            pipeline.raise_failure()


def _room(table: Described) -> int:
    """How many items a shard holds, at least."""
    capacity, max_bytes = table.settings["capacity"], table.settings["max_bytes"]
    fit = max_bytes // max(table.schema.item_bytes, 1) if table.schema and max_bytes else None
    return int(min(filter(None, (capacity, fit)), default=1))
