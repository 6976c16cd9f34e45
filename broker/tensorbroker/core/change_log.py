"""What the core tells of each change, for a journal to keep. This one keeps nothing, and holds nothing back."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbroker.protocol.server_session import Reply, Request
from tensorbroker.protocol.weights_version import WeightsVersion
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.value import Value

if TYPE_CHECKING:
    from tensorbroker.core.namespace import Namespace
    from tensorbroker.core.resource import Resource
    from tensorbroker.core.weights import Weights

EntryKey = str | int


class Stored(NamedTuple):
    """A queue's item, a store's entry or a version of weights."""

    info: Any
    values: Sequence[Value]


class Answer(NamedTuple):
    request: Request
    reply: Reply


class Upload(NamedTuple):
    request: Request
    again: bool


class Announce(NamedTuple):
    weights: "Weights"
    version: WeightsVersion


class Removed(NamedTuple):
    namespace: str
    kind: str | None  # None for all of them
    name: str


Effect = Answer | Upload | Announce | Removed


class ChangeLog:
    def __init__(self) -> None:
        self.effects: deque[Effect] = deque()

    def require_room(self, request: Request, now: float) -> None:
        """Raises, before a write is applied, if it could not be kept."""

    def defined(self, resource: "Resource") -> None:
        """A table or a queue was created, or a table's fields were fixed."""

    def removed(self, resource: "Resource") -> None:
        pass

    def finished(self, namespace: "Namespace") -> None:
        """A namespace's run has ended, or begun anew."""

    def stored(self, resource: "Resource", key: EntryKey, stored: Stored) -> None:
        pass

    def dropped(self, resource: "Resource", keys: Iterable[EntryKey]) -> None:
        pass

    def inserted(self, table: "Resource", columns: list[Array], masses: Array | None) -> None:
        pass

    def reprioritized(self, table: "Resource", numbers: Array, masses: Array) -> None:
        pass

    def emit(self, effect: Answer | Announce) -> None:
        """Passes an effect on, once the changes that it reveals are safe."""
        self.effects.append(effect)
