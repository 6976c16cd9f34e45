"""What every handle shares: a name, the settings that it was opened with, and a connection."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from tensorbroker._errors import quote
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.registry import settings_in
from tensorbroker.protocol import settings
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire import header as headers
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Value


class Handle:
    """Safe to share between threads, and to pickle or inherit into another process."""

    _kind: ClassVar[str]

    def __init__(self, connector: Connector, name: str, passed: Settings) -> None:
        self.name = settings.text("the name", name)
        self._connector = connector
        passed = settings.checked(self._kind, passed)
        # Every request carries them, so that whichever comes first creates the resource, after a reset too.
        self._address: Header = {"name": name, "settings": headers.dumps(passed) if passed else None}
        self._key = self._kind, name, self._address["settings"]
        if passed and settings.creates(self._kind, passed):
            settings.completed(self._kind, passed)
            io, key = connector.connection.io, (self._kind, name)
            io.post(lambda: io.registry.create(key, passed, io.session.online))

    @property
    def settings(self) -> dict[str, Any]:
        """All its settings, as the broker has them. It waits for the creator."""
        return {name: value for name, value in self._open(None).items() if name not in ("like", "shard")}

    def delete(self, *, timeout: float | None = None) -> None:
        """Removes it from the broker. A later call on a handle that can create it does so, empty."""
        deadline = deadline_of(timeout)
        self._connector.connection.catch_up(weights=self._kind == "weights")
        self._call("delete", deadline)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<tensorbroker.{type(self).__name__} {quote(self.name)} at {self._connector.options.address.url()}>"

    def _header(self, verb: str, **fields: Any) -> Header:
        return {"op": f"{self._kind}.{verb}", **self._address, **fields}

    def _call(self, verb: str, deadline: float | None, values: Sequence[Value] = (), **fields: Any) -> Call:
        return self._connector.connection.call(self._header(verb, **fields), values, deadline)

    def _open(self, deadline: float | None, **fields: Any) -> Settings:
        connection, call = self._connector.connection, Call(self._header("open", **fields), deadline=deadline)
        call.on_done = functools.partial(connection.io.registry.learn, (self._kind, self.name))
        return settings_in(connection.run(call))

    def _attach(self, deadline: float | None) -> Settings:
        """Its settings, which the client keeps, to create it again should the broker restart."""
        return self._connector.connection.io.registry.known.get((self._kind, self.name)) or self._open(deadline)
