"""What one process keeps for each table, queue or weights that it uses, and for how long.

A resource's state begins at its first use, and ends with the connection, or when the broker says that the resource is
gone. An iterator, a subscriber or an unanswered write holds it beyond that, and handles find the same state meanwhile.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from tensorbroker.client.background import BackgroundWriter
from tensorbroker.protocol import CHORE, Call, Settings
from tensorbroker.wire import Header, header

S = TypeVar("S", bound="ResourceState")


def settings_in(opened: Call) -> Settings:
    """The settings in the reply to an `open`, with a table's schema as `like`."""
    return {**opened.result["settings"], **({"like": opened.result["schema"]} if "schema" in opened.result else {})}


class ResourceState:
    """What the handles of one resource share. The I/O thread changes these attributes, and any may read them."""

    kind: ClassVar[str]

    def __init__(self, registry: "Registry", name: str) -> None:
        self.name = name
        self.settings: Settings | None = None  # The broker's, which stay the same object until they change.
        self.last_removal = 0  # This is the session's count of removals, when it last included this resource.
        self.writers: list[BackgroundWriter] = []
        self._registry = registry
        self._wanted: Settings | None = None  # A handle passed these, and the broker has yet to answer.
        self._still_wanted: Callable[[], bool] = lambda: False

    def keep(self) -> None:
        self._registry.keep(self)

    def opening(self, address: Header, deadline: float | None = None, **fields: Any) -> Call:
        """A call that opens the resource, and whose reply becomes `settings`."""
        call = Call({"op": f"{self.kind}.open", **address, **fields}, deadline=deadline)
        call.on_done = self._opened
        return call

    def is_outdated(self, call: Call) -> bool:
        """Whether a reply may have been made before the resource was last removed."""
        return call.doubtful or call.removals < self.last_removal

    def create(self, settings: Settings, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Has the broker create the resource, now or once it can be reached."""
        if not (self._wanted and self._still_wanted()):
            self._wanted, self._still_wanted = settings, still_wanted
        if self._registry.online:
            self._ask_to_create(settings)

    def connected(self, same_data: bool) -> None:
        """A broker has welcomed the client. One without the `same_data` as the last must create the resource again."""
        if not same_data and (settings := self.settings or (self._wanted if self._still_wanted() else None)):
            self._ask_to_create(settings)

    def disconnected(self) -> None:
        """The socket to the broker has closed."""

    def removed(self) -> None:
        """The resource is gone, or the connection has ended: this frees whatever is large."""
        self.settings = self._wanted = None

    def _ask_to_create(self, settings: Settings) -> None:
        call = self.opening({"name": self.name, "settings": header.dumps(settings)})
        call.lane = CHORE
        self._registry.submit(call)

    def _opened(self, call: Call) -> None:
        if call.result:
            self._wanted = None
        if call.error is None and settings_in(call) != self.settings:
            self.settings = settings_in(call)
            self.keep()


class Registry:
    """The states of one connection, by kind and name. Any thread may get one, and only the I/O thread lets one go."""

    def __init__(self, submit: Callable[[Call], None]) -> None:
        self.submit, self.online = submit, False
        self.kept: dict[tuple[str, str], Any] = {}
        self._alive: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()
        self._making = threading.Lock()

    def get(self, state_class: type[S], connection: Any, name: str) -> S:
        key = state_class.kind, name
        state: S | None = self.kept.get(key)
        if state is None:
            with self._making:
                state = self.kept[key] = self._alive[key] = self._alive.get(key) or state_class(connection, name)
        return state

    def keep(self, state: ResourceState) -> None:
        self.kept[state.kind, state.name] = state

    def states(self, kind: str | None = None, name: str = "") -> list[ResourceState]:
        """The state of one resource if there is any, or with no `kind` all states."""
        found = [self._alive.get((kind, name))] if kind else [reference() for reference in self._alive.valuerefs()]
        return [state for state in found if state is not None]

    def connected(self, same_data: bool) -> None:
        self.online = True
        for state in self.states():
            state.connected(same_data)

    def disconnected(self) -> None:
        self.online = False
        for state in self.states():
            state.disconnected()

    def remove(self, kind: str | None, name: str, removals: int, *, certain: bool = True) -> None:
        """Unless it is `certain` of the removal, the client drops only what it can fetch again."""
        for state in self.states(kind, name):
            state.last_removal = removals
            state.removed()
            for writer in state.writers if certain else ():
                writer.removed(removals)
            if not any(writer.failure for writer in state.writers):
                self.kept.pop((state.kind, state.name), None)
