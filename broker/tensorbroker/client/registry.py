"""The tables and queues that a client has opened, to create again in a broker that has lost them.

Only the I/O thread changes it.
"""

import functools
from collections.abc import Callable

from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire import header

Key = tuple[str, str]
"""A kind and a name."""


def settings_in(opened: Call) -> Settings:
    """With a table's schema as its `like`."""
    return {**opened.result["settings"], **({"like": opened.result["schema"]} if "schema" in opened.result else {})}


class Registry:
    def __init__(self, submit: Callable[[Call], None]) -> None:
        self.known: dict[Key, Settings] = {}  # as the broker has them
        self._wanted: dict[Key, Settings] = {}  # as a handle passed them, until the broker has answered
        self._removed: dict[Key | None, int] = {}  # the era that each one's last removal began
        self._submit = submit

    def create(self, key: Key, passed: Settings, online: bool) -> None:
        self._wanted.setdefault(key, passed)
        if online:
            self._open(key, passed)

    def reopen(self) -> None:
        for key, settings in (self._wanted | self.known).items():
            self._open(key, settings)

    def learn(self, key: Key, call: Call) -> None:
        """Takes in the answer to an `open`."""
        if call.result:
            self._wanted.pop(key, None)
        if call.error is None and call.result["settings"]:
            self.known[key] = settings_in(call)

    def forget(self, key: Key | None, era: int) -> None:
        """A resource was deleted, or with None all were."""
        self.known = {other: settings for other, settings in self.known.items() if key not in (None, other)}
        if key is None:
            self._removed = {None: era}
        else:
            self._removed[key] = era

    def removed_since(self, key: Key, era: int) -> bool:
        removed = self._removed
        return era < removed.get(key, removed.get(None, 0))

    def _open(self, key: Key, settings: Settings) -> None:
        call = Call({"op": f"{key[0]}.open", "name": key[1], "settings": header.dumps(settings)})
        call.on_done = functools.partial(self.learn, key)
        self._submit(call)
