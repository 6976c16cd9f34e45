"""A buffer's table in the broker: opening it, writing to it, drawing ahead from it, and its contents as bytes.

A request costs about as much as a small network's update, so one request draws several batches. SB3 expects a sample
to be of all that it has added, so nothing is drawn ahead from a small table, and batches are dropped once they have
missed a noticeable share of a larger one.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from tensorbroker.sb3.transitions import Rows, Transitions

DEFAULT_NAME = "experience"
_SMALL_TABLE = 1000  # Items.
_MOST_MISSED = 0.05  # This is a share of the table's items.
_MOST_BATCHES, _MOST_BYTES = 16, 1 << 20  # These bound one request.

_log = logging.getLogger("tensorbroker")


class Contents(NamedTuple):
    """A table as `replay.save` writes it, and the n-step transitions that its buffer had not yet sent."""

    file: bytes
    newest: Rows | None


class Table:
    """It connects at its first use. One thread owns it.

    `carried` are the contents that an unpickled buffer has brought along, until that first use.
    """

    def __init__(
        self, name: str | None, address: Any, namespace: str | None, capacity: int, transitions: Transitions
    ) -> None:
        self._name, self._address, self._namespace = name, address, namespace
        self._settings: dict[str, Any] = {"capacity": capacity, "like": transitions.like, "frames": transitions.frames}
        self._item_bytes = sum(item.nbytes for item in transitions.like.values())
        self._client: Any = None
        self._replay: tb.Replay | None = None
        self._stream: Any = None  # The table has been checked once there is a stream.
        self._ahead: _Ahead | None = None
        self._written = 0
        self.carried: Contents | None = None

    def __len__(self) -> int:
        return len(self._open())

    @property
    def is_unwritten(self) -> bool:
        """Whether this buffer has sent nothing since it was made, or since it emptied the table."""
        return not self._written

    def write(self, rows: Rows) -> None:
        replay, count = self._open(), len(rows["done"])
        if count == 1:  # A stream takes a single item in a third of the time.
            self._stream.add({name: column[0, ...] for name, column in rows.items()})
        else:
            replay.insert(rows)
        self._written += count

    def draw(self, count: int) -> Rows:
        """A batch, once the table holds any item."""
        replay = self._open()
        if self._ahead is None or not self._ahead.suits(count, self._written):
            self._drop_ahead()
            if (size := len(replay)) >= _SMALL_TABLE:
                batches = min(max(_MOST_BYTES // max(count * self._item_bytes, 1), 1), _MOST_BATCHES)
                self._ahead = _Ahead(replay, count, batches, size, self._written)
        if self._ahead is not None and (rows := self._ahead.take(self._written)) is not None:
            return rows
        self._drop_ahead()
        return dict(replay.sample(count).data)  # After `finish()` this raises, where an iterator only stops.

    def clear(self) -> None:
        """A table that this buffer has used keeps its settings, such as a seed. Any other is removed, to make way."""
        self._drop_ahead()
        self.carried, self._written = None, 0
        replay = self._connect()
        settings = None if self._stream is None else replay.settings
        replay.delete()
        if settings is not None:
            with contextlib.suppress(tb.Invalid):  # An actor has already made it again, without those settings.
                len(self._client.replay(replay.name, **settings))

    def save(self, newest: Rows | None) -> Contents:
        if self.carried is not None:
            return self.carried
        replay = self._open()
        with contextlib.suppress(tb.Finished):  # The steps that came too late must not cost the user all the others.
            replay.flush()
        with _scratch() as path:
            replay.save(path)
            return Contents(path.read_bytes(), newest)

    def replace(self, contents: Contents) -> None:
        """Puts the contents in place of the table's items. Whatever can be refused is, before those are removed."""
        replay = self._open(is_quiet=True)
        with contextlib.suppress(tb.Timeout):
            replay.sample(1, timeout=0)  # This raises if the run is finished.
        with _scratch() as path:
            path.write_bytes(contents.file)
            if size := len(replay):
                _log.warning("replay %r loses its %d transitions to those of a saved buffer", replay.name, size)
            self.clear()
            _load(replay, path, contents.newest)

    def _connect(self) -> tb.Replay:
        if self._replay is None:
            self._client = tb.connect(self._address, namespace=self._namespace)
            self._replay = self._client.replay(self._name or DEFAULT_NAME, **self._settings)
        return self._replay

    def _open(self, *, is_quiet: bool = False) -> tb.Replay:
        replay = self._connect()
        if self._stream is not None:
            return replay
        try:
            size = len(replay)
        except tb.Invalid as error:
            raise tb.Invalid(
                f"this model cannot use the table {replay.name!r}: {error}. Models share a table only if their "
                "buffer_size, spaces and n_steps are the same: give this one another name in replay_buffer_kwargs, or "
                "remove the table with model.replay_buffer.reset()"
            ) from None
        if self.carried is not None and size:
            _log.warning("replay %r holds %d transitions, so an unpickled buffer's are not added", replay.name, size)
        elif self.carried is not None:
            with _scratch() as path:
                path.write_bytes(self.carried.file)
                _load(replay, path, self.carried.newest)
        elif size and self._name is None and not is_quiet:
            _log.warning(
                "replay %r already holds %d transitions, and this model will train on them too; pass a name in "
                "replay_buffer_kwargs, to share a table on purpose or to have one of its own",
                *(replay.name, size),
            )
        self._stream, self.carried = replay.stream(), None
        return replay

    def _drop_ahead(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead = None


class _Ahead:
    """Batches of one size: those of the request in hand, and one more request on its way.

    Its clock is the number of items that the buffer has written. `_drawn` is the clock when the request in hand was
    made, and `_next_drawn` when the next one was.
    """

    def __init__(self, replay: tb.Replay, count: int, batches: int, size: int, written: int) -> None:
        self._count, self._most_missed = count, _MOST_MISSED * size
        self._requests = replay.batches(count * batches, prefetch=1)
        self._in_hand: list[Rows] = []
        self._drawn = self._next_drawn = written

    def suits(self, count: int, written: int) -> bool:
        drawn = self._drawn if self._in_hand else self._next_drawn
        return count == self._count and written - drawn <= self._most_missed

    def take(self, written: int) -> Rows | None:
        """The next batch, or None if the run is finished."""
        if not self._in_hand:
            if (sample := next(self._requests, None)) is None:
                return None
            self._drawn, self._next_drawn = self._next_drawn, written
            columns = (np.split(column, len(column) // self._count) for column in sample.data.values())
            self._in_hand = [dict(zip(sample.data, batch, strict=True)) for batch in zip(*columns, strict=True)]
        return self._in_hand.pop()

    def close(self) -> None:
        self._requests.close()


def _load(replay: tb.Replay, path: Path, newest: Rows | None) -> None:
    len(replay)  # A table that has been used takes none of the file's settings.
    replay.load(path)
    if newest is not None:
        replay.insert(newest, paced=False)
        replay.flush()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tensorbroker-sb3-") as folder:
        yield Path(folder, "replay.table")
