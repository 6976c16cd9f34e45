"""One version of some weights, as a broker or a relay holds it, and the parts of it that subscribers ask for."""

from collections.abc import Sequence

from tensorbroker.protocol.operations import list_of
from tensorbroker.wire import Header, Limits, Value
from tensorbroker.wire.codec import select

PUSH_LIMIT = 256 << 20
"""Larger versions are always fetched: PUB would pin several of them for each slow subscriber."""

Only = tuple[str, ...]
"""Top-level keys, sorted. An empty tuple stands for the whole tree."""

_MOST_PARTS = 32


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


class WeightsVersion:
    """With no stamp, it says that nothing is published. With no values, it is only the news of a version."""

    def __init__(
        self,
        limits: Limits,
        stamp: list[int] | None = None,
        values: Sequence[Value] = (),
        size: int = 0,
        keys: Only = (),
    ) -> None:
        self.stamp = stamp  # A stamp is a lineage and a version.
        self.values = values  # These are the tree and its meta.
        self.size = sum(value.size for value in values) or size
        self._limits, self._keys = limits, keys
        self._parts: dict[Only, Sequence[Value]] = {}

    def covers(self, only: Only) -> bool:
        """Whether it has the data of those keys. A relay downloads only the `keys` that its clients follow."""
        return bool(self.values) and (not self._keys or (bool(only) and set(only) <= set(self._keys)))

    def part(self, only: Only, *, mapped: bool = False) -> Sequence[Value]:
        """A subscriber who has the segment `mapped` gets the whole, since that costs nothing."""
        if not (only and self.values) or (mapped and self.values[0].segment):
            return self.values
        if only not in self._parts:
            if len(self._parts) >= _MOST_PARTS:
                self._parts.clear()
            self._parts[only] = select(self.values[0], only, self._limits), self.values[1]
        return self._parts[only]

    def notice(self, only: Only = ()) -> Header:
        part = self.part(only)
        return {"stamp": self.stamp, "size": sum(value.size for value in part) if part else self.size}
