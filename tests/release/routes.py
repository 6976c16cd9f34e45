"""A route is a way to a broker. `Network` starts the servers of each route when a test first needs them."""

import contextlib
from typing import NamedTuple


class Route(NamedTuple):
    """The broker and the relay are each "released" or "current", which is today's version."""

    broker: str
    relay: str | None = None
    keys: bool = False

    def __str__(self):
        parts = [self.keys and "keys", self.relay and f"{self.relay}_relay", f"{self.broker}_broker"]
        return "-".join(filter(None, parts))


ROUTES = [
    Route("current"),
    Route("current", relay="current"),
    Route("current", relay="released"),
    Route("current", keys=True),
    Route("current", relay="released", keys=True),
    Route("released"),
    Route("released", relay="released"),
    Route("released", relay="current"),
    Route("released", keys=True),
    Route("released", relay="current", keys=True),
]
DIRECT_ROUTES = [route for route in ROUTES if not route.relay]


class Network(contextlib.ExitStack):
    """A network stops its servers when its `with` block ends."""

    def __init__(self, installations, keys):
        super().__init__()
        self._installations, self._keys = installations, keys
        self._servers = {}

    def server(self, route):
        """The result is the server to which the route's clients connect."""
        if route not in self._servers:
            flags = ["--keys", self._keys] if route.keys else []
            if route.relay:
                flags += ["--upstream", self.server(route._replace(relay=None)).address]
                flags += ["--upstream-key", self.key(route)] if route.keys else []
            self._servers[route] = self.enter_context(self._installations[route.relay or route.broker].serve(*flags))
        return self._servers[route]

    def key(self, route):
        return self._keys / "client.key" if route.keys else None
