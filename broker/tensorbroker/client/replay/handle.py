"""The handle of a replay table."""

import functools
from collections.abc import Callable
from typing import Any

from tensorbroker.client.background import Background
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.handle import Handle
from tensorbroker.client.options import deadline_of
from tensorbroker.client.prefetch import Batches, Source
from tensorbroker.client.replay.sample import Sample
from tensorbroker.client.replay.writer import Inserter
from tensorbroker.images.codec import codec_for
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import integer, number
from tensorbroker.wire import leaves
from tensorbroker.wire.codec import Revive
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.layout import Leaf
from tensorbroker.wire.schema import SAMPLE_INFO, Schema, schema_of

_AS_ARRAY, _AS_TENSOR = Leaf("numpy", "<f4", (), 4), Leaf("torch", "<f4", (), 4)


class Replay(Handle):
    """A table of items, sampled uniformly or by priority, that evicts its oldest. Made by `client.replay`.

    for sample in replay.batches(512):
        replay.update_priorities(sample.ids, train(sample.data, sample.weights))
    """

    _kind = "replay"

    def insert(self, batch: Any, priorities: Any = None, *, timeout: float | None = None) -> None:
        """Adds a batch: a tree whose leaves share a first axis. It is copied, then sent in the background.

        Without priorities, its items get the highest that the table has lately been given.
        """
        self._inserter().insert(self._open, batch, priorities, deadline_of(timeout))

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sent in the background. Ids of evicted items are skipped and counted; of duplicates, the last wins."""
        self._inserter().update(self._open, ids, priorities, deadline_of(timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the broker has acknowledged every insert and update so far. After a `Timeout` they go on."""
        connection, deadline = self._connector.connection, deadline_of(timeout)
        for batcher in self._batchers():
            connection.flush(batcher, deadline)

    def delete(self, *, timeout: float | None = None) -> None:
        super().delete(timeout=timeout)
        for batcher in self._batchers():
            batcher.forgive_finish()

    def sample(self, batch_size: int, *, beta: float = 0.4, device: Any = None, timeout: float | None = None) -> Sample:
        """Draws a batch with replacement, once `min_size` and the rate limiter allow."""
        connection, deadline = self._connector.connection, deadline_of(timeout)
        source = Samples(self, batch_size, beta, device, connection)
        source.advance(deadline)
        call = source.request()
        call.deadline = deadline
        return source.prepare(connection.run(call)).claim()

    def batches(
        self,
        batch_size: int,
        *,
        beta: float | Callable[[], float] = 0.4,
        prefetch: int = 4,
        device: Any = None,
        timeout: float | None = None,
    ) -> Batches[Sample]:
        """Samples until `finish()`, `prefetch` batches ahead. A callable `beta` is asked once for each batch."""
        ahead = max(integer("prefetch", prefetch, least=0), 1)
        make = functools.partial(Samples, self, batch_size, beta, device, ahead=ahead)
        return Batches(self._connector, make, prefetch, timeout)

    def __len__(self) -> int:
        self._connector.connection.catch_up()
        self._inserter()
        return int(self._call("len", None).result["len"])

    def _batchers(self) -> list[Background]:
        """This client's writes to the table, through any of its handles."""
        return [batcher for batcher in self._connector.connection.batchers if batcher.table == self.name]

    def _inserter(self) -> Inserter:
        """This process's writer. Getting it raises what has gone wrong in the background."""
        connection = self._connector.connection
        inserter = connection.state(
            self._key, lambda: Inserter(connection, self.name, self._header("insert"), self._header("update"))
        )
        inserter.raise_failure()
        return inserter


class Samples(Source[Sample]):
    def __init__(
        self,
        replay: Replay,
        batch_size: int,
        beta: float | Callable[[], float],
        device: Any,
        connection: Connection,
        **fields: int,
    ) -> None:
        self.key = "replay", replay.name
        self._replay, self._connection = replay, connection
        self._header = replay._header("sample", count=integer("the batch size", batch_size), **fields)
        self._beta = beta if callable(beta) else number("beta", beta)
        self._delivery = connection.delivery(device)
        self._buffers = connection.state(("samples", replay.name), lambda: Buffers(keep=16))

    def is_slow(self, call: Call) -> bool:
        return self._delivery.slow or "frames" in call.result

    def advance(self, deadline: float | None) -> None:
        inserts = self._replay._inserter().inserts
        limited = self._replay._attach(deadline)["samples_per_insert"] is not None
        if limited and inserts.settled < inserts.taken:  # the batches that were asked for earlier may wait for these
            inserts.hurry()

    def request(self) -> Call:
        call = Call({**self._header, "beta": number("beta", self._beta()) if callable(self._beta) else self._beta})
        if (ahead := self._header.get("ahead", 0)) > 1:
            call.overtakes = ahead  # so that a quick learner's updates share a message
        return call

    def prepare(self, call: Call) -> Staged[Sample]:
        schema, count = schema_of(call.result["schema"], self._connection.io.session.limits), self._header["count"]
        framing = codec_for(schema, call.result.get("frames"), True)
        form = [*SAMPLE_INFO, *framing.columns]
        arrays, groups = framing.split(call.received[0], form, count, call.result.get("sections"))
        return self._stage(schema, arrays[:3] + framing.expanded(arrays[3:], groups, self._buffers.take))

    def _stage(self, schema: Schema, arrays: list[Array]) -> Staged[Sample]:
        ids, weights, chances, *columns = arrays
        info = _AS_TENSOR if schema.holds_tensors else _AS_ARRAY

        def build(revive: Revive) -> Sample:
            # Copies, because users keep these for long, and a view would pin the whole batch.
            own_weights, probabilities = revive(info, weights.copy()), revive(info, chances.copy())
            own_ids = leaves.to_tensor("<i8", ids.copy()) if leaves.is_tensor(own_weights) else ids.copy()
            return Sample(schema.build(columns, revive), own_ids, own_weights, probabilities)

        return self._delivery.stage(build)
