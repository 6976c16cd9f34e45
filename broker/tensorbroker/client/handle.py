"""What every handle shares: a name, the settings that it was opened with, and a connector."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tensorbroker._errors import quote
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.registry import ResourceState, settings_in
from tensorbroker.protocol import Call, Settings, settings
from tensorbroker.wire import Header, Value, header as headers


class Handle:
    """Safe to share between threads, and to pickle or inherit into another process."""

    _kind: ClassVar[str]

    def __init__(self, connector: Connector, name: str) -> None:
        self.name = settings.text("the name", name)
        self._connector = connector
        self._address: Header = {"name": name}

    @property
    def settings(self) -> dict[str, Any]:
        """All its settings, as the broker has them. It waits for the creator."""
        return {name: value for name, value in self._open(None).items() if name not in ("like", "shard")}

    def delete(self, *, timeout: float | None = None) -> None:
        """Removes it from the broker. A later call on a handle that can create it does so, empty."""
        holders = self._connector.brokers if self._kind == "replay" else self._connector.connection
        holders.remove(self._kind, self.name, deadline_of(timeout))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<tensorbroker.{type(self).__name__} {quote(self.name)} at {self._connector.options.address.url()}>"

    def _header(self, verb: str, **fields: Any) -> Header:
        return {"op": f"{self._kind}.{verb}", **self._address, **fields}

    def _call(self, verb: str, deadline: float | None, values: Sequence[Value] = (), **fields: Any) -> Call:
        return self._connector.connection.call(self._header(verb, **fields), values, deadline)

    def _open(self, deadline: float | None) -> Settings:
        return settings_in(self._call("open", deadline))


def declare(connector: Connector, state_class: type[ResourceState], name: str, passed: Settings) -> Header:
    """Checks a handle's settings, and starts to create its resource if they say how. Returns the handle's address.

    Every request carries the address, so that whichever comes first creates the resource, after a reset too.
    """
    passed = settings.checked(state_class.kind, passed)
    if settings.creates(state_class.kind, passed):
        settings.completed(state_class.kind, passed)
        state = connector.connection.resource(state_class, name)
        connector.connection.post(lambda: state.create(passed))
    return {"name": name, "settings": headers.dumps(passed) if passed else None}
