"""Waits for a sharded table's background writes, and tells of their failures.

A write belongs to its shard from the moment that it is queued. If the shard goes down, the write waits there for the
connection's timeout, and only `flush` and `close` tell of its failure.
"""

import time
from collections.abc import Callable, Collection

from tensorbroker._errors import Unavailable, fresh
from tensorbroker.client.background import BackgroundWriter
from tensorbroker.client.batcher import Batcher
from tensorbroker.client.cluster import Shard
from tensorbroker.client.options import is_long_past
from tensorbroker.client.shards.parts import TableParts
from tensorbroker.client.shards.shard_stats import ShardStats

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # Seconds between the times that a held writer weighs the shards.


class ShardedWriter(BackgroundWriter):
    """It stands for every shard's batchers, and its own `failure` is what an outage lost. Callers' threads use it."""

    def __init__(self, parts: TableParts) -> None:
        super().__init__(parts.states[0].keep)
        self._parts, self._cluster = parts, parts.cluster
        pairs = zip(parts.cluster.shards, parts.states, strict=True)
        self._batchers = [(shard, batcher) for shard, state in pairs for batcher in (state.inserts, state.updates)]
        parts.states[0].writers.append(self)

    def await_credit(self, shard: Shard, batcher: Batcher, deadline: float | None) -> None:
        if not batcher.has_credit() and shard.is_up():
            batcher.hurry()
            self._await(shard, batcher, lambda: batcher.has_credit() or not shard.is_up(), deadline)
            self.raise_refusal()

    def flush(self, deadline: float | None, only: Collection[Batcher] | None = None) -> None:
        chosen = [(shard, batcher) for shard, batcher in self._batchers if only is None or batcher in only]
        waits = [(shard, batcher, batcher.flushed()) for shard, batcher in chosen if not batcher.is_idle]
        for _, batcher, _ in waits:
            batcher.hurry()
        for shard, batcher, flushed in waits:
            self._await(shard, batcher, flushed, deadline)
        self.raise_refusal()
        for writer in self._parts.states[0].writers:  # Handles with other settings have sharded writers of their own.
            if isinstance(writer, ShardedWriter):
                writer.raise_failure()

    def raise_refusal(self) -> None:
        """Raises a shard's failure, unless it is an outage. Failures of one kind on several shards count as one."""
        for _, batcher in self._batchers:
            if isinstance(failure := batcher.failure, Unavailable):
                self.fail(failure)
                batcher.excuse(failure)
            elif failure is not None:
                for _, other in self._batchers:
                    other.excuse(failure)
                raise fresh(failure)

    def unblock(self, deadline: float | None) -> None:
        """Lets in the inserts that one shard's limiter holds, if the whole table's would not. A learner does so too."""
        inserts, answered = [state.inserts for state in self._parts.states], -1
        limited = any(state.settings and state.settings["samples_per_insert"] for state in self._parts.states)
        while limited and not all(batcher.is_idle for batcher in inserts):
            before, answered = answered, sum(batcher.answered for batcher in inserts)
            if answered == before or is_long_past(deadline):
                return
            calls = {shard: self._parts.call(shard, "weigh", timeout=0) for shard in self._cluster.live()}
            answers = self._cluster.ask(calls, deadline)
            replies = {shard.index: call.result for shard, call in answers.items() if not call.error}
            if replies:
                self._parts.level(ShardStats(replies))
            for index in replies:
                self._cluster.shards[index].connection.catch_up(deadline)

    def _await(self, shard: Shard, batcher: Batcher, condition: Callable[[], bool], deadline: float | None) -> None:
        pause, due = _FIRST_PAUSE, time.monotonic() + _FIRST_PAUSE

        def step(seconds: float) -> bool:
            nonlocal pause, due
            if not batcher.progress.wait(condition, min(seconds, _FIRST_PAUSE)) and time.monotonic() >= due:
                self._cluster.live()  # This warns of a shard that is down.
                self.unblock(deadline)
                pause = min(4 * pause, _LONGEST_PAUSE)
                due = time.monotonic() + pause
            return condition()

        if not condition():
            shard.connection.wait(step, lambda: shard.connection.explain(batcher, deadline), deadline)
