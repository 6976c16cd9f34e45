"""Draws batches from a sharded table: weighs the shards, splits the batch by their mass, and asks each for its part.

All of it runs on the first shard's I/O thread, in `_step`, so batches are drawn ahead while the learner trains. One
survey serves all the rounds that were waiting when it began. While the table's limits hold them, it is repeated.
"""

import functools
import logging
import math
import time
from collections.abc import Callable

import numpy as np

from tensorbroker._errors import Error, Timeout, quote
from tensorbroker.client.shards.cluster import TICK, Cluster, ScatterGather, Shard, raise_any
from tensorbroker.client.shards.opener import Opener
from tensorbroker.client.shards.shard_stats import ShardStats
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.heartbeat import GRACE
from tensorbroker.wire.header import Header

log = logging.getLogger("tensorbroker")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25  # seconds between surveys, or an eighth of the wait so far
_INFO_BYTES = 16  # of an item's id and mass


class Round(Call):
    """A request for one batch. No broker sees it: its reply is its `parts`, whose values it has `received`."""

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self.why: str | None = None  # it is not being served
        self.masses: dict[int, float] = {}  # of each shard
        self.parts: list[Call] = []


class Sampler:
    def __init__(self, cluster: Cluster, opener: Opener) -> None:
        self._cluster, self._opener, self._io = cluster, opener, cluster.first.io
        self._rng = np.random.default_rng()
        self._waiting: list[Round] = []
        self._drawing: dict[Round, ScatterGather] = {}
        self._weighing: ScatterGather | None = None
        self._next_survey = 0.0
        self._inserted: dict[int, int] = {}  # as each shard last said
        self._wake = functools.partial(self._io.post, self._step)

    def post(self, call: Call) -> None:
        self._io.post(functools.partial(self._accept, call))

    def abandon(self, call: Call) -> None:
        self._io.post(functools.partial(self._end, call, Error("cancelled")))

    def is_answering(self) -> bool:
        return bool(self._cluster.live())

    def wait(self, step: Callable[[float], bool], call: Call, deadline: float | None) -> None:
        assert isinstance(call, Round)
        began, pause = time.monotonic(), self._io.heartbeat.lease / 3
        report, deadline = began + pause, math.inf if deadline is None else deadline
        while not step(min(max(deadline - time.monotonic(), _SHORTEST_PAUSE), _LONGEST_PAUSE)):
            if self._io.stopped:
                raise self._cluster.outage(began)
            self._io.ring()
            if (why := call.why) and (now := time.monotonic()) >= min(deadline, report):
                if now >= deadline:
                    raise Timeout(why)
                log.warning("waiting for %.0f s: %s", now - began, why)
                pause = min(2 * pause, 300)
                report = now + pause

    # Everything below runs on the I/O thread.

    def _accept(self, round: Call) -> None:
        if isinstance(round, Round) and not (round.id or round.done):  # an interrupted caller posts it again
            round.id, round.since, self._next_survey = 1, time.monotonic(), 0.0
            self._waiting.append(round)
            self._step()

    def _end(self, round: Call, error: Error | None) -> None:
        assert isinstance(round, Round)
        if round in self._waiting:
            self._waiting.remove(round)
        if scatter := self._drawing.pop(round, None):
            scatter.abandon()
        round.why = None
        round.finish(error and type(error)(*error.args))

    def _step(self) -> None:
        try:
            live = self._cluster.live()
            for round, scatter in list(self._drawing.items()):
                self._collect(round, scatter, live)
            if self._weighing and (answers := self._weighing.answers(live)) is not None:
                began, self._weighing = self._weighing.began, None
                self._decide([round for round in self._waiting if round.since <= began], answers)
            if live and self._waiting and not self._weighing and time.monotonic() >= self._next_survey:
                calls = {shard: Call(self._opener.header(shard, "weigh", timeout=0)) for shard in live}
                self._weighing = ScatterGather(calls, self._wake)
        except Error as error:
            for round in list(self._waiting):
                self._end(round, error)
            live = []
        self._expire(live)
        if self._waiting or self._drawing:
            due = self._next_survey if live and self._waiting and not self._weighing else math.inf
            self._io.later(min(due, time.monotonic() + TICK), self._step)

    def _decide(self, sampler: list[Round], answers: dict[Shard, Call]) -> None:
        raise_any(call for call in answers.values() if not isinstance(call.error, Timeout))  # that: no such table
        self._inserted |= {shard.index: call.result.get("inserted", 0) for shard, call in answers.items()}
        replies = {shard.index: call.result for shard, call in answers.items() if not call.error}
        why = next((str(call.error) for call in answers.values() if call.error), None)
        if replies:
            stats = ShardStats(replies, sum(count for index, count in self._inserted.items() if index not in replies))
            while sampler and stats.may_sample():
                self._draw(sampler.pop(0), stats)
            if sampler:
                why = stats.explain(f"replay {quote(self._opener.name)}", len(self._cluster.shards))
            for index, excess in stats.excesses().items() if sampler and stats.limited else ():
                self._cluster.shards[index].io.post(self._order(index, stats, 0, 0, excess=excess, timeout=0))
        for round in sampler:
            round.why = why
        if sampler and len(sampler) == len(self._waiting):
            now = time.monotonic()
            self._next_survey = now + min(max((now - sampler[-1].since) / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _draw(self, round: Round, stats: ShardStats) -> None:
        count = round.header["count"]
        try:
            size = count * (stats.item_bytes + _INFO_BYTES)
            self._io.session.limits.check("sample_bytes", size, f"bytes in a batch of {count:,}")
        except Error as error:
            self._end(round, error)
            return
        calls = {
            self._cluster.shards[index]: self._order(index, stats, *part)
            for index, part in stats.split(count, self._rng).items()
            if any(part) or stats.replies[index]["told"] != stats.highest
        }
        self._waiting.remove(round)
        round.why, round.masses = None, dict(stats.masses)
        self._drawing[round] = ScatterGather(calls, self._wake)

    def _order(self, index: int, stats: ShardStats, count: int, charge: int, **fields: float) -> Call:
        news = {"count": count, "charge": charge, "by_mass": stats.by_mass, "highest": stats.highest, **fields}
        return Call(self._opener.header(self._cluster.shards[index], "draw", **news))

    def _collect(self, round: Round, scatter: ScatterGather, live: list[Shard]) -> None:
        if (answers := scatter.answers(live)) is None:
            return
        parts = {shard.index: call for shard, call in answers.items() if call.received}
        if error := next((call.error for call in answers.values() if call.error), None):
            self._end(round, error)
        elif sum(call.header["count"] for call in parts.values()) < round.header["count"]:  # a shard lost its part
            del self._drawing[round]
            self._waiting.insert(0, round)
        else:
            round.masses |= {index: call.result["mass"] for index, call in parts.items()}
            round.parts = list(parts.values())
            round.received = [call.received.pop() for call in round.parts]
            self._end(round, None)

    def _expire(self, live: list[Shard]) -> None:
        now = time.monotonic()
        for round in [*self._waiting, *self._drawing]:
            scatter = self._drawing.get(round, self._weighing)
            if not live:
                error = self._cluster.outage(round.since)
                round.why = str(error)
                if not isinstance(error, Timeout):
                    self._end(round, error)
            elif scatter and now - scatter.began > GRACE and (late := list(scatter.pending)):
                round.why = f"{late[0]} has not answered for {now - scatter.began:.0f} s"
            if round.why and round.deadline is not None and now >= round.deadline:
                self._end(round, Timeout(round.why))
