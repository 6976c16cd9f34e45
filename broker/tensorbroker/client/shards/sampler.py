"""Draws batches from a sharded table: weighs the shards, splits the batch by their mass, and asks each for its part.

One weighing serves all the rounds that were waiting when it began. While the table's limits hold them, it is repeated.
"""

import functools
import math
import time

import numpy as np

from tensorbroker._errors import Error, Timeout, fresh, quote
from tensorbroker.client.cluster import TICK, ScatterGather, Shard, raise_any
from tensorbroker.client.shards.parts import TableParts
from tensorbroker.client.shards.shard_stats import ShardStats
from tensorbroker.protocol import GRACE, NEW, SUBMIT, Call
from tensorbroker.wire import Header

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25  # Seconds between weighings, which is else an eighth of the wait so far.
_INFO_BYTES = 16  # An item's id and mass take this much.


class Round(Call):
    """A request for one batch. No broker sees it: its reply is its `parts`, whose values it has `received`."""

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self.why: str | None = None  # This is the reason that it is not being served.
        self.masses: dict[int, float] = {}  # The keys are the shards' indices.
        self.parts: dict[int, Call] = {}  # So are these.

    @property
    def first_result(self) -> Header:
        return next(iter(self.parts.values())).result


class Sampler:
    """The open rounds. The first shard's I/O thread owns them, so batches are drawn while the learner trains."""

    def __init__(self, parts: TableParts) -> None:
        self._parts, self._cluster, self._first = parts, parts.cluster, parts.cluster.first
        self.rng = np.random.default_rng()
        self._waiting: list[Round] = []
        self._drawing: dict[Round, ScatterGather] = {}
        self._weighing: ScatterGather | None = None
        self._next_weighing = 0.0
        self._inserted: dict[int, int] = {}  # Each shard's count of inserts, as it last gave it.
        self._wake = functools.partial(self._first.post, self._step)

    def post(self, call: Call) -> None:
        self._first.post(functools.partial(self._accept, call))

    def abandon(self, call: Call) -> None:
        self._first.post(functools.partial(self._end, call, Error("cancelled")))

    def explain(self, call: Call) -> str | None:
        assert isinstance(call, Round)
        return call.why

    def is_answering(self) -> bool:
        return bool(self._cluster.live())

    # Everything below runs on the I/O thread.

    def _accept(self, round: Call) -> None:
        if isinstance(round, Round) and round.state is NEW:  # A caller who may have been interrupted posts it twice.
            round.advance(SUBMIT)
            round.since, self._next_weighing = time.monotonic(), 0.0
            self._waiting.append(round)
            self._step()

    def _end(self, round: Call, error: Error | None) -> None:
        assert isinstance(round, Round)
        if round in self._waiting:
            self._waiting.remove(round)
        if scatter := self._drawing.pop(round, None):
            scatter.abandon()
        round.why = None
        round.finish(error and fresh(error))

    def _step(self) -> None:
        try:
            live = self._cluster.live()
            for round, scatter in list(self._drawing.items()):
                self._collect(round, scatter, live)
            if self._weighing and (answers := self._weighing.answers(live)) is not None:
                began, self._weighing = self._weighing.began, None
                self._decide([round for round in self._waiting if round.since <= began], answers)
            if live and self._waiting and not self._weighing and time.monotonic() >= self._next_weighing:
                calls = {shard: self._parts.call(shard, "weigh", timeout=0) for shard in live}
                self._weighing = self._scatter(calls, min(round.overtakes for round in self._waiting))
        except Error as error:
            for round in list(self._waiting):
                self._end(round, error)
            live = []
        self._expire(live)
        if self._waiting or self._drawing:
            due = self._next_weighing if live and self._waiting and not self._weighing else math.inf
            self._first.later(min(due, time.monotonic() + TICK), self._step)

    def _scatter(self, calls: dict[Shard, Call], overtakes: int) -> ScatterGather:
        for call in calls.values():
            call.overtakes = overtakes
        return ScatterGather(calls, self._wake)

    def _decide(self, rounds: list[Round], answers: dict[Shard, Call]) -> None:
        raise_any(answers.values(), unless=Timeout)  # A shard that lacks the table times out.
        self._inserted |= {shard.index: call.result.get("inserted", 0) for shard, call in answers.items()}
        replies = {shard.index: call.result for shard, call in answers.items() if not call.error}
        why = next((str(call.error) for call in answers.values() if call.error), None)
        if replies:
            stats = ShardStats(replies, sum(count for index, count in self._inserted.items() if index not in replies))
            while rounds and stats.may_sample():
                self._draw(rounds.pop(0), stats)
            if rounds:
                why = stats.explain(f"replay {quote(self._parts.name)}", len(self._cluster.shards))
                if stats.limited:
                    self._parts.level(stats)
        for round in rounds:
            round.why = why
        if rounds and len(rounds) == len(self._waiting):
            now = time.monotonic()
            self._next_weighing = now + min(max((now - rounds[-1].since) / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _draw(self, round: Round, stats: ShardStats) -> None:
        count = round.header["count"]
        try:
            size = count * (stats.item_bytes + _INFO_BYTES)
            self._first.status.limits.check("sample_bytes", size, f"bytes in a batch of {count:,}")
        except Error as error:
            self._end(round, error)
            return
        calls = {}
        for index, (items, charge) in stats.split(count, self.rng).items():
            if items or charge or stats.replies[index]["told"] != stats.highest:
                shard = self._cluster.shards[index]
                calls[shard] = self._parts.call(shard, "draw", **stats.draw_fields(items, charge))
        self._waiting.remove(round)
        round.why, round.masses = None, dict(stats.masses)
        self._drawing[round] = self._scatter(calls, round.overtakes)

    def _collect(self, round: Round, scatter: ScatterGather, live: list[Shard]) -> None:
        if (answers := scatter.answers(live)) is None:
            return
        parts = {shard.index: call for shard, call in answers.items() if call.received}
        if error := next((call.error for call in answers.values() if call.error), None):
            self._end(round, error)
        elif sum(call.header["count"] for call in parts.values()) < round.header["count"]:  # A shard lost its part.
            del self._drawing[round]
            self._waiting.insert(0, round)
        else:
            round.masses |= {index: call.result["mass"] for index, call in parts.items()}
            round.parts, round.received = parts, [call.received.pop() for call in parts.values()]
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
