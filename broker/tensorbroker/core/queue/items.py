"""A queue's items, indexed by who holds them and by version, so that no change has to scan them all."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator

from tensorbroker.core.blocks import Blocks
from tensorbroker.core.chores import Chores
from tensorbroker.core.queue.runs import Consumer, Run
from tensorbroker.core.watcher import Watched
from tensorbroker.protocol import Session

_INDEX_BYTES = 240  # An item may have a version, and so a dict, of its own.


class Items(Watched):
    """The items that are not yet acknowledged, in runs. Each run is either ready, or held by one consumer."""

    def __init__(self, blocks: Blocks, *, by_version: bool) -> None:
        self.runs: dict[int, Run] = {}  # The keys are their first ids.
        self.count = self.ready_count = self.payload = 0
        self.ready: OrderedDict[Run, None] = OrderedDict()
        self.held: dict[Session, dict[int | None, dict[int, Run]]] = {}
        self.held_since: dict[Session, float] = {}  # Each of those began to hold items, or last settled some, then.
        self.index_bytes = _INDEX_BYTES * by_version
        self._blocks, self._by_version = blocks, by_version
        self._versions: dict[int, dict[Run, None]] = {}  # These are the ready runs that have a version.

    def held_by(self, consumer: Consumer) -> dict[int, Run]:
        return self.held.get(consumer[0], {}).get(consumer[1], {})

    def count_held_by(self, session: Session) -> int:
        return sum(run.count for runs in self.held[session].values() for run in runs.values())

    def add(self, run: Run) -> None:
        self.runs[run.id] = run
        self.count += run.count
        self.payload += run.count * run.size
        self._make_ready(run)
        if run.form is not None:
            self._blocks.add(run)

    def first(self, most: int) -> Run:
        """The first ready run, which is cut if it has more items than that. It must be granted or removed next."""
        run = next(iter(self.ready))
        if run.count <= most:
            return run
        first = run.cut(most)
        self.runs[first.id], self.runs[run.id] = first, run
        self._blocks.split(first, run)
        for watcher in self.watchers:
            watcher.after_cut(first, run)
        return first

    def grant(self, count: int, consumer: Consumer) -> list[Run]:
        """Gives a consumer the first ready items. There must be at least one."""
        batch, held = [], self.held.setdefault(consumer[0], {}).setdefault(consumer[1], {})
        while count and self.ready:
            run = self.first(count)
            self._end_ready(run)
            held[run.id], run.holder = run, consumer
            batch.append(run)
            count -= run.count
        return batch

    def put_back(self, run: Run) -> None:
        """Makes a held run the first that is ready."""
        self._end_hold(run)
        self._make_ready(run)
        self.ready.move_to_end(run, last=False)

    def remove(self, run: Run) -> None:
        del self.runs[run.id]
        for watcher in self.watchers:
            watcher.after_remove(run)
        self.count -= run.count
        self.payload -= run.count * run.size
        if run.holder is None:
            self._end_ready(run)
        else:
            self._end_hold(run)
        if run.form is not None:
            self._blocks.remove(run)
        if not self.runs:  # A dict keeps the table of its greatest size until it is cleared.
            self.runs.clear()
            self.ready.clear()

    def older_than(self, version: int) -> Iterator[Run]:
        """The ready runs of earlier versions. Each must be removed before the next is asked for."""
        for older in [each for each in self._versions if each < version]:
            while runs := self._versions.get(older):
                yield runs.popitem()[0]

    def starting_at(self, item_id: int) -> Iterator[tuple[Run, int]]:
        """The items from this id on, in order, each as its run and its index there."""
        ids = sorted(self.runs)
        for run in map(self.runs.__getitem__, ids[max(bisect.bisect_right(ids, item_id) - 1, 0) :]):
            for index in range(max(item_id - run.id, 0), run.count):
                yield run, index

    def dispose(self, chores: Chores) -> None:
        """Frees the runs in steps. They go with the last dict that holds them."""

        def release(run: Run) -> int:
            self._blocks.remove(run)
            return run.nbytes

        self.held.clear()
        for index in *self._versions.values(), self.ready:
            chores.dispose(index)
        chores.dispose(self.runs, release)

    def _make_ready(self, run: Run) -> None:
        self.ready[run] = None
        self.ready_count += run.count
        if self._by_version and run.version is not None:
            self._versions.setdefault(run.version, {})[run] = None

    def _end_ready(self, run: Run) -> None:
        self.ready.pop(run, None)
        self.ready_count -= run.count
        if self._by_version and run.version is not None:
            self._versions[run.version].pop(run, None)
            if not self._versions[run.version]:
                del self._versions[run.version]

    def _end_hold(self, run: Run) -> None:
        assert run.holder is not None
        (session, iterator), run.holder = run.holder, None
        consumers = self.held[session]
        del consumers[iterator][run.id]
        if not consumers[iterator]:
            del consumers[iterator]
            if not consumers:
                del self.held[session]
                self.held_since.pop(session, None)
