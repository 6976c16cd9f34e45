"""One version of some weights, as a broker or a relay holds it, and the parts of it that subscribers ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorbroker.protocol.operations import list_of
from tensorbroker.wire import Header, Limits, Value
from tensorbroker.wire.delta import WORTH, Delta
from tensorbroker.wire.selection import select

PUSH_LIMIT = 256 << 20  # Larger versions are always fetched: PUB would pin several of them for each slow subscriber.

Only = tuple[str, ...]  # Top-level keys, sorted. An empty tuple stands for the whole tree.

_MOST_PARTS = 32
_MOST_LINKS = 64
_BLOCK_COST = 8 << 10  # Patching a block takes as long as a link of 1 Gbit/s takes for so many bytes.
_FREE_BLOCKS = 2048  # So few take no time worth saving.


def only_of(header: Header) -> Only:
    return tuple(sorted(set(list_of(str, header, "only"))))


def is_new(stamp: Sequence[int] | None, have: Sequence[int] | None, min_version: int = 1) -> bool:
    """Whether a client that has the version `have` lacks the version `stamp`, and would accept it.

    A stamp is a lineage and a version number. The broker, relays and subscribers all decide with this one rule.
    """
    return stamp is not None and stamp[1] >= max(min_version, 1) and list(stamp) != list(have or ())


def needs_data(stamp: Sequence[int] | None, fetch: Header) -> bool:
    """Whether the answer to a fetch carries a version's data: the client's target lacks it, and so does its cache."""
    return is_new(stamp, fetch.get("have"), fetch["min_version"]) and is_new(stamp, fetch.get("held"))


class Link:
    """The delta that leads from the version with the stamp `base` to the next."""

    def __init__(self, base: Sequence[int], delta: Delta) -> None:
        self.base, self.delta = list(base), delta
        self.size = delta.value.size + len(delta.layout) + 3 * delta.rows.nbytes  # This is the memory that it holds.
        self._parts: dict[Only, Value] = {(): delta.value}

    def part(self, only: Only) -> Value:
        if only not in self._parts:
            if len(self._parts) >= _MOST_PARTS:
                self._parts = {(): self.delta.value}
            self._parts[only] = self.delta.select(only)
        return self._parts[only]


def recent(links: Sequence[Link], room: float) -> list[Link]:
    """The newest links that fit in so many bytes."""
    kept: list[Link] = []
    for link in reversed(links[-_MOST_LINKS:]):
        if (room := room - link.size) < 0:
            break
        kept.append(link)
    return kept[::-1]


@dataclass(eq=False)
class WeightsVersion:
    """With no stamp, it says that nothing is published. With no values, it is only the news of a version."""

    limits: Limits
    stamp: list[int] | None = None  # A stamp is a lineage and a version.
    values: Sequence[Value] = ()  # These are the tree and its meta.
    size: int = 0
    keys: Only = ()
    links: Sequence[Link] = ()  # These lead, one after the other, from earlier versions to this one.

    def __post_init__(self) -> None:
        self.size = sum(value.size for value in self.values) or self.size
        self._parts: dict[Only, Sequence[Value]] = {}

    def covers(self, only: Only) -> bool:
        """Whether it has the data of those keys. A relay downloads only the `keys` that its clients follow."""
        return bool(self.values) and (not self.keys or (bool(only) and set(only) <= set(self.keys)))

    def part(self, only: Only, *, mapped: bool = False) -> Sequence[Value]:
        """A subscriber who has the segment `mapped` gets the whole, since that costs nothing."""
        if not (only and self.values) or (mapped and self.values[0].segment):
            return self.values
        if only not in self._parts:
            if len(self._parts) >= _MOST_PARTS:
                self._parts.clear()
            self._parts[only] = select(self.values[0], only, self.limits), self.values[1]
        return self._parts[only]

    def push(self, only: Only) -> tuple[Header, Sequence[Value]] | None:
        """What PUB sends to those who want the data of these keys, or None if they get only the notice.

        A version that came as a delta is fetched, since only then does each subscriber say which base it has.
        """
        notice = self.notice(only)
        is_pushed = self.covers(only) and notice["size"] <= PUSH_LIMIT and not self.links
        return (notice, self.part(only)) if is_pushed else None

    def answer(self, fetch: Header, *, mapped: bool) -> tuple[Header, Sequence[Value]]:
        """The reply to a fetch that needs data: the deltas from its `base` if they are worth it, or else the whole."""
        only, bases = only_of(fetch), [link.base for link in self.links]
        notice = self.notice(only)
        if fetch.get("stream"):
            notice["stream"] = True
        elif not mapped and fetch.get("base") in bases:
            first = bases.index(fetch["base"])
            if deltas := _chain(self.links[first:], only, notice["size"]):
                return notice | {"bases": bases[first:]}, [*deltas, self.values[1]]
        return notice, self.part(only, mapped=mapped)

    def notice(self, only: Only = ()) -> Header:
        part = self.part(only)
        return {"stamp": self.stamp, "size": sum(value.size for value in part) if part else self.size}


def _chain(links: Sequence[Link], only: Only, whole_size: int) -> list[Value] | None:
    """The links' deltas, unless the whole would come sooner. A long chain of many small tensors is slow to apply."""
    cost = max(sum(len(link.delta.rows) for link in links[1:]) - _FREE_BLOCKS, 0) * _BLOCK_COST
    if cost > WORTH * links[-1].delta.whole_size:
        return None
    deltas = [link.part(only) for link in links]
    return deltas if sum(delta.size for delta in deltas) <= WORTH * whole_size else None
