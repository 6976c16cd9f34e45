"""The handle of a replay table."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.handle import Handle, declare
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.prefetch import Batches
from tensorbroker.client.replay import saving
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.description import Description
from tensorbroker.client.replay.inputs import fitted, ids_of, priorities_of
from tensorbroker.client.replay.sample import Sample, SampleSource
from tensorbroker.client.replay.scan import Part, Scan
from tensorbroker.client.replay.state import TableState
from tensorbroker.client.replay.stream import Stream
from tensorbroker.protocol import Settings, integer
from tensorbroker.protocol.settings import require_prioritized
from tensorbroker.protocol.steps import require_steps
from tensorbroker.wire import Array, Header, Schema, header

MakeBackend = Callable[[Connector, Sequence[Header]], Backend[Any]]


class Replay(Handle):
    """A table of items, sampled uniformly or by priority, that evicts its oldest. Made by `client.replay`.

    with replay.batches(512) as batches:
        for sample in batches:
            replay.update_priorities(sample.ids, train(sample.data, sample.weights))
    """

    _kind = "replay"

    def __init__(
        self, connector: Connector, name: str, passed: Settings, like: Schema | None, make_backend: MakeBackend
    ) -> None:
        super().__init__(connector, name)
        passed = passed | {"like": like and like.data}
        names = {"tuple_names": like.tuple_names} if like and like.tuple_names else {}
        self._addresses = [
            declare(each, TableState, name, passed | {"shard": each.options.shard}) | names
            for each in (connector, *connector.others)
        ]
        self._address, self._make_backend = self._addresses[0], make_backend

    def insert(self, batch: Any, priorities: Any = None, *, paced: bool = True, timeout: float | None = None) -> None:
        """Adds a batch: a tree whose leaves share a first axis. It is copied, then sent in the background.

        Without priorities, its items get the highest that the table has lately been given. With `paced=False` they
        earn no samples, and the rate limiter never holds them.
        """
        backend, deadline = self._local(), deadline_of(timeout)
        table, columns = fitted(backend, batch, 1, functools.partial(self._take, batch, priorities), deadline)
        if columns is not None:
            backend.write(table, columns, priorities is not None, paced, deadline)

    def stream(self, num_envs: int | None = None) -> Stream:
        """A writer of steps, in order, from one environment or from a vector of `num_envs`."""
        return Stream(self.name, self._local, num_envs)

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sent in the background. Ids of evicted items are skipped and counted; of duplicates, the last wins."""
        backend, deadline = self._local(), deadline_of(timeout)
        backend.raise_failure()
        table = backend.describe(deadline)
        require_prioritized(self.name, table.settings)
        ids = ids_of(ids, backend, table)
        backend.update(table, None, [ids, priorities_of(priorities, ids.shape)], deadline)

    def update(self, ids: Any, fields: Any, *, timeout: float | None = None) -> None:
        """Overwrites some fields, in the background. `fields` is any part of the tree, with the axes of `ids`.

        Evicted ids and -1 are skipped; of duplicates, the last wins. Frames and ragged fields cannot be overwritten.
        """
        backend, deadline = self._local(), deadline_of(timeout)
        backend.raise_failure()
        if (table := backend.describe(deadline)).codec is None:
            backend.open(deadline)  # Another client may have fixed the fields since this one asked.
            table = backend.describe(deadline)
        ids = ids_of(ids, backend, table, any_shape=True)
        if table.codec is None:
            return  # The table is empty, so all of these have been evicted.
        try:
            shape, columns = table.codec.schema.take_part(fields, ids.ndim)
        except Invalid as error:
            if table.length and ids.ndim == 1:
                raise Invalid(f"{error}; to update whole windows, pass sample.step_ids") from None
            raise
        if shape != ids.shape:
            raise Invalid(f"the ids have shape {ids.shape}, but the fields of the update begin with {shape}")
        if refused := [table.codec.schema.names[field] for field in columns.keys() - table.codec.fixed]:
            raise Invalid(f"{quote(min(refused))} holds frames, text or ragged arrays, which cannot be overwritten")
        arrays = [ids := ids.reshape(-1), *columns.values()]
        if (is_padding := ids == -1).any():
            arrays = [array[~is_padding] for array in arrays]
        backend.update(table, tuple(columns), arrays, deadline)

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the broker has acknowledged every insert and update so far. After a `Timeout` they go on."""
        self._local().flush(deadline_of(timeout))

    def sample(self, batch_size: int, *, beta: float = 0.4, device: Any = None, timeout: float | None = None) -> Sample:
        """Draws a batch with replacement, once `min_size` and the rate limiter allow."""
        return SampleSource(self._local(), batch_size, beta, device).take(deadline_of(timeout))[0]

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
        return Batches(
            self._connector, lambda: SampleSource(self._local(), batch_size, beta, device, ahead), prefetch, timeout
        )

    def scan(self, batch_size: int, *, timeout: float | None = None) -> Iterator[Part]:
        """Every item that is here now, once and oldest first, `batch_size` at a time. It moves no rate limiter.

        Items that are evicted before their turn are left out. `timeout` is for each wait on the broker.
        """
        count = integer("the batch size", batch_size)
        return Scan(self._local(), timeout).parts(count)

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Writes the table to one file, which takes the place of any other only once it is whole."""
        saving.save(Scan(self._local(), timeout), Path(path))

    def load(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Adds the items of a saved table, unpaced.

        A table that nobody has used yet takes the file's settings, where this handle has passed none.
        """
        is_first_use = not self._connector.connection.resource(TableState, self.name).backends
        passed = header.loads(data, "the settings") if (data := self._address["settings"]) else {}
        saving.load(self._local(), passed, is_first_use, Path(path), timeout)

    @property
    def inserted(self) -> int:
        """How many items the table has ever taken, from all writers and on all shards. Evicted ones count too."""
        backend = self._local()
        backend.catch_up(None)
        backend.raise_failure()
        return sum(bounds.get("end", 0) for bounds in backend.bounds(None))

    def __len__(self) -> int:
        """With shards, these are the items of those that are up."""
        return self._local().count()

    def _take(self, batch: Any, priorities: Any, table: Description, schema: Schema) -> list[Array]:
        if table.length:
            require_steps(self.name, table.length, False)
        shape, columns = schema.take(batch)
        if priorities is not None:
            require_prioritized(self.name, table.settings)
            columns.append(priorities_of(priorities, shape))
        return columns

    def _open(self, deadline: float | None) -> Settings:
        return self._local().open(deadline)

    def _local(self) -> Backend[Any]:
        """What this process keeps for the table, and for the settings that this handle passed."""
        state, key = self._connector.connection.resource(TableState, self.name), self._address["settings"]
        backend: Backend[Any] | None = state.backends.get(key)
        return backend or state.backends.setdefault(key, self._make_backend(self._connector, self._addresses))
