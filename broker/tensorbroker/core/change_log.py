"""What the core reports of each change. These classes keep nothing; the journal's subclasses write it to disk."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tensorbroker.core.effects import Announce, Answer, Effect
from tensorbroker.protocol.server_session import Request
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.value import Value

AnyResource = TypeVar("AnyResource")  # Resources import this module, so it cannot name their class.
EntryKey = str | int


class Stored(NamedTuple):
    """A queue's item, a store's entry or a version of weights."""

    info: Any
    values: Sequence[Value]


class Changes:
    """Takes the changes to one resource's data. A table reports items, and the other kinds report entries by key."""

    def store(self, key: EntryKey, stored: Stored) -> None: ...

    def drop(self, keys: Iterable[EntryKey]) -> None: ...

    def insert(self, columns: list[Array], masses: Array | None) -> None: ...

    def reprioritize(self, numbers: Array, masses: Array) -> None: ...


class ChangeLog(Generic[AnyResource]):
    """Takes the changes of a whole broker, and queues the effects that are ready to be sent."""

    def __init__(self) -> None:
        self.effects: deque[Effect] = deque()
        self._ignored = Changes()

    def of(self, resource: AnyResource) -> Changes:
        """Where the request in hand reports a change to a resource."""
        return self._ignored

    def require_room(self, request: Request, now: float) -> None:
        """Raises, before a write is applied, if it could not be kept."""

    def defined(self, resource: AnyResource) -> None:
        """A table or a queue was created, or a table's fields were fixed."""

    def removed(self, resource: AnyResource) -> None: ...

    def finished(self, namespace: str, finished: bool) -> None:
        """A namespace's run has ended, or has begun anew."""

    def emit(self, effect: Answer | Announce) -> None:
        """Passes an effect on, once the changes that it reveals are safe."""
        self.effects.append(effect)

    def stats(self) -> dict[str, Any] | None:
        return None
