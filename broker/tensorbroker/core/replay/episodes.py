"""Which steps of a table follow each other, and which windows each new step completes.

Every slot has its step's mark (`protocol/steps.py`), and a link to the slot of the next step of its episode. A step
that has no successor links to itself. Steps are evicted oldest first, so a window is whole while its start is there.
Every open episode remembers the numbers of its last `length` steps, so nothing is ever searched for.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorbroker.core.budget import Account
from tensorbroker.core.replay.ring import spans
from tensorbroker.protocol import Session
from tensorbroker.protocol.steps import INDEX_SHIFT, LAST, SERIAL, SERIAL_ONE
from tensorbroker.wire import Array

_ROW_OVERHEAD = 160  # Beside its recent steps, an open episode takes about so many bytes.
_SPARED = 1024  # Up to so many open episodes outlive their steps, and so keep their place in the stride.
_NOBODY = 0  # This stands for the writer of an episode that the journal brought back.
_OPEN = np.dtype([("episode", "i8"), ("serial", "i8"), ("index", "i8"), ("writer", "i8")])

Writers = Sequence[tuple[Session, int]]
"""Who added some steps: each client in turn, with its count of them. Steps that the journal brings back have none."""


class Runs(NamedTuple):
    """Some new steps, sorted into runs of consecutive ones. Nothing has changed until they are linked."""

    order: Array  # These are the steps' places in their insert.
    marks: Array
    heads: Array  # Each run begins here among the sorted steps, and the last entry is their count.
    held: Array  # Each run's episode is open in this row, or else it is 0.
    continued: Array  # This is the same row, but 0 unless the run goes on from where that episode had come.
    stays_open: Array


class Episodes:
    """The marks and links of the slots, and a row for each open episode. Row 0 stands for an episode with no past."""

    BYTES_PER_SLOT = 20

    def __init__(self, slots: int, length: int, stride: int, pad: bool, account: Account) -> None:
        self.length, self.pad, self._stride, self._slots, self._account = length, pad, stride, slots, account
        self.marks = np.empty((slots, 2), np.int64)
        self.ended = self.longest = 0  # So many episodes have ended, and the longest of them had so many steps.
        self._next = np.empty(slots, np.int32 if slots < 1 << 31 else np.int64)
        self._rows: dict[int, int] = {}
        self._free: list[int] = []
        self._row_bytes = 8 * length + _ROW_OVERHEAD
        self._open = np.zeros(1, _OPEN)  # The serial number and the index are those that the next step will have.
        self._recent = np.full((1, length), -1)  # The step with index i has its number at i % length.
        self._writers: dict[int, Session] = {}  # The keys are their ids in Python.

    def count_open(self, first: int) -> int:
        self._close_abandoned(first)
        return len(self._rows)

    def walk(self, starts: Array) -> Array:
        """The slots of the windows that start at these, a row for each. One that is cut short repeats its last."""
        slots = np.empty((self.length, len(starts)), self._next.dtype)
        slots[0], take = starts, self._next.take
        before, *others = slots
        for step in others:
            before = take(before, None, step, "clip")
        return slots.T.astype(np.int64, order="C")

    def has_room_for(self, steps: int) -> bool:
        """Whether the memory limit would allow each of so many steps to open an episode."""
        return (steps + len(self._open)) * self._row_bytes <= self._account.budget.free

    def sort(self, marks: Array, first: int, *, promised: bool) -> Runs:
        """Plans an insert, and makes room for the episodes that it leaves open. `first` is the table's oldest step.

        It may raise at the memory limit, unless the steps have been `promised` a place.
        """
        order = marks[:, 0].argsort(kind="stable")
        marks = marks.take(order, axis=0)
        episodes, words = marks.T
        is_other = np.ones(len(marks) + 1, bool)
        np.not_equal(episodes[1:], episodes[:-1], out=is_other[1:-1])
        is_head = is_other.copy()
        is_head[1:-1] |= (words[:-1] + SERIAL_ONE) & (SERIAL | LAST) != words[1:] & SERIAL
        heads = np.flatnonzero(is_head)
        stays_open = is_other[heads[1:]] & (words[heads[1:] - 1] & LAST == 0)
        keys = episodes[heads[:-1]].tolist()
        held = self._find(keys)
        if np.count_nonzero(stays_open & (held == 0)) > len(self._free):
            self._close_abandoned(first)
            held = self._find(keys)
            self._grow(int(np.count_nonzero(stays_open & (held == 0))), promised)
        goes_on = is_other[heads[:-1]] & (self._open["serial"][held] == words[heads[:-1]] & SERIAL)
        return Runs(order, marks, heads, held, held * goes_on, stays_open)

    def link(self, runs: Runs, start: int, first: int, writers: Writers) -> Array:
        """Takes steps that are numbered from `start`, and returns the starts of the windows that they complete."""
        length, stride, words, steps = self.length, self._stride, runs.marks[:, 1], np.arange(len(runs.order))
        heads, sizes = runs.heads[:-1], np.diff(runs.heads)
        ranks = steps - heads.repeat(sizes)
        begins = np.where(runs.continued, self._open["index"][runs.continued], (words[heads] >> INDEX_SHIFT).clip(0))
        indices, pasts = begins.repeat(sizes) + ranks, runs.continued.repeat(sizes) * length
        numbers: Array = runs.order + start

        def earlier(steps: Array, by: Array | int) -> Array:
            """The numbers of the steps that came so long before these, or -1 where there were none."""
            remembered = self._recent.take(pasts[steps] + (indices[steps] - by) % length)
            return np.where(ranks[steps] >= by, numbers[np.maximum(steps - by, 0)], remembered)

        self._write(runs, indices, start)
        if length > 1:
            before = earlier(steps, 1)
            live = before >= first
            self._next[before[live] % self._slots] = numbers[live] % self._slots
        starts = earlier(steps if stride == 1 else np.flatnonzero((indices + 1 - length) % stride == 0), length - 1)
        if len(ends := np.flatnonzero(words & LAST)):
            self.ended, self.longest = self.ended + len(ends), max(self.longest, int(indices[ends].max()) + 1)
            if self.pad:
                starts = np.concatenate([starts, earlier(*self._cut_short(ends, indices[ends], ranks[ends], pasts))])
        self._remember(runs, numbers, indices, writers)
        return starts[starts >= first]

    def _write(self, runs: Runs, indices: Array, start: int) -> None:
        stored = np.empty_like(runs.marks)
        stored[runs.order, 0] = runs.marks[:, 0]
        wrapped = indices % (max((1 << 30) // self._stride, 1) * min(self._stride, 1 << 30))  # This keeps the phase.
        stored[runs.order, 1] = runs.marks[:, 1] & (SERIAL | LAST) | wrapped << INDEX_SHIFT
        for slots, rows in spans(start, start + len(stored), self._slots):
            self.marks[slots], self._next[slots] = stored[rows], np.arange(slots.start, slots.stop)

    def _cut_short(self, ends: Array, indices: Array, ranks: Array, pasts: Array) -> tuple[Array, Array]:
        """For each window that one of these last steps cuts short: that step, and how long before it the start is."""
        nearest, farthest = indices % self._stride, np.minimum(np.where(pasts[ends], indices, ranks), self.length - 2)
        counts = ((farthest - nearest) // self._stride + 1).clip(0)
        nth = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return ends.repeat(counts), nearest.repeat(counts) + nth * self._stride

    def _remember(self, runs: Runs, numbers: Array, indices: Array, writers: Writers) -> None:
        """Notes how far each episode has come, and forgets those that have ended."""
        tails, rows, sizes = runs.heads[1:] - 1, runs.held.copy(), np.diff(runs.heads)
        episodes, words = runs.marks.take(tails, axis=0).T
        if len(fresh := np.flatnonzero(runs.stays_open & (runs.continued == 0))):
            for run, episode in zip(fresh.tolist(), episodes[fresh].tolist(), strict=True):
                rows[run] = self._rows[episode] = int(rows[run]) or self._free.pop()
            self._recent[rows[fresh]] = -1
        if not runs.stays_open.all():
            self._close(np.setdiff1d(rows, [0, *rows[runs.stays_open]]))
            rows *= runs.stays_open
        kept = np.flatnonzero(np.where(rows, tails - self.length, len(numbers)).repeat(sizes) < np.arange(len(numbers)))
        self._recent[rows.repeat(sizes)[kept], indices[kept] % self.length] = numbers[kept]
        states = np.empty(len(rows), _OPEN)
        states["episode"], states["serial"] = episodes, (words + SERIAL_ONE) & SERIAL
        states["index"], states["writer"] = indices[tails] + 1, self._enroll(writers, runs.order[tails])
        self._open[rows] = states
        if len(self._writers) > 2 * len(self._open) + _SPARED:
            self._close_abandoned(0)

    def _enroll(self, writers: Writers, steps: Array) -> Array | int:
        """The ids of the writers of some steps."""
        self._writers |= {id(writer): writer for writer, _ in writers}
        if len(writers) <= 1:
            return id(writers[0][0]) if writers else _NOBODY
        return np.repeat([id(writer) for writer, _ in writers], [count for _, count in writers])[steps]

    def _find(self, episodes: list[int]) -> Array:
        find = self._rows.get
        return np.array([find(episode, 0) for episode in episodes], np.int64)

    def _close(self, rows: Array) -> None:
        for episode in self._open["episode"][rows].tolist():
            del self._rows[episode]
        self._free += rows.tolist()

    def _close_abandoned(self, first: int) -> None:
        """Forgets the episodes of writers that are gone for good, and some of those that have no step left."""
        rows = np.fromiter(self._rows.values(), np.int64, len(self._rows))
        states = self._open[rows]
        is_evicted = self._recent[rows, (states["index"] - 1) % self.length] < first
        is_evicted &= (states["writer"] == _NOBODY) | (len(rows) > _SPARED)
        is_abandoned = np.isin(states["writer"], [key for key, writer in self._writers.items() if writer.dismissed])
        self._close(rows[is_evicted | is_abandoned])
        left = set(states["writer"][~(is_evicted | is_abandoned)].tolist())
        self._writers = {key: writer for key, writer in self._writers.items() if key in left}

    def _grow(self, needed: int, promised: bool) -> None:
        """Leaves so many rows free, and a good share of all, so that the abandoned are seldom looked for."""
        size, account = len(self._open), self._account
        if (added := max(needed, size // 2) - len(self._free)) > 0:
            if not promised:
                account.budget.require(added * self._row_bytes, f"the next {added:,} open episodes of {account.owner}")
            account.charge(added * self._row_bytes)
            self._open = np.concatenate([self._open, np.zeros(added, _OPEN)])
            self._recent = np.concatenate([self._recent, np.full((added, self.length), -1)])
            self._free += range(size, size + added)
