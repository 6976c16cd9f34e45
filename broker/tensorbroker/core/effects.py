"""What leaves the core: the messages that it asks the server to send, and its report of each change.

The change log here keeps nothing. The journal's subclasses write it to disk.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tensorbroker.core.removals import Removal
from tensorbroker.protocol import Meter, Reply, Request, WeightsVersion
from tensorbroker.wire import Array, Value

AnyResource = TypeVar("AnyResource")  # Resources import this module, so it cannot name their class.
EntryKey = str | int


class Answer(NamedTuple):
    request: Request
    reply: Reply


class Upload(NamedTuple):
    request: Request
    again: bool  # The client must send the whole request again, and not only its values.


class Announce(NamedTuple):
    name: tuple[str, str]  # This names a namespace, and some weights in it.
    version: WeightsVersion
    pushes: Meter  # The server counts the version here if it pushes the data to anyone.


class Removed(NamedTuple):
    removal: Removal
    tick: int


Effect = Answer | Upload | Announce | Removed


class Stored(NamedTuple):
    """A queue's item, a store's entry or a version of weights."""

    info: Any
    values: Sequence[Value]


class Changes:
    """Takes the changes to one resource's data. A table reports items, and the other kinds report entries by key."""

    def store(self, key: EntryKey, stored: Stored) -> None: ...

    def patch(self, key: EntryKey, stored: Stored, delta: Value) -> None:
        """`store`, for an entry whose first value a delta has made from the one before."""
        self.store(key, stored)

    def drop(self, keys: Iterable[EntryKey]) -> None: ...

    def insert(self, columns: list[Array], masses: Array | None) -> None: ...

    def reprioritize(self, numbers: Array, masses: Array) -> None: ...

    def assign(self, numbers: Array, columns: dict[int, Array]) -> None: ...


class ChangeLog(Generic[AnyResource]):
    """Takes the changes of a whole broker, and queues the effects that are ready to be sent."""

    keeps_values = False  # It holds on to each value that it is given, until that is dropped.

    def __init__(self) -> None:
        self.effects: deque[Effect] = deque()
        self._ignored = Changes()

    def of(self, resource: AnyResource) -> Changes:
        """Where the request in hand reports a change to a resource."""
        return self._ignored

    def require_room(self, request: Request, now: float) -> None:
        """Raises, before a write is applied or a resource is created, if that could not be kept."""

    def defined(self, resource: AnyResource) -> None:
        """A table or a queue was created, or a table's fields were fixed, or a queue was finished."""

    def removed(self, resource: AnyResource) -> None:
        """All that was reported of a resource is gone. It takes a new origin before it reports anything more."""

    def remember(self, removed: Removed, forgotten: Removal | None) -> None:
        """The log of removals has gained one, and may have lost another."""

    def finished(self, namespace: str, finished: bool) -> None:
        """A namespace's run has ended, or has begun anew."""

    def progressed(self, partial: Answer) -> None:
        """A request that is still open has been applied in part. Its retry must find this reply, and go on from it."""

    def emit(self, effect: Answer | Announce) -> None:
        """Passes an effect on, once the changes that it reveals are safe."""
        self.effects.append(effect)

    def stats(self) -> dict[str, Any] | None:
        return None
