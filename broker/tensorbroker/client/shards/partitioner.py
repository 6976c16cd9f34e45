"""Which shard gets which rows of a writer's batches.

In each lap, of as many rows as the table holds, every shard gets exactly its share. So the table fills before it
evicts, and evicts nearly in order. Within a lap the shard with the most left to get has its turn.

Steps go by episodes. A new one goes to the shard that has had the fewest steps, counting those of its open episodes
that are yet to come.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from tensorbroker.protocol.steps import LAST
from tensorbroker.wire import Array

_TURN_ROWS = 64  # Small inserts stay with one shard for this many rows, and so share their messages.
_TURN_INSERTS = 64  # A turn of images lasts this many inserts, as an image that two turns use is stored twice.
_PIECE = 256  # A batch of more rows than this is worth a message to another shard.
_TURNS_PER_LAP = 16  # Each shard has at least this many turns in a lap.
_MOST_OPEN = 1 << 17  # Beyond so many open episodes, the longest silent are forgotten.


class Partitioner:
    """What each shard has left to get in this lap, and whose turn it is. One thread at a time may use it."""

    def __init__(self, shares: Sequence[int], *, frames: bool, seed: int | None = None) -> None:
        self._shares, self._left, self._lap = shares, list(shares), sum(shares)
        finest = max(min(shares) // _TURNS_PER_LAP, 1)
        self._turn_rows, self._piece = finest if frames else min(finest, _TURN_ROWS), min(finest, _PIECE)
        # Writers that insert little must not all pick one shard.
        self._start = int(np.random.default_rng(seed).integers(len(shares)))
        self._current = self._rows = self._inserts = -1

    def deal(self, count: int, live: Sequence[int]) -> list[tuple[int, slice]]:
        """Runs of the `count` rows, in order, each with the index of its shard."""
        runs, start = [], 0
        if count >= 2 * self._lap:  # The first laps will be evicted at once, so their order does not matter.
            laps = count // sum(self._shares[index] for index in live) - 1
            for index in live:
                runs.append((index, slice(start, start + laps * self._shares[index])))
                start = runs[-1][1].stop
        pieces = min(math.ceil(count / self._piece), len(live))
        while start < count:
            in_turn = self._rows < self._turn_rows and self._inserts < _TURN_INSERTS and pieces == 1
            if not (in_turn and self._current in live and self._left[self._current]):
                self._next_turn(live)
            rows = min(count - start, math.ceil(count / pieces), self._left[self._current])
            runs.append((self._current, slice(start, start + rows)))
            self._left[self._current] -= rows
            self._rows, self._inserts, start = self._rows + rows, self._inserts + 1, start + rows
        return runs

    def _next_turn(self, live: Sequence[int]) -> None:
        if not any(self._left[index] for index in live):
            self._left = list(self._shares)
        left, count = self._left, len(self._left)
        self._current = max(live, key=lambda index: (left[index], (index + self._start) % count))
        self._rows = self._inserts = 0
        for index in set(range(count)).difference(live):  # A shard that is down must not get every row on its return.
            left[index] = min(left[index], left[self._current])


class EpisodePartitioner:
    """The shard of each open episode, and what each shard has had. One thread at a time may use it."""

    def __init__(self, count: int, seed: int | None) -> None:
        self._homes = OrderedDict[int, int]()
        self._steps, self._open, self._ended = [0] * count, [0] * count, 0
        self._ranks = np.random.default_rng(seed).permutation(count).tolist()  # Writers break their ties differently.

    def deal(self, marks: Array, live: Sequence[int]) -> list[tuple[int, Array]]:
        """The rows of each shard's steps. An episode leaves a shard only if that is down."""
        episodes, firsts, places, sizes = np.unique_all(marks[:, 0])
        ends, homes = np.bincount(places, marks[:, 1] & LAST), np.empty(len(episodes), np.int64)
        for nth in firsts.argsort().tolist():
            homes[nth] = self._place(int(episodes[nth]), int(sizes[nth]), bool(ends[nth]), live)
        for index in set(range(len(self._steps))).difference(live):  # It must not get every episode on its return.
            self._steps[index] = max(self._steps[index], min(self._steps[each] for each in live))
        return [(index, np.flatnonzero(homes[places] == index)) for index in set(homes.tolist())]

    def _place(self, episode: int, steps: int, ends: bool, live: Sequence[int]) -> int:
        if (home := self._homes.pop(episode, None)) is not None:
            self._open[home] -= 1
        if home is None or home not in live:
            usual = sum(self._steps) // max(self._ended, 1) + 1
            home = min(live, key=lambda index: (self._steps[index] + usual * self._open[index], self._ranks[index]))
        self._steps[home] += steps
        self._ended += ends
        if not ends:
            self._homes[episode] = home
            self._open[home] += 1
            if len(self._homes) > _MOST_OPEN:
                self._open[self._homes.popitem(last=False)[1]] -= 1
        return home
