"""A queue's items, indexed by who holds them and by version, so that no change has to scan them all."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from tensorbroker.core.chores import Chores
from tensorbroker.protocol import Session
from tensorbroker.wire import Value

Consumer = tuple[Session, int | None]

_INDEX_BYTES = 240  # An item may have a version, and so a dict, of its own.


@dataclass(slots=True, eq=False)
class Item:
    id: int
    value: Value
    version: int | None
    deliveries: int = 0
    holder: Consumer | None = None
    grant: int = 0  # The request with this id last got the item.


class Items(dict[int, Item]):
    """The items that are not yet acknowledged, by id and in order. Each is either ready, or held by one consumer."""

    def __init__(self, *, by_version: bool) -> None:
        self.ready: OrderedDict[int, Item] = OrderedDict()
        self.held: dict[Session, dict[int | None, dict[int, Item]]] = {}
        self.index_bytes = _INDEX_BYTES * by_version
        self._by_version = by_version
        self._versions: dict[int, dict[int, Item]] = {}  # These are the ready items that have a version.

    def held_by(self, consumer: Consumer) -> dict[int, Item]:
        return self.held.get(consumer[0], {}).get(consumer[1], {})

    def add(self, item: Item) -> None:
        self[item.id] = item
        self._make_ready(item)

    def grant(self, count: int, consumer: Consumer) -> list[Item]:
        """Gives a consumer the first ready items. There must be at least one."""
        batch, held = [], self.held.setdefault(consumer[0], {}).setdefault(consumer[1], {})
        for _ in range(min(count, len(self.ready))):
            item = self.ready.popitem(last=False)[1]
            self._unindex(item)
            held[item.id], item.holder = item, consumer
            batch.append(item)
        return batch

    def put_back(self, item: Item) -> None:
        """Makes a held item the first that is ready."""
        self._end_hold(item)
        self._make_ready(item)
        self.ready.move_to_end(item.id, last=False)

    def remove(self, item: Item) -> None:
        del self[item.id]
        if item.holder is None:
            del self.ready[item.id]
            self._unindex(item)
        else:
            self._end_hold(item)
        if not self:  # A dict keeps the table of its greatest size until it is cleared.
            self.clear()
            self.ready.clear()

    def older_than(self, version: int) -> Iterator[Item]:
        """The ready items of earlier versions. Each must be removed before the next is asked for."""
        for older in [each for each in self._versions if each < version]:
            while items := self._versions.get(older):
                yield items.popitem()[1]

    def dispose(self, chores: Chores) -> None:
        """Frees the items in steps. They go with the last dict that holds them."""
        self.held.clear()
        for index in *self._versions.values(), self.ready:
            chores.dispose(index)
        chores.dispose(self, lambda item: item.value.size)

    def _make_ready(self, item: Item) -> None:
        self.ready[item.id] = item
        if self._by_version and item.version is not None:
            self._versions.setdefault(item.version, {})[item.id] = item

    def _unindex(self, item: Item) -> None:
        if self._by_version and item.version is not None:
            self._versions[item.version].pop(item.id, None)
            if not self._versions[item.version]:
                del self._versions[item.version]

    def _end_hold(self, item: Item) -> None:
        assert item.holder is not None
        (session, iterator), item.holder = item.holder, None
        consumers = self.held[session]
        del consumers[iterator][item.id]
        if not consumers[iterator]:
            del consumers[iterator]
            if not consumers:
                del self.held[session]
