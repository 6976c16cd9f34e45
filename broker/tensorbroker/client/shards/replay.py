"""The handle of a sharded table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Timeout
from tensorbroker.client.connection import Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.prefetch import Batches
from tensorbroker.client.replay.handle import Replay, Samples
from tensorbroker.client.replay.sample import Sample
from tensorbroker.client.shards import admin
from tensorbroker.client.shards.cluster import Cluster, raise_any
from tensorbroker.client.shards.merge import merge
from tensorbroker.client.shards.opener import Opener
from tensorbroker.client.shards.sampler import Round, Sampler
from tensorbroker.client.shards.writer import Writer
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire.limits import CHUNK


class _Table:
    """What the copies of one handle share in a process."""

    def __init__(self, cluster: Cluster, parts: Sequence[Replay]) -> None:
        self.cluster, self.opener = cluster, Opener(cluster, [part._address for part in parts])
        self.writer, self.sampler = Writer(cluster, self.opener), Sampler(cluster, self.opener)


class ShardedReplay(Replay):
    """A table that is spread over the brokers that its client lists."""

    def __init__(self, connectors: Sequence[Connector], name: str, passed: Settings) -> None:
        super().__init__(connectors[0], name, {})
        self._connectors = connectors
        self._parts = [Replay(each, name, {**passed, "shard": each.options.shard}) for each in connectors]

    def insert(self, batch: Any, priorities: Any = None, *, timeout: float | None = None) -> None:
        self._table().writer.insert(batch, priorities, deadline_of(timeout))

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        self._table().writer.update(ids, priorities, deadline_of(timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        deadline = deadline_of(timeout)
        for writer in list(Cluster.of(self._connectors).writers):
            if writer.name == self.name:
                writer.flush(deadline)

    def delete(self, *, timeout: float | None = None) -> None:
        admin.remove(Cluster.of(self._connectors), self._header("delete"), deadline_of(timeout))

    def sample(self, batch_size: int, *, beta: float = 0.4, device: Any = None, timeout: float | None = None) -> Sample:
        connection, deadline = self._connector.connection, deadline_of(timeout)
        source = _Samples(self, batch_size, beta, device, connection)
        source.advance(deadline)
        sampler, call = source.carrier(connection), source.request()
        call.deadline = deadline
        try:
            sampler.post(call)
            sampler.wait(call.wait, call, None)
        except BaseException:
            sampler.abandon(call)
            raise
        raise_any([call])
        return source.prepare(call).claim()

    def batches(
        self,
        batch_size: int,
        *,
        beta: float | Callable[[], float] = 0.4,
        prefetch: int = 4,
        device: Any = None,
        timeout: float | None = None,
    ) -> Batches[Sample]:
        return Batches(self._connector, functools.partial(_Samples, self, batch_size, beta, device), prefetch, timeout)

    def __len__(self) -> int:
        """The items of the shards that are up."""
        Cluster.of(self._connectors).catch_up()
        table, answers = self._table(), None
        table.opener.attach(None)
        while not answers:
            live = table.cluster.await_live(None)
            answers = table.cluster.ask({shard: Call(table.opener.header(shard, "len", timeout=0)) for shard in live})
        raise_any(call for call in answers.values() if not isinstance(call.error, Timeout))  # that: no such table
        return sum(call.result.get("len", 0) for call in answers.values())

    def _open(self, deadline: float | None, **fields: Any) -> Settings:
        return self._table().opener.open(deadline, **fields)

    def _table(self) -> _Table:
        """Getting it raises what has gone wrong in the background."""
        cluster = Cluster.of(self._connectors)
        table = cluster.first.state((cluster, self._parts[0]._key), lambda: _Table(cluster, self._parts))
        table.writer.raise_failure()
        return table


class _Samples(Samples):
    def __init__(
        self,
        replay: ShardedReplay,
        batch_size: int,
        beta: float | Callable[[], float],
        device: Any,
        connection: Connection,
    ) -> None:
        super().__init__(replay, batch_size, beta, device, connection)
        self._table, self._rng = replay._table, np.random.default_rng()

    def carrier(self, connection: Connection) -> Sampler:
        return self._table().sampler

    def advance(self, deadline: float | None) -> None:
        self._table().opener.attach(deadline)

    def request(self) -> Round:
        return Round(super().request().header)

    def is_slow(self, call: Call) -> bool:
        assert isinstance(call, Round)
        return super().is_slow(call.parts[0]) or sum(value.size for value in call.received) >= CHUNK // 4

    def prepare(self, call: Call) -> Staged[Sample]:
        assert isinstance(call, Round)
        merged = merge(call, self._connection.io.session.limits, self._rng, self._buffers.take)
        return self._stage(*merged)
