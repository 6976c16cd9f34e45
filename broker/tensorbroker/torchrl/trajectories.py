"""Sorts a collector's steps into trajectories, each of which has a stream for as long as it is open.

A trajectory is known by its `("collector", "traj_ids")`, and without those by its environment. Neither proves that two
batches follow each other: every collector counts from 0, a worker drops a batch when it is interrupted, and each
`env.rollout()` begins with a reset. So a trajectory goes on only if it also begins with what its last step led to.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

import tensorbroker as tb
from tensorbroker.torchrl.columns import Columns, Key, rows_of, tree_of

TRAJ_IDS, DONE = ("collector", "traj_ids"), ("next", "done")
INDEX, STEP_IDS = ("index",), ("step_ids",)
_ENV_INDEX = ("env_index",)  # A collector of asynchronous environments has this in place of the ids.
_NOT_CARRIED = {"done", "terminated", "truncated", "reward"}  # A step's own values of these are not its forerunner's.
_MOST_OPEN = 1 << 15  # Trajectories may be abandoned without an end, so the longest unused are forgotten.
_MOST_NAMESAKES = 16  # So many collectors may share a buffer, and number their trajectories alike.

_Carried = dict[Key, tuple[Any, Any]]
"""For each entry that is also under "next": its own bytes and those, with a row for each step."""


class _Open(NamedTuple):
    stream: Any
    led_to: dict[Key, int]  # These are the hashes of the last step's entries under "next".
    trusted: set[Key]  # These entries must pass from step to step: all, but for any that were seen not to.


class Trajectories:
    """The open trajectories of one buffer. Threads may write different ones at once, and a pickle has none."""

    def __init__(self, replay: tb.Replay, timeout: float | None) -> None:
        self._replay, self._timeout = replay, timeout
        self._open: OrderedDict[Hashable, list[_Open]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Trajectories, (self._replay, self._timeout)

    def write(self, columns: Columns, fields: Iterable[Key], envs: Any, priorities: Any, length: int) -> None:
        """Adds these fields of steps that are in order within each trajectory. `envs` has each step's environment."""
        if DONE not in columns and TRAJ_IDS not in columns:
            raise tb.Invalid(f"a table of windows must know where episodes end, but the steps have no {DONE}")
        if is_sample := INDEX in columns and STEP_IDS in columns:  # Each of its windows is a trajectory by itself.
            envs = np.cumsum(np.diff(columns[INDEX].numpy(), prepend=0) != 0)
            envs += np.cumsum(np.diff(columns[STEP_IDS].numpy(), prepend=0) <= 0)
        ids = _numbers(columns.get(TRAJ_IDS, columns.get(_ENV_INDEX)), envs)
        done = _numbers(columns.get(DONE), np.zeros(len(envs))).astype(bool)
        if ((order := np.lexsort((ids, envs))) != np.arange(len(order))).any():
            columns, ids, envs, done = rows_of(columns, order), ids[order], envs[order], done[order]
            priorities = None if priorities is None else priorities[order]
        cuts = np.flatnonzero((ids[1:] != ids[:-1]) | (envs[1:] != envs[:-1]) | done[:-1]) + 1
        stored, carried = {key: columns[key] for key in fields}, _carried(columns)
        for start, stop in pairwise([0, *cuts.tolist(), len(ids)]):
            name = None if is_sample else (TRAJ_IDS in columns, int(ids[start]))
            before = self._forerunner(name, carried, start)
            stream, trusted = (before.stream, before.trusted) if before else (self._replay.stream(), set(carried))
            stream.extend(
                tree_of(rows_of(stored, slice(start, stop))),
                last=bool(done[last := stop - 1]),
                priorities=None if priorities is None else _highest_ahead(priorities[start:stop], length),
                timeout=self._timeout,
            )
            others = [each for each in self._open.pop(name, ()) if each is not before][1 - _MOST_NAMESAKES :]
            if name and not done[last]:
                if last > start:  # Under n-step returns, say, "next" is not the following step.
                    trusted = {key for key, (own, led) in carried.items() if np.array_equal(led[last - 1], own[last])}
                others.append(_Open(stream, {key: _hash(led[last]) for key, (_, led) in carried.items()}, trusted))
            if others:
                self._open[name] = others
        with contextlib.suppress(KeyError):  # Another thread may be doing the same.
            while len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)

    def _forerunner(self, name: Hashable, carried: _Carried, step: int) -> _Open | None:
        """The newest open trajectory of this name that has led to a step."""
        hashes = {key: _hash(own[step]) for key, (own, _) in carried.items()}
        for before in self._open.get(name, [])[::-1]:
            if all(hashes.get(key) == before.led_to.get(key) for key in before.trusted):
                return before
        return None


def _numbers(column: Any, default: Any) -> Any:
    """One number for each step. Of several, as for each agent, it is the highest."""
    return default if column is None else column.reshape(len(column), -1).numpy().max(1)


def _carried(columns: Columns) -> _Carried:
    pairs = {key: (own, columns.get(("next", *key))) for key, own in columns.items() if key[-1] not in _NOT_CARRIED}
    return {
        key: (_bytes(own), _bytes(led))
        for key, (own, led) in pairs.items()
        if isinstance(own, torch.Tensor) and isinstance(led, torch.Tensor) and own.numel() and own.shape == led.shape
    }


def _bytes(column: Any) -> Any:
    return column.contiguous().view(-1).view(torch.uint8).view(len(column), -1).numpy()


def _hash(row: Any) -> int:
    return hash(row.tobytes())


def _highest_ahead(priorities: Any, length: int) -> Any:
    """For each step, the highest priority in the window that starts there, as far as these steps reach."""
    padded = np.concatenate([priorities, np.zeros(length - 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, length).max(1)
