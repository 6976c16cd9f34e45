"""The backend of a table that is spread over the brokers that its client lists."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Timeout, Unavailable
from tensorbroker.client.cluster import raise_any
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.replay.backend import Backend, form_of
from tensorbroker.client.replay.description import Description, Pace
from tensorbroker.client.shards.partitioner import EpisodePartitioner, Partitioner
from tensorbroker.client.shards.parts import TableParts
from tensorbroker.client.shards.sampler import Round, Sampler
from tensorbroker.client.shards.writer import ShardedWriter
from tensorbroker.images.codec import Allocate, Images
from tensorbroker.protocol import SHARD_SHIFT, Call, Settings, share_of
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Header, Limits, Schema, schema_of


class _ShardedDescription(Description):
    """It adds each shard's share of the table, and the partitioners, which are used under the backend's lock."""

    def __init__(self, settings: Settings, parts: TableParts) -> None:
        limits, count = parts.cluster.first.status.limits, len(parts.addresses)
        super().__init__(settings, parts.addresses[0], limits, parts.states[0].tuple_names)
        shares = [share_of(settings | {"shard": (index, count)}) for index in range(count)]
        self.shares = [Description(*each, limits) for each in zip(shares, parts.addresses, strict=True)]
        seed = settings.get("seed")
        self.partitioner = Partitioner(list(map(_room, self.shares)), frames=bool(settings["frames"]), seed=seed)
        self.episodes = EpisodePartitioner(count, seed)


class Shards(Backend[_ShardedDescription]):
    def __init__(self, connector: Connector, addresses: Sequence[Header]) -> None:
        self._cluster, self.connection = connector.cluster, connector.connection
        self._parts = TableParts(self._cluster, addresses)
        self._writer, self.states = ShardedWriter(self._parts), self._parts.states
        self.carrier = self._sampler = Sampler(self._parts)
        self._table: _ShardedDescription | None = None
        self._lock, self._rng = threading.Lock(), np.random.default_rng()

    def open(self, deadline: float | None, **fields: Any) -> Settings:
        return self._parts.open(deadline, **fields)

    def describe(self, deadline: float | None) -> _ShardedDescription:
        table, settings = self._table, self._parts.attach(deadline)
        if table is not None and settings == table.settings:
            return table
        with self._lock:
            # A description that another thread made meanwhile may have placed rows, which a new one would not count.
            if self._table is None or self._table is table or self._table.schema is None:
                self._table = _ShardedDescription(settings, self._parts)
                if self._table.is_seeded:
                    self._rng, self._sampler.rng = np.random.default_rng(settings["seed"]).spawn(2)
            return self._table

    def insert(
        self, table: _ShardedDescription, columns: list[Array], prioritized: bool, pace: Pace, deadline: float | None
    ) -> None:
        for shard in self._cluster.shards:  # All waits come first, so that a Timeout leaves no part of a batch behind.
            self._writer.await_credit(shard, self.states[shard.index].batcher(pace), deadline)
        live = [shard.index for shard in self._cluster.await_live(deadline)]
        with self._lock:
            dealt: Sequence[tuple[int, slice | Array]]
            if table.length:
                dealt = table.episodes.deal(columns[-1 - prioritized], live)
            else:
                dealt = table.partitioner.deal(len(columns[0]), live)
            for index, rows in dealt:
                own = [column[rows] for column in columns]
                self.states[index].add_rows(table.shares[index], own, prioritized, pace)

    def update(
        self, table: _ShardedDescription, fields: tuple[int, ...] | None, columns: list[Array], deadline: float | None
    ) -> None:
        # A shard skips and counts ids that are not its own.
        homes = (columns[0] >> SHARD_SHIFT).clip(0, len(self.states) - 1)
        shards = [self._cluster.shards[index] for index in np.flatnonzero(np.bincount(homes))]
        for shard in shards:
            self._writer.await_credit(shard, self.states[shard.index].updates, deadline)
        for shard in shards:
            state, own = self.states[shard.index], homes == shard.index
            if state.updates.has_credit() or shard.is_up():
                state.add_updates(table.shares[shard.index], fields, [column[own] for column in columns])
            else:
                self._writer.fail(
                    Unavailable(f"{shard} was down, and missed some {'' if fields else 'priority '}updates")
                )

    def flush(self, deadline: float | None, *, only_apart: bool = False) -> None:
        self._writer.flush(deadline, [state.updates for state in self.states] if only_apart else None)

    def catch_up(self, deadline: float | None) -> None:
        self._cluster.catch_up(deadline)

    def ask(self, shard: int, verb: str, deadline: float | None, **fields: Any) -> Call:
        header = {"op": f"replay.{verb}", **self._parts.addresses[shard], **fields}
        return self._cluster.shards[shard].connection.call(header, deadline=deadline)

    def raise_failure(self) -> None:
        self._writer.raise_refusal()

    def count(self) -> int:
        self.catch_up(None)
        self.raise_failure()
        self._parts.attach(None)
        answers = self._cluster.ask_live(lambda shard: self._parts.call(shard, "len", timeout=0), None).values()
        raise_any(answers, unless=Timeout)  # A shard that lacks the table times out.
        return sum(call.result.get("len", 0) for call in answers)

    def request(self, fields: Header) -> Call:
        return Round(fields)

    def is_outdated(self, call: Call) -> bool:
        assert isinstance(call, Round)
        return any(self.states[index].is_outdated(part) for index, part in call.parts.items())

    def is_slow(self, call: Call) -> bool:
        assert isinstance(call, Round)
        return "frames" in call.first_result or sum(value.size for value in call.received) >= CHUNK // 4

    def unpack(self, call: Call, allocate: Allocate) -> tuple[Schema, list[Array]]:
        assert isinstance(call, Round)
        return merge(call, self.connection.status.limits, self._rng, allocate)


def _room(share: Description) -> int:
    """How many items a shard holds, at least."""
    capacity, max_bytes = share.settings["capacity"], share.settings["max_bytes"]
    fit = max_bytes // max(share.schema.item_bytes, 1) if share.schema and max_bytes else None
    return int(min(filter(None, (capacity, fit)), default=1))


def merge(round: Round, limits: Limits, rng: np.random.Generator, allocate: Allocate) -> tuple[Schema, list[Array]]:
    """Joins the shards' parts in a random order, so that any slice of the batch is a sample of the whole table."""
    count, (codec, form) = round.header["count"], form_of(round.first_result, limits)
    schema, form = codec.schema, [INT64, FLOAT64, *form]
    merged = [allocate((count, *column.shape), column.dtype) for column in form]
    ids, masses, *columns = merged
    groups: list[list[Images]] = [[] for _ in codec.groups]
    places = rng.permutation(count)
    for part, value in zip(round.parts.values(), round.received, strict=True):
        if part.result["schema"] != schema.data:  # Two writers fixed the fields, each while the other's shard was down.
            schema.require(schema_of(part.result["schema"], limits))
        rows, places = places[: part.header["count"]], places[part.header["count"] :]
        arrays, images = codec.split(value, form, len(rows), part.result.get("sections"))
        for whole, array in zip(merged, arrays, strict=True):
            whole[rows] = array
        for group, earlier, new in zip(codec.groups, groups, images, strict=True):
            for field in group.fields:  # These are positions among this part's images, which follow the earlier parts'.
                columns[field][rows] += sum(len(other.numbers) for other in earlier)
            earlier.append(new)
    joined = [Images(*map(np.concatenate, zip(*pieces, strict=True))) for pieces in groups]
    weights = ((masses.min() / masses) ** round.header["beta"]).astype(np.float32)
    probabilities = (masses / sum(round.masses.values())).astype(np.float32)
    return schema, [ids, weights, probabilities, *codec.expanded(columns, joined, allocate)]
