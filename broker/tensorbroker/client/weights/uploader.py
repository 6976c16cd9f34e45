"""Large versions of some weights, sent behind the learner's back.

One is on its way and one may wait, which a newer one replaces. So a slow link costs the learner two snapshots
between publishes and never a pause, and the broker always gets the newest in the end.
"""

import threading
from typing import TYPE_CHECKING

from tensorbroker.client.background import Background
from tensorbroker.protocol.client_session import Call

if TYPE_CHECKING:
    from tensorbroker.client.connection import Connection
    from tensorbroker.client.io_thread import IoThread


class Uploader(Background):
    def __init__(self, io: "IoThread", name: str) -> None:
        super().__init__()
        self.lock = threading.Lock()  # held from the claim of a version's number until it is added
        self._io, self._name = io, name
        self._waiting: dict[None, tuple[Call, int]] = {}  # one entry, which either thread changes in one step
        self._newest = 0

    @property
    def pending(self) -> int | None:
        """The newest version that the broker has yet to get."""
        return self._newest if self.settled < self.taken else None

    def add(self, call: Call) -> None:
        count, self._newest = self.taken + 1, call.header["version"]
        try:
            self._waiting[None] = call, count
        finally:
            self.taken = count
            self.hurry()

    def hurry(self) -> None:
        self._io.post(self._pump)

    def _pump(self) -> None:
        """Runs on the I/O thread."""
        if self.in_flight or not self._waiting or self._io.stopped:
            return
        call, count = self._waiting.pop(None)

        def finished(call: Call) -> None:
            self._io.subscriptions.published(self._name, call)
            self.in_flight.clear()
            self.failure, self.settled = self.failure or call.error, count
            self.progress.notify()
            self._io.post(self._pump)

        call.on_done = finished
        self.in_flight.append(call)
        self._io.submit(call)


def uploader_of(connection: "Connection", name: str) -> Uploader:
    def make() -> Uploader:
        connection.batchers.append(uploader := Uploader(connection.io, name))
        return uploader

    return connection.state(("uploader", name), make)
