"""One writer's steps, in order. It holds no step back: it only marks each with its episode (`protocol/steps.py`)."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.client.connection import Connection
from tensorbroker.client.options import deadline_of
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.description import Description, Pace
from tensorbroker.client.replay.inputs import fitted, flags_of, is_list_of_steps, priorities_of
from tensorbroker.client.replay.state import TableState
from tensorbroker.protocol import integer
from tensorbroker.protocol.settings import require_prioritized
from tensorbroker.protocol.steps import LAST, SERIAL, SERIAL_ONE
from tensorbroker.wire import Array, Schema

_Steps = tuple[list[Array], Array | None, Array | None]
"""The columns of some steps with any priorities, which of them are last, and which are to be added."""


class _Place:
    """The marks that the next step of each environment will have, in one process. They change under the lock."""

    def __init__(self, state: TableState, envs: int) -> None:
        self.state, self.lock = state, threading.RLock()
        self.marks = np.zeros((envs, 2), np.int64)
        self.marks[:, 0] = state.new_episodes(envs) + np.arange(envs)
        self.queued: list[int] = []  # Its steps reach so far in each broker's queue of inserts, if that has a limiter.
        self.went_apart = False  # Its last steps went past other inserts, which the limiter held.

    def advanced(self, steps: int, last: Array | None, where: Array | None) -> tuple[Array, Array]:
        """The marks of the next so many steps of every environment, time first, and then of the steps after them."""
        marks = np.empty((steps + 1, *self.marks.shape), np.int64)
        marks[...], clock = self.marks, np.arange(steps + 1)[:, None] * SERIAL_ONE
        episodes, words = marks[..., 0], marks[..., 1]
        if last is not None and (ended := int(np.count_nonzero(last))):
            # Both an episode's number and the time at which it began only rise, so a running maximum carries them on.
            last, began = last.reshape(steps, -1), -words
            episodes[1:][last] = self.state.new_episodes(ended) + np.arange(ended)
            np.maximum.accumulate(episodes, out=episodes)
            np.copyto(began[1:], clock[1:], where=last)
            words[...] = (clock - np.maximum.accumulate(began)) & SERIAL
            words[:-1] |= last * LAST
        else:
            words[...] = (words + clock) & SERIAL
        return marks[:-1].reshape(-1, 2), marks[-1] if where is None else np.where(
            where[:, None], marks[-1], self.marks
        )


class Stream:
    """The steps of one environment, or of a vector of them, on their way to a table. Made by `replay.stream`.

    with replay.stream() as stream:
        stream.add({"obs": obs, "action": action, "reward": reward}, last=terminated or truncated)
    """

    def __init__(self, name: str, backend: Callable[[], Backend[Any]], num_envs: int | None) -> None:
        self._name, self._backend, self._closed = name, backend, False
        self._envs: tuple[int, ...] = () if num_envs is None else (integer("num_envs", num_envs),)
        self._places: dict[TableState, _Place] = {}  # A forked child has another state, and so starts afresh.
        self._usual: tuple[Connection, Description, _Place] | None = None  # The last step went this way.

    def add(
        self, step: Any, last: Any = False, priorities: Any = None, where: Any = None, *, timeout: float | None = None
    ) -> None:
        """Adds one step, which is copied and then sent in the background. With `num_envs`, all have that first axis.

        `last` marks an episode's final step. `where` picks the environments whose steps are added.
        """
        is_usual = priorities is None and where is None and (last is False or last is np.False_)
        if is_usual and self._usual is not None and self._add_usual(step, *self._usual):
            return
        self._write(step, 0, functools.partial(self._take_one, step, last, priorities, where), True, timeout)

    def extend(
        self, steps: Any, last: Any = None, priorities: Any = None, *, paced: bool = True, timeout: float | None = None
    ) -> None:
        """Adds a rollout or an episode: time first, then any `num_envs`.

        `last` is a flag for each step, or True for the final step alone. With `paced=False` the steps earn no samples.
        """
        if is_list_of_steps(steps):
            raise Invalid("extend takes one tree whose leaves have time first; stack these steps, or add each")
        self._write(steps, 1, functools.partial(self._take_many, steps, last, priorities), paced, timeout)

    def close(self) -> None:
        """Refuses further steps. It ends no episode, and those that were added go on in the background."""
        self._closed, self._usual = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorbroker stream to {quote(self._name)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_places": {}, "_usual": None}

    def _add_usual(self, step: Any, connection: Connection, table: Description, place: _Place) -> bool:
        """Adds a step of one environment in a third of the time, unless anything about it needs `_write`."""
        if connection.status.stopped or table.schema is None or (leaves := table.schema.take_exact(step)) is None:
            return False
        with place.lock:
            marks = place.marks
            if not place.state.add_joined(table, [*leaves, marks] if table.length else leaves, 1, False):
                return False
            marks[0, 1] = (marks.item(1) + SERIAL_ONE) & SERIAL
        return True

    def _write(
        self, tree: Any, times: int, take: Callable[[Description, Schema], _Steps], paced: bool, timeout: float | None
    ) -> None:
        if self._closed:
            raise Error("the stream is closed")
        backend, deadline = self._backend(), deadline_of(timeout)
        table, taken = fitted(backend, tree, times + len(self._envs), take, deadline)
        if table.schema is None or taken is None:
            return
        (columns, last, where), fields = taken, len(table.schema.columns)
        prioritized, state = len(columns) > fields, backend.states[0]
        place = self._places.get(state) or self._places.setdefault(state, _Place(state, *self._envs or (1,)))
        is_usual = table.joined_rows and not self._envs and len(backend.states) == 1
        self._usual = (backend.connection, table, place) if is_usual else None
        if table.length is None:
            backend.write(table, _picked(columns, where), prioritized, paced, deadline)
            return
        with place.lock:
            marks, after = place.advanced(len(columns[0]) // len(place.marks), last, where)
            columns.insert(fields, marks)
            if place.went_apart:  # The next steps must not arrive before those.
                backend.flush(deadline, only_apart=True)
            pace = backend.write(table, _picked(columns, where), prioritized, paced, deadline, place.queued)
            place.marks, place.went_apart = after, pace is Pace.APART  # After a Timeout, these stay as they were.
            if table.is_limited and not place.went_apart:
                place.queued = [each.inserts.queued for each in backend.states]

    def _take_one(
        self, step: Any, last: Any, priorities: Any, where: Any, table: Description, schema: Schema
    ) -> _Steps:
        shape, columns = self._columns(step, 0, priorities, table, schema)
        if last is False or last is np.False_ or last is None:
            last = None
        elif _is_one_flag(last):
            last = flags_of("last", last, ()).repeat(len(columns[0]))
        else:
            last = flags_of("last", last, shape)
        return columns, last, None if where is None else flags_of("where", where, shape)

    def _take_many(self, steps: Any, last: Any, priorities: Any, table: Description, schema: Schema) -> _Steps:
        shape, columns = self._columns(steps, 1, priorities, table, schema)
        if last is None:
            return columns, None, None
        if _is_one_flag(last):
            (final,), last = flags_of("last", last, ()), np.zeros(shape, bool)
            if final and not len(last):
                raise Invalid("last=True marks the final step, but there is none; an episode ends with a step")
            last[-1:] = final
        return columns, flags_of("last", last, shape), None

    def _columns(
        self, tree: Any, times: int, priorities: Any, table: Description, schema: Schema
    ) -> tuple[tuple[int, ...], list[Array]]:
        shape, columns = schema.take(tree, times + len(self._envs))
        if shape[times:] != self._envs:
            axis = "second" if times else "first"
            raise Invalid(f"the stream has num_envs={self._envs[0]}, but the {axis} axis of these has {shape[-1]:,}")
        if priorities is not None:
            require_prioritized(self._name, table.settings)
            columns.append(priorities_of(priorities, shape))
        return shape, columns


def _is_one_flag(given: Any) -> bool:
    return not isinstance(given, list | tuple) and not getattr(given, "ndim", 0)


def _picked(columns: list[Array], where: Array | None) -> list[Array]:
    return columns if where is None else [column[where] for column in columns]
