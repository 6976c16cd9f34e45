"""Parked requests, in lines. Those in one line wait for the same thing, so only its head is worth trying again."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from tensorbroker.protocol.server_session import Request


class WaitQueues:
    def __init__(self) -> None:
        self._wait_queues: dict[Hashable, OrderedDict[Request, None]] = {}
        self._keys: dict[Request, Hashable] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def park(self, request: Request, key: Hashable) -> None:
        """Puts a request at the end of a line, unless it stands in that line already."""
        if self._keys.get(request, key) != key:
            self.remove(request)
        self._keys[request] = key
        self._wait_queues.setdefault(key, OrderedDict())[request] = None

    def remove(self, request: Request) -> None:
        key = self._keys.pop(request)
        del self._wait_queues[key][request]
        if not self._wait_queues[key]:
            del self._wait_queues[key]

    def keys(self) -> list[Hashable]:
        return list(self._wait_queues)

    def line(self, key: Hashable) -> Iterable[Request]:
        return self._wait_queues.get(key, ())

    def head(self, key: Hashable) -> Request | None:
        return next(iter(self.line(key)), None)

    def heads(self) -> list[Request]:
        return [next(iter(line)) for line in self._wait_queues.values()]

    def everyone(self) -> list[Request]:
        return list(self._keys)
