"""The handle of a replay table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.client.handle import Handle, declare
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.prefetch import Batches
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.sample import Sample, SampleSource
from tensorbroker.client.replay.state import TableState
from tensorbroker.images.codec import hint_at_frames
from tensorbroker.protocol import Settings, integer
from tensorbroker.protocol.settings import check_priorities, require_prioritized
from tensorbroker.wire import FLOAT64, INT64, Array, Header, leaves
from tensorbroker.wire.schema import infer

MakeBackend = Callable[[Connector, Sequence[Header]], Backend[Any]]


class Replay(Handle):
    """A table of items, sampled uniformly or by priority, that evicts its oldest. Made by `client.replay`.

    with replay.batches(512) as batches:
        for sample in batches:
            replay.update_priorities(sample.ids, train(sample.data, sample.weights))
    """

    _kind = "replay"

    def __init__(self, connector: Connector, name: str, passed: Settings, make_backend: MakeBackend) -> None:
        super().__init__(connector, name)
        connectors = connector, *connector.others
        self._addresses = [
            declare(each, TableState, name, passed | {"shard": each.options.shard}) for each in connectors
        ]
        self._address, self._make_backend = self._addresses[0], make_backend

    def insert(self, batch: Any, priorities: Any = None, *, timeout: float | None = None) -> None:
        """Adds a batch: a tree whose leaves share a first axis. It is copied, then sent in the background.

        Without priorities, its items get the highest that the table has lately been given.
        """
        backend, deadline = self._local(), deadline_of(timeout)
        backend.raise_failure()
        while True:
            table = backend.describe(deadline)
            schema = table.schema or infer(batch, backend.connection.status.limits, batched=True)
            count, columns = schema.take(batch)
            if priorities is not None:
                require_prioritized(self.name, table.settings)
                columns.append(_priorities(priorities, count))
            if table.schema is not None:
                break
            backend.open(deadline, schema=schema.data)  # The first batch is sound, so it may fix the table's fields.
        if not (backend.states[0].hinted or table.images):
            backend.states[0].hinted = True
            hint_at_frames(self.name, schema)
        backend.insert(table, columns, priorities is not None, deadline)

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sent in the background. Ids of evicted items are skipped and counted; of duplicates, the last wins."""
        backend, deadline = self._local(), deadline_of(timeout)
        backend.raise_failure()
        table = backend.describe(deadline)
        require_prioritized(self.name, table.settings)
        ids = _ids(ids, backend.states[0].sampled_ids, table.settings["capacity"] or 1 << 24)
        backend.update(table, ids, _priorities(priorities, len(ids)), deadline)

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

    def __len__(self) -> int:
        """With shards, these are the items of those that are up."""
        return self._local().count()

    def _open(self, deadline: float | None) -> Settings:
        return self._local().open(deadline)

    def _local(self) -> Backend[Any]:
        """What this process keeps for the table, and for the settings that this handle passed."""
        state, key = self._connector.connection.resource(TableState, self.name), self._address["settings"]
        backend: Backend[Any] | None = state.backends.get(key)
        return backend or state.backends.setdefault(key, self._make_backend(self._connector, self._addresses))


def _ids(given: Any, sampled: Array | None, capacity: int) -> Array:
    """No item's id fits 32 bits. Ids that were widened again are told from made-up ones by their low bits."""
    ids = _vector("ids", given, "iu", None)
    if len(ids) and (ids.itemsize < INT64.nbytes or _are_low_bits(int(ids[0]), sampled, capacity)):
        raise Invalid(
            f"these ids ({ids.dtype}) have lost their high bits, and so name no item; JAX narrows integers to 32 bits, "
            "so keep the int64 ids of a sample out of it"
        )
    return ids.astype(INT64.dtype, copy=False)


def _are_low_bits(number: int, sampled: Array | None, within: int) -> bool:
    if sampled is None or not 1 << 16 < abs(number) < 1 << 32:
        return False
    return bool((np.abs((sampled - number).astype(np.int32)) <= within).any())


def _priorities(given: Any, count: int) -> Array:
    priorities = _vector("priorities", given, "fiu", count).astype(FLOAT64.dtype, copy=False)
    if count:
        check_priorities(priorities)
    return priorities


def _vector(name: str, given: Any, kinds: str, count: int | None) -> Array:
    """A checked column, from a list, an array or a tensor on any device."""
    if type(given) is not np.ndarray:
        if leaves.is_tensor(given):
            given = given.detach().cpu()
            given = (given.double() if given.is_floating_point() else given).numpy()
        try:
            given = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Invalid(f"{name} must be a list, an array or a tensor of numbers: {error}") from None
    if given.dtype.kind not in kinds and given.size:
        raise Invalid(f"{name} must be {'numbers' if 'f' in kinds else 'integers'}, not {given.dtype}")
    vector: Array = given[:, 0] if given.shape[1:] == (1,) else given
    if vector.ndim != 1 or count not in (None, len(vector)):
        raise Invalid(f"{name} has shape {given.shape}, but must have shape ({'n' if count is None else count},)")
    return vector
